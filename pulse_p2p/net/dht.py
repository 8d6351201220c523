"""Reads and writes a swarm's records on the hivemind DHT."""

import asyncio
import time
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self

from pulse_p2p.errors import PeerError
from pulse_p2p.net import clock, hivemind_api
from pulse_p2p.net.daemon import Daemon
from pulse_p2p.net.dht_records import HEAD, PEERS, Records
from pulse_p2p.records.journal import Statement, sign, topic_of
from pulse_p2p.records.keys import Membership, SigningKey
from pulse_p2p.records.manifest import Announcement, Credentials
from pulse_p2p.records.peers import PeerRecord

HEAD_TTL = 600.0
PEER_TTL = 30.0
_CALL_SECONDS = 20  # lookups take up to 12 s when a quarter of the peers are frozen
_LOOKUP_SECONDS = 120  # between searches for the nodes that keep the peers' records


class Dht:
    """A call that fails or times out finds nothing and stores nothing; callers repeat them anyway."""

    def __init__(self, node: Any, identity: SigningKey, records: Records) -> None:
        self._node, self._identity, self._records = node, identity, records
        self._clock = clock.Setter()
        self._keepers: dict[Any, Any] = {}  # peer ids, by DHT id
        self._keepers_until = 0.0

    @classmethod
    async def start(cls, daemon: Daemon, membership: Membership, *, client: bool = False) -> Self:
        api = hivemind_api.load()
        records = Records(membership, lambda key: api.DHTID.generate(key).to_bytes())
        validator = type(
            "Validator", (api.RecordValidatorBase,), {"validate": staticmethod(records.validate)}
        )
        node = await api.DHTNode.create(
            p2p=daemon.p2p,
            # The default draws from `random`, which trainers seed.
            node_id=api.DHTID.generate(daemon.contact.id),
            client_mode=client,
            record_validator=validator(),
            cache_refresh_before_expiry=0,
            reuse_get_requests=False,
        )
        hivemind_api.guard(node.protocol)
        return cls(node, daemon.identity, records)

    async def meet(self, peer: str) -> None:
        """Puts a dialled peer in the routing table. This also joins up a DHT that has split."""
        peer_id = hivemind_api.load().PeerID.from_base58(peer)
        self._keepers_until = 0.0
        self._node.blacklist.register_success(peer_id)
        theirs = await hivemind_api.time_at(self._node, peer_id)
        if theirs and self._clock.heard(peer, theirs):  # what it has stored so far expires at the wrong time
            protocol = self._node.protocol
            protocol.storage, protocol.cache = type(protocol.storage)(), type(protocol.cache)()
        if theirs and (node_id := await self._node.protocol.call_ping(peer_id)):
            await self._node.protocol.update_routing_table(node_id, peer_id)

    async def put_head(self, announcement: Announcement, outlast: float = 0.0) -> None:
        """`outlast` is the seconds left to a record that is in the way."""
        await self._put(HEAD, announcement.raw, clock.now() + max(HEAD_TTL, outlast + 0.001))

    async def put_statement(self, statement: Statement, credentials: Credentials, key: SigningKey) -> int:
        """Returns its size."""
        epoch, expiry = credentials.verify(credentials.swarm)[1].epoch, clock.now() + HEAD_TTL
        signed = sign(replace(statement, epoch=epoch, expiry=expiry), credentials, key)
        await self._put(topic_of(type(statement)), signed, expiry)
        return len(signed)

    async def put_peer(self, record: PeerRecord) -> None:
        """hivemind's `store` would search each time, and download every peer's record as it did."""
        key = self._records.key(PEERS)

        async def store() -> None:
            expiry = clock.now() + PEER_TTL
            value = self._records.seal_peer(record, self._identity, expiry)
            if not await hivemind_api.store_on(
                self._node, self._keepers, key, record.contact.id, value, expiry
            ):
                self._keepers_until = 0.0

        with suppress(TimeoutError):
            async with asyncio.timeout(_CALL_SECONDS):
                await store()  # before any search, which dead peers make slow
                if time.monotonic() > self._keepers_until:
                    self._keepers_until = time.monotonic() + _LOOKUP_SECONDS
                    self._keepers = await hivemind_api.find_keepers(self._node, key)
                    await store()

    async def head(self) -> tuple[Announcement, float] | None:
        """The announcement, and the seconds until it expires."""
        if found := await self._get(HEAD):
            with suppress(PeerError):
                return self._records.head(*found), found.expiration_time - clock.now()
        return None

    async def statement(self, kind: type[Statement]) -> Statement | None:
        if found := await self._get(topic_of(kind)):
            with suppress(PeerError):
                return self._records.statement(kind, *found)
        return None

    async def peers(self) -> list[PeerRecord]:
        return [record for record, _ in await self.reports()]

    async def reports(self) -> list[tuple[PeerRecord, float]]:
        """Each peer's record, and when it was written."""
        found, records = await self._get(PEERS), []
        for subkey, entry in found.value.items() if found and isinstance(found.value, dict) else ():
            with suppress(PeerError):
                records.append((self._records.peer(subkey, *entry), entry.expiration_time - PEER_TTL))
        return records

    async def _put(self, topic: str, payload: bytes, expiry: float) -> None:
        value = self._records.seal(topic, None, payload, expiry)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CALL_SECONDS):
                await self._node.store(self._records.key(topic), value, expiry)

    async def _get(self, topic: str) -> Any:
        with suppress(TimeoutError):
            async with asyncio.timeout(_CALL_SECONDS):
                return await self._node.get(self._records.key(topic), latest=True)
        return None
