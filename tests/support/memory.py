"""The production cores and keepers with real weights, on the simulator's network."""

from dataclasses import replace
from random import Random

from pulse_p2p.protocol import messages
from pulse_p2p.protocol.commands import Holdings, ReadBlock
from pulse_p2p.protocol.core import Core
from pulse_p2p.protocol.tuning import Tuning
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.roles.author import Author
from pulse_p2p.roles.keeper import Keeper
from pulse_p2p.roles.seed import work_without_weights
from pulse_p2p.roles.supplier import OriginWeights, read_block
from pulse_p2p.sim.network import Host, Network
from pulse_p2p.weights.feed import replica_tensor
from pulse_p2p.weights.tensors import TensorSource
from tests.support.weights import assert_same, clone

OWNER, TRAINER = SigningKey(b"o" * 32), SigningKey(b"t" * 32)
CREDENTIALS = Credentials.found(OWNER, TRAINER, "test", b"nonce")


class Peer(Host):
    def __init__(self, swarm, name, *, is_trainer=False, is_seed=False):
        random = Random(f"{swarm.seed}{name}")
        core = Core(CREDENTIALS.swarm, swarm.tuning, random, is_trainer=is_trainer, is_seed=is_seed)
        super().__init__(name, core, work_without_weights if is_seed else self._work)
        self.swarm, self.keeper = swarm, Keeper(None, self._committed)
        self.replica = self.keeper.replica
        self.commits = []

    @property
    def version(self):
        return self.commits[-1][0] if self.commits else 0

    @property
    def received(self):
        return self.core.traffic.from_trainer + self.core.traffic.from_peers

    def limit(self, **rates):
        self.link = replace(self.link, **rates)

    def lose(self, version, indices=None):
        """From now on it cannot supply these chunks of a version, or any of them."""
        read = self.core.library.read

        def without(item):
            lost = item.kind == messages.Kind.CHUNK and item.version == version
            return None if lost and (indices is None or item.index in indices) else read(item)

        self.core.library.read = without

    def _work(self, command):
        if isinstance(command, ReadBlock):
            return read_block(self.replica, command, self.keeper.origin)
        return self.keeper.run(command)

    def _committed(self, commit):
        """Whatever a test does to the swarm, every commit must be exactly what the trainer published."""
        held = {name: replica_tensor(self.replica, name) for name in self.replica.layout.specs}
        assert_same(held, self.swarm.published[commit.info.version])
        self.commits.append((commit.info.version, commit.via))


class Swarm(Network):
    def __init__(self, seed=0, **tuning):
        super().__init__(through_bytes=True)
        self.seed, self.tuning = seed, Tuning(**tuning)
        self.published, self.peers = {}, self.hosts
        self._author = Author(CREDENTIALS, TRAINER, None)
        self.hosts["trainer"] = self.trainer = Peer(self, "trainer", is_trainer=True)
        self.trainer.replica = self._author.replica

    def add(self, name, *neighbours, start_from=None, is_seed=False):
        self.hosts[name] = peer = Peer(self, name, is_seed=is_seed)
        if start_from:
            peer.keeper.start_from, peer.core.planner.start.unread = TensorSource(start_from), True
        for other in neighbours:
            self.connect(name, other)
        return peer

    def publish(self, weights):
        written = self._author.write(self._author.capture(TensorSource(weights)), None, None)
        self.published[written.info.version] = clone(weights)
        self.trainer.core.hold(written.info, written.chunks, Holdings(0, True), self.now)
        if written.info.version == 1:
            self.trainer.keeper.origin = OriginWeights(TensorSource(self.published[1]), written.info.origin())
            self.trainer.core.planner.start.is_origin = True
        return written.info.manifest

    def settle(self, *peers, within=60):
        """Runs until these peers, or all that keep weights, hold the last version. Returns the seconds."""
        keeping = [p for p in self.peers.values() if p is not self.trainer and p.work == p._work]
        peers, start = peers or keeping, self.now
        self.run(within, lambda: all(peer.version == max(self.published) for peer in peers))
        assert {peer.name: peer.version for peer in peers} == {
            peer.name: max(self.published) for peer in peers
        }
        elapsed = self.now - start
        self.run(0.1)
        return elapsed


def started(run, *names, **tuning):
    """Everyone is a neighbour of everyone, and holds version 1."""
    swarm = Swarm(**tuning)
    swarm.publish(run.weights)
    for name in names:
        swarm.add(name, *swarm.peers)
    swarm.settle()
    return swarm
