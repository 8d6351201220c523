"""What the trainer signs about its run with each version, for people to read before they download it."""

import json
from collections.abc import Container, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any

from pulse_p2p.errors import InputError
from pulse_p2p.limits import MAX_ABOUT, MAX_NAME
from pulse_p2p.records.wire import Length
from pulse_p2p.text import plain, size


@dataclass(frozen=True)
class Run:
    family: Annotated[str, Length(MAX_NAME)] = ""  # the config's `model_type`
    weights: int = 0
    about: Annotated[str, Length(MAX_ABOUT)] = ""
    is_finished: bool = False
    dtype: Annotated[str, Length(MAX_NAME)] = ""  # that an engine computes in
    unpacked_bytes: int = 0  # of a quantised checkpoint, in an engine that holds it as floats
    # For a volunteer to work out what fits. Each is 0 if it is not known.
    group: int = 0  # the layout's
    embedding: int = 0  # weights of it
    is_tied: bool = False  # it is the head too
    context: int = 0
    token_bytes: int = 0  # in an attention cache of 16 bits


def family_of(files: Mapping[str, bytes]) -> str:
    with suppress(KeyError, TypeError, ValueError, RecursionError):  # `join` needs no config
        return plain(json.loads(files["config.json"])["model_type"], MAX_NAME)
    return ""


def shape_of(files: Mapping[str, bytes], weights: Container[str]) -> dict[str, Any]:
    """The fields of a `Run` that a usual config gives. `weights` has the names of the stored tensors."""
    with suppress(LookupError, TypeError, ValueError, ArithmeticError, AttributeError, RecursionError):
        text = (config := json.loads(files["config.json"])).get("text_config") or config
        hidden, heads = int(text["hidden_size"]), int(text["num_attention_heads"])
        kinds = text.get("layer_types")
        layers = kinds.count("full_attention") if kinds else int(text["num_hidden_layers"])
        keys = int(text.get("num_key_value_heads") or heads) * int(text.get("head_dim") or hidden // heads)
        found = {
            "embedding": int(text["vocab_size"]) * hidden,
            "context": int(text["max_position_embeddings"]),
            "token_bytes": 0 if text.get("kv_lora_rank") else 4 * layers * keys,
        }
        if all(0 <= each < 1 << 62 for each in found.values()):
            return found | {"is_tied": "lm_head.weight" not in weights}
    return {}


def checked_about(about: object) -> str | None:
    if about is not None and not (isinstance(about, str) and len(about) <= MAX_ABOUT):
        raise InputError(f"must be text of at most {MAX_ABOUT} characters.")
    return None if about is None else plain(about, MAX_ABOUT).strip()


def model_words(family: str | None, weights: int | None, nbytes: int) -> str:
    """Like "a qwen3 model of 596 million weights (1.19 GB)". An old home may have only the size."""
    if not weights:
        return f"a model of {size(nbytes)}"
    unit, name = next(
        ((n, word) for n, word in ((10**9, " billion"), (10**6, " million")) if weights >= n), (0, "")
    )
    count = f"{weights / unit:,.{1 if weights < 100 * unit else 0}f}" if unit else f"{weights:,}"
    return f"a {plain(family) + ' ' if family else ''}model of {count}{name} weights ({size(nbytes)})"
