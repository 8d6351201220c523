"""A volunteer's tokens a second through the swarm, against the same engine called directly."""

import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import openai
import torch
import transformers

import pulse_p2p
from benchmark import table
from benchmark.runs import SMOL
from pulse_p2p.checkpoints.model_files import files_from
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.engines.hf.batcher import Batcher
from pulse_p2p.net.http import HttpServer
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.address import Endpoint
from pulse_p2p.rollouts.api.routes import make_app
from pulse_p2p.rollouts.request import Request
from pulse_p2p.rollouts.text.language import Language

_LOOPBACK = "127.0.0.1:0"
_PROMPTS = [f"Chapter {n}. It was late in the evening when" + " at last" * (n % 3) for n in range(16)]
_GROUP, _TOKENS, _ROUNDS = 4, 32, 5
_PLACES = 32  # as a volunteer has on a CPU


def report(work: Path) -> None:
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.bfloat16).eval()
    batcher, language = Batcher(model, _PLACES), Language(files_from(SMOL))
    with tempfile.TemporaryDirectory(dir=work) as folder, ExitStack() as stack:
        publisher = stack.enter_context(pulse_p2p.Publisher(f"{folder}/trainer", _LOOPBACK))
        publisher.publish(model)
        where = ["--home", f"{folder}/volunteer", "--listen", _LOOPBACK]
        threads = {"OMP_NUM_THREADS": str(max(torch.get_num_threads() - 1, 1))}
        torch.set_num_threads(int(threads["OMP_NUM_THREADS"]))  # the trainer is another machine's load
        stack.callback(NodeProcess("volunteer", ["serve", publisher.invite, *where], threads).stop)
        server = stack.enter_context(HttpServer(Endpoint("127.0.0.1", 0)))
        server.serve(make_app(parts_of(publisher).gateway.for_api(600, None), None))
        http = openai.DefaultHttpxClient(trust_env=False)
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", http_client=http)

        def direct(seed: int) -> int:
            rows, count = language.rows(Request(list(_PROMPTS), _TOKENS, _GROUP, seed=seed)), 0
            for start in range(0, len(rows), _PLACES):
                for number, row in enumerate(rows[start : start + _PLACES]):
                    batcher.add(number, row, is_fixed=True)
                while not batcher.is_empty:
                    count += len(batcher.step())
            return count

        def python(seed: int) -> int:
            rollouts = publisher.generate(_PROMPTS, n=_GROUP, max_tokens=_TOKENS, seed=seed)
            return sum(len(rollout.token_ids) for rollout in rollouts)

        def api(seed: int) -> int:
            def ask(prompt: str) -> int:
                reply = client.completions.create(
                    model="", prompt=prompt, n=_GROUP, max_tokens=_TOKENS, seed=seed, logprobs=0
                )
                return reply.usage.completion_tokens if reply.usage else 0

            with ThreadPoolExecutor(len(_PROMPTS)) as pool:
                return sum(pool.map(ask, _PROMPTS))

        _compare({"the engine, directly": direct, "`Publisher.generate`": python, "HTTP, 16 clients": api})


def _compare(ways: dict[str, Callable[[int], int]]) -> None:
    """They take turns, so that the machine's moods fall on all alike. The first round only warms up."""
    rates: dict[str, list[float]] = {name: [] for name in ways}
    for seed in range(_ROUNDS + 1):
        for name, way in ways.items():
            started = time.perf_counter()
            rate = way(seed) / (time.perf_counter() - started)
            rates[name] += [rate] if seed else []
    table.heading("through", "tokens a second", "range", "of direct")
    direct = statistics.median(next(iter(rates.values())))
    for name, found in rates.items():
        middle = statistics.median(found)
        table.row(
            name, f"{middle:.0f}", f"{min(found):.0f} to {max(found):.0f}", f"**{middle / direct:.0%}**"
        )
