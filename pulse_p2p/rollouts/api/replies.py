"""An engine's tokens in the shapes of OpenAI's and vLLM's replies.

A whole reply is made from the same parts as a stream's chunks, so the two always add up to the same.
"""

import base64
import io
import secrets
import sys
import time
from typing import Any, ClassVar

import numpy as np

from pulse_p2p.rollouts.api.bodies import Body, ChatBody
from pulse_p2p.rollouts.api.logprobs import Json, Logprobs
from pulse_p2p.rollouts.api.parsing import Delta, Parsing
from pulse_p2p.rollouts.request import Chat, Request, Started, Token


class Reply:
    prefix: ClassVar[str] = "cmpl-"
    kinds: ClassVar[tuple[str, str]] = ("text_completion", "text_completion")  # whole, and in chunks

    def __init__(self, body: Body, request: Request, started: Started, model: str) -> None:
        self._body, self._request, self._rows = body, request, started.rows
        self._ids = started.ids
        self._tokens: list[list[Token]] = [[] for _ in started.rows]
        self._logprobs = [
            Logprobs(
                started.language.spelling,
                as_ids=body.return_tokens_as_token_ids,
                hidden=started.language.hidden(request.stop) if request.skip_special_tokens else frozenset(),
            )
            for _ in started.rows
        ]
        self._head: Json = {
            "id": self.prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model,
            "policy_version": started.version,
            **started.more,
        }

    def carry_on(self, started: Started) -> None:
        """Another volunteer has taken the stream over."""
        self._head |= started.more

    def add(self, token: Token) -> None:
        self._tokens[token.choice].append(token)

    def whole(self) -> Json:
        choices = [self._choice(index, tokens, is_whole=True) for index, tokens in enumerate(self._tokens)]
        return self._head | {"object": self.kinds[0], "choices": choices, "usage": self._usage()}

    def opening(self) -> list[Json]:
        """The chunks of a stream before its first token."""
        return []

    def chunk(self, token: Token) -> Json:
        """For a stream: the token that was added last."""
        choice = self._choice(token.choice, [token], is_whole=False)
        return self._head | {"object": self.kinds[1], "choices": [choice]}

    def usage_chunk(self) -> Json:
        return self._head | {"object": self.kinds[1], "choices": [], "usage": self._usage()}

    def _choice(self, index: int, tokens: list[Token], *, is_whole: bool) -> Json:
        choice: Json = {
            "index": index,
            "finish_reason": tokens[-1].finish_reason,
            "stop_reason": tokens[-1].stop_reason,
            "logprobs": None if self._body.ranked is None else self._shape(self._logprobs[index], tokens),
            "token_versions": [token.version for token in tokens],
        }
        if self._ids:
            choice["rollout_id"] = self._ids[index]
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in tokens]
            if len(tokens) == len(self._tokens[index]):
                choice["prompt_token_ids"] = self._rows[index].prompt
        if tokens[-1].finish_reason and (mixture := self._rows[index].sampling.routed_experts):
            experts = mixture.array(b"".join(token.experts for token in self._tokens[index]))
            choice["routed_experts"] = self._routed(experts[self._request.routed_experts_prompt_start :])
        return choice | self._said(index, tokens, is_whole=is_whole)

    def _routed(self, experts: np.ndarray) -> object:
        """As vLLM has them: a .npy file in base64."""
        np.save(file := io.BytesIO(), experts)
        return base64.b64encode(file.getbuffer()).decode()

    def _shape(self, logprobs: Logprobs, tokens: list[Token]) -> Json:
        return logprobs.of_completion(tokens)

    def _said(self, index: int, tokens: list[Token], *, is_whole: bool) -> Json:
        text = {"text": "".join(token.text for token in tokens)}
        return text | ({"prompt_logprobs": self._prompt_logprobs(index)} if is_whole else {})

    def _prompt_logprobs(self, index: int) -> list[Json | None] | None:
        scores = self._tokens[index - index % self._request.n][0].prompt  # a prompt's first choice has them
        return self._logprobs[index].of_prompt(self._rows[index].prompt, scores) if scores else None

    def _usage(self) -> Json:
        prompt = sum(len(row.prompt) for row in self._rows[:: self._request.n])
        completion = sum(map(len, self._tokens))
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class OnePrompt(Reply):
    """vLLM has what concerns a single prompt beside the choices."""

    def whole(self) -> Json:
        return super().whole() | self._prompt_ids() | {"prompt_logprobs": self._prompt_logprobs(0)}

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self._rows[0].prompt if self._body.return_token_ids else None}


class GenerateReply(OnePrompt):
    prefix, kinds = "generate-", ("generate", "generate.chunk")

    def __init__(self, body: Body, request: Request, started: Started, model: str) -> None:
        super().__init__(body, request, started, model)
        self._head["request_id"] = self._head["id"]

    def chunk(self, token: Token) -> Json:
        return super().chunk(token) | (self._prompt_ids() if sum(map(len, self._tokens)) == 1 else {})

    def _routed(self, experts: np.ndarray) -> object:
        """As prime-rl has them. Its client looks for `data` as the first key."""
        data, start = base64.b64encode(experts.tobytes()).decode(), self._request.routed_experts_prompt_start
        return {"data": data, "shape": experts.shape, "start": start, "dtype": experts.dtype.name}

    def _shape(self, logprobs: Logprobs, tokens: list[Token]) -> Json:
        return logprobs.of_ids(tokens)

    def _said(self, index: int, tokens: list[Token], *, is_whole: bool) -> Json:
        return {"token_ids": [token.id for token in tokens]}


class ChatReply(OnePrompt):
    prefix, kinds = "chatcmpl-", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: Body, request: Request, started: Started, model: str) -> None:
        super().__init__(body, request, started, model)
        language, chat = started.language, request.prompts[0]
        assert isinstance(body, ChatBody) and isinstance(chat, Chat)
        tools = chat.tools if chat.parses_calls else None
        self._parsings: list[Parsing] = []
        if language.chats.response_template and (chat.add_generation_prompt or chat.continue_final_message):
            prompt = language.decode(list(self._rows[0].prompt), special=True)
            self._parsings = [Parsing(language, row, prompt, tools) for row in self._rows]
        self._deltas: list[list[Delta]] = [[] for _ in self._rows]  # that have not been sent
        self._calls = [0] * len(self._rows)  # that have
        self._role = "assistant" if chat.add_generation_prompt else chat.messages[-1]["role"]
        self._reasoning_tokens, self._most_calls = 0, sys.maxsize if body.parallel_tool_calls else 1

    def opening(self) -> list[Json]:
        """OpenAI's client needs choices to begin in order, and counts a first chunk's logprobs twice."""
        choice: Json = {"delta": {"role": self._role, "content": ""}, "finish_reason": None}
        choice["logprobs"] = None if self._body.ranked is None else {"content": []}
        choice |= {"token_versions": []} | ({"token_ids": []} if self._body.return_token_ids else {})
        head = self._head | {"object": self.kinds[1]}
        chunks = [head | {"choices": [choice | {"index": index}]} for index in range(len(self._rows))]
        return [chunks[0] | self._prompt_ids(), *chunks[1:]]

    def add(self, token: Token) -> None:
        super().add(token)
        parsing = self._parsings[token.choice] if self._parsings else None
        self._deltas[token.choice] += (deltas := parsing.add(token) if parsing else [("content", token.text)])
        self._reasoning_tokens += any(field == "reasoning_content" for field, _ in deltas)

    def _usage(self) -> Json:
        details = {"completion_tokens_details": {"reasoning_tokens": self._reasoning_tokens}}
        return super()._usage() | (details if self._parsings else {})

    def _shape(self, logprobs: Logprobs, tokens: list[Token]) -> Json:
        return logprobs.of_chat(tokens)

    def _said(self, index: int, tokens: list[Token], *, is_whole: bool) -> Json:
        deltas, self._deltas[index] = self._deltas[index], []

        def parts(field: str) -> list[Any]:
            return [part for name, part in deltas if name == field]

        message: Json = {"role": self._role} if is_whole else {}
        message["content"] = "".join(parts("content"))
        if reasoning := "".join(parts("reasoning_content")):
            message["reasoning_content"] = message["reasoning"] = reasoning
        if calls := parts("tool_calls")[: self._most_calls - self._calls[index]]:
            numbered = [call | {"index": n} for n, call in enumerate(calls, self._calls[index])]
            message |= {"tool_calls": calls if is_whole else numbered, "content": message["content"] or None}
            self._calls[index] += len(calls)
        has_called = self._calls[index] and tokens[-1].finish_reason == "stop"
        return {"message" if is_whole else "delta": message} | (
            {"finish_reason": "tool_calls"} if has_called else {}
        )


def error(message: str, status: int) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}
