"""A rank's copy of what it held at the last step, as that was published, and how its shard differs from it.

As for one process, training must never pay for the copy. It lies in host memory until training has shown that
the GPU has room, and goes back there if that room runs out.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch

import cuda_ops
from pulse_p2p.checkpoints.devices import STEPS_TO_SEE, spare_memory
from pulse_p2p.checkpoints.regions import Box, Region
from pulse_p2p.checkpoints.tensors import TORCH_DTYPES, elements, flat_bits, to_numpy, to_torch
from pulse_p2p.codec import grid
from pulse_p2p.codec.change import Change, catch_up, compare, compare_rounded
from pulse_p2p.limits import BLOCK_BYTES
from pulse_p2p.records.layout import SCALES, Block, Layout, TensorSpec
from pulse_p2p.weights.ranks.batches import Found, Places

Local = Mapping[str, torch.Tensor]
Rounded = tuple[np.ndarray, np.ndarray]  # the codes and the scales of a region's whole groups


def values_of(local: Local, region: Region, start: int, stop: int) -> torch.Tensor:
    shard, view = local[region.view.whole], region.view
    if view.stride == (1,) and shard.is_contiguous():  # as most are, and each of torch's views takes its time
        return shard.as_strided((stop - start,), (1,), shard.storage_offset() + view.offset + start)
    return elements(view.of(shard), start, stop)


def bits_of(values: torch.Tensor, dtype: str) -> np.ndarray:
    is_ready = values.is_cpu and values.dtype == TORCH_DTYPES[dtype]
    return flat_bits(values if is_ready else values.to(TORCH_DTYPES[dtype]).cpu())


def cuts(box: Box, spec: TensorSpec, group: int) -> Iterator[tuple[int, int]]:
    """Parts a box's elements at the ends of blocks. With a group above 1, each part is whole groups."""
    own, step = box.whole_groups(group), BLOCK_BYTES // spec.width
    found = (box.before(start + -start % group) for start in range(0, spec.count, step))
    return pairwise(sorted({own.start, own.stop, *(cut for cut in found if cut in own)}))


@dataclass(slots=True)
class _Cell:
    """What a region has of one block. On the grid, it is whole groups."""

    spec: TensorSpec
    region: Region
    start: int  # among the region's elements
    stop: int
    place: int  # of the block
    shift: int | None  # from its own positions to the block's, if that is all that it takes
    bits: np.ndarray | torch.Tensor  # the copy: in host memory, or on the shard's device
    scales: np.ndarray | None
    # A scale depends on the one before it. So a step is written in only once it has become a version.
    pending: tuple[Change, Change] | None = None  # to the codes and the scales


class ShardCopy:
    def __init__(self, wanted: bool | None) -> None:
        """`wanted` is the option `gpu_copy`."""
        self._wanted, self._steps, self._spare = wanted, 0, math.inf
        self._cells: list[_Cell] = []

    def begin(self, layout: Layout) -> None:
        self._layout, self._places, self._cells = layout, Places(layout), []

    def add(self, local: Local, spec: TensorSpec, region: Region, rounded: Rounded | None) -> None:
        """Copies a region as it is now, unless it is on the grid."""
        box, step = region.box, BLOCK_BYTES // spec.width
        group = self._layout.group_in(spec) if rounded else 1
        for start, stop in cuts(box, spec, group):
            first, last = box.positions(np.array([start, stop - 1])).tolist()
            place = self._places.of(spec, first)
            shift = first % step if box.is_run and first // step == last // step else None
            if rounded:
                own = start - box.whole_groups(group).start
                bits, scales = (
                    rounded[0][own:][: stop - start],
                    rounded[1][own // group :][: (stop - start) // group],
                )
            else:
                bits, scales = bits_of(values_of(local, region, start, stop), spec.dtype).copy(), None
            self._cells.append(_Cell(spec, region, start, stop, place, shift, bits, scales))

    def diff(self, local: Local, *, is_merging: bool) -> Iterator[tuple[int, list[Found]]]:
        """From the last step. If that `is_merging` with this, codes and scales go from the last version."""
        self._cells.sort(key=lambda cell: cell.place)
        self._move(local)
        has_changed = False
        for cell in self._cells:
            values = values_of(local, cell.region, cell.start, cell.stop)
            if cell.scales is None:
                found = self._found(cell, _compared(values, cell.bits, cell.spec.dtype))
            else:
                if cell.pending and not is_merging:
                    _write(cell.pending[0], cell.bits)
                    cell.pending[1].write(cell.scales)
                change = _rounded(values, cell.bits, scales := cell.scales.copy(), cell.spec.served.dtype)
                renewal = compare(cell.scales, scales)
                cell.pending = _compact(change, cell.bits), renewal.compact(scales)
                found = self._found(cell, change) + self._renewed(cell, renewal)
            has_changed |= bool(found)
            yield cell.place, found
        self._steps += has_changed

    def give_up_device(self) -> None:
        self._wanted, self._cells = False, []

    def _found(self, cell: _Cell, change: Change) -> list[Found]:
        if not len(positions := change.all_positions()):
            return []
        if cell.shift is not None:
            return [(cell.place, Change(positions + cell.shift, change.values) if cell.shift else change)]
        in_tensor = cell.region.box.positions(positions.astype(np.int64) + cell.start)
        return self._places.split(cell.spec, in_tensor, change.values)

    def _renewed(self, cell: _Cell, renewal: Change) -> list[Found]:
        if not len(renewal.values):
            return []
        group, scales = (
            self._layout.group_in(cell.spec),
            self._layout.scales_of(Block(cell.spec, 0, cell.spec.count)),
        )
        firsts = cell.region.box.positions(renewal.all_positions().astype(np.int64) * group + cell.start)
        return self._places.split(self._layout.specs[SCALES], scales.start + firsts // group, renewal.values)

    def _move(self, local: Local) -> None:
        """To where it belongs now."""
        devices = {each.device for each in local.values() if each.numel()}
        is_there = bool(self._cells) and isinstance(self._cells[0].bits, torch.Tensor)
        if (is_wanted := self._wanted) is None:
            self._spare = min([self._spare, *map(spare_memory, devices - {torch.device("cpu")} or devices)])
            need = (1 if is_there else 2) * sum(cell.bits.nbytes for cell in self._cells)
            is_wanted = self._steps >= STEPS_TO_SEE and need <= self._spare
            self._wanted = False if is_there and not is_wanted else None
        for cell in self._cells if is_wanted or is_there else ():
            bits = (
                cell.bits
                if isinstance(cell.bits, torch.Tensor)
                else to_torch(cell.bits, cell.spec.file_dtype)
            )
            cell.bits = bits.to(local[cell.region.view.whole].device) if is_wanted else to_numpy(bits.cpu())


def _compared(values: torch.Tensor, copy: np.ndarray | torch.Tensor, dtype: str) -> Change:
    """Brings the copy up to date too."""
    if isinstance(copy, torch.Tensor):
        ((indices, changed),) = cuda_ops.diff([(values, copy)])
        return Change(indices.numpy(), to_numpy(changed))
    is_wide = values.is_cpu and (values.dtype, dtype) == (torch.float32, "BF16")
    if is_wide and (change := compare_rounded(copy, flat_bits(values))):
        change.write(copy)
        return change
    return catch_up(copy, bits_of(values, dtype))


def _rounded(values: torch.Tensor, copy: np.ndarray | torch.Tensor, scales: np.ndarray, dtype: str) -> Change:
    """Renews `scales`, and leaves the copy as it is."""
    if isinstance(copy, np.ndarray):
        return grid.compare_groups(bits_of(values, dtype), dtype, scales, copy, 0)
    own = to_torch(scales, "F16" if scales.itemsize == 2 else "F32")
    there, shape = own.to(copy.device), (len(scales), -1)
    indices, codes = cuda_ops.grid_diff(
        values.view(shape), copy.view(shape).clone(), there, TORCH_DTYPES[dtype]
    )
    own.copy_(there)
    return Change(indices.int().numpy(), to_numpy(codes))


def _compact(change: Change, codes: np.ndarray | torch.Tensor) -> Change:
    if change.nbytes <= codes.nbytes:
        return change
    return change.compact(codes if isinstance(codes, np.ndarray) else to_numpy(codes.cpu()))


def _write(change: Change, codes: np.ndarray | torch.Tensor) -> None:
    if isinstance(codes, np.ndarray):
        change.write(codes)
    else:
        where = (
            slice(None) if change.positions is None else torch.from_numpy(change.positions).to(codes.device)
        )
        codes[where] = to_torch(change.values, "I8").to(codes.device)
