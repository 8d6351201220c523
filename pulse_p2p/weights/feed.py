"""Carries new versions from the replica into torch modules, and to engines that load changes themselves.

The replica follows the swarm at once, but an engine can only change its weights between generations. So the
feed *binds* each module to the version that it holds, and keeps the changes since in a backlog. An update
writes those changes in order, and then compares a checksum of each live tensor with the replica's. Whenever
the feed cannot be sure of a module (it has moved, its changes were dropped, or a checksum is off), the
binding ends, and the module gets a full copy.
"""

import logging
import math
import threading
import weakref
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch

from cuda_ops.changes import as_bits
from pulse_p2p.checkpoints.tensors import Weights, identity, named_tensors, rules_of, to_torch
from pulse_p2p.errors import LayoutChanged, MachineError
from pulse_p2p.records.layout import Layout
from pulse_p2p.text import plain
from pulse_p2p.weights.backlog import Backlog, Intake
from pulse_p2p.weights.grid import Served
from pulse_p2p.weights.packing import Packed
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.sites import Sites, replica_sums
from pulse_p2p.weights.targets import Matcher, overlapping

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Binding:
    """A module holds `version`, for as long as its tensors stay where they were."""

    era: int
    version: int
    tensors: dict[str, tuple[object, ...]]
    checksums: Counter[str]  # the replica's, at that version
    matcher: Matcher | None = None
    sites: Sites | None = None


class Feed:
    """Keeps each version's changes while a module waits for them. One that is too far behind gets a copy."""

    def __init__(self) -> None:
        self.upload_to: torch.device | None = None  # so that an update there need not wait for the upload
        self._lock = threading.Lock()
        self._bindings: weakref.WeakKeyDictionary[Any, _Binding] = weakref.WeakKeyDictionary()
        self._backlog = Backlog()
        self._version = self._era = 0
        self._layout = Layout.of((), {})

    @property
    def wanted(self) -> bool:
        return len(self._bindings) > 0

    def intake(self, layout: Layout) -> Intake | None:
        """For the changes from the last version to the next, if they are of use."""
        with self._lock:
            self._trim()
        return Intake(self._backlog, layout) if self.wanted and layout == self._layout else None

    def add(self, version: int, layout: Layout, intake: Intake | None) -> None:
        """A whole version, with all its changes from the one before if they are known."""
        step = intake.finish(version) if intake else None
        if step and self.upload_to:
            step.upload(self.upload_to)
        with self._lock:
            if step:
                self._backlog.append(self._version, step)
            else:
                self._backlog.drop_before(math.inf)
            self._version, self._layout = version, layout
            self._trim()

    def clear(self) -> None:
        """Version numbers may be used again, so no module is known to hold any."""
        with self._lock:
            self._bindings.clear()
            self._version, self._layout = 0, Layout.of((), {})
            self._era += 1
            self._trim()

    def scatter(self, model: Weights) -> int | None:
        """Brings a module that `copy` has seen to the newest version, or returns None if it needs a copy."""
        if not isinstance(model, torch.nn.Module):
            return None
        tensors = named_tensors(model)
        with self._lock:
            binding, newest = self._bindings.get(model), self._version
            path = self._backlog.path(binding.version, newest) if binding else None
        if (
            binding is None
            or binding.matcher is None
            or binding.sites is None
            or path is None
            or binding.tensors != _identities(tensors)
        ):
            return None
        if not path:
            return newest

        targets, checksums = binding.matcher.targets(tensors), binding.checksums.copy()
        # New bits can be written twice, so after an error the next call simply starts over.
        for step in path:
            checksums.update(step.checksums)
            for changes in step.uploaded or step.changes:
                binding.sites.scatter(changes, targets)
            step.uploaded = None
        torch.autograd.graph.increment_version(tensors.values())  # as torch's own writes in place would
        if wrong := binding.sites.first_wrong(targets, checksums):
            log.warning(
                "After an update, %s differs from the replica; copying all weights again.", plain(wrong)
            )
            self._bind(model, None)
            return None
        self._bind(model, replace(binding, version=newest, checksums=checksums))
        return newest

    def copy(self, model: Weights, replica: Replica, version: int, like: Any | None = None) -> None:
        """Copies every tensor of a replica that is whole and that nobody is writing to.

        `like` is the transformers model whose names these are, if `model` is not one itself.
        """
        tensors = named_tensors(model)
        matcher = Matcher(replica.layout.served, tensors, like or rules_of(model))
        targets = matcher.targets(tensors)
        tied_only_here = _check_ties(replica, targets)
        self._bind(model, None)
        with torch.inference_mode():  # which may write to any tensor, even one made in that mode
            for name, tensor in targets:
                tensor.copy_(replica_tensor(replica, name))
        checksums, sites = replica_sums(replica), Sites(replica.layout.served, targets)
        if wrong := sites.first_wrong(targets, checksums):
            raise MachineError(
                f"{plain(wrong)} does not hold what was just copied to it. Check its device's memory."
            )
        if not tied_only_here:  # those must be compared again at each version
            self._bind(model, _Binding(self._era, version, _identities(tensors), checksums, matcher, sites))

    def follow(self, holder: object, version: int | None) -> None:
        self._keep(holder, None if version is None else _Binding(self._era, version, {}, Counter()))

    def changes(self, holder: object, version: int) -> list[Packed] | None:
        """From the version that `follow` named to this one, unless they are not all here."""
        with self._lock:
            binding = self._bindings.get(holder)
            path = self._backlog.path(binding.version, version) if binding else None
        return None if path is None else [changes for step in path for changes in step.changes]

    def is_bound(self, model: torch.nn.Module) -> bool:
        """False once a module is no longer known to hold a whole version."""
        return model in self._bindings

    def _bind(self, model: Weights, binding: _Binding | None) -> None:
        if isinstance(model, torch.nn.Module):
            self._keep(model, binding)

    def _keep(self, holder: object, binding: _Binding | None) -> None:
        with self._lock:
            if binding and binding.era == self._era:
                # The steps that it has taken stay until the next `intake`. Freeing a 7B model's takes 0.1 s,
                # which the engine would spend paused.
                self._bindings[holder] = binding
            else:
                self._bindings.pop(holder, None)
                self._trim()

    def _trim(self) -> None:
        self._backlog.drop_before(min((each.version for each in self._bindings.values()), default=math.inf))


def replica_tensor(replica: Replica, name: str) -> torch.Tensor:
    """As an engine holds it. Unless the replica has it as codes, it is a view of the replica's memory."""
    spec = replica.layout.served.specs[name]
    return to_torch(Served.of(replica).tensor(name), spec.dtype).view(spec.shape)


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
