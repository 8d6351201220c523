"""A swarm's config and tokenizer, which turn a request into rows. No code comes with them."""

import functools
import json
import secrets
import tempfile
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from pulse_p2p.checkpoints.config import IMPORTING, OFFLINE, defuse
from pulse_p2p.engines.model_config import ModelConfig, unreadable
from pulse_p2p.errors import InputError
from pulse_p2p.limits import MAX_END_TOKENS, MAX_EXPERTS_BYTES, MAX_PROMPT_LOGPROBS
from pulse_p2p.records.blobs import hash_of
from pulse_p2p.records.files import KEEPS_ITS_CLASS, TOKENIZER_CONFIG, VOCABULARIES, unpack_files
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Bias, Row, Sampling, derive_seed
from pulse_p2p.rollouts.request import Chat, Prompt, Request
from pulse_p2p.rollouts.text import growth
from pulse_p2p.rollouts.text.chats import Chats
from pulse_p2p.rollouts.text.spelling import Spelling

_PIECE_CHARS, _CUT_TOKENS = 1 << 15, 16  # a cut may add a few tokens
_LONG_TEXT = threading.Lock()


class Language:
    def __init__(self, files: dict[str, bytes]) -> None:
        config = ModelConfig(files)
        self.vocabulary, self.context = config.vocabulary, config.context
        self._mixture, self._has_experts = config.mixture, config.has_experts
        self._family: str = config.text.model_type
        try:
            self.tokenizer: Any = _tokenizer(files)
            self.stray_byte = _stray_byte(self.tokenizer)
            self.end_tokens = _end_tokens(config.text, self.tokenizer, files)
        except Exception as error:  # noqa: BLE001 - transformers has no error class of its own
            raise unreadable(error) from None

    @staticmethod
    def of(info: VersionInfo) -> "Language":
        with IMPORTING:
            return _language(info.files_blob)

    def rows(self, request: Request) -> list[Row]:
        """n for each prompt, in order."""
        sampling, keeps_stop = self._sampling(request), request.include_stop_str_in_output
        count, seeds = len(request.prompts) * request.n, request.seed
        if not isinstance(seeds, tuple):
            first = secrets.randbits(63) if seeds is None else seeds
            seeds = tuple(derive_seed(first, place) for place in range(count))
        rows: list[Row] = []
        for number, prompt in enumerate(request.prompts):
            ids = self.encode(prompt, request.add_special_tokens)
            if not isinstance(prompt, list) and max(ids, default=0) >= self.vocabulary:
                raise InputError(
                    f"The swarm's tokenizer does not fit its model: it gives the token {max(ids)}, and the"
                    f" model has {self.vocabulary}. Publish the model's own tokenizer, or send token ids."
                )
            asked = (
                request.max_tokens[number] if isinstance(request.max_tokens, tuple) else request.max_tokens
            )
            most = asked or max(self.context - len(ids), 1)
            continues = not isinstance(prompt, Chat) or prompt.continue_final_message
            others = replace(sampling, max_tokens=most, continues=continues)
            own = replace(others, prompt_logprobs=request.prompt_logprobs)
            for place, seed in enumerate(seeds[len(rows) : len(rows) + request.n]):
                rows.append(Row(ids, seed % (1 << 63), others if place else own, keeps_stop=keeps_stop))
            self.check(rows[-request.n])
        return rows

    def _sampling(self, request: Request) -> Sampling:
        """What its prompts share. A setting that changes nothing is left off, so that anyone can follow."""
        ends = self.end_tokens.union(request.stop_token_ids)
        if len(ends) > MAX_END_TOKENS:
            raise InputError(f"There may be {MAX_END_TOKENS} end tokens at most, with the model's own.")
        for name, tokens in (("stop_token_ids", request.stop_token_ids), ("logit_bias", request.logit_bias)):
            if max(tokens, default=0) >= self.vocabulary:
                raise InputError(f"Each token of {name} must be below {self.vocabulary}.")
        if request.stop and self.tokenizer is None:
            raise InputError("This swarm has no tokenizer, so stop strings cannot be found.")
        if request.routed_experts and not self._mixture:
            why = "its config does not say how it routes" if self._has_experts else "it is not a mixture"
            raise InputError(f"This model has no routed_experts to return, since {why}. Leave that out.")
        biases = sorted((token, min(max(nats, -100.0), 100.0)) for token, nats in request.logit_bias.items())
        early = sorted(token for token in ends if token < self.vocabulary)
        return Sampling(
            1,
            float(request.temperature),
            float(request.top_p),
            max(request.top_k, 0),
            tuple(sorted(set(request.stop_token_ids) if request.ignore_eos else ends)),
            request.stop,
            request.top_logprobs,
            request.scale_logprobs,
            min_p=float(request.min_p),
            repetition_penalty=float(request.repetition_penalty),
            presence_penalty=float(request.presence_penalty),
            frequency_penalty=float(request.frequency_penalty),
            min_tokens=request.min_tokens,
            early_ends=tuple(early) if request.min_tokens else (),
            logit_bias=tuple(Bias(token, float(nats)) for token, nats in biases if nats),
            cache_salt=hash_of(request.cache_salt.encode()) if request.cache_salt else b"",
            skip_special_tokens=request.skip_special_tokens,
            routed_experts=self._mixture if request.routed_experts else None,
        )

    def check(self, row: Row) -> None:
        if not row.prompt or min(row.prompt) < 0 or max(row.prompt) >= self.vocabulary:
            raise InputError(
                f"A prompt needs at least one token, and each token id must be below {self.vocabulary}."
            )
        sampling, length = row.sampling, len(row.prompt)
        if length + sampling.max_tokens > self.context:
            raise InputError(
                f"{length} prompt tokens and {sampling.max_tokens} more exceed the model's context of"
                f" {self.context}, its maximum context length."
                f" {'Lower max_tokens' if length < self.context else 'Shorten the prompt'}."
            )
        if sampling.min_tokens > row.drawn + sampling.max_tokens:
            raise InputError(f"min_tokens may not be above max_tokens, which is {sampling.max_tokens}.")
        if max([0, *sampling.early_ends, *(bias.token for bias in sampling.logit_bias)]) >= self.vocabulary:
            raise InputError(f"Each token id must be below {self.vocabulary}.")
        if mixture := sampling.routed_experts:
            if mixture != self._mixture:
                raise InputError("The model's experts have changed since this request was made. Ask again.")
            if length + sampling.max_tokens > (most := MAX_EXPERTS_BYTES // mixture.position_bytes):
                raise InputError(
                    f"With routed_experts, a rollout of this model may have {most:,} tokens at most, with its"
                    " prompt. Lower max_tokens."
                )
        count = sampling.prompt_logprobs
        if count is not None and length * (count + 1) > MAX_PROMPT_LOGPROBS:
            raise InputError(
                f"prompt_logprobs would be {length * (count + 1):,} numbers, and the limit for a prompt is"
                f" {MAX_PROMPT_LOGPROBS:,}. Ask for fewer alternatives."
            )

    def decode(self, tokens: list[int], *, special: bool = False) -> str:
        if self.tokenizer is None:
            return ""
        return self.tokenizer.decode(
            tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )

    def hidden(self, stop: tuple[str, ...]) -> frozenset[int]:
        """The tokens that a text leaves out."""
        return _not_named(self.spelling, self.spelling.special, stop)

    def decoder(self, hidden: frozenset[int], stop: tuple[str, ...]) -> Callable[[list[int]], str]:
        """Leaves out these special tokens, but for any in a stop string, which could not be found then."""
        left_out = _not_named(self.spelling, hidden, stop)
        return lambda tokens: self.decode([token for token in tokens if token not in left_out], special=True)

    def encode(
        self, prompt: Prompt, add_special_tokens: bool | None = None, most: int = 0
    ) -> tuple[int, ...]:
        """Text that is far longer than the context, and than `most` tokens, is refused."""
        if isinstance(prompt, list):
            return tuple(prompt)
        if self.tokenizer is None:
            raise InputError(
                "This swarm has no tokenizer. Give the trainer one with --files, or send token ids."
            )
        adds = not isinstance(prompt, Chat) if add_special_tokens is None else add_special_tokens
        text = self.chats.render(prompt) if isinstance(prompt, Chat) else prompt
        if len(text) <= _PIECE_CHARS:
            return self._tokens(text, adds)
        with _LONG_TEXT:
            self._check_length(text, max(most, self.context))
            return self._tokens(text, adds)

    def _tokens(self, text: str, adds_special: bool) -> tuple[int, ...]:
        return tuple(self.tokenizer(text, add_special_tokens=adds_special, verbose=False)["input_ids"])

    def _check_length(self, text: str, most: int) -> None:
        """A piece at a time, since tokenizing takes over 100 bytes of memory for each character."""
        count = 0
        for start in range(0, len(text), _PIECE_CHARS):
            count += len(self._tokens(text[start : start + _PIECE_CHARS], False)) - _CUT_TOKENS
            if count > most:
                raise InputError(
                    f"The prompt has over {most:,} tokens, which is the limit. The model's maximum context"
                    f" length is {self.context}. Shorten the prompt."
                )

    @functools.cached_property
    def chats(self) -> Chats:
        return Chats(self.tokenizer, self._family)

    @functools.cached_property
    def spelling(self) -> Spelling:
        return Spelling(self.tokenizer, falls_back_on_bytes=self.stray_byte is not None)


@functools.lru_cache(maxsize=2)  # one version after another has the same
def _language(blob: bytes) -> Language:
    return Language(unpack_files(blob) if blob else {})


@functools.lru_cache(maxsize=4)  # each of a request's rows has the same
def _not_named(spelling: Spelling, tokens: frozenset[int], stop: tuple[str, ...]) -> frozenset[int]:
    names = {token: spelling.name(token) for token in tokens}
    return frozenset(token for token, name in names.items() if not any(name in each for each in stop))


def _tokenizer(files: dict[str, bytes]) -> Any | None:
    import transformers  # takes seconds, which a node that only passes weights on need not spend

    if VOCABULARIES.isdisjoint(files):
        return None
    growth.check_files(files)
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
