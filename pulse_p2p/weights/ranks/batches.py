"""Changes on their way from a rank to the sender."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from pulse_p2p.codec.change import Change
from pulse_p2p.limits import BLOCK_BYTES, MIB
from pulse_p2p.records.layout import Layout, TensorSpec

_BATCH_BYTES = 8 * MIB

Found = tuple[int, Change]  # the place of a block in the layout, and some of its changes


class Batch(NamedTuple):
    """In four lists, since each array of its own would take longer to unpickle than its changes to find."""

    reached: int  # no later batch of this rank has a block before this place, other than scales
    entries: list[tuple[int, int, int]]  # a block's place, its changes, and their width
    positions: np.ndarray
    values: dict[int, np.ndarray]  # by their width

    @classmethod
    def of(cls, reached: int, found: list[Found]) -> "Batch":
        entries = [(place, len(change.values), change.values.itemsize) for place, change in found]
        positions = np.concatenate([np.empty(0, np.int32), *(change.all_positions() for _, change in found)])
        values = {
            width: np.concatenate([change.values for _, change in found if change.values.itemsize == width])
            for width in {width for *_, width in entries}
        }
        return cls(reached, entries, positions, values)

    def found(self) -> Iterator[Found]:
        start, firsts = 0, dict.fromkeys(self.values, 0)
        for place, count, width in self.entries:
            first, firsts[width] = firsts[width], firsts[width] + count
            yield (
                place,
                Change(self.positions[start : (start := start + count)], self.values[width][first:][:count]),
            )


def in_batches(steps: Iterable[tuple[int, list[Found]]], end: int) -> Iterator[Batch]:
    """Each step comes with the first block that it may touch. The last batch has reached `end`."""
    held, nbytes = list[Found](), 0
    for place, found in steps:
        if nbytes >= _BATCH_BYTES:
            batch, held, nbytes = Batch.of(place, held), [], 0
            yield batch
        held += found
        nbytes += sum(change.nbytes for _, change in found)
    yield Batch.of(end, held)


def joined(changes: list[Change]) -> Change:
    """Of one block, to positions that no two of them share."""
    if len(changes) == 1:
        return changes[0]
    ordered = sorted(((each.all_positions(), each.values) for each in changes), key=lambda pair: pair[0][0])
    positions, values = map(np.concatenate, zip(*ordered, strict=True))
    if any(a[0][-1] > b[0][0] for a, b in pairwise(ordered)):  # shards of columns
        order = positions.argsort(kind="stable")
        positions, values = positions[order], values[order]
    return Change(positions, values)


class Places:
    """Finds the blocks of a layout."""

    def __init__(self, layout: Layout) -> None:
        starts = accumulate((-(-spec.nbytes // BLOCK_BYTES) for spec in layout.tensors), initial=0)
        self._firsts = {spec.name: first for spec, first in zip(layout.tensors, starts, strict=False)}

    def of(self, spec: TensorSpec, position: int) -> int:
        return self._firsts[spec.name] + position * spec.width // BLOCK_BYTES

    def split(self, spec: TensorSpec, positions: np.ndarray, values: np.ndarray) -> list[Found]:
        """Changes at ascending positions of a tensor."""
        step, found = BLOCK_BYTES // spec.width, []
        for start in range(positions[0] // step * step, positions[-1] + 1, step) if len(positions) else ():
            first, last = positions.searchsorted([start, start + step])
            if first < last:
                own = (positions[first:last] - start).astype(np.int32)
                found.append((self.of(spec, start), Change(own, values[first:last])))
        return found
