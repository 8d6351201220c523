"""Drives a batcher, and compares what it draws with the model's own forward pass. Needs no hivemind."""

from collections import defaultdict
from dataclasses import replace

import pytest
import torch

from pulse_p2p.errors import Returned
from pulse_p2p.records.work import GUMBEL, Failure, Row, Sampling
from pulse_p2p.rollouts.trainer.scheduling.drafts import Draft


def row(length, tokens, seed=0, first=None, **settings):
    first = 40 + (seed if first is None else first)
    return Row(tuple((first + n) % 250 for n in range(length)), seed, Sampling(tokens, **settings))


STAGGERED = {row(3, 24): 0, row(30, 5, 1): 0, row(1, 9, 2): 2, row(12, 14, 3): 7, row(40, 3, 4): 13}
# Longer than a page and than a piece. Two of them have one prompt.
STAGGERED |= {row(62, 6, 5): 3, row(62, 4, 6, first=5): 3, row(100, 3, 7): 16}


def run(batcher, arrivals, before_step=lambda step: 1, handed_back=None):
    """`arrivals` has each row's first step, and `before_step` gives the version. Returns drafts or errors.

    A row that is handed back is noted in `handed_back`, and comes again with its tokens.
    """
    found, step, rows = defaultdict(Draft), 0, list(arrivals)
    while step <= max(arrivals.values()) or not batcher.is_empty:
        for number, each in enumerate(rows):
            if arrivals[each] == step:
                batcher.add(number, each)
        version, step = before_step(step), step + 1
        for part in batcher.step():
            if not isinstance(part, Failure):
                found[part.row].add(replace(part, version=version), "a", is_first=False, noise=GUMBEL)
            elif isinstance(part.error, Returned):
                handed_back.append((step - 1, part.row))
                batcher.add(part.row, rows[part.row].after(found[part.row].part().tokens))
            else:
                found[part.row] = part.error
        assert step < 1000
    return {each: found[number] for number, each in enumerate(rows)}


@torch.no_grad()
def alone(model, prompt, tokens):
    """Log-probabilities by a plain forward pass, with nothing beside it."""

    def logits(count):
        ids = torch.tensor([[*prompt, *tokens[:count]]], device=model.device)
        return model(input_ids=ids, use_cache=False).logits[0].float()

    if model.config.model_type == "phi3":  # a longer pass changes the earlier positions too
        found = torch.stack([logits(count)[-1] for count in range(len(tokens))])
    else:
        found = logits(-1)[-len(tokens) :]
    return found.log_softmax(-1)[range(len(tokens)), tokens].tolist()


def assert_as_alone(model, drafts):
    for each, draft in drafts.items():
        part = draft.part()
        assert len(part.tokens) == each.sampling.max_tokens
        assert part.logprobs == pytest.approx(alone(model, each.prompt, part.tokens), abs=1e-3)
