"""Whether the trainer's advice is right. Real swarms are slowed in one way each, then given the remedy."""

import ctypes
import os
import signal
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

import pulse_p2p
from benchmark import table
from benchmark.cases import home, link
from benchmark.lab import Host, lab
from benchmark.runs import SMOL
from pulse_p2p.swarm.sim.network import SYMMETRIC
from pulse_p2p.swarm.sim.swarm import MBIT

_STEPS, _HELPED = 5, 0.8
_RUNNING_SECONDS, _STOPPED_SECONDS = 0.01, 0.04
_SHAPE = {"hidden_size": 192, "intermediate_size": 512, "num_hidden_layers": 2}
_HEADS = {"num_attention_heads": 3, "num_key_value_heads": 3}
_DRIFT = 1e-5  # of each weight in a step


@dataclass(frozen=True)
class Swarm:
    volunteers: int = 1
    places: int = 32
    rollouts: int = 4  # in a step
    tokens: int = 8
    mbit: float = 1000  # the trainer's uplink, once all have joined
    are_apart: bool = False  # behind symmetric NATs, so that they cannot reach each other
    has_seed: bool = False
    quantize: str = "none"
    straggler: int = 0  # the tokens of one more rollout, which the step does not wait for
    spans: bool = False
    are_slow: bool = False  # so that their own speed limits them, and not the cores that they share


_CASES: dict[str, tuple[str, Swarm, dict[str, Any]]] = {
    "volunteers": (
        "one slow volunteer with two places",
        Swarm(places=2, rollouts=32, tokens=16, are_slow=True),
        {"volunteers": 2},
    ),
    "span_versions": ("a long rollout beside each step", Swarm(straggler=1000), {"spans": True}),
    "int8": ("a trainer with 1 Mbit/s", Swarm(mbit=1), {"quantize": "int8"}),
    "seed": ("four that cannot reach each other", Swarm(4, mbit=4, are_apart=True), {"has_seed": True}),
}


def report(work: Path) -> None:
    transformers.logging.disable_progress_bar()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    table.heading("slowed by", "the sentence", "a rollout takes", "with the remedy", "the sentence then")
    wrong: list[str] = []
    for remedy, (title, swarm, change) in _CASES.items():
        (before, said), (after, then) = _measure(swarm, work), _measure(replace(swarm, **change), work)
        table.row(title, said["advice"], f"{before:.2f} s", f"**{after:.2f} s**", then["advice"])
        wrong += [remedy] * (said["remedy"] != remedy or after > _HELPED * before)
    if wrong:
        raise SystemExit(f"These were not advised, or did not help: {', '.join(wrong)}.")


def _measure(swarm: Swarm, work: Path) -> tuple[float, dict[str, Any]]:
    """The mean time of a step's rollouts, and what the trainer says."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(SMOL, head_dim=64, **_SHAPE, **_HEADS)
    model, seconds = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32), []
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    links = [
        link(1000),
        link(1000),
        *[home(1000, SYMMETRIC) if swarm.are_apart else link(1000)] * swarm.volunteers,
    ]
    with tempfile.TemporaryDirectory(dir=work) as name, lab(links) as (own, seed, *hosts), _inside(own):
        options: dict[str, Any] = {"dtype": "bf16", "files": tokenizer, "quantize": swarm.quantize}
        with pulse_p2p.Publisher(f"{name}/trainer", f"{own.address}:0", **options) as publisher:
            publisher.publish(model, 0).result()
            if swarm.has_seed:
                seed.pulse(Path(name, "seed"), "seed", publisher.invite).wait("ready")
            serve = "serve", publisher.invite, "--device", "cpu", "--batch-size", swarm.places
            nodes = [host.pulse(Path(name, host.namespace), *serve) for host in hosts]
            for node in nodes:
                node.wait("serving")
            publisher.generate([1, 2, 3], n=swarm.volunteers, max_tokens=2)
            time.sleep(25 * swarm.are_apart)  # to meet whom they can
            own.limit(swarm.mbit * MBIT)
            for node in nodes if swarm.are_slow else ():
                threading.Thread(target=_hold_back, args=[node.process], daemon=True).start()
            asked: dict[str, Any] = {"ignore_eos": True, "span_versions": swarm.spans}
            for step in range(1, _STEPS + 1):
                for weights in model.parameters():
                    weights.data += _DRIFT * torch.randn_like(weights)
                publisher.publish(model, step)
                if swarm.straggler:
                    publisher.submit([1, 2, 3], max_tokens=swarm.straggler, **asked)
                rollouts = publisher.generate([1, 2, 3], n=swarm.rollouts, max_tokens=swarm.tokens, **asked)
                seconds += [sum(rollout.seconds.values()) for rollout in rollouts]
            return statistics.mean(seconds), publisher.lately


def _hold_back(process: subprocess.Popen[str]) -> None:
    while process.poll() is None:
        for number, seconds in ((signal.SIGSTOP, _STOPPED_SECONDS), (signal.SIGCONT, _RUNNING_SECONDS)):
            process.send_signal(number)
            time.sleep(seconds)


@contextmanager
def _inside(host: Host) -> Iterator[None]:
    """Moves this thread, and whatever it starts, into the host's network."""
    enter = ctypes.CDLL(None).setns
    with open("/proc/self/ns/net") as outside, open(f"/run/netns/{host.namespace}") as inside:
        if enter(inside.fileno(), 0):
            raise SystemExit("The trainer could not enter its network namespace.")
        try:
            yield
        finally:
            enter(outside.fileno(), 0)
