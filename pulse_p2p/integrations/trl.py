"""Has TRL's `GRPOTrainer` learn from volunteers' rollouts.

swarm = PulseCallback(home="trainer-home")
GRPOTrainer(..., callbacks=[swarm], rollout_func=swarm.rollout_func).train()
"""

import os
from typing import Any

import torch
import torch.distributed as dist
from transformers import TrainerCallback

from pulse_p2p.errors import InputError, PulseError
from pulse_p2p.records.work import derive_seed
from pulse_p2p.roles.publisher import Publisher
from pulse_p2p.roles.rollouts import Rollout
from pulse_p2p.weights.model_files import files_from

# Settings of `GRPOConfig` that volunteers do not follow, with the value that switches each off.
_UNSUPPORTED = {"min_p": 0, "repetition_penalty": 1, "generation_kwargs": {}}


class PulseCallback(TrainerCallback):
    """Publishes the model after each step. Further options go to `Publisher`.

    `max_staleness` lets rollouts come from that many versions back, `timeout` bounds the wait for one step's,
    and `batch_size` fixes their batches. Make one on every rank.
    """

    def __init__(
        self,
        home: str | os.PathLike[str] | None = None,
        listen: str | None = None,
        dtype: torch.dtype | None = torch.bfloat16,
        *,
        max_staleness: int | None = None,
        timeout: float | None = 3600.0,
        batch_size: int | None = None,
        **options: Any,
    ) -> None:
        self.publisher = Publisher(home, listen, dtype, **options)
        self._settings = {"max_staleness": max_staleness, "timeout": timeout, "batch_size": batch_size}
        self._step: int | None = None  # the last that was published
        self._calls = 0  # for rollouts, at that step

    @property
    def invite(self) -> str:
        return self.publisher.invite

    def on_train_begin(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        if self.publisher.is_sender:
            print(f"Volunteers join with: pulse serve {self.invite}", flush=True)
        self._publish(given["model"], state.global_step, given.get("processing_class"))

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        self._publish(given["model"], state.global_step, given.get("processing_class"))

    def rollout_func(self, prompts: list[Any], trainer: Any) -> dict[str, list[Any]]:
        """Reward functions also get each rollout's `policy_version` and `volunteer`."""
        _check(trainer)
        if self._step != trainer.state.global_step:  # for `evaluate`, or if this is not among the callbacks
            self._publish(trainer.model, trainer.state.global_step, trainer.processing_class)
        self._calls += 1
        rollouts = self._on_sender([_encode(prompt, trainer) for prompt in prompts], trainer)
        return {
            "prompt_ids": [rollout.prompt_ids for rollout in rollouts],
            "completion_ids": [rollout.token_ids for rollout in rollouts],
            "logprobs": [rollout.logprobs for rollout in rollouts],
            "policy_version": [rollout.version for rollout in rollouts],
            "volunteer": [rollout.volunteer for rollout in rollouts],
        }

    def close(self) -> None:
        """Until this, or the end of the process, the swarm keeps its trainer."""
        self.publisher.close()

    def _publish(self, model: Any, step: int, tokenizer: Any) -> None:
        if self._step is None and self.publisher.is_sender and tokenizer is not None:
            sender = self.publisher.sender
            sender.given_files = files_from(tokenizer) | sender.given_files
        self.publisher.publish(model, step)
        self._step, self._calls = step, 0

    def _on_sender(self, prompts: list[list[int]], trainer: Any) -> list[Rollout]:
        """Every rank has prompts, and one is in the swarm. It shares its failure, so that none hangs."""
        if not (dist.is_available() and dist.is_initialized()):
            return self._generate(prompts, trainer)
        asked: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(asked, prompts)
        outcome: list[Any] = [None]
        if self.publisher.is_sender:
            try:
                outcome = [self._generate([prompt for own in asked for prompt in own], trainer)]
            except PulseError as error:
                outcome = [error]
        dist.broadcast_object_list(outcome, self.publisher.rank)
        if isinstance(outcome[0], PulseError):
            raise outcome[0]
        first = sum(map(len, asked[: dist.get_rank()]))
        return outcome[0][first : first + len(prompts)]

    def _generate(self, prompts: list[list[int]], trainer: Any) -> list[Rollout]:
        args = trainer.args
        return self.publisher.generate(
            prompts,
            max_tokens=args.max_completion_length,
            temperature=args.temperature,
            top_p=args.top_p,
            top_k=args.top_k or 0,
            seed=derive_seed(args.seed, trainer.state.global_step, self._calls),
            stop_token_ids=[token for token in trainer.eos_token_ids if token is not None],
            scale_logprobs=True,
            **self._settings,
        )


def _check(trainer: Any) -> None:
    for key, off in _UNSUPPORTED.items():
        if getattr(trainer.args, key, None) not in (None, off):
            raise InputError(f"Volunteers do not sample with {key}. Leave it out of the GRPOConfig.")
    if getattr(trainer, "tools", None) or getattr(trainer.args, "use_vllm", False):
        raise InputError("Rollouts from a swarm cannot be combined with tools or with use_vllm.")


def _encode(prompt: Any, trainer: Any) -> list[int]:
    """As TRL would, so that the trainer's own template and its arguments hold."""
    tokenizer = trainer.processing_class
    if isinstance(prompt, str):
        return tokenizer(text=prompt)["input_ids"]
    parts = [
        part for message in prompt if isinstance(message["content"], list) for part in message["content"]
    ]
    if any(part.get("type") != "text" for part in parts):
        raise InputError("Volunteers take text alone, and this prompt has images or sound.")
    return tokenizer.apply_chat_template(
        prompt,
        chat_template=trainer.chat_template,
        add_generation_prompt=True,
        return_dict=False,
        **trainer.chat_template_kwargs,
    )
