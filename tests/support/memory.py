"""The production cores and writers with real weights, on the simulator's network."""

import copy
from dataclasses import replace
from random import Random

from pulse_p2p.checkpoints.tensors import TensorSource
from pulse_p2p.nodes.seed import work_without_weights
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import Credentials, Grant
from pulse_p2p.swarm import messages
from pulse_p2p.swarm.commands import Holdings
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.sim.network import Host, Network
from pulse_p2p.swarm.tuning import Tuning
from pulse_p2p.versions.author import Author
from pulse_p2p.versions.replica_writer import ReplicaWriter
from pulse_p2p.versions.supplier import OriginWeights, read_block
from pulse_p2p.weights.capture import Capture
from pulse_p2p.weights.grid import GridSource
from tests.support.replicas import replica_tensor
from tests.support.weights import assert_same, clone

OWNER, TRAINER = SigningKey(b"o" * 32), SigningKey(b"t" * 32)
CREDENTIALS = Credentials.found(OWNER, TRAINER, "test", b"nonce")


class Peer(Host):
    def __init__(self, swarm, name, *, is_trainer=False, is_seed=False):
        random = Random(f"{swarm.seed}{name}")
        core = Core(CREDENTIALS.swarm, swarm.tuning, random, is_trainer=is_trainer, is_seed=is_seed)
        super().__init__(name, core, work_without_weights if is_seed else self._work)
        self.swarm, self.writer = swarm, ReplicaWriter(None, self._committed)
        self.replica = self.writer.replica
        self.commits, self.author, self.flipped = [], None, False
        self.writer.on_damage = lambda: setattr(self.core.planner, "is_suspect", True)

    @property
    def version(self):
        return self.writer.synced.version if self.writer.synced else 0

    @property
    def received(self):
        return self.core.traffic.from_trainer + self.core.traffic.from_peers

    def limit(self, **rates):
        self.link = replace(self.link, **rates)

    def lose(self, version, indices=None):
        """From now on it cannot supply these chunks of a version, or any of them."""
        read = self.core.cache.read

        def without(item):
            lost = item.kind == messages.Kind.CHUNK and item.version == version
            return None if lost and (indices is None or item.index in indices) else read(item)

        self.core.cache.read = without

    def _work(self, command):
        if self.author:
            return read_block(self.replica, self.author.last, command, self.writer.origin)
        result = self.writer.run(command)
        self.writer.finish_saving()  # so that a test knows what is on disk
        return result

    def _committed(self, info, via):
        """Whatever a test does to the swarm, every commit must be exactly what the trainer published."""
        if not self.flipped:
            self.check(info)
        self.commits.append((info.version, via))

    def check(self, info):
        held = {name: replica_tensor(self.replica, name) for name in self.replica.layout.served.specs}
        assert_same(held, self.swarm.weights[info.announcement.id])


class Swarm(Network):
    def __init__(self, seed=0, grid=None, **tuning):
        super().__init__(through_bytes=True)
        self.seed, self.grid, self.tuning = seed, grid, Tuning(**tuning)
        self.published, self.peers = {}, self.hosts
        self.weights = {}  # by the id of their manifest, which may have been voided
        self.trainer = self.add_trainer("trainer", Author(CREDENTIALS, TRAINER, None))

    def add_trainer(self, name, author, *neighbours):
        self.hosts[name] = peer = Peer(self, name, is_trainer=True)
        peer.author, peer.replica = author, author.replica
        for other in neighbours:
            self.connect(name, other)
        return peer

    def copy_trainer(self, name, *neighbours, credentials=None, key=None):
        """As from a copy of its home folder."""
        original = self.trainer.author
        author = Author(credentials or original._credentials, key or original._key, None)
        Capture.take(original.replica, author.replica, 0).commit(original.last.version)
        author.last = original.last
        peer = self.add_trainer(name, author, *neighbours)
        peer.core.hold(author.last, (), Holdings(0, True), self.now)
        peer.grid = copy.deepcopy(self.grid)
        return peer

    def hand_over(self, name, *neighbours, first=None):
        """To a new key, keeping what the trainer signed."""
        last, key = self.trainer.author.last, SigningKey(name.encode().ljust(32))
        first = first or 1 + max(last.version, *(peer.core.cache.ledger.head for peer in self.peers.values()))
        epoch = self.trainer.author.grant.epoch + 1
        grant = Grant(1, CREDENTIALS.swarm, epoch, key.public, first, last.version, last.announcement.id)
        self.trainer = self.copy_trainer(
            name, *neighbours, credentials=CREDENTIALS.granting(OWNER, grant), key=key
        )

    def add(self, name, *neighbours, start_from=None, is_seed=False):
        self.hosts[name] = peer = Peer(self, name, is_seed=is_seed)
        if start_from:
            peer.writer.start_from, peer.core.planner.start.unread = TensorSource(start_from), True
        for other in neighbours:
            self.connect(name, other)
        return peer

    def publish(self, weights, by=None, files=None, is_last=False):
        author, grid = (by.author, getattr(by, "grid", None)) if by else (self.trainer.author, self.grid)
        author.is_on_grid, source = bool(grid), TensorSource(weights)
        if grid and grid.by_rows and not author.last:  # as a swarm that release 445bd2f began
            layout = source.layout.with_codes({name for name in weights if weights[name].ndim > 1}, 0)
            capture = Capture.take(GridSource(source, layout), author.replica, -1)
        else:
            capture = author.capture(source)
        written = author.write(capture, None, files or {}, is_last=is_last)
        self.weights[written.info.announcement.id] = grid.served(weights) if grid else clone(weights)
        if not by:
            self.published[written.info.version] = self.weights[written.info.announcement.id]
        (by or self.trainer).core.hold(written.info, written.chunks, Holdings(0, True), self.now)
        if written.info.version == 1:
            first = TensorSource(clone(weights))
            first = GridSource(first, written.info.layout) if self.grid else first
            self.trainer.writer.origin = OriginWeights(first, written.info.origin())
            self.trainer.core.planner.start.is_origin = True
        return written.info.manifest

    def settle(self, *peers, within=60):
        """Runs until these peers, or all that keep weights, hold the last version. Returns the seconds."""
        keeping = [p for p in self.peers.values() if not p.author and p.work == p._work]
        peers, start = peers or keeping, self.now

        def behind():
            head = self.trainer.author.last.announcement.id
            return {
                p.name: p.version for p in peers if not p.version or p.writer.synced.announcement.id != head
            }

        self.run(within, lambda: not behind())
        assert not behind()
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
