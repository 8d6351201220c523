"""An earlier version, made a block at a time from a snapshot and the patches that lead from it."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from pulse_p2p.checkpoints.export import model_folder
from pulse_p2p.codec import pool, segment
from pulse_p2p.codec.change import bits_dtype
from pulse_p2p.errors import HomeError, Malformed, WrongBase
from pulse_p2p.limits import BLOCK_BYTES
from pulse_p2p.records.files import unpack_files
from pulse_p2p.records.layout import Block, Layout
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.weights.replica import block_hash, gathered

_BATCH_BYTES = 32 * BLOCK_BYTES
_KEPT_BLOCKS = 16  # an export from the 8-bit grid reads codes and scales in parts


class Rebuilt:
    """A source. What has been read from it counts only once `confirm` has passed."""

    def __init__(
        self,
        manifest: Manifest,
        layout: Layout,
        files_blob: bytes,
        snapshot: Callable[[Block], np.ndarray],
        patches: Sequence[Callable[[Block], bytes]],
        where: str,
    ) -> None:
        """`snapshot` gives bits that may be written to. Each patch gives a segment, or none for no change."""
        self.manifest, self.layout = manifest, layout
        self.files = unpack_files(files_blob) if files_blob else {}
        self._snapshot, self._patches, self._where = snapshot, patches, where
        self._hashes: dict[bytes, bytes] = {}
        self._kept = functools.lru_cache(_KEPT_BLOCKS)(self._build)

    def read(self, block: Block) -> np.ndarray:
        if block.key in self.layout.index:
            return self._build(block)
        return gathered(block, self._kept).copy()

    def confirm(self) -> None:
        pool.run(self._build, [block for block in self.layout.blocks if block.key not in self._hashes], None)
        hashes = b"".join(self._hashes[block.key] for block in self.layout.blocks)
        if self.layout.digest(hashes) != self.manifest.digest:
            raise self._damage()

    def export(self, folder: Path, on_progress: Callable[[int, int], None] = lambda *_: None) -> None:
        from pulse_p2p.updates.snapshot import Served  # imports torch

        with model_folder(folder, self.layout.served, self.files) as writer:
            served, done = Served(self), 0
            for batch in served.layout.batches(_BATCH_BYTES):
                pool.run(lambda block: writer.write(block, served.read(block)), batch, None)
                on_progress(done := done + sum(block.nbytes for block in batch), served.layout.nbytes)
            self.confirm()

    def _build(self, block: Block) -> np.ndarray:
        segments = []
        for patch in reversed(self._patches):
            if coded := patch(block):
                segments.append(coded)
                if not segment.needs_base(coded):
                    break
        try:
            if not segments or segment.needs_base(segments[-1]):
                bits = self._snapshot(block)
            else:
                bits = np.zeros(block.count, bits_dtype(block.tensor.width))
            for coded in reversed(segments):
                segment.decode(bits, coded, block.tensor.dtype)[0].write(bits)
        except (WrongBase, Malformed):
            raise self._damage() from None
        if self._hashes.setdefault(block.key, found := block_hash(bits)) != found:
            raise self._damage()
        return bits

    def _damage(self) -> HomeError:
        return HomeError(
            f"Version {self.manifest.version} is damaged in {self._where}: it fails its hash. Try another."
        )
