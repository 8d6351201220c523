"""Opens a trainer's checkpoint as it is published: under plain names, and an adapter with its base model."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from pulse_p2p.checkpoints import lora
from pulse_p2p.checkpoints.checkpoint import ADAPTER, INDEX, SINGLE, Checkpoint, read_files
from pulse_p2p.checkpoints.config import CONFIG, with_settings
from pulse_p2p.checkpoints.lora_base import open_base
from pulse_p2p.checkpoints.names import adapted_module, from_adapter_file, plain_names
from pulse_p2p.checkpoints.skeleton import Fit
from pulse_p2p.checkpoints.source import Source
from pulse_p2p.checkpoints.tensors import View
from pulse_p2p.errors import BadCheckpoint, IncompleteCheckpoint, Unservable
from pulse_p2p.records.files import ADAPTER_CONFIG, layered
from pulse_p2p.text import plain

_KEEPS_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # of peft's ways to initialise an adapter
_TORCHTUNE_ADAPTER = "adapter_model.pt"  # any whole model beside it has the adapter merged in

_Places = dict[str, tuple[Checkpoint, str]]  # where each published tensor is read, and under which name


@contextmanager
def open_trained(path: Path, base: str | None = None) -> Iterator[tuple[Source, dict[str, bytes]]]:
    """The weights and their files. `base` is an adapter's model, if not the one that its config names."""
    has_adapter = (path / ADAPTER).exists() or (path / ADAPTER_CONFIG).exists()
    if not has_adapter or (_has_model(path) and (path / _TORCHTUNE_ADAPTER).exists()):
        with Checkpoint(path) as model:
            places = _plain_places(model)
            yield (
                model if places.keys() == model.layout.specs.keys() else View(places),
                _whole(path, model.files),
            )
        return
    settings = _adapter_settings(path)
    with ExitStack() as stack:
        adapter = stack.enter_context(Checkpoint(path / ADAPTER))
        saved = _plain_places(adapter)
        trained = {name: saved[own] for name, own in from_adapter_file(saved).items()}
        model = stack.enter_context(_open_base(path, settings, base, trained))
        files = layered(model.files, _whole(path, read_files(path))) | lora.config_file(settings, trained)
        places, files = _overlay(_plain_places(model), trained, settings, files)
        yield View(places), files


def _plain_places(checkpoint: Checkpoint) -> _Places:
    return {name: (checkpoint, own) for name, own in plain_names(checkpoint.layout.specs).items()}


def _whole(folder: Path, files: dict[str, bytes]) -> dict[str, bytes]:
    for name, content in files.items():
        if name.endswith(".json") and not content.rstrip(b" \t\r\n\0").endswith(b"}"):
            raise IncompleteCheckpoint(f"{folder / name} is cut short.")
    return files


def _has_model(folder: Path) -> bool:
    return (folder / SINGLE).exists() or (folder / INDEX).exists()


def _adapter_settings(folder: Path) -> dict[str, Any]:
    try:
        settings = dict(json.loads((folder / ADAPTER_CONFIG).read_bytes()))
    except (OSError, ValueError, TypeError):
        raise IncompleteCheckpoint(f"{folder} has an adapter, but no whole {ADAPTER_CONFIG}.") from None
    if not (folder / ADAPTER).exists():
        if (pickle := folder / "adapter_model.bin").exists():
            Checkpoint(pickle)  # which refuses it
        raise IncompleteCheckpoint(f"{folder} has an adapter's config, but no {ADAPTER}.")
    if (how := settings.get("init_lora_weights", True)) not in _KEEPS_THE_BASE:
        raise BadCheckpoint(
            f"{folder} was initialised with {plain(how, 40)}, which changes the base weights."
            " Publish it from Python."
        )
    return settings


def _open_base(folder: Path, settings: dict[str, Any], base: str | None, trained: _Places) -> Checkpoint:
    """Weights beside an adapter may have it merged in, so only those of an export count as its base."""
    if _has_model(folder) and settings == json.loads(lora.config_file(settings, trained)[ADAPTER_CONFIG]):
        return Checkpoint(folder)
    return open_base(folder, settings, base, has_model=_has_model(folder))


def _overlay(
    base: _Places, trained: _Places, settings: dict[str, Any], files: dict[str, bytes]
) -> tuple[_Places, dict[str, bytes]]:
    """An adapter's file may also have whole layers, under the module's names. They replace the base's."""
    if all(map(adapted_module, trained)) or CONFIG not in files:
        return base | trained, files
    try:
        fit = Fit({name: source.layout.specs[own].shape for name, (source, own) in base.items()}, files)
    except Unservable:
        return base | trained, files
    stored = {piece.whole: name for name, piece in fit.conversion.pieces.items() if piece.stride is None}
    places = base | {stored.get(name, name): place for name, place in trained.items()}
    embedding, head = fit.embedding_and_head()
    if saved := [name for name in (embedding, head) if name in trained]:
        source, own = trained[saved[0]]
        files = with_settings(files, vocab_size=source.layout.specs[own].shape[0])  # it may have been resized
    if len(saved) == 1 and fit.is_tied:
        (other,) = {embedding, head} - set(saved)
        # peft trains a copy of such a module, and leaves the one that it was tied to as it was.
        is_copy = saved[0].removesuffix(".weight").endswith(tuple(settings.get("modules_to_save") or ()))
        original = base[stored.get(embedding) or stored[head]]
        is_apart = is_copy and not settings.get("ensure_weight_tying")
        places[stored.get(other, other)] = original if is_apart else trained[saved[0]]
    return places, files
