"""Lets a trainer read its last few versions, by keeping what each one overwrote."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from pulse_p2p.checkpoints.tensors import to_torch
from pulse_p2p.codec.change import Change
from pulse_p2p.limits import AUDITED_VERSIONS
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.feed import replica_tensor
from pulse_p2p.weights.replica import Replica


class History:
    """It takes a quarter of the model's size at most, or one version if that is more."""

    def __init__(self, replica: Replica) -> None:
        self.lock = threading.Lock()  # held by whoever calls `reaches` and `tensor`
        self._replica = replica
        self._undos: dict[int, dict[bytes, Change]] = {}  # by the version that each restores, newest first

    @contextmanager
    def committing(self, capture: Capture, version: int, *, is_same_model: bool) -> Iterator[None]:
        """Around the write that moves the replica on from `version`."""
        with self.lock:
            undos = {}
            if is_same_model and not capture.fresh:
                undos = {version: self._undo(capture)} | self._undos
            self._undos, room = {}, capture.layout.nbytes // 4
            yield
            for earlier, undo in list(undos.items())[:AUDITED_VERSIONS]:
                room -= sum(change.nbytes for change in undo.values())
                if room >= 0 or earlier == version:
                    self._undos[earlier] = undo

    def reaches(self, version: int) -> bool:
        """For a version before the replica's."""
        return version in self._undos

    def tensor(self, version: int, name: str) -> torch.Tensor:
        """May be a view of the replica."""
        if version not in self._undos:
            return replica_tensor(self._replica, name)
        spec = self._replica.layout.specs[name]
        bits = self._replica.tensor(spec).copy()
        for block in spec.blocks():
            for earlier, undo in self._undos.items():
                if earlier >= version:
                    undo[block.key].write(bits[block.start : block.stop])
        return to_torch(bits, spec.dtype).view(spec.shape)

    def _undo(self, capture: Capture) -> dict[bytes, Change]:
        undo = {}
        for block in capture.layout.blocks:
            old, positions = self._replica.read(block), capture.changes[block.key].positions
            undo[block.key] = Change(positions, old.copy() if positions is None else old[positions])
        return undo
