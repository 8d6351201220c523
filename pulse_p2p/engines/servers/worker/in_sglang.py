"""Custom weight loaders. SGLang calls them on every rank; the tensors that it passes are not used."""

import math
from typing import Any
from unittest import mock

import torch

from . import job

_copy = torch.Tensor.copy_


def update(model: Any, _: object) -> None:
    """The model's loader gets whole tensors that are NaN where nothing changed, and fuses and shards them."""

    def load(patches: list[job.Patch]) -> None:
        tensors = [(patch.name, _spread(patch)) for patch in patches]
        # A torch function mode would not reach the threads that some loaders start.
        with mock.patch.object(torch.Tensor, "copy_", _copy_changes):
            model.load_weights(tensors)

    job.run(load, torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu"))


def raw_logprobs(_model: Any, _: object) -> None:
    _set_raw(True)


def scaled_logprobs(_model: Any, _: object) -> None:
    _set_raw(False)


def _set_raw(is_raw: bool) -> None:
    with job.reporting():
        from sglang.srt.layers import sampler

        sampler.SGLANG_RETURN_ORIGINAL_LOGPROB = is_raw


def _spread(patch: job.Patch) -> torch.Tensor:
    whole = patch.values.new_full(patch.shape, math.nan)
    whole.view(-1)[patch.indices.long()] = patch.values
    return whole


def _copy_changes(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> torch.Tensor:
    source = source.to(target.device)
    return _copy(target, source.to(target.dtype).where(~source.isnan(), target), non_blocking)


def draw_by_token(_model: Any, _tensors: object) -> None:
    """With truncation, SGLang gives noise to ranks instead of tokens, and no auditor can repeat the ranks."""
    from sglang.srt.layers import sampler

    def draw(
        probs: Any, top_ks: Any, top_ps: Any, _min_ps: Any, _: Any, seeds: Any, positions: Any, **__: Any
    ) -> Any:
        ranked, order = probs.sort(dim=-1, descending=True)
        last = ranked.gather(1, top_ks.long().clamp(1, probs.shape[1])[:, None] - 1)
        ranked = ranked.masked_fill(ranked < last, 0)
        before, share = ranked.cumsum(-1) - ranked, top_ps[:, None]
        is_cut = (before > 0) & (share < 1) & (before >= share * ranked.sum(-1, keepdim=True))
        kept = torch.zeros_like(probs).scatter(1, order, ranked.masked_fill(is_cut, 0))
        return sampler.sampling_from_probs_torch(kept, seeds, positions)

    with job.reporting():
        sampler.top_k_top_p_min_p_sampling_from_probs_torch = draw
