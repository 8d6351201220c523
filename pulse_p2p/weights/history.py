"""Lets a trainer's auditor read its last few versions, without ever holding the next one up."""

import numpy as np
import torch

from pulse_p2p.limits import AUDITED_VERSIONS
from pulse_p2p.records.layout import SCALES, TensorSpec
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.updates.snapshot import Served
from pulse_p2p.weights.replica import Forgotten, Replica, allocate


class History:
    """It has the replica keep a quarter of the model's size at most, or one version if that is more."""

    def __init__(self, replica: Replica, last: VersionInfo | None) -> None:
        self._replica = replica
        self._reach: tuple[int, VersionInfo] | None = None  # the oldest version and the newest
        self._scales: tuple[int, np.ndarray] | None = None
        if last:
            self.add(last)

    def add(self, info: VersionInfo) -> None:
        """Once the replica is at this version."""
        oldest, last = self._reach or (info.version, info)
        if (last.manifest.layout, last.manifest.files) != (info.manifest.layout, info.manifest.files):
            oldest = info.version
        oldest = max(oldest, info.version - AUDITED_VERSIONS)
        while oldest < info.version - 1 and self._replica.undo_bytes(oldest) > info.layout.nbytes // 4:
            oldest += 1
        self._reach = oldest, info
        self._replica.hold(self, oldest)

    def described(self, version: int) -> VersionInfo:
        """A version with this one's layout and files."""
        if not (reach := self._reach) or not reach[0] <= version <= reach[1].version:
            raise Forgotten
        return reach[1]

    def tensor(self, version: int, name: str) -> torch.Tensor:
        """As an engine holds it."""
        return Served(self.described(version).layout, lambda spec: self._stored(version, spec)).in_torch(name)

    def _stored(self, version: int, spec: TensorSpec) -> np.ndarray:
        if spec.name == SCALES and (scales := self._scales) and scales[0] == version:
            return scales[1]
        bits = allocate(spec)
        for block in spec.blocks():
            bits[block.start : block.stop] = self._replica.read_at(block, version)
        if spec.name == SCALES:
            self._scales = version, bits
        return bits
