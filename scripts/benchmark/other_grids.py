"""Runs a Python command whose trainer rounds to a grid that the product does not have.

Volunteers get each code times its scale in plain bf16, which is what their engines would compute with. The
patch that the codes would make is encoded beside that, and the trainer reports its size.

    python -m benchmark.other_grids GRID python -m MODULE ARGUMENT...
"""

import runpy
import sys
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np
import torch

from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.tensors import to_numpy, to_torch
from pulse_p2p.codec.grid import FRESH, LARGEST, SMALLEST
from pulse_p2p.nodes.trainer.publisher import Publisher
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.layout import SCALES, Block, Layout
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.versions.author import Author
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.grid import on_grid

# The weights that share a scale, unless a row does; and how many times finer than int8 the codes are.
GRIDS = {"int8-by-64": (64, 1), "int10": (None, 4)}
_KEY, _capture = SigningKey(bytes(32)), Author.capture


@dataclass
class _Arrays:
    layout: Layout
    bits: dict[str, np.ndarray]

    def read(self, block: Block) -> np.ndarray:
        return self.bits[block.tensor.name][block.start : block.stop]


class Grid:
    def __init__(self, name: str) -> None:
        self._width, self._finer = GRIDS[name]
        self._scales: dict[str, torch.Tensor] = {}
        self._coder = Author(Credentials.found(_KEY, _KEY, "", b""), _KEY, None)
        self.patch_bytes = 0

    def capture(self, author: Author, source: Source) -> Capture:
        layout = source.layout
        served = {
            s.name: np.concatenate([source.read(block) for block in s.blocks()]) for s in layout.tensors
        }
        stored, specs = dict(served), {spec.name: spec for spec in layout.tensors}
        for spec in (each for each in on_grid(layout).tensors if each.is_codes):
            rows = to_torch(served[spec.name], "BF16").float().view(-1, self._width or spec.shape[-1])
            peaks, old = rows.abs().amax(1, keepdim=True) / self._finer, self._scales.get(spec.name, 0)
            is_kept = (SMALLEST * old <= peaks) & (peaks <= LARGEST * old)
            scales = self._scales[spec.name] = torch.where(is_kept, old, peaks * (1 / FRESH))
            codes = rows.mul_(1 / scales).round_().nan_to_num_()
            # A patch holds differences, and the low bytes of wider codes have the same ones.
            stored[spec.name] = to_numpy(codes.short().byte().view(-1))
            served[spec.name] = to_numpy(codes.mul_(scales).add_(0).bfloat16().view(-1))
            specs[spec.name] = replace(spec.served, shape=tuple(rows.shape))
        stored[SCALES] = to_numpy(torch.cat(list(self._scales.values())).view(-1))
        as_codes = _Arrays(Layout.of(specs.values(), {}).with_codes(self._scales), stored)
        patch = self._coder.write(_capture(self._coder, as_codes), None, {}).info.manifest.patch
        self.patch_bytes = patch.size if patch else 0
        return _capture(author, _Arrays(layout, served))


if __name__ == "__main__":
    grid = Grid(sys.argv[1])
    del sys.argv[:4]
    with (
        mock.patch.object(Author, "capture", lambda author, source: grid.capture(author, source)),
        mock.patch.object(Publisher, "patch_bytes", property(lambda _: grid.patch_bytes)),
    ):
        runpy.run_module(sys.argv[0], run_name="__main__")
