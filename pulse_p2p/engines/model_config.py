"""What an engine needs to know from a swarm's config.json. No code comes with it."""

import functools
import json
from contextlib import suppress
from typing import Any

from pulse_p2p.checkpoints.config import CONFIG, IMPORTING, defuse, read_config, with_settings
from pulse_p2p.errors import EngineError, Malformed
from pulse_p2p.limits import MAX_CONTEXT
from pulse_p2p.records.files import unpack_files
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Mixture
from pulse_p2p.text import plain

NO_CONFIG = (
    "This swarm has no config.json, so its weights cannot be served."
    " The trainer can add one with --files; `pulse join` works without."
)
_DEFAULT_CONTEXT = 2048  # for a config that states none
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")
_ORIGINAL = "original_max_position_embeddings"
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")
_TOP_K = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_k")


class ModelConfig:
    def __init__(self, files: dict[str, bytes]) -> None:
        if CONFIG not in files:
            raise EngineError(NO_CONFIG)
        try:
            self.text = read_config(files[CONFIG]).get_text_config()
            self.vocabulary = int(self.text.vocab_size)
            self.context = context_of(self.text)
            self.has_experts = any(getattr(self.text, name, None) for name in _EXPERTS)
            self.mixture = mixture_of(self.text)
            self.file = _stating(defuse(files[CONFIG]), self.text, self.context)  # for a server
        except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
            raise unreadable(error) from None

    @staticmethod
    def of(info: VersionInfo) -> "ModelConfig":
        with IMPORTING:
            return _parsed(info.files_blob)


def context_of(text_config: Any) -> int:
    """The length that the config states, or as far as its positions are scaled.

    With YaRN that is all that vLLM has positions for, whatever is stated. Other kinds state their full
    length, but for `dynamic`, past which a row would depend on its batch.
    """
    stated, ropes = _stated(text_config), _ropes(text_config)
    yarn = [(r.get(_ORIGINAL) or stated) * r["factor"] for r in ropes if r.get("rope_type") == "yarn"]
    linear = [stated * r["factor"] for r in ropes if r.get("rope_type") == "linear"]
    if text_config.model_type.startswith("gemma3"):  # it states the stretched length
        linear = []
    return int(max(min(min(yarn or linear or [stated]), MAX_CONTEXT), 1))


def mixture_of(text_config: Any) -> Mixture | None:
    """None for a dense model, and for one whose layers do not all choose alike."""
    sizes: list[Any] = [
        next(filter(None, (getattr(text_config, name, None) for name in names)), None)
        for names in (["num_hidden_layers"], _TOP_K, _EXPERTS)
    ]
    with suppress(Malformed):
        return Mixture(*sizes) if all(type(size) is int and size > 0 for size in sizes) else None
    return None


def _stated(text_config: Any) -> int:
    """As vLLM reads it: Cohere's own key, or else the least."""
    lengths = filter(None, (getattr(text_config, key, None) for key in _LENGTHS))
    return getattr(text_config, "model_max_length", None) or min(lengths, default=_DEFAULT_CONTEXT)


def _ropes(text_config: Any) -> list[dict[str, Any]]:
    """Those that are scaled. There may be one for each type of layer."""
    rope = getattr(text_config, "rope_parameters", None) or {}
    ropes = [each for each in rope.values() if isinstance(each, dict)] or [rope]
    return [each for each in ropes if each.get("factor")]


def _stating(content: bytes, text_config: Any, context: int) -> bytes:
    """vLLM and SGLang take YaRN's context to be the stated length, so that is made the context."""
    yarn = [rope for rope in _ropes(text_config) if rope.get("rope_type") == "yarn"]
    if not yarn or context == _stated(text_config):
        return content

    def pinned(level: dict[str, Any]) -> dict[str, Any]:
        """The original length is by default the stated one."""
        is_yarn = "yarn" in (level.get("rope_type"), level.get("type"))
        return {_ORIGINAL: yarn[0].get(_ORIGINAL)} | level if is_yarn else level

    files = {CONFIG: json.dumps(json.loads(content, object_hook=pinned)).encode()}
    return with_settings(files, max_position_embeddings=context)[CONFIG]


def unreadable(error: Exception) -> EngineError:
    return EngineError(
        f"transformers cannot read this swarm's config and tokenizer: {plain(repr(error), 300)}"
    )


@functools.lru_cache(maxsize=2)  # one version after another has the same
def _parsed(blob: bytes) -> ModelConfig:
    return ModelConfig(unpack_files(blob) if blob else {})
