"""A seeded swarm: peers that find neighbours by the production rules, come, go and take versions."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from ipaddress import IPv4Address
from random import Random

from pulse_p2p.records.address import Contact, Endpoint
from pulse_p2p.swarm.commands import Holdings, Meet, ReadBlock, ReplicaWrite, Result
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.mesh.book import AddressBook
from pulse_p2p.swarm.mesh.whereabouts import Whereabouts
from pulse_p2p.swarm.sim.network import CONE, Host, Link, Network
from pulse_p2p.swarm.sim.weights import Numbers, Versions
from pulse_p2p.swarm.tuning import Tuning

MBIT = 125_000
_KNOWN = 64  # peers that a node learns of; the DHT would give it all, and it dials a random few
_DIAL_SECONDS, _HANDSHAKE_SECONDS, _PUNCH_SECONDS = 1.0, 0.3, 5.0
_FIRST_HOST = IPv4Address("198.18.0.0")  # a range that is set aside for benchmarks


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

    def __init__(
        self,
        trainer: Link,
        peers: Sequence[Link],
        model_bytes: int,
        seed: int = 0,
        *,
        failing_pairs: float = 0.0,
    ) -> None:
        """That share of the pairs of hosts can never punch a hole, whatever their routers."""
        self.network, self.random = Network(), Random(seed)
        self._seed, self._failing_pairs = seed, failing_pairs
        self._meetings: dict[tuple[str, str], float] = {}  # when one side began to dial the other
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
        core.planner.prepares = False  # there are no bits to patch, and no processor time to save
        host = Host(name, core, partial(self._work, name), link, on_fetched=partial(self._fetched, name))
        host.address, host.on_meet = Endpoint(str(_FIRST_HOST + self._joined), 1), partial(self._meet, host)
        core.introductions.here = Whereabouts(Contact(name, ()), (), 1, host=host.address.host)
        core.introductions.here.open_port = int(link.dialable)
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
        info, chunks = self._versions.next(patch_bytes, self.trainer.host.core.uplink.rate)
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
        if len(core.neighbours) < (target := core.introductions.dial_target) or starving:
            for name in self.random.sample(list(self.peers), min(len(self.peers), _KNOWN)):
                known = self.peers[name].host
                book.learn(
                    _contact(name), is_trainer=known.core.is_trainer, is_closed=not known.link.dialable
                )
            for entry in book.to_dial(target, {*core.neighbours}, peer.host.name, starving, now):
                other = self.peers.get(entry.contact.id)
                if not (other and other.host.link.dialable and self._link(peer, other, is_udp=False)):
                    book.rest(entry.contact.id, now)
        self.network.at(now + _DIAL_SECONDS, partial(self._dial, peer))

    def _meet(self, host: Host, meet: Meet) -> None:
        """A hole needs both sides to dial within the time that one dial lasts."""
        own, other, now = self.peers[host.name], self.peers.get(meet.peer), self.network.now
        self._meetings[host.name, meet.peer] = now
        if other is None or now - self._meetings.pop((meet.peer, host.name), -math.inf) > _PUNCH_SECONDS:
            return
        links = host.link, other.host.link
        luck = Random(f"{self._seed}{sorted((host.name, meet.peer))}").random()
        is_udp = not any(link.dialable for link in links)
        if not is_udp or (all(link.router == CONE for link in links) and luck >= self._failing_pairs):
            self.network.at(now + _HANDSHAKE_SECONDS, partial(self._link, own, other, is_udp=is_udp))

    def _link(self, one: Peer, other: Peer, *, is_udp: bool) -> bool:
        for own, peer in ((one, other.host), (other, one.host)):
            core = own.host.core
            if peer.name not in self.peers or peer.name in core.neighbours:
                return False
            if own.book.is_banned(peer.name, self.network.now) or not core.places.admits(
                peer.core.is_trainer, True
            ):
                return False
        self.network.connect(one.host.name, other.host.name, is_udp=is_udp)
        return True


def _contact(name: str) -> Contact:
    return Contact(name, (Endpoint("simulated", 1),))
