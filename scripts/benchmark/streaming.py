"""How full a volunteer stays when rollouts differ in length, and how soon a new version draws a token.

The model has SmolLM2's shape and random weights, so that it draws no end token, and lengths are as asked.
Rates that are compared are taken at once, on a core each: a shared host can halve its speed in minutes.
vLLM is measured too, once `scripts/check-engines.sh vllm` has installed it.
"""

import os
import re
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from random import Random
from typing import Any, NamedTuple
from unittest.mock import patch

import httpx2
import torch
import transformers

import pulse_p2p
from benchmark import table
from benchmark.runs import SMOL
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.engines.catalog import make_engine
from pulse_p2p.engines.servers import vllm
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.nodes.volunteer.node import Volunteer
from pulse_p2p.nodes.volunteer.updater import Updater
from pulse_p2p.records.work import Part
from pulse_p2p.rollouts.trainer.scheduling.bundles import Worker

_ROOT = Path(__file__).parents[2]
_LOOPBACK = "127.0.0.1:0"
_ONE_THREAD = {"OMP_NUM_THREADS": "1"}
VLLM = _ROOT / "build" / "engines" / "vllm"
VLLM_ARGUMENTS = "--enforce-eager --kv-cache-memory-bytes 2G --max-num-seqs 32 --max-model-len 1024"
_ROLLOUTS, _MEDIAN, _LONGEST, _PROMPT = 512, 32, 20, 16
_WARMING_SECONDS, _MOST_SECONDS, _UPDATES = 10, 100, 9

_Asked = list[tuple[list[int], int]]


class _Meter(NamedTuple):
    drawn: Callable[[], float]
    is_queued: Callable[[], bool]


def report(work: Path) -> None:
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    config = transformers.AutoConfig.from_pretrained(SMOL)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    has_vllm = (VLLM / "installed").exists()
    with tempfile.TemporaryDirectory(dir=work) as name:
        _lengths(model, Path(name))
        if has_vllm:
            _on_vllm(model, Path(name))
        table.heading("engine", "`synced` to first token", "the update", "a step", "update and two steps")
        for engine in ("transformers", "vllm")[: 1 + has_vllm]:
            _first_token(model, Path(name), engine)


def _asked(*, is_even: bool = False) -> _Asked:
    """Evenly spaced quantiles of the log-normal, shuffled; or their mean."""
    random, normal = Random(1), statistics.NormalDist()
    deviations = [normal.inv_cdf((n + 0.5) / _ROLLOUTS) for n in range(_ROLLOUTS)]
    lengths = [round(_MEDIAN * _LONGEST ** (each / deviations[-1])) for each in deviations]
    random.shuffle(lengths)
    mean = round(statistics.mean(lengths))
    return [(random.sample(range(100, 40_000), _PROMPT), mean if is_even else n) for n in lengths]


def _lengths(model: Any, folder: Path) -> None:
    with _swarm(model, folder) as one, _swarm(model, folder) as other:
        beside = _beside(one)
        with _through(one, _asked(is_even=True)) as first, _through(other, _asked()) as second:
            even, uneven = _rates(first, second)
    table.heading("equal lengths", "log-normal lengths", "of equal", "8 tokens beside 300")
    table.row(f"{even:.0f}", f"{uneven:.0f}", f"**{uneven / even:.0%}**", f"**{beside:.2f}**")


def _on_vllm(model: Any, folder: Path) -> None:
    options = ["--engine", "vllm", "--engine-python", str(VLLM), f"--engine-args={VLLM_ARGUMENTS}"]
    with _swarm(model, folder, [*options, "--device", "cpu"]) as publisher:
        beside = _beside(publisher)
        with _direct(model, folder, _asked()) as first, _through(publisher, _asked()) as second:
            direct, through = _rates(first, second)
    table.heading("vLLM, directly", "through the swarm", "of direct", "8 tokens beside 300")
    table.row(f"{direct:.0f}", f"{through:.0f}", f"**{through / direct:.0%}**", f"**{beside:.2f}**")


@contextmanager
def _swarm(model: Any, folder: Path, options: Sequence[str] = ()) -> Iterator[pulse_p2p.Publisher]:
    with tempfile.TemporaryDirectory(dir=folder) as home, ExitStack() as stack:
        publisher = stack.enter_context(pulse_p2p.Publisher(f"{home}/trainer", _LOOPBACK, files=SMOL))
        publisher.publish(model)
        arguments = ["serve", publisher.invite, "--home", f"{home}/v", "--listen", _LOOPBACK, *options]
        stack.callback((volunteer := NodeProcess("volunteer", arguments, _ONE_THREAD)).stop)
        volunteer.wait("serving", 1, 1200)
        publisher.generate([1, 2, 3], n=32, max_tokens=4)
        yield publisher


def _beside(publisher: pulse_p2p.Publisher) -> float:
    started, long = time.monotonic(), publisher.submit([4, 5, 6], max_tokens=300, seed=1)
    time.sleep(1)
    asked_at = time.monotonic()
    publisher.generate([7, 8, 9], max_tokens=8, seed=1)
    short = time.monotonic() - asked_at
    long.result()
    return short / (time.monotonic() - started)


@contextmanager
def _through(publisher: pulse_p2p.Publisher, asked: _Asked) -> Iterator[_Meter]:
    """Counts tokens as they reach the trainer."""
    counts: list[int] = []
    drew, scheduler = Worker.drew, parts_of(publisher).gateway.dispatcher.scheduler

    def counting(worker: Worker, tokens: int, *more: Any) -> None:
        counts.append(tokens * any(worker is own for own in scheduler.workers.values()))
        drew(worker, tokens, *more)

    with patch.object(Worker, "drew", counting):
        pending = [publisher.submit(prompt, max_tokens=length, seed=1) for prompt, length in asked]
        yield _Meter(lambda: sum(counts), lambda: scheduler.state.lanes.rows > 0)
    for each in pending:
        each.cancel()


@contextmanager
def _direct(model: Any, folder: Path, asked: _Asked) -> Iterator[_Meter]:
    """Counts tokens by vLLM's own metrics. Replies have log-probabilities, and are not streamed."""
    model.save_pretrained(folder / "model")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    quiet = ["VLLM_NO_USAGE_STATS=1", "HF_HUB_OFFLINE=1", "VLLM_HOST_IP=127.0.0.1", "GLOO_SOCKET_IFNAME=lo"]
    command = [
        "env",
        *quiet,
        "OMP_NUM_THREADS=1",
        str(VLLM / "bin" / "vllm"),
        "serve",
        str(folder / "model"),
    ]
    command += ["--host", "127.0.0.1", "--port", str(port), "--skip-tokenizer-init", "--enable-scale-out"]
    with ExitStack() as stack:
        log = stack.enter_context((folder.parent / "vllm.log").open("wb"))
        command += VLLM_ARGUMENTS.split()
        server = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log, process_group=0))
        pool = stack.enter_context(ThreadPoolExecutor(64))
        client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=None, trust_env=False)

        def ask(prompt: list[int], length: int) -> None:
            sampling = {"max_tokens": length, "seed": 1, "logprobs": 0, "detokenize": False}
            body = {"token_ids": prompt, "sampling_params": sampling}
            client.post("/inference/v1/generate", json=body).raise_for_status()

        def drawn() -> float:
            return float(
                re.findall(r"vllm:generation_tokens_total\S* (\S+)\n", client.get("/metrics").text)[-1]
            )

        while server.poll() is None:
            with suppress(httpx2.ConnectError):
                ask([1, 2, 3], 4)
                break
            time.sleep(1)
        else:
            raise SystemExit(f"vLLM did not start. Its log is {log.name}.")
        stack.callback(os.killpg, server.pid, signal.SIGKILL)  # asked nicely, it waits for its clients
        pending = [pool.submit(ask, *each) for each in asked]
        stack.callback(pool.shutdown, wait=False, cancel_futures=True)
        yield _Meter(drawn, lambda: not (pending[-1].running() or pending[-1].done()))


def _rates(*meters: _Meter) -> list[float]:
    """Tokens a second, while every queue lasts."""
    time.sleep(_WARMING_SECONDS)
    started, before = time.monotonic(), [meter.drawn() for meter in meters]
    while all(meter.is_queued() for meter in meters) and time.monotonic() < started + _MOST_SECONDS:
        time.sleep(0.1)
    seconds = time.monotonic() - started
    return [(meter.drawn() - first) / seconds for meter, first in zip(meters, before, strict=True)]


def _first_token(model: Any, folder: Path, name: str) -> None:
    """Medians over several updates, each while eight rollouts run."""
    is_server = name == "vllm"
    engine: Any = make_engine(name, "cpu", None, *((VLLM, VLLM_ARGUMENTS) if is_server else ()))
    synced: dict[int, float] = {}
    updates: list[float] = []
    tokens: dict[int, list[float]] = {}  # when the first row got each, by version
    step, update = engine.step, Updater.update

    def timed_step() -> Any:
        for part in (news := step()):
            if isinstance(part, Part) and part.row == 0:
                tokens.setdefault(part.version, []).append(time.monotonic())
        return news

    def timed_update(updater: Updater) -> Any:
        started, found = time.monotonic(), update(updater)
        updates.append(time.monotonic() - started)
        return found

    def note(event: Any) -> None:
        if event["event"] == "synced":
            synced[event["version"]] = time.monotonic()

    engine.step = timed_step
    with tempfile.TemporaryDirectory(dir=folder) as home, ExitStack() as stack:
        stack.enter_context(patch.dict("os.environ", _ONE_THREAD))
        stack.enter_context(patch.object(Updater, "update", timed_update))
        stack.enter_context(patch.object(vllm, "TOKENS_AT_ONCE", 1))  # so that each is seen as it is drawn
        publisher = stack.enter_context(pulse_p2p.Publisher(f"{home}/trainer", _LOOPBACK, files=SMOL))
        follower = pulse_p2p.Follower(
            publisher.invite, f"{home}/v", _LOOPBACK, on_event=note, role="volunteer"
        )
        stack.enter_context(Volunteer(stack.enter_context(follower), engine, lambda _: None, 600))
        version = publisher.publish(model).result()
        pending = publisher.submit([1, 2, 3], n=8, max_tokens=1000, seed=1, span_versions=True)
        for _ in range(_UPDATES + 1):
            while len(tokens.get(version, ())) < 10 and not pending.done():
                time.sleep(0.05)
            for weights in model.parameters():
                weights.data.view(-1).view(torch.int16)[version::100] ^= 1
            version = publisher.publish(model).result()
        pending.cancel()
    first = statistics.median(tokens[version][0] - synced[version] for version in range(2, _UPDATES + 2))
    pace = statistics.median((times[9] - times[1]) / 8 for times in tokens.values() if len(times) > 9)
    pause = statistics.median(updates[1:])
    cells = (f"{1000 * seconds:.0f} ms" for seconds in (pause, pace, pause + 2 * pace))
    table.row(name, f"**{1000 * first:.0f} ms**", *cells)
