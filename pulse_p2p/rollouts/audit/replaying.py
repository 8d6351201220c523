"""Reads a rollout as its volunteers did, and measures each token's gap and margin.

A rollout that spans versions was drawn with a cache that older weights had filled. So each stretch is read
with that stretch's version, and the cache is kept wherever the volunteer kept it.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch

from pulse_p2p.engines.hf.decoder import Decoder, logits_in_pieces
from pulse_p2p.engines.sampling import Place, log_probabilities, prompt_scores, scores_of
from pulse_p2p.errors import InputError
from pulse_p2p.records.work import Part, PromptScores, Row
from pulse_p2p.rollouts.audit.margins import margins
from pulse_p2p.rollouts.interface import Rollout
from pulse_p2p.rollouts.scheduling.drafts import Stretch, with_ends


@dataclass
class Measured:
    stretch: Stretch
    gaps: list[float] = field(default_factory=list)  # as at temperature 1
    margins: list[float] = field(default_factory=list)  # empty unless its volunteer has declared its noise


def replay(model: Any, rollout: Rollout) -> list[float]:
    """Each token's margin in nats: 0 if the rollout's seed draws that token, and more the further it lost.

    `model` is a transformers model with the rollout's weights. For a rollout that spans versions, give a
    mapping from each version to such a model.
    """
    if not isinstance(rollout, Rollout) or not rollout.stretches:
        raise InputError("replay needs a Rollout as `generate` returns it, with its seed and stretches.")
    row, versions = rollout.row(), sorted(set(rollout.token_versions))
    stretches = [
        Stretch(s["start"], s["volunteer"], s["version"], s["reread"], s["noise"]) for s in rollout.stretches
    ]
    if not all(stretch.noise for stretch in stretches):
        raise InputError(
            "This rollout cannot be replayed: its volunteer's engine or release has no known noise."
        )
    models = model if isinstance(model, Mapping) else {rollout.version: model}
    if not all(isinstance(models.get(version), torch.nn.Module) for version in versions):
        wanted = (
            "a loaded model, not a path or a state dict"
            if len(versions) == 1
            else "a dict with a model for each"
        )
        raise InputError(f"This rollout was drawn by versions {versions}. Give {wanted}.")
    with ExitStack() as stack:
        for module in (module for version in versions for module in models[version].modules()):
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        found = measure(models.get, row, Part(0, rollout.token_ids, rollout.logprobs), stretches)
        return [margin for measured in found for margin in measured.margins]


def measure(
    model_at: Callable[[int], Any], row: Row, whole: Part, stretches: list[Stretch]
) -> Iterator[Measured]:
    """It leaves out a stretch whose version `model_at` lacks, and those that kept its cache."""
    spans, decoder = with_ends(stretches, len(whole.tokens)), None
    for place, (stretch, stop) in enumerate(spans):
        if not (stretch.reread or decoder) or (model := model_at(stretch.version)) is None:
            decoder = None
            continue
        before, own = [*row.prompt, *whole.tokens[: stretch.start]], whole.tokens[stretch.start : stop]
        with torch.inference_mode():
            if decoder and not stretch.reread:
                decoder.model = model
                measured = _measure(decoder.logits_after_each([before[-1], *own[:-1]]), row, whole, stretch)
            else:
                measured, decoder = _measure(logits_in_pieces(model, before, own), row, whole, stretch), None
                if place + 1 < len(spans) and not spans[place + 1][0].reread:
                    (decoder := Decoder(model)).start([(*before, *own[:-1])])
        yield measured


@torch.inference_mode()
def prompt_gaps(model: Any, prompt: tuple[int, ...], told: PromptScores) -> list[float]:
    own = prompt_scores(logits_in_pieces(model, prompt[:1], prompt[1:]), prompt, 0)
    return [theirs - ours for theirs, ours in zip(told.logprobs, own.logprobs, strict=True)]


def _measure(pieces: Iterable[torch.Tensor], row: Row, whole: Part, stretch: Stretch) -> Measured:
    measured, sampling, read = Measured(stretch), row.sampling, [*row.prompt, *whole.tokens]
    # Dividing by a low temperature magnifies rounding too.
    scale = min(sampling.temperature or 1, 1) if sampling.scale_logprobs else 1
    for logits in pieces:
        start = stretch.start + len(measured.gaps)
        tokens, told = whole.tokens[start : start + len(logits)], whole.logprobs[start : start + len(logits)]
        own = log_probabilities(logits, sampling)[list(range(len(tokens))), tokens].cpu()
        measured.gaps += ((torch.tensor(told) - own) * scale).tolist()
        if stretch.noise:
            first = len(row.prompt)
            places = [Place(row.seed, read, first, first + start + n) for n in range(len(tokens))]
            scores = scores_of(logits, sampling, places)
            measured.margins += margins(scores, sampling, places, tokens, stretch.noise)
    return measured
