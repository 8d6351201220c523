"""A request in a user's terms, and the answers that the HTTP API is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from pulse_p2p.records.work import PromptScores, Row

if TYPE_CHECKING:
    from pulse_p2p.rollouts.text.language import Language


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # further ones for the template
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    has_json_arguments: bool = False  # as over HTTP; transformers' own calls have an object
    parses_calls: bool = False  # the client expects the reply's tool calls apart from its text


Prompt = str | list[int] | Chat


@dataclass(frozen=True)
class Request:
    """Sampling follows these fields alone, never the checkpoint's defaults."""

    prompts: list[Prompt]
    max_tokens: int | tuple[int, ...] | None  # or one for each prompt; None for the rest of the context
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
    min_step: int | None = None
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    min_tokens: int = 0
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    prompt_logprobs: int | None = None
    cache_salt: str | None = None
    routed_experts: bool = False
    routed_experts_prompt_start: int = 0  # positions that an HTTP reply leaves out
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None  # by default to text, and not to a chat, whose template has them
    episode: str | None = None  # the client's name for the conversation that this is a turn of


@dataclass(frozen=True)
class Started:
    """The first answer to a request, repeated if its volunteer changes. No token is of an older version."""

    version: int
    language: "Language"
    rows: list[Row]  # one for each choice
    more: Mapping[str, object] = field(default_factory=dict)  # further fields of the reply
    ids: list[int] = field(default_factory=list)  # of each choice's rollout, on a trainer


@dataclass(frozen=True)
class Token:
    choice: int  # n for each prompt, in order
    id: int
    logprob: float
    alternatives: list[tuple[int, float]]
    text: str  # what the choice's text grows by; it lags while a stop string or a character is unfinished
    finish_reason: str | None
    version: int
    stop_reason: str | int | None = None  # the stop string, or an end token that the request added
    prompt: PromptScores | None = None  # with a choice's first token, if asked for
    experts: bytes = b""  # if asked for; those of a choice's tokens join up to all its positions
