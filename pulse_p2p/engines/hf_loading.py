"""Builds a transformers model and tokenizer from what came through the swarm, running no code from it."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from cuda_ops.changes import as_bits
from pulse_p2p.errors import EngineError, LayoutChanged
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain
from pulse_p2p.weights.feed import replica_tensor
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.targets import match
from pulse_p2p.weights.tensors import TORCH_DTYPES, named_tensors

NO_CONFIG = (
    "This swarm has no config.json, so its weights cannot be served."
    " The trainer can add one with --files; `pulse join` works without."
)
_VOCABULARIES = {"tokenizer.json", "tokenizer.model", "spiece.model", "vocab.json", "vocab.txt"}


@dataclass(frozen=True)
class Loaded:
    model: Any
    tokenizer: Any | None
    end_tokens: frozenset[int]
    sparse: bool  # the module's tensors are the checkpoint's, so changes can be scattered into them


def load(info: VersionInfo, replica: Replica, device: torch.device) -> Loaded:
    """Through `from_pretrained`, so that the model is the one that a cold load of the checkpoint gives."""
    files = info.files()
    if "config.json" not in files:
        raise EngineError(NO_CONFIG)
    transformers.logging.disable_progress_bar()
    try:
        config, tokenizer = _read(files)
        floats = [spec for spec in info.layout.tensors if TORCH_DTYPES[spec.dtype].is_floating_point]
        # transformers keeps the tensors that it is given, and the replica's must stay its own.
        state = {spec.name: replica_tensor(replica, spec.name).clone() for spec in info.layout.tensors}
        state |= {tie.alias: state[tie.target] for tie in info.layout.ties}
        model, report = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=TORCH_DTYPES[max(floats, key=lambda spec: spec.count).dtype],
            output_loading_info=True,
        )
        sparse = _is_faithful(model, replica)
        model = model.to(device).eval()
        ends = _end_tokens(config, tokenizer, files)
    except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
        raise EngineError(f"transformers cannot load this swarm's model: {plain(repr(error), 300)}") from None
    if report["missing_keys"]:
        raise EngineError(
            f"The swarm's weights lack {plain(min(report['missing_keys']))}, which its config calls for."
            " The trainer must publish the whole model under its checkpoint names."
        )
    return Loaded(model, tokenizer, ends, sparse)


def _read(files: dict[str, bytes]) -> tuple[Any, Any | None]:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            if name in ("config.json", "tokenizer_config.json"):
                content = json.dumps(json.loads(content, object_hook=_defused)).encode()
            (Path(folder) / name).write_bytes(content)
        options = {"trust_remote_code": False, "local_files_only": True}
        config = transformers.AutoConfig.from_pretrained(folder, **options)
        has_tokenizer = files.keys() & _VOCABULARIES
        return config, transformers.AutoTokenizer.from_pretrained(
            folder, **options
        ) if has_tokenizer else None


def _defused(settings: dict[str, Any]) -> dict[str, Any]:
    """Drops the settings that make transformers fetch code or kernels, or open other files."""
    return {
        key: value
        for key, value in settings.items()
        if key not in ("auto_map", "transformers_weights")
        and not key.endswith(("_file", "_files", "_implementation", "_implementation_internal"))
    }


def _is_faithful(model: torch.nn.Module, replica: Replica) -> bool:
    """False where the loader renames, fuses or transposes what it is given."""
    try:
        targets = match(replica.layout, named_tensors(model), cast=True)
    except LayoutChanged:
        return False
    return all(
        torch.equal(as_bits(tensor), as_bits(replica_tensor(replica, name).to(tensor.dtype)))
        for name, tensor in targets
    )


def _end_tokens(config: Any, tokenizer: Any, files: dict[str, bytes]) -> frozenset[int]:
    generation = json.loads(files.get("generation_config.json", b"{}"))
    named = [
        generation.get("eos_token_id"),
        *(getattr(part, "eos_token_id", None) for part in (config, tokenizer)),
    ]
    return frozenset(
        token
        for entry in named
        for token in (entry if isinstance(entry, list) else [entry])
        if isinstance(token, int)
    )
