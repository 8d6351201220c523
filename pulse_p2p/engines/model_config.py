"""What an engine needs to know from a swarm's config.json. No code comes with it."""

import functools
from typing import Any

from pulse_p2p.checkpoints.config import CONFIG, IMPORTING, defuse, read_config
from pulse_p2p.errors import EngineError
from pulse_p2p.limits import MAX_CONTEXT
from pulse_p2p.records.files import unpack_files
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain

NO_CONFIG = (
    "This swarm has no config.json, so its weights cannot be served."
    " The trainer can add one with --files; `pulse join` works without."
)
_DEFAULT_CONTEXT = 2048  # for a config that states none
_LENGTHS = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "max_sequence_length")


class ModelConfig:
    def __init__(self, files: dict[str, bytes]) -> None:
        if CONFIG not in files:
            raise EngineError(NO_CONFIG)
        try:
            self.file = defuse(files[CONFIG])
            self.text = read_config(files[CONFIG]).get_text_config()
            self.vocabulary = int(self.text.vocab_size)
            self.context = context_of(self.text)
        except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
            raise unreadable(error) from None

    @staticmethod
    def of(info: VersionInfo) -> "ModelConfig":
        with IMPORTING:
            return _parsed(info.files_blob)


def context_of(text_config: Any) -> int:
    """The length that the config states, stretched as far as its positions are scaled."""
    stated = next(filter(None, (getattr(text_config, key, None) for key in _LENGTHS)), _DEFAULT_CONTEXT)
    rope = getattr(text_config, "rope_parameters", None) or {}
    ropes = [each for each in rope.values() if isinstance(each, dict)] or [rope]  # for each type of layer
    if text_config.model_type.startswith("gemma3"):  # it states the stretched length
        ropes = [{}]
    return int(min(max(stated, *(_stretched(stated, each) for each in ropes)), MAX_CONTEXT))


def _stretched(stated: int, rope: dict[str, Any]) -> float:
    """Other kinds state their full length, but for `dynamic`, past which a row would depend on its batch."""
    starts = {"linear": stated, "yarn": rope.get("original_max_position_embeddings") or stated}
    return starts.get(rope.get("rope_type", ""), 0) * (rope.get("factor") or 1)


def unreadable(error: Exception) -> EngineError:
    return EngineError(
        f"transformers cannot read this swarm's config and tokenizer: {plain(repr(error), 300)}"
    )


@functools.lru_cache(maxsize=2)  # one version after another has the same
def _parsed(blob: bytes) -> ModelConfig:
    return ModelConfig(unpack_files(blob) if blob else {})
