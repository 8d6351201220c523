"""A checksum of tensors where they lie, so that checking a scatter moves no weights.

It is the sum, modulo 2^64, of each element's bits times an odd factor that depends on its index:

    mixed = (index * STEP mod 2^64) >> 32;  factor = (mixed ^ (mixed >> 15)) | 1

A sum can be taken in any order, and follows a patch at the cost of the changes alone. Any one wrong element
changes it. It is meant for bugs and bad memory, and does not resist an attacker.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch

from cuda_ops.changes import as_bits
from cuda_ops.dispatch import MOST_ROWS, on, use_kernel

STEP = 0x1E3779B97F4A7C15
MODULUS = 1 << 64
TILE = 4096  # elements for each program; a guess until it has been timed on a GPU
_SPAN = 1 << 21


def checksum(tensors: Sequence[torch.Tensor], *, kernel: bool | None = None) -> list[int]:
    """One for each tensor, over its elements in row-major order. `kernel` forces the kernel on or off."""
    totals = [0] * len(tensors)
    groups: dict[tuple[torch.device, torch.dtype], list[tuple[int, torch.Tensor, int]]] = defaultdict(list)
    for place, tensor in enumerate(tensors):
        bits = as_bits(tensor).contiguous()
        groups[bits.device, bits.dtype] += [(place, bits, start) for start in range(0, bits.numel(), _SPAN)]
    for (device, _), spans in groups.items():
        add_up = _launch if use_kernel(device, kernel, _trial) else _with_torch
        for first in range(0, len(spans), MOST_ROWS):
            batch = spans[first : first + MOST_ROWS]
            for (place, _, _), total in zip(
                batch, add_up([span[1:] for span in batch]).tolist(), strict=True
            ):
                totals[place] = (totals[place] + total) % MODULUS
    return totals


def _with_torch(spans: list[tuple[torch.Tensor, int]]) -> torch.Tensor:
    sums = []
    for tensor, start in spans:
        bits = tensor.view(-1)[start : start + _SPAN].long()
        if tensor.element_size() < 8:
            bits &= (1 << 8 * tensor.element_size()) - 1
        mixed = torch.arange(start, start + len(bits), device=bits.device) * STEP >> 32 & 0xFFFFFFFF
        sums.append((bits * (mixed ^ mixed >> 15 | 1)).sum())
    return torch.stack(sums)


def _launch(spans: list[tuple[torch.Tensor, int]]) -> torch.Tensor:
    from cuda_ops.kernels import checksum_kernel

    like = spans[0][0]
    rows = [
        (t.data_ptr() + start * t.element_size(), min(t.numel() - start, _SPAN), start) for t, start in spans
    ]
    grid = (-(-max(row[1] for row in rows) // TILE), len(rows))
    sums = torch.empty(grid[::-1], dtype=torch.int64, device=like.device)
    with on(like.device):
        checksum_kernel[grid](torch.tensor(rows, device=like.device), sums, like, STEP=STEP, TILE=TILE)
    return sums.sum(dim=1)


def _trial(device: torch.device) -> bool:
    tensor = torch.arange(-TILE, TILE + 5, dtype=torch.int16)
    return checksum([tensor.to(device)], kernel=True) == checksum([tensor], kernel=False)
