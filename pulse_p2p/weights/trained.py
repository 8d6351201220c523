"""Opens a trainer's checkpoint as it is published: under plain names, and an adapter with its base model."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from pulse_p2p.errors import BadCheckpoint, IncompleteCheckpoint, MissingCheckpoint
from pulse_p2p.records.files import ADAPTER_CONFIG
from pulse_p2p.records.layout import Block
from pulse_p2p.text import plain
from pulse_p2p.weights import lora
from pulse_p2p.weights.checkpoint import ADAPTER, INDEX, SINGLE, Checkpoint, read_files
from pulse_p2p.weights.names import from_adapter_file, plain_names
from pulse_p2p.weights.source import Source, find_layout

_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of peft's ways to initialise an adapter


class _Renamed:
    def __init__(self, places: dict[str, tuple[Checkpoint, str]]) -> None:
        self._places = {name: (source, source.layout.specs[own]) for name, (source, own) in places.items()}
        specs = [replace(spec, name=name) for name, (_, spec) in self._places.items()]
        self.layout = find_layout(specs, {}, self.read)

    def read(self, block: Block) -> np.ndarray:
        source, spec = self._places[block.tensor.name]
        return source.read(Block(spec, block.start, block.stop))


@contextmanager
def open_trained(path: Path, base: str | None = None) -> Iterator[tuple[Source, dict[str, bytes]]]:
    """The weights and their files. `base` is an adapter's model, if not the one that its config names."""
    with ExitStack() as stack:
        settings = (
            _adapter_settings(path) if (path / ADAPTER).exists() or (path / ADAPTER_CONFIG).exists() else None
        )
        model = stack.enter_context(
            Checkpoint(path) if settings is None else _open_base(path, settings, base)
        )
        places = {name: (model, own) for name, own in plain_names(model.layout.specs).items()}
        files = model.files
        if settings is not None:
            adapter = stack.enter_context(Checkpoint(path / ADAPTER))
            places |= {
                from_adapter_file(n): (adapter, own) for n, own in plain_names(adapter.layout.specs).items()
            }
            files = files | read_files(path) | lora.config_file(settings, places)
        is_plain = settings is None and places.keys() == model.layout.specs.keys()
        yield model if is_plain else _Renamed(places), files


def _adapter_settings(folder: Path) -> dict:
    try:
        settings = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise IncompleteCheckpoint(f"{folder} has an adapter, but no whole {ADAPTER_CONFIG}.") from None
    if not (folder / ADAPTER).exists():
        raise IncompleteCheckpoint(f"{folder} has an adapter's config, but no {ADAPTER}.")
    if (how := settings.get("init_lora_weights", True)) not in _KEEPS_THE_BASE:
        raise BadCheckpoint(
            f"{folder} was initialised with {plain(how, 40)}, which changes the base weights."
            " Publish it from Python."
        )
    return settings


def _open_base(folder: Path, settings: dict, base: str | None) -> Checkpoint:
    if (folder / SINGLE).exists() or (folder / INDEX).exists():
        return Checkpoint(folder)
    named = base or settings.get("base_model_name_or_path")
    remedy = "Name its base model with --base."
    if not isinstance(named, str) or not named:
        raise BadCheckpoint(f"{folder} holds a LoRA adapter alone. {remedy}")
    try:
        return Checkpoint(named)
    except MissingCheckpoint as error:
        raise BadCheckpoint(f"{folder} holds a LoRA adapter, and {error} {remedy}") from None
