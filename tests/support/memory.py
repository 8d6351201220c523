"""The production cores and keepers, joined in memory under a fake clock, with messages encoded."""

import heapq
from itertools import count
from random import Random

from pulse_p2p.protocol import messages
from pulse_p2p.protocol.commands import Drop, Holdings, ReadBlock, Send, Warn
from pulse_p2p.protocol.core import Core
from pulse_p2p.protocol.tuning import Tuning
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.roles.author import Author
from pulse_p2p.roles.keeper import Keeper, read_block
from pulse_p2p.weights.feed import replica_tensor
from pulse_p2p.weights.tensors import TensorSource
from tests.support.weights import assert_same, clone

OWNER, TRAINER = SigningKey(b"o" * 32), SigningKey(b"t" * 32)
CREDENTIALS = Credentials.found(OWNER, TRAINER, "test", b"nonce")
LATENCY, TICK = 0.01, 0.25


class Peer:
    def __init__(self, swarm, name, tuning, is_trainer=False):
        self.name, self.swarm = name, swarm
        self.core = Core(CREDENTIALS.swarm, tuning, Random(f"{swarm.seed}{name}"), is_trainer=is_trainer)
        self.keeper = Keeper(None, self._committed)
        self.replica = self.keeper.replica
        self.commits, self.dropped, self.warnings = [], [], []
        self.tamper = lambda to, message: message  # returns what is sent instead, or None
        self.uplink = float("inf")  # bytes a second
        self.busy_until = 0.0

    @property
    def version(self):
        return self.commits[-1][0] if self.commits else 0

    def _committed(self, commit):
        """Whatever a test does to the swarm, every commit must be exactly what the trainer published."""
        held = {name: replica_tensor(self.replica, name) for name in self.replica.layout.specs}
        assert_same(held, self.swarm.published[commit.info.version])
        self.commits.append((commit.info.version, commit.via))

    def lose(self, version, indices=None):
        """From now on it cannot supply these chunks of a version, or any of them."""
        read = self.core.library.read

        def without(item):
            lost = item.kind == messages.Kind.CHUNK and item.version == version
            return None if lost and (indices is None or item.index in indices) else read(item)

        self.core.library.read = without


class Swarm:
    def __init__(self, seed=0, **tuning):
        self.seed, self.tuning, self.now = seed, Tuning(**tuning), 100.0
        self.published = {}
        self._author = Author(CREDENTIALS, TRAINER, None)
        self.trainer = Peer(self, "trainer", self.tuning, is_trainer=True)
        self.trainer.replica = self._author.replica
        self.peers = {"trainer": self.trainer}
        self._links, self._queue, self._order = {}, [], count()

    def add(self, name, *neighbours):
        self.peers[name] = peer = Peer(self, name, self.tuning)
        for other in neighbours:
            self.connect(name, other)
        return peer

    def connect(self, one, other):
        self._links[frozenset((one, other))] = next(self._order)
        for a, b in ((one, other), (other, one)):
            self.peers[a].core.connected(b, b == "trainer", self.now)

    def cut(self, one, other):
        if self._links.pop(frozenset((one, other)), None) is not None:
            self.peers[one].core.disconnected(other, self.now)
            self.peers[other].core.disconnected(one, self.now)

    def isolate(self, name):
        for other in self.peers:
            self.cut(name, other)

    def publish(self, weights):
        written = self._author.write(self._author.capture(TensorSource(weights)), None, None)
        self.published[written.info.version] = clone(weights)
        self.trainer.core.hold(written.info, written.chunks, Holdings(0, True), self.now)
        return written.info.manifest

    def run(self, seconds, until=lambda: False):
        deadline, next_tick = self.now + seconds, self.now
        while self.now < deadline and not until():
            if self._queue and self._queue[0][0] <= next_tick:
                self.now, _, peer, action = heapq.heappop(self._queue)
                action()
                self._poll(peer)
            else:
                self.now, next_tick = next_tick, next_tick + TICK
                for peer in self.peers.values():
                    self._poll(peer)

    def settle(self, *peers, within=60):
        """Runs until these peers, or all, hold the last version. Returns the seconds that it took."""
        peers, start = peers or [p for p in self.peers.values() if p is not self.trainer], self.now
        self.run(within, lambda: all(peer.version == max(self.published) for peer in peers))
        assert {peer.name: peer.version for peer in peers} == {
            peer.name: max(self.published) for peer in peers
        }
        elapsed = self.now - start
        self.run(0.1)
        return elapsed

    def _later(self, at, peer, action):
        heapq.heappush(self._queue, (at, next(self._order), peer, action))

    def _poll(self, peer):
        for command in peer.core.poll(self.now):
            if isinstance(command, Send):
                self._send(peer, self.peers[command.peer], peer.tamper(command.peer, command.message))
            elif isinstance(command, Drop):
                peer.dropped.append((command.peer, command.dishonest))
                self.cut(peer.name, command.peer)
            elif isinstance(command, Warn):
                peer.warnings.append(command.text)
            else:
                reading = isinstance(command, ReadBlock)
                result = read_block(peer.replica, command) if reading else peer.keeper.run(command)
                self._later(self.now + 0.02, peer, lambda result=result: peer.core.finished(result, self.now))

    def _send(self, sender, receiver, message):
        if message is None:
            return
        pair, frame = frozenset((sender.name, receiver.name)), messages.encode(message)
        link = self._links.get(pair)
        sender.busy_until = max(sender.busy_until, self.now) + len(frame) / sender.uplink

        def deliver():
            if link is not None and self._links.get(pair) == link:
                receiver.core.received(sender.name, messages.decode(frame), self.now)

        self._later(sender.busy_until + LATENCY, receiver, deliver)
