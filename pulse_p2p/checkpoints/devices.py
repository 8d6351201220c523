"""What is asked of the devices that a caller's tensors are on."""

from collections.abc import Iterable

import torch

# An optimizer allocates its state at the end of its first step, so only the second has it beside activations.
STEPS_TO_SEE = 2


def spare_memory(device: torch.device) -> int:
    """What a GPU would have free when this process next takes the most that it has taken. Elsewhere, 0."""
    if device.type != "cuda":
        return 0
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_reserved(device)


def wait_for(tensors: Iterable[torch.Tensor]) -> None:
    """Until their devices have done all that is queued, on any stream.

    Other threads read on the default stream, which does not wait for one that the caller has made.
    """
    for device in {tensor.device for tensor in tensors}:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
