"""Publishes a model whose tensors are spread over the ranks of a torch.distributed job, as by FSDP2.

The sending rank names the tensor that it wants next, and all ranks gather it. So only two tensors are ever
whole, and whatever goes wrong on the sender, its last word releases the others.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pulse_p2p.records.layout import Block
from pulse_p2p.weights.source import find_layout
from pulse_p2p.weights.tensors import TORCH_DTYPES, elements, find_ties, is_sharded, specs_of, to_numpy

_DONE = -1
_KEPT = 2  # finding a tied head compares two


def own_rank() -> int:
    """torchrun's variables tell it before the process group exists."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and "WORLD_SIZE" in os.environ else 0


class _Shards:
    def __init__(self, tensors: dict[str, torch.Tensor], dtype: str | None, sender: int) -> None:
        self.tensors: dict[str, Any] = dict(sorted(tensors.items()))
        self.specs = {spec.name: spec for spec in specs_of(self.tensors, dtype)}
        self.places = {name: place for place, name in enumerate(self.tensors)}
        self._names, self._sender = list(self.tensors), sender
        self._device = next(t.device_mesh.device_type for t in self.tensors.values() if is_sharded(t))

    def call(self, place: int) -> torch.Tensor | None:
        """Every rank gets the tensor that the sender names, or None if that is `_DONE`."""
        dist.broadcast(word := torch.tensor(place, device=self._device), self._sender)
        if (place := int(word)) == _DONE:
            return None
        name = self._names[place]
        tensor = self.tensors[name].to(TORCH_DTYPES[self.specs[name].dtype])
        return tensor.to(self._device).full_tensor() if is_sharded(tensor) else tensor


class ShardedSource:
    """Only the thread that made it may read it."""

    def __init__(self, shards: _Shards) -> None:
        self._shards = shards
        self._whole: dict[str, torch.Tensor] = {}
        local = {name: t.to_local() if is_sharded(t) else t for name, t in shards.tensors.items()}
        self.layout = find_layout(shards.specs.values(), find_ties(local), self.read)

    def read(self, block: Block) -> np.ndarray:
        if (name := block.tensor.name) not in self._whole:
            if len(self._whole) >= _KEPT:
                del self._whole[next(iter(self._whole))]
            whole = self._shards.call(self._shards.places[name])
            assert whole is not None
            self._whole[name] = whole
        return to_numpy(elements(self._whole[name], block.start, block.stop).cpu())


@contextmanager
def gathering(tensors: dict[str, torch.Tensor], dtype: str | None) -> Iterator[ShardedSource]:
    """On the sending rank, while all others are in `assist`."""
    shards = _Shards(tensors, dtype, dist.get_rank())
    try:
        yield ShardedSource(shards)
    finally:
        shards.call(_DONE)


def assist(tensors: dict[str, torch.Tensor], dtype: str | None, sender: int) -> None:
    shards = _Shards(tensors, dtype, sender)
    while shards.call(_DONE) is not None:
        pass
