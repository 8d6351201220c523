"""A chat as clients send it. It is checked here, and reaches the template as it came."""

import json
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from pulse_p2p.limits import MAX_MESSAGES, MAX_TOOLS
from pulse_p2p.rollouts.api.fields import Fields, List
from pulse_p2p.rollouts.request import Chat


class TextPart(Fields):
    harmless = frozenset({"cache_control"})

    type: Literal["text"]
    text: str


class Call(Fields):
    harmless = frozenset({"parsed_arguments"})  # which OpenAI's client adds

    name: str
    arguments: str | dict[str, Any] = "{}"

    @field_validator("arguments")
    @classmethod
    def _check(cls, arguments: str | dict[str, Any]) -> str | dict[str, Any]:
        try:
            parsed = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            raise ValueError("This is not JSON") from None
        if not isinstance(parsed, dict):
            raise ValueError("This is not a JSON object")
        return arguments


class ToolCall(Fields):
    harmless = frozenset({"index"})

    id: str | None = None
    type: Literal["function"] = "function"
    function: Call


class Message(Fields):
    harmless = frozenset({"cache_control", "parsed"})
    off: ClassVar = {"annotations": [], "refusal": "", "provider_specific_fields": {}}

    role: str
    content: str | List[TextPart] | None = None
    name: str | None = None
    tool_calls: List[ToolCall] = Field(default=[])
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude=set() if self.tool_calls else {"tool_calls"})


class Function(Fields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    returns: dict[str, Any] | None = Field(None, alias="return")  # which transformers' schemas have


class Tool(Fields):
    type: Literal["function"] = "function"
    function: Function
    _sent: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep(cls, given: Any, validate: Any) -> Self:
        checked = validate(given)
        if isinstance(given, dict):
            checked._sent = given
        return checked

    def for_template(self) -> dict[str, Any]:
        """As it was sent, since templates print its keys in their order."""
        return self._sent


class Conversation(Fields):
    messages: Annotated[List[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[List[Tool], Field(max_length=MAX_TOOLS)] = Field(default=[])
    chat_template_kwargs: dict[str, Any] = Field(default={})
    reasoning_effort: Annotated[str, Field(max_length=32)] | None = None
    add_generation_prompt: bool | None = None  # by default, unless the last message is continued
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _check(self) -> "Conversation":
        if self.add_generation_prompt and self.continue_final_message:
            raise ValueError("add_generation_prompt and continue_final_message cannot both be true")
        return self

    def chat(self) -> Chat:
        effort, continues = self.reasoning_effort, self.continue_final_message
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        return Chat(
            [message.for_template() for message in self.messages],
            [tool.for_template() for tool in self.tools],
            implied | self.chat_template_kwargs,
            not continues if self.add_generation_prompt is None else self.add_generation_prompt,
            continues,
            has_json_arguments=True,
        )
