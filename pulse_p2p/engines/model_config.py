"""What an engine needs to know from a swarm's config.json. No code comes with it."""

import functools

from pulse_p2p.checkpoints.config import CONFIG, IMPORTING, defuse, read_config
from pulse_p2p.errors import EngineError
from pulse_p2p.records.files import unpack_files
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.text import plain

NO_CONFIG = (
    "This swarm has no config.json, so its weights cannot be served."
    " The trainer can add one with --files; `pulse join` works without."
)
_DEFAULT_CONTEXT = 2048  # for a config that states none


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


def context_of(text_config: object) -> int:
    return int(getattr(text_config, "max_position_embeddings", None) or _DEFAULT_CONTEXT)


def unreadable(error: Exception) -> EngineError:
    return EngineError(
        f"transformers cannot read this swarm's config and tokenizer: {plain(repr(error), 300)}"
    )


@functools.lru_cache(maxsize=2)  # one version after another has the same
def _parsed(blob: bytes) -> ModelConfig:
    return ModelConfig(unpack_files(blob) if blob else {})
