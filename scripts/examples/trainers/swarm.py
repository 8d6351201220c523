"""Rollouts from `pulse publish FOLDER --api 8000`, for a trainer that saves each step's weights in FOLDER.

It needs SWARM_FOLDER, and takes SWARM_URL and PULSE_API_KEY. The other files here give it to their trainers.
"""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp

_STEP = re.compile(r"(?:global_step_?|hf_)(\d+)(?:_hf)?")


class Completion(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]
    text: str
    finish_reason: str  # "stop" or "length"
    version: int


async def complete(prompt: list[int], **sampling: Any) -> Completion:
    """From the last step that was saved. The swarm would answer from the one before, until it has read it."""
    names = (path.name for path in Path(os.environ["SWARM_FOLDER"]).iterdir())
    step = max((int(match[1]) for name in names if (match := _STEP.fullmatch(name))), default=None)
    body = sampling | {"prompt": prompt, "min_step": step, "logprobs": 0}
    body |= {"scale_logprobs": True, "return_token_ids": True}
    url = os.environ.get("SWARM_URL", "http://127.0.0.1:8000") + "/v1/completions"
    headers = {"Authorization": f"Bearer {os.environ.get('PULSE_API_KEY')}"}
    async with aiohttp.request(
        "POST", url, json=body, headers=headers, timeout=aiohttp.ClientTimeout()
    ) as got:
        reply = await got.json()
    if "error" in reply:
        raise RuntimeError(reply["error"]["message"])
    (choice,) = reply["choices"]
    logprobs, reason = choice["logprobs"]["token_logprobs"], choice["finish_reason"]
    return Completion(choice["token_ids"], logprobs, choice["text"], reason, reply["policy_version"])
