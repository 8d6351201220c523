"""Reads a rollout as its volunteers did, and measures each token's gap and margin.

A rollout that spans versions was drawn with a cache that older weights had filled. So each stretch is read
with that stretch's version, and the cache is kept wherever the volunteer kept it. If the rollout has its
experts, the routers follow those.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from pulse_p2p.engines.drawing.sampling import Place, log_probabilities, scores_of
from pulse_p2p.engines.hf.decoder import Decoder
from pulse_p2p.records.work import Part, Row, Sampling
from pulse_p2p.rollouts.trainer.audit.following import Following
from pulse_p2p.rollouts.trainer.audit.margins import margins
from pulse_p2p.rollouts.trainer.audit.suspicion import Reading
from pulse_p2p.rollouts.trainer.scheduling.drafts import Stretch, with_ends

_LIKELIEST = 4  # log-probabilities that are kept of each place, to compare two readings by


class Measured(NamedTuple):
    stretch: Stretch
    reading: (
        Reading  # in the first stretch it begins with the prompt, if its log-probabilities were asked for
    )


@torch.inference_mode()
def measure(
    model_at: Callable[[int], Any],
    row: Row,
    whole: Part,
    stretches: list[Stretch],
    decoder_of: Callable[[Any], Decoder] = Decoder,
) -> Iterator[Measured]:
    tokens, spans = whole.tokens, with_ends(stretches, len(whole.drawn))
    for number, (stretch, stop) in enumerate(spans):
        model, found = model_at(stretch.version), list[Reading]()
        if whole.prompt and not number:
            pieces = decoder_of(model).logits(row.prompt[:1], row.prompt[1:], is_last=True)
            found += _read(pieces, row.prompt[1:], whole.prompt.logprobs, Sampling(1))
        if stretch.reread or not number:
            decoder = decoder_of(model)
        decoder.model, own = model, slice(stretch.start, stop)
        following = None
        if mixture := row.sampling.routed_experts:
            drew = len(row.prompt) - 1  # the position that drew the first token
            positions = slice(stretch.start and drew + stretch.start, drew + stop)
            following = Following(model, mixture.array(whole.experts), positions)
            decoder.around = following.pass_to
        is_last = number + 1 == len(spans) or spans[number + 1][0].reread
        pieces = decoder.logits([*row.prompt, *tokens[: stretch.start]], tokens[own], is_last=is_last)
        first = Place(row.seed, [*row.prompt, *tokens], len(row.prompt), len(row.prompt) + stretch.start)
        found += _read(pieces, tokens[own], whole.logprobs[own], row.sampling, first, stretch.noise)
        reading = Reading.joined(found)
        yield Measured(stretch, reading._replace(leads=following.leads) if following else reading)


def _read(
    pieces: Iterable[torch.Tensor],
    tokens: Sequence[int],
    told: Sequence[float],
    sampling: Sampling,
    first: Place | None = None,
    noise: str = "",
) -> Iterator[Reading]:
    # Dividing by a low temperature magnifies rounding too.
    scale, start = min(sampling.temperature or 1, 1) if sampling.scale_logprobs else 1, 0
    for logits in pieces:
        count, logprobs = len(logits), log_probabilities(logits, sampling)
        own, lost = list(tokens[start : start + count]), [0.0] * count
        likeliest = logprobs.topk(min(_LIKELIEST, logprobs.shape[-1])).values
        found = torch.cat([logprobs[list(range(count)), own][:, None], likeliest], 1).numpy(force=True)
        if first and noise:
            places = [first._replace(length=first.length + start + n) for n in range(count)]
            lost = margins(scores_of(logits, sampling, places), sampling, places, own, noise)
        gaps = np.array(told[start : start + count]) - found[:, 0]
        del logits, logprobs  # or they would be held while the next piece waits for its layers
        yield Reading(gaps * scale, np.array(lost), found * scale)
        start += count
