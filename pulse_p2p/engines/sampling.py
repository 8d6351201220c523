"""From logits to tokens, by vLLM's steps in vLLM's order.

Biases and `min_tokens` come first, then the penalties, then the temperature, then `min_p`, `top_k` and
`top_p`. The token is the argmax of what is left plus seeded noise, so that an auditor can draw it again.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from pulse_p2p.engines.noise import draw
from pulse_p2p.records.work import PromptScores, Sampling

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


def alternatives(logprobs: torch.Tensor, count: int) -> list[list[tuple[int, float]]]:
    top = logprobs.topk(min(count, logprobs.shape[-1]))
    return [
        list(zip(*row, strict=True)) for row in zip(top.indices.tolist(), top.values.tolist(), strict=True)
    ]


def prompt_scores(pieces: Iterable[torch.Tensor], prompt: Sequence[int], count: int) -> PromptScores:
    """`pieces` are the logits of all its tokens but the first."""
    scores = PromptScores([], [], [])
    for logits in pieces:
        logprobs, tokens = logits.float().log_softmax(-1), prompt[1 + len(scores.ranks) :][: len(logits)]
        own = logprobs.gather(1, torch.tensor(tokens, device=logits.device)[:, None])
        scores.logprobs.extend(own[:, 0].tolist())
        scores.ranks.extend((logprobs >= own).sum(-1).tolist())
        scores.alternatives.extend(alternatives(logprobs, count))
    return scores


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


def slack(ranked: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """For scores in falling order: how far inside truncation each rank is, in nats. Below 0 it is cut."""
    room = torch.full_like(ranked, math.inf)
    if sampling.min_p:
        room = ranked - ranked[..., :1] - math.log(sampling.min_p)
    if sampling.top_k:  # tokens that tie with the last one stay too
        last = ranked[..., : sampling.top_k][..., -1:]
        room = room.masked_fill(ranked < last, -math.inf)
    if sampling.top_p < 1:
        weights = ranked.masked_fill(room < 0, -math.inf).softmax(-1)
        before, rest = weights.cumsum(-1) - weights, weights.flip(-1).cumsum(-1).flip(-1)
        odds = math.log(sampling.top_p / (1 - sampling.top_p)) - (before.log() - rest.log())
        room = torch.where(room < 0, room, room.minimum(odds))
    return room


def choose(scores: torch.Tensor, sampling: Sampling, places: Sequence[Place]) -> torch.Tensor:
    """A token for each row. It depends on that row's scores and place alone, whatever the device."""
    if sampling.temperature == 0:
        return scores.argmax(-1)
    if is_truncated(sampling):
        ranked, order = scores.sort(dim=-1, descending=True, stable=True)
        scores = scores.scatter(-1, order, ranked.masked_fill(slack(ranked, sampling) < 0, -math.inf))
    return draw(scores, [place.seed for place in places], [place.length - 1 for place in places])


def _penalise(scores: torch.Tensor, sampling: Sampling, place: Place) -> None:
    read = torch.tensor(place.tokens[: place.length], device=scores.device)
    if sampling.repetition_penalty != 1:
        seen, factor = scores[read], min(max(sampling.repetition_penalty, _MILDEST), _HARSHEST)
        scores[read] = torch.where(seen > 0, seen / factor, seen * factor)
    if sampling.counts_tokens:
        drawn, counts = read[place.start :].unique(return_counts=True)
        scores[drawn] -= sampling.frequency_penalty * counts + sampling.presence_penalty
