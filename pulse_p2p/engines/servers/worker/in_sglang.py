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
