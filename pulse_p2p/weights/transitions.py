"""The ways in which a replica's blocks change version."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from pulse_p2p.codec import checksum, planes, pool, segment
from pulse_p2p.codec.change import Change, bits_dtype, no_change
from pulse_p2p.codec.chunks import Segments
from pulse_p2p.errors import Malformed, Untrusted, WrongBase
from pulse_p2p.limits import BLOCK_BYTES
from pulse_p2p.records.layout import SCALES, Block, Layout
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.weights.grid import Rescaling
from pulse_p2p.weights.replica import Replica, block_hash

Patched = tuple[Block, Change, int]  # with what the change adds to its tensor's checksum

_BATCHES = 128  # in a model. One batch's changes are held at a time, and may be as large as its blocks.


class Patcher:
    """Moves the blocks that are one version behind `info` up to it, in any order and over any time.

    One that fails its checksum is left missing. `keep` gets the changes in batches: those to the served
    weights or, `as_stored`, to the codes and scales.
    """

    def __init__(
        self,
        replica: Replica,
        info: VersionInfo,
        keep: Callable[[list[Patched]], None] | None = None,
        *,
        as_stored: bool = False,
    ) -> None:
        replica.reshape(info.layout)
        self.info, self._replica, self._keep = info, replica, keep
        self.needs_scales = bool(keep) and info.layout.is_on_grid and not as_stored  # before any code
        self._rescaling: Rescaling | None = None
        self._old_scales: dict[int, Change] = {}

    def patch(
        self, segments: Segments, blocks: Iterable[Block], go_on: Callable[[], bool] = lambda: True
    ) -> None:
        """Those of `blocks` that have their segments. `go_on` is asked before each batch."""
        replica, layout, version = self._replica, self.info.layout, self.info.version
        if self.needs_scales:
            scales = layout.specs[SCALES].blocks()
            self._old_scales = {block.start: no_change(block.tensor.width) for block in scales}
            pool.run(partial(self._patch, segments), scales, None)
            self.needs_scales, self._rescaling = False, Rescaling(replica, self._old_scales)
        waiting = (block for block in blocks if replica.versions.get(block.key, 0) < version)
        for batch in kept_batches(layout, waiting):
            if not go_on():
                return
            patched = pool.run(partial(self._patch, segments), batch, None)
            if self._keep:
                self._keep([entry for entry in patched if entry])

    def _patch(self, segments: Segments, block: Block) -> Patched | None:
        replica, version = self._replica, self.info.version
        held, coded = replica.versions.get(block.key), segments.get(block)
        if coded is None or not _meets(coded, held, version):
            return None
        if not coded:
            replica.carry(block, version)
            is_rescaled = (
                self._rescaling and block.tensor.is_codes and len(self._rescaling.renewal(block).values)
            )
            return self._kept(block, replica.read(block), no_change(1)) if is_rescaled else None
        try:
            change, undo = segment.decode(bits := replica.read(block), coded, block.tensor.dtype)
            patched = self._kept(block, bits, change) if self._keep else None
            with replica.writing(block, version, undo if held == version - 1 else None, bits):
                change.write(bits)
                segment.check(bits, coded)
        except (WrongBase, Malformed):
            replica.forget(block)
            return None
        if self.needs_scales:
            self._old_scales[block.start] = undo.in_order()
        return patched

    def _kept(self, block: Block, bits: np.ndarray, change: Change) -> Patched:
        if not block.tensor.is_codes:
            return block, change, checksum.difference(bits, change, block.start)
        if self._rescaling:
            return self._rescaling.served(block, bits, change)
        return block, change, checksum.difference_of_codes(bits, change, block.start)


def _meets(coded: bytes, held: int | None, version: int) -> bool:
    """A segment holds differences, so it must meet its block at the right version, and only once."""
    return (held or 0) < version and (held == version - 1 or not segment.needs_base(coded))


def advance(replica: Replica, info: VersionInfo, segments: Segments) -> None:
    Patcher(replica, info).patch(segments, info.layout.blocks)


def replay(replica: Replica, patches: Sequence[Segments]) -> None:
    """As `advance` with each in turn, in one pass over the weights. They have the replica's layout.

    Nothing is checked, so a `rebase` has to follow.
    """

    def roll(block: Block) -> None:
        held, due = replica.versions.get(block.key), list[bytes]()
        for segments in patches:
            if (coded := segments.get(block)) is not None and _meets(coded, held, segments.version):
                held, due = segments.version, [*due, coded]
        if held is not None and any(due):
            with suppress(WrongBase, Malformed), replica.writing(block, held) as bits:
                for coded in filter(None, due):
                    segment.decode(bits, coded, block.tensor.dtype)[0].write(bits)
        elif held is not None:
            replica.versions[block.key] = held

    pool.run(roll, replica.layout.blocks if patches else (), None)


def kept_batches(layout: Layout, blocks: Iterable[Block] | None = None) -> Iterator[list[Block]]:
    return layout.batches(max(layout.nbytes // _BATCHES, pool.thread_count(None) * BLOCK_BYTES), blocks)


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
