"""By how much a token lost the draw that it is said to have won.

That is how far its score, with the noise, falls below the best one. Truncation needs more care, since a
little rounding can cut a token or keep it, whatever its noise. So a token that the auditor cuts counts only
by how far outside it is, and a rival by no more than how far inside.
"""

from collections.abc import Sequence

import torch

from pulse_p2p.engines.noise import NOISES
from pulse_p2p.engines.sampling import Place, choose, is_truncated, slack
from pulse_p2p.records.work import GUMBEL, Sampling

_RIVALS = 16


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
    ranked, order = scores.sort(descending=True, stable=True)
    room, rank = slack(ranked, sampling), int((order == token).nonzero())
    # A token gets in by rising to a rank that is inside, or nearly so. It gets out likewise.
    margin = (ranked[: rank + 1] - ranked[rank]).maximum(-room[: rank + 1]).min().item()
    rivals = leads[order].masked_fill(room < 0, 0).topk(min(_RIVALS, len(scores)))
    for lead, rival in zip(rivals.values.tolist(), rivals.indices.tolist(), strict=True):
        if lead > margin:
            depth = (ranked[rival] - ranked[rival:]).maximum(room[rival:]).min().item()
            margin = max(margin, min(lead, depth))
    return margin
