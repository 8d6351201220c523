"""A seeded swarm: peers that find neighbours by the production rules, come, go and take versions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from random import Random

from pulse_p2p.records.address import Contact, Endpoint
from pulse_p2p.swarm.commands import Holdings, ReadBlock, ReplicaWrite, Result
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.mesh.book import AddressBook
from pulse_p2p.swarm.sim.network import Host, Link, Network
from pulse_p2p.swarm.sim.weights import Numbers, Versions
from pulse_p2p.swarm.tuning import Tuning

MBIT = 125_000
_KNOWN = 64  # peers that a node learns of; the DHT would give it all, and it dials a random few
_DIAL_SECONDS = 1.0


def bound(patch_bytes: float, trainer: Link, peers: Sequence[Link]) -> float:
    """No scheme gets a patch to all the peers sooner."""
    uplinks = trainer.up + sum(link.up for link in peers)
    return patch_bytes * max(1 / trainer.up, 1 / min(link.down for link in peers), len(peers) / uplinks)


@dataclass(eq=False)
class Peer:
    host: Host
    book: AddressBook
    numbers: Numbers
    fetched: dict[int, float] = field(default_factory=dict)  # when it held every chunk of each version
    synced: dict[int, float] = field(default_factory=dict)
    drops_seen: int = 0

    @property
    def version(self) -> int:
        return next(reversed(self.synced), 0)


class Swarm:
    """Starts with every peer holding version 1."""

    def __init__(self, trainer: Link, peers: Sequence[Link], model_bytes: int, seed: int = 0) -> None:
        self.network, self.random = Network(), Random(seed)
        self.peers: dict[str, Peer] = {}
        self.published: dict[int, float] = {}
        self._versions = Versions(model_bytes, self.random)
        self._joined = 0
        self._versions.next(0)
        self.trainer = self.add(trainer, is_trainer=True, whole=True)
        self.followers = [self.add(link, whole=True) for link in peers]
        self.network.run(3 * _DIAL_SECONDS)

    def add(self, link: Link, *, is_trainer: bool = False, whole: bool = False) -> Peer:
        self._joined += 1
        name = f"{self._joined:032d}".replace("0", "z")
        core = Core(
            self._versions.credentials.swarm, Tuning(), Random(self.random.random()), is_trainer=is_trainer
        )
        host = Host(name, core, partial(self._work, name), link, on_fetched=partial(self._fetched, name))
        entry_points = [] if is_trainer else [_contact(self.trainer.host.name)]
        self.peers[name] = peer = Peer(
            host, AddressBook(entry_points, self.random), Numbers(self._versions.layout)
        )
        if whole and (info := self._versions.last):
            core.hold(info, (), peer.numbers.hold(info.version), self.network.now)
            peer.synced[info.version] = self.network.now
        self.network.add(host)
        self._dial(peer)
        return peer

    def remove(self, peer: Peer) -> None:
        del self.peers[peer.host.name]
        self.network.remove(peer.host.name)

    def publish(self, patch_bytes: int) -> int:
        info, chunks = self._versions.next(patch_bytes)
        self.trainer.host.core.hold(info, chunks, self.trainer.numbers.hold(info.version), self.network.now)
        self.trainer.synced[info.version] = self.published[info.version] = self.network.now
        self.network.wake(self.trainer.host)
        self._deduplicate(info.version, chunks)
        return info.version

    def spread(self, patch_bytes: int, peers: Sequence[Peer] = (), within: float = 3600.0) -> list[float]:
        """Publishes a version, and gives the seconds until these peers or all held it; infinity if never."""
        version, peers = self.publish(patch_bytes), peers or self.followers
        waiting = list(peers)

        def done() -> bool:
            while waiting and (waiting[-1].version >= version or waiting[-1].host.name not in self.peers):
                waiting.pop()
            return not waiting

        self.network.run(within, done)
        return [peer.synced.get(version, math.inf) - self.published[version] for peer in peers]

    def _deduplicate(self, version: int, chunks: list[bytes]) -> None:
        """Swaps verified chunks for the trainer's own: a thousand copies would not fit in memory."""
        patches = [peer.host.core.cache.patches.get(version) for peer in self.peers.values()]
        for patch in filter(None, patches):
            patch.chunks = [held and chunk for held, chunk in zip(patch.chunks, chunks, strict=True)]
        if any(peer.version < version for peer in self.peers.values()):
            self.network.at(self.network.now + _DIAL_SECONDS, partial(self._deduplicate, version, chunks))

    def _work(self, name: str, command: ReplicaWrite | ReadBlock) -> Result:
        if (peer := self.peers.get(name)) is None:
            return Holdings(0, False)
        result = peer.numbers.work(command)
        if getattr(result, "whole", False):
            peer.synced.setdefault(peer.numbers.current, self.network.now)
        return result

    def _fetched(self, name: str, version: int) -> None:
        self.peers[name].fetched[version] = self.network.now

    def _dial(self, peer: Peer) -> None:
        core, book, now = peer.host.core, peer.book, self.network.now
        if peer.host.name not in self.peers:
            return
        for name, dishonest in peer.host.dropped[peer.drops_seen :]:
            book.ban(name, now) if dishonest else book.rest(name, now)
        peer.drops_seen = len(peer.host.dropped)
        starving = core.planner.starving(now)
        if starving or len(core.neighbours) < core.tuning.neighbours:
            for name in self.random.sample(list(self.peers), min(len(self.peers), _KNOWN)):
                book.learn(_contact(name), is_trainer=self.peers[name].host.core.is_trainer)
            for entry in book.to_dial(
                core.tuning.neighbours, {*core.neighbours}, peer.host.name, starving, now
            ):
                other = self.peers.get(entry.contact.id)
                is_open = other and other.host.link.dialable and not other.book.is_banned(peer.host.name, now)
                if other and is_open and other.host.core.admits(core.is_trainer):
                    self.network.connect(peer.host.name, other.host.name)
                else:
                    book.rest(entry.contact.id, now)
        self.network.at(now + _DIAL_SECONDS, partial(self._dial, peer))


def _contact(name: str) -> Contact:
    return Contact(name, (Endpoint("simulated", 1),))
