"""Writes versions into a torch module: all of the first, and then only the changes.

After each, a checksum of every live tensor must be the one that the weights and their changes lead to.
"""

import logging
import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

import cuda_ops
from cuda_ops.changes import as_bits
from pulse_p2p.checkpoints.devices import spare_memory
from pulse_p2p.checkpoints.tensors import Weights, identity, named_tensors, rules_of, to_torch
from pulse_p2p.codec import checksum, pool
from pulse_p2p.errors import LayoutChanged, MachineError
from pulse_p2p.text import plain
from pulse_p2p.updates.changes import Changes
from pulse_p2p.updates.sites import Sites
from pulse_p2p.updates.snapshot import Served
from pulse_p2p.updates.targets import Matcher, Targets, overlapping

log = logging.getLogger(__name__)


class Binding:
    """It does not keep its module alive, so each call is given that."""

    def __init__(self, model: Weights, weights: Served, like: Any | None = None) -> None:
        """Writes nothing, and raises `LayoutChanged` if the weights do not fit.

        `like` is the transformers model whose names these are, if `model` is not one itself.
        """
        tensors = named_tensors(model)
        self._matcher = Matcher(weights.layout, tensors, like or rules_of(model))
        targets = self._matcher.targets(tensors)
        # Tensors that are tied only here must be compared again at each version.
        self.takes_changes = not _check_ties(weights, targets)
        self._sites, self._identities = Sites(weights.layout, targets), _identities(tensors)
        self._checksums = Counter[str]()
        self._uploads = weakref.WeakKeyDictionary[Changes, list[cuda_ops.Changes]]()

    def copy(self, model: Weights, weights: Served) -> None:
        targets = self._matcher.targets(named_tensors(model))
        with torch.inference_mode():  # which may write to any tensor, even one made in that mode
            for name, tensor in targets:
                tensor.copy_(weights.in_torch(name))
        self._checksums = _checksums(weights)
        if wrong := self._sites.first_wrong(targets, self._checksums):
            raise MachineError(
                f"{plain(wrong)} does not hold what was just copied to it. Check its device's memory."
            )

    def upload(self, changes: Changes, device: torch.device) -> None:
        """From any thread, ahead of `write`. Not if that could leave a running batch short of memory."""
        if 2 * changes.nbytes <= spare_memory(device):
            self._uploads[changes] = [packed.to(device) for packed in _in_torch(changes)]

    def write(self, model: torch.nn.Module, steps: Sequence[Changes]) -> bool:
        """False if the module needs a copy. New bits can be written twice, so an error can be retried."""
        tensors = named_tensors(model)
        if self._identities != _identities(tensors):
            return False
        if not steps:
            return True
        targets, checksums = self._matcher.targets(tensors), self._checksums.copy()
        for changes in steps:
            checksums.update(changes.checksums)
            for packed in self._uploads.pop(changes, None) or _in_torch(changes):
                self._sites.scatter(packed, targets)
        torch.autograd.graph.increment_version(tensors.values())  # as torch's own writes in place would
        if wrong := self._sites.first_wrong(targets, checksums):
            log.warning("After an update, %s differs from the replica.", plain(wrong))
            return False
        self._checksums = checksums
        return True


def _in_torch(changes: Changes) -> list[cuda_ops.Changes]:
    return [
        cuda_ops.Changes(packed.runs, torch.from_numpy(indices), to_torch(values, packed.dtype))
        for packed in changes.packs
        for indices, values in [changes.arrays(packed)]
    ]


def _identities(tensors: dict[str, torch.Tensor]) -> dict[str, tuple[object, ...]]:
    return {name: identity(tensor) for name, tensor in tensors.items()}


def _checksums(weights: Served) -> Counter[str]:
    """Each tensor's, not yet reduced by the modulus."""
    blocks, sums = weights.layout.blocks, Counter[str]()
    parts = pool.run(lambda block: checksum.of(weights.read(block), block.start), blocks, None)
    for block, part in zip(blocks, parts, strict=True):
        sums[block.tensor.name] += part
    return sums


def _check_ties(weights: Served, targets: Targets) -> bool:
    """Whether tensors that the layout keeps apart are one in the module. Then they have to be equal."""
    shared = [targets[place] for place in overlapping([tensor for _, tensor in targets])]
    first: dict[object, torch.Tensor] = {}
    for name, tensor in shared:
        bits = as_bits(weights.in_torch(name))
        if not torch.equal(first.setdefault(identity(tensor), bits), bits):
            raise LayoutChanged(f"{plain(name)} is tied to another tensor here, but not in the new weights.")
    return len(first) < len(shared)
