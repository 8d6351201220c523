"""A replica's blocks on disk: each is a place in a file, and one segment with all that has changed since.

A patch touches nearly every page, so writing it into a file would rewrite the model at each version. Here the
file is the archive's snapshot, which is only read, and the segments stay in memory. A block that has no place
in the snapshot, or no room for its segment, goes into a file without a name. Nothing here outlives the
process, so a crash leaves nothing to mend: the next start rebuilds it from the archive.
"""

import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from pulse_p2p.checkpoints.export import write_at
from pulse_p2p.codec import segment
from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.errors import Malformed, WrongBase
from pulse_p2p.records.layout import Block

CROWDED = 0.75  # of its room; the rest lasts while a new snapshot is written
_LOCKS = 64


class _File:
    """It is closed with the last place in it, which frees the disk of one that has been deleted."""

    def __init__(self, file: IO[bytes]) -> None:
        self.descriptor, self.end = file.fileno(), 0
        weakref.finalize(self, file.close)


@dataclass(frozen=True)
class _Place:
    file: _File
    offset: int

    def read(self, block: Block) -> np.ndarray:
        """What a damaged file gives fails the next checksum, as a flipped bit in memory would."""
        bits = np.empty(block.count, bits_dtype(block.tensor.width))
        bits.view(np.uint8)[os.preadv(self.file.descriptor, [bits.data], self.offset) :] = 0
        return bits


@dataclass(frozen=True)
class _Entry:
    block: Block
    base: _Place
    since: bytes = b""


class Shelf:
    """For any thread. It takes whole blocks only."""

    def __init__(self, folder: Path) -> None:
        self.room = self.nbytes = 0  # for segments, and of them
        self._folder, self._entries = folder, dict[bytes, _Entry]()
        self._snapshot: dict[bytes, _Place] = {}
        self._spill: _File | None = None
        self._files = weakref.WeakSet[_File]()
        self._lock, self._of_blocks = threading.Lock(), [threading.RLock() for _ in range(_LOCKS)]

    @property
    def is_used(self) -> bool:
        return bool(self._entries)

    @property
    def is_crowded(self) -> bool:
        return self.nbytes > CROWDED * self.room

    @property
    def disk_bytes(self) -> int:
        """In files that no folder shows."""
        with self._lock:
            found = [os.fstat(file.descriptor) for file in self._files]
        return sum(each.st_size for each in found if not each.st_nlink)

    def get(self, block: Block) -> np.ndarray:
        """A copy, or zeros."""
        with self._lock_of(block):
            if (entry := self._entries.get(block.key)) is None:
                return np.zeros(block.count, bits_dtype(block.tensor.width))
            bits = entry.base.read(block)
        if entry.since:
            with suppress(WrongBase, Malformed):  # the file has been damaged
                segment.decode(bits, entry.since, block.tensor.dtype)[0].write(bits)
        return bits

    def put(self, block: Block, bits: np.ndarray) -> None:
        with self._lock_of(block):
            entry = self._entries.get(block.key)
            self._put_on(entry.base if entry else self._snapshot.get(block.key), block, bits)

    def adopt(self, block: Block) -> None:
        """As the snapshot has it."""
        with self._lock_of(block):
            self._enter(block, _Entry(block, self._snapshot[block.key]))

    def drop(self, keys: Iterable[bytes]) -> None:
        for entry in [self._entries[key] for key in keys if key in self._entries]:
            with self._lock_of(entry.block):
                self._enter(entry.block, None)
        if not self._entries:
            self._spill = None

    def lean_on(self, path: Path | None, offsets: Mapping[bytes, int]) -> None:
        """From now on this is the snapshot, with these blocks. What it has is no longer kept elsewhere."""
        self._snapshot = {}
        if path is None:
            return
        with self._lock:
            self._files.add(file := _File(path.open("rb")))
            self._snapshot, self._spill = {key: _Place(file, at) for key, at in offsets.items()}, None
        for key, place in self._snapshot.items():
            if entry := self._entries.get(key):
                with self._lock_of(block := entry.block):
                    if key in self._entries:
                        self._put_on(place, block, self.get(block))

    def _put_on(self, base: _Place | None, block: Block, bits: np.ndarray) -> None:
        entry = self._entries.get(block.key)
        if base:
            since, changed = segment.encode(base.read(block), bits, block.tensor.dtype)
            growth = len(since) - (len(entry.since) if entry else 0)
            if not changed or (len(since) <= block.nbytes // 2 and self.nbytes + growth <= self.room):
                self._enter(block, _Entry(block, base, since if changed else b""))
                return
        place = self._spare_place(block, entry)
        write_at(place.file.descriptor, bits, place.offset)
        self._enter(block, _Entry(block, place))

    def _spare_place(self, block: Block, entry: _Entry | None) -> _Place:
        with self._lock:
            if entry and entry.base.file is self._spill:
                return entry.base
            if self._spill is None:
                self._spill = _File(tempfile.TemporaryFile(dir=self._folder))  # noqa: SIM115
                self._files.add(self._spill)
            self._spill.end += block.nbytes
            return _Place(self._spill, self._spill.end - block.nbytes)

    def _enter(self, block: Block, entry: _Entry | None) -> None:
        with self._lock:
            if old := self._entries.get(block.key):
                self.nbytes -= len(old.since)
            if entry:
                self._entries[block.key] = entry
                self.nbytes += len(entry.since)
            else:
                self._entries.pop(block.key, None)

    def _lock_of(self, block: Block) -> AbstractContextManager[bool]:
        return self._of_blocks[block.key[0] % _LOCKS]
