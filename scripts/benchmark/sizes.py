"""Patch sizes, headers included, against the paper's encoding and XOR with zstd."""

import statistics
from dataclasses import dataclass
from pathlib import Path

import torch

import pulse_p2p
from benchmark import rivals, table
from benchmark.runs import MAIN, SMOL, Run, Tensors, cast, last_step
from pulse_p2p.checkpoints.tensors import TensorSource, to_numpy
from pulse_p2p.codec import planes
from pulse_p2p.text import size

RUNS = [
    MAIN,
    Run(SMOL, 1e-6, 6),
    Run(SMOL, 2e-5, 6),
    Run(SMOL, 3e-6, 6, settled=False),
    Run(SMOL, 1e-6, 6, master=False),
    Run(SMOL, 2e-5, 6, master=False),
    Run("distilbert/distilgpt2", 1e-6, 6, settled=False),
    Run("distilbert/distilgpt2", 2e-5, 6, settled=False),
    Run("openai-community/gpt2", 3e-6, 6, settled=False),
    Run("openai-community/gpt2", 3e-6, 6, master=False),
]
_MERGED = (2, 4, 8, 16)
_COLUMNS = ("changed", "ours", "bits a change", "paper's", "XOR, zstd", "smaller than the paper's")


@dataclass(frozen=True)
class Sizes:
    elements: int
    changed: int
    ours: int
    paper: int
    xor: int

    @classmethod
    def of(cls, old: Tensors, new: Tensors) -> "Sizes":
        patch, patched = pulse_p2p.diff(old, new), {name: tensor.clone() for name, tensor in old.items()}
        pulse_p2p.apply(patched, patch)
        if not rivals.same(patched, new):
            raise SystemExit("A patch did not give the new weights.")
        changed = sum(int((to_numpy(old[name]) != to_numpy(tensor)).sum()) for name, tensor in new.items())
        elements = sum(tensor.numel() for tensor in new.values())
        return cls(
            elements, changed, len(patch), len(rivals.paper_diff(old, new)), len(rivals.xor_diff(old, new))
        )

    @property
    def ratio(self) -> float:
        return self.paper / self.ours

    @property
    def cells(self) -> list[str]:
        share, bits = self.changed / self.elements, 8 * self.ours / self.changed
        return [
            f"{share:.2%}",
            size(self.ours),
            f"{bits:.1f}",
            size(self.paper),
            size(self.xor),
            f"{self.ratio:.2f}",
        ]


def report(work: Path) -> None:
    table.heading("run: its last step", *_COLUMNS, "all its steps: worst, median")
    merged: dict[int, Sizes] = {}
    for run in RUNS:
        history: list[Tensors] = []
        steps = []
        for weights in run.masters():
            history = [*history[-(_MERGED[-1] if run is MAIN else 1) :], cast(weights)]
            # A group whose rewards are all equal has no gradient, and as a first step it changes nothing.
            if len(history) > 1 and (step := Sizes.of(*history[-2:])).changed:
                steps.append(step)
        ratios = [step.ratio for step in steps]
        table.row(run, *steps[-1].cells, f"{min(ratios):.2f}, {statistics.median(ratios):.2f}")
        if run is MAIN:
            merged = {count: Sizes.of(history[-1 - count], history[-1]) for count in _MERGED}

    table.heading("the first run", *_COLUMNS)
    for count, sizes in merged.items():
        table.row(f"last {count} steps merged", *sizes.cells)
    old, new = last_step(work)
    for name, dtype in (("fp16", torch.float16), ("fp32", torch.float32)):
        table.row(f"last step in {name}", *Sizes.of(cast(old, dtype), cast(new, dtype)).cells)

    source = TensorSource(cast(new))
    packed = sum(len(planes.pack(source.read(block))) for block in source.layout.blocks)
    print(f"\nFull bf16 weights, packed as they are sent: {packed / source.layout.nbytes:.1%} of their size.")
