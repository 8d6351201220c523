"""Custom weight loaders. SGLang calls them on every rank; the tensors that it passes are not used."""

from functools import partial
from typing import Any

import torch

from . import job


def update(model: Any, _: object) -> None:
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    job.run(job.FOLDER, partial(job.write, model), device)


def raw_logprobs(_model: Any, _: object) -> None:
    _set_raw(True)


def scaled_logprobs(_model: Any, _: object) -> None:
    _set_raw(False)


def _set_raw(is_raw: bool) -> None:
    with job.reporting(job.FOLDER):
        from sglang.srt.layers import sampler

        sampler.SGLANG_RETURN_ORIGINAL_LOGPROB = is_raw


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

    with job.reporting(job.FOLDER):
        sampler.top_k_top_p_min_p_sampling_from_probs_torch = draw
