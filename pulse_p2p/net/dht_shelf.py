"""The peers' records and the trainer's statements that a node holds, and the three calls for them.

hivemind would keep them as one value on five nodes, and send all of it to each reader from each of those.
Here a reader first gets a list, and then asks only for what it lacks.
"""

import random
from dataclasses import dataclass
from typing import Annotated

from pulse_p2p.limits import MAX_DHT_PAGE, MAX_DHT_TTL, MAX_KNOWN_PEERS, MAX_NAME
from pulse_p2p.net import clock
from pulse_p2p.net.dht_records import ACCOUNT, JOURNAL, Records
from pulse_p2p.records import wire
from pulse_p2p.records.peers import GONE, OPEN, PeerRecord

CALL = "pulse-p2p.shelf"
STATEMENTS = (JOURNAL, ACCOUNT)

_NAME_CHARS = 10  # from the end of a peer's id: 58 bits
_Name = Annotated[str, wire.Length(_NAME_CHARS)]


@dataclass(frozen=True)
class Held:
    subkey: Annotated[str, wire.Length(MAX_NAME)]  # a peer's id, or a statement's topic
    value: bytes
    expiry: float

    @property
    def name(self) -> str:
        return self.subkey[-_NAME_CHARS:]


@dataclass(frozen=True)
class Listed:
    name: _Name
    expiry: float


@dataclass(frozen=True)
class Put:
    key: wire.Hash
    held: Held


@dataclass(frozen=True)
class List:
    key: wire.Hash
    most: int  # peers, at random, but those that can be dialled first
    has_statements: bool


@dataclass(frozen=True)
class Get:
    key: wire.Hash
    names: Annotated[tuple[_Name, ...], wire.Length(MAX_DHT_PAGE)]


@dataclass(frozen=True)
class Reply:
    writers: int  # that store their records with this keeper
    listed: Annotated[tuple[Listed, ...], wire.Length(MAX_KNOWN_PEERS + len(STATEMENTS))] = ()
    page: Annotated[tuple[Held, ...], wire.Length(MAX_DHT_PAGE)] = ()


REQUESTS = wire.Messages[Put | List | Get](Put, List, Get)


def _is_current(held: Held, now: float) -> bool:
    """With a margin, so that what is held stays readable until the next sweep if the clock is set back."""
    return now < held.expiry < now + MAX_DHT_TTL - 2


class Shelf:
    """It holds what it is given to keep and what it has read alike. `Records` caps both."""

    def __init__(self, records: Records) -> None:
        self.key, self._records = records.public_key, records
        self._held: dict[bytes, dict[str, Held]] = {}
        self._writers: dict[bytes, dict[str, float]] = {}
        self._swept_at = 0.0

    def clear(self) -> None:
        self._held, self._writers = {}, {}

    def put(self, key: bytes, held: Held) -> bool:
        """Whether it is sound, and newer than what was here."""
        self._sweep()
        is_new = held.expiry > self.expiry(key, held.name) and _is_current(held, clock.now())
        if is_taken := is_new and self._records.takes(key, held.subkey, held.value, held.expiry):
            self._held.setdefault(key, {})[held.name] = held
        return is_taken

    def expiry(self, key: bytes, name: str) -> float:
        return held.expiry if (held := self._held.get(key, {}).get(name)) else 0.0

    def own(self) -> dict[str, Held]:
        """Of this node's swarm, by name."""
        self._sweep()
        return self._held.get(self.key, {})

    def writers(self, key: bytes) -> int:
        return len(self._writers.get(key, ()))

    def open_peers(self) -> set[str]:
        """Those that say so. One on loopback says nothing, but is on this machine if it writes here."""
        said = ((name, self.record(each)) for name, each in self.own().items() if name not in STATEMENTS)
        near = self._writers.get(self.key, {})
        return {
            record.contact.id
            for name, record in said
            if record.reach == OPEN or (not record.reach and record.contact.endpoints and name in near)
        }

    def record(self, held: Held) -> PeerRecord:
        return self._records.peer(held.subkey, held.value, held.expiry)

    async def answer(self, request: bytes) -> bytes:
        self._sweep()
        held = self._held.get((asked := REQUESTS.decode(request)).key, {})
        if isinstance(asked, Put) and self.put(asked.key, asked.held):
            self._writers.setdefault(asked.key, {})[asked.held.name] = asked.held.expiry
        listed = self._list(asked, held) if isinstance(asked, List) else ()
        page = (*filter(None, map(held.get, set(asked.names))),) if isinstance(asked, Get) else ()
        return wire.pack(Reply(self.writers(asked.key), listed, page))

    def _list(self, asked: List, held: dict[str, Held]) -> tuple[Listed, ...]:
        peers = [each for each in held.values() if each.subkey not in STATEMENTS]
        if len(peers) > asked.most:
            random.SystemRandom().shuffle(peers)  # trainers seed the usual one
            if asked.key == self.key:
                peers.sort(key=lambda each: (said := self.record(each)).is_closed or said.state == GONE)
        statements = [held[topic] for topic in STATEMENTS if asked.has_statements and topic in held]
        return tuple(Listed(each.name, each.expiry) for each in (*peers[: asked.most], *statements))

    def _sweep(self) -> None:
        if abs((now := clock.now()) - self._swept_at) < 1:
            return
        held = (
            (key, {n: h for n, h in each.items() if _is_current(h, now)}) for key, each in self._held.items()
        )
        self._held, self._swept_at = {key: each for key, each in held if each}, now
        self._writers = {
            key: {name: expiry for name, expiry in each.items() if expiry > now}
            for key, each in self._writers.items()
            if key in self._held
        }
