"""A sharded model as the sender sees it: who holds what, and how to get any of it."""

import math
import secrets
from collections.abc import Mapping, Sequence

import numpy as np

from pulse_p2p.checkpoints.conversion import Piece, Shapes
from pulse_p2p.checkpoints.regions import Box, Region, regions
from pulse_p2p.checkpoints.sharded import REMEDY
from pulse_p2p.checkpoints.source import find_layout
from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.errors import InputError
from pulse_p2p.records.layout import Block, TensorSpec
from pulse_p2p.text import plain
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.ranks.holder import Holder
from pulse_p2p.weights.ranks.team import Team


class Plan:
    """The regions of each of the checkpoint's tensors, by rank. Where ranks hold the same, one has it."""

    def __init__(self, team: Team, pieces: Mapping[str, Piece], shapes: Shapes) -> None:
        self.number, self.pieces, self.shapes = 1 + secrets.randbits(62), pieces, shapes
        self.copied: Capture | None = None  # what the ranks' copies hold
        self.base = 0  # the version that it differs from
        self.seams: list[Block] = []  # of its layout: ranges of codes that no rank rounds
        boxes, holders = team.call_all(Holder.boxes), dict[str, dict[Box, int]]()
        for rank in reversed(team.ranks):
            for name, box in boxes[rank].items():
                holders.setdefault(name, {})[box] = rank
        self.regions: dict[str, dict[int, list[Region]]] = {}
        for name, piece in pieces.items():
            try:
                found = {
                    r: regions(piece, shapes[piece.whole], box) for box, r in holders[piece.whole].items()
                }
            except NotImplementedError:
                found = {}
            if sum(each.box.count for own in found.values() for each in own) != math.prod(piece.shape):
                raise InputError(f"{plain(name)} cannot be put together from the ranks' shards. {REMEDY}")
            self.regions[name] = {rank: own for rank, own in found.items() if own}
        team.call(Holder.follow, {rank: (self.number, self._of(rank)) for rank in team.ranks})

    def boxes(self, name: str) -> list[Box]:
        return [region.box for own in self.regions[name].values() for region in own]

    def _of(self, rank: int) -> dict[str, list[Region]]:
        return {name: held[rank] for name, held in self.regions.items() if rank in held}


class ShardedSource:
    """Only the thread that made it may read it. Each read is a call to the ranks that hold those elements."""

    def __init__(self, team: Team, plan: Plan, specs: Sequence[TensorSpec], ties: dict[str, str]) -> None:
        self.team, self.plan = team, plan
        self.layout = find_layout(specs, ties, self.read, self._are_equal)

    def read(self, block: Block) -> np.ndarray:
        return self.read_all([block])[0]

    def read_all(self, ranges: list[Block]) -> list[np.ndarray]:
        asked: dict[int, list[int]] = {}
        for number, each in enumerate(ranges):
            for rank, own in self.plan.regions[each.tensor.name].items():
                if any(box.before(each.start) < box.before(each.stop) for box, _ in own):
                    asked.setdefault(rank, []).append(number)
        found = [np.empty(each.count, bits_dtype(each.tensor.width)) for each in ranges]
        answers = self.team.call(Holder.read, {r: ([ranges[n] for n in own],) for r, own in asked.items()})
        for rank, answer in answers.items():
            for number, parts in zip(asked[rank], answer, strict=True):
                wanted = ranges[number]
                for (box, _), bits in zip(self.plan.regions[wanted.tensor.name][rank], parts, strict=True):
                    first = box.before(wanted.start)
                    if box.is_run:
                        found[number][max(box.starts[0] - wanted.start, 0) :][: len(bits)] = bits
                    else:
                        found[number][box.positions(np.arange(first, first + len(bits))) - wanted.start] = (
                            bits
                        )
        return found

    def _are_equal(self, first: TensorSpec, second: TensorSpec) -> bool | None:
        """None unless the ranks can tell by themselves."""
        held = [self.plan.regions[spec.name] for spec in (first, second)]
        one, other = ({rank: [box for box, _ in own] for rank, own in each.items()} for each in held)
        if one != other:
            return None
        return all(self.team.call(Holder.are_equal, dict.fromkeys(one, (first, second))).values())
