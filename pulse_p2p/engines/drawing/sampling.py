"""From logits to tokens, by vLLM's steps in vLLM's order.

Biases and `min_tokens` come first, then the penalties, then the temperature, then `min_p`, `top_k` and
`top_p`. The token is the argmax of what is left plus seeded noise, so that an auditor can draw it again.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from pulse_p2p.engines.drawing.noise import draw
from pulse_p2p.engines.drawing.ranking import are_ahead, share_ahead
from pulse_p2p.records.work import RANKED, PromptScores, Sampling, scored

NOT_FINITE = "The model's logits are not finite. Training may have diverged."
_COLDEST = 1e-6  # any lower and the logits could overflow
_MILDEST, _HARSHEST = 1e-9, 1e9  # likewise for a repetition penalty


class Place(NamedTuple):
    """Where a token is drawn."""

    seed: int
    tokens: Sequence[int]  # the prompt and the rollout; it may go on beyond `length`
    start: int  # of the rollout among them
    length: int  # of what has been read


def log_probabilities(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Of the whole vocabulary, in fp32, as they are reported."""
    is_scaled = sampling.scale_logprobs and sampling.temperature > 0
    return (
        logits.float() / max(sampling.temperature, _COLDEST) if is_scaled else logits.float()
    ).log_softmax(-1)


def alternatives(logprobs: torch.Tensor, count: int) -> np.ndarray:
    """The likeliest tokens of each row, with their log-probabilities."""
    top = logprobs.topk(min(count, logprobs.shape[-1]))
    return scored(top.indices.numpy(force=True), top.values.numpy(force=True))


def add_prompt_scores(scores: PromptScores, logits: torch.Tensor, prompt: Sequence[int], count: int) -> None:
    """`logits` are those of the next tokens that have no score. The first token has none."""
    logprobs, tokens = logits.float().log_softmax(-1), prompt[1 + len(scores.own) :][: len(logits)]
    own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
    ranks = (logprobs >= own).sum(-1)
    scores.extend(scored(ranks.tolist(), own[:, 0].tolist(), RANKED), alternatives(logprobs, count))


def scores_of(logits: torch.Tensor, sampling: Sampling, places: Sequence[Place]) -> torch.Tensor:
    """In fp32, with all applied that comes before truncation."""
    is_penalised = sampling.counts_tokens or sampling.repetition_penalty != 1
    is_changed = bool(is_penalised or sampling.logit_bias or sampling.min_tokens)
    scores = logits.to(torch.float32, copy=is_changed)
    if biases := sampling.logit_bias:
        scores[:, [bias.token for bias in biases]] += scores.new_tensor([bias.nats for bias in biases])
    for row, place in enumerate(places if is_changed else ()):
        if place.length - place.start < sampling.min_tokens:
            scores[row, list(sampling.early_ends)] = -math.inf
        if is_penalised:
            _penalise(scores[row], sampling, place)
    return scores if sampling.temperature in (0, 1) else scores / max(sampling.temperature, _COLDEST)


def is_truncated(sampling: Sampling) -> bool:
    return sampling.temperature > 0 and bool(sampling.top_k or sampling.top_p < 1 or sampling.min_p)


def floor(scores: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """For each row, the lowest score that `min_p` and `top_k` leave. Tokens that tie with it stay too."""
    least = scores.new_full((*scores.shape[:-1], 1), -math.inf)
    if sampling.min_p:
        least = scores.amax(-1, keepdim=True) + math.log(sampling.min_p)
    if 0 < sampling.top_k < scores.shape[-1]:
        least = least.maximum(scores.topk(sampling.top_k, sorted=False).values.amin(-1, keepdim=True))
    return least


def choose(scores: torch.Tensor, sampling: Sampling, places: Sequence[Place]) -> torch.Tensor:
    """A token for each row. It depends on that row's scores and place alone, whatever the device."""
    if sampling.temperature == 0:
        return scores.argmax(-1)
    if sampling.min_p or sampling.top_k:
        scores = scores.masked_fill(scores < floor(scores, sampling), -math.inf)
    tokens = _draw(scores, places)
    if sampling.top_p < 1:
        _redraw_outside_top_p(tokens, scores, sampling.top_p, places)
    return tokens


def _draw(scores: torch.Tensor, places: Sequence[Place]) -> torch.Tensor:
    return draw(scores, [place.seed for place in places], [place.length - 1 for place in places])


def _redraw_outside_top_p(
    tokens: torch.Tensor, scores: torch.Tensor, top_p: float, places: Sequence[Place]
) -> None:
    """Nothing is sorted. A token is inside if those ahead of it weigh no more than `top_p`.

    A winner that is inside has beaten all others that are. One that is outside rules out all that are behind
    it too, and the same noise picks again among the rest. Of two equal scores, the lower token is ahead.
    """
    doubtful = list(range(len(tokens)))
    while doubtful:
        outside = (share_ahead(scores, doubtful, tokens) > top_p).tolist()
        if doubtful := [row for row, is_outside in zip(doubtful, outside, strict=True) if is_outside]:
            own = scores[doubtful]
            own.masked_fill_(~are_ahead(own, tokens[doubtful]), -math.inf)
            tokens[doubtful] = _draw(own, [places[row] for row in doubtful])


def _penalise(scores: torch.Tensor, sampling: Sampling, place: Place) -> None:
    read = torch.tensor(place.tokens[: place.length], device=scores.device)
    if sampling.repetition_penalty != 1:
        seen, factor = scores[read], min(max(sampling.repetition_penalty, _MILDEST), _HARSHEST)
        scores[read] = torch.where(seen > 0, seen / factor, seen * factor)
    if sampling.counts_tokens:
        drawn, counts = read[place.start :].unique(return_counts=True)
        scores[drawn] -= sampling.frequency_penalty * counts + sampling.presence_penalty
