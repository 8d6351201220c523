"""How long a version takes to reach everyone over limited links, and what it costs."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmark import rival_swarms, table
from benchmark.cases import CASES, Case
from benchmark.lab import Host, lab
from benchmark.swarms import Trainer, checkpoints
from pulse_p2p.swarm.sim.swarm import MBIT, Swarm
from pulse_p2p.text import size


def _versions(case: Case) -> range:
    """A small patch's time varies more, since one round of the DHT counts for much in it."""
    return range(11 if case.real else 5)


@dataclass(frozen=True)
class Measured:
    patch: int
    seconds: list[float]  # for each version
    trainer: float  # its upload at the interface, in patches
    on_streams: float  # the share of bytes that is not one copy of the patch for each peer
    at_interfaces: float
    least_upload: float  # of any peer, in patches
    cpu: float  # seconds of all nodes and their daemons, for each GB of patches delivered


def measure(case: Case, hosts: list[Host], work: Path, folder: Path) -> Measured:
    """Bytes are counted over all the versions and the pauses between them, so the DHT's are among them."""
    for host in hosts if case.falls_from else ():
        host.limit(case.falls_from * MBIT)
    trainer = Trainer(hosts[0], folder, checkpoints(work, real=case.real), "--no-merge")
    seeds = [trainer.add_seed(hosts[-1])] if case.seed else []
    nodes = trainer.followers(hosts[1 : len(hosts) - len(seeds)], fetch=bool(case.falls_from))
    for host in hosts if case.falls_from else ():
        host.limit(host.link.up)
    laggards = hosts[1 + len(case.peers) :][: len(case.slow)]
    cpu = -sum(host.cpu_seconds() for host in hosts)
    counted, kind = nodes[: len(case.peers)], "synced" if case.real else "fetched"
    seconds, patches, uploads = [], [], []
    before = [host.sent() for host in hosts]
    slow = -sum(host.received() for host in laggards)  # what those took is not waste
    for _ in _versions(case):
        sent, published = hosts[0].sent(), trainer.publish()
        seconds.append(max(node.wait(kind, trainer.version)["time"] for node in counted) - published["time"])
        uploads.append((hosts[0].sent() - sent) / published["patch_bytes"])
        patches.append(published["patch_bytes"])
        for node in counted:
            node.wait("synced", trainer.version)
    cpu += sum(host.cpu_seconds() for host in hosts)
    sent_by = [host.sent() - start for host, start in zip(hosts, before, strict=True)]
    slow += sum(host.received() for host in laggards)
    carried = sum(
        node.wait("synced", trainer.version)["total_received"] - node.wait("synced")["total_received"]
        for node in counted
    )
    carried += trainer.publish()["total_received"] - trainer.node.wait("published", 2)["total_received"]
    for node in (trainer.node, *nodes, *seeds):
        node.stop(kill=True)
    useful = sum(patches) * len(counted)
    return Measured(
        round(statistics.median(patches)),
        seconds,
        statistics.median(uploads),
        1 - useful / carried,
        1 - useful / (sum(sent_by) - slow),
        min(sent_by[1 : 1 + len(counted)]) / sum(patches),
        cpu / useful * 1e9,
    )


def predict(case: Case, patch: int, model_bytes: int) -> float:
    swarm = Swarm(case.trainer, case.links[1:], model_bytes)
    counted, seconds = swarm.followers[: len(case.peers)], []
    for _ in _versions(case):
        seconds.append(max(swarm.spread(patch, counted)))
        swarm.network.run(2)
    return statistics.median(seconds)


def report(work: Path, names: Sequence[str] = (), rivals: bool = True) -> None:
    table.heading(
        "case",
        "patch",
        "bound",
        "pulse, in bounds (range)",
        "simulated",
        "libtorrent",
        "trainer's upload: pulse, libtorrent",
        "least upload of a peer",
        "overhead: streams, interfaces",
        "CPU seconds a GB",
    )
    for case in (CASES[name] for name in names or CASES):
        model_bytes = checkpoints(work, real=case.real)[0].stat().st_size
        with tempfile.TemporaryDirectory(dir=work) as name, lab(case.links) as hosts:
            ours, torrent = measure(case, hosts, work, Path(name)), None
            if rivals:
                time.sleep(2)  # for what the killed nodes left in the queues
                torrent = rival_swarms.torrent(hosts, len(case.peers), ours.patch, Path(name))
        bound = case.bound(ours.patch)
        simulated = None if case.seed or case.falls_from else predict(case, ours.patch, model_bytes)
        ratios = [seconds / bound for seconds in ours.seconds]
        table.row(
            case.title,
            size(ours.patch),
            f"{bound:.1f} s",
            f"**{statistics.median(ratios):.2f}** ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{simulated / bound:.2f}" if simulated else "-",
            f"{torrent[0] / bound:.2f}" if torrent else "-",
            f"{ours.trainer:.2f}, " + (f"{torrent[1]:.2f}" if torrent else "-"),
            f"{ours.least_upload:.2f}",
            f"{ours.on_streams:.1%}, {ours.at_interfaces:.1%}",
            f"{ours.cpu:.0f}",
        )
