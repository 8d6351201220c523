"""`diff` for an 8-bit grid: rounds each row to codes and compares them, without writing the rounded rows out.

A weight is its code times its row's scale. A row keeps its scale while its largest code stays from `SMALLEST`
to `LARGEST`, and otherwise gets the one that makes that code `FRESH`.
"""

import torch

from cuda_ops.changes import as_bits
from cuda_ops.diff import BATCH
from cuda_ops.dispatch import on, use_kernel

LARGEST, FRESH, SMALLEST = 127, 120, 60
TINY = 1e-30  # a row below this counts as zeros
TILE = 1024  # elements of a row at a time; a guess until it has been timed on a GPU


def grid_diff(
    new: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    dtype: torch.dtype,
    *,
    kernel: bool | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the ascending flat int64 indices and the int8 codes that differ, on the CPU.

    `new` is a matrix, which is cast to `dtype` first. `codes` is like it, and `scales` has fp32 for each row.
    Both are overwritten with the result. A row that is not finite gets codes of 0 and a scale of NaN.
    """
    if new.dim() != 2 or codes.shape != new.shape or scales.shape != new.shape[:1] or not new.numel():
        raise ValueError("grid_diff takes two matrices of one shape, and a scale for each row")
    if not all(each.is_contiguous() and each.device == new.device for each in (new, codes, scales)):
        raise ValueError("grid_diff takes contiguous tensors on one device")
    work, width = _launch if use_kernel(new.device, kernel, _trial) else _with_torch, new.shape[1]
    indices, values = [], []
    for start in range(0, len(new), rows := max(BATCH // width, 1)):
        part = slice(start, start + rows)
        found = work(new.detach()[part], codes[part], scales[part], dtype)
        indices.append(found[0].cpu().long() + start * width)
        values.append(found[1].cpu())
    return torch.cat(indices), torch.cat(values)


def _with_torch(
    new: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    wide = new.to(dtype).float()
    peaks = wide.abs().amax(1)
    fresh = (peaks * (1 / FRESH)).masked_fill(peaks < TINY, 0).masked_fill(~peaks.isfinite(), torch.nan)
    scales.copy_(scales.where((SMALLEST * scales <= peaks) & (peaks <= LARGEST * scales), fresh))
    rounded = (wide * (1 / scales[:, None])).round().where(scales[:, None] > 0, 0).to(torch.int8).view(-1)
    indices = torch.nonzero(rounded != codes.view(-1))[:, 0]
    codes.view(-1)[indices] = values = rounded[indices]
    return indices, values


def _launch(
    new: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    from cuda_ops.kernels import grid_kernel

    to_bf16 = (new.dtype, dtype) == (torch.float32, torch.bfloat16)
    if not to_bf16:  # rarer casts are left to torch
        new = new.to(dtype) if dtype == torch.bfloat16 else new.to(dtype).float()
    rule = {"LARGEST": LARGEST, "RENEWED": 1 / FRESH, "SMALLEST": SMALLEST, "TINY": TINY}

    def run(counts: torch.Tensor, room: int, write: bool) -> tuple[torch.Tensor, torch.Tensor]:
        found = counts.new_empty(room), codes.new_empty(room)
        with on(new.device):
            given = as_bits(new), codes, scales, counts, *found
            # A fused multiply and add would round once where the rule rounds twice.
            grid_kernel[len(new),](
                *given,
                WIDTH=new.shape[1],
                TO_BF16=to_bf16,
                WRITE=write,
                TILE=TILE,
                **rule,
                enable_fp_fusion=False,
            )
        return found

    run(counts := codes.new_zeros(len(new) + 1, dtype=torch.int32), 1, False)
    starts = counts.cumsum(0, dtype=torch.int32)
    indices, values = run(starts, int(starts[-1]) + 1, True)
    return indices[:-1], values[:-1]


def _trial(device: torch.device) -> bool:
    new = (torch.arange(3 * (TILE + 5), device=device) / 7).sin().view(3, -1)
    found = []
    for kernel in (True, False):
        codes, scales = new.new_ones(new.shape, dtype=torch.int8), new.new_tensor([0, 0.01, 1])
        found.append([*grid_diff(new, codes, scales, torch.bfloat16, kernel=kernel), codes, scales])
    return all(map(torch.equal, *found))
