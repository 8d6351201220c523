"""All the weights of one version, as an engine or a module is given them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.tensors import to_torch
from pulse_p2p.codec import grid
from pulse_p2p.records.layout import Block
from pulse_p2p.records.version import VersionInfo


class Served:
    """Stored tensors as ordinary weights. `source` reads any range. What is not codes may be a view."""

    def __init__(self, source: Source) -> None:
        self.source, self.layout, self._stored = source, source.layout.served, source.layout

    def read(self, block: Block) -> np.ndarray:
        spec = self._stored.specs[block.tensor.name]
        bits = self.source.read(own := Block(spec, block.start, block.stop))
        if not spec.is_codes:
            return bits
        scales, group = self.source.read(self._stored.scales_of(own)), self._stored.group_in(spec)
        return grid.expand(bits, scales, block.start % group, group, spec.served.dtype)

    def tensor(self, name: str) -> np.ndarray:
        """As `read`, for a whole tensor."""
        if not (spec := self._stored.specs[name]).is_codes:
            return self.source.read(Block(spec, 0, spec.count))
        whole = np.empty(spec.count, np.uint16)
        for block in spec.blocks():
            whole[block.start : block.stop] = self.read(block)
        return whole

    def in_torch(self, name: str) -> torch.Tensor:
        spec = self.layout.specs[name]
        return to_torch(self.tensor(name), spec.dtype).view(spec.shape)


@dataclass(frozen=True)
class Snapshot:
    """The node takes no further version while an engine reads these weights."""

    info: VersionInfo
    weights: Served
    folder: Path | None  # with room for the engine's `disk_bytes`, if it needs any
    release: Callable[[], None]  # for an engine that has read all it needs long before it has loaded
