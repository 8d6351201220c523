"""Publishes a model whose tensors are spread over the ranks of a torch.distributed run, by FSDP2 or ZeRO-3.

The sending rank names the tensor that it wants next, and all ranks gather it. So only two tensors are ever
whole, and whatever goes wrong on the sender, its last word releases the others.
"""

import os
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from pulse_p2p.checkpoints.conversion import Piece
from pulse_p2p.checkpoints.source import find_layout
from pulse_p2p.checkpoints.tensors import (
    TORCH_DTYPES,
    elements,
    find_ties,
    is_partitioned,
    is_sharded,
    to_numpy,
)
from pulse_p2p.errors import InputError
from pulse_p2p.records.layout import Block, TensorSpec
from pulse_p2p.text import plain

_DONE = -1
_KEPT = 2  # finding a tied head compares two, and an expert's matrices lie in two
_DTYPES = list(TORCH_DTYPES)


def own_rank() -> int:
    """torchrun's variables tell it before the process group exists."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and "WORLD_SIZE" in os.environ else 0


def is_only_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1


def whole_shapes(tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(t.ds_shape if is_partitioned(t) else t.shape) for name, t in tensors.items()}


class Shards:
    def __init__(self, tensors: Mapping[str, Any], sender: int, name: str) -> None:
        """`name` is that of one which is spread over the ranks."""
        self.tensors, spread = tensors, tensors[name]
        self._names, self._sender = sorted(tensors), sender
        self._places = {name: place for place, name in enumerate(self._names)}
        if is_partitioned(spread) and not ("deepspeed" in sys.modules and hasattr(spread, "all_gather")):
            raise InputError(
                f"{plain(name)} is an empty ZeRO-3 placeholder that cannot be gathered here. Call publish on"
                " every rank of the DeepSpeed run, or pass it a gathered state dict."
            )
        self._device = spread.device_mesh.device_type if is_sharded(spread) else spread.device

    @classmethod
    def of(cls, tensors: Mapping[str, Any], sender: int) -> "Shards | None":
        spread = [name for name, tensor in tensors.items() if is_sharded(tensor) or is_partitioned(tensor)]
        return cls(tensors, sender, min(spread)) if spread else None

    def gather(self, name: str, dtype: str) -> torch.Tensor:
        whole = self._call(self._places[name], dtype)
        assert whole is not None
        return whole

    def assist(self) -> None:
        """Holds the other ranks until the sender releases them."""
        while own_rank() != self._sender and self._call(_DONE) is not None:
            pass

    def release(self) -> None:
        if own_rank() == self._sender:
            self._call(_DONE)

    def _call(self, place: int, dtype: str = _DTYPES[0]) -> torch.Tensor | None:
        """Every rank gets the tensor and dtype that the sender names, or None for `_DONE`."""
        dist.broadcast(word := torch.tensor([place, _DTYPES.index(dtype)], device=self._device), self._sender)
        place, number = word.tolist()
        if place == _DONE:
            return None
        tensor, wanted = self.tensors[self._names[place]], TORCH_DTYPES[_DTYPES[number]]
        if is_partitioned(tensor):
            with sys.modules["deepspeed"].zero.GatheredParameters([tensor]):
                return tensor.detach().to(wanted, copy=True)
        return tensor.to(wanted).to(self._device).full_tensor() if is_sharded(tensor) else tensor.to(wanted)


class ShardedSource:
    """Only the thread that made it may read it."""

    def __init__(self, shards: Shards, pieces: Mapping[str, Piece], specs: Mapping[str, TensorSpec]) -> None:
        self._shards, self._pieces = shards, pieces
        self._whole: dict[str, torch.Tensor] = {}
        entire = {name: shards.tensors[piece.whole] for name, piece in pieces.items() if piece.stride is None}
        local = {name: t.to_local() if is_sharded(t) else t for name, t in entire.items()}
        self.layout = find_layout(specs.values(), find_ties(local), self.read)

    def read(self, block: Block) -> np.ndarray:
        piece = self._pieces[block.tensor.name]
        if piece.whole not in self._whole:
            if len(self._whole) >= _KEPT:
                del self._whole[next(iter(self._whole))]
            self._whole[piece.whole] = self._shards.gather(piece.whole, block.tensor.dtype)
        return to_numpy(elements(piece.of(self._whole[piece.whole]), block.start, block.stop).cpu())
