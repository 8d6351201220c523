"""One version's changes for an engine, in a file in memory that an engine's own process can map too.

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

from cuda_ops.changes import Run
from pulse_p2p.checkpoints.export import write_at
from pulse_p2p.codec.change import Change, bits_dtype
from pulse_p2p.machine import memory_file
from pulse_p2p.records.layout import DTYPES, Block, Layout

_INDEX_BYTES = 4
# In these dtypes, a server's loader gives NaN a meaning.
_INFINITY = {"BF16": 0x7F80, "F16": 0x7C00, "F32": 0x7F800000}
_REACH = 1 << 31  # of an index from its run's offset; no block lies across a multiple of it


class _File:
    def __init__(self, size: int) -> None:
        self.descriptor = memory_file()
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, size)
        # Python's own mmap would keep a second descriptor open.
        self.memory = torch.from_file(f"/dev/fd/{self.descriptor}", True, size, dtype=torch.uint8).numpy()


@dataclass
class Packed:
    """The changes of one dtype: where in the file their indices and their bits begin, and whose they are."""

    dtype: str
    indices_at: int
    values_at: int
    count: int = 0
    runs: dict[str, list[Run]] = field(default_factory=dict)
    has_nan: set[str] = field(default_factory=set)  # the tensors that get one


@dataclass(frozen=True, eq=False)
class Changes:
    """From one whole version to the next."""

    version: int
    packs: list[Packed]
    checksums: Counter[str]  # what they add to each tensor's
    nbytes: int
    file: _File | None  # unless nothing has changed

    @property
    def path(self) -> str:
        """For another process of this user, as long as this object lives."""
        assert self.file
        return f"/proc/{os.getpid()}/fd/{self.file.descriptor}"

    def arrays(self, packed: Packed) -> tuple[np.ndarray, np.ndarray]:
        """Its indices and its bits, as views of the file."""
        assert self.file
        memory, bits = self.file.memory, bits_dtype(DTYPES[packed.dtype][0])
        indices = np.frombuffer(memory, np.int32, packed.count, packed.indices_at)
        return indices, np.frombuffer(memory, bits, packed.count, packed.values_at)


def packed_bytes(change: Change) -> int:
    return len(change.values) * (_INDEX_BYTES + change.values.itemsize)


class Packer:
    """Takes blocks in any order, and at most `room` bytes of their changes."""

    def __init__(self, layout: Layout, room: int) -> None:
        counts: Counter[str] = Counter()
        for spec in layout.tensors:
            counts[spec.file_dtype] += spec.count
        self._packs, self._size = dict[str, Packed](), mmap.PAGESIZE
        for dtype, count in counts.items():
            width = DTYPES[dtype][0]
            most = min(count, room // (_INDEX_BYTES + width)) // 8 * 8 + 8  # which keeps the next aligned
            self._packs[dtype] = Packed(dtype, self._size, self._size + most * _INDEX_BYTES)
            self._size += most * (_INDEX_BYTES + width)
        self.nbytes, self._checksums = 0, Counter[str]()
        self._file: _File | None = None

    def add(self, block: Block, change: Change, checksum: int = 0) -> None:
        """`checksum` is what the change adds to its tensor's."""
        if not len(change.values):
            return
        self._file = self._file or _File(self._size)
        self.nbytes += packed_bytes(change)
        self._checksums[block.tensor.name] += checksum
        spec, offset = block.tensor, block.start // _REACH * _REACH
        own = self._packs[spec.file_dtype]
        indices = change.all_positions() + np.int32(block.start - offset)
        write_at(self._file.descriptor, indices, own.indices_at + own.count * _INDEX_BYTES)
        write_at(self._file.descriptor, change.values, own.values_at + own.count * spec.width)
        runs, start = own.runs.setdefault(spec.name, []), own.count
        extent = block.stop
        if runs and (runs[-1].offset, runs[-1].stop) == (offset, start):
            start, extent = runs[-1].start, max(runs.pop().extent, extent)
        own.count += len(indices)
        runs.append(Run(offset, start, own.count, extent))
        if spec.dtype in _INFINITY and (change.values << 1).max() >> 1 > _INFINITY[spec.dtype]:
            own.has_nan.add(spec.name)

    def finish(self, version: int) -> Changes:
        packs = [packed for packed in self._packs.values() if packed.count]
        return Changes(version, packs, self._checksums, self.nbytes, self._file)
