"""How much longer honest peers take when 30% of a simulated swarm turn bad at once."""

import statistics
from concurrent.futures import ProcessPoolExecutor
from random import Random

from pulse_p2p.swarm.sim.network import Link
from pulse_p2p.swarm.sim.swarm import MBIT, Swarm
from tests.support.liars import LIARS

LINK = Link(20 * MBIT, 100 * MBIT, 0.015)
KINDS = {kind.__name__: kind for kind in LIARS} | {"leaving": None}


def seconds(kind, seed, peers=30, patch=8 * 10**6):
    """Until the last honest peer holds each of two versions. The bad ones turn as the first is published."""
    swarm, random = Swarm(LINK, [LINK] * peers, 10**9, seed), Random(seed)
    swarm.network.run(10)
    swarm.spread(patch // 8)
    bad = random.sample(swarm.followers, round(0.3 * peers)) if kind != "normal" else []
    for peer in bad:
        if behave := KINDS[random.choice(sorted(KINDS)) if kind == "mixed" else kind]:
            behave(swarm.network, peer.host)
        else:
            swarm.network.at(swarm.network.now + patch / LINK.up / 3, lambda peer=peer: swarm.remove(peer))
    honest = [peer for peer in swarm.followers if peer not in bad]
    return [max(swarm.spread(patch, honest, 300)) for _ in range(2)]


def report(seeds=3):
    with ProcessPoolExecutor() as pool:
        runs = {k: [pool.submit(seconds, k, s) for s in range(seeds)] for k in ("normal", *KINDS, "mixed")}
        normal = statistics.median(each for run in runs.pop("normal") for each in run.result())
        print(f"Normally {normal:.1f} s.\n\n| 30% are | median | worst |\n|---|---|---|")
        for kind, started in runs.items():
            ratios = [each / normal for run in started for each in run.result()]
            print(f"| {kind} | {statistics.median(ratios):.2f} | {max(ratios):.2f} |", flush=True)
