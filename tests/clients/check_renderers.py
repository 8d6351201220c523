"""prime-rl's own client, `renderers`, on `pulse publish --api`. For scripts/check-clients.sh."""

import base64
import json
import subprocess

import numpy as np
import pytest

from tests import ROOT
from tests.rollouts.test_experts import routed_by
from tests.support.agent import agent_tokenizer
from tests.support.nodes import LONG
from tests.support.prime_rl import TEMPERATURE, running

pytestmark = pytest.mark.slow

PYTHON = ROOT / "build" / "clients" / "renderers" / "bin" / "python"
# For each line that it reads, it asks as the orchestrator does. First it finds that a prompt is too long.
CLIENT = """
import asyncio, json, sys
import openai, renderers, transformers
from renderers.client import OverlongPromptError, generate

async def main(url, model, temperature):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    given = {"model": model, "client": openai.AsyncOpenAI(base_url=url + "/v1", api_key="EMPTY")}
    given["renderer"] = renderers.create_renderer(tokenizer, renderers.Qwen3RendererConfig())
    try:
        await generate(messages=[{"role": "user", "content": "1 " * 200}], **given)
    except OverlongPromptError as error:
        print(error.max_prompt_len, flush=True)
    settings = {"temperature": float(temperature), "top_p": 1.0, "top_k": -1, "min_p": 0.0, "max_tokens": 8}
    settings |= {"logprobs": True, "return_token_ids": True, "routed_experts": True}
    for salt in sys.stdin:
        messages = [{"role": "user", "content": "Hello"}]
        reply = await generate(messages=messages, sampling_params=settings, cache_salt=salt.strip(), **given)
        reply["routed_experts"]["data"] = reply["routed_experts"]["data"].tobytes().decode()
        print(json.dumps(reply, default=repr), flush=True)

asyncio.run(main(*sys.argv[1:]))
"""


def test_it_gets_each_steps_tokens_log_probabilities_and_experts(tmp_path):
    tokenizer = agent_tokenizer()
    with running(tmp_path, tokenizer, vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id) as run:
        command = [PYTHON, "-c", CLIENT, run.url, run.files, str(TEMPERATURE)]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as client:
            assert client.stdout.readline() == "128\n"
            for step in (1, 2, 3):
                run.post("/update_weights", weight_dir=str(run.broadcast(step))).raise_for_status()
                print(step, file=client.stdin, flush=True)
                reply = json.loads(client.stdout.readline())
                prompt, tokens, routed = reply["prompt_ids"], reply["completion_ids"], reply["routed_experts"]
                assert reply["completion_logprobs"] == pytest.approx(run.scaled(tokens, prompt), abs=1e-3)
                experts = np.frombuffer(base64.b64decode(routed["data"]), routed["dtype"])
                expected = routed_by(run.model, [*prompt, *tokens][:-1])
                assert np.array_equal(np.sort(experts.reshape(routed["shape"])), expected)
            client.stdin.close()
            assert client.wait(LONG) == 0
