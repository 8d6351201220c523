"""The trainer's end of the channels: joins the scheduler to the volunteers that call."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from pulse_p2p.errors import PeerError
from pulse_p2p.limits import MAX_KNOWN_PEERS, MAX_REASON, MAX_RESULT_BYTES
from pulse_p2p.net.loop import NetworkThread
from pulse_p2p.net.stream import Stream
from pulse_p2p.net.switchboard import Switchboard
from pulse_p2p.records import wire
from pulse_p2p.records.address import peer_id_of
from pulse_p2p.records.keys import Signed, SigningKey
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.rollouts import messages
from pulse_p2p.rollouts.channel import Channel
from pulse_p2p.rollouts.scheduling.bundles import Bundle
from pulse_p2p.rollouts.scheduling.outputs import SetAside, Tell
from pulse_p2p.rollouts.scheduling.scheduler import Scheduler
from pulse_p2p.rollouts.sealing import Handshake
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_AT_ONCE = 256  # bundles that are added or removed before the network has its turn again
_QUIET_SECONDS, _AGAIN_SECONDS = 3.0, 30.0  # before an obstacle is logged


class Dispatcher:
    """Any thread may call the methods above `run`. What becomes of a bundle goes to its `owner`."""

    def __init__(
        self, node: NetworkThread, scheduler: Scheduler, credentials: Credentials, key: SigningKey
    ) -> None:
        self.scheduler = scheduler
        self.other_obstacle: Callable[[], str | None] = lambda: None
        self._node, self._credentials, self._key = node, credentials, key
        self._channels: dict[str, Channel] = {}
        self._changes: deque[tuple[Callable[[], None], int]] = deque()  # with their bundles
        self._wake, self._is_roused = asyncio.Event(), False
        self._due: dict[str, float] = {}  # when each present obstacle is next logged
        self._looked_at = 0.0
        self._aside: set[str] = set()  # for other threads, which may not look at the scheduler

    def add(self, bundles: list[Bundle]) -> None:
        self._change(lambda some: self.scheduler.add(some, _now()), bundles)

    def remove(self, bundles: list[Bundle]) -> None:
        self._change(lambda some: self.scheduler.remove(some), bundles)

    def set_aside(self, peer: str, reason: str) -> None:
        self._aside.add(peer)
        self._changes.append((lambda: self.scheduler.set_aside(peer, reason, _now()), 1))
        self._rouse()

    def any_set_aside(self, peers: Iterable[str]) -> bool:
        return not self._aside.isdisjoint(peers)

    async def run(self, board: Switchboard) -> None:
        while True:
            self.turn()
            if self._changes or not self.scheduler.tick:
                await asyncio.sleep(0)
                continue
            with suppress(TimeoutError):
                async with asyncio.timeout(self.scheduler.tick):
                    await self._wake.wait()

    def turn(self) -> None:
        """A bounded share of the work."""
        self._wake.clear()
        self._is_roused, room = False, _AT_ONCE
        while self._changes and room > 0:
            change, count = self._changes.popleft()
            change()
            room -= count
        for output in self.scheduler.poll(now := _now()):
            match output:
                case Tell(peer, message):
                    self._channels[peer].send(message)
                case SetAside(peer, name, reason):
                    log.warning("Set aside volunteer %s (%s): %s.", plain(name), peer, plain(reason))
                    self._dismiss(peer)
                case _:
                    output.bundle.owner(output)
        if now - self._looked_at >= min(_QUIET_SECONDS, 1):
            self._looked_at = now
            self._complain(now)

    async def answer(self, stream: Stream, board: Switchboard) -> None:
        handshake = Handshake(board.membership)
        await board.send(stream, handshake.answer(await board.receive(stream), self._credentials, self._key))
        caller = handshake.introduced(await board.receive(stream))
        peer, name = peer_id_of(caller.identity), plain(caller.name)
        if earlier := self._channels.get(peer):
            earlier.close()
        self._channels[peer] = channel = Channel(stream, board, handshake, MAX_RESULT_BYTES)
        self.scheduler.connected(peer, name, _now())
        self._dismiss(peer)
        log.info("Volunteer %s connected%s.", name, "" if peer == stream.peer else f" through {stream.peer}")

        def receive(message: messages.Message) -> None:
            if self._channels.get(peer) is channel:
                self._receive(peer, caller.identity, message)

        try:
            await channel.run(receive)
        finally:
            if self._channels.get(peer) is channel:
                del self._channels[peer]
                self.scheduler.disconnected(peer, _now())
                self._wake.set()
                log.info("Volunteer %s left.", name)

    def _change(self, function: Callable[[list[Bundle]], None], bundles: list[Bundle]) -> None:
        for start in range(0, len(bundles), _AT_ONCE):
            some = bundles[start : start + _AT_ONCE]
            self._changes.append((partial(function, some), len(some)))
            self._rouse()

    def _rouse(self) -> None:
        if not self._is_roused:
            self._is_roused = True
            self._node.post(self._wake.set)

    def _complain(self, now: float) -> None:
        found = filter(None, [*self.scheduler.obstacles(), self.other_obstacle()])
        self._due = {obstacle: self._due.get(obstacle, now + _QUIET_SECONDS) for obstacle in found}
        for obstacle in (obstacle for obstacle, due in self._due.items() if due <= now):
            self._due[obstacle] = now + _AGAIN_SECONDS
            log.warning("Rollouts are waiting: %s.", obstacle)

    def _dismiss(self, peer: str) -> None:
        reason = worker.set_aside if (worker := self.scheduler.workers.get(peer)) else None
        (self._aside.add if reason else self._aside.discard)(peer)
        if len(self._aside) > MAX_KNOWN_PEERS:
            self._aside.intersection_update(self.scheduler.workers)
        if reason and (channel := self._channels.get(peer)):
            channel.send(messages.Dismissed(plain(reason, MAX_REASON)))

    def _receive(self, peer: str, identity: bytes, message: messages.Message) -> None:
        """A record that fails its seal never gets here, since a peer in between may have spoilt it."""
        try:
            if isinstance(message, Signed):
                body = message.open(identity, messages.RESULT, "the volunteer's")
                self.scheduler.received(peer, wire.unpack(messages.Result, body), _now())
            elif isinstance(message, messages.Progress):
                body = message.results.open(identity, messages.RESULTS, "the volunteer's")
                self.scheduler.received(peer, wire.unpack(messages.Results, body), _now())
            elif isinstance(message, messages.Ready | messages.Ended):
                self.scheduler.received(peer, message, _now())
        except PeerError as error:
            self.scheduler.set_aside(peer, str(error), _now())
        self._wake.set()


def _now() -> float:
    return asyncio.get_running_loop().time()
