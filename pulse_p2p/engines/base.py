"""What an engine is asked, what it answers, and where it gets its weights."""

from collections.abc import Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import torch

from pulse_p2p.records.version import VersionInfo
from pulse_p2p.weights.replica import Replica
from pulse_p2p.weights.tensors import Weights


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, str]]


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
    seed: int | None = None
    stop: tuple[str, ...] = ()
    top_logprobs: int = 0
    scale_logprobs: bool = False  # divide the logits by the temperature before the log-softmax
    min_version: int = 0


@dataclass(frozen=True)
class Started:
    """The first answer to a request. All of its tokens come from this version."""

    version: int
    prompt_ids: list[list[int]]


@dataclass(frozen=True)
class Token:
    choice: int  # n for each prompt, in order
    id: int
    piece: str
    logprob: float
    alternatives: list[tuple[str, float]]
    text: str  # what the choice's text grows by; it lags while a stop string or a character is unfinished
    finish_reason: str | None


class Supply(Protocol):
    """A follower, as an engine sees it. Its calls raise `WaitTimeout` rather than wait for a resync."""

    @property
    def newest(self) -> VersionInfo | None: ...

    def frozen(self) -> AbstractContextManager[tuple[VersionInfo, Replica]]: ...

    def update(self, model: Weights) -> int: ...

    def is_sound(self, model: torch.nn.Module) -> bool:
        """Whether a module that `update` failed on still holds the version that it had."""


class Engine(Protocol):
    """Only one thread calls it, so a generation never meets an update."""

    version: int  # 0 while it holds no whole version

    def sync(self, supply: Supply) -> None:
        """Takes on the newest whole version. After an error, `version` is 0 unless nothing was written."""

    def generate(self, request: Request) -> Iterator[Started | Token]:
        """Raises `InputError`, before anything is yielded, for a request that it cannot answer."""
