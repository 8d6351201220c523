"""Splits a chat's reply into reasoning, content and tool calls while it grows, with transformers' parser.

A model in training often writes a call that cannot be read. Nothing is lost then: the call, and all that
follows it, is content.
"""

import json
import secrets
from collections.abc import Iterator
from typing import Any

from pulse_p2p.records.work import Row
from pulse_p2p.rollouts.request import Token
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.text.transcript import Narrator

Delta = tuple[str, Any]  # a field of the message, and what it grows by

_REASONING = ("reasoning_content", "reasoning", "thinking")


class Parsing:
    """For one choice. Without `tools`, calls stay content."""

    def __init__(self, language: Language, row: Row, prompt: str, tools: list[Any] | None) -> None:
        from transformers.utils.chat_parsing import ResponseParser
        from transformers.utils.chat_parsing.response_templates import load_response_template

        hidden = language.chats.hidden_tokens if row.sampling.skip_special_tokens else frozenset()
        self._narrator = Narrator(language, row, language.decoder(hidden, row.sampling.stop))
        ends = [
            n for n in language.end_tokens if row.sampling.skip_special_tokens and not language.decode([n])
        ]
        self._ends = [language.decode([token], special=True) for token in ends]
        self._tools, self._unsent = tools, ""  # text that has been fed, and is in no delta yet
        self._parser, self._is_in_call = None, False
        try:
            template = load_response_template(language.chats.response_template)
            self._opening = (field := template.fields.get("tool_calls")) and field.open_re
            self._parser = ResponseParser(template, prefix=prompt, tools=tools)
        except Exception:  # noqa: BLE001 - the prompt ends in something that it cannot read
            pass

    def add(self, token: Token) -> list[Delta]:
        text = "" if self._narrator.reason else self._narrator.add(token.id)
        self._unsent += text
        deltas: list[Delta] = []
        try:
            if self._parser:
                deltas.extend(self._read(self._parser.feed(text)))
                if token.finish_reason == "length" and self._is_in_call:
                    self._parser = None  # half a call may well parse, without its last arguments
                elif token.finish_reason:
                    deltas.extend(self._read(self._parser.finalize()[1]))
        except Exception:  # noqa: BLE001 - its parsers raise whatever their libraries do
            self._parser = None
        return deltas if self._parser else [*deltas, self._as_content()]

    def _read(self, events: list[dict[str, Any]]) -> Iterator[Delta]:
        for event in events:
            kind, field = event["type"], event["field"]
            if field != "tool_calls" and kind == "region_chunk":
                text = event["text"]
                while text not in self._unsent:  # it has held back the prompt's end, as a possible delimiter
                    text = text[1:]
                self._unsent = self._unsent[self._unsent.index(text) + len(text) :]
                yield "reasoning_content" if field in _REASONING else "content", text
            elif field == "tool_calls" and kind == "region_open":
                self._is_in_call = True
                if self._opening and (found := self._opening.search(self._unsent)):
                    self._unsent = self._unsent[found.start() :]
                if not self._tools:
                    raise ValueError("no call is wanted")
            elif field == "tool_calls" and kind == "region_close":
                values = event["value"] if isinstance(event["value"], list) else [event["value"]]
                calls = [_call(value["function"]) for value in values]
                later = self._opening and self._opening.search(self._unsent, 1 + self._opened())
                self._unsent, self._is_in_call = self._unsent[later.start() :] if later else "", False
                yield from (("tool_calls", call) for call in calls)

    def _opened(self) -> int:
        return found.end() - 1 if (found := self._opening.match(self._unsent)) else 0

    def _as_content(self) -> Delta:
        text, self._unsent = self._unsent, ""
        for end in self._ends:  # which the parser would have taken
            text = text.replace(end, "")
        return "content", text


def _call(function: dict[str, Any]) -> dict[str, Any]:
    name, arguments = function["name"], function.get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise TypeError("not a call")
    written = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    (name + written).encode()  # JSON can spell half a surrogate pair, which no reply can hold
    call = {"name": name, "arguments": written}
    return {"id": "call_" + secrets.token_hex(12), "type": "function", "function": call}
