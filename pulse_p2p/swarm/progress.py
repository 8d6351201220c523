"""What a node is doing, for people."""

from dataclasses import dataclass

from pulse_p2p.swarm import bitset
from pulse_p2p.swarm.core import Core

# A node waits for a neighbour or a version.
STATES = ("waiting", "joining", "resyncing", "patching", "synced", "resting", "halted")


@dataclass(frozen=True)
class Progress:
    state: str
    version: int  # the one that it is working towards
    done: int = 0  # bytes; 0 of 0 when no transfer is under way
    total: int = 0
    held: int = 0  # its blocks or chunks that are here, as bits
    count: int = 0


def progress(core: Core) -> Progress:
    planner, head = core.planner, core.cache.ledger.head
    if core.cache.ledger.conflict or core.overload.is_resting:
        return Progress("halted" if core.cache.ledger.conflict else "resting", head)
    if planner.info is None:
        return Progress("joining" if head else "waiting", head)
    if planner.missing and planner.status.version == planner.current:
        layout = planner.info.layout
        downloads = (each for n in core.neighbours.values() for each in n.downloads.open.values())
        begun = {each.item.key: each.size for each in downloads if each.item.is_block}
        done, count = layout.nbytes - max(planner.missing_bytes - sum(begun.values()), 1), len(layout.blocks)
        state, held = "resyncing" if planner.synced else "joining", bitset.full(count) & ~planner.missing
        return Progress(state, head, done, layout.nbytes, held, count)
    if patch := core.cache.patches.get(planner.current + 1):
        done = min(patch.have.bit_count() * patch.info.chunk_size, patch.info.size)
        return Progress("patching", planner.current + 1, done, patch.info.size, patch.have, patch.info.count)
    theirs = max((neighbour.version for neighbour in core.neighbours.values()), default=0)
    theirs = max(theirs, core.mirror.last if core.mirror else 0)
    if core.is_trainer or planner.synced >= max(head, theirs):
        return Progress("synced" if theirs or core.is_trainer else "waiting", head)
    return Progress("patching", head)
