"""A node's exact copy of the weights, in host memory or on a shelf, with a version for each block.

It can also keep what each patch overwrote. That lets a snapshot or an audit read an earlier version while the
replica moves on, and lets a patch be applied *tentatively*, before all of it is here.
"""

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from pulse_p2p.codec.change import Change, bits_dtype, no_change
from pulse_p2p.records.blobs import hash_of
from pulse_p2p.records.budget import Budget
from pulse_p2p.records.layout import Block, Layout, TensorSpec
from pulse_p2p.weights.shelf import Shelf

UNKNOWN = 0  # the version of a block that holds bits which nobody has vouched for


def block_hash(bits: np.ndarray) -> bytes:
    return hash_of(bits.data.cast("B"))


def allocate(spec: TensorSpec) -> np.ndarray:
    return np.zeros(spec.count, bits_dtype(spec.width))


def gathered(wanted: Block, read: Callable[[Block], np.ndarray]) -> np.ndarray:
    """Any range of a tensor, from a function that gives copies of whole blocks."""
    if len(blocks := wanted.touched()) == 1:
        return read(blocks[0])[wanted.start - blocks[0].start :][: wanted.count]
    bits = np.empty(wanted.count, bits_dtype(wanted.tensor.width))
    for block in blocks:
        start, stop = max(block.start, wanted.start), min(block.stop, wanted.stop)
        bits[start - wanted.start : stop - wanted.start] = read(block)[
            start - block.start : stop - block.start
        ]
    return bits


class Forgotten(Exception):
    """The replica can no longer give that version."""


class Replica:
    """One writer changes it, on as many threads as it likes. Any other may call `copy` and `read_at`."""

    def __init__(self, shelf: Shelf | None = None, plan: Callable[[int], Budget] = Budget) -> None:
        """`plan` gives the budget for a model's size. One that is on disk takes a shelf."""
        self.layout, self.budget = Layout.of((), {}), Budget(0)
        self._shelf, self._plan = shelf, plan
        self.versions: dict[bytes, int] = {}  # by block key; a block that holds nothing is absent
        self._arrays: dict[TensorSpec, np.ndarray] = {}  # the other tensors are on the shelf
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
            arrays = self._arrays | dict(added or {})
            self._arrays = {spec: arrays[spec] for spec in layout.tensors if spec in arrays}
            self.versions = {key: version for key, version in self.versions.items() if key in layout.index}
            if self._shelf:
                self._shelf.drop(self.layout.index.keys() - layout.index.keys())
            self.layout = layout
        del arrays
        self.rehouse()

    def rehouse(self) -> None:
        """Moves the tensors into memory or out of it, as the plan now has it."""
        self.budget, shelf = self._plan(self.layout.nbytes), self._shelf
        if shelf:
            shelf.room = self.budget.shelf
        for spec in self.layout.tensors:
            if (spec in self._arrays) != self.budget.is_on_disk:
                continue
            held = [block for block in spec.blocks() if block.key in self.versions] if self.versions else []
            if self.budget.is_on_disk:
                assert shelf
                for block in held:
                    shelf.put(block, self.read(block))
                with self._lock:
                    del self._arrays[spec]
                continue
            array = allocate(spec)
            for block in held:
                array[block.start : block.stop] = self.read(block)
            with self._lock:
                self._arrays[spec] = array
                if shelf and shelf.is_used:
                    shelf.drop(block.key for block in spec.blocks())

    def tensor(self, spec: TensorSpec) -> np.ndarray:
        return self.read(Block(spec, 0, spec.count))

    def read(self, block: Block) -> np.ndarray:
        """Any range. It is a view if the tensor is in memory."""
        spec = self.layout.specs[block.tensor.name]
        if (array := self._arrays.get(spec)) is not None:
            return array[block.start : block.stop]
        assert self._shelf
        return gathered(Block(spec, block.start, block.stop), self._shelf.get)

    @contextmanager
    def writing(
        self, block: Block, version: int, undo: Change | None = None, bits: np.ndarray | None = None
    ) -> Iterator[np.ndarray]:
        """The block counts as absent until the write has ended well, and then as being at `version`.

        `bits` is what `read` has just given for it.
        """
        with self._lock:
            self.versions.pop(block.key, None)
            self._busy.add(block.key)
        try:
            yield (bits := self.read(block) if bits is None else bits)
            if self._shelf and block.tensor not in self._arrays:
                self._shelf.put(block, bits)
            self.versions[block.key] = version
        finally:
            with self._lock:
                if undo and self.keeps_undos and block.key in self.versions:
                    self._undos.setdefault(version, {})[block.key] = undo
                    self._undo_bytes[version] += undo.nbytes
                self._busy.discard(block.key)
                self._lock.notify_all()

    def carry(self, block: Block, version: int) -> None:
        """The block is the same in this version as in the one before, which it is at."""
        with self._lock:
            self.versions[block.key] = version
            if self.keeps_undos:
                self._undos.setdefault(version, {})[block.key] = no_change(block.tensor.width)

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

    def read_at(self, block: Block, version: int) -> np.ndarray:
        """A copy. It holds the writer up for no longer than that takes."""
        with self._lock:
            self._lock.wait_for(lambda: block.key not in self._busy)
            held = self.versions.get(block.key, UNKNOWN)
            if not version <= held <= version + len(self._undos):
                raise Forgotten
            undos = [self._undos.get(later, {}).get(block.key) for later in range(held, version, -1)]
            bits = self.read(block).copy()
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
            if not len(undo.values):
                self.versions[key] = version - 1
                continue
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
