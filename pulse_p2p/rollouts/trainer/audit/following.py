"""Has a model's routers take the experts that a volunteer has named, wherever those are plausible.

Elsewhere a router takes its own. So a rollout is always read with a routing that rounding could have given,
and a cheat gains no logits by naming other experts.
"""

import math
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import numpy as np
import torch

from pulse_p2p.engines.hf.routing import Routers
from pulse_p2p.rollouts.trainer.audit.suspicion import NEAR_TIE


class Following:
    """For one stretch, which is these `positions` of the rollout's `experts`."""

    def __init__(self, model: Any, experts: np.ndarray, positions: slice) -> None:
        self._routers, self._experts, self._first = Routers(model), experts[positions], positions.start
        self._leads: dict[tuple[int, int], torch.Tensor] = {}  # by the layer, and the end of the pass
        self._spread: torch.Tensor | None = None  # of the scores that groups were last ranked by

    @property
    def leads(self) -> np.ndarray:
        """All NaN, unless every router has been followed."""
        found = np.full(self._experts.shape[:2], np.nan, np.float32)
        if {layer for layer, _ in self._leads} == self._routers.blocks.keys():
            for (layer, stop), leads in self._leads.items():
                found[stop - len(leads) : stop, layer] = leads.numpy(force=True)
        return found

    def pass_to(self, end: int) -> AbstractContextManager[None]:
        """Around a pass that ends before that position."""
        return self._routers.tapped(partial(self._choose, end - self._first))

    def _choose(self, stop: int, layer: int, scores: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
        mixture = self._routers.mixture
        if (count := min(stop, len(scores))) <= 0 or not mixture or layer >= mixture.layers:
            return own
        named = torch.from_numpy(self._experts[stop - count : stop, layer].astype(np.int64)).to(own.device)
        values = scores[-count:].float()
        if self._routers.is_choice(scores, own):
            self._spread, self._leads[layer, stop] = None, (leads := _leads(values, named))
            taken = named.where(leads[:, None] >= -NEAR_TIE, own[-count:])
        elif values[0].numel() == mixture.experts:  # the best of each group
            self._spread = values.flatten(1).std(1, keepdim=True)
            return own
        elif values.ndim == 2 and own.shape[1] < values.shape[1] and not mixture.experts % values.shape[1]:
            spread = values.std(1, keepdim=True) if self._spread is None else self._spread
            taken = _groups(values, named // (mixture.experts // values.shape[1]), own.shape[1], spread)
        else:
            return own
        return torch.cat([own[:-count], taken])


def _leads(scores: torch.Tensor, named: torch.Tensor) -> torch.Tensor:
    """Probabilities are compared as logits, since all but a few are nearly 0. Barred experts have -inf."""
    is_softmax = (scores.amin(1, keepdim=True) >= 0) & ((scores.sum(1, keepdim=True) - 1).abs() < 0.02)
    scores = scores.clamp(min=1e-30).log().where(is_softmax, scores)
    open_ = scores.where(scores.isfinite(), math.nan)
    spread = (open_ - open_.nanmean(1, keepdim=True)).square().nanmean(1).sqrt()
    leads = scores.gather(1, named).amin(1) - scores.scatter(1, named, -math.inf).amax(1)
    is_distinct = torch.zeros_like(scores).scatter(1, named, 1).sum(1) == named.shape[1]
    return (leads / spread).nan_to_num(0).clamp(-1, 1).where(is_distinct, -1)


def _groups(scores: torch.Tensor, named: torch.Tensor, count: int, spread: torch.Tensor) -> torch.Tensor:
    """The named ones win near ties. Any other that barely wins is left out, as the volunteer's may have."""
    slack, is_named = NEAR_TIE * spread, torch.zeros_like(scores, dtype=torch.bool).scatter(1, named, True)
    values, order = (scores + slack * is_named).topk(count + 1)
    is_kept = is_named.gather(1, order) | (values > values[:, -1:] + slack)
    return order.where(is_kept, order.gather(1, is_kept.byte().argmax(1, keepdim=True)))[:, :count]
