"""A model's chat format: the template that writes a prompt, and the one that reads a reply."""

import functools
import inspect
import json
import logging
import re
from types import SimpleNamespace
from typing import Any

from pulse_p2p.errors import InputError
from pulse_p2p.rollouts.requests import Chat
from pulse_p2p.rollouts.sandbox import Sandbox
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_ROLES = ("system", "user", "assistant")
_SANDBOX = Sandbox()


class Chats:
    def __init__(self, tokenizer: Any, family: str) -> None:
        if not tokenizer.chat_template:
            raise InputError("This model has no chat template. Send the prompt as plain text.")
        self._tokenizer, self._family = tokenizer, family
        self._source = json.dumps(tokenizer.chat_template)  # there may be several, by name
        self._said: set[str] = set()

    def render(self, chat: Chat) -> str:
        # As arguments of transformers' own, these could replace the template, or what it returns.
        taken = {
            *inspect.signature(self._tokenizer.apply_chat_template).parameters,
            "messages",
            "conversations",
            "self",
        }
        if name := min(taken.intersection(chat.variables) - {"documents"}, default=None):
            raise InputError(f"chat_template_kwargs.{name}: This is not a variable that a request may set.")
        messages = [self._flattened(message) for message in chat.messages]
        if chat.continue_final_message and messages[-1].get("tool_calls"):
            raise InputError(
                f"messages[{len(messages) - 1}].tool_calls: Only a message's text can be continued."
            )
        try:
            text = self._apply(
                messages,
                chat.tools or None,  # some templates announce an empty list
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **chat.variables,
            )
            text.encode()  # a call's arguments can spell half a surrogate pair
        except Exception as error:  # noqa: BLE001 - a template is a program, and fails in any way
            raise InputError(f"The model's chat template refuses these messages: {plain(error)}") from None
        for number, message in enumerate(messages):
            role, content = message["role"], message.get("content")
            is_known = role in _ROLES or re.search(f"['\"]{re.escape(str(role))}\\\\?['\"]", self._source)
            if not is_known and (
                content.strip() not in text if isinstance(content, str) else role not in text
            ):
                raise InputError(
                    f"messages[{number}].role: The model's chat template has no '{plain(role, 40)}'."
                )
        return text

    def _apply(self, messages: list[dict[str, Any]], tools: Any = None, **variables: Any) -> str:
        """As the tokenizer's `apply_chat_template`, within the limits on a template."""
        from transformers.utils import get_json_schema

        tokenizer = self._tokenizer
        tools = tools and [get_json_schema(tool) if callable(tool) else tool for tool in tools]
        given = tokenizer.special_tokens_map | variables | {"tools": tools}
        return _SANDBOX.render(tokenizer.get_chat_template(None, tools), messages, given)

    def warnings(self, chat: Chat, *, parses_tools: bool) -> list[str]:
        """What the model's own format has no room for. Each is also logged, once."""
        used = {"tools": chat.tools, "tool_calls": any(each.get("tool_calls") for each in chat.messages)}
        found = [
            f"This model's chat template never mentions {name}, so the model may not see them."
            for name, is_used in used.items()
            if is_used and name not in self._source
        ]
        if parses_tools and "tool_calls" not in (self.response_template or {}).get("fields", ()):
            found.append(
                "This model's tokenizer has no response_template for tool calls, so they stay in `content`."
            )
        for warning in set(found) - self._said:
            self._said.add(warning)
            log.warning("%s", warning)
        return found

    @functools.cached_property
    def response_template(self) -> dict[str, Any] | None:
        """The tokenizer's own, or the one that transformers has for this format."""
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
            text = self._apply([{"role": "user", "content": parts}])
        except Exception:  # noqa: BLE001 - as above
            return False
        return "second-part" in text and "'type'" not in text

    def _flattened(self, message: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(parts := message.get("content"), list):
            return message
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
            raise InputError("Volunteers take text alone, and a message has a part that is not text.")
        return message if self._takes_parts else message | {"content": "\n".join(p["text"] for p in parts)}
