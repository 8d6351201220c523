"""How much of its device's memory the engine may take."""

import math

import torch

from pulse_p2p.machine import free_memory, is_wsl

# Of what is free, for the cache. A full GPU raises, but a full host kills the node, so its margin is wider.
_GPU_SHARE, _HOST_SHARE = 0.8, 0.5
_AFTER_SHORTAGE = 0.75
_WSL_SPARE = 256 << 20  # for what CUDA allocates by itself, such as kernels and graphs


class Room:
    def __init__(self, device: torch.device) -> None:
        self.device, self._ceiling = device, math.inf

    def lower(self, before: int) -> None:
        """After the device has run out."""
        self._ceiling = _AFTER_SHORTAGE * before

    def lift(self) -> None:
        self._ceiling = math.inf

    def bytes(self, allocated: int, used: int) -> int:
        """For a cache in all, given what it has now. On the host, what it does not use is still free."""
        if self.device.type != "cuda":
            return int(min(_HOST_SHARE * (free_memory() + used), self._ceiling))
        free = _within_reach(self.device) - torch.cuda.memory_allocated(self.device)
        return int(min(_GPU_SHARE * (free + allocated), self._ceiling))


def confine(device: torch.device) -> None:
    """Under WSL, makes torch raise rather than allocate past what the card has free.

    Windows' driver would put the rest into the host's memory, where every step reads it over PCIe.
    """
    if device.type == "cuda" and is_wsl():
        index = torch.cuda.current_device() if device.index is None else device.index
        most = max(_within_reach(device) - _WSL_SPARE, 0)
        torch.cuda.set_per_process_memory_fraction(most / torch.cuda.mem_get_info(device)[1], index)


def _within_reach(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
