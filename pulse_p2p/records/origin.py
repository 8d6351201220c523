"""The block hashes of version 1. Most runs start from a public model, so a joiner may have those bits."""

from dataclasses import dataclass

from pulse_p2p.errors import Malformed
from pulse_p2p.records import wire
from pulse_p2p.records.layout import Layout

FORMAT = 1
_KEY_BYTES, _HASH_BYTES = 16, 32


@dataclass(frozen=True)
class Origin:
    format: int
    keys: bytes
    hashes: bytes

    def __post_init__(self) -> None:
        if len(self.keys) * _HASH_BYTES != len(self.hashes) * _KEY_BYTES:
            raise Malformed("the origin does not have one hash for each block")


def pack_origin(layout: Layout, hashes: bytes) -> bytes:
    return wire.pack(Origin(FORMAT, b"".join(block.key for block in layout.blocks), hashes))


def unpack_origin(blob: bytes) -> dict[bytes, bytes]:
    """Hashes by block key."""
    origin = wire.unpack(Origin, blob, format=FORMAT)
    return {
        origin.keys[_KEY_BYTES * n : _KEY_BYTES * (n + 1)]: origin.hashes[
            _HASH_BYTES * n : _HASH_BYTES * (n + 1)
        ]
        for n in range(len(origin.hashes) // _HASH_BYTES)
    }
