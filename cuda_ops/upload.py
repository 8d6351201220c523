"""Moves host memory to a GPU through two small pinned buffers, filling one while the other is sent.

Pinning a whole update would take hundreds of megabytes, and WSL's driver refuses at about 500 MB in all.
"""

import functools
import threading
import warnings
from collections import deque
from typing import Any

import torch

PIECE = 16 << 20  # bytes in each buffer; a guess until it has been timed on a GPU

_lock = threading.Lock()


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """As `tensor.to(device)`, on the current stream. Unless it is pinned, `tensor` may change at once."""
    if device.type != "cuda" or not tensor.is_cpu or not tensor.is_contiguous():
        return tensor.to(device)
    if tensor.is_pinned():
        return tensor.to(device, non_blocking=True)
    target = torch.empty_like(tensor, device=device)
    relay(tensor, target)
    return target


def relay(source: torch.Tensor, target: torch.Tensor) -> None:
    pieces = (tensor.view(-1).view(torch.uint8).split(PIECE) for tensor in (source, target))
    for piece, place in zip(*pieces, strict=True):
        with _lock, torch.inference_mode():
            if not (buffers := _buffers()):
                place.copy_(piece)
                continue
            buffer, sent = buffers[0]
            if sent is not None:
                sent.synchronize()
            place.copy_(buffer[: len(piece)].copy_(piece), non_blocking=True)
            buffers[0] = buffer, torch.cuda.current_stream(target.device).record_event()
            buffers.rotate()


def pinned(count: int, dtype: torch.dtype) -> torch.Tensor | None:
    """None if the driver refuses."""
    try:
        return torch.empty(count, dtype=dtype, pin_memory=True)
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        warnings.warn(f"Memory cannot be pinned ({reason}); uploads will be slower", stacklevel=2)
        return None


@functools.cache
def _buffers() -> deque[tuple[torch.Tensor, Any]]:
    """Each with the event that ends its last copy."""
    memory = pinned(2 * PIECE, torch.uint8)
    return deque(() if memory is None else ((buffer, None) for buffer in memory.chunk(2)))
