"""A node's exact copy of the weights, in host memory, with a version for each block.

It can also keep what each patch overwrote. That lets a snapshot or an audit read an earlier version while the
replica moves on, and lets a patch be applied *tentatively*, before all of it is here.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from pulse_p2p.codec.change import Change, bits_dtype
from pulse_p2p.records.blobs import hash_of
from pulse_p2p.records.layout import Block, Layout, TensorSpec

UNKNOWN = 0  # the version of a block that holds bits which nobody has vouched for


def block_hash(bits: np.ndarray) -> bytes:
    return hash_of(bits.data.cast("B"))


def allocate(spec: TensorSpec) -> np.ndarray:
    return np.zeros(spec.count, bits_dtype(spec.width))


class Forgotten(Exception):
    """The replica can no longer give that version."""


class Replica:
    """One writer changes it, on as many threads as it likes. Any other may call `copy` and `read_at`."""

    def __init__(self) -> None:
        self.layout = Layout.of((), {})
        self.versions: dict[bytes, int] = {}  # by block key; a block that holds nothing is absent
        self._arrays: dict[TensorSpec, np.ndarray] = {}
        self.tentative = 0  # a version that some blocks have, and that nobody else is to see yet
        self._undos: dict[int, dict[bytes, Change]] = {}  # by the version that each leads back from
        self._undo_bytes = Counter[int]()
        self._holds: dict[object, int] = {}
        self._busy: set[bytes] = set()
        self._lock = threading.Condition()

    def reshape(self, layout: Layout, added: Mapping[TensorSpec, np.ndarray] | None = None) -> None:
        """Takes on a layout, keeping the tensors that both have. `added` may bring the others' memory."""
        if layout is self.layout:
            return
        with self._lock:
            self._arrays = {spec: self._arrays[spec] for spec in layout.tensors if spec in self._arrays}
            for spec in layout.tensors:
                if spec not in self._arrays:
                    self._arrays[spec] = added[spec] if added else allocate(spec)
            self.versions = {key: version for key, version in self.versions.items() if key in layout.index}
            self.layout = layout

    def tensor(self, spec: TensorSpec) -> np.ndarray:
        return self._arrays[spec]

    def read(self, block: Block) -> np.ndarray:
        return self._arrays[self.layout.specs[block.tensor.name]][block.start : block.stop]

    @contextmanager
    def writing(self, block: Block, version: int, undo: Change | None = None) -> Iterator[np.ndarray]:
        """The block counts as absent until the write has ended well, and then as being at `version`."""
        with self._lock:
            self.versions.pop(block.key, None)
            self._busy.add(block.key)
        try:
            yield self.read(block)
            self.versions[block.key] = version
        finally:
            with self._lock:
                if undo and self.keeps_undos and block.key in self.versions:
                    self._undos.setdefault(version, {})[block.key] = undo
                    self._undo_bytes[version] += undo.nbytes
                self._busy.discard(block.key)
                self._lock.notify_all()

    def forget(self, block: Block) -> None:
        with self._lock:
            self.versions.pop(block.key, None)

    def copy(self, key: bytes) -> tuple[Block, int, np.ndarray] | None:
        """A block with its version and bits, if it has a version."""
        with self._lock:
            self._lock.wait_for(lambda: key not in self._busy)
            if (version := self.versions.get(key, UNKNOWN)) == UNKNOWN:
                return None
            block, version = self.layout.blocks[self.layout.index[key]], version - (version == self.tentative)
            return block, version, self.read_at(block, version)

    def read_at(self, block: Block, version: int, into: np.ndarray | None = None) -> np.ndarray:
        """A copy. It holds the writer up for no longer than that takes."""
        bits = np.empty(block.stop - block.start, bits_dtype(block.tensor.width)) if into is None else into
        with self._lock:
            self._lock.wait_for(lambda: block.key not in self._busy)
            held = self.versions.get(block.key, UNKNOWN)
            if not version <= held <= version + len(self._undos):
                raise Forgotten
            undos = [self._undos.get(later, {}).get(block.key) for later in range(held, version, -1)]
            bits[:] = self.read(block)
        for undo in undos:
            if undo is None:
                raise Forgotten
            undo.write(bits)
        return bits

    @property
    def keeps_undos(self) -> bool:
        return bool(self._holds or self.tentative)

    def hold(self, holder: object, version: int) -> None:
        """Keeps the way back to this version."""
        with self._lock:
            self._holds[holder] = version
            self._trim()

    def release(self, holder: object) -> None:
        with self._lock:
            self._holds.pop(holder, None)
            self._trim()

    def move_undos(self, version: int, move: Callable[[dict[bytes, Change]], dict[bytes, Change]]) -> None:
        """Out of memory, for a version that is whole."""
        moved = move(self._undos.get(version, {}))
        with self._lock:
            if version in self._undos:
                self._undos[version], self._undo_bytes[version] = moved, 0

    def undo_bytes(self, version: int) -> int:
        """Of the way back to it, in memory."""
        with self._lock:
            return sum(size for later, size in self._undo_bytes.items() if later > version)

    def confirm(self) -> None:
        """The tentative version is an ordinary one from now on."""
        with self._lock:
            self.tentative = 0
            self._trim()

    def take_back(self) -> None:
        """Undoes the tentative version."""
        for key, undo in self._undos.get(version := self.tentative, {}).items():
            with self.writing(self.layout.blocks[self.layout.index[key]], version - 1) as bits:
                undo.write(bits)
        with self._lock:
            self._undos.pop(version, None)
            self._undo_bytes.pop(version, None)
            self.confirm()

    def _trim(self) -> None:
        oldest = min(self._holds.values(), default=1 << 63)
        for version in [each for each in self._undos if each <= oldest and each != self.tentative]:
            del self._undos[version], self._undo_bytes[version]
