"""Finds the config and tokenizer that belong to a model in memory."""

import json
import os
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from pulse_p2p.checkpoints import lora
from pulse_p2p.checkpoints.checkpoint import cached_revisions, locate, read_files
from pulse_p2p.checkpoints.tensors import Weights, unwrap
from pulse_p2p.errors import BadCheckpoint, InputError
from pulse_p2p.records.files import KEEPS_ITS_CLASS, TOKENIZER_CONFIG, TOKENIZER_FILES


def files_from(given: Any) -> dict[str, bytes]:
    """From a folder, a hub id, or anything with `save_pretrained`, such as a tokenizer."""
    if isinstance(given, str | os.PathLike):
        folder = locate(given, patterns=())
        if not folder.is_dir() or not (files := read_files(folder)):
            raise BadCheckpoint(f"{folder} is not a folder with a config or a tokenizer in it.")
        return files
    if not hasattr(given, "save_pretrained"):
        raise InputError(f"files must be a folder, a hub id or a tokenizer, not {type(given).__name__}.")
    with tempfile.TemporaryDirectory() as scratch:
        given.save_pretrained(scratch)
        files = read_files(Path(scratch))
    if TOKENIZER_CONFIG in files:
        settings = json.loads(files[TOKENIZER_CONFIG]) | {KEEPS_ITS_CLASS: True}
        files[TOKENIZER_CONFIG] = json.dumps(settings, indent=2).encode()
    return files


@dataclass(frozen=True)
class Description:
    """What a transformers model says of itself. It takes no disk to find out, so each publish can."""

    files: dict[str, bytes] = field(compare=False)
    origin: str = ""
    meaning: object = None  # the files, less what trainers switch back and forth
    revision: str | None = None  # of the origin; only peft keeps it

    def all_files(self) -> dict[str, bytes]:
        """With the tokenizer where the model was loaded from. Downloads nothing.

        Raises `BadCheckpoint` if that may be any of several revisions, and their tokenizers differ.
        """
        is_local = bool(self.origin) and Path(self.origin).is_dir()
        folders = [Path(self.origin)] if is_local else cached_revisions(self.origin, self.revision)
        first, *others = [read_files(folder) for folder in folders] or [{}]
        if any(other.get(name) != first.get(name) for other in others for name in TOKENIZER_FILES):
            raise BadCheckpoint(
                f"The revisions of {self.origin} on this machine have different tokenizers, and the model"
                " does not say which is its own. Give the Publisher files=tokenizer."
            )
        return first | self.files


def describe(weights: Weights, names: Iterable[str]) -> Description:
    model: Any = unwrap(weights) if isinstance(weights, torch.nn.Module) else None
    files, revision = {}, None
    if adapter := lora.active_adapter(model):
        files = lora.config_file(model.peft_config[adapter].to_dict(), names)
        revision = model.peft_config[adapter].revision
        model = model.get_base_model() if hasattr(model, "get_base_model") else model
    config = getattr(model, "config", None)
    if not hasattr(config, "to_json_string") or config is None:
        return Description(files, meaning=files)
    settings = json.loads(config.to_json_string())
    settings["architectures"] = settings.get("architectures") or [type(model).__name__.removeprefix("FSDP")]
    files["config.json"] = json.dumps(settings, indent=2).encode()
    if generation := getattr(model, "generation_config", None):
        files["generation_config.json"] = generation.to_json_string().encode()
    meaning = {name: json.loads(content, object_hook=_without_use_cache) for name, content in files.items()}
    return Description(files, getattr(config, "name_or_path", "") or "", meaning, revision)


def _without_use_cache(settings: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key != "use_cache"}
