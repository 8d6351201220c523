"""Bytes named by their hash, and compression whose output is capped."""

from dataclasses import dataclass
from typing import Any

import blake3
import zstandard

from pulse_p2p.errors import Malformed
from pulse_p2p.records.wire import Hash


def hash_of(data: Any) -> bytes:
    """BLAKE3 of a buffer of bytes."""
    return blake3.blake3(data).digest()


@dataclass(frozen=True)
class Ref:
    hash: Hash
    size: int

    @classmethod
    def of(cls, blob: bytes) -> "Ref":
        return cls(hash_of(blob), len(blob))


def compress(data: bytes) -> bytes:
    return zstandard.compress(data, 3)


def decompress(data: bytes | memoryview, limit: int) -> bytes:
    """Unpacks one zstd frame, which must state its size."""
    try:
        if not 0 <= zstandard.frame_content_size(data) <= limit:
            raise Malformed(f"compressed data does not state a size within {limit} bytes")
        return zstandard.ZstdDecompressor().decompress(data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise Malformed(f"compressed data is damaged: {error}") from None
