"""Reads the node's changes, and tells it how they went. Every rank does so for itself."""

import json
import math
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch

FOLDER = Path(__file__).parents[1]  # the workspace, for an engine that the node has started
SLICE = 1 << 23  # elements that are written at a time, since the cache has most of the memory

_copy = torch.Tensor.copy_


class Patch(NamedTuple):
    name: str
    shape: tuple[int, ...]
    values: torch.Tensor
    indices: torch.Tensor


@contextmanager
def reporting(folder: Path) -> Iterator[None]:
    """An engine's reply speaks for one rank at best, and an exception would end SGLang's scheduler."""
    try:
        yield
        outcome = ""
    except Exception as error:  # noqa: BLE001 - the node decides what follows
        outcome = repr(error)
    (folder / "reports" / uuid.uuid4().hex).write_text(outcome, errors="replace")


def run(folder: Path, load: Callable[[list[Patch]], None], device: torch.device) -> None:
    with reporting(folder), torch.no_grad():
        job = json.loads((folder / "job").read_text())
        for pack in job["packs"]:
            size = Path(pack["path"]).stat().st_size
            pack["memory"] = torch.from_file(pack["path"], True, size, dtype=torch.uint8)
        for call in job["calls"]:
            load(
                [
                    Patch(name, tuple(shape), *_changes(job["packs"], stored, getattr(torch, dtype), device))
                    for name, stored, shape, dtype in call
                ]
            )
        if device.type != "cpu":
            torch.accelerator.synchronize()


def write(model: Any, patches: list[Patch]) -> None:
    """The model's loader gets whole tensors that are NaN where nothing changed, and fuses and shards them."""
    tensors = [(patch.name, _spread(patch)) for patch in patches]
    # A torch function mode would not reach the threads that some loaders start.
    with mock.patch.object(torch.Tensor, "copy_", _copy_changes):
        model.load_weights(tensors)


def _spread(patch: Patch) -> torch.Tensor:
    whole = patch.values.new_full(patch.shape, math.nan)
    for indices, values in zip(patch.indices.split(SLICE // 4), patch.values.split(SLICE // 4), strict=True):
        whole.view(-1)[indices.long()] = values
    return whole


def _copy_changes(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    if target.numel() <= SLICE:
        source = source.to(target.device)
        return _copy(target, source.to(target.dtype).where(~source.isnan(), target), non_blocking)
    source, rows = source.expand_as(target), SLICE * len(target) // target.numel()
    pieces = (
        zip(target.split(rows), source.split(rows), strict=True) if rows else zip(target, source, strict=True)
    )
    for piece, changes in pieces:
        _copy_changes(piece, changes, non_blocking)
    return target


def _changes(
    packs: list[dict[str, Any]], name: str, dtype: torch.dtype, device: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """A tensor's values and indices, merged on the device. Of several for one element, the last counts."""
    all_values, all_indices = [], []
    for pack in packs:
        for offset, start, stop in pack["runs"].get(name, ()):
            all_values.append(pack["memory"][pack["values_at"] :].view(dtype)[start:stop].to(device))
            indices = pack["memory"][pack["indices_at"] :].view(torch.int32)[start:stop].to(device)
            all_indices.append(indices.long() + offset if offset else indices)
    if not all_values:
        return torch.empty(0, dtype=dtype, device=device), torch.empty(0, dtype=torch.int32, device=device)
    if len(all_values) == 1:
        return all_values[0], all_indices[0]
    if sum(name in pack["runs"] for pack in packs) == 1:  # one version changes no element twice
        return torch.cat(all_values), torch.cat(all_indices)
    indices, order = torch.cat(all_indices).sort(stable=True)
    is_last = indices.diff(append=indices.new_tensor([-1])) != 0
    return torch.cat(all_values)[order[is_last]], indices[is_last]
