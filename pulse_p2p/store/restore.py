"""Rebuilds a replica from the archive at start-up."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from pulse_p2p.codec.chunks import Segments
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store.archive import Archive, Chunks
from pulse_p2p.store.partial import Partial
from pulse_p2p.weights import transitions
from pulse_p2p.weights.replica import Replica

log = logging.getLogger(__name__)


OnFound = Callable[[VersionInfo], None]  # sees each stored version before the replica does


@dataclass(frozen=True)
class Restored:
    versions: list[tuple[VersionInfo, Chunks]]  # the replica is at the last; only recent ones have chunks
    intact: bool  # every block came back, from the archive's newest version


class _Replay:
    """Takes patches in order, and applies at once as many as the budget lets it hold."""

    def __init__(self, replica: Replica) -> None:
        self.versions: list[tuple[VersionInfo, Chunks]] = []
        self._replica, self._due = replica, list[Segments]()
        self._held = self._first_held = 0  # the bytes of those chunks, and the first version that has any

    def add(self, info: VersionInfo, chunks: Chunks, *, is_due: bool) -> None:
        if is_due and info.layout != self._replica.layout:
            self.apply()
            self._replica.reshape(info.layout)
        self.versions.append((info, chunks))
        self._due += [Segments(info, chunks)] if is_due else []
        self._held += _size(chunks)
        while self._held > self._replica.budget.cache and self._first_held < len(self.versions) - 1:
            oldest, own = self.versions[self._first_held]
            if self._due and self._due[0].version <= oldest.version:
                self.apply()
            self.versions[self._first_held] = oldest, ()
            self._held, self._first_held = self._held - _size(own), self._first_held + 1

    def apply(self) -> None:
        transitions.replay(self._replica, self._due)
        self._due = []


def restore(
    archive: Archive, replica: Replica, *, settle: bool = False, on_found: OnFound = lambda _: None
) -> Restored:
    """Blocks that fail the last version's hashes are left missing, and the rest are kept.

    With `settle`, it stops before a patch that is damaged, which a follower can fetch again for less than the
    blocks that it covers. If the snapshot's own record is damaged, nothing is restored.
    """
    first, _ = archive.snapshot() or (0, None)
    replay, last = _Replay(replica), None
    for info, chunks in archive.versions():
        if (
            settle
            and info.version > first
            and (not last or info.version > last.version + 1 or None in chunks)
        ):
            if last:
                log.warning(
                    "The stored patch of version %d is damaged, and will be fetched again.", last.version + 1
                )
                archive.drop_from(last.version + 1)
            break
        if info.version >= first:
            on_found(last := info)
        if info.version == first:
            archive.load_snapshot(info, replica)
        replay.add(info, chunks, is_due=info.version > first)
    if last is None:
        return Restored([], False)
    replay.apply()
    if lost := _check(replica, last):
        log.warning("%d of the %d stored blocks are damaged.", lost, len(last.layout.blocks))
    return Restored(replay.versions, not lost and last.version == archive.newest)


def restore_partial(partial: Partial, replica: Replica, on_found: OnFound) -> Restored:
    """Repeats an interrupted join from what it wrote down."""
    replay, stored, last = _Replay(replica), partial.stored(), None
    for last, chunks in partial.versions():
        on_found(last)
        replay.add(last, chunks, is_due=True)
        for block in last.layout.blocks:
            if stored.get(block.key) == last.version:
                with replica.writing(block, last.version) as bits:
                    partial.read(block, bits)
    if last:
        replay.apply()
        blocks = len(last.layout.blocks)
        log.info("Resuming the join with %d of %d blocks.", blocks - _check(replica, last), blocks)
    return Restored(replay.versions, False)


def _size(chunks: Chunks) -> int:
    return sum(len(chunk or b"") for chunk in chunks)


def _check(replica: Replica, info: VersionInfo) -> int:
    """Forgets the blocks that are not this version's, and counts those that are missing."""
    transitions.rebase(replica, info, keep_ahead=False)
    lost = [block for block in info.layout.blocks if replica.versions.get(block.key) != info.version]
    for block in lost:
        replica.forget(block)
    return len(lost)
