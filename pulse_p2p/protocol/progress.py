"""What a node is doing, for people."""

from dataclasses import dataclass

from pulse_p2p.protocol import bitset
from pulse_p2p.protocol.core import Core


@dataclass(frozen=True)
class Progress:
    state: (
        str  # waiting (for a neighbour or a version), joining, resyncing, patching, synced, resting or halted
    )
    version: int  # the one that it is working towards
    done: int = 0  # bytes; 0 of 0 when no transfer is under way
    total: int = 0


def progress(core: Core) -> Progress:
    planner, head = core.planner, core.library.ledger.head
    if core.library.ledger.conflict or core.overload.is_resting:
        return Progress("halted" if core.library.ledger.conflict else "resting", head)
    if planner.info is None:
        return Progress("joining" if head else "waiting", head)
    if planner.missing and planner.status.version == planner.current:
        layout = planner.info.layout
        lacking = sum(layout.blocks[place].nbytes for place in bitset.members(planner.missing))
        return Progress(
            "resyncing" if planner.synced else "joining", head, layout.nbytes - lacking, layout.nbytes
        )
    if patch := core.library.patches.get(planner.current + 1):
        done = min(patch.have.bit_count() * patch.info.chunk_size, patch.info.size)
        return Progress("patching", planner.current + 1, done, patch.info.size)
    theirs = max((neighbour.version for neighbour in core.neighbours.values()), default=0)
    if core.is_trainer or planner.synced >= max(head, theirs):
        return Progress("synced" if theirs or core.is_trainer else "waiting", head)
    return Progress("patching", head)
