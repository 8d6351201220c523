"""Looks at a swarm through its DHT, without joining it, opening a port or fetching any weights."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager

from pulse_p2p.errors import NetworkError
from pulse_p2p.monitoring.swarm_view import SwarmView
from pulse_p2p.net import clock, hivemind_api, loop
from pulse_p2p.net.daemon import Daemon, run_daemon
from pulse_p2p.net.dht import Dht
from pulse_p2p.net.dht_calls import QUICK_SECONDS
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.records.account import Account
from pulse_p2p.records.address import Contact, Endpoint, merge
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.journal import Journal

NOBODY = "None of the swarm's entry points answers. Check that one is running, or add one with --peer."
TOO_SLOW = "The swarm answers too slowly to be read. This machine or an entry point is overloaded; try again."

_MOST_DIALS = 24  # at once
_STRAGGLER_SECONDS = 1.0
_REDIAL_SECONDS = 300.0  # for a peer that did not answer


class Observer:
    def __init__(self, daemon: Daemon, dht: Dht, view: SwarmView, entry_points: list[Contact]) -> None:
        self.daemon, self.view, self.met = daemon, view, set[str]()
        self.has_been_slow = False
        self._dht, self._entry_points = dht, entry_points
        self._head: asyncio.Task[None] | None = None
        self._dials: dict[str, asyncio.Task[None]] = {}
        self._dialled_at: dict[str, float] = {}

    async def enter(self) -> bool:
        """Whether an entry point answers. Once one has, the others get only a moment more."""
        self.met = set()
        pending = self._dial(self._entry_points)
        if len(self._entry_points) > _MOST_DIALS:  # the rest get their turn next time
            self._entry_points = self._entry_points[_MOST_DIALS:] + self._entry_points[:_MOST_DIALS]
        while pending and not self.met:
            _, pending = await asyncio.wait(pending, return_when=asyncio.FIRST_COMPLETED)
        if pending:
            await asyncio.wait(pending, timeout=_STRAGGLER_SECONDS)
        return bool(self.met)

    async def look(self) -> None:
        """The search for the head can be slow, and goes on by itself once there is one."""
        if not self._head or self._head.done():
            self._head = asyncio.create_task(self._find_head())
        began = clock.now()
        await self._dht.read_all()
        self.has_been_slow |= clock.now() - began > QUICK_SECONDS
        for record, stamp in self._dht.reports():
            self.view.heard(record, stamp, clock.now())
        self.view.looked_at = began
        await asyncio.wait([self._head], timeout=_STRAGGLER_SECONDS if self.view.head else None)
        if journal := self._dht.statement(Journal):
            self.view.read(journal)
        account, head = self._dht.statement(Account), self.view.head
        if account and head and account.epoch == head.manifest.epoch:
            self.view.run.read(account)
        self.view.reachable |= dict.fromkeys(self.met, True)
        self.met &= {record.contact.id for record in self.view.present(clock.now())}

    def try_peers(self) -> set[asyncio.Task[None]]:
        """Finds out who can be dialled. On loopback, it is also the only way to the records' keepers."""
        now, known = asyncio.get_running_loop().time(), self.view.reachable
        self._dialled_at = {peer: at for peer, at in self._dialled_at.items() if now - at < _REDIAL_SECONDS}
        contacts = [record.contact for record in self.view.present(clock.now())]
        contacts.sort(key=lambda contact: contact.id in known)  # first tries come first
        return self._dial(
            c for c in contacts if c.id not in known or not (known[c.id] or c.id in self._dialled_at)
        )

    async def close(self) -> None:
        tasks = [*self._dials.values(), *filter(None, [self._head])]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _find_head(self) -> None:
        if found := await self._dht.head():
            self.view.announced(found[0])

    def _dial(self, contacts: Iterable[Contact]) -> set[asyncio.Task[None]]:
        self._dials = {peer: task for peer, task in self._dials.items() if not task.done()}
        for contact in contacts:
            if contact.id not in self._dials and len(self._dials) < _MOST_DIALS:
                self._dialled_at[contact.id] = asyncio.get_running_loop().time()
                self._dials[contact.id] = asyncio.create_task(self._meet(contact))
        return set(self._dials.values())

    async def _meet(self, contact: Contact) -> None:
        try:
            await self.daemon.connect(contact)
        except NetworkError:
            self.view.reachable[contact.id] = False
            return
        began = asyncio.get_running_loop().time()
        if await self._dht.meet(contact.id):
            self.met.add(contact.id)
        self.view.reachable[contact.id] = True
        self.has_been_slow |= asyncio.get_running_loop().time() - began > QUICK_SECONDS


@asynccontextmanager
async def observing(
    invite: Invite, more: list[Contact], listen: Endpoint, view: SwarmView
) -> AsyncIterator[Observer]:
    """If `listen` is a loopback address, only loopback is dialled."""
    async with run_daemon(secrets.token_bytes(32), listen, None, accept=False) as daemon:
        dht = await Dht.start(daemon, invite.membership, Throttle(None), Throttle(None), client=True)
        observer = Observer(daemon, dht, view, list(merge(*invite.contacts, *more)))
        try:
            yield observer
        finally:
            await observer.close()


def observe(invite: Invite, more: list[Contact], listen: Endpoint) -> SwarmView:
    """One look."""

    async def once() -> SwarmView:
        async with observing(invite, more, listen, SwarmView()) as observer:
            await first_look(observer)
            return observer.view

    hivemind_api.load()
    return loop.run(once())


async def first_look(observer: Observer) -> None:
    if not await observer.enter():
        raise NetworkError(TOO_SLOW if observer.has_been_slow else NOBODY)
    await observer.look()
    if dials := observer.try_peers():
        await asyncio.wait(dials, timeout=3 * _STRAGGLER_SECONDS)
        await observer.look()  # the entry points may hold only copies, which can be seconds old
    if not observer.view.present(clock.now()) and observer.has_been_slow:
        raise NetworkError(TOO_SLOW)
    if not observer.view.present(clock.now()):
        raise NetworkError(
            "The entry point answers, but has no record of this swarm. Check the invite and the clock,"
            " and that the trainer has upgraded to this release of pulse-p2p."
        )
