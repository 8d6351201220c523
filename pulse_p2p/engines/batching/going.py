"""A row that has not ended, and how it gets its next token."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from pulse_p2p.engines.drawing.sampling import (
    NOT_FINITE,
    Place,
    alternatives,
    choose,
    log_probabilities,
    scores_of,
)
from pulse_p2p.errors import EngineError
from pulse_p2p.records.work import Failure, Part, PromptScores, Row, scored


class Going:
    def __init__(self, number: int, row: Row) -> None:
        self.number, self.sampling, self.tokens = number, row.sampling, [*row.prompt]
        self.left, self.seed, self.start = row.sampling.max_tokens, row.seed, len(row.prompt) - row.drawn
        # Equal for rows that sample alike.
        self.kind = repr(replace(row.sampling, max_tokens=1, stop=(), cache_salt=b"", prompt_logprobs=None))
        self.held: Any = None  # its part of the cache, unless it waits for one
        self.is_read = False  # that holds all its tokens but the last
        self.is_hurried = False  # its prompt is read in one step
        self.scores: PromptScores | None = None
        self.scoring: Iterator[torch.Tensor] | None = None
        # Of each position that has been read since its last token, if they are wanted.
        self.experts = list[bytes]() if row.sampling.routed_experts else None

    @property
    def has_drawn(self) -> bool:
        """On this engine."""
        return self.left < self.sampling.max_tokens

    @property
    def wants_scores(self) -> bool:
        if self.sampling.prompt_logprobs is None or len(self.tokens) > self.start:
            return False
        return self.scores is None or len(self.scores.own) < len(self.tokens) - 1

    def follows(self, other: "Going | None") -> bool:
        """Whether it can take a copy of the other's cache, once that has been read."""
        has_begun = self.held is not None and self.held.length
        is_open = other is not None and not (other.is_read or has_begun or self.wants_scores)
        return is_open and other is not None and self.tokens == other.tokens and self._is_routed_as(other)

    def _is_routed_as(self, other: "Going") -> bool:
        return self.experts is None or other.experts is not None


def draw(logits: torch.Tensor, rows: list[Going]) -> list[Part | Failure]:
    """Adds a token to each row. Rows that sample alike are done together."""
    news: list[Part | Failure] = []
    alike: dict[object, list[int]] = defaultdict(list)
    for place, (row, is_finite) in enumerate(zip(rows, logits.amax(-1).isfinite().tolist(), strict=True)):
        if is_finite:
            alike[row.kind].append(place)
        else:
            news.append(Failure(row.number, EngineError(NOT_FINITE)))
    parts: dict[int, Part] = {}
    for places in alike.values():
        own, sampling = [rows[place] for place in places], rows[places[0]].sampling
        chosen = (logits if len(places) == len(rows) else logits[places]).float()
        at = [Place(row.seed, row.tokens, row.start, len(row.tokens)) for row in own]
        tokens = choose(scores_of(chosen, sampling, at), sampling, at)
        logprobs = log_probabilities(chosen, sampling)
        drawn = scored(tokens.tolist(), logprobs.gather(1, tokens[:, None]).flatten().tolist())
        for n, (place, row) in enumerate(zip(places, own, strict=True)):
            parts[place] = Part(row.number, drawn[n : n + 1], reread=not row.is_read, prompt=row.scores)
        if sampling.top_logprobs:
            for place, others in zip(places, alternatives(logprobs, sampling.top_logprobs), strict=True):
                parts[place].others = others
    for place, part in sorted(parts.items()):  # only now, so that a step that fails has changed no row
        row = rows[place]
        if row.experts:
            part.experts = b"".join(row.experts[-1:] if len(row.tokens) > row.start else row.experts)
            row.experts = []
        row.tokens += part.tokens
        row.left, row.is_read, row.is_hurried, row.scores = row.left - 1, True, False, None
        part.last = row.tokens[-1] in row.sampling.end_tokens or not row.left
        news.append(part)
    return news
