"""Reads and writes a swarm's records on the hivemind DHT."""

import asyncio
import functools
import secrets
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from pulse_p2p.errors import PeerError
from pulse_p2p.limits import MAX_KNOWN_PEERS
from pulse_p2p.net import clock, hivemind_api
from pulse_p2p.net.daemon import Daemon
from pulse_p2p.net.dht_calls import Calls
from pulse_p2p.net.dht_keepers import KEEPERS, READ, Keepers
from pulse_p2p.net.dht_reader import Reader
from pulse_p2p.net.dht_records import HEAD, PEERS, Records
from pulse_p2p.net.dht_shelf import CALL, STATEMENTS, Held, List, Shelf
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.records.journal import LIFETIME, Statement, sign, topic_of
from pulse_p2p.records.keys import Membership, SigningKey
from pulse_p2p.records.manifest import Announcement, Credentials
from pulse_p2p.records.peers import PeerRecord

HEAD_TTL = 600.0
PEER_TTL = 30.0
SMALL_SWARM, SAMPLE = 64, 16  # in a larger swarm, a node that looks for neighbours reads only a sample
_CALL_SECONDS = 40  # lookups take up to 12 s when a quarter of the peers are frozen, and a slow peer 20 s


class Dht:
    """A call that fails or times out finds nothing and stores nothing; callers repeat them anyway."""

    def __init__(self, node: Any, daemon: Daemon, records: Records, calls: Calls) -> None:
        self._node, self._daemon, self._records, self._calls = node, daemon, records, calls
        self._clock, self._shelf = clock.Setter(), Shelf(records)
        self._routes = hivemind_api.Routes(node, calls, records.key(PEERS))
        self._keepers = Keepers(daemon.contact.id, self._routes, calls, self._shelf)
        self._reader = Reader(self._keepers, calls, self._shelf)
        self.crowd = self._keepers.crowd

    @classmethod
    async def start(
        cls, daemon: Daemon, membership: Membership, upload: Throttle, download: Throttle, *, client: bool
    ) -> Self:
        api = hivemind_api.load()
        records = Records(membership, lambda key: api.DHTID.generate(key).to_bytes())
        validator = type(
            "Validator", (api.RecordValidatorBase,), {"validate": staticmethod(records.validate)}
        )
        calls = Calls(functools.partial(hivemind_api.call, daemon.p2p), upload, download)
        hivemind_api.route_calls(daemon.p2p, calls)
        node = await api.DHTNode.create(
            p2p=daemon.p2p,
            # The default draws from `random`, which trainers seed.
            node_id=api.DHTID.generate(daemon.contact.id),
            client_mode=client,
            record_validator=validator(),
            cache_refresh_before_expiry=0,
            reuse_get_requests=False,
            wait_timeout=None,  # `calls` times them
        )
        hivemind_api.guard(node.protocol)
        dht = cls(node, daemon, records, calls)
        if not client:
            await hivemind_api.serve(daemon.p2p, CALL, dht._shelf.answer)
        return dht

    async def meet(self, peer: str) -> bool:
        """Puts a dialled peer that answers in the routing table. This also joins up a split DHT."""
        peer_id, began = hivemind_api.load().PeerID.from_base58(peer), time.time()
        if not (theirs := await hivemind_api.time_at(self._node, peer_id)):
            return False
        if self._clock.heard(peer, theirs, began):
            protocol = self._node.protocol  # what it has stored so far expires at the wrong time
            protocol.storage, protocol.cache = type(protocol.storage)(), type(protocol.cache)()
            self._shelf.clear()
        self._routes.admit(peer)
        self._keepers.met()
        await asyncio.sleep(0)  # for the routing table
        return True

    async def put_head(self, announcement: Announcement, outlast: float = 0.0) -> None:
        """`outlast` is the seconds left to a record that is in the way."""
        expiry = clock.now() + max(HEAD_TTL, outlast + 0.001)
        value = self._records.seal(HEAD, None, announcement.raw, expiry)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CALL_SECONDS):
                await self._node.store(self._records.key(HEAD), value, expiry)

    async def put_statement(self, statement: Statement, credentials: Credentials, key: SigningKey) -> int:
        """Returns its size."""
        epoch, expiry = credentials.verify(credentials.swarm)[1].epoch, clock.now() + LIFETIME
        signed = sign(replace(statement, epoch=epoch, expiry=expiry), credentials, key)
        topic = topic_of(type(statement))
        await self._keepers.store(Held(topic, self._records.seal(topic, None, signed, expiry), expiry))
        return len(signed)

    async def put_peer(self, record: PeerRecord) -> None:
        expiry = clock.now() + PEER_TTL
        held = Held(record.contact.id, self._records.seal_peer(record, self._daemon.identity, expiry), expiry)
        self._keepers.search(lambda: self._keepers.store(held))
        await self._keepers.store(held)

    async def head(self) -> tuple[Announcement, float] | None:
        """The announcement, and the seconds until it expires."""
        with suppress(TimeoutError, PeerError):
            async with asyncio.timeout(_CALL_SECONDS):
                if found := await self._node.get(self._records.key(HEAD), latest=True):
                    return self._records.head(*found), found.expiration_time - clock.now()
        return None

    async def peers(self) -> list[PeerRecord]:
        """For finding neighbours. On loopback, newcomers can ask only their entry point, so it reads all."""
        keepers, most = self._keepers.nearest(KEEPERS), SMALL_SWARM
        if self._daemon.loopback_only:
            most = MAX_KNOWN_PEERS
        elif keepers and self.crowd() > SMALL_SWARM:
            keepers, most = [secrets.choice(keepers)], SAMPLE
        await self._reader.read(keepers, List(self._shelf.key, most, has_statements=False))
        return [record for record, _ in self.reports()]

    async def read_all(self) -> None:
        """For `reports` and `statement`."""
        if (search := self._keepers.search()) and not self._shelf.own():
            await asyncio.wait([search])
        everything = List(self._shelf.key, MAX_KNOWN_PEERS, has_statements=True)
        await self._reader.read(self._keepers.nearest(READ), everything)

    def statement(self, kind: type[Statement]) -> Statement | None:
        held = self._shelf.own().get(topic_of(kind))
        return self._records.statement(kind, held.value, held.expiry) if held else None

    def reports(self) -> list[tuple[PeerRecord, float]]:
        """Each peer's record, and when it was written."""
        held = (each for each in self._shelf.own().values() if each.subkey not in STATEMENTS)
        return [(self._shelf.record(each), each.expiry - PEER_TTL) for each in held]
