"""An engine's tokens in the shapes of OpenAI's replies."""

import math
import secrets
import time
from collections import defaultdict
from itertools import accumulate
from typing import Any

from pulse_p2p.rollouts.api.bodies import ChatBody, CompletionBody
from pulse_p2p.rollouts.requests import Started, Token

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # JSON has no infinity; this is what OpenAI sends


class Reply:
    def __init__(self, body: CompletionBody | ChatBody, started: Started, model: str) -> None:
        self._body, self._started, self._chat = body, started, isinstance(body, ChatBody)
        self._tokens: dict[int, list[Token]] = defaultdict(list)
        self._head = {
            "id": ("chatcmpl-" if self._chat else "cmpl-") + secrets.token_hex(12),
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
        choices = [self._choice(tokens, 0, "message") for _, tokens in sorted(self._tokens.items())]
        return self._wrap("chat.completion", choices) | {"usage": self._usage()}

    def chunk(self, token: Token) -> Json:
        """For a stream: the token that was added last."""
        tokens = self._tokens[token.choice]
        return self._wrap("chat.completion.chunk", [self._choice(tokens, len(tokens) - 1, "delta")])

    def usage_chunk(self) -> Json:
        return self._wrap("chat.completion.chunk", []) | {"usage": self._usage()}

    def _wrap(self, chat_kind: str, choices: list[Json]) -> Json:
        return self._head | {"object": chat_kind if self._chat else "text_completion", "choices": choices}

    def _choice(self, all_tokens: list[Token], first: int, chat_key: str) -> Json:
        tokens, index = all_tokens[first:], all_tokens[0].choice
        text = "".join(token.text for token in tokens)
        choice: Json = {"index": index, "finish_reason": tokens[-1].finish_reason, "logprobs": None}
        choice["token_versions"] = [token.version for token in tokens]
        if self._chat:
            choice[chat_key] = ({} if first else {"role": "assistant"}) | {"content": text}
        else:
            choice["text"] = text
        if self._body.wants_logprobs:
            offset = sum(len(token.piece) for token in all_tokens[:first])
            choice["logprobs"] = (
                _chat_logprobs(tokens) if self._chat else _completion_logprobs(tokens, offset)
            )
        if self._body.return_token_ids:
            choice["token_ids"] = [token.id for token in tokens]
            if not first:
                choice["prompt_token_ids"] = self._started.prompt_ids[index]
        return choice

    def _usage(self) -> Json:
        prompt = sum(map(len, self._started.prompt_ids[:: self._body.n]))
        completion = sum(map(len, self._tokens.values()))
        return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


def error(message: str, status: int) -> Json:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE


def _completion_logprobs(tokens: list[Token], offset: int) -> Json:
    return {
        "tokens": [token.piece for token in tokens],
        "token_logprobs": [_finite(token.logprob) for token in tokens],
        "top_logprobs": [
            {piece: _finite(value) for piece, value in [(t.piece, t.logprob), *reversed(t.alternatives)]}
            for t in tokens
        ],
        "text_offset": list(accumulate((len(token.piece) for token in tokens[:-1]), initial=offset)),
    }


def _chat_logprobs(tokens: list[Token]) -> Json:
    def entry(piece: str, logprob: float) -> Json:
        return {"token": piece, "logprob": _finite(logprob), "bytes": list(piece.encode())}

    return {
        "content": [
            entry(token.piece, token.logprob)
            | {"top_logprobs": [entry(*other) for other in token.alternatives]}
            for token in tokens
        ]
    }
