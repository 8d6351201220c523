"""What each rank does with its shard when the sender calls. The sender has a shard too."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch

from pulse_p2p.checkpoints.devices import wait_for
from pulse_p2p.checkpoints.regions import Box, Region
from pulse_p2p.checkpoints.sharded import Shard
from pulse_p2p.records.layout import Block, Layout, TensorSpec
from pulse_p2p.weights.ranks.batches import Batch, in_batches
from pulse_p2p.weights.ranks.copy import Local, Rounded, ShardCopy, bits_of, values_of

_FIRST_COMPARED, _MOST_COMPARED = 1 << 8, 1 << 21  # elements at a time; most tensors differ in the first few


class Holder:
    def __init__(self, gpu_copy: bool | None) -> None:
        self._copy, self._plan = ShardCopy(gpu_copy), 0
        self._local: Local = {}
        self._boxes: dict[str, Box] = {}
        self._regions: dict[str, list[Region]] = {}  # by the checkpoint's names
        self._batches: Iterator[Batch] = iter(())

    def enter(self, shard: Shard) -> int:
        """Returns the number of the plan that it follows, which is 0 if its shard has changed its shapes."""
        wait_for(shard.local.values())
        self._plan *= shard.boxes == self._boxes
        self._local, self._boxes = shard.local, shard.boxes
        return self._plan

    def leave(self) -> None:
        """It keeps none of the trainer's tensors."""
        self._local, self._batches = {}, iter(())

    def boxes(self) -> dict[str, Box]:
        return self._boxes

    def follow(self, plan: int, regions: dict[str, list[Region]]) -> None:
        self._plan, self._regions = plan, regions

    def read(self, ranges: list[Block]) -> list[list[np.ndarray]]:
        """For each, the bits that each of its regions has of it."""

        def bits(region: Region, wanted: Block) -> np.ndarray:
            start, stop = region.box.before(wanted.start), region.box.before(wanted.stop)
            return bits_of(values_of(self._local, region, start, stop), wanted.tensor.dtype)

        return [[bits(region, each) for region in self._regions[each.tensor.name]] for each in ranges]

    def are_equal(self, first: TensorSpec, second: TensorSpec) -> bool:
        """As far as it holds them, which must be the same elements of both."""
        for pair in zip(self._regions[first.name], self._regions[second.name], strict=True):
            count = pair[0].box.count
            cuts = [0, *range(_FIRST_COMPARED, count, _MOST_COMPARED), count]
            for cut in pairwise(cuts):
                one, other = (bits_of(values_of(self._local, each, *cut), first.dtype) for each in pair)
                if not np.array_equal(one, other):
                    return False
        return True

    def begin_copy(self, layout: Layout) -> None:
        self._layout = layout
        self._copy.begin(layout)

    def copy(self, name: str, rounded: list[Rounded] | None = None) -> None:
        """Of one tensor. On the grid, it is given the codes of each of its regions."""
        for number, region in enumerate(self._regions[name]):
            self._copy.add(
                self._local, self._layout.specs[name], region, rounded[number] if rounded else None
            )

    def diff(self, is_merging: bool) -> Batch | None:
        self._batches = in_batches(
            self._copy.diff(self._local, is_merging=is_merging), len(self._layout.blocks)
        )
        return self.more()

    def more(self) -> Batch | None:
        """None if it has lost its copy."""
        try:
            return next(self._batches)
        except torch.OutOfMemoryError:
            self._copy.give_up_device()
            return None
