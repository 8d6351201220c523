"""What nodes take from a mirror and what from peers, on the simulated network."""

from collections import Counter
from dataclasses import replace
from functools import partial
from random import Random

import pytest

from pulse_p2p.codec import planes
from pulse_p2p.limits import HISTORY
from pulse_p2p.swarm.messages import VERSION_BYTES, Kind
from pulse_p2p.swarm.sync.mirror import Stock
from tests.support.memory import Swarm
from tests.support.weights import Run


class Mirror:
    """It has what the trainer publishes through it. Each reader looks once a second."""

    def __init__(self, run):
        self.swarm, self.run, self.seconds, self.is_down = Swarm(), run, 0.1, False
        self.sent, self.stock, self.spoils = Counter(), None, lambda item: False
        self._items, self._snapshots, self._blobs, self._random = {}, (), {}, Random(0)
        self.publish(is_snapshot=True)

    def publish(self, is_snapshot=False):
        version, trainer = self.swarm.publish(self.run.step()).version, self.swarm.trainer
        info, patch = trainer.author.last, trainer.core.cache.patches.get(version)
        self._items[Kind.MANIFEST, version, 0] = info.announcement.raw
        self._items |= {
            (Kind.CHUNK, version, n): chunk for n, chunk in enumerate(patch.chunks if patch else ())
        }
        if is_snapshot:
            self._snapshots, self._blobs = (*self._snapshots, version), self._blobs | info.blobs
            for place, block in enumerate(info.layout.blocks):
                packed = planes.pack(trainer.replica.read(block))
                self._items[Kind.BLOCK, version, place] = version.to_bytes(VERSION_BYTES, "little") + packed
        self.stock = Stock(info.announcement, self._snapshots, frozenset(self._blobs))
        return patch.info.size if patch else 0

    def reader(self, name, *neighbours, is_only=False, **options):
        peer = self.swarm.add(name, *neighbours, **options)
        peer.core.use_mirror(self._random, is_only=is_only)
        peer.on_fetch = partial(self._fetch, peer)
        self.swarm.at(self.swarm.now + self._random.random(), partial(self._look, peer))
        return peer

    def _look(self, peer):
        if peer.name in self.swarm.peers:
            peer.core.stocked(None if self.is_down else self.stock, self.swarm.now)
            self.swarm.wake(peer)
            self.swarm.at(self.swarm.now + 1, partial(self._look, peer))

    def _fetch(self, peer, command):
        for item, _ in command.items:
            self.swarm.at(self.swarm.now + self.seconds, partial(self._answer, peer, item))

    def _answer(self, peer, item):
        data = (
            self._blobs[item.key]
            if item.kind == Kind.BLOB
            else self._items[item.kind, item.version, item.index]
        )
        self.sent[item.kind] += len(data)
        data = data[:20] + bytes([data[20] ^ 1]) + data[21:] if self.spoils(item) else data
        peer.core.mirrored(item, None if self.is_down else data, self.swarm.now)
        self.swarm.wake(peer)


def fleet(count, *first):
    mirror, names = Mirror(Run(rate=1e-4)), [f"peer{n}" for n in range(count)]
    for place, name in enumerate(names):
        mirror.reader(name, *first, *names[:place])
    mirror.swarm.settle()
    mirror.swarm.run(2)
    return mirror


@pytest.mark.parametrize("seconds", [0.1, 4.0])
def test_neighbours_fetch_a_patch_once_between_them(seconds):
    mirror = fleet(8)
    mirror.seconds = seconds
    for _ in range(2):
        mirror.sent.clear()
        patch = mirror.publish()
        assert mirror.swarm.settle() < seconds + 2.5
        assert mirror.sent[Kind.CHUNK] == patch


def test_the_next_in_turn_fetches_if_the_first_does_not():
    mirror = fleet(4)
    first = min(
        mirror.swarm.peers.values(), key=lambda peer: peer.core.mirror.turn if peer.core.mirror else 1e99
    )
    first.core.mirror._wait = lambda *_: 1e9
    patch = mirror.publish()
    assert mirror.swarm.settle() < 4 and mirror.sent[Kind.CHUNK] == patch


def test_peers_carry_patches_and_the_mirror_fills_a_gap():
    mirror = fleet(3, "trainer")
    assert mirror.sent[Kind.BLOCK] and not mirror.swarm.trainer.core.traffic.sent > 10_000
    mirror.publish()
    mirror.swarm.settle()
    assert not mirror.sent[Kind.CHUNK]
    mirror.swarm.trainer.lose(3, {1})
    patch = mirror.publish()
    mirror.swarm.settle()
    assert 0 < mirror.sent[Kind.CHUNK] < patch
    assert all(peer.commits[-1] == (3, "patch") for peer in mirror.swarm.peers.values() if not peer.author)


def test_a_joiner_ends_its_snapshot_while_versions_and_snapshots_go_on():
    mirror = Mirror(Run())
    mirror.seconds, joiner = 20, mirror.reader("joiner")
    mirror.swarm.run(100, lambda: joiner.core.planner.missing)
    for is_snapshot in (False, True, False):
        mirror.publish(is_snapshot)
        mirror.swarm.run(4)
    mirror.swarm.settle(within=200)
    assert joiner.commits == [(1, "full"), (2, "patch"), (3, "patch"), (4, "patch")]


def test_a_snapshot_that_is_further_back_than_the_ledger_reaches():
    mirror = Mirror(Run(tensors=1, size=2000))
    for _ in range(HISTORY + 10):
        mirror.publish()
    mirror.reader("joiner")
    mirror.swarm.settle()


def test_a_node_that_has_only_the_mirror_does_not_wait_for_patches_that_it_has_dropped():
    mirror = Mirror(Run())
    away = mirror.reader("away", is_only=True)
    mirror.swarm.settle()
    for is_snapshot in (False, False, True):
        mirror.publish(is_snapshot)
    mirror.stock = replace(mirror.stock, snapshots=(4,))
    assert mirror.swarm.settle() < away.core.tuning.patience / 2


@pytest.mark.parametrize("fault", ["down", "slow", "altered", "stale"])
def test_peers_finish_a_join_that_the_mirror_cannot(fault):
    mirror = Mirror(Run())
    mirror.publish()
    for _ in range(12 * (fault == "stale")):
        mirror.swarm.publish(mirror.run.step())
    joiner = mirror.reader("joiner", "trainer")
    mirror.swarm.run(10, lambda: joiner.core.planner.info)
    mirror.is_down, mirror.seconds = fault == "down", 1000 if fault == "slow" else 0.1
    mirror.spoils = lambda item: fault == "altered" and item.is_block
    assert mirror.swarm.settle() < 20 and not joiner.dropped
    mirror.swarm.run(70 * (fault == "stale"))
    assert fault in ("down", "slow") or any(fault in words for words in joiner.said)


def test_a_seed_passes_the_mirrors_patches_on():
    mirror = Mirror(Run())
    follower = mirror.swarm.add("follower", "trainer")
    mirror.swarm.settle()
    mirror.swarm.isolate("trainer")
    mirror.reader("seed", "follower", is_seed=True)
    mirror.publish()
    mirror.swarm.settle(follower)
    assert follower.commits[-1] == (2, "patch") and not mirror.sent[Kind.BLOCK]
