"""Which cards an engine runs on."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from pulse_p2p.engines import drivers
from pulse_p2p.errors import EngineError
from pulse_p2p.text import plain

LEAST_SPARE = 500_000_000  # beside the weights, for one short rollout; a guess


@dataclass(frozen=True)
class Card:
    name: str
    total: int
    free: int
    generation: int | None = None  # NVIDIA's compute capability, without its fraction
    place: Sequence[int] = ()  # on the PCI bus


@dataclass(frozen=True)
class Hardware:
    """An engine's cards as they were before it loaded anything. None are known on a CPU, or on a Mac."""

    cards: tuple[Card, ...] = ()
    share: float = 1.0  # of a model's bytes, the least that each card holds: less if it is split or quantised
    offloaded: float = 0  # bytes of that which stay in host memory
    dtype: str | None = None  # that the engine has been told to compute in
    spare: int = LEAST_SPARE
    is_shared: bool = False  # their memory is the host's

    def weights(self, model_bytes: int) -> float:
        """On each card."""
        return max(model_bytes * self.share - self.offloaded, 0)


def describe(index: int) -> list[Any]:
    """A `Card`'s fields. An engine's own Python runs this too, so it may use nothing but torch."""
    card: Any = torch.cuda.get_device_properties(index)
    try:
        free = card.total_memory if card.is_integrated else torch.cuda.mem_get_info(index)[0]
    except RuntimeError:  # it is too full even to ask
        free = 0
    place = card.pci_domain_id, card.pci_bus_id, card.pci_device_id
    return [card.name, card.total_memory, free, None if torch.version.hip else card.major, place]


def hardware_of(device: torch.device) -> Hardware:
    if device.type != "cuda":
        return Hardware()
    return Hardware((Card(*describe(torch.cuda.current_device() if device.index is None else device.index)),))


def all_sizes() -> list[int]:
    """The memory of each card that torch sees, as `--device cuda:N` counts them."""
    return [torch.cuda.get_device_properties(index).total_memory for index in _numbering()]


def _numbering() -> list[int]:
    cards: list[Any] = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    if torch.version.hip or "CUDA_VISIBLE_DEVICES" in os.environ:
        return [*range(len(cards))]
    return in_bus_order([(card.pci_domain_id, card.pci_bus_id, card.pci_device_id) for card in cards])


def in_bus_order(places: Sequence[Sequence[int]]) -> list[int]:
    """CUDA's number for each card, as nvidia-smi lists them. CUDA itself counts from the fastest."""
    return sorted(range(len(places)), key=lambda index: tuple(places[index]))


def engine_device(name: str | None) -> torch.device:
    """By default a GPU, if the machine has one. `cuda:N` is the card that nvidia-smi calls N."""
    if name is None:
        name = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if name == "cpu" and (fault := drivers.fault(drivers.torch_facts())):
            raise EngineError(fault)
    elif name.partition(":")[0] == "cuda" and not torch.cuda.is_available():
        if fault := drivers.fault(drivers.torch_facts()):
            raise EngineError(fault)
    elif name.startswith("cuda:"):
        name = {f"cuda:{number}": f"cuda:{index}" for number, index in enumerate(_numbering())}.get(
            name, name
        )
    return choose_device(name)


def choose_device(name: str, flag: str = "--device") -> torch.device:
    """In torch's own numbering."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise EngineError(
            f"torch has no device '{plain(name, 40)}'. Give {flag} cpu, or one like cuda:0."
        ) from None
    try:
        torch.ones(1, device=device).item()  # which runs a kernel
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = plain(str(error).partition("\n")[0], 160)
        remedy = (
            "Install a build of torch for this card from pytorch.org, or try"
            if "kernel image" in reason
            else "Try"
        )
        raise EngineError(
            f"The device '{plain(name)}' cannot be used ({reason}). {remedy} {flag} cpu."
        ) from None
    return device
