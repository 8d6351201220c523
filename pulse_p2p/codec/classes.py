"""The exponent-class coder for bf16, fp16 and fp32 blocks.

An update moves a weight by about the same amount whatever its size, so the chance that its rounded value
changes halves with each step of its exponent. Both sides hold the old weights, so both can sort them into
classes by exponent; within a class, changes are evenly spread and Rice codes come close to their entropy.
A change is coded as a number of steps along the ordered bit patterns, which is exact and nearly always 1.
"""

import numpy as np
from numpy import uint64 as at

from pulse_p2p.codec.bitstream import PADDING, get_steps, get_subset, put_steps, put_subset
from pulse_p2p.codec.change import Change, set_bits
from pulse_p2p.codec.jit import constant, kernel
from pulse_p2p.codec.ranks import CLASSES, build_index, to_positions, to_ranks

# Where the exponent is: (bits >> shift) & mask.
EXPONENTS = {"BF16": (7, 0xFF), "F16": (10, 0x1F), "F32": (23, 0xFF)}

_BASE_BITS = constant(8)
_SAMPLES = 256


def encode(old: np.ndarray, new: np.ndarray, dtype: str) -> tuple[bytes, int]:
    """The body of a segment, and how many elements differ."""
    words, bits, count = _encode(old, new, *EXPONENTS[dtype])
    return words.data.cast("B")[: (bits + 7) // 8].tobytes(), count


def decode(old: np.ndarray, body: memoryview, dtype: str) -> tuple[Change, Change] | None:
    """The change and its undoing, or None if the bytes make no sense for this block."""
    words = np.frombuffer(bytearray(body) + bytes(8 * PADDING + -len(body) % 8), np.int64)
    positions, new, previous = _decode(old, words, 8 * len(body), *EXPONENTS[dtype])
    return (Change(positions, new), Change(positions, previous)) if len(positions) else None


@kernel
def _ordinal(bits: int, sign: int) -> int:
    """Counts bit patterns in order of value: -0 is -1, and +0 is 0."""
    return (bits & ((1 << sign) - 1)) ^ -(bits >> sign)


@kernel
def _choose_base(old: np.ndarray, shift: int, mask: int) -> int:
    """Puts the top class where a sample's largest eighth begins; smaller weights thin out from there."""
    exponents = np.zeros(256, np.int64)
    stride = len(old) // _SAMPLES | 1
    for index in range(0, len(old), stride):
        exponents[np.int64(old[index]) >> shift & mask] += 1
    top, seen = 256, 0
    while seen <= len(old) // stride // 8:
        top -= 1
        seen += exponents[top]
    return max(top - (2 * CLASSES - 1), 0)


@kernel
def _encode(old: np.ndarray, new: np.ndarray, shift: int, mask: int) -> tuple[np.ndarray, int, int]:
    base, sign = _choose_base(old, shift, mask), 8 * old.itemsize - 1
    planes, before, sizes, differences = build_index(old, new, shift, base)
    positions = set_bits(differences)
    count = len(positions)

    classes, unsorted = np.empty(count, np.uint8), np.empty(count, np.int64)
    for index in range(count):
        bits = np.int64(old[at(positions[index])])
        classes[index] = min(max((bits >> shift & mask) - base, 0), 15) >> 1
        unsorted[index] = _ordinal(np.int64(new[at(positions[index])]), sign) - _ordinal(bits, sign)
    ends = np.zeros(CLASSES + 1, np.int64)
    for index in range(count):
        ends[classes[index] + 1] += 1
    for cls in range(CLASSES):
        ends[cls + 1] += ends[cls]
    places, steps = np.empty(count, np.int32), np.empty(count, np.int64)
    for index in range(count):
        slot = at(ends[classes[index]])
        places[slot], steps[slot] = positions[index], unsorted[index]
        ends[classes[index]] += 1

    # A change takes under 128 bits: at most 24 for its gap on average, 5 for its sign and mark, 69 its size.
    words = np.zeros(2 * count + 4 * CLASSES, np.int64)
    words[0], position, start = base, _BASE_BITS, 0
    for cls in range(CLASSES):
        stop = ends[cls]
        to_ranks(planes, before, cls, places[start:stop])
        position = put_subset(words, position, places[start:stop], sizes[cls])
        start = stop
    start = 0
    for cls in range(CLASSES):
        if ends[cls] > start:
            position = put_steps(words, position, steps[start : ends[cls]])
        start = ends[cls]
    return words, position, count


@kernel
def _decode(
    old: np.ndarray, words: np.ndarray, end: int, shift: int, mask: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Positions with their new and old bits; none if the stream is not valid."""
    invalid = np.empty(0, np.int32), np.empty(0, old.dtype), np.empty(0, old.dtype)
    base = words[0] & 0xFF
    if base > mask:
        return invalid
    planes, before, sizes, _ = build_index(old, old[:0], shift, base)
    position, count, ranks = _BASE_BITS, 0, []
    for cls in range(CLASSES):
        members, position = get_subset(words, position, end, sizes[cls])
        if position < 0:
            return invalid
        ranks.append(members)
        count += len(members)

    positions, steps = np.empty(count, np.int32), np.empty(count, np.int64)
    start = 0
    for cls in range(CLASSES):
        stop = start + len(ranks[cls])
        if stop > start:
            to_positions(planes, before, cls, ranks[cls], positions[start:stop])
            position = get_steps(words, position, end, steps[start:stop])
            if position < 0:
                return invalid
        start = stop
    if end - position >= 8:
        return invalid

    sign = 8 * old.itemsize - 1
    new, previous = np.empty(count, old.dtype), np.empty(count, old.dtype)
    for index in range(count):
        previous[index] = old[at(positions[index])]
    for index in range(count):
        ordinal = _ordinal(np.int64(previous[index]), sign) + steps[index]
        new[index] = ordinal ^ (ordinal >> 63 & ((1 << sign) - 1))
    return positions, new, previous
