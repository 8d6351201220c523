"""Has TRL's `GRPOTrainer` learn from volunteers' rollouts.

swarm = PulseCallback(home="trainer-home")
GRPOTrainer(..., callbacks=[swarm], rollout_func=swarm.rollout_func).train()
"""

import os
import time
from collections import Counter
from concurrent.futures import Future
from functools import partial
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerCallback

from pulse_p2p.checkpoints.model_files import files_from
from pulse_p2p.errors import InputError
from pulse_p2p.integrations import ranks
from pulse_p2p.nodes.publisher import Publisher
from pulse_p2p.records.work import derive_seed
from pulse_p2p.rollouts.interface import Rollout, check_fixed

# Settings of `GRPOConfig` that volunteers do not follow, with the value that switches each off.
_UNSUPPORTED = {"min_p": 0, "repetition_penalty": 1, "generation_kwargs": {}}
_TRL_GAP = "sampling/sampling_logp_difference/mean"


class PulseCallback(TrainerCallback):
    """Publishes the model after each step. Further options go to `Publisher`.

    `max_staleness` lets rollouts come from that many versions back, and with `span_versions` they go on
    across updates. `timeout` bounds the wait for one step's, and `batch_size` fixes their batches.
    Make one on every rank.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        listen: str | None = None,
        dtype: torch.dtype | str | None = torch.bfloat16,
        *,
        max_staleness: int | None = None,
        span_versions: bool = False,
        timeout: float | None = 3600.0,
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        check_fixed(span_versions, batch_size)
        self.publisher = Publisher(home, listen, "keep" if dtype is None else dtype, **options)
        self._settings: dict[str, Any] = {
            "max_staleness": max_staleness,
            "span_versions": span_versions,
            "timeout": timeout,
            "batch_size": batch_size,
        }
        self._at: int | None = None  # the trainer's `global_step` when it last published
        self._step = 0  # that those weights are from; an earlier one once the best model has been loaded
        self._may_differ = False  # outside `train`, the user can change the weights unseen
        self._calls = Counter[str]()  # for rollouts, at that step

    @property
    def invite(self) -> str:
        return self.publisher.invite

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._publish(given["model"], state, state.global_step, given.get("processing_class"))

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._publish(given["model"], state, state.global_step, given.get("processing_class"))

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if args.load_best_model_at_end and state.best_model_checkpoint:
            step = state.best_global_step or state.global_step
            self._publish(given["model"], state, step, given.get("processing_class"))
        self._may_differ = True

    def on_evaluate(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._may_differ = True

    def on_predict(self, args: Any, state: Any, control: Any, *_: Any, **given: Any) -> None:
        self._may_differ = True

    def rollout_func(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """Reward functions also get each rollout's `policy_version`, `token_versions` and `volunteer`."""
        _check(trainer)
        self._attach(trainer)
        state, mode = trainer.state, _mode(trainer)
        if self._at != state.global_step:
            self._publish(trainer.model, state, state.global_step, trainer.processing_class)
        elif self._may_differ and not trainer.is_in_train:
            self._publish(trainer.model, state, self._step, trainer.processing_class)
        self._calls[mode] += 1
        asked, own = ranks.gather(_encode(prompts, trainer))
        began = time.monotonic()
        rollouts = ranks.broadcast_outcome(partial(self._submit, asked, trainer), self.publisher.rank)
        figures = self._figures(rollouts, time.monotonic() - began) if self.publisher.is_sender else None
        for name, value in ranks.broadcast(figures, self.publisher.rank).items():
            trainer._metrics[mode][f"swarm/{name}"].append(value)
        return {
            "prompt_ids": [rollout.prompt_ids for rollout in rollouts[own]],
            "completion_ids": [rollout.token_ids for rollout in rollouts[own]],
            "logprobs": [rollout.logprobs for rollout in rollouts[own]],
            "policy_version": [rollout.version for rollout in rollouts[own]],
            "token_versions": [rollout.token_versions for rollout in rollouts[own]],
            "volunteer": [rollout.volunteer for rollout in rollouts[own]],
        }

    def close(self) -> None:
        """Until this, or the end of the process, the swarm keeps its trainer."""
        self.publisher.close()

    def _attach(self, trainer: Any) -> None:
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        if not isinstance(trainer.compute_loss, _WeightedLoss):
            trainer.compute_loss = _WeightedLoss(trainer)

    def _publish(self, model: Any, state: Any, step: int, tokenizer: Any) -> None:
        if self._at is None and self.publisher.is_sender:
            print(f"Volunteers join with: pulse serve {self.invite}", flush=True)
            if tokenizer is not None:
                vetter = self.publisher.sender.vetter
                vetter.given = files_from(tokenizer) | vetter.given
        self.publisher.publish(model, step)
        self._at, self._step, self._may_differ = state.global_step, step, False
        self._calls.clear()

    def _submit(self, prompts: list[list[int]], trainer: Any) -> Future[list[Rollout]]:
        args, mode = trainer.args, _mode(trainer)
        # An evaluation takes no stale rollouts. It has its own seeds, since a resumed run does not repeat it.
        is_eval = mode == "eval"
        settings: dict[str, Any] = self._settings | ({"max_staleness": None} if is_eval else {})
        return self.publisher.submit(
            prompts,
            max_tokens=args.max_completion_length,
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k or 0,
            seed=derive_seed(args.seed, trainer.state.global_step, self._calls[mode], *[0] * is_eval),
            stop_token_ids=[token for token in trainer.eos_token_ids if token is not None],
            scale_logprobs=True,
            **settings,
        )

    def _figures(self, rollouts: list[Rollout], seconds: float) -> dict[str, float]:
        return {
            "volunteers": sum(each.connected and not each.set_aside for each in self.publisher.volunteers),
            "seconds_waited": seconds,
            "staleness": fmean(self._step - (rollout.step or 0) for rollout in rollouts),
            "patch_bytes": self.publisher.sender.patch_bytes,
        }


class _WeightedLoss:
    """TRL weights its loss by the sampler's log-probabilities only while `use_vllm` is set.

    Anywhere else, that would make it look for a vLLM of its own.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._compute = trainer, trainer.compute_loss

    def __call__(self, model: Any, inputs: dict[str, Any], *more: Any, **named: Any) -> Any:
        trainer = self._trainer
        trainer.use_vllm = "sampling_per_token_logps" in inputs
        try:
            loss = self._compute(model, inputs, *more, **named)
        finally:
            trainer.use_vllm = False
        metrics = trainer._metrics[_mode(trainer)]
        if gaps := metrics.get(_TRL_GAP):
            metrics["swarm/logprob_gap"].append(gaps[-1])
        return loss


def _mode(trainer: Any) -> str:
    return "train" if trainer.model.training else "eval"


def _check(trainer: Any) -> None:
    args = trainer.args
    for key, off in _UNSUPPORTED.items():
        if getattr(args, key, None) not in (None, off):
            raise InputError(f"Volunteers do not sample with {key}. Leave it out of the GRPOConfig.")
    if getattr(trainer, "tools", None) or args.use_vllm:
        raise InputError("Rollouts from a swarm cannot be combined with tools or with use_vllm.")
    is_by_sequence = (
        args.vllm_importance_sampling_correction and "sequence" in args.vllm_importance_sampling_mode
    )
    if args.loss_type == "vespo" and is_by_sequence:  # as TRL itself demands with vLLM
        raise InputError(
            "The vespo loss needs vllm_importance_sampling_mode='token_truncate' or 'token_mask'."
        )


def _encode(prompts: list[Any], trainer: Any) -> list[list[int]]:
    """By TRL's own code, so that the trainer's template, its arguments and a processor's habits all hold."""
    contents = [
        message.get("content") for prompt in prompts if not isinstance(prompt, str) for message in prompt
    ]
    if any(
        part.get("type") != "text" for content in contents if isinstance(content, list) for part in content
    ):
        raise InputError("Volunteers take text alone, and this prompt has images or sound.")
    return trainer._tokenize_prompts(prompts)[0]
