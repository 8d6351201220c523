"""Large swarms with a 7B model's patch, in the simulator."""

import math
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

from benchmark import table
from benchmark.cases import link
from pulse_p2p.swarm.sim.network import CONE, Link
from pulse_p2p.swarm.sim.swarm import Swarm, bound

_MODEL, _PATCH = 14 * 10**9, 60 * 10**6  # 0.86% of 7 billion weights, at 8 bits a change
_MEETING_SECONDS = 60
_SIZES = (10, 30, 100, 300, 1000)
_KINDS = {False: "equal links", True: "home links"}
_LEAVING, _BEHIND_NAT, _FAILING_PAIRS = 0.1, 0.9, 0.3


@dataclass(frozen=True)
class Outcome:
    bound: float
    seconds: list[float]  # sorted
    messages: float  # received by each peer
    trainer: float  # its upload, in patches

    def share(self, share: float) -> float:
        """When that share of the peers was done, in bounds."""
        return self.seconds[math.ceil(share * len(self.seconds)) - 1] / self.bound


def _equal(_: Random) -> Link:
    return link(20, latency=0.015)


def _homes(random: Random) -> Link:
    up = random.choice([5, 10, 20, 20, 50])
    home = link(up, max(5 * up, 50), latency=random.uniform(0.005, 0.05))
    return replace(home, dialable=False, router=CONE) if random.random() < _BEHIND_NAT else home


def simulate(count: int, *, homes: bool, model: int = _MODEL, patch: int = _PATCH) -> Outcome:
    """Of two versions, the second: by then the nodes know their links. Among homes, some leave meanwhile."""
    random, trainer = Random(count), _equal(Random())
    links = [(_homes if homes else _equal)(random) for _ in range(count)]
    swarm = Swarm(trainer, links, model, seed=count, failing_pairs=_FAILING_PAIRS)
    swarm.network.run(_MEETING_SECONDS)
    swarm.spread(min(patch, _PATCH // 16))
    leaving = random.sample(swarm.followers, int(_LEAVING * count)) if homes else []
    staying = [peer for peer in swarm.followers if peer not in leaving]
    least = bound(patch, trainer, [peer.host.link for peer in staying])
    for peer in leaving:
        swarm.network.at(swarm.network.now + random.uniform(0, least), partial(swarm.remove, peer))
    before, sent = sum(peer.host.messages for peer in staying), swarm.trainer.host.sent
    seconds = sorted(swarm.spread(patch, staying))
    messages = (sum(peer.host.messages for peer in staying) - before) / len(staying)
    return Outcome(least, seconds, messages, (swarm.trainer.host.sent - sent) / patch)


def report(_: Path) -> None:
    table.heading(
        "simulated swarm", "peers", "bound", "half", "95%", "all", "messages a peer", "trainer's upload"
    )
    with ProcessPoolExecutor() as pool:
        runs = {
            (count, homes): pool.submit(simulate, count, homes=homes) for count in _SIZES for homes in _KINDS
        }
        for (count, homes), run in runs.items():
            outcome = run.result()
            shares = (f"{outcome.share(share):.2f}" for share in (0.5, 0.95, 1))
            work_done = f"{outcome.messages:.0f}", f"{outcome.trainer:.2f}"
            table.row(_KINDS[homes], count, f"{outcome.bound:.0f} s", *shares, *work_done)
