"""A model that holds one layer at a time, and takes many rollouts through that layer before the next.

Each rollout is read by an ordinary forward pass, in a greenlet of its own, which pauses before every layer.
So nothing is padded, nothing depends on the model's family, and the weights make one trip for all rollouts.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import nn

from pulse_p2p.engines.hf.decoder import Traits
from pulse_p2p.engines.hf.deferred import Deferred
from pulse_p2p.engines.hf.loading import load_deferred
from pulse_p2p.engines.hf.products import in_slices, quicken
from pulse_p2p.limits import MIB
from pulse_p2p.machine import release_free_memory
from pulse_p2p.records.version import VersionInfo

T = TypeVar("T")
_BETWEEN_RELEASES = 48 * MIB


class _Slot(NamedTuple):
    table: dict[str, Any]  # a module's parameters or buffers
    name: str
    stored: torch.Tensor


class LayeredModel:
    """For one thread. `read` gives a tensor of a version, which must have the layout and files of `info`."""

    def __init__(self, info: VersionInfo, read: Callable[[int, str], torch.Tensor]) -> None:
        self.info, self._version = info, info.version
        self.model = load_deferred(info, lambda name: read(self._version, name))
        quicken(self.model)
        self.traits, self.served = Traits.of(self.model), self.model.dtype
        self._device, self._dtype = torch.device("cpu"), self.served
        self._all, self._units = _slots(self.model), {unit: _slots(unit) for unit in _units(self.model)}
        self._held: tuple[int, nn.Module] | None = None
        self._loaded = 0  # bytes, since memory was last released
        self._spare: list[torch.Tensor] = []  # the memory of the last layer
        # The embedding and the head are the largest, so they stay as they are stored, and results are cast.
        self._wide = {unit for unit in self._units if isinstance(unit, nn.Linear | nn.Embedding)}
        for unit in self._units:
            unit.register_forward_pre_hook(self._wait_for)
            if isinstance(unit, nn.Embedding):
                unit.register_forward_hook(lambda _unit, _given, output: output.to(self._dtype))
            elif type(unit) is nn.Linear:
                unit.forward = partial(_widened, unit, unit.forward)  # type: ignore[method-assign]
            else:
                self._wide.discard(unit)

    def unit_bytes(self, dtype: torch.dtype) -> int:
        """The most that its weights take at a time."""

        def of(unit: nn.Module) -> int:
            counts = [slot.stored.numel() for slot in self._units[unit] if isinstance(slot.stored, Deferred)]
            width = self.served.itemsize if unit in self._wide else dtype.itemsize
            return sum(counts) * width + (width != self.served.itemsize) * 2 * max(counts, default=0)

        return max(map(of, self._units))

    def at(self, version: int) -> Any:
        """For a job. Its forward passes from now on are of this version."""
        self._version = version
        return self.model

    @torch.inference_mode()
    def run(
        self,
        jobs: Sequence[Callable[[], T]],
        device: torch.device,
        dtype: torch.dtype,
        between: Callable[[], None] = lambda: None,
    ) -> list[T]:
        """`between` is called before each job's turn, and may raise."""
        self._device, self._dtype, results = device, dtype, dict[int, T]()
        self._place(self._all)
        runners = [greenlet(lambda n=n, job=job: results.update({n: job()})) for n, job in enumerate(jobs)]
        try:
            wishes = {runner: runner.switch() for runner in runners}
            while wishes := {runner: wish for runner, wish in wishes.items() if wish}:
                # The oldest version first, so that rollouts which span versions meet again.
                self._hold(wanted := min(wishes.values(), key=lambda wish: wish[0]))
                for runner in [runner for runner, wish in wishes.items() if wish == wanted]:
                    between()
                    self._version = wanted[0]
                    wishes[runner] = runner.switch()
        finally:
            for runner in filter(None, runners):
                runner.throw()
            self._held, self._spare, self._device = None, [], torch.device("cpu")
            self._place(self._all)
        return [results[n] for n in range(len(jobs))]

    def _wait_for(self, unit: nn.Module, _given: object) -> None:
        if self._held != (wish := (self._version, unit)):
            conductor: Any = getcurrent().parent
            conductor.switch(wish)

    def _hold(self, wanted: tuple[int, nn.Module]) -> None:
        if self._held:
            self._place(self._units[self._held[1]])
        self._version, unit = self._held = wanted
        weights = [(slot, each) for slot in self._units[unit] if isinstance(each := slot.stored, Deferred)]
        self._loaded += sum(stored.nbytes for _, stored in weights)
        if self._loaded > _BETWEEN_RELEASES and self._device.type == "cpu":  # growing caches leave many holes
            self._loaded = 0
            release_free_memory()
        # Layers take turns in the same memory. Given back each time, malloc would scatter caches through it.
        spare, self._spare = [] if unit in self._wide else self._spare, []
        for slot, stored in weights:
            if unit in self._wide:
                made = self._made(stored, stored.dtype)
            else:
                kind = stored.shape, self._cast(slot)
                place = next((n for n, each in enumerate(spare) if (each.shape, each.dtype) == kind), None)
                made = (
                    torch.empty(kind[0], dtype=kind[1], device=self._device)
                    if place is None
                    else spare.pop(place)
                )
                self._spare.append(made.copy_(self._made(stored, stored.dtype)))
            slot.table[slot.name] = nn.Parameter(made, requires_grad=False)

    def _place(self, slots: list[_Slot]) -> None:
        """Weights that are not held can still be used, at the cost of reading them each time."""
        for slot in slots:
            if isinstance(stored := slot.stored, Deferred):
                like = torch.empty(stored.shape, dtype=self._cast(slot), device="meta")
                slot.table[slot.name] = Deferred(partial(self._made, stored, like.dtype), like, self._device)
            else:  # computed from the config, such as rotary frequencies
                slot.table[slot.name] = stored.to(self._device)

    def _cast(self, slot: _Slot) -> torch.dtype:
        """What the model keeps in a precision of its own stays so."""
        return self._dtype if slot.stored.dtype == self.served else slot.stored.dtype

    def _made(self, stored: Deferred, dtype: torch.dtype) -> torch.Tensor:
        return stored.make().to(self._device).to(dtype)


def _units(module: nn.Module) -> Iterator[nn.Module]:
    """The layers, and the matrices outside them."""
    for child in module.children():
        if isinstance(module, nn.ModuleList) or isinstance(child, nn.Linear | nn.Embedding):
            yield child
        else:
            yield from _units(child)


def _slots(module: nn.Module) -> list[_Slot]:
    tables = (table for each in module.modules() for table in (each._parameters, each._buffers))
    return [_Slot(table, name, held) for table in tables for name, held in table.items() if held is not None]


def _widened(
    linear: nn.Linear, plain: Callable[[torch.Tensor], torch.Tensor], hidden: torch.Tensor
) -> torch.Tensor:
    return plain(hidden) if linear.weight.dtype == hidden.dtype else in_slices(linear, hidden, hidden.dtype)
