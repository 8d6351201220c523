"""Changes to many tensors, packed so that they reach a device in two copies."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from cuda_ops.upload import pinned, upload

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory as integers, which every device can index and none can round or canonicalise."""
    return (tensor.detach() if tensor.requires_grad else tensor).view(_INTEGERS[tensor.element_size()])


@dataclass(frozen=True)
class Run:
    """The packed changes `start` to `stop` belong to one tensor, and count from its element `offset`."""

    offset: int
    start: int
    stop: int
    extent: int  # the least number of elements that the tensor must have


@dataclass(frozen=True)
class Changes:
    """New values of one dtype. Indices are 32-bit to halve the upload; each run adds a 64-bit offset."""

    runs: dict[str, list[Run]]
    indices: torch.Tensor
    values: torch.Tensor

    @property
    def nbytes(self) -> int:
        return self.indices.nbytes + self.values.nbytes

    def to(self, device: torch.device) -> "Changes":
        """The same changes on a device. A scatter of those has nothing left to upload."""
        return Changes(self.runs, upload(self.indices, device), upload(self.values, device))


def pack(parts: Sequence[tuple[str, int, torch.Tensor, torch.Tensor]], *, pin: bool = False) -> Changes:
    """Packs (tensor name, offset, int32 indices, values) on the CPU. No element may be named twice."""
    dtype = parts[0][3].dtype if parts else torch.uint8
    total = sum(len(indices) for _, _, indices, _ in parts)
    all_indices, all_values = _empty(total, torch.int32, pin), _empty(total, dtype, pin)
    runs: dict[str, list[Run]] = {}
    start = 0
    for name, offset, indices, values in parts:
        if indices.dtype != torch.int32 or values.dtype != dtype or indices.shape != values.shape:
            raise ValueError(f"{name} needs int32 indices and as many {dtype} values")
        if not len(indices):
            continue
        lowest, highest = map(int, torch.aminmax(indices))
        if lowest < 0 or offset < 0:
            raise IndexError(f"{name} has a negative index")
        stop = start + len(indices)
        all_indices[start:stop] = indices
        as_bits(all_values)[start:stop] = as_bits(values)
        runs.setdefault(name, []).append(Run(offset, start, stop, offset + highest + 1))
        start = stop
    return Changes(runs, all_indices, all_values)


def _empty(count: int, dtype: torch.dtype, pin: bool) -> torch.Tensor:
    memory = pinned(count, dtype) if pin else None
    return torch.empty(count, dtype=dtype) if memory is None else memory
