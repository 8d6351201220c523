"""Refuses the releases and settings of TRL under which training on a swarm would go wrong without a word."""

import re
from importlib import metadata
from typing import Any

import torch

from pulse_p2p.errors import InputError
from pulse_p2p.text import plain

_OLDEST_TRL = 1, 20  # as the extra `trl` in pyproject.toml
MODES = ("token_truncate", "token_mask", "sequence_truncate", "sequence_mask")
_UNWEIGHTED = "To train without importance weights, set vllm_importance_sampling_correction=False."


def check_release() -> None:
    """TRL is often installed by itself, and then pip does not hold it to the extra's bound."""
    try:
        found = metadata.version("trl")
    except metadata.PackageNotFoundError:
        return
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < _OLDEST_TRL:
        oldest = ".".join(map(str, _OLDEST_TRL))
        raise InputError(
            f"pulse-p2p needs TRL {oldest} or later, and this is {plain(found)}."
            f" Run `pip install 'trl>={oldest}'`."
        )


def weighting(args: Any, chosen: str | None) -> str:
    """TRL's default weights a rollout by the product over its tokens, which rounding alone drives to 0."""
    if chosen or args.vllm_importance_sampling_mode != "sequence_mask":
        return chosen or args.vllm_importance_sampling_mode
    bounds = args.vllm_importance_sampling_clip_min, args.vllm_importance_sampling_clip_max
    return "token_mask" if bounds == (None, None) else "token_truncate"


def check(trainer: Any, served: torch.dtype) -> None:
    """`served` is the dtype that volunteers compute in."""
    args = trainer.args
    if args.generation_kwargs:
        raise InputError("Volunteers do not sample with generation_kwargs. Leave it out of the GRPOConfig.")
    if args.use_vllm:
        raise InputError("Rollouts from a swarm cannot be combined with use_vllm.")
    if not args.vllm_importance_sampling_correction:
        return
    if args.loss_type == "vespo" and "sequence" in trainer.vllm_importance_sampling_mode:  # as with vLLM
        raise InputError("The vespo loss needs importance weights for each token. Use 'token_truncate'.")
    own = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else trainer.model.dtype
    if served.itemsize == 2 and own != served:
        flag = "bf16" if served == torch.bfloat16 else "fp16"
        raise InputError(
            f"The trainer computes in {own} and volunteers in {served}, so they would drift apart until"
            f" learning stops. Set {flag}=True in the GRPOConfig, or give PulseCallback dtype={own}."
            f" {_UNWEIGHTED}"
        )
    reshaping = {
        "top_p": args.top_p < 1,
        "top_k": (args.top_k or 0) > 0,
        "min_p": bool(args.min_p),
        "repetition_penalty": args.repetition_penalty != 1,
    }
    if name := next((name for name, is_set in reshaping.items() if is_set), None):
        raise InputError(
            f"With {name}, tokens are not drawn by the log-probabilities that volunteers report, so the"
            f" importance weights would be wrong. Leave it out of the GRPOConfig. {_UNWEIGHTED}"
        )
