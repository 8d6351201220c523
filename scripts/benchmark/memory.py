"""Peak memory of a `Publisher` and of `pulse join`, from the kernel's own high-water marks."""

import multiprocessing
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

import pulse_p2p
from benchmark import table
from benchmark.runs import Tensors, last_step, repeated
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.nodes.events import Event
from pulse_p2p.text import size

_VERSIONS = 8
_LOOPBACK = "127.0.0.1:0"
_IDLE_SECONDS = 5


@dataclass(frozen=True)
class Peaks:
    model: int
    patches: int  # all of which fit the cache
    publisher_idle: int  # what an open publisher adds before it has any weights: imports and kernels
    publisher: int  # above that
    join_idle: int
    join: int  # above that
    sent: int  # for the first version


def process_bytes(pid: int | str, field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert found
    return 1024 * int(found[1])


def mark(pid: int | str) -> int:
    """Resets a process's high-water mark, and returns its size."""
    Path(f"/proc/{pid}/clear_refs").write_text("5")
    return process_bytes(pid, "VmRSS")


def _measure(work: Path, times: int, quantize: str) -> Peaks:
    masters = last_step(work)
    model = repeated(masters[0], times)
    published: list[Event] = []
    before = mark("self")
    with (
        tempfile.TemporaryDirectory(dir=work) as home,
        pulse_p2p.Publisher(
            f"{home}/trainer", _LOOPBACK, torch.bfloat16, quantize=quantize, on_event=published.append
        ) as publisher,
    ):
        joiner = NodeProcess(
            "join", ["join", publisher.invite, "--home", f"{home}/join", "--listen", _LOOPBACK]
        )
        try:
            joiner.wait("ready")
            time.sleep(_IDLE_SECONDS)
            idle, join_idle = mark("self"), mark(joiner.process.pid)
            for version in range(_VERSIONS):
                _assign(model, masters[version % 2])
                joiner.wait("synced", publisher.publish(model).result())
            join_peak = process_bytes(joiner.process.pid, "VmHWM")
        finally:
            joiner.stop()
        return Peaks(
            model=published[0]["full_bytes"],
            patches=sum(event["patch_bytes"] for event in published),
            publisher_idle=idle - before,
            publisher=process_bytes("self", "VmHWM") - idle,
            join_idle=join_idle,
            join=join_peak - join_idle,
            sent=joiner.wait("synced")["bytes_from_trainer"],
        )


def _assign(model: Tensors, weights: Tensors) -> None:
    sources = list(weights.values())
    for place, tensor in enumerate(model.values()):
        tensor.copy_(sources[place % len(sources)])


def measure(work: Path, times: int, quantize: str = "none") -> Peaks:
    """In a fresh process, whose heap has no freed memory to hide in."""
    last_step(work)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, work, times, quantize).result()


def report(work: Path) -> None:
    table.heading(
        "model",
        "patch cache",
        "`pulse join`, idle",
        "its peak above that, less the cache",
        "`Publisher`, idle",
        "its peak above that",
        "full weights on the wire",
    )
    for times in (1, 10):
        peaks = measure(work, times)
        table.row(
            size(peaks.model),
            size(peaks.patches),
            size(peaks.join_idle),
            f"{(peaks.join - peaks.patches) / peaks.model:.2f} models",
            size(peaks.publisher_idle),
            f"{peaks.publisher / peaks.model:.2f} models",
            f"{peaks.sent / peaks.model:.1%}",
        )
