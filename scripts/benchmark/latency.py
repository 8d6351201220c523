"""How long a version takes from `publish` to `serving`, and how much of that comes after its last chunk.

The models are SmolLM2 with its layers repeated. For the stages, its tensors are also tiled to the shapes of a
7B Llama's, so that there are as many blocks to a gigabyte. Versions go back and forth over the main run's
last step. On the grid the engine is llama.cpp; see `benchmark.llama_speed` for its build.
"""

import gc
import json
import multiprocessing
import os
import queue
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
import transformers

import pulse_p2p
from benchmark import table
from benchmark.llama_speed import llama_build
from benchmark.runs import SMOL, Tensors, cast, last_step
from pulse_p2p.checkpoints.tensors import TensorSource
from pulse_p2p.engines.catalog import make_engine
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.nodes.volunteer.node import Volunteer
from pulse_p2p.records.layout import Block, Layout, TensorSpec
from pulse_p2p.store import archive
from pulse_p2p.text import size

WEIGHTS, COSTS = 7 * 10**9, "costs.json"  # the stages of an int8 version, scaled to that many weights
_LOOPBACK, _PATIENCE, _LAYERS = "127.0.0.1:0", 1200, 30
_FOLLOWED = (183, 981)  # layers: 1.35 GB and 7 GB
_SERVED = {  # 4.45 GB, of which the two nodes hold four copies
    "num_hidden_layers": 10,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
}
_VERSIONS, _SNAPSHOT_EVERY, _ROUNDS = 20, 8, 5
_SLOW, _HOME = 4_000_000, 2_500_000  # bytes a second
_STAGES = {
    "call": "`publish()` reads and compares",
    "published": "encode, sign and record",
    "fetched": "the link, at 20 Mbit/s",
    "synced": "last chunk to whole",
    "serving": "the engine's update",
}


class _Repeated:
    """A source that takes no memory of its own."""

    def __init__(self, weights: Tensors, layers: int) -> None:
        self._source, self.names = TensorSource(weights), _names(weights, layers)
        own = self._source.layout.specs
        specs = (TensorSpec(name, "BF16", own[real].shape) for name, real in self.names.items())
        self.layout = Layout.of(specs, {})

    def read(self, block: Block) -> np.ndarray:
        spec = self._source.layout.specs[self.names[block.tensor.name]]
        return self._source.read(Block(spec, block.start, block.stop))


def report(work: Path) -> None:
    pair = [cast(each) for each in last_step(work)]
    table.heading("model", "patch", "memcpy", "its download", "last chunk to whole", "in memcpys", "worst")
    for layers in _FOLLOWED:
        _after_the_last_chunk(work, pair, layers)
    stages(work, pair)


def _after_the_last_chunk(work: Path, pair: list[Tensors], layers: int) -> None:
    sources = [_Repeated(each, layers) for each in pair]
    memcpy, downloads, waits = _memcpy(nbytes := sources[0].layout.nbytes), [], []
    with _swarm(work, None, None, _SLOW) as (publisher, wait):
        for number in range(1 + _VERSIONS):
            version = parts_of(publisher).versions.publish(sources[number % 2], None, {}).result()
            whole = wait("synced", version)
            if number:
                downloads.append(wait("fetched", version) - wait("published", version))
                waits.append(whole - wait("fetched", version))
        median = statistics.median(waits)
        times = (f"{1000 * each:,.0f} ms" for each in (memcpy, statistics.median(downloads), median))
        shares = (f"**{each / memcpy:.2f}**" for each in (median, max(waits)))
        table.row(size(nbytes), size(publisher.patch_bytes), *times, *shares)


def stages(work: Path, pair: list[Tensors], kinds: tuple[str, ...] = ("none", "int8")) -> None:
    config, found = transformers.AutoConfig.from_pretrained(SMOL, **_SERVED), dict[str, dict[str, float]]()
    with torch.device("meta"):
        shapes = transformers.AutoModelForCausalLM.from_config(config).named_parameters()
    model = {name: torch.empty(tensor.shape, dtype=torch.bfloat16) for name, tensor in shapes}
    with tempfile.TemporaryDirectory(dir=work) as files:
        transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(files)
        config.save_pretrained(files)
        for quantize in kinds:
            rounds = []
            with _swarm(work, quantize, files, _HOME) as (publisher, wait):
                for number in range(2 + _ROUNDS):
                    for name, tensor in model.items():
                        _tile(tensor, pair[number % 2][name])
                    began, pending, returned = time.time(), publisher.publish(model), time.time()
                    wait("serving", version := pending.result())
                    if number > 1:
                        rounds.append(np.diff([began, returned, *(wait(k, version) for k in [*_STAGES][1:])]))
                    time.sleep(1)
                found[quantize] = dict(zip(_STAGES, np.median(rounds, 0), strict=True))
                found[quantize]["patch"] = publisher.patch_bytes
    count = sum(tensor.numel() for tensor in model.values())
    table.heading(f"{size(2 * count)} in bf16", *(kind.replace("none", "bf16") for kind in kinds))
    table.row("patch", *(size(int(each["patch"])) for each in found.values()))
    for stage, words in _STAGES.items():
        table.row(words, *(f"{each[stage]:.2f} s" for each in found.values()))
    table.row("in all", *(f"**{sum(each[k] for k in _STAGES):.2f} s**" for each in found.values()))
    scaled = {name: value * WEIGHTS / count for name, value in found["int8"].items()}
    (work / COSTS).write_text(json.dumps(scaled))


def _names(weights: Tensors, layers: int) -> dict[str, str]:
    """Each tensor of the deeper model, and the real one that it repeats."""
    ends = [name.removeprefix("model.layers.0.") for name in weights if name.startswith("model.layers.0.")]
    return {name: name for name in weights if ".layers." not in name} | {
        f"model.layers.{n}.{end}": f"model.layers.{n % _LAYERS}.{end}" for n in range(layers) for end in ends
    }


def _tile(tensor: torch.Tensor, real: torch.Tensor) -> None:
    rows, real = torch.atleast_2d(tensor, real)
    wide = real.repeat(1, -(-rows.shape[1] // real.shape[1]))[:, : rows.shape[1]]
    for part in rows.split(len(wide)):
        part.copy_(wide[: len(part)])


def _memcpy(nbytes: int) -> float:
    """On one thread. It is timed on 1 GiB, which no cache holds."""
    source, target, seconds = np.ones(1 << 30, np.uint8), np.ones(1 << 30, np.uint8), []
    for _ in range(7):
        began = time.perf_counter()
        target[:] = source
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds) * nbytes / len(source)


@contextmanager
def _swarm(
    work: Path, quantize: str | None, files: str | None, rate: int
) -> Iterator[tuple[pulse_p2p.Publisher, Callable[[str, int], float]]]:
    """A trainer, and a function that waits for an event's time. The link is slow after the join."""
    gc.collect()  # or the last trainer's copy of the weights would still take its memory
    context, times = multiprocessing.get_context("spawn"), dict[tuple[str, int], float]()
    events, stop = context.Queue(), context.Event()

    def wait(kind: str, version: int) -> float:
        deadline = time.monotonic() + _PATIENCE
        while (kind, version) not in times:
            try:
                each = events.get(timeout=1)
                times[each["event"], each.get("version", 0)] = each["time"]
            except queue.Empty:
                if not child.is_alive() or time.monotonic() > deadline:
                    raise RuntimeError(f"Version {version} was never {kind}.") from None
        return times[kind, version]

    with tempfile.TemporaryDirectory(dir=work) as home, ExitStack() as stack:
        options: dict[str, Any] = {"quantize": quantize, "files": files, "merge": False}
        publisher = pulse_p2p.Publisher(f"{home}/trainer", _LOOPBACK, on_event=events.put, **options)
        stack.callback(publisher.close, 0)
        given = (
            publisher.invite,
            f"{home}/volunteer",
            files and ("llama.cpp" if quantize == "int8" else "transformers"),
            rate,
            events,
            stop,
        )
        (child := context.Process(target=_follow, args=given)).start()
        stack.callback(child.join)
        stack.callback(stop.set)
        yield publisher, wait


def _follow(invite: str, home: str, name: str | None, rate: int, events: Any, stop: Any) -> None:
    archive._MOST_PATCHES, up, down = _SNAPSHOT_EVERY, Throttle(None), Throttle(None)
    with ExitStack() as stack:
        stack.enter_context(mock.patch("pulse_p2p.net.driver.Throttle", side_effect=[up, down]))
        follower = stack.enter_context(pulse_p2p.Follower(invite, home, _LOOPBACK, on_event=events.put))
        os.environ |= llama_build() if name == "llama.cpp" else {}
        volunteer = (
            stack.enter_context(Volunteer(follower, make_engine(name, "cpu"), events.put)) if name else None
        )
        follower.wait(1, _PATIENCE)
        down.rate = rate
        while not stop.wait(1):
            if volunteer and volunteer.error:
                raise volunteer.error
