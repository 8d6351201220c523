"""A real S3 server as the mirror, behind links of 50 ms and 100 Mbit/s: delays, requests and bytes."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from benchmark import table
from benchmark.bucket import BUCKET, Link, credentials, seaweed
from benchmark.rivals import paper_diff
from benchmark.runs import Tensors, cast, last_step, repeated
from pulse_p2p import Follower, Publisher
from pulse_p2p.nodes.events import Event
from pulse_p2p.nodes.trainer.publisher import parts_of
from pulse_p2p.records.layout import Layout
from pulse_p2p.text import size

_RATE, _ROUND_TRIP = 100e6 / 8, 0.05
_VERSIONS, _PEERS, _IDLE_SECONDS, _LARGE_PATCH = 16, 8, 20, 60e6


class _Fleet(ExitStack):
    """A trainer and its nodes in this process, with a link for the first and one for the others."""

    def __init__(self, work: Path, port: int, name: str, **options: Any) -> None:
        super().__init__()
        self.url, self._names = f"s3://{BUCKET}/{name}", count()
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(dir=work)))
        self.writing, self.reading = (self.enter_context(Link(port)) for _ in range(2))
        self.events: list[Event] = []
        os.environ.update(credentials(self.writing.port))
        options = {"mirror_only": True, "mirror": self.url, "merge": False, "audit": 0, **options}
        self.trainer = Publisher(
            self.folder / "trainer", "127.0.0.1:0", on_event=self.events.append, **options
        )
        self.callback(self.trainer.close, 0)
        os.environ.update(credentials(self.reading.port))

    def slow_down(self) -> None:
        for link in (self.writing, self.reading):
            link.round_trip, link.rate = _ROUND_TRIP, _RATE

    def follower(self, **options: Any) -> Follower:
        home, invite = self.folder / str(next(self._names)), self.trainer.invite
        follower = Follower(
            invite, home, "127.0.0.1:0", mirror=self.url, on_event=self.events.append, **options
        )
        return self.enter_context(follower)

    def publish(self, weights: Tensors) -> int:
        """Returns once the mirror has it."""
        version, mirror = self.trainer.publish(weights).result(), parts_of(self.trainer).node.mirror
        _until(lambda: (mirror and mirror.last >= version) or self.trainer.node.error)
        parts_of(self.trainer).versions.check()
        return version

    def time_of(self, kind: str, version: int) -> float:
        return max(e["time"] for e in self.events if (e["event"], e.get("version")) == (kind, version))


def report(work: Path) -> None:
    old, new = map(cast, last_step(work))
    table.heading("through a bucket", "measured", "against")
    with seaweed() as port:
        fleet = partial(_Fleet, work, port)
        with fleet("alone") as alone:
            _report_one_node(alone, old, new)
        for is_only in (True, False):
            with fleet(f"swarm-{is_only}", mirror_only=is_only) as swarm:
                _report_egress(swarm, old, new)
        with fleet("large") as large:
            _report_large(large, old)
        with fleet("tenfold") as tenfold:
            _report_tenfold(tenfold, old)


def _report_one_node(fleet: _Fleet, old: Tensors, new: Tensors) -> None:
    fleet.publish(old)
    snapshot = fleet.writing.up
    fleet.slow_down()
    follower = _report_join(fleet, "a first join")

    before = fleet.reading.requests.total()
    time.sleep(_IDLE_SECONDS)
    table.row(
        "requests of an idle node",
        f"{(fleet.reading.requests.total() - before) / _IDLE_SECONDS:.2f} a second",
        "",
    )

    beyond, written, read, random = [], [], [], Random(0)
    for number in range(_VERSIONS):
        time.sleep(random.random())  # so that versions fall anywhere between two looks
        up, down = fleet.writing.up, fleet.reading.down
        follower.wait(version := fleet.publish(old if number % 2 else new))
        transfers = 2 * fleet.trainer.patch_bytes / _RATE
        beyond.append(fleet.time_of("synced", version) - fleet.time_of("published", version) - transfers)
        if not number % 2:  # the steps in between go backwards
            written.append(fleet.writing.up - up)
            read.append(fleet.reading.down - down)
            patch = fleet.trainer.patch_bytes
    table.row(
        "`published` to `synced`, beyond the two transfers",
        f"median {statistics.median(beyond):.2f} s, worst {max(beyond):.2f} s",
        f"{transfers:.2f} s of transfers",
    )
    paper = len(paper_diff(old, new))
    for label, amounts in (("written", written), ("read by a node", read)):
        each = statistics.mean(amounts)
        table.row(
            f"bytes {label} for a version, with HTTP",
            size(each),
            f"{paper / each:.2f} times fewer than {size(paper)}",
        )
    between = sum(tensor.nbytes for tensor in old.values()) // 2 // patch
    table.row(
        "snapshots, spread over the versions between",
        size(snapshot / between),
        f"{size(snapshot)} in {between}",
    )


def _report_join(fleet: _Fleet, label: str) -> Follower:
    began, before = time.time(), fleet.reading.down
    (follower := fleet.follower(mirror_only=True)).wait(version := fleet.trainer.version)
    seconds, fetched = fleet.time_of("synced", version) - began, fleet.reading.down - before
    table.row(label, f"{size(fetched)} in {seconds:.1f} s", f"{fetched / seconds / _RATE:.0%} of the link")
    return follower


def _report_egress(fleet: _Fleet, old: Tensors, new: Tensors) -> None:
    fleet.publish(old)
    peers: list[Follower] = []
    for _ in range(_PEERS):
        peers.append(fleet.follower(peers=[address for peer in peers for address in peer.addresses]))
        peers[-1].wait(1)
    _until(lambda: all(peer.node.activity().neighbours >= _PEERS - 1 for peer in peers))
    fleet.slow_down()
    shares = []
    for number in range(_VERSIONS // 2):
        time.sleep(2)
        before, version = fleet.reading.down, fleet.publish(old if number % 2 else new)
        for peer in peers:
            peer.wait(version)
        time.sleep(2)
        shares.append((fleet.reading.down - before) / fleet.trainer.patch_bytes)
    where = (
        "writes to the bucket alone" if fleet.trainer.options.mirror_only else "is one of their neighbours"
    )
    measured = f"mean {statistics.mean(shares):.2f} patches, worst {max(shares):.2f}"
    table.row(f"egress for {_PEERS} peers, if the trainer {where}", measured, "")


def _report_large(fleet: _Fleet, old: Tensors) -> None:
    """Noise in the low bits of some tensors makes the large patch."""
    fleet.publish(weights := cast(old))
    left, generator = _LARGE_PATCH, torch.Generator().manual_seed(0)
    for tensor in weights.values():
        part = tensor.view(torch.int16).view(-1)[: max(int(left), 0)]
        part ^= torch.randint(0, 256, part.shape, dtype=torch.int16, generator=generator)
        left -= len(part) * 1.08
    fleet.slow_down()
    before = fleet.writing.requests.total()
    fleet.publish(weights)
    requests = fleet.writing.requests.total() - before
    table.row(f"requests to publish a patch of {size(fleet.trainer.patch_bytes)}", requests, "")


def _report_tenfold(fleet: _Fleet, old: Tensors) -> None:
    """The weights are mapped from a file, and the trainer leaves first, to spare memory."""
    save_file(repeated(old, 10), path := fleet.folder / "model.safetensors")
    fleet.publish(load_file(path))
    fleet.trainer.close()
    parts_of(fleet.trainer).author.replica.reshape(Layout.of((), {}))
    fleet.slow_down()
    _report_join(fleet, "a first join, at ten times the size")


def _until(holds: Callable[[], object]) -> None:
    deadline = time.monotonic() + 600
    while not holds():
        if time.monotonic() > deadline:
            raise SystemExit("The fleet has stalled.")
        time.sleep(0.01)
