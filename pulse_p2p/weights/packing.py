"""Keeps one version's changes for an engine, in a file in memory that an engine's own process can map too.

Changes are appended as blocks are decoded, so they are never held twice. The file has a stretch of indices
and a stretch of values for each dtype. Each is long enough for the most that could come, and takes memory
only as far as it is written. Blocks of a tensor that come one after another make one run.
"""

import mmap
import os
import weakref
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch

import cuda_ops
from cuda_ops.changes import Run
from pulse_p2p.checkpoints.tensors import TORCH_DTYPES
from pulse_p2p.codec.change import Change
from pulse_p2p.machine import memory_file
from pulse_p2p.records.layout import DTYPES, Block, Layout

_INDEX_BYTES = 4
_INFINITY = {
    "BF16": 0x7F80,
    "F16": 0x7C00,
    "F32": 0x7F800000,
}  # in these, a server's loader gives NaN a meaning
_REACH = 1 << 31  # of an index from its run's offset; no block lies across a multiple of it


class _File:
    def __init__(self, size: int) -> None:
        self.descriptor = memory_file()
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)

    def write(self, array: np.ndarray, at: int) -> None:
        rest = array.data.cast("B")
        while rest:
            written = os.pwrite(self.descriptor, rest, at)
            rest, at = rest[written:], at + written


@dataclass(frozen=True)
class Packed(cuda_ops.Changes):
    """Its indices and values are views of the file."""

    file: _File
    has_nan: frozenset[str]  # the tensors that get one

    @property
    def path(self) -> str:
        """For another process of this user, as long as this object lives."""
        return f"/proc/{os.getpid()}/fd/{self.file.descriptor}"


@dataclass
class _Stretches:
    indices_at: int
    values_at: int
    count: int = 0
    runs: dict[str, list[Run]] = field(default_factory=dict)
    has_nan: set[str] = field(default_factory=set)


def packed_bytes(change: Change) -> int:
    return len(change.values) * (_INDEX_BYTES + change.values.itemsize)


class Packer:
    """Takes blocks in any order, and at most `room` bytes of their changes."""

    def __init__(self, layout: Layout, room: int) -> None:
        counts: Counter[str] = Counter()
        for spec in layout.tensors:
            counts[spec.dtype] += spec.count
        self._by_dtype, self._size = {}, mmap.PAGESIZE
        for dtype, count in counts.items():
            width = DTYPES[dtype][0]
            most = min(count, room // (_INDEX_BYTES + width)) // 8 * 8 + 8  # which keeps the next aligned
            self._by_dtype[dtype] = _Stretches(self._size, self._size + most * _INDEX_BYTES)
            self._size += most * (_INDEX_BYTES + width)
        self._file = _File(self._size)

    def add(self, block: Block, change: Change) -> None:
        if not len(change.values):
            return
        spec, offset = block.tensor, block.start // _REACH * _REACH
        own = self._by_dtype[spec.dtype]
        indices = change.all_positions() + np.int32(block.start - offset)
        self._file.write(indices, own.indices_at + own.count * _INDEX_BYTES)
        self._file.write(change.values, own.values_at + own.count * spec.width)
        runs, start = own.runs.setdefault(spec.name, []), own.count
        extent = block.stop
        if runs and (runs[-1].offset, runs[-1].stop) == (offset, start):
            start, extent = runs[-1].start, max(runs.pop().extent, extent)
        own.count += len(indices)
        runs.append(Run(offset, start, own.count, extent))
        if spec.dtype in _INFINITY and (change.values << 1).max() >> 1 > _INFINITY[spec.dtype]:
            own.has_nan.add(spec.name)

    def finish(self) -> list[Packed]:
        """One for each dtype that has changes."""
        memory = torch.from_file(f"/dev/fd/{self._file.descriptor}", True, self._size, dtype=torch.uint8)
        return [
            Packed(
                own.runs,
                memory[own.indices_at :][: own.count * _INDEX_BYTES].view(torch.int32),
                memory[own.values_at :][: own.count * DTYPES[dtype][0]].view(TORCH_DTYPES[dtype]),
                self._file,
                frozenset(own.has_nan),
            )
            for dtype, own in self._by_dtype.items()
            if own.count
        ]
