"""Reads verl's config, and refuses what would make training on a swarm go wrong without a word."""

from dataclasses import fields
from typing import Any

from omegaconf import OmegaConf

from pulse_p2p.errors import InputError
from pulse_p2p.nodes.trainer.options import PublisherOptions
from pulse_p2p.text import plain

NAME = "pulse"
_FROM_VERL = {"files", "on_event", "rank", "source"}


class Options(PublisherOptions):
    span_versions: bool = False


def options(config: Any, *, span_versions: bool) -> Options:
    rollout = config.actor_rollout_ref.rollout
    _check_sampling(rollout, config.algorithm.rollout_correction)
    given: Any = OmegaConf.to_container(rollout.engine_kwargs.get(NAME) or OmegaConf.create(), resolve=True)
    known = {each.name for each in fields(Options)} - _FROM_VERL
    if unknown := min(given.keys() - known, default=None):
        raise InputError(
            f"rollout.engine_kwargs.{NAME} takes no {plain(unknown, 60)}."
            f" It takes {', '.join(sorted(known))}."
        )
    return Options(**{"dtype": rollout.dtype, "span_versions": span_versions} | given)


def _check_sampling(rollout: Any, correction: Any) -> None:
    if rollout.full_determinism:
        raise InputError("A swarm's rollouts do not repeat exactly. Set rollout.full_determinism=False.")
    is_weighted = correction.rollout_is or correction.rollout_rs or correction.bypass_mode
    reshaping = {"top_p": rollout.top_p < 1, "top_k": rollout.top_k > 0}
    name = next((name for name, is_set in reshaping.items() if is_set), None)
    if name and is_weighted and rollout.logprobs_mode != "raw_logprobs":
        raise InputError(
            f"With rollout.{name}, tokens are not drawn by the log-probabilities that volunteers report, so"
            " algorithm.rollout_correction would weight them wrongly. Leave out one or the other."
        )
