"""Matches a caller's tensors to a layout, for writing into them."""

from collections import defaultdict
from collections.abc import Iterable

import torch

import cuda_ops
from pulse_p2p.codec.change import Change
from pulse_p2p.errors import LayoutChanged
from pulse_p2p.records.layout import DTYPES, Block, Layout
from pulse_p2p.text import plain
from pulse_p2p.weights.tensors import dtype_code, identity, to_torch


def match(layout: Layout, tensors: dict[str, torch.Tensor], *, cast: bool) -> list[tuple[str, torch.Tensor]]:
    """Each stored tensor's name with each distinct tensor that must receive it.

    Either side may leave out a tied name that the other lists.
    """
    targets = {}
    for name, tensor in tensors.items():
        if spec := layout.specs.get(name):
            if tuple(tensor.shape) != spec.shape:
                raise _changed(
                    f"{plain(name)} has the shape {tuple(tensor.shape)} here and {spec.shape} there"
                )
            if not cast and dtype_code(tensor) != spec.dtype:
                raise _changed(
                    f"{plain(name)} is {tensor.dtype} here and torch.{DTYPES[spec.dtype][1]} there"
                )
            targets[spec.name, identity(tensor)] = tensor
    known = {which for _, which in targets}
    for name, tensor in tensors.items():
        if name not in layout.specs and (identity(tensor) not in known or not tensor.numel()):
            raise _changed(f"{plain(name)} exists here but not there")
    if absent := {spec.name for spec in layout.tensors} - {name for name, _ in targets}:
        raise _changed(f"{plain(min(absent))} exists there but not here")
    return [(name, tensor) for (name, _), tensor in targets.items()]


def overlapping(tensors: list[torch.Tensor]) -> set[int]:
    """The places of the tensors whose memory may also be another's."""
    spans = []
    for place, tensor in enumerate(tensors):
        if tensor.numel():
            start = tensor.data_ptr()
            spans.append((str(tensor.device), start, start + _extent(tensor), place))
    found: set[int] = set()
    furthest = ("", 0, 0)
    for device, start, stop, place in sorted(spans):
        if device == furthest[0] and start < furthest[1]:
            found |= {place, furthest[2]}
        if device != furthest[0] or stop > furthest[1]:
            furthest = (device, stop, place)
    return found


def _extent(tensor: torch.Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.element_size()


def pack_changes(changes: Iterable[tuple[str, Block, Change]]) -> list[cuda_ops.Changes]:
    """Changes to named targets, as one pack for each dtype."""
    by_dtype = defaultdict(list)
    for name, block, change in changes:
        if len(change.values):
            indices, dtype = torch.from_numpy(change.all_positions()), block.tensor.dtype
            by_dtype[dtype].append((name, block.start, indices, to_torch(change.values, dtype)))
    return [cuda_ops.pack(parts) for parts in by_dtype.values()]


def _changed(difference: str) -> LayoutChanged:
    return LayoutChanged(
        f"These tensors do not have the layout of the new weights: {difference}."
        " They cannot be updated in place; build a model that matches."
    )
