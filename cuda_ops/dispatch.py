"""Whether a device gets the Triton kernels."""

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch

DEVICES = {"cuda"}  # that get the kernels. In Triton's interpreter, they run on a CPU too.
MOST_ROWS = 1 << 13  # tensors or spans in one launch; a grid may have 65,535 rows


def on(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU, wherever the tensors are."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def use_kernel(device: torch.device, asked: bool | None, trial: Callable[[torch.device], bool]) -> bool:
    """As asked, or else true on a GPU where a small `trial` of the kernel comes out right."""
    if asked is not None:
        return asked
    return device.type in DEVICES and passes(device, trial)


@functools.cache
def passes(device: torch.device, trial: Callable[[torch.device], bool]) -> bool:
    try:
        if trial(device):
            return True
        reason = "it gave a wrong result"
    except Exception as error:  # noqa: BLE001 - a missing Triton, compiler or driver each fail in their own way
        reason = f"{type(error).__name__}: {error}"
    warnings.warn(f"A Triton kernel does not work on {device} ({reason}); using torch instead", stacklevel=2)
    return False
