"""Any elements as byte planes, each compressed by itself.

Trained weights have noise in their mantissas and few distinct exponents. Rotating each element left by one
bit moves the sign out of the way, so that the exponents of bf16 and fp32 fill the top plane alone.
"""

import struct

import numpy as np
import zstandard

from pulse_p2p.errors import Malformed
from pulse_p2p.records.blobs import decompress

# Matches are rare in exponents and cost more than they save, so zstd is left to do little but Huffman coding.
_PARAMETERS = zstandard.ZstdCompressionParameters(
    strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=6, window_log=17
)
_LENGTH = struct.Struct("<I")


def pack(values: np.ndarray) -> bytes:
    top = 8 * values.itemsize - 1
    rotated = values << 1 | values >> top
    compressor = zstandard.ZstdCompressor(compression_params=_PARAMETERS)
    parts = []
    for byte in range(values.itemsize):
        plane = (rotated >> 8 * byte).astype(np.uint8).tobytes()
        plane = min(plane, compressor.compress(plane), key=len)
        parts += [_LENGTH.pack(len(plane)), plane]
    return b"".join(parts)


def unpack(data: memoryview, count: int, dtype: np.dtype) -> np.ndarray:
    rotated = np.zeros(count, dtype)
    for byte in range(dtype.itemsize):
        length = int.from_bytes(data[: _LENGTH.size], "little")
        stored, data = data[_LENGTH.size : _LENGTH.size + length], data[_LENGTH.size + length :]
        plane = stored if length == count else decompress(stored, count)
        if len(plane) != count:
            raise Malformed("a byte plane has the wrong length")
        rotated |= np.frombuffer(plane, np.uint8).astype(dtype) << 8 * byte
    if len(data):
        raise Malformed("there are bytes after the last byte plane")
    return rotated >> 1 | rotated << 8 * dtype.itemsize - 1
