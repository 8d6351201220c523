"""Time to make and apply a patch, in memcpys of the weights, and how long `publish` holds up training."""

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch

import pulse_p2p
from benchmark import rivals, table
from benchmark.runs import Tensors, cast, last_step

_ROUNDS = 41


def measure(old: Tensors, new: Tensors, rounds: int, *, with_rivals: bool) -> dict[str, float]:
    """Median milliseconds. The contestants take turns, so that a busy moment costs them all alike."""
    target = cast(old)
    # One copy of one buffer is the fastest that this machine moves as many bytes, and so the hardest measure.
    source, sink = (np.ones(sum(tensor.nbytes for tensor in old.values()), np.uint8) for _ in range(2))
    times: dict[str, list[float]] = defaultdict(list)
    contestants: dict[str, tuple[Callable[[], bytes], Callable[[bytes], object]]] = {
        "ours": (
            lambda: pulse_p2p.diff(old, new, threads=1),
            lambda p: pulse_p2p.apply(target, p, threads=1),
        ),
        "ours, two threads": (
            lambda: pulse_p2p.diff(old, new, threads=2),
            lambda p: pulse_p2p.apply(target, p, threads=2),
        ),
    }
    if with_rivals:
        paper = partial(rivals.paper_diff, old, new)
        contestants |= {
            "paper's, no hash": (paper, partial(rivals.paper_apply, target)),
            "paper's, SHA-256 after applying": (paper, partial(rivals.paper_apply, target, sha256=True)),
            "XOR with zstd, no hash": (
                lambda: rivals.xor_diff(old, new),
                lambda p: rivals.xor_apply(target, p),
            ),
        }
    for _ in range(rounds + 1):
        for name, (diff, apply) in contestants.items():
            start = time.perf_counter()
            patch = diff()
            made = time.perf_counter()
            rivals.assign(target, old)
            copying = time.perf_counter()
            np.copyto(sink, source)
            copied = time.perf_counter()
            apply(patch)
            times[f"apply {name}"].append(time.perf_counter() - copied)
            times[f"diff {name}"].append(made - start)
            times["memcpy"].append(copied - copying)
            if not rivals.same(target, new):
                raise SystemExit(f"{name} did not give the new weights.")
    return {name: 1000 * statistics.median(seconds[1:]) for name, seconds in times.items()}


def report(work: Path) -> None:
    masters = last_step(work)
    ms = measure(cast(masters[0]), cast(masters[1]), _ROUNDS, with_rivals=True)
    table.heading("", "diff", "in memcpys", "apply", "in memcpys")
    table.row("memcpy", *[f"{ms['memcpy']:.1f} ms", "1"] * 2)
    for name in [name.removeprefix("diff ") for name in ms if name.startswith("diff ")]:
        both = ms[f"diff {name}"], ms[f"apply {name}"]
        table.row(name, *(cell for each in both for cell in (f"{each:.1f} ms", f"{each / ms['memcpy']:.1f}")))
    diff, apply = (ms[f"{verb} ours"] / ms[f"{verb} ours, two threads"] for verb in ("diff", "apply"))
    print(f"\nTwo threads are {diff:.2f} times as fast for diff, and {apply:.2f} for apply.")
    _report_publish(masters, work)


def _report_publish(masters: tuple[Tensors, Tensors], work: Path) -> None:
    staging = cast(masters[0])
    held, plain, whole = [], [], []
    with (
        tempfile.TemporaryDirectory(dir=work) as home,
        pulse_p2p.Publisher(home, "127.0.0.1:0", torch.bfloat16) as publisher,
    ):
        publisher.publish(masters[1]).result()
        for weights in masters * _ROUNDS:
            start = time.perf_counter()
            for name, tensor in weights.items():
                staging[name].copy_(tensor)
            copied = time.perf_counter()
            pending = publisher.publish(weights)
            held.append(time.perf_counter() - copied)
            pending.result()
            whole.append(time.perf_counter() - copied)
            plain.append(copied - start)
    hold, copy, announce = (1000 * statistics.median(seconds) for seconds in (held, plain, whole))
    print(
        f"publish() holds up training for {hold:.1f} ms, {hold / copy:.2f} times a cast into a bf16 copy that"
        f" already exists ({copy:.1f} ms). The version is announced after {announce:.0f} ms."
    )
