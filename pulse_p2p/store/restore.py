"""Rebuilds a replica from the archive at start-up."""

import logging
from dataclasses import dataclass

from pulse_p2p.codec.chunks import Segments
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store.archive import Archive, Chunks
from pulse_p2p.store.partial import Partial
from pulse_p2p.weights import transitions
from pulse_p2p.weights.replica import Replica

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Restored:
    versions: list[tuple[VersionInfo, Chunks]]  # the replica is at the last of them
    intact: bool  # every block came back, from the archive's newest version


def restore(archive: Archive, replica: Replica, *, settle: bool = False) -> Restored:
    """Blocks that fail the last version's hashes are left missing, and the rest are kept.

    With `settle`, it stops before a patch that is damaged, which a follower can fetch again for less than the
    blocks that it covers. If the snapshot's own record is damaged, nothing is restored.
    """
    first, _ = archive.snapshot() or (0, None)
    versions = list(archive.versions())
    pending = [entry for entry in versions if entry[0].version >= first]
    has_snapshot = bool(pending) and pending[0][0].version == first
    if not pending or (settle and not has_snapshot):
        return Restored([], False)
    if has_snapshot:
        archive.load_snapshot(pending[0][0], replica)
    for place, (info, chunks) in enumerate(pending):
        if settle and place and (info.version != first + place or None in chunks):
            log.warning(
                "The stored patch of version %d is damaged, and will be fetched again.", first + place
            )
            versions = [entry for entry in versions if entry[0].version < first + place]
            archive.drop_from(first + place)
            break
        if info.version > first:
            transitions.advance(replica, info, Segments(info, chunks))
    last = versions[-1][0]
    lost = _check(replica, last)
    if lost:
        log.warning("%d of the %d stored blocks are damaged.", lost, len(last.layout.blocks))
    return Restored(versions, not lost and last.version == archive.newest)


def restore_partial(partial: Partial, replica: Replica) -> Restored:
    """Repeats an interrupted join from what it wrote down."""
    versions = partial.versions()
    stored = partial.stored() if versions else {}
    for info, chunks in versions:
        transitions.advance(replica, info, Segments(info, chunks))
        for block in info.layout.blocks:
            if stored.get(block.key) == info.version:
                with replica.writing(block, info.version) as bits:
                    partial.read(block, bits)
    if versions:
        blocks = len(versions[-1][0].layout.blocks)
        log.info("Resuming the join with %d of %d blocks.", blocks - _check(replica, versions[-1][0]), blocks)
    return Restored(versions, False)


def _check(replica: Replica, info: VersionInfo) -> int:
    """Forgets the blocks that are not this version's, and counts those that are missing."""
    transitions.rebase(replica, info, keep_ahead=False)
    lost = [block for block in info.layout.blocks if replica.versions.get(block.key) != info.version]
    for block in lost:
        replica.forget(block)
    return len(lost)
