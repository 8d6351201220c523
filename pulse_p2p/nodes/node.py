"""A swarm node on a thread of its own, for callers that are not asynchronous."""

import asyncio
import atexit
import errno
import itertools
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import replace
from random import Random
from typing import Any, TypeVar, cast

from pulse_p2p.errors import Closed, InputError, MachineError, NetworkError, PeerError, PulseError
from pulse_p2p.monitoring.telemetry import Activity, Telemetry
from pulse_p2p.net import hivemind_api, loop
from pulse_p2p.net.daemon import claim
from pulse_p2p.net.driver import Driver, MirrorTask, Setup
from pulse_p2p.net.presence import Signer
from pulse_p2p.net.switchboard import Service
from pulse_p2p.nodes.allowance import Allowance
from pulse_p2p.nodes.events import OnEvent, event, ignore
from pulse_p2p.nodes.options import GuestOptions, NodeOptions
from pulse_p2p.records.address import Contact, Endpoint, parse_announce
from pulse_p2p.records.invite import Invite
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.records.mirror import is_loopback
from pulse_p2p.store.home import Home
from pulse_p2p.swarm.commands import ReadBlock, ReplicaWrite, Result
from pulse_p2p.swarm.core import Core
from pulse_p2p.swarm.summary import Summary
from pulse_p2p.text import parse_rate, parse_size

log = logging.getLogger(__name__)

T = TypeVar("T")

_REMEMBER_SECONDS, _COUNT_SECONDS = 5.0, 0.1


def as_pulse_error(error: BaseException, home: Home, what: str = "The node stopped") -> PulseError:
    """Words for whatever stopped a node, or its work."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error := home.explained(error), PulseError):
        return error
    if isinstance(error, OSError | MemoryError):
        wrapped: PulseError = MachineError(f"{what}: {str(error) or 'out of memory'}.")
    else:
        wrapped = PulseError(f"{what} on a bug in pulse-p2p: {error!r}.")
    wrapped.__cause__ = error
    return wrapped


def choose_mirror(invite: Invite, options: NodeOptions, *, is_only: bool) -> str | None:
    """The one that the user gave, or else the invite's."""
    url = options.mirror or invite.mirror
    if url and not (options.mirror or is_only or is_loopback(url)) and options.endpoint.is_loopback:
        log.info("This node listens on loopback, so it leaves the invite's mirror alone.")
        return None
    if not url and is_only:
        raise InputError("--mirror-only needs a mirror, and the invite names none. Add --mirror URL.")
    return url or None


def link_mirror(
    core: Core, invite: Invite, options: NodeOptions, *, is_only: bool = False
) -> MirrorTask | None:
    if not (url := choose_mirror(invite, options, is_only=is_only)):
        if not (invite.contacts or invite.mirror):
            log.warning("The invite names no entry point and no mirror. Give --mirror URL, or --peer.")
        return None

    from pulse_p2p.mirror.link import Link

    core.use_mirror(Random(), is_only=is_only)
    return Link(url, invite.membership, core)


class Node:
    """Has started listening by the time that the constructor returns. `home` is locked by the caller.

    The core passes to the network thread here. Other threads then use `summary`, `post`, `call` or `read`.
    """

    def __init__(
        self,
        core: Core,
        summary: Summary,
        home: Home,
        invite: Invite,
        options: NodeOptions,
        *,
        role: str,
        work: Callable[[ReplicaWrite | ReadBlock], Result],
        on_event: OnEvent = ignore,
        on_stop: Callable[[PulseError], None] = lambda _: None,
        on_head: Callable[[Manifest], None] = lambda _: None,
        trainer: Signer | None = None,
        mirror: MirrorTask | None = None,
        has_peers: bool = True,
    ) -> None:
        limit = parse_size(options.max_monthly_upload) if isinstance(options, GuestOptions) else None
        self._allowance = None if limit is None else Allowance(home, limit)
        if has_peers:
            hivemind_api.load()
        self.home, self._network, self._on_stop = home, home.network(), on_stop
        self._on_event, self._on_head, self._is_finished = on_event, on_head, False
        self.setup = setup = Setup(
            invite,
            self._network.peers,
            home.path,
            home.key("identity"),
            listen := self._claim(options.endpoint)
            if has_peers
            else Endpoint("127.0.0.1", self._network.port),
            home.name(options.name),
            role,
            parse_rate(options.max_upload),
            parse_rate(options.max_download),
            tuple(replace(each, port=each.port or listen.port) for each in parse_announce(options.announce)),
            trainer,
            options.upnp,
            has_peers,
        )
        self._network = replace(self._network, port=setup.listen.port, entry_points=invite.contacts)
        self.summary, self.telemetry = summary, Telemetry(core)
        self.driver = Driver(
            core,
            summary,
            self.telemetry,
            setup,
            work,
            lambda version: self._on_event(event("fetched", version=version)),
            home.remember_trust,
            self._see,
            mirror,
        )
        for raw in home.trust():
            with suppress(PeerError):
                core.announced(core.cache.ledger.verify(raw), 0.0)
        summary.refresh()
        self.error: PulseError | None = None
        self._ready: Future[Contact] = Future()
        self._ended: Future[PulseError] = Future()
        self._pid = os.getpid()
        self._thread = threading.Thread(target=self._run, name="pulse-network", daemon=True)
        self._thread.start()
        atexit.register(self.close)
        try:
            self.contact = self._ready.result()
        except BaseException:
            self.close()
            raise

    @property
    def addresses(self) -> list[str]:
        return self.contact.addresses

    @property
    def invite(self) -> str:
        return self.setup.invite.with_contacts(*[self.contact] * self.setup.has_peers).encode()

    def attach(self, service: Service) -> None:
        self.call(lambda: self.driver.service.set_result(service))

    def activity(self) -> Activity:
        """Raises the error that stopped the node, if one has."""
        return self.call(self.telemetry.activity)

    def post(self, function: Callable[[], None]) -> None:
        """Has `function` run on the network's thread, unless that has ended."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function)

    def call(self, function: Callable[[], T]) -> T:
        """Runs `function` on the network's thread, where the core may be touched."""
        result: Future[T] = Future()

        def run() -> None:
            try:
                value = function()
                self.summary.refresh()
                result.set_result(value)
            except Exception as error:  # noqa: BLE001 - raised again in the caller
                result.set_exception(error)
            self.driver.wake()

        self.post(run)
        wait([cast(Future[Any], result), self._ended], return_when=FIRST_COMPLETED)
        if not result.done():
            raise self.error or Closed("The node has been closed.")
        return result.result()

    def read(self, function: Callable[[], T]) -> T:
        """As `call`, but it also answers once the node has stopped, when nothing changes any more."""
        if threading.current_thread() is self._thread:
            return function()
        try:
            return self.call(function)
        except PulseError:
            if not self._ended.done():
                raise
            return function()

    def when_stopped(self, function: Callable[[PulseError], None]) -> None:
        self._ended.add_done_callback(lambda ended: function(ended.result()))

    def close(self) -> None:
        atexit.unregister(self.close)
        if os.getpid() == self._pid:  # a forked child has the object, but not the thread
            wait([self._ready])
            self.post(self.driver.stop)
            self._thread.join()

    def _see(self, head: Manifest) -> None:
        was_finished, self._is_finished = self._is_finished, head.is_finished
        if was_finished and not head.is_finished:
            log.info("A new run has begun.")
        self._on_head(head)
        if head.is_finished and not was_finished:
            now = self.telemetry.activity()
            given = {"rollouts": now.work.rollouts, "tokens": now.work.tokens} if now.work.engine else {}
            totals = {"total_sent": now.traffic.stream_out, "total_received": now.traffic.stream_in}
            self._on_event(event("finished", version=head.version, step=head.step, **given, **totals))

    def _claim(self, listen: Endpoint) -> Endpoint:
        if not listen.port and self._network.port:
            try:
                return claim(replace(listen, port=self._network.port))
            except NetworkError:
                fresh = claim(listen)
                log.warning(
                    "Port %d is taken; using %d, which older invites do not name.",
                    self._network.port,
                    fresh.port,
                )
                return fresh
        return claim(listen)

    def _run(self) -> None:
        try:
            loop.run(self._main())
        except Exception as error:  # noqa: BLE001 - handed to whoever waits on this node
            self.error = as_pulse_error(error, self.home)
        reason = self.error or Closed(f"{'The run is over. ' * self._is_finished}The node has been closed.")
        if not self._ready.done():
            self._ready.set_exception(reason)
        self._ended.set_result(reason)
        self._on_stop(reason)

    async def _main(self) -> None:
        self._loop = asyncio.get_running_loop()
        async with asyncio.TaskGroup() as tasks:
            remembering = tasks.create_task(self._keep_remembering())
            counting = tasks.create_task(self._keep_counting())
            await self.driver.run(self._on_ready)
            remembering.cancel()
            counting.cancel()
        self._remember()

    def _on_ready(self, contact: Contact) -> None:
        if not self._ready.done():
            self._network = replace(self._network, own=contact if self.setup.has_peers else None)
            self.home.remember(self._network)
            self._ready.set_result(contact)

    async def _keep_counting(self) -> None:
        if not (allowance := self._allowance):
            return
        try:
            for turn in itertools.count():
                self.driver.core.is_supplying = allowance.count(self.driver.uploaded)
                if not turn % round(_REMEMBER_SECONDS / _COUNT_SECONDS):
                    allowance.save()
                await asyncio.sleep(_COUNT_SECONDS)
        finally:
            allowance.save()

    async def _keep_remembering(self) -> None:
        was_there = True
        while True:
            await asyncio.sleep(_REMEMBER_SECONDS)
            if not (is_there := self.home.path.exists()) and was_there:
                log.warning("%s", self.home.explained(FileNotFoundError(errno.ENOENT, "")))
            was_there = is_there
            self._remember()

    def _remember(self) -> None:
        peers = self.driver.book.worth_remembering()
        if set(peers) != set(self._network.peers):
            self._network = replace(self._network, peers=peers)
            self.home.remember(self._network)
