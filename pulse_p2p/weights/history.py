"""Lets a trainer read its last few versions, by keeping what each one overwrote."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from pulse_p2p.checkpoints.tensors import TORCH_DTYPES, to_numpy
from pulse_p2p.codec.change import Change
from pulse_p2p.limits import AUDITED_VERSIONS
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.replica import Replica


class Forgotten(Exception):
    pass


class History:
    """It takes a quarter of the model's size at most, or one version if that is more.

    A reader holds a new version up for one block at most, and may go on with its own version afterwards.
    """

    def __init__(self, replica: Replica, last: Callable[[], VersionInfo | None]) -> None:
        self._lock = threading.Lock()
        self._replica, self._last = replica, last
        self._undos: dict[int, dict[bytes, Change]] = {}  # by the version that each restores, newest first

    @contextmanager
    def committing(self, capture: Capture, version: int, *, is_same_model: bool) -> Iterator[None]:
        """Around the write that moves the replica on from `version`."""
        with self._lock:
            undos = {}
            if is_same_model and not capture.fresh:
                undos = {version: self._undo(capture)} | self._undos
            self._undos, room = {}, capture.layout.nbytes // 4
            yield
            for earlier, undo in list(undos.items())[:AUDITED_VERSIONS]:
                room -= sum(change.nbytes for change in undo.values())
                if room >= 0 or earlier == version:
                    self._undos[earlier] = undo

    def described(self, version: int) -> VersionInfo:
        """A version with this one's layout and files."""
        with self._lock:
            return self._reaching(version)

    def tensor(self, version: int, name: str) -> torch.Tensor:
        spec = self.described(version).layout.specs[name]
        tensor = torch.empty(spec.shape, dtype=TORCH_DTYPES[spec.dtype])
        bits = to_numpy(tensor.view(-1))
        for block in spec.blocks():
            with self._lock:
                self._reaching(version)
                bits[block.start : block.stop] = self._replica.read(block)
                undos = [undo[block.key] for earlier, undo in self._undos.items() if earlier >= version]
            for undo in undos:
                undo.write(bits[block.start : block.stop])
        return tensor

    def _reaching(self, version: int) -> VersionInfo:
        if (info := self._last()) is None or not (version == info.version or version in self._undos):
            raise Forgotten
        return info

    def _undo(self, capture: Capture) -> dict[bytes, Change]:
        undo = {}
        for block in capture.layout.blocks:
            old, positions = self._replica.read(block), capture.changes[block.key].positions
            undo[block.key] = Change(positions, old.copy() if positions is None else old[positions])
        return undo
