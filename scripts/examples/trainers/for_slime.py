"""For slime's `--custom-generate-function-path for_slime.generate`."""

from typing import Any

import swarm
from slime.rollout.sglang_rollout import GenerateState

_SETTINGS = "skip_special_tokens", "stop", "stop_token_ids", "temperature", "top_k", "top_p"


async def generate(args: Any, sample: Any, sampling: dict[str, Any]) -> Any:
    tokenizer = GenerateState(args).tokenizer
    sample.tokens = sample.tokens or tokenizer.encode(sample.prompt, add_special_tokens=False)
    settings = {name: sampling[name] for name in _SETTINGS} | {"include_stop_str_in_output": True}
    done = await swarm.complete(sample.tokens, max_tokens=sampling["max_new_tokens"], **settings)
    about = {"finish_reason": {"type": done.finish_reason}, "weight_version": str(done.version)}
    sample.append_response_tokens(
        args, tokens=done.token_ids, log_probs=done.logprobs, meta_info=about, text=done.text
    )
    return sample
