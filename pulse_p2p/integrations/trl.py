"""Has TRL's `GRPOTrainer` learn from volunteers' rollouts.

swarm = PulseCallback(home="trainer-home")
GRPOTrainer(..., callbacks=[swarm], rollout_func=swarm.rollout_func).train()
"""

import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import field, fields
from functools import partial
from statistics import fmean
from typing import Any

import torch
from transformers import TrainerCallback

from pulse_p2p.checkpoints import rotary
from pulse_p2p.checkpoints.tensors import TORCH_DTYPES
from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.errors import InputError
from pulse_p2p.integrations import ranks, trl_settings
from pulse_p2p.integrations.logs import SwarmLog
from pulse_p2p.nodes.groups import takes
from pulse_p2p.nodes.trainer.options import INT8, KEEP, PublisherOptions
from pulse_p2p.nodes.trainer.publisher import Publisher
from pulse_p2p.records.work import derive_seed
from pulse_p2p.rollouts.arguments import check_fixed
from pulse_p2p.rollouts.rollout import Rollout

_FROM_TRL = {
    "swarm/logprob_gap": "sampling/sampling_logp_difference/mean",
    "swarm/importance_weight": "sampling/importance_sampling_ratio/mean",
}


class _CallbackOptions(PublisherOptions):
    dtype: torch.dtype | str | None = field(default=torch.bfloat16, kw_only=False)
    span_versions: bool = False
    timeout: float | None = 3600.0
    batch_size: int | None = None
    importance_sampling: str | None = None
    rollouts: bool = True


class PulseCallback(TrainerCallback):
    """Publishes the model after each step. Further options go to `Publisher`.

    `max_staleness` lets rollouts come from that many versions back, and with `span_versions` they go on
    across updates. `timeout` bounds the wait for one step's, and `batch_size` fixes their batches.
    `importance_sampling` is one of TRL's modes, and by default weights each token. With `rollouts=False`,
    it only publishes. Make one on every rank.
    """

    @takes(_CallbackOptions)
    def __init__(self, options: _CallbackOptions) -> None:
        trl_settings.check_release()
        if options.importance_sampling not in (None, *trl_settings.MODES):
            raise InputError(f"importance_sampling must be one of {', '.join(trl_settings.MODES)}.")
        check_fixed(options.span_versions, options.batch_size)
        given = {each.name: getattr(options, each.name) for each in fields(PublisherOptions)}
        given["dtype"] = options.dtype or KEEP
        self.publisher = Publisher(**given)
        self._options, self._awaits_rollouts = options, options.rollouts
        self._at: int | None = None  # the trainer's `global_step` when it last published
        self._step = 0  # that those weights are from; an earlier one once the best model has been loaded
        self._may_differ = False  # outside `train`, the user can change the weights unseen
        self._calls = Counter[str]()  # for rollouts, at that step
        self._log = SwarmLog(self.publisher)

    @property
    def invite(self) -> str:
        return self.publisher.invite

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._publish(given["model"], state, state.global_step, given.get("processing_class"))

    def on_pre_optimizer_step(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        """A callback is not shown its trainer, so only now is it clear that this one generates by itself."""
        if self._awaits_rollouts and hasattr(args, "num_generations"):
            raise InputError(
                "The trainer generates by itself, while volunteers stand idle. Give it"
                " rollout_func=swarm.rollout_func. Only to publish, use PulseCallback(rollouts=False)."
            )

    on_substep_end = on_pre_optimizer_step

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
        """Reward functions also get `policy_version`, `token_versions`, `volunteer` and `rollout_id`."""
        self._awaits_rollouts = False
        trainer.vllm_importance_sampling_mode = trl_settings.weighting(
            trainer.args, self._options.importance_sampling
        )
        served = TORCH_DTYPES.get(self._options.cast or KEEP, trainer.model.dtype)
        is_cast = self._options.quantize == INT8 and served.itemsize > 2  # the grid is served in 16 bits
        trl_settings.check(trainer, torch.bfloat16 if is_cast else served)
        self._attach(trainer)
        state = trainer.state
        if self._at != state.global_step:
            self._publish(trainer.model, state, state.global_step, trainer.processing_class)
        elif self._may_differ and not trainer.is_in_train:
            self._publish(trainer.model, state, self._step, trainer.processing_class)
        rollouts = self._turn(_encode(prompts, trainer), trainer) or []
        return {
            "prompt_ids": [rollout.prompt_ids for rollout in rollouts],
            "completion_ids": [rollout.token_ids for rollout in rollouts],
            "logprobs": [rollout.logprobs for rollout in rollouts],
            "policy_version": [rollout.version for rollout in rollouts],
            "token_versions": [rollout.token_versions for rollout in rollouts],
            "rollout_id": [rollout.id for rollout in rollouts],
            "volunteer": [rollout.volunteer for rollout in rollouts],
        }

    def close(self) -> None:
        """Until this, or the end of the process, the swarm keeps its trainer."""
        self.publisher.close()

    def _attach(self, trainer: Any) -> None:
        if self not in trainer.callback_handler.callbacks:
            trainer.add_callback(self)
        if not isinstance(trainer.compute_loss, _WeightedLoss):
            trainer.compute_loss = _WeightedLoss(trainer)
            # `rollout_func` gets only an episode's first turn. TRL would draw the later ones itself.
            trainer._generate_single_turn = partial(self._later_turn, trainer)
            trainer._tool_call_loop = partial(self._tool_calls, trainer, trainer._tool_call_loop)

    def _turn(self, prompts: list[list[int]], trainer: Any) -> list[Rollout] | None:
        """Every rank calls it together. None if none of them had a prompt."""
        asked, own = ranks.gather(prompts)
        if not asked:
            return None
        mode, began, sender = _mode(trainer), time.monotonic(), self.publisher.rank
        self._calls[mode] += 1
        with self.publisher.idle():
            rollouts = ranks.broadcast_outcome(partial(self._submit, asked, trainer), sender)
        figures = self._figures(rollouts, time.monotonic() - began) if self.publisher.is_sender else None
        for name, value in ranks.broadcast(figures, sender).items():
            trainer._metrics[mode][f"swarm/{name}"].append(value)
        return rollouts[own]

    def _later_turn(
        self, trainer: Any, prompts: list[list[int]], images: Any, *_: Any, **given: Any
    ) -> tuple[Any, ...]:
        if any(images or ()) or given.get("has_tool_images"):
            raise InputError("Volunteers take text alone, and a tool has returned an image.")
        rollouts = self._turn(prompts, trainer) or []
        return [each.token_ids for each in rollouts], [each.logprobs for each in rollouts], None

    def _tool_calls(self, trainer: Any, loop: Any, *given: Any) -> Any:
        result = loop(*given)
        while self._turn([], trainer) is not None:  # other ranks' episodes go on
            pass
        return result

    def _publish(self, model: Any, state: Any, step: int, tokenizer: Any) -> None:
        if self._at is None and self.publisher.is_sender:
            self.publisher.print_invite()
            if tokenizer is not None:
                self.publisher.use_tokenizer(tokenizer)
        rotary.mend(model)  # on every rank, which `publish` cannot count on
        self.publisher.publish(model, step)
        self._at, self._step, self._may_differ = state.global_step, step, False
        self._calls.clear()

    def _submit(self, prompts: list[list[int]], trainer: Any) -> Future[list[Rollout]]:
        args, mode, options = trainer.args, _mode(trainer), self._options
        # An evaluation takes no stale rollouts. It has its own seeds, since a resumed run does not repeat it.
        is_eval = mode == "eval"
        most = args.max_completion_length
        if most:  # as on vLLM, a rollout ends with the context
            context = ModelConfig(self.publisher.files).context
            most = [max(min(most, context - len(prompt)), 1) for prompt in prompts]
        return self.publisher.submit(
            prompts,
            max_tokens=most,
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k or 0,
            min_p=args.min_p or 0.0,
            repetition_penalty=args.repetition_penalty,
            seed=derive_seed(args.seed, trainer.state.global_step, self._calls[mode], *[0] * is_eval),
            stop_token_ids=[token for token in trainer.eos_token_ids if token is not None],
            scale_logprobs=True,
            max_staleness=None if is_eval else options.max_staleness,
            span_versions=options.span_versions,
            timeout=options.timeout,
            batch_size=options.batch_size,
        )

    def _figures(self, rollouts: list[Rollout], seconds: float) -> dict[str, float]:
        self._log.add(rollouts)
        figures = self._log.take()
        return figures | {
            "seconds_waited": seconds,
            "queue": len(rollouts) * (figures["seconds/version"] + figures["seconds/place"]) / seconds,
            "staleness": fmean(self._step - (rollout.step or 0) for rollout in rollouts),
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
        for name, theirs in _FROM_TRL.items():
            if values := metrics.get(theirs):
                metrics[name].append(values[-1])
        return loss


def _mode(trainer: Any) -> str:
    return "train" if trainer.model.training else "eval"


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
