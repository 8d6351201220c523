"""For OpenRLHF's `--train.agent_func_path`. SWARM_REWARD is what `--reward.remote_url` would be."""

import os
from types import SimpleNamespace
from typing import Any

import swarm
from openrlhf.utils.agent import SingleTurnAgentExecutor

_SETTINGS = "max_tokens", "min_tokens", "temperature", "top_k", "top_p"


class Engine:
    """Answers in the shape of vLLM's output."""

    async def generate(self, prompt: list[int], sampling: Any, multi_modal_data: Any = None) -> Any:
        if multi_modal_data:
            raise ValueError("Volunteers take text alone.")
        done = await swarm.complete(prompt, **{name: getattr(sampling, name) for name in _SETTINGS})
        pairs = zip(done.token_ids, done.logprobs, strict=True)
        logprobs = [{token: SimpleNamespace(logprob=logprob)} for token, logprob in pairs]
        return SimpleNamespace(outputs=[SimpleNamespace(**done._asdict() | {"logprobs": logprobs})])


class AgentExecutor(SingleTurnAgentExecutor):
    def __init__(self) -> None:
        super().__init__(os.environ["SWARM_REWARD"])

    async def execute(self, **given: Any) -> Any:
        return await super().execute(**given | {"llm_engine": Engine()})
