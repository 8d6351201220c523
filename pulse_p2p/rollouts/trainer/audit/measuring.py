"""Reads a rollout as its volunteers did, and measures each token's gap and margin.

A rollout that spans versions was drawn with a cache that older weights had filled. So each stretch is read
with that stretch's version, and the cache is kept wherever the volunteer kept it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from pulse_p2p.engines.drawing.sampling import Place, add_prompt_scores, log_probabilities, scores_of
from pulse_p2p.engines.hf.decoder import Decoder, logits_in_pieces
from pulse_p2p.records.work import Part, PromptScores, Row
from pulse_p2p.rollouts.trainer.audit.margins import margins
from pulse_p2p.rollouts.trainer.scheduling.drafts import Stretch, with_ends


@dataclass
class Measured:
    stretch: Stretch
    gaps: list[float] = field(default_factory=list)  # as at temperature 1
    margins: list[float] = field(default_factory=list)  # empty unless its volunteer has declared its noise


def measure(
    model_at: Callable[[int], Any], row: Row, whole: Part, stretches: list[Stretch]
) -> Iterator[Measured]:
    """It leaves out a stretch whose version `model_at` lacks, and those that kept its cache."""
    decoder: Decoder | None = None
    for stretch, stop in with_ends(stretches, len(whole.drawn)):
        if not (stretch.reread or decoder) or (model := model_at(stretch.version)) is None:
            decoder = None
            continue
        before, own = [*row.prompt, *whole.tokens[: stretch.start]], whole.tokens[stretch.start : stop]
        decoder = decoder if decoder and not stretch.reread else Decoder(model)
        decoder.model = model
        with torch.inference_mode():
            measured = _measure(decoder.logits(before, own), row, whole, stretch)
        yield measured


@torch.inference_mode()
def prompt_gaps(model: Any, prompt: tuple[int, ...], told: PromptScores) -> list[float]:
    own = PromptScores()
    for logits in logits_in_pieces(model, prompt[:1], prompt[1:]):
        add_prompt_scores(own, logits, prompt, 0)
    return [theirs - ours for theirs, ours in zip(told.logprobs, own.logprobs, strict=True)]


def _measure(pieces: Iterable[torch.Tensor], row: Row, whole: Part, stretch: Stretch) -> Measured:
    measured, sampling, read = Measured(stretch), row.sampling, [*row.prompt, *whole.tokens]
    # Dividing by a low temperature magnifies rounding too.
    scale = min(sampling.temperature or 1, 1) if sampling.scale_logprobs else 1
    for logits in pieces:
        start = stretch.start + len(measured.gaps)
        piece = Part(0, whole.drawn[start : start + len(logits)])
        tokens, told = piece.tokens, piece.logprobs
        own = log_probabilities(logits, sampling)[list(range(len(tokens))), tokens].cpu()
        measured.gaps += ((torch.tensor(told) - own) * scale).tolist()
        if stretch.noise:
            first = len(row.prompt)
            places = [Place(row.seed, read, first, first + start + n) for n in range(len(tokens))]
            scores = scores_of(logits, sampling, places)
            measured.margins += margins(scores, sampling, places, tokens, stretch.noise)
    return measured
