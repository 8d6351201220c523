"""Lets a trainer's auditor read its last few versions, without ever holding the next one up.

It has the replica keep the way back to the oldest version that a request could still get rollouts from. What
does not fit in a little memory goes into files that have no name, so a crash leaves none behind.
"""

import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pulse_p2p.codec.change import Change
from pulse_p2p.limits import AUDITED_VERSIONS, history_bytes
from pulse_p2p.records.layout import Block, Layout
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.updates.snapshot import Served
from pulse_p2p.weights.replica import Forgotten, Replica, gathered


class History:
    """One thread adds and tidies, and one reads. Until rollouts are asked for, it keeps nothing."""

    def __init__(self, replica: Replica, last: VersionInfo | None) -> None:
        self._replica, self._last, self._oldest = replica, last, last.version if last else 0
        self.first_alike = self._oldest  # the first version that has the newest one's layout
        self._wanted = Counter[int]()  # the oldest version that each open request takes
        self._staleness: int | None = None  # of the latest request, which the next is likely to have too
        self._filed: dict[int, int] = {}  # bytes on disk, by the version that they lead back from
        self._lock = threading.Lock()

    @contextmanager
    def keeping(self, version: int) -> Iterator[None]:
        """From any thread, around a request."""
        with self._lock:
            if self._staleness is None:
                self._replica.hold(self, self._oldest)
            self._staleness = max((self._last.version if self._last else 0) - version, 0)
            self._wanted[version] += 1
        try:
            yield
        finally:
            with self._lock:
                self._wanted -= Counter([version])

    def add(self, info: VersionInfo) -> None:
        """Once the replica is at this version."""
        with self._lock:
            last, self._last, oldest = self._last, info, info.version
            if not last or last.manifest.layout != info.manifest.layout:
                self.first_alike = info.version
            elif last.manifest.files == info.manifest.files:
                oldest = min([oldest - (self._staleness or 0), *self._wanted])
            self._forget_before(max(oldest, info.version - AUDITED_VERSIONS))

    def tidy(self, folder: Path, room: Callable[[], int]) -> None:
        """After `add`. `room` gives the bytes that may lie in `folder`. Past that, the oldest go."""
        info = self._last
        assert info is not None
        for version in range(self._oldest + 1, info.version):
            if version in self._filed or self._replica.undo_bytes(self._oldest) <= history_bytes(
                info.layout.nbytes
            ):
                continue
            size = self._replica.undo_bytes(version - 1) - self._replica.undo_bytes(version)
            with suppress(OSError):
                most = min(room(), max(info.layout.nbytes, 4 * size))
                with self._lock:
                    while self._filed and sum(self._filed.values()) + size > most:
                        self._forget_before(min(self._filed))
                if 0 < size <= most:
                    self._replica.move_undos(version, lambda undos: _in_a_file(undos, folder))
                    self._filed[version] = size
            with self._lock:
                self._forget_before(0 if version in self._filed or not size else version)

    def reach(self) -> tuple[VersionInfo, int]:
        """The newest version, and the oldest that can be read. All between have its layout and files."""
        with self._lock:
            if not self._last or self._oldest > self._last.version:  # the next is being written over it
                raise Forgotten
            return self._last, self._oldest

    def tensor(self, version: int, name: str) -> torch.Tensor:
        """As an engine holds it."""
        info, oldest = self.reach()
        try:
            if version < oldest or name not in info.served.specs:
                raise Forgotten
            return Served(_Earlier(info.layout, self._replica, version)).in_torch(name)
        except Forgotten:
            with self._lock:
                self._forget_before(version + 1)
            raise

    def _forget_before(self, version: int) -> None:
        self._oldest = max(self._oldest, version)
        self._filed = {later: size for later, size in self._filed.items() if later > self._oldest}
        if self._staleness is not None:
            self._replica.hold(self, self._oldest)


@dataclass(frozen=True)
class _Earlier:
    layout: Layout
    replica: Replica
    version: int

    def read(self, block: Block) -> np.ndarray:
        return gathered(block, lambda whole: self.replica.read_at(whole, self.version))


def _in_a_file(undos: dict[bytes, Change], folder: Path) -> dict[bytes, Change]:
    arrays = [each for undo in undos.values() for each in (undo.positions, undo.values) if each is not None]
    with tempfile.TemporaryFile(dir=folder) as file:
        starts = {}
        for array in arrays:
            starts[id(array)] = file.tell()
            file.write(np.ascontiguousarray(array).data)
            file.write(bytes(-array.nbytes % 8))
        file.flush()
        mapped = np.asarray(np.memmap(file, np.uint8, "c"))  # writable, as the compiled kernels expect

    def view(array: np.ndarray) -> np.ndarray:
        return mapped[starts[id(array)] :][: array.nbytes].view(array.dtype)

    return {
        key: Change(None if undo.positions is None else view(undo.positions), view(undo.values))
        for key, undo in undos.items()
    }
