"""Writes packed changes into tensors."""

from collections import defaultdict
from collections.abc import Iterable

import torch

from cuda_ops.changes import Changes, Run, as_bits, pack
from cuda_ops.dispatch import on, use_kernel

TILE = 1024  # changes for each program; a guess until it has been timed on a GPU

_Work = list[tuple[torch.Tensor, Run]]


def scatter(
    changes: Changes, targets: Iterable[tuple[str, torch.Tensor]], *, kernel: bool | None = None
) -> None:
    """Writes into each (name, tensor) its changes, cast to its dtype. Indices are in row-major order.

    A GPU takes one launch for each dtype among its tensors, on the current stream. Nothing is written if a
    tensor is missing or too small. `kernel` forces the Triton kernel on or off.
    """
    groups: dict[tuple[torch.device, torch.dtype], _Work] = defaultdict(list)
    missing = set(changes.runs)
    for name, tensor in targets:
        missing.discard(name)
        for run in changes.runs.get(name, ()):
            if run.extent > tensor.numel():
                raise IndexError(f"{name} has {tensor.numel()} elements, and a change is at {run.extent - 1}")
            groups[tensor.device, tensor.dtype].append((tensor, run))
    if missing:
        raise KeyError(f"there are changes for {min(missing)}, which is not among the targets")

    for (device, dtype), work in groups.items():
        near = changes.to(device)
        indices, values = near.indices, as_bits(near.values.to(dtype))
        if use_kernel(device, kernel, _trial):
            _launch([(tensor, run) for tensor, run in work if tensor.is_contiguous()], indices, values)
            work = [(tensor, run) for tensor, run in work if not tensor.is_contiguous()]
        for tensor, run in work:
            _index(as_bits(tensor), run.offset, indices[run.start : run.stop], values[run.start : run.stop])


def _index(tensor: torch.Tensor, offset: int, indices: torch.Tensor, values: torch.Tensor) -> None:
    if tensor.is_contiguous():
        tensor.view(-1)[offset:].index_put_((indices,), values)
    else:
        tensor.index_put_(torch.unravel_index(indices.long() + offset, tensor.shape), values)


def _launch(work: _Work, indices: torch.Tensor, values: torch.Tensor) -> None:
    from cuda_ops.kernels import scatter_kernel

    if not work:
        return
    width = values.element_size()
    runs = torch.tensor(
        [(tensor.data_ptr() + run.offset * width, run.start, run.stop) for tensor, run in work]
    )
    counts = (runs[:, 2] - runs[:, 1] + TILE - 1) // TILE
    runs[:, 1] -= (counts.cumsum(0) - counts) * TILE
    tiles = runs.repeat_interleave(counts, dim=0)
    tiles[:, 1] += torch.arange(len(tiles)) * TILE
    with on(values.device):
        scatter_kernel[(len(tiles),)](tiles.to(values.device), indices, values, TILE=TILE)


def _trial(device: torch.device) -> bool:
    target = torch.zeros(4, dtype=torch.int16, device=device)
    change = ("", 1, torch.tensor([2, 0], dtype=torch.int32), torch.tensor([7, 5], dtype=torch.int16))
    scatter(pack([change]), [("", target)], kernel=True)
    return target.tolist() == [0, 5, 0, 7]
