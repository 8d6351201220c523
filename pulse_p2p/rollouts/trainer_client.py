"""A volunteer's end of the channel: it calls the trainer, takes batches, and signs what the engine draws."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import closing, suppress

from pulse_p2p import limits
from pulse_p2p.errors import Closed, InputError, Malformed, NetworkError, PeerError
from pulse_p2p.net.driver import Setup
from pulse_p2p.net.loop import NetworkThread, tick
from pulse_p2p.net.stream import Stream
from pulse_p2p.net.switchboard import Switchboard
from pulse_p2p.records import wire
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.work import Part, Row
from pulse_p2p.rollouts import messages
from pulse_p2p.rollouts.channel import Channel
from pulse_p2p.rollouts.language import Language
from pulse_p2p.rollouts.messages import Ended, Message, PackedPart, Ready, Result, Task, Withdraw
from pulse_p2p.rollouts.orders import Begun, Order, Report
from pulse_p2p.rollouts.sealing import Handshake
from pulse_p2p.swarm.summary import Summary
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_FIRST_WAIT, _LONGEST_WAIT = 0.5, 15.0
_ANSWER_SECONDS = 8.0
_PROGRESS_SECONDS = 1.0  # tokens wait no longer, so that the trainer can tell slow from stuck


class TrainerClient:
    def __init__(
        self, node: NetworkThread, setup: Setup, summary: Summary, take: Callable[[Order], None]
    ) -> None:
        self._node, self._summary, self._take = node, summary, take
        self._key, self._name = SigningKey(setup.identity), setup.name
        self._ready = Ready(0, 0)
        self._channel: Channel | None = None
        self._epoch = 0  # of the trainer at its other end

    def offer(self, version: int, batch_size: int) -> None:
        """From any thread."""
        if (ready := Ready(version, batch_size)) != self._ready:
            self._ready = ready
            self._node.post(self._tell)

    def _tell(self) -> None:
        if self._channel and self._is_deposed():
            self._channel.close()
        elif self._channel:
            self._channel.send(self._ready)

    def _is_deposed(self) -> bool:
        return self._epoch < self._summary.latest.epoch

    async def answer(self, stream: Stream, board: Switchboard) -> None:
        await board.pass_on(stream)

    async def run(self, board: Switchboard) -> None:
        wait = _FIRST_WAIT
        while True:
            around = set(board.neighbours.values())  # one that has come back is a new object
            for peer in board.routes():
                started = time.monotonic()
                if await self._call(peer, board):
                    wait = _FIRST_WAIT if time.monotonic() - started > _ANSWER_SECONDS else wait
                    break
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
        orders: dict[int, Order] = {}

        def send(message: Message) -> None:
            if isinstance(message, Ended):
                del orders[message.task]
            channel.send(message)

        def receive(message: Message) -> None:
            if self._is_deposed():
                channel.close()
            elif isinstance(message, Task):
                if len(orders) >= limits.MAX_OPEN_TASKS or message.id in orders:
                    raise Malformed("it sent more batches than it may")
                batch = _Batch(message, self._key, lambda reply: self._node.post(lambda: send(reply)))
                orders[message.id] = order = Order(batch.rows, message.min_version, batch.report)
                self._take(order)
            elif isinstance(message, Withdraw) and message.task in orders:
                orders[message.task].dropped.update(row for row in message.rows if row < limits.MAX_ROWS)
            elif isinstance(message, messages.Dismissed):
                log.warning(
                    "The trainer has set this node aside, and gives it no work: %s.", plain(message.reason)
                )
                for order in orders.values():
                    order.abandon()

        self._channel = channel
        channel.send(self._ready)
        try:
            await channel.run(receive)
        except PeerError as error:
            log.warning("Hung up on the trainer: %s.", plain(error))
        finally:
            self._channel = None
            for order in orders.values():
                order.abandon()


class _Batch:
    """Gathers a task's tokens into signed results, on the engine's thread."""

    def __init__(self, task: Task, key: SigningKey, send: Callable[[Message], None]) -> None:
        self._task, self._rows, self._digest = task, task.rows(), task.digest
        self._key, self._send = key, send
        self._unsent: dict[int, Part] = {}
        self._version, self._sent_at = 0, 0.0

    def rows(self, language: Language) -> list[Row]:
        for row in self._rows:
            language.check(row)
        return self._rows

    def report(self, report: Report) -> None:
        if isinstance(report, Begun):
            self._version = report.version
        elif isinstance(report, list):
            for part in report:
                self._unsent.setdefault(part.row, Part(part.row)).extend(part)
            is_urgent = self._task.streamed or any(part.last for part in report)
            is_many = sum(len(part.tokens) for part in self._unsent.values()) >= limits.MAX_RESULT_TOKENS
            if is_urgent or is_many or time.monotonic() - self._sent_at >= _PROGRESS_SECONDS:
                self._flush()
        else:
            self._flush()
            if report and not isinstance(report, Closed):
                log.warning("A batch from the trainer failed: %s", report)
            reason = plain(report or "", limits.MAX_REASON)
            self._send(Ended(self._task.id, reason, isinstance(report, InputError)))

    def _flush(self) -> None:
        if self._unsent:
            parts = tuple(map(PackedPart.of, self._unsent.values()))
            self._send(
                self._key.sign(
                    messages.RESULT, wire.pack(Result(self._task.id, self._digest, self._version, parts))
                )
            )
            self._unsent, self._sent_at = {}, time.monotonic()
