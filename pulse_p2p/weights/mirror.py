"""A copy of the last version on the trainer's GPU, so that only changes cross to the host."""

import logging
from collections import Counter

import numpy as np
import torch

import cuda_ops
from pulse_p2p.codec.change import Change, compare
from pulse_p2p.text import size
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.tensors import TORCH_DTYPES, TensorSource, to_numpy

log = logging.getLogger(__name__)


class Mirror:
    def __init__(self, wanted: bool | None) -> None:
        """With None, it is made if it fits, once a training step has shown how much memory that needs."""
        self._wanted = wanted
        self._blocks: list[torch.Tensor] = []
        self._holds: Capture | None = None
        self._base = 0  # the version that it differs from
        self._captures = 0

    def capture(self, source: TensorSource, replica: Replica, version: int) -> Capture:
        """As `Capture.take`."""
        held, self._holds = self._holds, None  # an error below leaves the copy half written
        self._captures += 1
        parts = map(source.on_device, source.layout.blocks)
        # A capture that never became a version is a step that merges with this one.
        merging = held and held.version is None and self._base == version and not held.fresh
        self._base = version
        if (
            held
            and (merging or held.version == version)
            and held.layout == source.layout
            and self._is_beside(source)
        ):
            changes = {}
            found = cuda_ops.diff(zip(parts, self._blocks, strict=True))
            for block, (indices, values) in zip(held.layout.blocks, found, strict=True):
                change, old = Change(indices.numpy(), to_numpy(values)), replica.read(block)
                if merging:
                    change.write(new := np.array(held.read(block)))
                    change = compare(old, new)
                changes[block.key] = change.compact(old)
            self._holds = Capture(held.layout, replica, changes, frozenset(), {})
            return self._holds
        self._blocks = []
        capture = Capture.take(source, replica, version)
        if self._wanted or (self._wanted is None and self._captures > 1 and _fits(source)):
            dtypes = (TORCH_DTYPES[block.tensor.dtype] for block in source.layout.blocks)
            self._blocks = [part.to(dtype, copy=True) for part, dtype in zip(parts, dtypes, strict=True)]
            self._holds = capture
            log.info(
                "Keeping a copy of the weights (%s) beside the model, to find changes there.",
                size(source.layout.nbytes),
            )
        return capture

    def _is_beside(self, source: TensorSource) -> bool:
        blocks = zip(source.layout.blocks, self._blocks, strict=True)
        return all(source.device(block.tensor) == copy.device for block, copy in blocks)


def _fits(source: TensorSource) -> bool:
    """Whether each GPU has twice the room to spare, at the most that training has used so far."""
    needs: Counter[torch.device] = Counter()
    for spec in source.layout.tensors:
        needs[source.device(spec)] += spec.nbytes
    return all(device.type == "cuda" and 2 * need <= _spare(device) for device, need in needs.items())


def _spare(device: torch.device) -> int:
    free, _ = torch.cuda.mem_get_info(device)
    return free + torch.cuda.memory_reserved(device) - torch.cuda.max_memory_reserved(device)
