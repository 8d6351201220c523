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
_ENTER_SECONDS = 10.0  # an entry point that has restarted is a stranger until it is dialled again


def watch(
    invite: Invite, more: list[Contact], listen: Endpoint, home: Home, show: Callable[[State], None]
) -> None:
    """Until it is interrupted. A daemon that dies is replaced.

    What it has seen is kept in `home`. That takes no lock, so a monitor can share a node's home.
    """
    hivemind_api.load()
    name, kept, view = f"monitor-{invite.swarm.hex()[:16]}", Remembered(), SwarmView(clock.now())
    with suppress(HomeError):  # the swarm will tell most of it again
        kept = home.read(name, Remembered) or kept
    view.recall(kept, invite.swarm)

    def keep() -> None:
        nonlocal kept
        if (remembered := view.remembered(clock.now())) != kept:
            with suppress(OSError):  # the write says what is wrong
                home.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            home.write_if_room(name, kept := remembered)

    async def run() -> None:
        while True:
            async with observing(invite, [*more, *kept.peers], listen, view) as observer:
                routines = observer.daemon.ended(), _enter(observer), _look(observer), _show(view, show)
                try:
                    await loop.first(*routines, _remember(keep))
                finally:
                    keep()
            log.warning("The libp2p daemon died or hung; starting another.")

    loop.run(run())


async def _enter(observer: Observer) -> None:
    while True:
        await asyncio.sleep(_ENTER_SECONDS if await observer.enter() else 2)


async def _look(observer: Observer) -> None:
    while True:
        await observer.look()
        observer.try_peers()
        # Each look fetches every peer's record.
        count = len(observer.view.present(clock.now()))
        await asyncio.sleep(min(2 + count / 250, 4) if count else 0.5)


async def _show(view: SwarmView, show: Callable[[State], None]) -> None:
    """Apart from the looks, which may be slow just when peers have gone."""
    while True:
        before = time.time()  # which, unlike the loop's clock, runs on while the machine sleeps
        await asyncio.sleep(1)
        if (late := time.time() - before - 1) > _SLEPT_SECONDS:
            view.slept(late, clock.now())
        show(view.state(clock.now()))


async def _remember(keep: Callable[[], None]) -> None:
    while True:
        await asyncio.sleep(_REMEMBER_SECONDS)
        keep()
