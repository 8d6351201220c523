"""Changes in the terms that engines' loaders take: checkpoint names, flat indices and new values."""

import re
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch

import cuda_ops
from pulse_p2p.records.layout import Layout, TensorSpec

Edits = dict[str, tuple[torch.Tensor, torch.Tensor]]  # rising indices and their values, by stored tensor

_LAYER = re.compile(r"(.*?\.)?\d+\.")


def is_sparse(spec: TensorSpec) -> bool:
    """A loader is told which elements to leave by NaN, so only plain floats qualify."""
    return spec.dtype in ("BF16", "F16", "F32")


def merge(steps: Iterable[cuda_ops.Changes]) -> Edits:
    """Where an element changes more than once, the last value counts."""
    parts = defaultdict(list)
    for packed in steps:
        for name, runs in packed.runs.items():
            for run in runs:
                span = slice(run.start, run.stop)
                parts[name].append((packed.indices[span].long() + run.offset, packed.values[span]))
    merged = {}
    for name, own in parts.items():
        indices, values = (torch.cat(each) for each in zip(*own, strict=True))
        if (indices[1:] <= indices[:-1]).any():
            order = torch.from_numpy(np.argsort(indices.numpy(), kind="stable"))
            order = order[indices[order].diff(append=torch.tensor([-1])) != 0]
            indices, values = indices[order], values[order]
        merged[name] = indices.int() if indices[-1] < 1 << 31 else indices, values
    return merged


def obstacle(layout: Layout, edits: Edits) -> str | None:
    """Why these cannot go through a loader sparsely."""
    for name, (_, values) in edits.items():
        if not is_sparse(layout.specs[name]):
            return f"{name} is not a plain float"
        if values.isnan().any():
            return f"{name} has a new NaN"
    return None


def calls(layout: Layout) -> list[list[str]]:
    """The names for each call of the loader: a layer at a time, changed or not.

    Some loaders fuse two tensors only if they come together. With calls that never vary, what the probe has
    shown holds for every update.
    """
    groups = defaultdict(list)
    for name, spec in sorted(layout.specs.items()):
        if is_sparse(spec):
            groups[layer[0] if (layer := _LAYER.match(name)) else name.rpartition(".")[0]].append(name)
    return list(groups.values())
