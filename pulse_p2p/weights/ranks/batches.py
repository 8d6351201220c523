"""Changes on their way from a rank to the sender."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from pulse_p2p.codec.change import Change
from pulse_p2p.limits import BLOCK_BYTES, MIB
from pulse_p2p.records.layout import Layout, TensorSpec

_BATCH_BYTES = 8 * MIB

Found = tuple[int, Change]  # the place of a block in the layout, and some of its changes


@dataclass(frozen=True)
class Batch:
    reached: int  # no later batch of this rank has a block before this place, other than scales
    found: list[Found]

    def __reduce__(self) -> tuple[Any, ...]:
        """As a few arrays, since one for each change takes longer to unpickle than the change to find."""
        changes = [change for _, change in self.found]
        entries = [(place, len(change.values), change.values.itemsize) for place, change in self.found]
        positions = np.concatenate([np.empty(0, np.int32), *map(Change.all_positions, changes)])
        values = {
            width: np.concatenate([change.values for change in changes if change.values.itemsize == width])
            for width in {width for *_, width in entries}
        }
        return _unpacked, (self.reached, entries, positions, values)


def _unpacked(
    reached: int, entries: list[tuple[int, int, int]], positions: np.ndarray, values: dict[int, np.ndarray]
) -> Batch:
    """An entry is a block's place, the number of its changes, and their width, which `values` go by."""
    found, start, firsts = [], 0, dict.fromkeys(values, 0)
    for place, count, width in entries:
        first = firsts[width]
        found.append((place, Change(positions[start : start + count], values[width][first : first + count])))
        start, firsts[width] = start + count, first + count
    return Batch(reached, found)


def in_batches(steps: Iterable[tuple[int, list[Found]]], end: int) -> Iterator[Batch]:
    """Each step comes with the first block that it may touch. The last batch has reached `end`."""
    held, nbytes = list[Found](), 0
    for place, found in steps:
        if nbytes >= _BATCH_BYTES:
            batch, held, nbytes = Batch(place, held), [], 0
            yield batch
        held += found
        nbytes += sum(change.nbytes for _, change in found)
    yield Batch(end, held)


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
