"""On the publishing rank: carries requests from the desk to the swarm, and their rollouts back."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

import ray

from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.errors import InputError
from pulse_p2p.integrations.logs import SwarmLog
from pulse_p2p.integrations.verl.settings import Options
from pulse_p2p.nodes.trainer.publisher import Publisher
from pulse_p2p.rollouts.rollout import Rollout


class Courier:
    """It begins once there is a config, which comes with the first step."""

    def __init__(
        self, publisher: Publisher, desk: Any, options: Options, step_of: Callable[[int], int]
    ) -> None:
        self._publisher, self._desk, self._options, self._step_of = publisher, desk, options, step_of
        self._model, self.log = ModelConfig(publisher.files), SwarmLog(publisher)
        self.is_validating = self.is_closed = False
        threading.Thread(target=self._run, name="pulse-courier", daemon=True).start()

    def _run(self) -> None:
        with suppress(ray.exceptions.RayActorError):  # the desk goes with the trainer
            while True:
                for number, request in self._desk.collect.remote().future().result():
                    finish = partial(self._finish, number, is_logged=not self.is_validating)
                    try:
                        self._submit(request).add_done_callback(finish)
                    except Exception as error:  # noqa: BLE001 - without this thread, verl would wait for ever
                        self._desk.fail.remote(error)
                        self._answer(number, error)

    def _submit(self, request: dict[str, Any]) -> Future[list[Rollout]]:
        """It raises what no other prompt would avoid, and leaves a prompt's own errors to the future."""
        if request["routed_experts"] and not self._model.mixture:
            raise InputError(
                "This model has no routed experts to return. Set rollout.enable_rollout_routing_replay=False."
            )
        room = self._model.context - len(request["prompts"])  # as on vLLM, a rollout ends with the context
        request["max_tokens"] = max(min(request["max_tokens"], room), 1)
        return self._publisher.submit(
            **request,
            max_staleness=None if self.is_validating else self._options.max_staleness,
            span_versions=self._options.span_versions,
            timeout=None,  # verl would train on without that rollout
        )

    def _finish(self, number: int, done: Future[list[Rollout]], *, is_logged: bool) -> None:
        if self.is_closed:
            return
        error = done.exception()
        if is_logged and not error:
            self.log.add(done.result())
        self._answer(number, error or self._output(done.result()[0]))

    def _answer(self, number: int, outcome: object) -> None:
        if not self.is_closed:  # or verl would log an error for each rollout that it no longer needs
            self._desk.answer.remote(number, outcome)

    def _output(self, rollout: Rollout) -> dict[str, Any]:
        """The fields of verl's `TokenOutput`."""
        newest = self._step_of(rollout.token_versions[-1])
        steps = {"global_steps": newest, "min_global_steps": rollout.step, "max_global_steps": newest}
        origin = {"policy_version": rollout.version, "volunteer": rollout.volunteer, "rollout_id": rollout.id}
        return {
            "token_ids": rollout.token_ids,
            "log_probs": rollout.logprobs,
            "routed_experts": rollout.routed_experts,
            "extra_fields": steps | origin,
        }
