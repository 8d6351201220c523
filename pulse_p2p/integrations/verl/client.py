"""What verl's agent loops call for tokens, in place of the client of its own engines."""

import asyncio
from typing import Any

from verl.utils import normalize_token_ids
from verl.utils.rollout_trace import rollout_trace_op
from verl.workers.rollout.llm_server import LLMServerClient
from verl.workers.rollout.replica import TokenOutput

from pulse_p2p.errors import InputError
from pulse_p2p.limits import MAX_DESK_REQUESTS


class SwarmClient(LLMServerClient):
    """Each of verl's agent workers gets a copy."""

    def __init__(self, config: Any, desk: Any) -> None:
        super().__init__(config)
        self._desk, self._rollout = desk, config.actor_rollout_ref.rollout
        self._places = asyncio.Semaphore(MAX_DESK_REQUESTS // self._rollout.agent.num_workers)

    @rollout_trace_op
    async def generate(
        self, request_id: str, *, prompt_ids: Any, sampling_params: dict[str, Any], **more: Any
    ) -> TokenOutput:
        if any(more.get(kind) for kind in ("image_data", "video_data", "audio_data")):
            error = InputError("Volunteers take text alone. Remove the prompts that have images or sound.")
            await self._desk.fail.remote(error)
            raise error
        prompt, given, rollout = normalize_token_ids(prompt_ids), dict(sampling_params), self._rollout
        has_logprobs = given.pop("logprobs", False)
        rest = min(rollout.response_length, rollout.prompt_length + rollout.response_length - len(prompt))
        most = given.pop("max_tokens", given.pop("max_new_tokens", rest))
        if rollout.max_model_len:
            most = min(most, rollout.max_model_len - len(prompt))
        defaults = {
            "ignore_eos": rollout.ignore_eos,
            "scale_logprobs": rollout.logprobs_mode != "raw_logprobs",
            "routed_experts": rollout.enable_rollout_routing_replay,
        }
        async with self._places:
            outcome = await self._desk.ask.remote(defaults | given | {"prompts": prompt, "max_tokens": most})
        if isinstance(outcome, Exception):
            raise outcome
        return TokenOutput(**outcome | ({} if has_logprobs else {"log_probs": None}), stop_reason="completed")
