"""A request in a user's terms, and the answers that the HTTP API is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]


Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class Request:
    """Sampling follows these fields alone, never the checkpoint's defaults."""

    prompts: list[Prompt]
    max_tokens: int | None  # None for as many as the context has room for
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int | tuple[int, ...] | None = None  # or one for each rollout
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    top_logprobs: int = 0
    scale_logprobs: bool = False
    min_version: int | None = None
    max_staleness: int | None = None
    stream: bool = False
    span_versions: bool = False


@dataclass(frozen=True)
class Started:
    """The first answer to a request, repeated if its volunteer changes. No token is of an older version."""

    version: int
    prompt_ids: list[list[int]]  # of each choice
    more: Mapping[str, object] = field(default_factory=dict)  # further fields of the reply


@dataclass(frozen=True)
class Token:
    choice: int  # n for each prompt, in order
    id: int
    piece: str
    logprob: float
    alternatives: list[tuple[str, float]]
    text: str  # what the choice's text grows by; it lags while a stop string or a character is unfinished
    finish_reason: str | None
    version: int
