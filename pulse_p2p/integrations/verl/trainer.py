"""Two modes for verl's trainer, `pulse` and `pulse_async`, in which a swarm is the only engine.

verl imports this module in each of its processes, so the rest of the plug-in is imported only when used.
"""

from typing import Any, ClassVar

import ray
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1.trainer_base import PPOTrainer, register_trainer
from verl.trainer.ppo.v1.trainer_colocate_async import PPOTrainerColocateAsync
from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync
from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplica, RolloutReplicaRegistry

from pulse_p2p.errors import InputError

_CLOSING_SECONDS = 30


def _as_engine(**_: object) -> None:
    """What verl's own modes get when they ask for the engine `pulse`."""
    raise InputError(
        "rollout.name=pulse needs trainer.v1.trainer_mode=pulse or pulse_async, and trainer.use_v1=True."
    )


_ROLLOUT_REGISTRY["pulse", "async"] = f"{__name__}.{_as_engine.__name__}"


class _OnSwarm(PPOTrainer):
    like: ClassVar[str]  # the mode of verl's own that it is in all else
    _enable_hybrid_replicas = False  # so verl starts no engine

    def __init__(self, config: Any) -> None:
        from pulse_p2p.integrations.verl import settings

        config.trainer.v1.trainer_mode, rollout = self.like, config.actor_rollout_ref.rollout
        # Even for no engines, verl wants a kind and a count of machines. It reserves nothing by them.
        RolloutReplicaRegistry.register(settings.NAME, lambda: RolloutReplica)
        rollout.name, rollout.nnodes = settings.NAME, 1
        self._options = settings.options(config, span_versions=self.like != "sync")
        super().__init__(config)

    def _init_resource_pool_mgr(self) -> None:
        from pulse_p2p.integrations.verl.actor import PublishingActor

        super()._init_resource_pool_mgr()
        self.role_worker_mapping[Role.Actor] = ray.remote(PublishingActor)

    def on_init_end(self) -> None:
        from pulse_p2p.integrations.verl.desk import open_desk

        self._desk = open_desk()
        self.actor_rollout_wg.open_swarm(self._options, self._desk)
        super().on_init_end()

    def get_llm_client(self) -> Any:
        from pulse_p2p.integrations.verl.client import SwarmClient

        return SwarmClient(self.config, self._desk)

    def fit(self, agent_loop_manager: Any) -> None:
        try:
            super().fit(agent_loop_manager)
        except BaseException:  # the ranks may be stuck, and the first error is the one to see
            ray.wait(self.actor_rollout_wg.close_swarm(is_finished=False)[:1], timeout=_CLOSING_SECONDS)
            self._raise_failure()  # verl's own error would only say that a batch is empty
            raise
        ray.get(self.actor_rollout_wg.close_swarm(is_finished=True))

    def on_sample_begin(self) -> None:
        self.actor_rollout_wg.begin_wait(is_validation=False)

    def on_sample_end(self) -> None:
        self.actor_rollout_wg.end_wait()
        self._raise_failure()

    def on_validate_begin(self) -> None:
        self.actor_rollout_wg.begin_wait(is_validation=True)

    on_validate_end = on_sample_end

    def on_step_end(self) -> None:
        self._pending_sync_metrics = self.actor_rollout_wg.swarm_metrics()[0]
        super().on_step_end()

    def _add_prompts_to_generate(self, num_prompts: int) -> int:
        """In place of those whose rollouts have failed."""
        self._raise_failure()
        return super()._add_prompts_to_generate(num_prompts)

    def _raise_failure(self) -> None:
        if error := ray.get(self._desk.failure.remote()):
            raise error from None


@register_trainer("pulse")
class SwarmTrainer(_OnSwarm, PPOTrainerSync):
    like = "sync"


@register_trainer("pulse_async")
class AsyncSwarmTrainer(_OnSwarm, PPOTrainerColocateAsync):
    """verl would abort the rollouts at each step, and begin them again. Here they go on across updates."""

    like = "colocate_async"
