"""Gathers what a volunteer's engine draws for the trainer into messages.

Each message costs the trainer time, so tokens are kept back and sent together. A rollout that
ends, and every token of a streamed one, goes at once. Where experts outrun the uplink, the engine waits.
"""

import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from pulse_p2p import limits
from pulse_p2p.errors import Closed, InputError, PulseError, Returned
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.work import Part, Row
from pulse_p2p.rollouts.protocol import Ended, HandedBack, Message, PromptExperts, Results, Task, Timing
from pulse_p2p.rollouts.receipts import Receipt
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.volunteer.orders import NoRoomFor, Order, Report
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_QUIET_SECONDS = 10.0  # one fault may fail many tasks, and is logged once


class TaskOrder(Order):
    """The order for a task, with the tokens that the trainer does not have yet."""

    def __init__(self, task: Task, report: Callable[["TaskOrder", Report], None]) -> None:
        super().__init__(self._checked, task.min_version, partial(report, self), hands_back=True)
        self.task, self.is_fixed, self.spans, self.pinned = task, task.alone, task.spans, task.pinned
        self.rows = task.rows()
        self.left = set(range(len(self.rows)))
        self.timings: list[Timing] = []  # that have not been sent
        self._received_at = time.monotonic()
        self._receipts: dict[int, Receipt] = {}
        self._unsent: list[list[Part]] = []  # each list is sent as one part
        self._growing: dict[int, list[Part]] = {}  # the last of those for each row
        self._prompt_experts = b""  # the last that were sent

    def add(self, part: Part) -> None:
        parts = self._growing.get(part.row)
        if parts and parts[0].version == part.version and not part.reread:
            parts.append(part)
        else:
            self._growing[part.row] = parts = [part]
            self._unsent.append(parts)
        if part.last:
            self.left.discard(part.row)
            placed = self.placed_at.get(part.row, self._received_at)
            seconds = placed - self._received_at, time.monotonic() - placed
            self.timings.append(Timing(self.task.id, part.row, *(round(1000 * each) for each in seconds)))

    def is_first(self, part: Part) -> bool:
        """Of a rollout that has experts."""
        return bool(part.experts) and not self.rows[part.row].drawn and part.row not in self._receipts

    def ahead(self, part: Part) -> Iterator[PromptExperts]:
        """The experts of such a part."""
        self._receipt(part.row).add_experts(part.experts)
        repeated, self._prompt_experts = _shared_bytes(self._prompt_experts, part.experts), part.experts
        for start in range(repeated, len(part.experts), limits.MAX_SENT_EXPERTS_BYTES) or [repeated]:
            piece = part.experts[start : start + limits.MAX_SENT_EXPERTS_BYTES]
            yield PromptExperts(self.task.id, part.row, repeated, piece)

    def take(self, key: SigningKey) -> Iterator[tuple[int, Part, bytes]]:
        unsent, self._unsent, self._growing = self._unsent, [], {}
        for part in map(Part.joined, unsent):
            (receipt := self._receipt(part.row)).add_experts(part.experts)
            receipt.add(part.tokens, part.logprobs, [part.version] * len(part.drawn))
            yield self.task.id, part, receipt.sign(key)

    def _receipt(self, row: int) -> Receipt:
        if row not in self._receipts:
            self._receipts[row] = Receipt(self.rows[row])
        return self._receipts[row]

    def _checked(self, language: Language) -> list[Row]:
        for row in self.rows:
            language.check(row)
        return self.rows


class Reporter:
    """For one channel. Tokens come to it on the engine's thread alone."""

    def __init__(self, key: SigningKey, send: Callable[[Message], None], keep_up: Callable[[], None]) -> None:
        """`keep_up` waits while much is still unsent."""
        self._key, self._send, self._keep_up = key, send, keep_up
        self._experts_bytes = 0  # that have come since it last waited
        self._holding: dict[TaskOrder, int] = {}  # how many tokens
        self._tokens, self._sent_at, self._said = 0, 0.0, ("", 0.0)

    def report(self, order: TaskOrder, report: Report) -> None:
        if isinstance(report, list):
            for part in report:
                self._hold(order, part)
            if time.monotonic() - self._sent_at >= min(limits.MAX_REPORT_SECONDS, order.task.report_seconds):
                self.flush()
            elif order.task.streamed or any(part.last for part in report):
                self._flush([order])
        elif isinstance(report, NoRoomFor):
            self._hand_back(order, report.rows)
        elif isinstance(report, Returned | Closed):
            self._hand_back(order, tuple(sorted(order.left)))
            self._send(Ended(order.task.id))
        else:
            self._flush([order])
            self._send(self._ending(order, report))

    def flush(self) -> None:
        self._flush(list(self._holding))
        self._sent_at = time.monotonic()

    def _hold(self, order: TaskOrder, part: Part) -> None:
        if order.is_first(part):
            for piece in order.ahead(part):
                self._send(piece)
                self._keep_up()
            part = replace(part, experts=b"")
        order.add(part)
        self._holding[order] = self._holding.get(order, 0) + (count := len(part.drawn))
        self._tokens += count
        if self._tokens >= limits.MAX_RESULT_TOKENS or part.prompt:
            self.flush()
        self._experts_bytes += len(part.experts)
        if self._experts_bytes >= limits.MAX_SENT_EXPERTS_BYTES:
            self._experts_bytes = 0
            self.flush()
            self._keep_up()

    def _flush(self, orders: list[TaskOrder]) -> None:
        if orders := [order for order in orders if order in self._holding]:
            self._tokens -= sum(map(self._holding.pop, orders))
            signed = [each for order in orders for each in order.take(self._key)]
            tasks, parts, receipts = zip(*signed, strict=True)
            self._send(Results(tasks, parts, receipts, tuple(t for order in orders for t in order.timings)))
            for order in orders:
                order.timings = []

    def _hand_back(self, order: TaskOrder, rows: tuple[int, ...]) -> None:
        self._flush([order])
        order.left.difference_update(rows)
        if rows:
            self._send(HandedBack(order.task.id, rows))

    def _ending(self, order: TaskOrder, error: PulseError | None) -> Ended:
        reason, now = plain(error or "", limits.MAX_REASON), time.monotonic()
        if error and (reason != self._said[0] or now > self._said[1]):
            self._said = reason, now + _QUIET_SECONDS
            log.warning("A batch from the trainer failed: %s", error)
        return Ended(order.task.id, reason, isinstance(error, InputError))


def _shared_bytes(first: bytes, second: bytes) -> int:
    """At their start."""
    count = min(len(first), len(second))
    differs = np.frombuffer(first, np.uint8, count) != np.frombuffer(second, np.uint8, count)
    return int(differs.argmax()) if differs.any() else count
