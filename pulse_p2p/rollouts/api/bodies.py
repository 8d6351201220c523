"""The bodies that the OpenAI-compatible API takes. A field that would change the result is never ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError, model_validator

from pulse_p2p.errors import InputError
from pulse_p2p.limits import MAX_END_TOKENS, MAX_ROWS, MAX_STOP_CHARS, MAX_STOPS, MAX_TOP_LOGPROBS
from pulse_p2p.rollouts.requests import Chat, Prompt, Request
from pulse_p2p.text import plain

_HARMLESS = {"user", "metadata", "store", "service_tier", "safety_identifier", "prompt_cache_key"}
# Accepted only with the value that switches them off, which clients often send.
_UNSUPPORTED: dict[str, object] = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
    "tools": [],
}

_Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]
_Top = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_Count = Annotated[int, Field(ge=1, lt=1 << 31)]
_Natural = Annotated[int, Field(ge=0, lt=1 << 62)]


def refusal(error: ValidationError) -> InputError:
    errors = error.errors()
    # A field that takes several types has an error for each. The one for the type that was given says most.
    first = min(errors, key=lambda e: (e["loc"][:1] != errors[0]["loc"][:1], e["type"].endswith("_type")))
    is_unknown = first["type"] == "extra_forbidden"
    problem = "This field is not supported" if is_unknown else first["msg"].removeprefix("Value error, ")
    return InputError(f"{plain(first['loc'][0], 80) if first['loc'] else 'The request'}: {problem}.")


class StreamOptions(BaseModel):
    include_usage: bool = False


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    model: str = ""  # a node serves one model, whatever this says
    max_tokens: _Count | None = None
    n: _Count = 1
    temperature: Annotated[float, Field(ge=0)] = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=1 << 31)] = 0
    seed: int | None = None
    stop: _Stop | Annotated[list[_Stop], Field(max_length=MAX_STOPS)] = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    stop_token_ids: Annotated[list[_Natural], Field(max_length=MAX_END_TOKENS)] = []
    min_version: _Natural | None = None
    max_staleness: _Natural | None = None
    span_versions: bool = False
    return_token_ids: bool = False
    scale_logprobs: bool = False

    @model_validator(mode="before")
    @classmethod
    def _drop_what_means_nothing(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {key: value for key, value in fields.items() if value is not None and key not in _HARMLESS}
        for key, off in _UNSUPPORTED.items():
            if fields.pop(key, off) != off:
                raise ValueError(f"{key} is not supported")
        return fields

    def _request(self, prompts: list[Prompt], max_tokens: int | None, top_logprobs: int) -> Request:
        if len(prompts) * self.n > MAX_ROWS:
            raise InputError(f"A request may have {MAX_ROWS} choices at most, over all its prompts.")
        return self.about(prompts, max_tokens, top_logprobs)

    def about(self, prompts: list[Prompt], max_tokens: int | None, top_logprobs: int) -> Request:
        return Request(
            prompts,
            max_tokens,
            n=self.n,
            temperature=self.temperature,
            top_p=self.top_p,
            top_k=self.top_k,
            seed=self.seed,
            stop=(self.stop,) if isinstance(self.stop, str) else tuple(self.stop),
            top_logprobs=top_logprobs,
            scale_logprobs=self.scale_logprobs,
            stop_token_ids=tuple(self.stop_token_ids),
            min_version=self.min_version,
            max_staleness=self.max_staleness,
            stream=self.stream,
            span_versions=self.span_versions,
        )


class CompletionBody(Body):
    prompt: str | list[StrictInt] | list[str] | list[list[StrictInt]]
    logprobs: _Top | None = None

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs is not None

    def request(self) -> Request:
        given: Any = self.prompt
        several = isinstance(given, list) and given and not isinstance(given[0], int)
        return self._request(given if several else [given], self.max_tokens or 16, self.logprobs or 0)


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


class ChatMessage(BaseModel):
    role: str
    content: str | list[TextPart]

    def as_text(self) -> dict[str, str]:
        text = self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)
        return {"role": "system" if self.role == "developer" else self.role, "content": text}


class ChatBody(Body):
    messages: Annotated[list[ChatMessage], Field(min_length=1)]
    max_completion_tokens: _Count | None = None
    logprobs: bool = False
    top_logprobs: _Top = 0

    @property
    def wants_logprobs(self) -> bool:
        return self.logprobs

    def request(self) -> Request:
        chat = Chat([message.as_text() for message in self.messages])
        return self._request([chat], self.max_completion_tokens or self.max_tokens, self.top_logprobs)
