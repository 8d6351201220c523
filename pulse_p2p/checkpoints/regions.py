"""Which elements of a checkpoint's tensor a rank holds, and where they lie in its shard.

A shard is a box of one of the module's tensors, or a run of its elements. A checkpoint's tensor may be a
slice of that, such as one expert, and may be transposed.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from pulse_p2p.checkpoints.conversion import Piece

_Sizes = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Box:
    """Some of a tensor's elements, in row-major order. A *run* of them has the shape of the flat tensor."""

    shape: _Sizes
    starts: _Sizes
    sizes: _Sizes

    @classmethod
    def run(cls, total: int, start: int, stop: int) -> "Box":
        return cls((total,), (start,), (max(min(stop, total) - start, 0),))

    @classmethod
    def of(cls, shape: Sequence[int], starts: Sequence[int], sizes: Sequence[int]) -> "Box":
        """As a run, if it has no gaps."""
        box = cls(tuple(shape), tuple(starts), tuple(sizes))
        lead = next((dim for dim, size in enumerate(box.sizes) if size > 1), len(shape))
        if box.count and box.sizes[lead + 1 :] != box.shape[lead + 1 :]:
            return box
        first = _dot(starts, _strides(box.shape))
        return cls.run(math.prod(shape), first, first + box.count)

    @property
    def count(self) -> int:
        return math.prod(self.sizes)

    @property
    def is_run(self) -> bool:
        return len(self.shape) == 1

    def before(self, position: int) -> int:
        """How many of its elements come before that one of the tensor."""
        count, inner = 0, self.count
        for stride, start, size in zip(_strides(self.shape), self.starts, self.sizes, strict=True):
            index, position = divmod(position, stride)
            inner //= size
            count += min(max(index - start, 0), size) * inner
            if not start <= index < start + size:
                break
        return count

    def positions(self, own: np.ndarray) -> np.ndarray:
        """In the tensor, of its elements with these numbers."""
        strides = _strides(self.shape)
        own = own.astype(np.int64)
        found = own + _dot(self.starts, strides)
        for dim in range(len(self.shape) - 1, 0, -1):  # each full turn of a dimension skips a gap
            own //= self.sizes[dim]
            found += own * (self.shape[dim] - self.sizes[dim]) * strides[dim]
        return found

    def whole_groups(self, group: int) -> range:
        """Those of its elements that fill groups of a row. A box with gaps that cuts any group has none."""
        if self.is_run:
            skipped = -self.starts[0] % group
            return range(skipped, skipped + max(self.count - skipped, 0) // group * group)
        return range(0 if self.starts[-1] % group or self.sizes[-1] % group else self.count)


class Region(NamedTuple):
    box: Box  # of the checkpoint's tensor
    view: Piece  # the same elements, of the shard


def regions(piece: Piece, whole: _Sizes, held: Box) -> list[Region]:
    """What a shard has of a piece. `whole` is the shape of the module's tensor."""
    strides, count = piece.stride or _strides(piece.shape), math.prod(piece.shape)
    dims = [dim for dim, size in enumerate(piece.shape) if size > 1]
    if not (count and held.count):
        return []
    if held.is_run and all(strides[dim] == _strides(piece.shape)[dim] for dim in dims):
        ahead = held.starts[0] - piece.offset
        box = Box.run(count, max(ahead, 0), ahead + held.count)
        return [Region(box, Piece(piece.whole, box.sizes, (1,), max(-ahead, 0)))] if box.count else []
    outer = {stride: dim for dim, stride in enumerate(_strides(whole)) if whole[dim] > 1}
    origin, extent = np.array(np.unravel_index(piece.offset, whole)), np.ones(len(whole), np.int64)
    if len(axes := [outer[strides[dim]] for dim in dims if strides[dim] in outer]) != len(dims):
        raise NotImplementedError
    extent[axes] = shape = [piece.shape[dim] for dim in dims]
    if (origin + extent > whole).any():
        raise NotImplementedError
    found = []
    for starts, sizes, steps, offset in _boxes(held, whole):
        low, high = np.maximum(origin, starts), np.minimum(origin + extent, np.add(starts, sizes))
        if (low < high).all():
            box = Box.of(shape, (low - origin)[axes].tolist(), own := (high - low)[axes].tolist())
            kept = [(size, steps[axis]) for size, axis in zip(own, axes, strict=True) if size > 1] or [(1, 1)]
            start = offset + _dot((low - starts).tolist(), steps)
            view = Piece(piece.whole, tuple(size for size, _ in kept), tuple(step for _, step in kept), start)
            found.append(Region(box, view))
    return found


def _boxes(held: Box, shape: _Sizes) -> Iterator[tuple[_Sizes, _Sizes, _Sizes, int]]:
    """The starts and sizes of boxes that make it up, each with its strides and its offset in the shard."""
    if not held.is_run:
        yield held.starts, held.sizes, _strides(held.sizes), 0
        return
    strides, position, stop = _strides(shape), held.starts[0], held.starts[0] + held.count
    while position < stop:
        starts = tuple(map(int, np.unravel_index(position, shape)))
        dim = next(n for n, step in enumerate(strides) if not position % step and position + step <= stop)
        size = min((stop - position) // strides[dim], shape[dim] - starts[dim])
        yield starts, (*[1] * dim, size, *shape[dim + 1 :]), strides, position - held.starts[0]
        position += size * strides[dim]


def _strides(shape: _Sizes) -> _Sizes:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _dot(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(a * b for a, b in zip(first, second, strict=True))
