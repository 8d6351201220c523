"""The ways in which a replica's blocks change version."""

from collections.abc import Callable, Iterator

import numpy as np

from pulse_p2p.codec import checksum, planes, pool, segment
from pulse_p2p.codec.change import Change, bits_dtype
from pulse_p2p.codec.chunks import Segments
from pulse_p2p.errors import Malformed, NeedsUpgrade, NewerFormat, Untrusted, WrongBase
from pulse_p2p.limits import BLOCK_BYTES
from pulse_p2p.records.layout import Block, Layout
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.weights.replica import Replica, block_hash

Patched = tuple[Block, Change, int]  # with what the change adds to its tensor's checksum

_BATCHES = 128  # in a model. One batch's changes are held at a time, and may be as large as its blocks.


def advance(
    replica: Replica,
    info: VersionInfo,
    segments: Segments,
    keep: Callable[[list[Patched]], None] | None = None,
) -> None:
    """Patches the blocks that are one version behind. One that fails its checksum is left missing.

    `keep` gets their changes in order, a batch at a time.
    """
    replica.reshape(info.layout)

    def patch(block: Block) -> Patched | None:
        held, coded = replica.versions.get(block.key), segments.get(block)
        # A segment holds differences, so it must meet its block at the right version, and only once.
        if (
            coded is None
            or (held or 0) >= info.version
            or (segment.needs_base(coded) and held != info.version - 1)
        ):
            return None
        try:
            with replica.writing(block, info.version) as bits:
                change, _ = segment.decode(bits, coded, block.tensor.dtype)
                patched = (block, change, checksum.difference(bits, change, block.start)) if keep else None
                change.write(bits)
                segment.check(bits, coded)
        except NewerFormat as error:
            raise NeedsUpgrade.of(error) from None
        except (WrongBase, Malformed):
            return None
        return patched

    if keep is None:
        pool.run(patch, info.layout.blocks, None)
        return
    for batch in kept_batches(info.layout):
        keep([entry for entry in pool.run(patch, batch, None) if entry])


def kept_batches(layout: Layout) -> Iterator[list[Block]]:
    return layout.batches(max(layout.nbytes // _BATCHES, pool.thread_count(None) * BLOCK_BYTES))


def rebase(replica: Replica, info: VersionInfo, *, keep_ahead: bool) -> None:
    """Hashes the blocks: those that match the version's table are at that version, and the rest missing."""
    replica.reshape(info.layout)

    def check(place: int) -> None:
        block = info.layout.blocks[place]
        held = replica.versions.get(block.key)
        if held is None or (keep_ahead and held > info.version):
            return
        if block_hash(replica.read(block)) == info.table.hash(place):
            replica.versions[block.key] = info.version
        elif held >= info.version:
            replica.forget(block)
        # An older block stays as it is: it is still of use to others, and to a rebase back.

    pool.run(check, range(len(info.layout.blocks)), None)


def unpack_block(
    block: Block, packed: memoryview, info: VersionInfo, base: np.ndarray | None = None
) -> np.ndarray:
    """A block from a peer, checked against the table of the version that it is said to be at.

    With `base`, what came is a shortcut from those bits.
    """
    if base is None:
        bits = planes.unpack(packed, block.count, bits_dtype(block.tensor.width))
    else:
        try:
            segment.apply(bits := base.copy(), bytes(packed), block.tensor.dtype)
        except WrongBase:
            raise Untrusted("a shortcut does not fit its block") from None
    if not is_block_of(info, block, bits):
        raise Untrusted("a block fails its hash")
    return bits


def is_block_of(info: VersionInfo, block: Block, bits: np.ndarray) -> bool:
    return block_hash(bits) == info.table.hash(info.layout.index[block.key])


def measure_digest(replica: Replica) -> bytes:
    """The digest of the bits that are really there."""
    hashes = pool.run(lambda block: block_hash(replica.read(block)), replica.layout.blocks, None)
    return replica.layout.digest(b"".join(hashes))
