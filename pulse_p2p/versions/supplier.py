"""Answers neighbours' requests for blocks and shortcuts. Safe on any thread."""

from dataclasses import dataclass

from pulse_p2p.checkpoints.source import Source, base_of
from pulse_p2p.codec import planes, segment
from pulse_p2p.errors import BadCheckpoint
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.swarm.commands import BlockRead, ReadBlock
from pulse_p2p.swarm.messages import VERSION_BYTES, Kind
from pulse_p2p.weights.replica import Replica, block_hash
from pulse_p2p.weights.transitions import is_block_of


@dataclass(frozen=True)
class OriginWeights:
    """Version 1 on disk, and the hashes that show whether it still is."""

    source: Source
    hashes: dict[bytes, bytes]


def read_block(
    replica: Replica, info: VersionInfo | None, command: ReadBlock, origin: OriginWeights | None = None
) -> BlockRead:
    found = replica.copy(command.item.key)
    if found is None:
        return BlockRead(command, None)
    block, version, bits = found
    # A bit that has flipped here would get this node dropped as a liar.
    if (
        info
        and version == info.version
        and block.key in info.layout.index
        and not is_block_of(info, block, bits)
    ):
        return BlockRead(command, None, damaged=True)
    head = version.to_bytes(VERSION_BYTES, "little")
    if command.item.kind == Kind.BLOCK:
        return BlockRead(command, head + planes.pack(bits))
    try:
        base = base_of(origin.source, block) if origin else None
    except (BadCheckpoint, OSError):  # the file has been cut short, or its disk has gone
        base = None
    if origin is None or base is None or block_hash(base) != origin.hashes.get(block.key):
        return BlockRead(command, None)
    return BlockRead(command, head + segment.encode(base, bits, block.tensor.dtype)[0])
