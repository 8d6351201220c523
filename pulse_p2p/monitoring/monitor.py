"""Keeps looking at a swarm."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress

from pulse_p2p.errors import HomeError
from pulse_p2p.monitoring.observer import Observer, observing
from pulse_p2p.monitoring.remembered import Remembered
from pulse_p2p.monitoring.swarm_view import State, SwarmView
from pulse_p2p.net import clock, hivemind_api, loop
from pulse_p2p.records.address import Contact, Endpoint
from pulse_p2p.records.invite import Invite
from pulse_p2p.store.home import Home

log = logging.getLogger(__name__)

_SLEPT_SECONDS, _REMEMBER_SECONDS = 4.0, 10.0
_REMEMBERED_A_SECOND = 10  # peers; the file of a large swarm is written less often
_ENTER_SECONDS = 10.0  # an entry point that has restarted is a stranger until it is dialled again


class Monitor:
    """What it has seen is kept in `home`. That takes no lock, so a monitor can share a node's home."""

    def __init__(self, invite: Invite, home: Home) -> None:
        self._invite, self._home, self._name = invite, home, f"monitor-{invite.swarm.hex()[:16]}"
        self._kept, self.view = Remembered(), SwarmView(clock.now())
        with suppress(HomeError):  # the swarm will tell most of it again
            self._kept = home.read(self._name, Remembered) or self._kept
        self.view.recall(self._kept, invite.swarm)

    def watch(self, more: list[Contact], listen: Endpoint, show: Callable[[State], None]) -> None:
        """Until it is interrupted. A daemon that dies is replaced."""

        async def run() -> None:
            while True:
                async with observing(self._invite, [*more, *self._kept.peers], listen, self.view) as observer:
                    routines = _enter(observer), _look(observer), _show(self.view, show)
                    try:
                        await loop.first(observer.daemon.ended(), *routines, self._remember())
                    finally:
                        self._keep()
                log.warning("The libp2p daemon died or hung; starting another.")

        if self._kept.seen:
            show(self.view.state(clock.now()))
        hivemind_api.load()
        loop.run(run())

    async def _remember(self) -> None:
        while True:
            await asyncio.sleep(_REMEMBER_SECONDS + len(self._kept.seen) / _REMEMBERED_A_SECOND)
            self._keep()

    def _keep(self) -> None:
        if (remembered := self.view.remembered(clock.now())) != self._kept:
            with suppress(OSError):  # the write says what is wrong
                self._home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._home.write_if_room(self._name, remembered)
            self._kept = remembered


async def _enter(observer: Observer) -> None:
    while True:
        await asyncio.sleep(_ENTER_SECONDS if await observer.enter() else 2)


async def _look(observer: Observer) -> None:
    while True:
        began = time.monotonic()
        await observer.look()
        observer.try_peers()
        count = len(observer.view.present(clock.now()))  # each look lists every peer
        await asyncio.sleep(max(began + min(2 + count / 250, 4) * bool(count) - time.monotonic(), 0.5))


async def _show(view: SwarmView, show: Callable[[State], None]) -> None:
    """Apart from the looks, which may be slow just when peers have gone."""
    while True:
        before = time.time()  # which, unlike the loop's clock, runs on while the machine sleeps
        await asyncio.sleep(1)
        if (late := time.time() - before - 1) > _SLEPT_SECONDS:
            view.slept(late, clock.now())
        show(view.state(clock.now()))
