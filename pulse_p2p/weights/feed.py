"""Carries new versions from the replica into torch modules."""

import threading
import weakref
from collections import defaultdict
from dataclasses import dataclass

import torch

import cuda_ops
from cuda_ops.changes import as_bits
from pulse_p2p.codec.change import Change
from pulse_p2p.errors import LayoutChanged
from pulse_p2p.limits import HISTORY, MIB
from pulse_p2p.records.layout import Block, Layout
from pulse_p2p.text import plain
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.targets import match, overlapping
from pulse_p2p.weights.tensors import Weights, identity, named_tensors, to_torch


@dataclass(frozen=True)
class _Step:
    version: int
    changes: list[cuda_ops.Changes]


@dataclass(frozen=True)
class _Binding:
    """A module holds `version`, for as long as its tensors stay where they were."""

    version: int
    tensors: dict[str, tuple[object, ...]]


class Feed:
    """Queues each version's changes while a module is waiting for them.

    The queue is capped at a quarter of the model. A module that falls off its end gets a full copy.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bindings: weakref.WeakKeyDictionary[torch.nn.Module, _Binding] = weakref.WeakKeyDictionary()
        self._steps: dict[int, _Step] = {}  # by the version that each starts from
        self._version = 0
        self._layout = Layout.of((), {})

    @property
    def wanted(self) -> bool:
        return len(self._bindings) > 0

    def add(self, version: int, layout: Layout, changes: list[tuple[Block, Change]] | None) -> None:
        """A whole version, with all its changes from the one before if they are known."""
        room = max(layout.nbytes // 4, MIB)
        usable = changes is not None and layout == self._layout
        fits = usable and sum(len(c.values) * (4 + c.values.itemsize) for _, c in changes or ()) <= room
        step = _Step(version, _pack(changes or [])) if fits else None
        with self._lock:
            self._steps = self._steps | {self._version: step} if step else {}
            self._version, self._layout = version, layout
            oldest = min((binding.version for binding in self._bindings.values()), default=version)
            for start in sorted(self._steps, reverse=True):
                room -= sum(packed.nbytes for packed in self._steps[start].changes)
                if room < 0 or start < max(oldest, version - HISTORY):
                    del self._steps[start]

    def scatter(self, model: Weights) -> int | None:
        """Brings a module that `copy` has seen to the newest version, or returns None if it needs a copy."""
        if not isinstance(model, torch.nn.Module):
            return None
        tensors = named_tensors(model)
        with self._lock:
            binding, steps, newest, layout = (
                self._bindings.get(model),
                self._steps,
                self._version,
                self._layout,
            )
        if binding is None or binding.tensors != _identities(tensors):
            return None
        path, version = [], binding.version
        while version != newest:
            if version not in steps:
                return None
            path.append(steps[version])
            version = steps[version].version
        if path:
            targets = match(layout, tensors, cast=True)
            # New bits can be written twice, so after an error the next call simply starts over.
            for step in path:
                for changes in step.changes:
                    cuda_ops.scatter(changes, targets)
            self._bind(model, tensors, newest)
        return newest

    def copy(self, model: Weights, replica: Replica, version: int) -> None:
        """Copies every tensor of a replica that is whole and that nobody is writing to."""
        tensors = named_tensors(model)
        targets = match(replica.layout, tensors, cast=True)
        sources = [replica_tensor(replica, name) for name, _ in targets]
        shared = overlapping([tensor for _, tensor in targets])
        first: dict[object, torch.Tensor] = {}
        for place in shared:
            name, tensor = targets[place]
            if not torch.equal(
                as_bits(first.setdefault(identity(tensor), sources[place])), as_bits(sources[place])
            ):
                raise LayoutChanged(
                    f"{plain(name)} is tied to another tensor here, but not in the new weights."
                )
        with self._lock:
            if isinstance(model, torch.nn.Module):
                self._bindings.pop(model, None)
        with torch.no_grad():
            for (_, tensor), source in zip(targets, sources, strict=True):
                tensor.copy_(source)
        # Tensors that are tied only here must be compared again at each version, so they are never bound.
        if isinstance(model, torch.nn.Module) and len(first) == len(shared):
            self._bind(model, tensors, version)

    def _bind(self, model: torch.nn.Module, tensors: dict[str, torch.Tensor], version: int) -> None:
        with self._lock:
            self._bindings[model] = _Binding(version, _identities(tensors))


def replica_tensor(replica: Replica, name: str) -> torch.Tensor:
    """A view of the replica's memory."""
    spec = replica.layout.specs[name]
    return to_torch(replica.tensor(spec), spec.dtype).view(spec.shape)


def _identities(tensors: dict[str, torch.Tensor]) -> dict[str, tuple[object, ...]]:
    return {name: identity(tensor) for name, tensor in tensors.items()}


def _pack(changes: list[tuple[Block, Change]]) -> list[cuda_ops.Changes]:
    by_dtype = defaultdict(list)
    for block, change in changes:
        if len(change.values):
            spec, indices = block.tensor, torch.from_numpy(change.all_positions())
            by_dtype[spec.dtype].append(
                (spec.name, block.start, indices, to_torch(change.values, spec.dtype))
            )
    return [cuda_ops.pack(parts, pin=torch.cuda.is_initialized()) for parts in by_dtype.values()]
