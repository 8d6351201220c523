"""Rebuilds a replica from the archive at start-up."""

import logging
from dataclasses import dataclass
from pathlib import Path

from pulse_p2p.codec.chunks import Segments
from pulse_p2p.errors import BadCheckpoint
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store.archive import Archive, Chunks
from pulse_p2p.store.partial import Partial
from pulse_p2p.weights import transitions
from pulse_p2p.weights.checkpoint import Checkpoint
from pulse_p2p.weights.replica import Replica

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Restored:
    versions: list[tuple[VersionInfo, Chunks]]  # the replica is at the last of them
    intact: bool  # every block came back, from the archive's newest version


def restore(archive: Archive, replica: Replica) -> Restored:
    """Blocks that fail the last version's hashes are left missing, and the rest are kept."""
    versions = list(archive.versions())
    if not versions:
        return Restored([], False)
    first, path = archive.snapshot() or (0, None)
    pending = [entry for entry in versions if entry[0].version >= first]
    if path and pending:
        replica.reshape(pending[0][0].layout)
        _load(path, replica, first)
    for info, chunks in pending:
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


def _load(path: Path, replica: Replica, version: int) -> None:
    try:
        with Checkpoint(path) as snapshot:
            transitions.load(replica, snapshot, version)
    except BadCheckpoint as error:
        log.warning("Ignoring the snapshot: %s", error)
