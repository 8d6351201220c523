"""verl's actor, on each rank, with a publisher where it would update an engine."""

import tempfile
from contextlib import ExitStack
from dataclasses import fields
from typing import Any

import torch
from verl.single_controller.base.decorator import Dispatch, register
from verl.utils.device import get_torch_device
from verl.workers.engine_workers import ActorRolloutRefWorker

from pulse_p2p.checkpoints.tensors import TORCH_DTYPES
from pulse_p2p.errors import InputError
from pulse_p2p.integrations.verl.courier import Courier
from pulse_p2p.integrations.verl.settings import Options
from pulse_p2p.nodes.trainer.options import KEEP, PublisherOptions
from pulse_p2p.nodes.trainer.publisher import Publisher

_on_each_rank = register(dispatch_mode=Dispatch.ONE_TO_ALL)
_started_on_each_rank = register(dispatch_mode=Dispatch.ONE_TO_ALL, blocking=False)


class PublishingActor(ActorRolloutRefWorker):
    @_on_each_rank
    def open_swarm(self, options: Options, desk: Any) -> None:
        self._options, self._desk, self._waiting = options, desk, ExitStack()
        self._courier: Courier | None = None
        self._step, self._steps = 0, dict[int, int]()  # the last one, and that of each version
        given = {each.name: getattr(options, each.name) for each in fields(PublisherOptions)}
        model = self.actor.model_config  # with verl's overrides, which the model's folder lacks
        with tempfile.TemporaryDirectory() as folder:
            model.hf_config.save_pretrained(folder)
            if model.generation_config:  # its own `save_pretrained` refuses some that load
                model.generation_config.to_json_file(f"{folder}/generation_config.json")
            given.update(files=folder, on_event=self._note)
            self._publisher = Publisher(**given)
        if self._publisher.is_sender:
            self._publisher.use_tokenizer(model.tokenizer)
            self._publisher.print_invite()

    @_started_on_each_rank
    async def update_weights(self, global_steps: int, mode: str = "") -> None:
        self._step = global_steps
        # Each rank of FSDP2 compares its own shard, and an adapter travels beside its base.
        if self.config.actor.strategy == "fsdp2" and not self.actor.model_config.lora.get("merge"):
            get_torch_device().synchronize()  # verl offloads weights to the host without waiting
            self._publisher.publish(self.actor.engine.module, global_steps)
        elif weights := self._gathered():
            self._publisher.publish(weights, global_steps)
        if self._publisher.is_sender and not self._courier:
            self._courier = Courier(self._publisher, self._desk, self._options, self._step_of)

    @_on_each_rank
    def begin_wait(self, *, is_validation: bool) -> None:
        if self._courier:
            self._courier.is_validating = is_validation
            self._waiting.enter_context(self._publisher.idle())

    @_on_each_rank
    def end_wait(self) -> None:
        if self._courier:
            self._courier.is_validating = False
            self._waiting.close()

    @_on_each_rank
    def swarm_metrics(self) -> dict[str, float]:
        figures = self._courier.log.take() if self._courier else {}
        return {f"swarm/{name}": value for name, value in figures.items()}

    @_started_on_each_rank
    def close_swarm(self, *, is_finished: bool) -> None:
        if self._courier:
            self._courier.is_closed = True
        self._waiting.close()
        if is_finished:
            self._publisher.finish()
        self._publisher.close() if is_finished else self._publisher.close(0)

    def _gathered(self) -> dict[str, torch.Tensor]:
        """The whole model on the sender's host, and nothing on the other ranks, which must gather too."""
        engine, dtype = self.actor.engine, TORCH_DTYPES.get(self._options.cast or KEEP)
        tensors, adapter = engine.get_per_tensor_param(base_sync_done=True)
        if adapter is not None:
            raise InputError(
                f"With the strategy {self.config.actor.strategy}, an adapter cannot be published by itself."
                " Set actor_rollout_ref.actor.strategy=fsdp2, or actor_rollout_ref.model.lora.merge=True."
            )
        weights = {}
        for name, tensor in tensors:
            if self._publisher.is_sender:  # matrices are cast at once, which halves the copy
                is_matrix = tensor.ndim > 1 and tensor.dtype == torch.float32
                weights[name] = tensor.detach().to("cpu", dtype if is_matrix else None, copy=True)
        if engine.is_param_offload_enabled:
            engine.to("cpu", model=True, optimizer=False, grad=False)
        return weights

    def _note(self, event: dict[str, Any]) -> None:
        if event["event"] == "published":
            self._steps[event["version"]] = event["step"]

    def _step_of(self, version: int) -> int:
        return self._steps.get(version, self._step)  # its event may be on the way
