"""By how much a token lost the draw that it is said to have won.

That is how far its score, with the noise, falls below the best one. Truncation needs more care, since a
little rounding can cut a token or keep it, whatever its noise. So a token that the auditor cuts counts only
by how far outside it is, and a rival by no more than how far inside.
"""

import math
from collections.abc import Sequence

import torch

from pulse_p2p.engines.drawing.noise import NOISES
from pulse_p2p.engines.drawing.sampling import Place, choose, floor, is_truncated
from pulse_p2p.records.work import GUMBEL, Sampling

_RIVALS = 16
_FIRST_RANKS = 256  # that are sorted. Mostly truncation has ended by then.


def margins(
    scores: torch.Tensor, sampling: Sampling, places: Sequence[Place], tokens: Sequence[int], noise: str
) -> list[float]:
    """For each row of what `scores_of` gives."""
    expected = choose(scores, sampling, places).tolist() if noise == GUMBEL else [None] * len(tokens)
    found = []
    for own, place, token, winner in zip(scores, places, tokens, expected, strict=True):
        found.append(0.0 if token == winner else _margin(own, sampling, place, token, noise))
    return found


def sensitivity(sampling: Sampling) -> float:
    """By how much the settings magnify an error in the logits."""
    penalty = max(sampling.repetition_penalty, 1 / sampling.repetition_penalty)
    return penalty / min(sampling.temperature or 1, 1)


def _margin(scores: torch.Tensor, sampling: Sampling, place: Place, token: int, noise: str) -> float:
    totals = scores
    if sampling.temperature:
        totals = scores + NOISES[noise](place.seed, place.length - 1, len(scores), scores.device)
    leads = totals - totals[token]
    if not is_truncated(sampling):
        return leads.max().item()
    ranked, order, room = _ranking(scores, sampling, token)
    rank = int((order == token).nonzero())
    # A token gets in by rising to a rank that is inside, or nearly so. It gets out likewise.
    margin = (ranked[: rank + 1] - ranked[rank]).maximum(-room[: rank + 1]).min().item()
    rivals = leads[order].masked_fill(room < 0, 0).topk(min(_RIVALS, len(order)))
    for lead, rival in zip(rivals.values.tolist(), rivals.indices.tolist(), strict=True):
        if lead > margin:
            depth = (ranked[rival] - ranked[rival:]).maximum(room[rival:]).min().item()
            margin = max(margin, min(lead, depth))
    return margin


def _ranking(scores: torch.Tensor, sampling: Sampling, token: int) -> tuple[torch.Tensor, ...]:
    """The highest scores in falling order, their tokens, and how far inside truncation each is, in nats.

    They go on past `token`, and past the first that is cut, whose room is below 0.
    """
    count = max(_FIRST_RANKS, 2 * sampling.top_k)
    weights = scores.masked_fill(scores < floor(scores, sampling), -math.inf).softmax(-1)
    while True:
        is_ranked = scores >= scores.topk(min(count, len(scores)), sorted=False).values.min().minimum(
            scores[token]
        )
        ranked, order = scores[is_ranked].sort(descending=True, stable=True)
        order, room = is_ranked.nonzero()[:, 0][order], torch.full_like(ranked, math.inf)
        if sampling.min_p:
            room = ranked - ranked[0] - math.log(sampling.min_p)
        if sampling.top_k:
            room = room.masked_fill(ranked < ranked[: sampling.top_k][-1], -math.inf)
        if sampling.top_p < 1:
            own = weights[order]
            before, rest = own.cumsum(-1) - own, own.flip(-1).cumsum(-1).flip(-1) + weights[~is_ranked].sum()
            odds = math.log(sampling.top_p / (1 - sampling.top_p)) - (before.log() - rest.log())
            room = torch.where(room < 0, room, room.minimum(odds))
        if room[-1] < 0 or is_ranked.all():
            return ranked, order, room
        count *= 16
