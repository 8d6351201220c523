"""A node's exact copy of the weights, in host memory, with a version for each block."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import numpy as np

from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.records.blobs import hash_of
from pulse_p2p.records.layout import Block, Layout, TensorSpec

UNKNOWN = 0  # the version of a block that holds bits which nobody has vouched for


def block_hash(bits: np.ndarray) -> bytes:
    return hash_of(bits.data.cast("B"))


def allocate(spec: TensorSpec) -> np.ndarray:
    return np.zeros(spec.count, bits_dtype(spec.width))


class Replica:
    """One writer changes it, on as many threads as it likes. `copy` is safe from any other thread."""

    def __init__(self) -> None:
        self.layout = Layout.of((), {})
        self.versions: dict[bytes, int] = {}  # by block key; a block that holds nothing is absent
        self._arrays: dict[TensorSpec, np.ndarray] = {}
        self._lock = threading.Lock()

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
    def writing(self, block: Block, version: int) -> Iterator[np.ndarray]:
        """The block counts as absent until the write has ended well, and then as being at `version`."""
        self.forget(block)
        yield self.read(block)
        self.versions[block.key] = version

    def forget(self, block: Block) -> None:
        with self._lock:
            self.versions.pop(block.key, None)

    def copy(self, key: bytes) -> tuple[Block, int, np.ndarray] | None:
        """A block with its version and bits, if it has a version."""
        with self._lock:
            version = self.versions.get(key, UNKNOWN)
            if version == UNKNOWN:
                return None
            block = self.layout.blocks[self.layout.index[key]]
            return block, version, self.read(block).copy()
