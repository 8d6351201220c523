"""`diff` for an 8-bit grid: rounds each row to codes and compares them, without writing the rounded rows out.

A *row* here is a group of weights with one scale, and a weight is its code times that. A row keeps its scale
while its largest code stays from `SMALLEST` to `LARGEST`, and otherwise gets the one that makes that code
`FRESH`, which depends on the scales' dtype. A scale in fp16 is rounded up.
"""

import torch

from cuda_ops.changes import as_bits
from cuda_ops.diff import BATCH
from cuda_ops.dispatch import on, use_kernel

LARGEST, SMALLEST = 127, 60
FRESH = {torch.float32: 120, torch.float16: 94}
TINY = 1e-30  # a row below this counts as zeros
TILE = (
    1024  # elements at a time, of one row or of several short ones; a guess until it has been timed on a GPU
)


def grid_diff(
    new: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    dtype: torch.dtype,
    *,
    kernel: bool | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the ascending flat int64 indices and the int8 codes that differ, on the CPU.

    `new` is a matrix, which is cast to `dtype` first. `codes` is like it, and `scales` has fp16 or fp32 for
    each row. Both are overwritten. A row that is not finite gets codes of 0 and a scale of NaN.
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
    fresh, old = (peaks * (1 / FRESH[scales.dtype])).masked_fill(peaks < TINY, 0), scales.float()
    if is_half := scales.dtype == torch.float16:
        normal = ((fresh.view(torch.int32) + 0x1FFF) & ~0x1FFF).view(torch.float32)
        fresh = normal.where(fresh >= 2**-14, (fresh * 2**24).ceil() * 2**-24).half()
    fresh = as_bits(fresh).where(
        fresh.isfinite(), 0x7E00 if is_half else 0x7FC00000
    )  # one NaN on every device
    as_bits(scales).copy_(as_bits(scales).where((SMALLEST * old <= peaks) & (peaks <= LARGEST * old), fresh))
    new_scales = scales.float()[:, None]
    rounded = (wide * (1 / new_scales)).round().where(new_scales > 0, 0).to(torch.int8).view(-1)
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
    rule = {"LARGEST": LARGEST, "RENEWED": 1 / FRESH[scales.dtype], "SMALLEST": SMALLEST, "TINY": TINY}
    columns = min(1 << (new.shape[1] - 1).bit_length(), TILE)
    programs = -(-len(new) // (TILE // columns))

    def run(counts: torch.Tensor, room: int, write: bool) -> tuple[torch.Tensor, torch.Tensor]:
        found = counts.new_empty(room), codes.new_empty(room)
        with on(new.device):
            given = as_bits(new), codes, as_bits(scales), counts, *found, len(new)
            # A fused multiply and add would round once where the rule rounds twice.
            grid_kernel[programs,](
                *given,
                WIDTH=new.shape[1],
                TO_BF16=to_bf16,
                WRITE=write,
                ROWS=TILE // columns,
                COLUMNS=columns,
                **rule,
                enable_fp_fusion=False,
            )
        return found

    run(counts := codes.new_zeros(programs + 1, dtype=torch.int32), 1, False)
    starts = counts.cumsum(0, dtype=torch.int32)
    indices, values = run(starts, int(starts[-1]) + 1, True)
    return indices[:-1], values[:-1]


def _trial(device: torch.device) -> bool:
    found: dict[bool, list[torch.Tensor]] = {True: [], False: []}
    for rows, width, dtype in ((3, TILE + 5, torch.float32), (69, 32, torch.float16)):
        new = (torch.arange(rows * width, device=device) / 7).sin().view(rows, -1)
        for kernel, own in found.items():
            codes = new.new_ones(new.shape, dtype=torch.int8)
            scales = new.new_tensor([0, 0.01, 1] * (rows // 3), dtype=dtype)
            own += [*grid_diff(new, codes, scales, torch.bfloat16, kernel=kernel), codes, scales]
    return all(map(torch.equal, *found.values()))
