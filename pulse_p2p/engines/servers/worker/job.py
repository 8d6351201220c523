"""Reads the node's changes, and tells it how they went. Every rank does so for itself."""

import json
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open

FOLDER = Path(__file__).parents[1]


class Patch(NamedTuple):
    name: str
    shape: tuple[int, ...]
    values: torch.Tensor
    indices: torch.Tensor


@contextmanager
def reporting() -> Iterator[None]:
    """An engine's reply speaks for one rank at best, and an exception would end SGLang's scheduler."""
    try:
        yield
        outcome = ""
    except Exception as error:  # noqa: BLE001 - the node decides what follows
        outcome = repr(error)
    (FOLDER / "reports" / uuid.uuid4().hex).write_text(outcome, errors="replace")


def run(load: Callable[[list[Patch]], None], device: torch.device) -> None:
    with reporting(), torch.no_grad(), safe_open(str(FOLDER / "job"), "pt") as job:

        def patch(name: str, stored: str, shape: list[int]) -> Patch:
            values, indices = (
                job.get_tensor(f"{part}:{stored}").to(device) for part in ("values", "indices")
            )
            return Patch(name, tuple(shape), values, indices)

        for call in json.loads(job.metadata()["calls"]):
            load([patch(*entry) for entry in call])
        if device.type != "cpu":
            torch.accelerator.synchronize()
