"""Changes in the terms that engines' loaders take: checkpoint names, a layer at a time.

The node moves no changes here. A job only says where in the changes' own files each tensor's are.
"""

import functools
import json
import re
from collections import defaultdict
from collections.abc import Sequence

from pulse_p2p.checkpoints.names import adapted_module
from pulse_p2p.records.layout import DTYPES, Layout, TensorSpec
from pulse_p2p.updates.changes import Changes

_LAYER = re.compile(r"(.*?\.)?\d+\.")
_ROOM_SHARE, _ROOM_BYTES = 1.25, 128 << 20  # the second is for the slice that `worker/job.py` is writing


def is_sparse(spec: TensorSpec) -> bool:
    """A loader is told which elements to leave by NaN, so only plain floats qualify."""
    return spec.dtype in ("BF16", "F16", "F32")


def obstacle(layout: Layout, steps: Sequence[Changes]) -> str | None:
    """Why these cannot go through a loader sparsely."""
    for packed in (packed for changes in steps for packed in changes.packs):
        if packed.has_nan:
            return f"{min(packed.has_nan)} has a new NaN"
        if not is_sparse(layout.specs[name := min(packed.runs)]):  # they all have one dtype
            return f"{name} is not a plain float"
    return None


def job(layout: Layout, steps: Sequence[Changes]) -> str:
    """What `worker/job.py` reads. It holds for as long as `steps` live."""
    packs = [
        {
            "path": changes.path,
            "indices_at": packed.indices_at,
            "values_at": packed.values_at,
            "runs": {name: [(r.offset, r.start, r.stop) for r in runs] for name, runs in packed.runs.items()},
        }
        for changes in steps
        for packed in changes.packs
    ]
    return f'{{"calls": {_calls(layout)}, "packs": {json.dumps(packs)}}}'


def room(layout: Layout) -> int:
    """Device memory that an update takes on each rank: one call's tensors whole, and their changes."""
    largest = max((sum(spec.nbytes for _, spec in group) for group in _groups(layout)), default=0)
    return int(_ROOM_SHARE * largest) + _ROOM_BYTES


@functools.lru_cache(maxsize=1)
def _calls(layout: Layout) -> str:
    return json.dumps(
        [[(name, s.name, s.shape, DTYPES[s.dtype][1]) for name, s in group] for group in _groups(layout)]
    )


def _groups(layout: Layout) -> list[list[tuple[str, TensorSpec]]]:
    """The tensors for each call of the loader: a layer at a time, changed or not.

    Some loaders fuse two tensors only if they come together. With calls that never vary, what the probe has
    shown holds for every update.
    """
    groups = defaultdict(list)
    for name, spec in sorted(layout.specs.items()):
        if is_sparse(spec) and not adapted_module(name):
            group = layer[0] if (layer := _LAYER.match(name)) else name.rpartition(".")[0]
            groups[group].append((name, spec))
    return list(groups.values())
