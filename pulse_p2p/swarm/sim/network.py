"""Hosts with real cores, joined by modelled links under a fake clock.

Each host has one queue for its uplink and one for its downlink, which never drop. Messages pay for TCP, Noise
and yamux, and TCP's acknowledgements take their share of the other uplink. Congestion control and CPU time
are not modelled, and a link over UDP is charged as if it were TCP.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from pulse_p2p.records.address import Endpoint
from pulse_p2p.swarm import messages
from pulse_p2p.swarm.commands import (
    Drop,
    Fail,
    Fetch,
    Fetched,
    Leave,
    Meet,
    ReadBlock,
    Remember,
    ReplicaWrite,
    Result,
    Say,
    Send,
)
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.mesh.whereabouts import Route
from pulse_p2p.swarm.messages import Message, Piece

_SEGMENT, _PACKET_HEADERS = 1448, 66
_RECORD, _RECORD_HEADERS = 32768, 30
_LENGTH, _PIECE_FIELDS = 4, 10

# The usual home router keeps one public port for all of a socket's peers. A symmetric one has one for each.
CONE, SYMMETRIC = "port-restricted", "symmetric"


@dataclass(frozen=True)
class Link:
    """Bytes a second, and the seconds to the middle of the network."""

    up: float = math.inf
    down: float = math.inf
    latency: float = 0.005
    dialable: bool = True
    router: str = ""  # of a host that is not dialable: CONE or SYMMETRIC. With neither, UDP is blocked.


@dataclass(eq=False)
class Host:
    name: str
    core: Core
    work: Callable[[ReplicaWrite | ReadBlock], Result]
    link: Link = field(default_factory=Link)
    work_seconds: float = 0.02
    tamper: Callable[[str, Message], Message | None] | None = None  # what is sent to a peer instead
    on_fetched: Callable[[int], None] = lambda version: None
    on_fetch: Callable[[Fetch], None] = lambda fetch: None
    on_meet: Callable[[Meet], None] = lambda meet: None
    address: Endpoint | None = None  # as others see it, if it takes part in introductions
    sent: int = 0  # bytes at the interface
    messages: int = 0  # received
    dropped: list[tuple[str, bool]] = field(default_factory=list)
    said: list[str] = field(default_factory=list)
    up_free_at: float = 0.0
    down_free_at: float = 0.0
    poll_at: float = math.inf


class Network:
    def __init__(self, *, through_bytes: bool = False) -> None:
        """With `through_bytes`, each message is decoded from its frame, which is slower."""
        self.now = 100.0
        self.hosts: dict[str, Host] = {}
        self._through_bytes = through_bytes
        self._streams: dict[frozenset[str], int] = {}
        self._queue: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._queue, (time, next(self._order), action))

    def run(self, seconds: float, until: Callable[[], object] = lambda: False) -> None:
        deadline = self.now + seconds
        for host in self.hosts.values():
            self.wake(host)
        while not until():
            if not self._queue or self._queue[0][0] > deadline:
                self.now = deadline
                return
            self.now, _, action = heapq.heappop(self._queue)
            action()

    def add(self, host: Host) -> None:
        self.hosts[host.name] = host

    def remove(self, name: str) -> None:
        self.isolate(name)
        del self.hosts[name]

    def connect(self, one: str, other: str, *, is_udp: bool = False) -> None:
        self._streams[frozenset((one, other))] = next(self._order)
        for host, peer in ((self.hosts[one], self.hosts[other]), (self.hosts[other], self.hosts[one])):
            route = Route(peer.address, host.address, is_udp) if host.address and peer.address else None
            host.core.connected(peer.name, peer.core.is_trainer, self.now, route)
            self.wake(host)

    def cut(self, one: str, other: str) -> None:
        if self._streams.pop(frozenset((one, other)), None) is not None:
            for name, peer in ((one, other), (other, one)):
                self.hosts[name].core.disconnected(peer, self.now)
                self.wake(self.hosts[name])

    def isolate(self, name: str) -> None:
        for other in list(self.hosts[name].core.neighbours):
            self.cut(name, other)

    def wake(self, host: Host, delay: float = 0.0) -> None:
        if self.now + delay < host.poll_at:
            host.poll_at = self.now + delay
            self.at(host.poll_at, partial(self._poll, host))

    def _poll(self, host: Host) -> None:
        if host.poll_at != self.now or self.hosts.get(host.name) is not host:
            return
        host.poll_at = math.inf
        outbox: dict[str, list[Message]] = defaultdict(list)
        for command in host.core.poll(self.now):
            match command:
                case Send(peer, message):
                    if sent := host.tamper(peer, message) if host.tamper else message:
                        outbox[peer].append(sent)
                case Drop(peer, _, dishonest):
                    host.dropped.append((peer, dishonest))
                    self.cut(host.name, peer)
                case Leave(peer):
                    self.cut(host.name, peer)
                case Meet():
                    host.on_meet(command)
                case Say(_, text):
                    host.said.append(text)
                case Remember():
                    pass
                case Fail(error):
                    raise error
                case Fetched(version):
                    host.on_fetched(version)
                case Fetch():
                    host.on_fetch(command)
                case _:
                    self.at(self.now + host.work_seconds, partial(self._finish, host, command))
        for peer, batch in outbox.items():
            for write in messages.writes(batch):
                self._send(host, self.hosts[peer], write)
        self.wake(host, host.core.tick)

    def _finish(self, host: Host, command: ReplicaWrite | ReadBlock) -> None:
        host.core.finished(host.work(command), self.now)
        self.wake(host)

    def _send(self, sender: Host, receiver: Host, batch: list[Message]) -> None:
        if self._through_bytes:
            batch = [messages.decode(messages.encode(m)) for m in batch]
        size = sum(
            _LENGTH + (len(m.data) + _PIECE_FIELDS if isinstance(m, Piece) else len(messages.encode(m)))
            for m in batch
        )
        size += _RECORD_HEADERS * math.ceil(size / _RECORD)
        packets = math.ceil(size / _SEGMENT)
        size += _PACKET_HEADERS * packets
        left_at = self._transmit(sender, size)
        stream = self._streams.get(pair := frozenset((sender.name, receiver.name)))

        def deliver() -> None:
            if stream is not None and self._streams.get(pair) == stream:
                self._transmit(receiver, _PACKET_HEADERS * math.ceil(packets / 2))
                receiver.messages += len(batch)
                for message in batch:
                    receiver.core.received(sender.name, message, self.now)
                self.wake(receiver)

        def queue() -> None:
            """Its last byte is here; those before it may have gone down already."""
            first_at = self.now - size / sender.link.up
            start = max(receiver.down_free_at, first_at)
            receiver.down_free_at = max(start + size / receiver.link.down, receiver.down_free_at)
            self.at(max(receiver.down_free_at, self.now), deliver)

        arrives_at = left_at + sender.link.latency + receiver.link.latency
        self.at(arrives_at, deliver if receiver.link.down == math.inf else queue)

    def _transmit(self, host: Host, size: int) -> float:
        host.sent += size
        host.up_free_at = max(host.up_free_at, self.now) + size / host.link.up
        return host.up_free_at
