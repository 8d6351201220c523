"""A decoder that follows docs/internals/patch-format.md and shares no code with the package."""

import io
import math

import msgpack
import xxhash
import zstandard

WIDTHS = {"BOOL": 1, "U8": 1, "BF16": 2, "F16": 2, "F32": 4, "I64": 8}
EXPONENTS = {"BF16": (7, 255), "F16": (10, 31), "F32": (23, 255)}


class Bits:
    def __init__(self, data):
        self._bits = (byte >> place & 1 for byte in data for place in range(8))

    def bits(self, count):
        return sum(next(self._bits) << place for place in range(count))

    def unary(self):
        return next(count for count, bit in enumerate(self._bits) if bit)

    def golomb(self, k):
        w = self.unary() + k
        return self.bits(w) + 2**w - 2**k

    def subset(self, size):
        count = self.golomb(2)
        m = size - count if 2 * count > size else count
        listed = [-1]
        for _ in range(m):
            k = (size // m).bit_length() - 1
            listed.append(listed[-1] + self.unary() * 2**k + self.bits(k) + 1)
        return sorted(set(range(size)) - set(listed)) if 2 * count > size else listed[1:]

    def steps(self, count):
        steps = [-1 if self.bits(1) else 1 for _ in range(count)]
        larger = self.subset(count)
        k = self.bits(5) if larger else 0
        for place in larger:
            steps[place] *= self.golomb(k) + 2
        return steps


def stepped_codes(body, old):
    positions, new = (stream := Bits(body)).subset(len(old)), bytearray(old)
    for position, step in zip(positions, stream.steps(len(positions)), strict=True):
        new[position] = (old[position] + step) % 256
    return bytes(new)


def classes(body, old, dtype):
    (shift, mask), sign, stream = EXPONENTS[dtype], 1 << 8 * WIDTHS[dtype] - 1, Bits(body[1:])
    members = [[] for _ in range(8)]
    for position, element in enumerate(old):
        members[min(max((element >> shift & mask) - body[0], 0), 15) // 2].append(position)
    changed = [[positions[rank] for rank in stream.subset(len(positions))] for positions in members]
    new = list(old)
    for positions in filter(None, changed):
        for position, step in zip(positions, stream.steps(len(positions)), strict=True):
            magnitude = old[position] % sign
            ordinal = (-1 - magnitude if old[position] & sign else magnitude) + step
            new[position] = ordinal if ordinal >= 0 else sign | -1 - ordinal
    return new


def byte_planes(body, count, width):
    source, planes = io.BytesIO(body), []
    for _ in range(width):
        stored = source.read(int.from_bytes(source.read(4), "little"))
        planes.append(stored if len(stored) == count else zstandard.decompress(stored))
    rotated = (int.from_bytes(element, "little") for element in zip(*planes, strict=True))
    return [element >> 1 | (element & 1) << 8 * width - 1 for element in rotated]


def part(source):
    length = shift = 0
    while True:
        byte = source.read(1)[0]
        length, shift = length | (byte & 127) << shift, shift + 7
        if byte < 128:
            return source.read(length)


def decode(patch, base):
    """From each name's bytes in the base to its bytes in the result. Also gives the modes that were met."""
    assert patch[:10] == b"PULSEPAT\x01\x00"
    assert patch[-16:] == xxhash.xxh3_128_digest(patch[:-16])
    source, result, modes = io.BytesIO(patch[10:-16]), {}, set()
    (_, tensors, ties), *_ = msgpack.unpackb(zstandard.decompress(part(source)))
    for name, dtype, shape in tensors:
        width, result[name] = WIDTHS[dtype], b""
        size = math.prod(shape) * width
        for start in range(0, size, 4 << 20):
            segment, count = part(source), min(4 << 20, size - start) // width
            raw = base.get(name, b"")[start : start + count * width]
            new = old = [int.from_bytes(raw[at : at + width], "little") for at in range(0, len(raw), width)]
            if segment[0] == 1:
                new = classes(segment[9:], old, dtype)
            elif segment[0] > 1:
                new = byte_planes(segment[9:], count, width)
                new = new if segment[0] == 3 else [a ^ b for a, b in zip(old, new, strict=True)]
            block = b"".join(element.to_bytes(width, "little") for element in new)
            assert xxhash.xxh3_64_intdigest(block) == int.from_bytes(segment[1:9], "little")
            result[name] += block
            modes.add((dtype, segment[0]))
    assert not source.read()
    return result | {alias: result[target] for alias, target in ties}, modes
