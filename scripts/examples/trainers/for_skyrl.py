"""Run it in place of `skyrl.train.entrypoints.main_base`, with the same arguments."""

import asyncio
import sys
from typing import Any

import ray
import swarm
from skyrl.train.entrypoints import main_base


class Engine:
    """Generates on the swarm, and leaves all else to SkyRL's own client."""

    def __init__(self, own: Any) -> None:
        self._own = own

    def __getattr__(self, name: str) -> Any:
        return getattr(self._own, name)

    async def generate(self, batch: dict[str, Any], model: str | None = None) -> dict[str, Any]:
        sampling = batch["sampling_params"] or {}
        done = await asyncio.gather(*(swarm.complete(each, **sampling) for each in batch["prompt_token_ids"]))
        has_logprobs = sampling.get("logprobs") is not None
        return {
            "responses": [each.text for each in done],
            "response_ids": [each.token_ids for each in done],
            "stop_reasons": [each.finish_reason for each in done],
            "response_logprobs": [each.logprobs for each in done] if has_logprobs else None,
        }


class Experiment(main_base.BasePPOExp):
    def get_generator(self, cfg: Any, tokenizer: Any, inference_engine_client: Any) -> Any:
        return super().get_generator(cfg, tokenizer, Engine(inference_engine_client))


@ray.remote(num_cpus=1)
def train(config: Any) -> None:
    Experiment(config).run()


if __name__ == "__main__":
    config = main_base.SkyRLTrainConfig.from_cli_overrides(sys.argv[1:])
    main_base.validate_cfg(config)
    main_base.initialize_ray(config)
    ray.get(train.remote(config))
