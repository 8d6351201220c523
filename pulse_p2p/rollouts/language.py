"""A swarm's config and tokenizer, which turn a request into rows. No code comes with them."""

import functools
import json
import secrets
import tempfile
from pathlib import Path
from typing import Any

import jinja2

from pulse_p2p.checkpoints.config import IMPORTING, OFFLINE, defuse
from pulse_p2p.engines.model_config import ModelConfig, unreadable
from pulse_p2p.errors import InputError
from pulse_p2p.limits import MAX_END_TOKENS
from pulse_p2p.records.files import KEEPS_ITS_CLASS, TOKENIZER_CONFIG, VOCABULARIES, unpack_files
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Row, Sampling, derive_seed
from pulse_p2p.rollouts.requests import Chat, Prompt, Request
from pulse_p2p.text import plain


class Language:
    def __init__(self, files: dict[str, bytes]) -> None:
        config = ModelConfig(files)
        self.vocabulary, self.context = config.vocabulary, config.context
        try:
            self._tokenizer = _tokenizer(files)
            self.stray_byte = _stray_byte(self._tokenizer)
            self._end_tokens = _end_tokens(config.text, self._tokenizer, files)
        except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
            raise unreadable(error) from None

    @staticmethod
    def of(info: VersionInfo) -> "Language":
        with IMPORTING:
            return _language(info.files_blob)

    def rows(self, request: Request) -> list[Row]:
        """n for each prompt, in order."""
        ends = tuple(sorted(self._end_tokens.union(request.stop_token_ids)))
        if len(ends) > MAX_END_TOKENS:
            raise InputError(f"There may be {MAX_END_TOKENS} end tokens at most, with the model's own.")
        if max(request.stop_token_ids, default=0) >= self.vocabulary:
            raise InputError(f"Each of stop_token_ids must be below {self.vocabulary}.")
        if request.stop and self._tokenizer is None:
            raise InputError("This swarm has no tokenizer, so stop strings cannot be found.")
        count, seeds = len(request.prompts) * request.n, request.seed
        if not isinstance(seeds, tuple):
            first = secrets.randbits(63) if seeds is None else seeds
            seeds = tuple(derive_seed(first, place) for place in range(count))
        rows: list[Row] = []
        for prompt in request.prompts:
            ids = self._encode(prompt)
            if not isinstance(prompt, list) and max(ids, default=0) >= self.vocabulary:
                raise InputError(
                    f"The swarm's tokenizer does not fit its model: it gives the token {max(ids)}, and the"
                    f" model has {self.vocabulary}. Publish the model's own tokenizer, or send token ids."
                )
            sampling = Sampling(
                request.max_tokens or max(self.context - len(ids), 1),
                float(request.temperature),
                float(request.top_p),
                max(request.top_k, 0),
                ends,
                request.stop,
                request.top_logprobs,
                request.scale_logprobs,
                continues=not isinstance(prompt, Chat),
            )
            rows += [
                Row(ids, seed % (1 << 63), sampling) for seed in seeds[len(rows) : len(rows) + request.n]
            ]
            self.check(rows[-1])
        return rows

    def check(self, row: Row) -> None:
        if not row.prompt or min(row.prompt) < 0 or max(row.prompt) >= self.vocabulary:
            raise InputError(
                f"A prompt needs at least one token, and each token id must be below {self.vocabulary}."
            )
        if len(row.prompt) + row.sampling.max_tokens > self.context:
            raise InputError(
                f"{len(row.prompt)} prompt tokens and {row.sampling.max_tokens} more"
                f" exceed the model's context of {self.context}. Lower max_tokens."
            )

    def decode(self, tokens: list[int], *, special: bool = False) -> str:
        if self._tokenizer is None:
            return ""
        return self._tokenizer.decode(
            tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def _encode(self, prompt: Prompt) -> tuple[int, ...]:
        tokenizer = self._tokenizer
        if isinstance(prompt, list):
            return tuple(prompt)
        if tokenizer is None:
            raise InputError("This swarm has no tokenizer. Send the prompt as token ids.")
        if not isinstance(prompt, Chat):
            return tuple(tokenizer(prompt)["input_ids"])
        if not tokenizer.chat_template:
            raise InputError("This model has no chat template. Send the prompt as plain text.")
        try:
            return tuple(
                tokenizer.apply_chat_template(prompt.messages, add_generation_prompt=True, return_dict=False)
            )
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses these messages: {plain(error)}") from None


@functools.lru_cache(maxsize=2)  # one version after another has the same
def _language(blob: bytes) -> Language:
    return Language(unpack_files(blob) if blob else {})


def _tokenizer(files: dict[str, bytes]) -> Any | None:
    import transformers  # takes seconds, which a node that only passes weights on need not spend

    if VOCABULARIES.isdisjoint(files):
        return None
    with tempfile.TemporaryDirectory() as folder:
        if json.loads(files.get(TOKENIZER_CONFIG, b"{}")).get(KEEPS_ITS_CLASS):
            files = {name: content for name, content in files.items() if name != "config.json"}
        for name, content in files.items():
            is_config = name in ("config.json", TOKENIZER_CONFIG)
            (Path(folder) / name).write_bytes(defuse(content) if is_config else content)
        return transformers.AutoTokenizer.from_pretrained(folder, **OFFLINE)


def _stray_byte(tokenizer: Any) -> int | None:
    """In a tokenizer that falls back on bytes, the token of one that is never part of a character."""
    token = None if tokenizer is None else tokenizer.convert_tokens_to_ids("<0xFF>")
    return token if token is not None and tokenizer.convert_ids_to_tokens(token) == "<0xFF>" else None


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
        if isinstance(token, int) and token >= 0
    )
