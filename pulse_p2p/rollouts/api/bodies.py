"""The bodies that the API takes, in the dialects of OpenAI and vLLM."""

from dataclasses import fields, replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, StrictInt, field_validator

from pulse_p2p import limits
from pulse_p2p.errors import InputError
from pulse_p2p.rollouts.api.conversation import Conversation
from pulse_p2p.rollouts.api.fields import Fields, List
from pulse_p2p.rollouts.request import Prompt, Request

_Stop = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_CHARS)]
_Top = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
_Count = Annotated[int, Field(ge=1, lt=1 << 31)]
_Natural = Annotated[int, Field(ge=0, lt=1 << 62)]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Salt = Annotated[str, Field(min_length=1, max_length=limits.MAX_SALT_CHARS)]


class Settings(Fields):
    """Of sampling. Those that `Request` has too go there as they are."""

    harmless = frozenset({"detokenize"})
    off: ClassVar = {
        "bad_words": [],
        "best_of": 1,
        "length_penalty": 1,
        "spaces_between_special_tokens": True,
        "use_beam_search": False,
    }

    max_tokens: _Count | None = None
    n: _Count = 1
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    repetition_penalty: Annotated[float, Field(gt=0)] = 1.0
    presence_penalty: _Penalty = 0.0
    frequency_penalty: _Penalty = 0.0
    logit_bias: Annotated[dict[_Natural, float], Field(max_length=limits.MAX_LOGIT_BIAS)] = Field(default={})
    min_tokens: Annotated[int, Field(ge=0, lt=1 << 31)] = 0
    ignore_eos: bool = False
    seed: int | None = None
    stop: _Stop | Annotated[List[_Stop], Field(max_length=limits.MAX_STOPS)] = Field(default=[])
    stop_token_ids: Annotated[List[_Natural], Field(max_length=limits.MAX_END_TOKENS)] = Field(default=[])
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: _Top | None = None
    cache_salt: _Salt | None = None
    scale_logprobs: bool = False
    routed_experts: bool = False
    routed_experts_prompt_start: _Natural = 0
    min_version: _Natural | None = None
    min_step: _Natural | None = None
    max_staleness: _Natural | None = None
    span_versions: bool = False

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_first(cls, given: object) -> object:
        if isinstance(given, dict) and len(given) > limits.MAX_LOGIT_BIAS:
            raise ValueError(f"It may have {limits.MAX_LOGIT_BIAS} entries at most")
        return given

    def about(self, prompts: list[Prompt], **more: Any) -> Request:
        own = {f.name: getattr(self, f.name) for f in fields(Request) if f.name in type(self).model_fields}
        own["stop"] = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        own["stop_token_ids"] = tuple(self.stop_token_ids)
        return Request(prompts, **own | more)


class StreamOptions(Fields):
    harmless = frozenset({"include_obfuscation"})
    off: ClassVar = {"continuous_usage_stats": False}

    include_usage: bool = False


class Body(Fields):
    """Of a request for tokens."""

    harmless = Settings.harmless | {
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_retention"),
        "request_id",
    }
    off: ClassVar = Settings.off | {
        "echo": False,
        "include_reasoning": True,
        "modalities": ["text"],
        "priority": 0,
        "response_format": {"type": "text"},
        "suffix": "",
    }

    model: str = ""  # a node serves one model, whatever this says
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    prompt_cache_key: str | None = None

    @property
    def ranked(self) -> int | None:
        """How many alternatives each token is to have; None for no log-probabilities."""
        raise NotImplementedError

    def request(self, session: str | None = None) -> Request:
        request = self._request()
        if len(request.prompts) * request.n > limits.MAX_ROWS:
            raise InputError(f"A request may have {limits.MAX_ROWS} choices at most, over all its prompts.")
        if self.stream and request.prompt_logprobs is not None:
            raise InputError("prompt_logprobs: This field is not supported together with stream.")
        episode = session or self.prompt_cache_key
        return replace(request, stream=self.stream, top_logprobs=self.ranked or 0, episode=episode)

    def _request(self) -> Request:
        raise NotImplementedError


class CompletionBody(Body, Settings):
    off: ClassVar = Body.off | {"tools": [], "tool_choice": "none", "parallel_tool_calls": True}

    prompt: str | List[StrictInt] | List[str] | List[List[StrictInt]]
    logprobs: _Top | None = None
    add_special_tokens: bool = True

    @field_validator("prompt", mode="before")
    @classmethod
    def _count_prompts_first(cls, given: object) -> object:
        if isinstance(given, list) and len(given) > limits.MAX_ROWS and isinstance(given[0], str | list):
            raise ValueError(f"A request may have {limits.MAX_ROWS} choices at most, over all its prompts")
        return given

    @property
    def ranked(self) -> int | None:
        return self.logprobs

    def _request(self) -> Request:
        given: Any = self.prompt
        several = isinstance(given, list) and given and not isinstance(given[0], int)
        return self.about(given if several else [given], max_tokens=self.max_tokens or 16)


class ChatBody(Body, Settings, Conversation):
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False

    @property
    def ranked(self) -> int | None:
        if self.top_logprobs and not self.logprobs:
            raise InputError("top_logprobs: This field needs logprobs to be true.")
        return self.top_logprobs if self.logprobs else None

    def _request(self) -> Request:
        chat = replace(self.chat(), parses_calls=bool(self.tools) and self.tool_choice == "auto")
        return self.about([chat], max_tokens=self.max_completion_tokens or self.max_tokens)


class SamplingParams(Settings):
    harmless = Settings.harmless | {"return_token_ids"}  # from prime-rl; a choice always has its own

    logprobs: _Top | None = None


class GenerateBody(Body):
    """Token ids in, token ids out."""

    token_ids: List[StrictInt]
    sampling_params: SamplingParams
    cache_salt: _Salt | None = None
    routed_experts: bool = False

    @property
    def ranked(self) -> int | None:
        return self.sampling_params.logprobs

    def _request(self) -> Request:
        salt = self.cache_salt or self.sampling_params.cache_salt
        has_experts = self.routed_experts or self.sampling_params.routed_experts
        return self.sampling_params.about([self.token_ids], cache_salt=salt, routed_experts=has_experts)


class TokenizeBody(Fields):
    model: str = ""
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class TokenizeText(TokenizeBody):
    prompt: str


class TokenizeChat(TokenizeBody, Conversation):
    pass


class DetokenizeBody(Fields):
    model: str = ""
    tokens: List[Annotated[StrictInt, Field(ge=0)]]
