"""The trainer's end of the channels: joins the scheduler to the volunteers that call."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from pulse_p2p.errors import PeerError
from pulse_p2p.limits import MAX_REASON, MAX_RESULT_BYTES
from pulse_p2p.net.loop import NetworkThread
from pulse_p2p.net.stream import Stream
from pulse_p2p.net.switchboard import Switchboard
from pulse_p2p.records.address import peer_id_of
from pulse_p2p.records.figures import SERVED, Count
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.rollouts.channel import Channel
from pulse_p2p.rollouts.protocol import FromVolunteer, Message, Notice, Ready, TurnedAway
from pulse_p2p.rollouts.sealing import Handshake
from pulse_p2p.rollouts.trainer.members import Members
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle
from pulse_p2p.rollouts.trainer.scheduling.outputs import Tell, Withheld
from pulse_p2p.rollouts.trainer.scheduling.scheduler import Scheduler
from pulse_p2p.rollouts.trainer.turnout import Turnout
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_AT_ONCE = 256  # bundles that are added or removed before the network has its turn again
_QUIET_SECONDS, _AGAIN_SECONDS = 3.0, 30.0  # before an obstacle is logged
_STANDING_SECONDS = 5.0  # between two messages with a volunteer's totals


class Dispatcher:
    """Any thread may call the methods above `run`. What becomes of a bundle goes to its `owner`."""

    def __init__(
        self,
        node: NetworkThread,
        scheduler: Scheduler,
        members: Members,
        credentials: Credentials,
        key: SigningKey,
        count: Count,
    ) -> None:
        self.scheduler, self.turnout = scheduler, Turnout()
        self.queue = 0, 0  # rollouts that wait here, and those that volunteers have; for any thread
        self.other_obstacle: Callable[[], str | None] = lambda: None
        self._members, self._count = members, count
        self._serving: dict[str, float] = {}  # the time up to which each one's hours are counted
        self._node, self._credentials, self._key = node, credentials, key
        self._channels: dict[str, Channel] = {}
        self._changes: deque[tuple[Callable[[], None], int]] = deque()  # with their bundles
        self._wake, self._is_roused = asyncio.Event(), False
        self._due: dict[str, float] = {}  # when each present obstacle is next logged
        self._looked_at = 0.0
        self._told: dict[str, Notice] = {}
        self._round: deque[tuple[float, str, Channel]] = deque()  # when each is next told its totals

    def add(self, bundles: list[Bundle]) -> None:
        self._change(lambda some: self.scheduler.add(some, _now()), bundles)

    def remove(self, bundles: list[Bundle]) -> None:
        self._change(lambda some: self.scheduler.remove(some), bundles)

    def review(self, peer: str) -> None:
        """After a ban or an approval."""
        self._changes.append((partial(self._review, peer), 1))
        self._rouse()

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
                case Withheld(peer, rollouts):
                    self._members.count(peer, withheld=rollouts)
                case _:
                    output.bundle.owner(output)
        self.queue = self.scheduler.state.lanes.rows, self.scheduler.state.running
        if counts := self.scheduler.take_counts():
            self._count(counts)
        while self._round and self._round[0][0] <= now and (room := room - 1) > 0:
            _, peer, channel = self._round.popleft()
            if self._channels.get(peer) is channel:
                self._members.count(peer, self.scheduler.workers[peer].standing.name)
                self._review(peer)
                self._round.append((now + _STANDING_SECONDS, peer, channel))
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
        self._members.count(peer, name)
        self._members.connected.add(peer)
        self.scheduler.connected(self._members.get(peer), _now())
        self._told.pop(peer, None)
        self._round.append((_now() + _STANDING_SECONDS, peer, channel))
        log.info("Volunteer %s connected%s.", name, "" if peer == stream.peer else f" through {stream.peer}")
        self._review(peer)

        def receive(message: Message) -> None:
            if isinstance(message, TurnedAway):
                self.turnout.turned_away(peer, fits_with_int8=message.fits_with_int8)
            elif self._channels.get(peer) is channel and isinstance(message, FromVolunteer):
                self._receive(peer, message)

        try:
            await channel.run(receive)
        finally:
            if self._channels.get(peer) is channel:
                del self._channels[peer], self._told[peer]
                self._members.count(peer, name)
                self._members.connected.discard(peer)
                self.scheduler.disconnected(peer, _now())
                self._count_hours(peer, is_serving=False)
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

    def _review(self, peer: str) -> None:
        if not (worker := self.scheduler.workers.get(peer)):
            return
        standing = self._members.get(peer)
        replays = bool(worker.noise or not worker.version)  # what its engine can do is known once that serves
        standing.waits = None if standing.banned else self._members.why_waiting(peer, replays=replays)
        self.scheduler.review(standing, _now())
        self._count_hours(peer, is_serving=worker.works and bool(worker.version))
        reason, told = plain(standing.banned or standing.waits or "", MAX_REASON), self._told.get(peer)
        notice = Notice(standing.tokens, reason, bool(standing.banned))
        if notice != told and (channel := self._channels.get(peer)):
            if standing.waits and not (told and told.reason == reason):
                log.info("Volunteer %s gets no work, since %s.", standing.name, reason)
            self._told[peer] = notice
            channel.send(notice)

    def _count_hours(self, peer: str, *, is_serving: bool) -> None:
        if (since := self._serving.pop(peer, None)) is not None:
            self._count({(peer, SERVED): _now() - since})
        if is_serving:
            self._serving[peer] = _now()

    def _receive(self, peer: str, message: FromVolunteer) -> None:
        """A record that fails its seal never gets here, since a peer in between may have spoilt it."""
        try:
            self.scheduler.received(peer, message, _now())
        except PeerError as error:
            self._members.ban(peer, str(error))
            self._review(peer)  # before its next message is read
        if isinstance(message, Ready):
            self._review(peer)
            if message.version:
                self.turnout.serves(peer)
        self._wake.set()


def _now() -> float:
    return asyncio.get_running_loop().time()
