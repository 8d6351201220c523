"""Writes changes into a module's live tensors, and checks that those then hold what the replica holds."""

from collections import Counter, defaultdict
from functools import partial
from itertools import chain

import numpy as np

import cuda_ops
from cuda_ops.checksum import MODULUS
from pulse_p2p.checkpoints.tensors import dtype_code, is_on_host, to_numpy
from pulse_p2p.codec import pool, tables
from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.records.layout import DTYPES, Layout
from pulse_p2p.updates.targets import Targets

_PARTS = 32  # of a table, so that threads end at about the same time


class Sites:
    """Where the targets lie. It holds none of them, so each call must be given the same ones, unmoved."""

    def __init__(self, layout: Layout, targets: Targets) -> None:
        self._on_host: dict[str, list[tuple[str, int, int]]] = defaultdict(list)  # by dtype
        self._elsewhere: list[int] = []  # the places in `targets` of those that `cuda_ops` writes
        self._cast: set[int] = set()  # they have other bits, and so no checksum
        for place, (name, tensor) in enumerate(targets):
            dtype = dtype_code(tensor)
            if dtype != layout.specs[name].dtype:
                self._cast.add(place)
            if is_on_host(tensor) and tensor.data_ptr() and place not in self._cast:
                self._on_host[dtype].append((name, tensor.data_ptr(), tensor.numel()))
            else:
                self._elsewhere.append(place)
        self._spans = {dtype: np.array([site[1:] for site in own]) for dtype, own in self._on_host.items()}

    def scatter(self, changes: cuda_ops.Changes, targets: Targets) -> None:
        """Passes over the changes to tensors that are not among the targets."""
        others = [targets[place] for place in self._elsewhere]
        if runs := {name: changes.runs[name] for name, _ in others if name in changes.runs}:
            cuda_ops.scatter(cuda_ops.Changes(runs, changes.indices, changes.values), others)
        rows = [
            (address, count, run.offset, run.start, run.stop, run.extent)
            for name, address, count in self._on_host.get(dtype_code(changes.values), ())
            for run in changes.runs.get(name, ())
        ]
        if rows:
            table = np.fromiter(chain.from_iterable(rows), np.int64).reshape(len(rows), -1)
            if (table[:, 5] > table[:, 1]).any():
                raise IndexError("a change lies past the end of its tensor")
            indices, values = changes.indices.cpu().numpy(), to_numpy(changes.values.cpu())
            pool.run(partial(tables.scatter, indices=indices, values=values), _parts(table[:, :5]), None)

    def first_wrong(self, targets: Targets, sums: Counter[str]) -> str | None:
        """The name of a tensor whose checksum is off."""
        others = [targets[place] for place in self._elsewhere if place not in self._cast]
        names, found = [name for name, _ in others], cuda_ops.checksum([tensor for _, tensor in others])
        for dtype, spans in self._spans.items():
            add_up = partial(tables.checksums, like=np.empty(0, bits_dtype(DTYPES[dtype][0])))
            names += [site[0] for site in self._on_host[dtype]]
            found += np.concatenate(pool.run(add_up, _parts(spans), None)).tolist()
        return next(
            (name for name, own in zip(names, found, strict=True) if (own - sums[name]) % MODULUS), None
        )


def _parts(table: np.ndarray) -> list[np.ndarray]:
    return np.array_split(np.ascontiguousarray(table), min(len(table), _PARTS))
