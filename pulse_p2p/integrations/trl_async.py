"""TRL's `AsyncGRPOTrainer`, with a swarm in place of its vLLM server.

TRL has no hook for this, so the overrides below are of private methods, and hold for one release.
"""

from typing import Any
from unittest import mock

from pulse_p2p.integrations.trl_settings import check_release

check_release()  # first, since an older TRL lacks what is imported below

# ruff: noqa: E402
import trl
from trl.trainer import async_grpo_trainer as asynchronous

from pulse_p2p.engines.model_config import context_of
from pulse_p2p.errors import InputError
from pulse_p2p.nodes.trainer.publisher import Publisher

TRL_RELEASE = "1.20"


class _Loop(asynchronous.AsyncRolloutLoop):
    """Runs in a process of its own, and reaches the swarm through the publisher's API."""

    async def _check_sampling_replay(self) -> None:
        self.sampling_replay = False  # volunteers report log-probabilities over the whole vocabulary

    async def _init_kv_cap(self) -> None:
        """TRL fits its load to vLLM's cache. A swarm queues what it has no room for."""

    async def _control_loop(self, stop_event: Any) -> None:
        """Likewise."""

    async def _post(self, path: str, payload: dict[str, Any], *more: Any, **named: Any) -> Any:
        as_with_vllm = {"scale_logprobs": True, "span_versions": True}
        return await super()._post(path, payload | as_with_vllm, *more, **named)


class PulseAsyncGRPOTrainer(asynchronous.AsyncGRPOTrainer):
    """Takes a `Publisher` with an `api`, beside TRL's own arguments. Make both on every rank."""

    loop_cls = _Loop

    def __init__(self, *given: Any, publisher: Publisher, args: Any, **named: Any) -> None:
        if not trl.__version__.startswith(f"{TRL_RELEASE}."):
            raise InputError(
                f"This needs TRL {TRL_RELEASE}, not {trl.__version__}. Install trl=={TRL_RELEASE}.*"
            )
        if publisher.is_sender and (not publisher.api or publisher.options.api_key):
            raise InputError(
                "TRL generates over HTTP, and sends no key. Use Publisher(api=0), without api_key."
            )
        self.publisher, args.vllm_server_base_url = publisher, publisher.api or ""
        with mock.patch.object(asynchronous, "WeightTransferClient", return_value=None):  # it needs vLLM
            super().__init__(*given, args=args, **named)
        if args.token_budget is None:  # TRL would ask the API, before the first version is there
            args.token_budget = context_of(self.model.config.get_text_config())
        if publisher.is_sender:
            publisher.use_tokenizer(self.processing_class)
            publisher.print_invite()

    def _init_lora_sync(self, model: Any) -> bool:
        return False  # an adapter is published with its model

    def _sync_weight(self) -> None:
        # From here on, the API gives a new request this step's weights.
        self.publisher.publish(self.model, self.state.global_step)
        if self.accelerator.is_main_process:
            self.model_version += 1
            self.rollout_worker.update_model_version(self.model_version)
