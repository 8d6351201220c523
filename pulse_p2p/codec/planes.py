"""Any elements as byte planes, each compressed by itself.

Trained weights have noise in their mantissas and few distinct exponents. Rotating each element left by one
bit moves the sign out of the way, so that the exponents of bf16 and fp32 fill the top plane alone.
"""

import struct

import numpy as np
import zstandard
from numpy import uint64

from pulse_p2p.codec.jit import kernel
from pulse_p2p.errors import Malformed
from pulse_p2p.records.blobs import decompress

# Matches are rare in exponents and cost more than they save, so zstd is left to do little but Huffman coding.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)
_LENGTH = struct.Struct("<I")


def pack(values: np.ndarray) -> bytes:
    compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    parts: list[bytes | memoryview] = []
    for plane in _split(values):
        compressed = compressor.compress(plane.data)
        stored = compressed if len(compressed) < len(plane) else plane.data
        parts += [_LENGTH.pack(len(stored)), stored]
    return b"".join(parts)


def unpack(data: memoryview, count: int, dtype: np.dtype) -> np.ndarray:
    planes, values = np.empty((dtype.itemsize, count), np.uint8), np.empty(count, dtype)
    for byte in range(dtype.itemsize):
        length = int.from_bytes(data[: _LENGTH.size], "little")
        stored, data = data[_LENGTH.size : _LENGTH.size + length], data[_LENGTH.size + length :]
        plane = stored if length == count else decompress(stored, count)
        if len(plane) != count:
            raise Malformed("a byte plane has the wrong length")
        planes[byte] = np.frombuffer(plane, np.uint8)
    if len(data):
        raise Malformed("there are bytes after the last byte plane")
    _merge(planes, values)
    return values


@kernel
def _split(values: np.ndarray) -> np.ndarray:
    bits = np.iinfo(values.dtype).bits  # unlike `itemsize`, a constant, which lets the loop be vectorised
    planes = np.empty((bits // 8, len(values)), np.uint8)
    for index in range(len(values)):
        value = uint64(values[index])
        for byte in range(bits // 8):
            planes[byte, index] = (value << uint64(1) | value >> uint64(bits - 1)) >> uint64(8 * byte)
    return planes


@kernel
def _merge(planes: np.ndarray, values: np.ndarray) -> None:
    bits = np.iinfo(values.dtype).bits
    for index in range(len(values)):
        rotated = uint64(0)
        for byte in range(bits // 8):
            rotated |= uint64(planes[byte, index]) << uint64(8 * byte)
        values[index] = rotated >> uint64(1) | rotated << uint64(bits - 1)
