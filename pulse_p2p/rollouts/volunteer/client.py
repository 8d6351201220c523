"""A volunteer's end of the channel: it calls the trainer, and turns its tasks into orders."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress

from pulse_p2p import limits
from pulse_p2p.errors import Malformed, NetworkError, PeerError, PulseError
from pulse_p2p.net.driver import Setup
from pulse_p2p.net.loop import NetworkThread, tick
from pulse_p2p.net.stream import Stream
from pulse_p2p.net.switchboard import Switchboard
from pulse_p2p.records.address import peer_id_of
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.rollouts.channel import Channel
from pulse_p2p.rollouts.counts import Counts
from pulse_p2p.rollouts.protocol import Ended, Message, Notice, Ready, Task, TurnedAway, Withdraw
from pulse_p2p.rollouts.sealing import Handshake
from pulse_p2p.rollouts.volunteer.orders import Order
from pulse_p2p.rollouts.volunteer.reporter import Reporter, TaskOrder
from pulse_p2p.swarm.summary import Summary
from pulse_p2p.text import counted, plain

log = logging.getLogger(__name__)

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 15.0
_ANSWER_SECONDS, _SILENT_SECONDS = 8.0, 60.0
_LEAVING_SECONDS = 2.0  # for the last tokens to go out
_BACKLOG_BYTES, _BACKLOG_SECONDS = 2 * limits.MIB, 5.0  # beyond this, the engine waits for up to that long


class TrainerClient:
    def __init__(
        self, node: NetworkThread, setup: Setup, summary: Summary, take: Callable[[Order], None], work: Counts
    ) -> None:
        self._node, self._summary, self._take = node, summary, take
        self._key, self._name = SigningKey(setup.identity), setup.name
        self._ready, self._counts, self._is_dismissed = Ready(0, 0), work, False
        self._reason = ""  # the last that this channel has given for sending no work
        self._channel: Channel | None = None
        self._reporter: Reporter | None = None
        self._epoch = 0  # of the trainer at its other end

    def offer(self, ready: Ready) -> None:
        """From the engine's thread."""
        if ready != self._ready:
            if not ready.version and (reporter := self._reporter):
                reporter.flush()  # others will go on from these tokens
            self._ready = ready
            self._node.post(lambda: self._tell(ready))

    def turn_away(self, message: TurnedAway) -> None:
        """Waits a moment for a channel to say that on."""
        deadline = time.monotonic() + _ANSWER_SECONDS
        while not self._channel and time.monotonic() < deadline:
            time.sleep(0.02)
        self._node.post(lambda: self._channel.send(message) if self._channel else None)
        self.finish()

    def finish(self) -> None:
        """Waits a moment for what has been reported to leave."""
        self._drain(0, _LEAVING_SECONDS)

    def _drain(self, most: int, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        with suppress(PulseError):  # a node that has stopped sends nothing
            while (
                self._node.call(lambda: self._channel and self._channel.unsent > most)
                and time.monotonic() < deadline
            ):
                time.sleep(0.02)

    def _tell(self, ready: Ready) -> None:
        if self._channel and self._is_deposed():
            self._channel.close()
        elif self._channel:
            self._channel.send(ready)

    def _is_deposed(self) -> bool:
        return self._epoch < self._summary.latest.epoch

    def _heed(self, notice: Notice) -> None:
        reason, own = plain(notice.reason), peer_id_of(self._key.public)
        is_new, self._reason = reason != self._reason, reason
        if is_new and notice.is_banned:
            log.warning(
                "The trainer has set this node aside, and gives it no work: %s. Its id is %s.", reason, own
            )
        elif is_new and reason:
            log.warning("This node waits for work, since %s. Its id is %s.", reason, own)
        elif self._is_dismissed and not reason:
            log.info("The trainer now takes this node's work.")
        self._is_dismissed = bool(reason)
        if notice.tokens and self._counts.accepted is None:
            log.info(
                "In all its runs, the trainer has accepted %s from this node.",
                counted(notice.tokens, "token"),
            )
        self._counts.accepted = notice.tokens

    async def answer(self, stream: Stream, board: Switchboard) -> None:
        await board.pass_on(stream)

    async def run(self, board: Switchboard) -> None:
        wait, heard_at, has_warned = _FIRST_WAIT, time.monotonic(), False
        while True:
            around = set(board.neighbours.values())  # one that has come back is a new object
            for peer in board.routes():
                started = time.monotonic()
                if await self._call(peer, board):
                    wait = _FIRST_WAIT if time.monotonic() - started > _ANSWER_SECONDS else wait
                    heard_at, has_warned = time.monotonic(), False
                    break
            if not (self._ready.version and board.neighbours):  # it wants no work, or the mesh complains
                heard_at = time.monotonic()
            elif time.monotonic() - heard_at > _SILENT_SECONDS and not has_warned:
                has_warned = True
                log.warning(
                    "This node gets no work, since it reaches other peers but not the trainer. The trainer"
                    " may be offline, need a seed, or have to upgrade pulse-p2p. Still trying."
                )
            deadline, wait = time.monotonic() + wait, min(2 * wait, _LONGEST_WAIT)
            await tick()
            while time.monotonic() < deadline and around.issuperset(board.neighbours.values()):
                await tick()

    async def _call(self, peer: str, board: Switchboard) -> bool:
        """Whether the trainer answered. If so, this returns when the channel is gone."""
        with suppress(NetworkError, PeerError, TimeoutError), closing(await board.call(peer)) as stream:
            handshake = Handshake(board.membership)
            async with asyncio.timeout(_ANSWER_SECONDS):
                await board.send(stream, handshake.call())
                answer = await board.receive(stream)
                await board.send(stream, handshake.introduce(answer, self._key, self._name))
            self._epoch = handshake.epoch
            if self._is_deposed():
                return False
            await self._work(Channel(stream, board, handshake, limits.MAX_TASK_BYTES))
            return True
        return False

    async def _work(self, channel: Channel) -> None:
        orders: dict[int, TaskOrder] = {}

        def send(message: Message) -> None:
            if isinstance(message, Ended):
                del orders[message.task]
            channel.send(message)

        def receive(message: Message) -> None:
            if self._is_deposed():
                channel.close()
            elif isinstance(message, Task):
                order = TaskOrder(message, reporter.report)
                rows = sum(len(each.left) or 1 for each in [order, *orders.values()])
                if message.id in orders or rows > limits.MAX_OPEN_ROWS:
                    raise Malformed("it sent more rows than it may")
                orders[message.id] = order
                self._take(order)
            elif isinstance(message, Withdraw) and message.task in orders:
                orders[message.task].dropped.update(n for n in message.rows if n < limits.MAX_ROWS)
            elif isinstance(message, Notice):
                self._heed(message)
                for order in orders.values() if message.reason else ():
                    order.abandon()

        self._reporter = reporter = Reporter(
            self._key,
            lambda reply: self._node.post(lambda: send(reply)),
            lambda: self._drain(_BACKLOG_BYTES, _BACKLOG_SECONDS),
        )
        self._channel, self._reason = channel, ""
        channel.send(self._ready)
        try:
            await channel.run(receive)
        except PeerError as error:
            log.warning("Hung up on the trainer: %s.", plain(error))
        finally:
            self._channel = self._reporter = None
            for order in orders.values():
                order.abandon()
