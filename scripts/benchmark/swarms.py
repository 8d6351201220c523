"""A trainer and followers as real `pulse` processes on a lab's hosts."""

import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmark.lab import Host
from benchmark.runs import cast, last_step
from pulse_p2p.codec import warmup
from pulse_p2p.demo.process import NodeProcess
from pulse_p2p.nodes.events import Event

_DENSE_ELEMENTS = 13_900_000  # which makes a patch of 20 MB
_MEETING_SECONDS = 25  # two looks at the DHT, and a dial that gets no answer


def checkpoints(work: Path, *, real: bool) -> list[Path]:
    """Two checkpoints to publish in turn: the main run's last two, or a small model that changes densely."""
    paths = [work / f"{'real' if real else 'dense'}_{n}.safetensors" for n in range(2)]
    if not all(path.exists() for path in paths):
        random = torch.Generator().manual_seed(0)
        dense = ({"weight": 0.02 * torch.randn(_DENSE_ELEMENTS, generator=random)} for _ in paths)
        for weights, path in zip(last_step(work) if real else dense, paths, strict=True):
            save_file(cast(weights), work / "saving")
            (work / "saving").rename(path)
    return paths


class Trainer:
    def __init__(self, host: Host, folder: Path, sources: list[Path], *options: object) -> None:
        self._watched, self._sources, self._steps = folder / "checkpoints", sources, 0
        self._folder = folder
        self._watched.mkdir()
        warmup.encoder()  # so that no node is still compiling while it is timed
        warmup.decoder()
        self.save()
        self._start = partial(host.pulse, folder / "trainer", "publish", self._watched, *options)
        self.node = self._start()
        self.invite = self.node.wait("ready")["invite"]
        self.version = self.node.wait("published")["version"]

    def add_seed(self, host: Host) -> NodeProcess:
        """As docs/internet.md describes it."""
        self.node.stop()
        seed = host.pulse(self._folder / "seed", "seed", self.invite)
        self.node = self._start("--peer", seed.wait("ready")["addresses"][0])
        self.invite = self.node.wait("ready")["invite"]
        self.version = self.node.wait("published")["version"]
        return seed

    def save(self) -> None:
        """Puts the next checkpoint where `pulse publish` finds it."""
        os.link(
            self._sources[self._steps % len(self._sources)], self._watched / f"step_{self._steps}.safetensors"
        )
        self._steps += 1

    def publish(self) -> Event:
        self.save()
        self.version += 1
        return self.node.wait("published", self.version)

    def join(self, host: Host, *options: object) -> NodeProcess:
        return host.pulse(self._folder / host.address, "join", self.invite, *options)

    def followers(self, hosts: Sequence[Host], *options: object, fetch: bool = False) -> list[NodeProcess]:
        """Unless they `fetch` it, they start from the first checkpoint, which saves time."""
        nodes = [
            self.join(host, *([] if fetch else ["--from", self._sources[0]]), *options) for host in hosts
        ]
        for node in nodes:
            node.wait("synced", self.version)
        time.sleep(_MEETING_SECONDS)
        return nodes
