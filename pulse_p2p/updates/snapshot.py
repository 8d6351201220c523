"""All the weights of one version, as an engine or a module is given them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from pulse_p2p.checkpoints.tensors import to_torch
from pulse_p2p.codec import grid
from pulse_p2p.records.layout import SCALES, Block, Layout, TensorSpec
from pulse_p2p.records.version import VersionInfo


class Served:
    """Stored tensors as ordinary weights. Those that are not codes are views."""

    def __init__(self, stored: Layout, tensor: Callable[[TensorSpec], np.ndarray]) -> None:
        self.layout, self._stored, self._tensor = stored.served, stored, tensor

    def read(self, block: Block) -> np.ndarray:
        spec = self._stored.specs[block.tensor.name]
        bits = self._tensor(spec)[block.start : block.stop]
        return self._expanded(spec, bits, block.start) if spec.is_codes else bits

    def tensor(self, name: str) -> np.ndarray:
        """As `read`, for a whole tensor."""
        bits = self._tensor(spec := self._stored.specs[name])
        if not spec.is_codes:
            return bits
        whole = np.empty(spec.count, np.uint16)
        for block in spec.blocks():
            whole[block.start : block.stop] = self._expanded(
                spec, bits[block.start : block.stop], block.start
            )
        return whole

    def in_torch(self, name: str) -> torch.Tensor:
        spec = self.layout.specs[name]
        return to_torch(self.tensor(name), spec.dtype).view(spec.shape)

    def _expanded(self, spec: TensorSpec, codes: np.ndarray, start: int) -> np.ndarray:
        scales = self._tensor(self._stored.specs[SCALES]).view(np.float32)[
            self._stored.first_rows[spec.name] :
        ]
        return grid.expand(codes, scales, start, spec.shape[-1], spec.served.dtype)


@dataclass(frozen=True)
class Snapshot:
    """The node takes no further version while an engine reads these weights."""

    info: VersionInfo
    weights: Served
    folder: Path | None  # with room for the engine's `disk_bytes`, if it needs any
    release: Callable[[], None]  # for an engine that has read all it needs long before it has loaded
