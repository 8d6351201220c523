"""Log-probabilities, in the shape that each route gives them."""

import math
from collections.abc import Sequence
from typing import Any

from pulse_p2p.records.work import PromptScores
from pulse_p2p.rollouts.request import Token
from pulse_p2p.rollouts.text.spelling import Spelling, by_id

Json = dict[str, Any]

_IMPOSSIBLE = -9999.0  # JSON has no infinity; this is what OpenAI sends


class Logprobs:
    """For one choice, whose tokens are passed in order."""

    def __init__(self, spelling: Spelling, *, as_ids: bool, hidden: frozenset[int]) -> None:
        self._spelling, self._name = spelling, by_id if as_ids else spelling.name
        self._offset, self._hidden = 0, hidden

    def of_completion(self, tokens: list[Token]) -> Json:
        offsets = []
        for token in tokens:
            offsets.append(self._offset)
            if token.id not in self._hidden:
                self._offset += sum(
                    byte >> 6 != 2 for byte in self._spelling.bytes_of(token.id)
                )  # characters
        return {
            "tokens": [self._name(token.id) for token in tokens],
            "token_logprobs": [_finite(token.logprob) for token in tokens],
            "top_logprobs": [self._by_name(token) for token in tokens],
            "text_offset": offsets,
        }

    def of_chat(self, tokens: list[Token]) -> Json:
        def entry(token: int, logprob: float) -> Json:
            raw = list(self._spelling.bytes_of(token))
            return {"token": self._name(token), "logprob": _finite(logprob), "bytes": raw}

        return {
            "content": [
                entry(token.id, token.logprob) | {"top_logprobs": [entry(*o) for o in token.alternatives]}
                for token in tokens
            ]
        }

    def of_ids(self, tokens: list[Token]) -> Json:
        """Clients of vLLM's earlier releases read `token`, and later ones `token_id`."""

        def entry(token: int, logprob: float, rank: int | None) -> Json:
            return {"token": by_id(token), "token_id": token, "logprob": _finite(logprob), "rank": rank}

        content = []
        for token in tokens:
            top = {other: entry(other, value, n) for n, (other, value) in enumerate(token.alternatives, 1)}
            own = entry(token.id, token.logprob, top[token.id]["rank"] if token.id in top else None)
            content.append(own | {"top_logprobs": list(({token.id: own} | top).values())})
        return {"content": content}

    def of_prompt(self, prompt: Sequence[int], scores: PromptScores) -> list[Json | None]:
        def entry(token: int, logprob: float, rank: int) -> Json:
            return {"logprob": _finite(logprob), "rank": rank, "decoded_token": self._spelling.name(token)}

        places = zip(prompt[1:], scores.own.tolist(), scores.alternatives, strict=True)
        return [
            None,
            *(
                {str(token): entry(token, logprob, rank)}
                | {str(other): entry(other, value, n) for n, (other, value) in enumerate(others, 1)}
                for token, (rank, logprob), others in places
            ),
        ]

    def _by_name(self, token: Token) -> dict[str, float]:
        """Two tokens may be spelt alike, and the less likely one then goes by its id."""
        named: dict[str, float] = {}
        for other, logprob in ({token.id: token.logprob} | dict(token.alternatives)).items():
            named[by_id(other) if (name := self._name(other)) in named else name] = _finite(logprob)
        return named


def _finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else _IMPOSSIBLE
