"""Joins the protocol core to the daemon, the DHT and the threads that work on the replica.

The core never waits and does no I/O, so the driver is one loop: tell the core what has happened, poll it, and
carry out its commands. Messages go to the mesh. Writes to the replica go to one thread, which keeps them in
order, and reads go to two others. Their results come back as further things that have happened.
"""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Protocol

from pulse_p2p.codec import warmup
from pulse_p2p.errors import NetworkError
from pulse_p2p.net import clock, dialback, upnp
from pulse_p2p.net.daemon import Daemon, run_daemon
from pulse_p2p.net.dht import Dht
from pulse_p2p.net.locator import Locator
from pulse_p2p.net.loop import first
from pulse_p2p.net.mesh import Mesh
from pulse_p2p.net.presence import Presence, Reporter, Signer
from pulse_p2p.net.switchboard import Service, Switchboard
from pulse_p2p.net.throttle import Throttle
from pulse_p2p.records.address import Contact, Endpoint, merge, peer_id_of
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.records.peers import PeerRecord
from pulse_p2p.swarm.commands import (
    Command,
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
from pulse_p2p.swarm.mesh.book import AddressBook
from pulse_p2p.swarm.messages import Message
from pulse_p2p.swarm.progress import progress
from pulse_p2p.swarm.summary import Summary

log = logging.getLogger(__name__)

_ACKNOWLEDGED = 0.03  # TCP's own upload for each byte that arrives


@dataclass(frozen=True)
class Setup:
    invite: Invite  # its contacts are the entry points
    remembered: tuple[Contact, ...]
    home: Path
    identity: bytes
    listen: Endpoint
    name: str
    role: str
    max_upload: float | None  # bytes a second
    max_download: float | None
    announce: tuple[Endpoint, ...]
    trainer: Signer | None
    upnp: bool
    has_peers: bool  # without them, it starts no daemon


class MirrorTask(Protocol):
    """Reads a mirror or writes to it, beside the swarm."""

    async def run(self, driver: "Driver") -> None: ...
    def fetch(self, command: Fetch) -> None: ...


class Driver:
    """Every method runs on the event loop."""

    def __init__(
        self,
        core: Core,
        summary: Summary,
        telemetry: Reporter,
        setup: Setup,
        work: Callable[[ReplicaWrite | ReadBlock], Result],
        on_fetched: Callable[[int], None],
        remember: Callable[[tuple[bytes, ...]], None],
        on_head: Callable[[Manifest], None],
        mirror: MirrorTask | None,
    ) -> None:
        """`on_head` gets each newest manifest, before anything is fetched for it. It may raise to stop."""
        self.core, self._summary, self._telemetry = core, summary, telemetry
        self.book = AddressBook(setup.invite.contacts, Random(), keeps_entry_points=core.is_trainer)
        for contact in setup.remembered if core.tuning.discover else ():
            self.book.learn(contact)
        self.daemon: Daemon | None = None
        self.upload, self.download = Throttle(setup.max_upload), Throttle(setup.max_download)
        self._mirror = mirror
        self._setup, self._work, self._on_fetched = setup, work, on_fetched
        self._remember, self._on_head, self._seen_head = remember, on_head, b""
        self._writer = ThreadPoolExecutor(1, "pulse-writer")
        self._readers = ThreadPoolExecutor(2, "pulse-reader")
        self._results: list[Future[Result]] = []
        self._wake = asyncio.Event()
        self._stop = asyncio.Event()
        self._timer_is_set = False

    @property
    def uploaded(self) -> int:
        """About, at the network interface."""
        return int(self.upload.total + _ACKNOWLEDGED * self.download.total)

    async def run(self, on_ready: Callable[[Contact], None]) -> None:
        """Until `stop`, or an error of this node's own. A daemon that dies is replaced."""
        self.service = asyncio.Future[Service]()  # set by a node that asks for or makes rollouts
        self._readers.submit(warmup.encoder if self.core.is_trainer else warmup.decoder)
        try:
            async with AsyncExitStack() as stack:
                if self._setup.upnp:
                    await self._forward_port(stack)
                swarm = self._supervise(on_ready) if self._setup.has_peers else self._alone(on_ready)
                await first(swarm, *([self._mirror.run(self)] if self._mirror else []))
        finally:
            self._readers.shutdown(cancel_futures=True)
            self._writer.shutdown(cancel_futures=True)

    def stop(self) -> None:
        self._stop.set()

    def wake(self) -> None:
        """Has the core polled soon. Whatever arrives before then is answered together."""
        self._wake.set()

    def now(self) -> float:
        return asyncio.get_running_loop().time()

    def record(self) -> PeerRecord:
        assert self.daemon is not None
        contact, here = self.daemon.contact, self.core.introductions.here
        if not self.core.tuning.discover:
            contact = Contact(contact.id, ())
        elif here and here.open_port:
            (contact,) = merge(contact, Contact(contact.id, (Endpoint(here.host, here.open_port),)))
        state = progress(self.core).state
        # Passing states are left out, or each version would cost two stores on the DHT.
        state = "synced" if state == "patching" else state
        setup, version, reach = self._setup, self.core.planner.synced, here.reach if here else ""
        return PeerRecord(contact, setup.name, setup.role, version, state, None, reach)

    async def _forward_port(self, stack: AsyncExitStack) -> None:
        try:
            public = await stack.enter_async_context(upnp.forwarded(self._setup.listen))
        except NetworkError as error:
            log.warning("--upnp opened no port: %s. The node goes on without one.", error)
            return
        log.info("The router forwards %s to this node.", public)
        self._setup = replace(self._setup, announce=(public, *self._setup.announce))

    async def _alone(self, on_ready: Callable[[Contact], None]) -> None:
        on_ready(Contact(peer_id_of(SigningKey(self._setup.identity).public), ()))
        await first(self._pump(None), self._stop.wait())

    async def _supervise(self, on_ready: Callable[[Contact], None]) -> None:
        setup = self._setup
        while not self._stop.is_set():
            async with run_daemon(
                setup.identity, setup.listen, setup.home, announce=setup.announce
            ) as self.daemon:
                await self._session(self.daemon, on_ready)
            if not self._stop.is_set():
                log.warning("The libp2p daemon died or hung; starting another.")

    async def _session(self, daemon: Daemon, on_ready: Callable[[Contact], None]) -> None:
        membership, tuning = self._setup.invite.membership, self.core.tuning
        throttles = self.upload, self.download
        self.dht = await Dht.start(daemon, membership, *throttles, client=False)
        presence = Presence(
            self.dht, self.book, self.core, self.record, self.wake, self._telemetry, self._setup.trainer
        )
        mesh = Mesh(
            daemon, membership, self.book, self.core, self.record, self.wake, presence.reached, *throttles
        )
        board = Switchboard(daemon, membership, self.book, self.core.neighbours, self.record, *throttles)
        locator = None
        if tuning.discover and not daemon.loopback_only:
            locator = Locator(daemon, membership, self._setup.listen, self._setup.announce)
            self.core.introductions.here = locator.here
        await mesh.listen()
        await board.listen()
        await dialback.listen(daemon, membership)

        async def report_ready() -> None:
            on_ready(daemon.contact)
            await self._stop.wait()

        await first(
            daemon.ended(),
            mesh.run(),
            self._pump(mesh),
            *([locator.run(lambda: self.core.introductions.hurry(self.now()))] if locator else []),
            board.run(self.service),
            # A loopback daemon cannot look peers up by id, so newcomers rely on their entry point's cache.
            presence.run(lambda: daemon.loopback_only or mesh.needs_peers),
            report_ready(),  # last, so that the others have begun
        )
        if self._stop.is_set():
            await presence.leave()

    async def _pump(self, mesh: Mesh | None) -> None:
        while True:
            self._wake.clear()
            results, self._results = self._results, []
            for result in results:
                self.core.finished(result.result(), self.now())
            self._telemetry.observe(self.now(), clock.now())
            if (head := self.core.head) and head.id != self._seen_head:
                self._seen_head = head.id
                self._on_head(head.manifest)
            outbox: dict[str, list[Message]] = {}
            commands = self.core.poll(self.now())
            self._summary.refresh()
            for command in commands:
                self._carry_out(command, mesh, outbox)
            for peer, messages in outbox.items():
                assert mesh is not None
                self.core.traffic.stream_out += mesh.send(peer, messages)
            if not self._timer_is_set:
                self._timer_is_set = True
                asyncio.get_running_loop().call_later(self.core.tick, self._on_timer)
            await self._wake.wait()

    def _on_timer(self) -> None:
        self._timer_is_set = False
        self.wake()

    def _carry_out(self, command: Command, mesh: Mesh | None, outbox: dict[str, list[Message]]) -> None:
        match command:
            case Send(peer, message):
                outbox.setdefault(peer, []).append(message)
            case Drop(peer, reason, dishonest) if mesh:
                mesh.drop(peer, reason, dishonest)
            case Meet() if mesh:
                mesh.meet(command)
            case Leave(peer) if mesh:
                mesh.leave(peer)
            case Say(level, text):
                log.log(level, "%s", text)
            case Remember(announcements):
                self._remember(announcements)
            case Fail(error):
                raise error
            case Fetched(version):
                self._on_fetched(version)
            case Fetch() if self._mirror:
                self._mirror.fetch(command)
            case _:
                assert isinstance(command, ReplicaWrite | ReadBlock)
                loop = asyncio.get_running_loop()
                executor = self._readers if isinstance(command, ReadBlock) else self._writer
                executor.submit(self._perform, command, loop)

    def _perform(self, command: ReplicaWrite | ReadBlock, loop: asyncio.AbstractEventLoop) -> None:
        """On a worker's thread. Results are queued from here, so that they keep the writer's order."""
        result: Future[Result] = Future()
        try:
            result.set_result(self._work(command))
        except Exception as error:  # noqa: BLE001 - raised again on the loop, where it ends the node
            result.set_exception(error)
        loop.call_soon_threadsafe(self._deliver, result)

    def _deliver(self, result: Future[Result]) -> None:
        self._results.append(result)
        self.wake()
