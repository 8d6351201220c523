"""A join over a limited downlink while patches keep coming, and whether the rate limits hold."""

import math
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from benchmark import table
from benchmark.cases import link
from benchmark.lab import lab
from benchmark.swarms import Trainer, checkpoints
from pulse_p2p.swarm.sim.swarm import MBIT, Swarm
from pulse_p2p.swarm.sim.weights import PACKED
from pulse_p2p.text import size

_DOWNLINK = 10  # Mbit/s, and every uplink too
_PEERS = 6
_LINKS = [link(_DOWNLINK)] * (1 + _PEERS) + [link(_DOWNLINK, _DOWNLINK)]
_CALM_VERSIONS = 15


def formula(model_bytes: float, patch_rate: float, download_rate: float) -> float:
    """The least time for a join in which only the segments of blocks that are already held are fetched."""
    return -model_bytes / patch_rate * math.log(1 - patch_rate / download_rate)


def report(work: Path) -> None:
    _report_join(work)
    _report_limits(work)


def _report_join(work: Path) -> None:
    with tempfile.TemporaryDirectory(dir=work) as folder, lab(_LINKS) as hosts:
        trainer = Trainer(hosts[0], Path(folder), checkpoints(work, real=True), "--no-merge")
        nodes = trainer.followers(hosts[1:-1])
        first = trainer.publish()
        interval = first["patch_bytes"] / (_DOWNLINK * MBIT / 4)

        def publish_until(done: Callable[[], object]) -> None:
            due = time.time()
            while not done():
                trainer.save()
                time.sleep(max((due := due + interval) - time.time(), 0))

        publish_until(lambda: trainer.node.events[-1]["version"] > _CALM_VERSIONS)
        calm_until, joiner = time.time(), trainer.join(hosts[-1])
        publish_until(lambda: any(event["event"] == "synced" for event in joiner.events))
        start, end = joiner.wait("ready")["time"], joiner.wait("synced")["time"]
        published = [event for event in trainer.node.events[3:] if event["time"] < end]
        lateness = {
            event["time"]: max(node.wait("synced", event["version"])["time"] for node in nodes)
            - event["time"]
            for event in published
        }
    rate = sum(event["patch_bytes"] for event in published if event["time"] > start) / (end - start)
    packed = PACKED * first["full_bytes"]
    least = formula(packed, rate, _DOWNLINK * MBIT)
    calm = statistics.median(seconds for at, seconds in lateness.items() if at < calm_until)
    busy = statistics.median(seconds for at, seconds in lateness.items() if at > start)
    simulated = _predict(first["full_bytes"], first["patch_bytes"], interval)
    table.heading(
        "weights, packed", "patch rate", "formula", "join", "simulated", "others' patches: before, during"
    )
    table.row(
        size(packed),
        f"{rate / MBIT:.2f} Mbit/s",
        f"{least:.0f} s",
        f"{end - start:.0f} s, **{(end - start) / least:.2f}** times",
        f"{simulated:.0f} s",
        f"{calm:.2f} s, {busy:.2f} s (**{busy / calm - 1:+.0%}**)",
    )


def _predict(model_bytes: int, patch_bytes: int, interval: float) -> float:
    swarm = Swarm(_LINKS[0], _LINKS[1:-1], model_bytes)
    joiner, start = swarm.add(_LINKS[-1]), swarm.network.now
    while not joiner.version:
        swarm.publish(patch_bytes)
        swarm.network.run(interval, lambda: joiner.version)
    return swarm.network.now - start


def _report_limits(work: Path) -> None:
    table.heading("limit", "at the interface", "off by")
    for flag, mbit in (
        ("--max-upload", 8),
        ("--max-upload", 50),
        ("--max-download", 8),
        ("--max-download", 50),
    ):
        uploading, limit = flag == "--max-upload", (flag, f"{mbit}Mbit")
        with tempfile.TemporaryDirectory(dir=work) as folder, lab([link(1000, 1000)] * 3) as hosts:
            trainer = Trainer(
                hosts[0], Path(folder), checkpoints(work, real=True), *(limit if uploading else ())
            )
            trainer.join(hosts[1]).wait("ready" if uploading else "synced")
            trainer.join(hosts[2], *(() if uploading else limit)).wait("ready")
            counter = hosts[0].sent if uploading else hosts[2].received
            time.sleep(3)
            before, start = counter(), time.time()
            time.sleep(15)
            measured = (counter() - before) / (time.time() - start) / MBIT
        table.row(f"`{' '.join(limit)}`", f"{measured:.2f} Mbit/s", f"{measured / mbit - 1:+.1%}")
