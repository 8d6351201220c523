"""Matches a caller's tensors to a layout, for writing into them."""

from typing import Any

import torch

from pulse_p2p.checkpoints.conversion import Piece, for_loading, is_spare, shapes_of
from pulse_p2p.checkpoints.tensors import dtype_code, identity
from pulse_p2p.errors import LayoutChanged
from pulse_p2p.records.layout import DTYPES, Layout
from pulse_p2p.text import plain

_NOTHING = torch.empty(0)
Targets = list[tuple[str, torch.Tensor]]


class Matcher:
    """Matches a module to a layout by transformers' rules for `model`, which is the module or its like."""

    def __init__(self, layout: Layout, tensors: dict[str, torch.Tensor], model: Any | None) -> None:
        self._layout, self._pieces = layout, {name: Piece(name, ()) for name in tensors}
        self._views: Targets | None = None
        self._spare: frozenset[str] = frozenset()  # what the module has no use for, such as a vision tower
        if model is None:
            return
        found = for_loading(model, shapes_of(tensors), shapes_of(layout.specs))
        if found.computed:
            raise _changed(f"transformers rearranges {plain(min(found.computed))} as it loads it")
        self._pieces = found.missing | found.pieces
        self._spare = frozenset(name for name in found.unused if is_spare(model, layout.specs[name], name))
        if not all(p.stride is None or tensors[p.whole].is_contiguous() for p in found.pieces.values()):
            raise _changed("a fused tensor is not contiguous here")

    def targets(self, tensors: dict[str, torch.Tensor]) -> Targets:
        """For the same tensors each time."""
        if self._views is not None:
            return self._views
        views = {name: piece.of(tensors.get(piece.whole, _NOTHING)) for name, piece in self._pieces.items()}
        targets = match(self._layout, views, cast=True, spare=self._spare)
        # Experts come in thousands. Otherwise nothing is kept, so that moving the module frees its memory.
        if any(piece.stride is not None for piece in self._pieces.values()):
            self._views = targets
        return targets


def match(
    layout: Layout, tensors: dict[str, torch.Tensor], *, cast: bool, spare: frozenset[str] = frozenset()
) -> Targets:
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
    if absent := {spec.name for spec in layout.tensors} - {name for name, _ in targets} - spare:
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


def _changed(difference: str) -> LayoutChanged:
    return LayoutChanged(
        f"These tensors do not have the layout of the new weights: {difference}."
        " They cannot be updated in place; build a model that matches."
    )
