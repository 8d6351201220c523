"""Carries new versions from the replica into torch modules, and to engines that load changes themselves."""

import logging
import threading
import weakref
from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

import cuda_ops
from cuda_ops.changes import as_bits
from pulse_p2p.errors import LayoutChanged, MachineError
from pulse_p2p.limits import HISTORY, MIB
from pulse_p2p.records.layout import Layout
from pulse_p2p.text import plain
from pulse_p2p.weights import sums
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.targets import match, overlapping, pack_changes
from pulse_p2p.weights.tensors import Weights, identity, named_tensors, to_torch
from pulse_p2p.weights.transitions import Patched

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Step:
    version: int
    changes: list[cuda_ops.Changes]
    checksums: Counter[str]  # what it adds to each tensor's


@dataclass(frozen=True)
class _Binding:
    """A module holds `version`, for as long as its tensors stay where they were."""

    era: int
    version: int
    tensors: dict[str, tuple[object, ...]]
    checksums: Counter[str]  # the replica's, at that version


class Feed:
    """Queues each version's changes while a module is waiting for them.

    The queue is capped at a quarter of the model. A module that falls off its end gets a full copy.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._bindings: weakref.WeakKeyDictionary[Any, _Binding] = weakref.WeakKeyDictionary()
        self._steps: dict[int, _Step] = {}  # by the version that each starts from
        self._version = self._era = 0
        self._layout = Layout.of((), {})

    @property
    def wanted(self) -> bool:
        return len(self._bindings) > 0

    def add(self, version: int, layout: Layout, patched: list[Patched] | None) -> None:
        """A whole version, with all its changes from the one before if they are known."""
        room, step = max(layout.nbytes // 4, MIB), None
        if patched is not None and layout == self._layout:
            step = _step(version, patched, room)
        with self._lock:
            self._steps = self._steps | {self._version: step} if step else {}
            self._version, self._layout = version, layout
            oldest = min((binding.version for binding in self._bindings.values()), default=version)
            for start in sorted(self._steps, reverse=True):
                room -= sum(packed.nbytes for packed in self._steps[start].changes)
                if room < 0 or start < max(oldest, version - HISTORY):
                    del self._steps[start]

    def clear(self) -> None:
        """Version numbers may be used again, so no module is known to hold any."""
        with self._lock:
            self._bindings.clear()
            self._steps, self._version, self._layout = {}, 0, Layout.of((), {})
            self._era += 1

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
        if not (path := _path(steps, binding.version, newest)):
            return None if path is None else newest

        targets, checksums = match(layout, tensors, cast=True), binding.checksums.copy()
        # New bits can be written twice, so after an error the next call simply starts over.
        for step in path:
            checksums.update(step.checksums)
            for changes in step.changes:
                cuda_ops.scatter(changes, targets)
        if wrong := sums.first_wrong(layout, targets, checksums):
            log.warning(
                "After an update, %s differs from the replica; copying all weights again.", plain(wrong)
            )
            self._bind(model, None)
            return None
        self._bind(model, _Binding(binding.era, newest, binding.tensors, checksums))
        return newest

    def copy(self, model: Weights, replica: Replica, version: int) -> None:
        """Copies every tensor of a replica that is whole and that nobody is writing to."""
        tensors = named_tensors(model)
        targets = match(replica.layout, tensors, cast=True)
        tied_only_here = _check_ties(replica, targets)
        self._bind(model, None)
        with torch.inference_mode():  # which may write to any tensor, even one made in that mode
            for name, tensor in targets:
                tensor.copy_(replica_tensor(replica, name))
        checksums = sums.replica_sums(replica)
        if wrong := sums.first_wrong(replica.layout, targets, checksums):
            raise MachineError(
                f"{plain(wrong)} does not hold what was just copied to it. Check its device's memory."
            )
        if not tied_only_here:  # those must be compared again at each version
            self._bind(model, _Binding(self._era, version, _identities(tensors), checksums))

    def follow(self, holder: object, version: int | None) -> None:
        with self._lock:
            self._bindings.pop(holder, None)
            if version is not None:
                self._bindings[holder] = _Binding(self._era, version, {}, Counter())

    def changes(self, holder: object, version: int) -> list[cuda_ops.Changes] | None:
        """From the version that `follow` named to this one, unless they are not all here."""
        with self._lock:
            binding = self._bindings.get(holder)
            path = _path(self._steps, binding.version, version) if binding else None
        return None if path is None else [changes for step in path for changes in step.changes]

    def is_bound(self, model: torch.nn.Module) -> bool:
        """False once a module is no longer known to hold a whole version."""
        return model in self._bindings

    def _bind(self, model: Weights, binding: _Binding | None) -> None:
        if isinstance(model, torch.nn.Module):
            with self._lock:
                self._bindings.pop(model, None)
                if binding and binding.era == self._era:
                    self._bindings[model] = binding


def replica_tensor(replica: Replica, name: str) -> torch.Tensor:
    """A view of the replica's memory."""
    spec = replica.layout.specs[name]
    return to_torch(replica.tensor(spec), spec.dtype).view(spec.shape)


def _path(steps: dict[int, _Step], start: int, stop: int) -> list[_Step] | None:
    path = []
    while start != stop and start in steps:
        path.append(steps[start])
        start = steps[start].version
    return path if start == stop else None


def _identities(tensors: dict[str, torch.Tensor]) -> dict[str, tuple[object, ...]]:
    return {name: identity(tensor) for name, tensor in tensors.items()}


def _check_ties(replica: Replica, targets: list[tuple[str, torch.Tensor]]) -> bool:
    """Whether tensors that the layout keeps apart are one in the module. Then they have to be equal."""
    shared = [targets[place] for place in overlapping([tensor for _, tensor in targets])]
    first: dict[object, torch.Tensor] = {}
    for name, tensor in shared:
        bits = as_bits(replica_tensor(replica, name))
        if not torch.equal(first.setdefault(identity(tensor), bits), bits):
            raise LayoutChanged(f"{plain(name)} is tied to another tensor here, but not in the new weights.")
    return len(first) < len(shared)


def _step(version: int, patched: list[Patched], room: int) -> _Step | None:
    if sum(len(each.change.values) * (4 + each.change.values.itemsize) for each in patched) > room:
        return None
    changes = pack_changes((each.block.tensor.name, each.block, each.change) for each in patched)
    return _Step(version, changes, sums.by_tensor((each.block, each.checksum) for each in patched))
