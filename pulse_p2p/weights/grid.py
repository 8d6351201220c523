"""Weights on the 8-bit grid: how a trainer's become codes, and what new codes change for an engine."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from pulse_p2p.checkpoints.cast import main_dtype
from pulse_p2p.checkpoints.names import adapted_module
from pulse_p2p.checkpoints.source import Source, base_of
from pulse_p2p.codec import checksum, grid
from pulse_p2p.codec.change import Change, bits_dtype, compare
from pulse_p2p.errors import InputError
from pulse_p2p.records.layout import GRID_DTYPES, GROUP, SCALES, Block, Layout, TensorSpec
from pulse_p2p.weights.replica import Replica

# A router's small error sends a token to other experts. The rest are not matrices, whatever their shape.
_EXACT = re.compile(r"router|(^|\.)(gate|wg|shared_expert_gate)\.(wg\.)?weight$|norm|bias$|A_log$")
_PACKED = re.compile(r"weight|blocks$")  # which takes in GPTQ's qweight, and leaves out masks


def on_grid(layout: Layout) -> Layout:
    """With its matrices as codes. What a model keeps in fp32 has another dtype, and so stays exact."""
    dtype = main_dtype(layout)

    def is_matrix(spec: TensorSpec) -> bool:
        is_even = len(spec.shape) > 1 and spec.count > 0 and not spec.shape[-1] % GROUP
        return is_even and spec.dtype == dtype and not (_EXACT.search(spec.name) or adapted_module(spec.name))

    packed = (spec for spec in layout.tensors if spec.width == 1 or spec.dtype == "I32")
    if SCALES in layout.specs or any(len(spec.shape) > 1 and _PACKED.search(spec.name) for spec in packed):
        raise InputError("These weights are quantised already. Publish them with --quantize none.")
    if dtype not in GRID_DTYPES.values():
        raise InputError("The 8-bit grid is for weights that are served in bf16 or fp16. Add --dtype bf16.")
    return layout.with_codes({spec.name for spec in layout.tensors if is_matrix(spec)}, GROUP)


class GridSource:
    """Another source's weights as codes and scales. `last` has the scales to keep, if it has this layout.

    Scales are a by-product of the codes. If it `remembers` them, reading in the order of `in_turn` spares a
    second pass, but a first version's scales are then held whole.
    """

    def __init__(
        self, source: Source, layout: Layout, last: Replica | None = None, *, remembers: bool = False
    ) -> None:
        self.source, self.layout, self._remembers = source, layout, remembers
        scales = layout.specs[SCALES].blocks()
        is_held = last and last.layout == layout and all(block.key in last.versions for block in scales)
        self._last = last if is_held else None
        self._codes = [block for block in layout.blocks if block.tensor.is_codes]
        self._renewals: dict[bytes, Change] = {}  # of the scales of each block of codes that has been read

    def read(self, block: Block) -> np.ndarray:
        if block.tensor.name == SCALES:
            return self._scales(block)
        if not self.layout.specs[block.tensor.name].is_codes:
            return self._given(block)
        with self._groups(block) as (bits, dtype, scales, skipped):
            return grid.round_groups(bits, dtype, scales)[skipped:][: block.count]

    def changes(self, block: Block, old: np.ndarray) -> Change:
        """As comparing with `read`."""
        if not block.tensor.is_codes:
            return compare(old, self.read(block))
        with self._groups(block) as (bits, dtype, scales, skipped):
            return grid.compare_groups(bits, dtype, scales, old, skipped)

    @contextmanager
    def _groups(self, block: Block) -> Iterator[tuple[np.ndarray, str, np.ndarray, int]]:
        """The whole groups that it touches, their dtype, their scales to renew, and how far in it begins."""
        spec = self.layout.specs[block.tensor.name].served
        group, before = self.layout.group_in(spec), self._before(self.layout.scales_of(block))
        start, scales = block.start - block.start % group, before.copy()
        yield (
            self._given(Block(spec, start, start + len(scales) * group)),
            spec.dtype,
            scales,
            block.start - start,
        )
        if self._remembers:
            self._renewals[block.key] = compare(before, scales).compact(before)

    def _scales(self, wanted: Block) -> np.ndarray:
        scales, scales_of = self._before(wanted).copy(), self.layout.scales_of
        first = bisect_right(self._codes, wanted.start, key=lambda block: scales_of(block).stop)
        stop = bisect_left(self._codes, wanted.stop, key=lambda block: scales_of(block).start)
        for block in self._codes[first:stop]:
            if (renewal := self._renewals.get(block.key)) is None:
                with self._groups(block) as (bits, dtype, own, _):
                    grid.round_groups(bits, dtype, own)
                renewal = Change(None, own)
            start = wanted.start - scales_of(block).start
            renewal.within(start, start + wanted.count).write(scales)
        return scales

    def _before(self, scales: Block) -> np.ndarray:
        return (
            self._last.read(scales) if self._last else np.zeros(scales.count, bits_dtype(scales.tensor.width))
        )

    def _given(self, block: Block) -> np.ndarray:
        """A checkpoint to start from may lack a tensor, such as an adapter. Zeros then fail their hash."""
        bits = base_of(self.source, block)
        return np.zeros(block.count, bits_dtype(block.tensor.width)) if bits is None else bits


def in_turn(blocks: Iterable[Block]) -> tuple[list[Block], list[Block]]:
    """All the others, and then those of the scales."""
    blocks = list(blocks)
    return [b for b in blocks if b.tensor.name != SCALES], [b for b in blocks if b.tensor.name == SCALES]


class Rescaling:
    """Turns a version's changes of codes into changes of weights. A new scale changes its whole group.

    The replica has the new scales already. `undos` lead back to the old, by the start of each block.
    """

    def __init__(self, replica: Replica, undos: Mapping[int, Change]) -> None:
        self._replica, self._undos = replica, undos

    def renewal(self, block: Block) -> Change:
        """Back to the old scales of this block of codes."""
        own = self._replica.layout.scales_of(block)
        parts = [
            self._undos[each.start].within(own.start - each.start, own.stop - each.start)
            for each in own.touched()
        ]
        return Change(*map(np.concatenate, zip(*((p.all_positions(), p.values) for p in parts), strict=True)))

    def served(self, block: Block, codes: np.ndarray, change: Change) -> tuple[Block, Change, int]:
        """Before `change` is written to `codes`. The number is what it adds to its tensor's checksum."""
        layout, spec = self._replica.layout, block.tensor.served
        scales, group = self._replica.read(layout.scales_of(block)), layout.group_in(spec)
        positions, old, new = grid.expand_change(
            codes, change, scales, self.renewal(block), block.start % group, group, spec.dtype
        )
        added = checksum.between(positions, old, new, block.start)
        return Block(spec, block.start, block.stop), Change(positions, new), added
