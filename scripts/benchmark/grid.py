"""What the 8-bit grid saves: in each run's patches, in a join, and in memory."""

from dataclasses import dataclass, field
from pathlib import Path

import torch

from benchmark import memory, table
from benchmark.runs import Tensors
from benchmark.sizes import RUNS
from pulse_p2p.checkpoints.cast import Cast
from pulse_p2p.checkpoints.tensors import TensorSource
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.text import size
from pulse_p2p.updates.snapshot import Served
from pulse_p2p.versions.author import Author

_KEY = SigningKey(bytes(32))
_SEGMENT_HEAD = 9


@dataclass
class _Patches:
    author: Author = field(default_factory=lambda: Author(Credentials.found(_KEY, _KEY, "", b""), _KEY, None))
    sizes: list[int] = field(default_factory=list)
    changed: float = 0
    headers: int = 0  # of the last patch: its opening, and each segment's mode and checksum

    def add(self, weights: Tensors) -> None:
        info = self.author.write(self.author.capture(TensorSource(weights, Cast("BF16"))), None, {}).info
        if patch := info.manifest.patch:
            self.sizes.append(patch.size)
            self.changed = info.manifest.changed / info.layout.count
            self.headers = patch.opening + _SEGMENT_HEAD * sum(map(bool, info.table.segment_sizes))


def report(work: Path) -> None:
    columns = "bf16", "int8", "its headers", "codes changed", "times smaller", "over all steps", "off by"
    table.heading("run: its last step", *columns)
    for run in RUNS:
        plain, grid = _Patches(), _Patches()
        grid.author.is_on_grid = True
        for weights in run.masters():
            plain.add(weights)
            grid.add(weights)
        served = Served(grid.author.replica)
        errors = [
            torch.dist(served.in_torch(name).float(), tensor) / tensor.norm()
            for name, tensor in weights.items()
            if tensor.ndim > 1
        ]
        table.row(
            run,
            *map(size, (plain.sizes[-1], grid.sizes[-1], grid.headers)),
            f"{grid.changed:.3%}",
            f"**{plain.sizes[-1] / grid.sizes[-1]:.1f}**",
            f"{sum(plain.sizes) / sum(grid.sizes):.1f}",
            f"{torch.stack(errors).median():.1%}",
        )
    joins(work)


def joins(work: Path) -> None:
    table.heading(
        "model", "join: bf16, int8", "of bf16's", "`pulse join` above idle: bf16, int8", "of bf16's"
    )
    for times in (1, 10):
        plain, grid = (memory.measure(work, times, quantize) for quantize in ("none", "int8"))
        pairs = (plain.sent, grid.sent), (plain.join, grid.join)
        cells = (cell for a, b in pairs for cell in (f"{size(a)}, {size(b)}", f"**{b / a:.2f}**"))
        table.row(size(plain.model), *cells)
