"""Makes a capture of a sharded model, from the changes that the ranks find.

That needs their copies to hold the last step. Where they do not, as at the first, the sender reads all of the
model from them, and they then copy it. A step that merges with such a one does the same.
"""

from collections import UserDict, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from pulse_p2p.checkpoints.regions import Box
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.codec import grid
from pulse_p2p.codec.change import Change, compare, no_change
from pulse_p2p.limits import BLOCK_BYTES, MIB
from pulse_p2p.records.layout import SCALES, Block, Layout, TensorSpec
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.ranks.batches import Found, Places, joined
from pulse_p2p.weights.ranks.holder import Holder
from pulse_p2p.weights.ranks.source import ShardedSource
from pulse_p2p.weights.replica import Replica, gathered

_SEAM_BYTES = 16 * MIB  # that are read at once


def capture(source: ShardedSource, published: Source, replica: Replica, last: VersionInfo | None) -> Capture:
    """As `Capture.take`. `published` is `source`, or that on the grid."""
    plan, version = source.plan, last.version if last else -1
    held, plan.copied = plan.copied, None  # an error below leaves the copies half written
    # A capture that never became a version is a step that merges with this one.
    is_waiting = held and held.version is None and plan.base == version
    merging = held if is_waiting and held and held.signed and not held.fresh else None
    plan.base, layout, changes = version, replica.layout, None
    if held and (merging or held.version == version) and held.layout == published.layout == layout:
        changes = _changes(source, layout, replica, merging)
    if last and changes is not None:
        plan.copied = Capture(layout, replica, changes, frozenset(), {}, signed=last.table)
        return plan.copied
    taken = Capture.take(published, replica, version, 1)
    _copy(source, taken)
    plan.copied = taken
    return taken


class _Changes(UserDict[bytes, Any]):
    """A block's change may be a list of the ranks' parts. The encoder joins those, while training goes on."""

    def __getitem__(self, key: bytes) -> Change:
        if isinstance(found := self.data[key], list):
            self.data[key] = found = joined(found)
        return found


def _changes(
    source: ShardedSource, layout: Layout, replica: Replica, merging: Capture | None
) -> _Changes | None:
    """None if a rank has lost its copy. Blocks are finished as they come, so that none outgrows its bits."""
    team, blocks, changes = source.team, layout.blocks, _Changes()
    parts = defaultdict[int, list[Change]](list)

    def finish(place: int) -> None:
        block, own = blocks[place], parts.pop(place, None)
        if own and not merging and sum(each.nbytes for each in own) <= block.nbytes:
            changes[block.key] = own
            return
        change = joined(own) if own else no_change(block.tensor.width)
        if merging and not (block.tensor.is_codes or block.tensor.name == SCALES):
            change = merging.changes[block.key].then(change, replica.read(block))
        changes[block.key] = change if change.nbytes <= block.nbytes else change.compact(replica.read(block))

    for place, change in _at_seams(source, layout, replica):
        parts[place].append(change)
    reached, done = dict.fromkeys(team.ranks, 0), 0
    for rank in reached:
        team.ask(rank, Holder.diff, merging is not None)
    while done < len(blocks):
        if (batch := team.answer(rank := min(reached, key=reached.__getitem__))) is None:
            return None
        if (reached_by_it := batch.reached) < len(blocks):
            team.ask(rank, Holder.more)
        for place, change in batch.found:
            parts[place].append(change)
        reached[rank] = reached_by_it
        for place in range(done, done := min(reached.values())):
            if blocks[place].tensor.name != SCALES:
                finish(place)
    for place in [place for place, block in enumerate(blocks) if block.tensor.name == SCALES]:
        finish(place)
    return changes


def _at_seams(source: ShardedSource, layout: Layout, replica: Replica) -> Iterator[Found]:
    """The changes of groups that no rank holds whole. The sender reads those weights, and rounds them."""
    for seams in layout.batches(_SEAM_BYTES, source.plan.seams):
        served, places = [Block(seam.tensor.served, seam.start, seam.stop) for seam in seams], Places(layout)
        for seam, bits in zip(seams, source.read_all(served), strict=True):
            scales = (before := replica.read(own := layout.scales_of(seam))).copy()
            change = grid.compare_groups(bits, seam.tensor.served.dtype, scales, replica.read(seam), 0)
            for where, each in ((seam, change), (own, compare(before, scales))):
                yield from places.split(
                    where.tensor, each.all_positions() + np.int64(where.start), each.values
                )


def _seams(spec: TensorSpec, group: int, boxes: list[Box]) -> Iterator[Block]:
    if _is_rounded_by_ranks(boxes, group):
        edges = (edge for box in boxes if box.is_run for edge in (box.starts[0], box.starts[0] + box.count))
        for start in sorted({edge - edge % group for edge in edges if edge % group}):
            yield Block(spec, start, start + group)
    else:
        step = max(BLOCK_BYTES // group, 1) * group
        yield from (Block(spec, *cut) for cut in pairwise([*range(0, spec.count, step), spec.count]))


def _is_rounded_by_ranks(boxes: list[Box], group: int) -> bool:
    """Not if shards of its columns cut groups in every row."""
    return all(box.is_run or box.whole_groups(group) for box in boxes)


def _copy(source: ShardedSource, taken: Capture) -> None:
    """Scales depend on earlier ones, so on the grid the ranks are sent what the capture has."""
    team, plan, layout = source.team, source.plan, taken.layout
    team.call_all(Holder.begin_copy, layout)

    def whole(spec: TensorSpec) -> np.ndarray:
        return gathered(Block(spec, 0, spec.count), taken.read)

    plan.seams, all_scales = [], whole(layout.specs[SCALES]) if layout.is_on_grid else np.empty(0)
    for spec in (spec for spec in layout.tensors if spec.name != SCALES):
        held = plan.regions[spec.name]
        if not spec.is_codes:
            team.call(Holder.copy, dict.fromkeys(held, (spec.name,)))
            continue
        plan.seams += _seams(spec, group := layout.group_in(spec), boxes := plan.boxes(spec.name))
        codes, scales = whole(spec), all_scales[layout.scales_of(Block(spec, 0, spec.count)).start :]
        for rank, own in held.items() if _is_rounded_by_ranks(boxes, group) else ():
            groups = [_groups_in(region.box, group) for region in own]
            rounded = [(codes.reshape(-1, group)[each].reshape(-1), scales[each]) for each in groups]
            team.call(Holder.copy, {rank: (spec.name, rounded)})


def _groups_in(box: Box, group: int) -> np.ndarray:
    own = box.whole_groups(group)
    return box.positions(np.arange(own.start, own.stop, group)) // group
