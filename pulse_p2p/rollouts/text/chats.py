"""A model's chat format: the template that writes a prompt, and the one that reads a reply."""

import functools
import inspect
import json
from types import SimpleNamespace
from typing import Any

from pulse_p2p.checkpoints.config import is_at_least
from pulse_p2p.errors import InputError
from pulse_p2p.rollouts.request import Chat
from pulse_p2p.rollouts.text.chat_forms import Marked, Message, forms
from pulse_p2p.rollouts.text.sandbox import OverLimit, Sandbox
from pulse_p2p.text import plain

_SANDBOX = Sandbox()
_FIRST_PARSER = 5, 25  # the release of transformers from which replies can be parsed


class Chats:
    def __init__(self, tokenizer: Any, family: str) -> None:
        if not tokenizer.chat_template:
            raise InputError("This model has no chat template. Send the prompt as plain text.")
        self._tokenizer, self._family = tokenizer, family
        self._source = json.dumps(tokenizer.chat_template)  # there may be several, by name

    def render(self, chat: Chat) -> str:
        prompt = self._prompt(chat)
        if chat.parses_calls and not is_at_least(*_FIRST_PARSER):
            raise InputError(
                "tool_choice: Tool calls are parsed by transformers 5.25 or later, and this node's is older."
                ' Upgrade it, or send "none" and read the calls from `content`.'
            )
        if chat.parses_calls and "tool_calls" not in (self.response_template or {}).get("fields", ()):
            raise InputError(
                "tool_choice: This model's tool calls cannot be parsed. Publish a tokenizer that has a"
                ' response_template for them, or send "none" and read the calls from `content`.'
            )
        return prompt

    def _prompt(self, chat: Chat) -> str:
        """What transformers makes of it. It is refused if that would lack a message, a call or a tool."""
        # As arguments of transformers' own, these could replace the template, or what it returns.
        taken = {
            *inspect.signature(self._tokenizer.apply_chat_template).parameters,
            "messages",
            "conversations",
            "self",
        }
        if name := min(taken.intersection(chat.variables) - {"documents"}, default=None):
            raise InputError(f"chat_template_kwargs.{name}: This is not a variable that a request may set.")
        if chat.continue_final_message and chat.messages[-1].get("tool_calls"):
            raise InputError(
                f"messages[{len(chat.messages) - 1}].tool_calls: Only a message's text can be continued."
            )
        self._refuse_control_tokens(chat)
        variables = {
            "add_generation_prompt": chat.add_generation_prompt,
            "continue_final_message": chat.continue_final_message,
            **chat.variables,
        }
        failure, garbled = None, None
        for messages in forms(chat, lambda: self._takes_parts):
            try:
                tools = _schemas(chat.tools)
                text = self._apply(messages, tools, variables)
                text.encode()  # a call's arguments can spell half a surrogate pair
                marked = Marked(messages, tools)
                traced = self._apply(marked.messages, marked.tools, variables)
            except Exception as error:  # noqa: BLE001 - a template is a program, and fails in any way
                failure = failure or error
                if isinstance(error, OverLimit):
                    break
                continue
            if complaint := marked.missed(traced):
                raise InputError(complaint)
            if not marked.is_garbled(traced):
                return text
            garbled = garbled or text
        if garbled is None:
            raise InputError(f"The model's chat template refuses these messages: {plain(failure)}")
        return garbled

    def _refuse_control_tokens(self, chat: Chat) -> None:
        """Some tokenizers tell transformers to spell them out, where a prompt's text would give the token."""
        if not getattr(self._tokenizer, "sanitize_control_tokens", False):
            return
        text = json.dumps([chat.messages, chat.tools, dict(chat.variables)], ensure_ascii=False, default=str)
        if token := next((each for each in self._tokenizer.added_tokens_encoder if each in text), None):
            raise InputError(
                f"This chat holds {plain(token, 40)}, which the model's tokenizer keeps for its template."
                " Leave it out, or send token ids."
            )

    def _apply(self, messages: list[Message], tools: list[Any] | None, variables: dict[str, Any]) -> str:
        """As the tokenizer's `apply_chat_template`, within the limits on a template."""
        given = self._tokenizer.special_tokens_map | variables | {"tools": tools}
        return _SANDBOX.render(self._tokenizer.get_chat_template(None, tools), messages, given)

    @functools.cached_property
    def response_template(self) -> dict[str, Any] | None:
        """The tokenizer's own, or the one that transformers has for this format."""
        if not is_at_least(*_FIRST_PARSER):
            return None
        from transformers.cli.serving.utils import get_response_template

        family = self._family
        if "<|im_start|>" in self._source and "<tool_call>" in self._source:  # many families use Qwen's two
            family = "qwen3_5" if "<function=" in self._source else "qwen3"
        return get_response_template(
            self._tokenizer, SimpleNamespace(model_type=family.removesuffix("_text"))
        )

    @functools.cached_property
    def hidden_tokens(self) -> frozenset[int]:
        """The special tokens that the response template has no use for."""
        marks = json.dumps((self.response_template or {}).get("fields"), ensure_ascii=False).replace("\\", "")
        added = self._tokenizer.added_tokens_decoder.items()
        return frozenset(number for number, token in added if token.special and token.content not in marks)

    @functools.cached_property
    def _takes_parts(self) -> bool:
        parts = [{"type": "text", "text": text} for text in ("first-part", "second-part")]
        try:
            text = self._apply([{"role": "user", "content": parts}], None, {})
        except Exception:  # noqa: BLE001 - as above
            return False
        return "second-part" in text and "'type'" not in text


def _schemas(tools: list[Any] | None) -> list[Any] | None:
    """None for no tools, since some templates announce an empty list."""
    from transformers.utils import get_json_schema

    return [get_json_schema(tool) if callable(tool) else tool for tool in tools] if tools else None
