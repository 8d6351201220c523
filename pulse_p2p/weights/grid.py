"""Weights on the 8-bit grid: how a trainer's become codes, and what new codes change for an engine."""

import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from pulse_p2p.checkpoints.cast import main_dtype
from pulse_p2p.checkpoints.names import adapted_module
from pulse_p2p.checkpoints.source import Source, base_of
from pulse_p2p.codec import checksum, grid
from pulse_p2p.codec.change import Change, bits_dtype, compare
from pulse_p2p.errors import InputError
from pulse_p2p.records.layout import GRID_DTYPES, SCALES, Block, Layout, TensorSpec
from pulse_p2p.weights.replica import Replica

# A router's small error sends a token to other experts. The rest are not matrices, whatever their shape.
_EXACT = re.compile(r"router|(^|\.)(gate|wg|shared_expert_gate)\.(wg\.)?weight$|norm|bias$|A_log$")
_PACKED = re.compile(r"weight|blocks$")  # which takes in GPTQ's qweight, and leaves out masks
_NARROWEST = 16  # in a shorter row, the scale would take much of what is saved


def on_grid(layout: Layout) -> Layout:
    """With its matrices as codes. What a model keeps in fp32 has another dtype, and so stays exact."""
    dtype = main_dtype(layout)

    def is_matrix(spec: TensorSpec) -> bool:
        is_wide = len(spec.shape) > 1 and spec.count > 0 and spec.shape[-1] >= _NARROWEST
        return is_wide and spec.dtype == dtype and not (_EXACT.search(spec.name) or adapted_module(spec.name))

    packed = (spec for spec in layout.tensors if spec.width == 1 or spec.dtype == "I32")
    if SCALES in layout.specs or any(len(spec.shape) > 1 and _PACKED.search(spec.name) for spec in packed):
        raise InputError("These weights are quantised already. Publish them with --quantize none.")
    if dtype not in GRID_DTYPES.values():
        raise InputError("The 8-bit grid is for weights that are served in bf16 or fp16. Add --dtype bf16.")
    return layout.with_codes({spec.name for spec in layout.tensors if is_matrix(spec)})


class GridSource:
    """Another source's weights as codes and scales. `scales` are the last version's, if it has this layout.

    Scales are a by-product of the codes, so reading in the order of `in_turn` spares a second pass.
    """

    def __init__(self, source: Source, layout: Layout, scales: np.ndarray | None = None) -> None:
        self.source, self.layout = source, layout
        count = layout.specs[SCALES].count
        self._before = np.zeros(count, np.float32) if scales is None else scales.view(np.float32).copy()
        self._scales, self._lock = self._before.copy(), threading.Lock()
        self._unread = {block.key: block for block in layout.blocks if block.tensor.is_codes}

    def read(self, block: Block) -> np.ndarray:
        if block.tensor.name == SCALES:
            with self._lock:
                for unread in list(self._unread.values()):
                    self.read(unread)
            return self._scales[block.start : block.stop].view(np.uint32)
        if not self.layout.specs[block.tensor.name].is_codes:
            return self._given(block)
        with self._rows(block) as (bits, dtype, scales, skipped):
            return grid.round_rows(bits, dtype, scales)[skipped:][: block.count]

    def changes(self, block: Block, old: np.ndarray) -> Change:
        """As comparing with `read`."""
        if not block.tensor.is_codes:
            return compare(old, self.read(block))
        with self._rows(block) as (bits, dtype, scales, skipped):
            return grid.compare_rows(bits, dtype, scales, old, skipped)

    @contextmanager
    def _rows(self, block: Block) -> Iterator[tuple[np.ndarray, str, np.ndarray, int]]:
        """The whole rows that it touches, their dtype, their scales to renew, and how far in it begins."""
        spec = self.layout.specs[block.tensor.name].served
        width, first = spec.shape[-1], self.layout.first_rows[spec.name]
        start, stop = block.start // width, -(-block.stop // width)  # a row may lie across two blocks
        scales = self._before[first + start : first + stop].copy()
        yield self._given(Block(spec, start * width, stop * width)), spec.dtype, scales, block.start % width
        self._scales[first + start : first + stop] = scales
        self._unread.pop(block.key, None)

    def _given(self, block: Block) -> np.ndarray:
        """A checkpoint to start from may lack a tensor, such as an adapter. Zeros then fail their hash."""
        bits = base_of(self.source, block)
        return np.zeros(block.count, bits_dtype(block.tensor.width)) if bits is None else bits


def scales_in(replica: Replica, layout: Layout) -> np.ndarray | None:
    """Unless the replica has another layout, or has lost some of them."""
    spec = layout.specs[SCALES]
    is_held = replica.layout == layout and all(block.key in replica.versions for block in spec.blocks())
    return replica.tensor(spec) if is_held else None


def in_turn(blocks: Iterable[Block]) -> tuple[list[Block], list[Block]]:
    """All the others, and then those of the scales."""
    blocks = list(blocks)
    return [b for b in blocks if b.tensor.name != SCALES], [b for b in blocks if b.tensor.name == SCALES]


class Rescaling:
    """Turns a version's changes of codes into changes of weights. A new scale changes its whole row."""

    def __init__(self, layout: Layout, old: np.ndarray, new: np.ndarray) -> None:
        self._layout, self._scales = layout, np.stack([old, new], 1).view(np.float32)

    def served(self, block: Block, codes: np.ndarray, change: Change) -> tuple[Block, Change, int]:
        """Before `change` is written to `codes`. The number is what it adds to its tensor's checksum."""
        spec, scales = block.tensor.served, self._scales[self._layout.first_rows[block.tensor.name] :]
        positions, old, new = grid.expand_change(
            codes, change, scales, block.start, spec.shape[-1], spec.dtype
        )
        added = checksum.between(positions, old, new, block.start)
        return Block(spec, block.start, block.stop), Change(positions, new), added
