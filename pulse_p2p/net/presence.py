"""A node's routine on the DHT: say that it is here, look for peers, and keep the newest manifest there."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from pulse_p2p.errors import NeedsUpgrade
from pulse_p2p.net import clock
from pulse_p2p.net.dht import HEAD_TTL, PEER_TTL, SAMPLE, SMALL_SWARM, Dht
from pulse_p2p.net.loop import tick
from pulse_p2p.records import journal
from pulse_p2p.records.account import Account
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import Announcement, Credentials
from pulse_p2p.records.peers import GONE, TRAINER, PeerRecord, Report
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.mesh.book import AddressBook

_INFORMED_ROUNDS = 12  # a node that its neighbours keep informed looks at the head in only one of these
_FAREWELL_SECONDS, _LAST_FAREWELL_SECONDS = 1.0, 10.0  # a trainer that has ended its run will not be back
_TRANSFER_SECONDS, _JOURNAL_SECONDS = 2.0, 1.0
# Storing a manifest and the journal takes tens of kilobytes, so that waits until a small patch has left.
_SMALL_PATCH_BYTES, _LULL_SECONDS = 2_500_000, 0.3
_YIELDING_SECONDS, _SLOW_YIELDING_SECONDS = 10.0, 30.0  # at most; so it takes about 1% of a slow uplink
_ACCOUNT_SECONDS, _ACCOUNT_RATE = 5.0, 2000  # bytes a second, to each of the few nodes that keep it
# A few nodes answer for everyone, so these are from the whole swarm, however large it is.
_STORES_A_SECOND = 100  # at most, or one from each peer every 10 s
_SAMPLES_A_SECOND, _HEADS_A_SECOND = 5, 1

Signer = tuple[Credentials, SigningKey]


class Reporter(Protocol):
    """What a node tells monitors."""

    account: Callable[[float, float], Account | None]

    def observe(self, now: float, unix: float) -> None: ...
    def serving(self) -> object: ...
    def report(self) -> Report: ...
    def entries(self) -> tuple[journal.Entry, ...]: ...


class Presence:
    def __init__(
        self,
        dht: Dht,
        book: AddressBook,
        core: Core,
        record: Callable[[], PeerRecord],
        wake: Callable[[], None],
        telemetry: Reporter,
        trainer: Signer | None,
    ) -> None:
        """`wake` is called whenever the core has been told something."""
        self._dht, self._book, self._core = dht, book, core
        self._record, self._wake, self._telemetry = record, wake, telemetry
        self._poll_seconds, self._trainer = core.tuning.dht_poll, trainer
        self._reached: asyncio.Queue[str] = asyncio.Queue()
        self._meetings = 0
        self._stored_head = b""
        self._now = asyncio.get_running_loop().time

    def reached(self, peer: str) -> None:
        self._reached.put_nowait(peer)

    async def run(self, needs_peers: Callable[[], bool]) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._advertise())
            tasks.create_task(self._discover(needs_peers))
            tasks.create_task(self._follow_head())
            if self._trainer:
                tasks.create_task(self._keep_journal(*self._trainer))
                tasks.create_task(self._keep_account(*self._trainer))
            while True:
                tasks.create_task(self._meet(await self._reached.get()))

    async def leave(self) -> None:
        is_last = self._trainer and self._core.is_finished
        with suppress(TimeoutError):
            async with asyncio.timeout(_LAST_FAREWELL_SECONDS if is_last else _FAREWELL_SECONDS):
                await asyncio.gather(
                    self._store_own_head(),
                    self._dht.put_peer(replace(self._reported(), state=GONE)),
                    *([self._store_account(*self._trainer)] if self._trainer else []),
                )

    async def _meet(self, peer: str) -> None:
        await self._dht.meet(peer)
        self._meetings += 1

    async def _rounds(self, seconds: float, early: Callable[[], bool] = lambda: False) -> AsyncIterator[None]:
        """A round every so often, and sooner after meeting a peer: the DHT may then look different."""
        while True:
            meetings = self._meetings
            yield
            deadline = self._now() + seconds
            await tick()
            while self._now() < deadline and self._meetings == meetings and not early():
                await tick()

    async def _advertise(self) -> None:
        def news() -> object:
            return self._record(), self._telemetry.serving()

        def is_due() -> bool:
            """A few nodes keep everyone's records, so in a large swarm each reports less often."""
            waited = self._now() - told_at
            if waited >= PEER_TTL / 3:  # however long the last store took
                return True
            if waited < gap:
                return False
            return news() != told or (waited > _TRANSFER_SECONDS and self._telemetry.report().total > 0)

        async for _ in self._rounds(PEER_TTL / 3, is_due):
            told, told_at, gap = news(), self._now(), self._dht.crowd() / _STORES_A_SECOND
            await self._dht.put_peer(self._reported())

    def _reported(self) -> PeerRecord:
        return replace(self._record(), report=self._telemetry.report())

    async def _keep_journal(self, credentials: Credentials, key: SigningKey) -> None:
        def is_due() -> bool:
            return self._now() - stored_at > _JOURNAL_SECONDS and self._telemetry.entries() != stored

        async for _ in self._rounds(HEAD_TTL / 10, is_due):
            await self._let_patch_leave()
            stored, stored_at = self._telemetry.entries(), self._now()
            if stored:
                await self._dht.put_statement(journal.Journal(0, 0.0, stored), credentials, key)

    async def _keep_account(self, credentials: Credentials, key: SigningKey) -> None:
        while True:
            size = await self._store_account(credentials, key)
            await asyncio.sleep(max(_ACCOUNT_SECONDS, size / _ACCOUNT_RATE))

    async def _store_account(self, credentials: Credentials, key: SigningKey) -> int:
        """A long roster takes a while to sort, so that is done on another thread."""
        account = await asyncio.to_thread(self._telemetry.account, self._now(), clock.now())
        return await self._dht.put_statement(account, credentials, key) if account else 0

    async def _discover(self, needs_peers: Callable[[], bool]) -> None:
        looked_at = -math.inf
        async for _ in self._rounds(self._poll_seconds):
            has_choice = len(self._book.entries) >= SAMPLE
            if needs_peers() and not (has_choice and self._is_too_soon(looked_at, _SAMPLES_A_SECOND)):
                looked_at = self._now()
                found, own_id = await self._dht.peers(), self._record().contact.id
                for each in found:
                    if self._core.tuning.discover and each.state != GONE and each.contact.id != own_id:
                        self._book.learn(
                            each.contact, is_trainer=each.role == TRAINER, is_closed=each.is_closed
                        )

    async def _follow_head(self) -> None:
        looked_at = -math.inf
        head = None

        def is_due() -> bool:
            """A node gets its copy of the head at once, since the trainer may leave at any time."""
            return self._unstored() is not None or (head is None and self._core.head is not None)

        async for _ in self._rounds(self._poll_seconds, is_due):
            if self._unstored():
                await self._let_patch_leave()
            await self._store_own_head()
            is_recent = self._now() - looked_at < _INFORMED_ROUNDS * self._poll_seconds
            if head and self._is_informed() and (is_recent or self._is_too_soon(looked_at, _HEADS_A_SECOND)):
                continue
            looked_at = self._now()
            try:
                found = await self._dht.head()
            except NeedsUpgrade as error:
                self._core.outdated(error)
                found = None
            if found:
                self._core.announced(found[0], self._now())
            self._wake()
            # Nothing republishes by itself, and the trainer may be away, so any node keeps the head alive.
            head = self._core.head
            if head and (not found or found[0].order < head.order or found[1] < HEAD_TTL / 2):
                await self._dht.put_head(head, found[1] if found else 0.0)

    async def _let_patch_leave(self) -> None:
        """Neighbours are told of a version directly, so the DHT can wait."""
        core, began = self._core, self._now()
        patch = core.head.manifest.patch if core.head and core.tuning.push else None
        deadline = began + (_SLOW_YIELDING_SECONDS if core.uplink.is_slow else _YIELDING_SECONDS)
        while patch and patch.size < _SMALL_PATCH_BYTES and self._now() < deadline:
            if not core.neighbours or self._now() > max(core.uplink.chunks_until, began) + _LULL_SECONDS:
                return
            await tick()

    def _is_too_soon(self, last: float, swarms_rate: float) -> bool:
        return (crowd := self._dht.crowd()) > SMALL_SWARM and self._now() - last < crowd / swarms_rate

    def _is_informed(self) -> bool:
        """Whether manifests are being pushed here: there are neighbours, and none knows a newer one."""
        core, head = self._core, self._core.cache.ledger.head
        heads = [neighbour.head for neighbour in core.neighbours.values()]
        return core.tuning.push and bool(head and heads) and max(heads) <= head

    def _unstored(self) -> Announcement | None:
        head = self._core.head
        return head if self._trainer and head and head.id != self._stored_head else None

    async def _store_own_head(self) -> None:
        if head := self._unstored():
            await self._dht.put_head(head)
            self._stored_head = head.id
