"""The node inside a user's vLLM server: a follower, and a thread that gives the engine each version."""

import logging
import math
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from itertools import count
from typing import Any

from pulse_p2p.cli.output import Events
from pulse_p2p.engines.servers.hosted import HostedEngine
from pulse_p2p.errors import Closed, EngineError, HomeInUse, WaitTimeout
from pulse_p2p.in_vllm.settings import Settings
from pulse_p2p.nodes.events import event
from pulse_p2p.nodes.follower import Follower
from pulse_p2p.nodes.node import as_pulse_error
from pulse_p2p.nodes.ports import Ports
from pulse_p2p.nodes.volunteer.updater import Updater
from pulse_p2p.records.invite import Invite
from pulse_p2p.text import size

log = logging.getLogger(__name__)

_LOOK_SECONDS, _LINE_SECONDS = 0.2, 30.0
_NEWS_SECONDS = 20.0  # that a server with a stored version waits to hear of a newer one


class Following:
    def __init__(self, settings: Settings, engine: HostedEngine) -> None:
        self._settings, self._engine, self._events = settings, engine, Events(settings.json)
        self.started, self.ended = Future[None](), Future[None]()  # the second only with an error
        for future in (self.started, self.ended):
            future.set_running_or_notify_cancel()  # so that a waiter who is cancelled cannot cancel it
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="pulse-engine", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._stopping.set()
        self._thread.join()

    def _run(self) -> None:
        try:
            with ExitStack() as stack:
                ports = Ports(stack, self._settings.http.metrics)
                follower = stack.enter_context(self._join())
                self._events(event("ready", addresses=follower.addresses, **ports.open(follower.node)))
                self._catch_up(follower)
                self._follow(follower)
        except Exception as error:  # noqa: BLE001 - it ends the server
            home = self._settings.options.folder(Invite.parse(self._settings.invite))
            (self.ended if self.started.done() else self.started).set_exception(as_pulse_error(error, home))

    def _join(self) -> Follower:
        """A machine often has a server for each card. Unless told where, each takes the first free home."""
        invite, options = self._settings.invite, self._settings.options
        given: dict[str, Any] = vars(options) | {"on_event": self._events, "admit": self._engine.admit}
        usual, numbers = options.folder(Invite.parse(invite)).path, count(2)
        while True:
            try:
                return Follower(invite, **given)
            except HomeInUse:
                if options.home is not None:
                    raise
                given["home"] = f"{usual}-{next(numbers)}"

    def _catch_up(self, follower: Follower) -> None:
        """With the newest version that it first hears of, since the one in its home may be days old."""
        stored, wanted = follower.version, math.inf
        began = said_at = time.monotonic()
        while follower.version < wanted:
            self._check_running(follower)
            now, progress, head = time.monotonic(), follower.progress(), follower.head
            if head and (progress.state == "synced" or head.version != stored):
                wanted = min(wanted, head.version)
            elif follower.version and now - began > _NEWS_SECONDS:
                log.warning("There is no news of the swarm, so vLLM starts with version %d.", stored)
                return
            if now - said_at > _LINE_SECONDS:
                done = f", with {size(progress.done)} of {size(progress.total)}" if progress.total else ""
                log.info("vLLM will listen once it has a version. The node is %s%s.", progress.state, done)
                said_at = now
            self._stopping.wait(_LOOK_SECONDS)

    def _follow(self, follower: Follower) -> None:
        updater = Updater(
            self._engine, follower.writer, lambda: None, lambda: follower.node.summary.latest.goal
        )
        work = follower.node.telemetry.work
        while True:
            self._check_running(follower)
            seen = follower.version
            if updater.is_taken_back:
                log.warning("The swarm's owner has taken the version back. vLLM waits for the next.")
                updater.unload()
            if not self._engine.is_resting and (serving := updater.update()):
                self._events(event("serving", **serving))
                if not self.started.done():
                    self.started.set_result(None)
            elif updater.refusal and not self.started.done():
                raise EngineError(updater.refusal)
            if not self._engine.version:
                self._engine.close()  # or requests would wait for as long as the node has no whole version
            work.serving = self._engine.version
            with suppress(WaitTimeout):
                follower.wait(seen + 1, _LOOK_SECONDS)

    def _check_running(self, follower: Follower) -> None:
        if self._stopping.is_set():
            raise Closed("vLLM is shutting down.")
        if follower.node.error:
            raise follower.node.error
