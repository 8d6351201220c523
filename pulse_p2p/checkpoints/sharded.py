"""What this rank holds of a model that FSDP2 or ZeRO-3 has spread over a torch.distributed run."""

import math
import os
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from pulse_p2p.checkpoints.regions import Box
from pulse_p2p.checkpoints.tensors import is_partitioned, is_sharded
from pulse_p2p.errors import InputError
from pulse_p2p.text import plain

REMEDY = "Pass publish a gathered state dict, or save checkpoints and use `pulse publish`."


def own_rank() -> int:
    """torchrun's variables tell it before the process group exists."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank()
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() and "WORLD_SIZE" in os.environ else 0


def check_sender(rank: object) -> None:
    """With a rank that the run lacks, nobody would send, and nobody would say so."""
    if dist.is_available() and dist.is_initialized():
        size = dist.get_world_size()
    else:
        size = int(given) if (given := os.environ.get("WORLD_SIZE", "")).isdecimal() else 1
    if rank not in range(size):
        raise InputError(
            f"rank must be below {size}, the number of ranks in this run, not {plain(repr(rank), 40)}."
            " With rank=None, this process sends."
        )


def is_only_rank() -> bool:
    return not (dist.is_available() and dist.is_initialized()) or dist.get_world_size() == 1


def whole_shapes(tensors: Mapping[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(t.ds_shape if is_partitioned(t) else t.shape) for name, t in tensors.items()}


class Shard:
    """This rank's part of each tensor, in `local`, and which part that is, in `boxes`."""

    def __init__(self, tensors: Mapping[str, Any]) -> None:
        self.local: dict[str, torch.Tensor] = {}
        self.boxes: dict[str, Box] = {}
        known: dict[object, Box] = {}  # layers are alike, and torch takes long to work one out
        for name, tensor in sorted(tensors.items()):
            if is_sharded(tensor):
                if (kind := (tensor.shape, tensor.placements, id(tensor.device_mesh))) not in known:
                    known[kind] = _box_of(name, tensor)
                local, box = tensor._local_tensor, known[kind]
            elif hasattr(tensor, "ds_shape"):  # also while it is gathered, which may differ from rank to rank
                local, box = _partition(name, tensor)
            else:
                local, box = tensor, Box.run(tensor.numel(), 0, tensor.numel())
            self.local[name], self.boxes[name] = local.detach() if local.requires_grad else local, box


def _box_of(name: str, tensor: Any) -> Box:
    if tensor.device_mesh.get_coordinate() is None:
        return Box.run(tensor.numel(), 0, 0)
    is_partial = any(placement.is_partial() for placement in tensor.placements)
    chunks = [] if is_partial else tensor.__create_chunk_list__()  # as torch's own checkpoints find it
    if len(chunks) != 1 or math.prod(chunks[0].sizes) != tensor._local_tensor.numel():
        raise InputError(f"{plain(name)} is sharded in a way that cannot be read in place. {REMEDY}")
    return Box.of(tensor.shape, chunks[0].offsets, chunks[0].sizes)


def _partition(name: str, tensor: Any) -> tuple[torch.Tensor, Box]:
    """Each rank has equally many elements of the flat tensor, and the last ones are padding."""
    local = getattr(tensor, "ds_tensor", None)
    if local is None or not dist.is_initialized():
        raise InputError(
            f"{plain(name)} is an empty ZeRO-3 placeholder that cannot be gathered here. Call publish on"
            " every rank of the DeepSpeed run, or pass it a gathered state dict."
        )
    if (local.numel(), local.dtype) != (local.ds_numel, tensor.dtype):
        raise InputError(f"DeepSpeed has quantised {plain(name)}, or has moved it to NVMe. {REMEDY}")
    group: Any = tensor.ds_process_group or dist.group.WORLD
    start = group.rank() * local.numel()
    return local, Box.run(tensor.ds_numel, start, start + local.numel())
