"""Speed and cost in simulated time, which is the same on every machine."""

import math
import statistics

import pytest

from pulse_p2p.swarm.gossip import uplink
from pulse_p2p.swarm.sim.network import Link
from pulse_p2p.swarm.sim.swarm import MBIT, Swarm, bound
from pulse_p2p.swarm.sim.weights import PACKED

pytestmark = pytest.mark.slow

MB = 10**6


def link(up, down=math.inf, latency=0.005, dialable=True):
    return Link(up * MBIT, down * MBIT, latency, dialable)


def in_bounds(swarm, patch, peers=None):
    """The time for the second of two versions, when each node knows its link."""
    peers = peers or swarm.followers
    swarm.spread(patch // 2, peers)
    swarm.network.run(3)
    return max(swarm.spread(patch, peers)) / bound(
        patch, swarm.trainer.host.link, [p.host.link for p in peers]
    )


def test_the_bound_is_the_tightest_of_its_three_terms():
    assert bound(100, Link(10), [Link(100)] * 4) == 10
    assert bound(100, Link(100), [Link(100), Link(100, 4)]) == 25
    assert bound(100, Link(60), [Link(10)] * 4) == 4


def test_the_model_charges_a_lone_peer_the_bound_and_the_headers():
    assert 1.04 < in_bounds(Swarm(link(20), [link(20)], 10 * MB), 10 * MB) < 1.1
    assert 1.04 < in_bounds(Swarm(link(100), [link(20, 5)], 10 * MB), 5 * MB) < 1.1


def test_a_seed_gives_the_same_run_and_another_seed_another():
    def times(seed):
        return Swarm(link(5), [link(5)] * 6, 10 * MB, seed).spread(MB)

    assert times(1) == times(1) != times(2)


@pytest.mark.parametrize("seed", range(3))
def test_slow_equal_links(seed):
    swarm, patch = Swarm(link(1), [link(1)] * 8, 269 * MB, seed), 700_000
    assert max(swarm.spread(patch)) < 1.5 * bound(patch, link(1), [link(1)] * 8)
    assert swarm.trainer.host.sent < 1.5 * patch
    assert 8 * patch > 0.8 * sum(peer.host.sent for peer in swarm.peers.values())


def test_one_version_shows_that_the_uplinks_have_slowed():
    swarm, patch = Swarm(link(1000, latency=0), [link(1000, latency=0)] * 8, 269 * MB), 700_000
    for peer, rate in zip(swarm.peers.values(), (50, 1, 5, 20) * 3, strict=False):
        peer.host.link, peer.host.core.uplink.rate = link(1, latency=0), rate * MB
    swarm.spread(patch)
    assert max(peer.host.core.uplink.rate for peer in swarm.peers.values()) < 2 * MBIT
    assert max(swarm.spread(patch)) < 1.35 * bound(patch, link(1), [link(1)] * 8)
    cache = swarm.trainer.host.core.cache
    assert [cache.patches[version].info.chunk_size for version in (2, 3)] == [16384, 8192]


@pytest.mark.parametrize(
    ("peers", "most"),
    [
        ([link(20)] * 16, 1.4),
        ([link(up) for up in (100, 2, 20, 5, 50, 10) * 2], 1.6),
        ([link(20, dialable=n % 2 == 0) for n in range(16)], 2),
        ([link(20, latency=0.025)] * 8, 1.4),
    ],
    ids=["equal", "mixed", "half undialable", "100 ms"],
)
def test_a_large_patch(peers, most):
    swarm = Swarm(link(20, latency=peers[0].latency), peers, 30 * MB)
    assert in_bounds(swarm, 20 * MB) < most
    assert min(peer.host.sent for peer in swarm.followers if peer.host.link.up >= 20 * MBIT) > 5 * MB


def test_a_slow_peer_delays_nobody():
    alone = Swarm(link(20), [link(20)] * 8, 30 * MB)
    beside = Swarm(link(20), [link(20)] * 8 + [link(2, 2)], 30 * MB)
    assert in_bounds(beside, 10 * MB, beside.followers[:8]) < 1.1 * in_bounds(alone, 10 * MB)
    beside.network.run(120, lambda: beside.followers[8].version == 3)
    assert beside.followers[8].version == 3
    assert not any(peer.host.dropped for peer in beside.peers.values())


def test_peers_that_leave_midway_cost_little():
    swarm = Swarm(link(20), [link(20)] * 16, 30 * MB)
    for seconds, peer in enumerate(swarm.followers[:4], 1):
        swarm.network.at(swarm.network.now + seconds, lambda peer=peer: swarm.remove(peer))
    assert max(swarm.spread(20 * MB, swarm.followers[4:])) < 1.5 * bound(20 * MB, link(20), [link(20)] * 12)


def test_work_for_each_peer_does_not_grow_with_the_swarm():
    def messages(count):
        swarm = Swarm(link(2), [link(2)] * count, 10 * MB)
        swarm.network.run(10)
        before = sum(peer.host.messages for peer in swarm.followers)
        assert max(swarm.spread(MB // 4)) < 15
        return (sum(peer.host.messages for peer in swarm.followers) - before) / count

    assert messages(120) < 1.25 * messages(30)


def test_a_join_beside_patches_is_near_the_formula_and_delays_them_little():
    model, patch, down = 60 * MB, 700_000, 10 * MBIT
    swarm, interval = Swarm(link(10), [link(10)] * 6, model), patch / (down / 4)

    def version():
        start, seconds = swarm.network.now, max(swarm.spread(patch))
        swarm.network.run(start + interval - swarm.network.now)
        return seconds

    calm = statistics.median(version() for _ in range(5))
    joiner, start, busy = swarm.add(link(10, 10)), swarm.network.now, []
    while not joiner.version:
        busy.append(version())
        assert len(busy) < 100
    assert min(joiner.synced.values()) - start < 1.3 * -(PACKED * model / (down / 4)) * math.log(1 - 1 / 4)
    assert statistics.median(busy) < 1.2 * calm


def join_beside_endless_patches(seed=0):
    """The blocks that a joiner keeps, and the share of the four followers' uplinks that blocks get.

    Four blocks are on their way at any time, and about as many have arrived, so the parts count too.
    """
    swarm = Swarm(link(10), [link(10)] * 4, 100 * MB, seed)
    joiner, cache, start = (
        swarm.add(link(10)).host.core,
        swarm.followers[0].host.core.cache,
        swarm.network.now,
    )
    for _ in range(45):
        version = swarm.publish(MB // 2)
        # The next version comes while the last chunks of this one are still moving.
        swarm.network.run(5, lambda v=version: v in cache.patches and cache.patches[v].have.bit_count() > 25)
    planner, layout = joiner.planner, joiner.planner.info.layout
    begun = (each for n in joiner.neighbours.values() for each in n.downloads.open.values())
    fetched = PACKED * (layout.nbytes - planner.missing_bytes) + sum(d.size for d in begun if d.item.is_block)
    uplinks = 4 * 10 * MBIT * (swarm.network.now - start)
    return len(layout.blocks) - planner.missing.bit_count(), fetched / uplinks


def test_patches_that_never_pause_do_not_starve_a_joiner(monkeypatch):
    """While chunks are moving, blocks may have an eighth of each uplink. It should get most of that."""
    kept, share = join_beside_endless_patches()
    assert kept and share > 2 / 3 / 8
    monkeypatch.setattr(uplink, "_BLOCK_SHARE", 0)
    assert join_beside_endless_patches()[1] < 0.1 / 8  # so it is not pauses that let it through


def test_the_trainer_sees_when_most_of_the_swarm_is_behind():
    swarm = Swarm(link(10), [link(10)] * 5 + [link(1, 1)], 8 * MB)
    core, network = swarm.trainer.host.core, swarm.network
    assert not core.swarm_is_behind(network.now)
    swarm.publish(2 * MB)
    network.run(1)
    assert core.swarm_is_behind(network.now)
    network.run(3)
    assert not core.swarm_is_behind(network.now)
    assert swarm.followers[-1].version == 1
