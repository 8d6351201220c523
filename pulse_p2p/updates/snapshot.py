"""All the weights of one version, as an engine or a module is given them."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch

from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.tensors import to_torch
from pulse_p2p.records.version import VersionInfo


class Tensors(Source, Protocol):
    def tensor(self, name: str) -> np.ndarray:
        """As `read`, for a whole tensor."""


@dataclass(frozen=True)
class Snapshot:
    """The node takes no further version while an engine reads these weights."""

    info: VersionInfo
    weights: Tensors
    folder: Path | None  # with room for the engine's `disk_bytes`, if it needs any
    release: Callable[[], None]  # for an engine that has read all it needs long before it has loaded


def torch_tensor(weights: Tensors, name: str) -> torch.Tensor:
    spec = weights.layout.specs[name]
    return to_torch(weights.tensor(name), spec.dtype).view(spec.shape)
