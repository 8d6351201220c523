"""The ways to hand one chat to a template, and a way to tell whether the template has used all of it."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

from pulse_p2p.errors import InputError
from pulse_p2p.rollouts.request import Chat
from pulse_p2p.text import plain

Message = dict[str, Any]

_MARK = re.compile(r"pulsemark(\d+)x", re.IGNORECASE)


def forms(chat: Chat, takes_parts: Callable[[], bool]) -> Iterator[list[Message]]:
    """The chat as it was given, and then the same in other types, for a template that fails on those.

    Templates differ in whether arguments are an object or JSON, whether no text is absent, null or empty,
    and whether text may come in parts.
    """
    seen: list[list[Message]] = []
    given = [{k: v for k, v in each.items() if v is not None} for each in chat.messages]  # as transformers
    parts = [part for each in given if isinstance(each.get("content"), list) for part in each["content"]]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        raise InputError("Volunteers take text alone, and a message has a part that is not text.")
    joinings = (False, True) if parts and takes_parts() else (True,)
    blanks: tuple[Message, ...] = ({}, {"content": None}, {"content": ""})
    for joins, blank, parses in product(joinings, blanks, (chat.has_json_arguments, False)):
        form = [each if "content" in each else each | blank for each in given]
        form = [_joined(each) for each in form] if joins else form
        form = [_with_calls(each, _parsed) for each in form] if parses else form
        if form not in seen:
            seen.append(form)
            yield form


def _joined(message: Message) -> Message:
    if not isinstance(parts := message.get("content"), list):
        return message
    return message | {"content": "\n".join(part["text"] for part in parts)}


def _with_calls(message: Message, change: Callable[[Message], Message]) -> Message:
    calls = message.get("tool_calls")
    return message | {"tool_calls": [_with_function(call, change) for call in calls]} if calls else message


def _with_function(item: Any, change: Callable[[Message], Message]) -> Any:
    """Of a tool or a call. Templates take either with or without the level "function"."""
    if not isinstance(item, dict):
        return item
    inner = item.get("function")
    return item | {"function": change(inner)} if isinstance(inner, dict) else change(item)


def _parsed(function: Message) -> Message:
    arguments = function["arguments"]
    return function | {"arguments": json.loads(arguments or "{}")} if isinstance(arguments, str) else function


class Marked:
    """A chat of the same shape, with a mark for each text, call and tool.

    The real text cannot be looked for in a prompt: templates trim and escape it, and it may be there twice.
    """

    def __init__(self, messages: list[Message], tools: list[Any] | None) -> None:
        self._complaints: list[str | None] = []  # for each mark, if it is missed
        self.messages = [self._message(message, f"messages[{n}]") for n, message in enumerate(messages)]
        complaint = "tools: The model's chat template leaves them out. Describe them in a message instead."
        self.tools = tools and [_with_function(tool, self._naming(complaint)) for tool in tools]

    def missed(self, text: str) -> str | None:
        """The first thing that a template has left out of this text, with the remedy."""
        found = set(_MARK.findall(text))
        return next((each for n, each in enumerate(self._complaints) if each and str(n) not in found), None)

    def is_garbled(self, text: str) -> bool:
        """Whether a template has printed a list or an object as Python does, having expected text."""
        calls = (call for message in self.messages for call in message.get("tool_calls") or ())
        arguments = (call.get("function", call).get("arguments") for call in calls if isinstance(call, dict))
        return "'text': 'pulsemark" in text or any(
            each and isinstance(each, dict) and repr(each) in text for each in arguments
        )

    def _message(self, message: Message, where: str) -> Message:
        role, content = plain(message["role"], 40), message.get("content")
        remedy = "Send it as 'system'." if role == "developer" else "Move its text into another message."
        complaint = f"{where}: The model's chat template leaves out this '{role}' message. {remedy}"
        # Many formats have no place for text beside a call, or take it for reasoning that is over.
        needed = None if message.get("tool_calls") else complaint
        if isinstance(content, list):
            message = message | {"content": [part | {"text": self._mark(needed)} for part in content]}
        elif isinstance(content, str) and content.strip():
            message = message | {"content": self._mark(needed)}
        complaint = (
            f"{where}.tool_calls: The model's chat template leaves out a call."
            " Send each in a message of its own with null content, or write it as text."
        )
        return _with_calls(message, self._naming(complaint))

    def _naming(self, complaint: str) -> Callable[[Message], Message]:
        return lambda function: function | {"name": self._mark(complaint)} if "name" in function else function

    def _mark(self, complaint: str | None) -> str:
        self._complaints.append(complaint)
        return f"pulsemark{len(self._complaints) - 1}x"
