"""The trainer's side: casts, compares and compacts on the device, so that only changes leave it."""

from collections.abc import Iterable, Iterator

import torch

from cuda_ops.changes import as_bits
from cuda_ops.dispatch import MOST_ROWS, on, use_kernel

TILE = 2048  # elements for each program; a guess until it has been timed on a GPU
BATCH = 1 << 25  # elements for each pair of launches: at most 192 MiB of bf16 changes, if all of them change

_Pair = tuple[torch.Tensor, torch.Tensor]


def diff(pairs: Iterable[_Pair], *, kernel: bool | None = None) -> Iterator[_Pair]:
    """For each (new, old), yields the ascending int32 indices and the new values that differ, on the CPU.

    `new` is cast to the dtype of `old`, bits are compared, and `old` is overwritten with the result. Both are
    flat, contiguous, on one device and at most `BATCH` long: cut larger tensors up. Memory is bounded by the
    batch, however many pairs there are. `kernel` forces the Triton kernel on or off.
    """
    batch: list[_Pair] = []
    size = 0
    for new, old in pairs:
        if (new.shape, new.device) != (old.shape, old.device) or new.dim() != 1 or len(new) > BATCH:
            raise ValueError(f"diff takes flat tensors of one length, at most {BATCH}, on one device")
        if not (new.is_contiguous() and old.is_contiguous()):
            raise ValueError("diff takes contiguous tensors")
        if batch and (
            size + len(new) > BATCH or len(batch) == MOST_ROWS or _kind(batch[0]) != _kind((new, old))
        ):
            yield from _diff_batch(batch, kernel)
            batch, size = [], 0
        batch.append((new.detach(), old))
        size += len(new)
    if batch:
        yield from _diff_batch(batch, kernel)


def _kind(pair: _Pair) -> tuple[object, ...]:
    return pair[0].device, pair[0].dtype, pair[1].dtype


def _diff_batch(batch: list[_Pair], kernel: bool | None) -> Iterable[_Pair]:
    return _launch(batch) if use_kernel(batch[0][1].device, kernel, _trial) else map(_with_torch, batch)


def _with_torch(pair: _Pair) -> _Pair:
    new, old = as_bits(pair[0].to(pair[1].dtype)), as_bits(pair[1])
    indices = torch.nonzero(new != old)[:, 0]
    old[indices] = values = new[indices]
    return indices.int().cpu(), values.cpu().view(pair[1].dtype)


def _launch(batch: list[_Pair]) -> Iterable[_Pair]:
    from cuda_ops.kernels import diff_kernel

    device, dtype, bits = batch[0][1].device, batch[0][1].dtype, as_bits(batch[0][1]).dtype
    to_bf16 = (batch[0][0].dtype, dtype) == (torch.float32, torch.bfloat16)
    if not to_bf16:  # rarer casts are left to torch
        batch = [(new.to(dtype), old) for new, old in batch]
    spans = torch.tensor([(new.data_ptr(), old.data_ptr(), len(new)) for new, old in batch], device=device)
    grid = (max(len(new) for new, _ in batch) // TILE + 1, len(batch))
    counts = torch.empty(grid[::-1], dtype=torch.int32, device=device)

    def run(counts: torch.Tensor, room: int, write: bool) -> _Pair:
        indices = torch.empty(room, dtype=torch.int32, device=device)
        values = torch.empty(room, dtype=bits, device=device)
        with on(device):
            diff_kernel[grid](spans, counts, indices, values, TO_BF16=to_bf16, WRITE=write, TILE=TILE)
        return indices, values

    run(counts, 1, False)
    sizes = counts.sum(dim=1).tolist()
    before = counts.view(-1).cumsum(0, dtype=torch.int32) - counts.view(-1)
    indices, values = (out[:-1].cpu() for out in run(before, sum(sizes) + 1, True))
    return zip(indices.split(sizes), values.view(dtype).split(sizes), strict=True)


def _trial(device: torch.device) -> bool:
    new = torch.arange(3 * TILE + 5, device=device) / 7
    old = new.bfloat16()
    old[::5] = -1
    expected = _with_torch((new, old.clone()))
    found = next(diff([(new, old)], kernel=True))
    return all(map(torch.equal, found, expected)) and torch.equal(old, new.bfloat16())
