"""Gathers what a volunteer's engine draws for the trainer into messages.

Each message costs the trainer time, so tokens are kept back and sent together. A rollout that
ends, and every token of a streamed one, goes at once.
"""

import logging
import time
from collections.abc import Callable

from pulse_p2p import limits
from pulse_p2p.errors import Closed, InputError, PulseError, Returned
from pulse_p2p.records import wire
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.work import Part, Row
from pulse_p2p.rollouts import protocol
from pulse_p2p.rollouts.protocol import (
    Ended,
    HandedBack,
    Message,
    OpenTask,
    PackedPart,
    Result,
    Results,
    Task,
)
from pulse_p2p.rollouts.receipts import Receipt
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.volunteer.orders import NoRoomFor, Order, Report
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_FIXED_SECONDS = 1.0  # a fixed batch's tokens wait no longer, so that the trainer can tell slow from stuck
_QUIET_SECONDS = 10.0  # one fault may fail many tasks, and is logged once


class Batch:
    """One task, with the tokens that the trainer does not have yet."""

    def __init__(self, message: Task | OpenTask, report: Callable[["Batch", Report], None]) -> None:
        self.is_fixed, self._rows, self._digest = isinstance(message, Task), message.rows(), message.digest
        self.task = message if isinstance(message, Task) else message.task
        self.left = len(self._rows)
        self._receipts: dict[int, Receipt] = {}
        self.order = Order(
            self._checked,
            self.task.min_version,
            lambda news: report(self, news),
            self.is_fixed,
            hands_back=True,
        )
        self.seconds = _FIXED_SECONDS
        if isinstance(message, OpenTask):
            self.order.spans, self.order.pinned, self.order.is_shared = message.spans, message.pinned, True
            self.seconds = min(limits.MAX_REPORT_SECONDS, message.report_seconds)
        self.unsent: list[tuple[int, dict[int, list[Part]]]] = []  # by version, and by row

    def add(self, part: Part) -> None:
        version, parts = self.unsent[-1] if self.unsent else (0, {})
        if version != part.version or (part.reread and part.row in parts):
            self.unsent.append((part.version, parts := {}))
        parts.setdefault(part.row, []).append(part)
        self.left -= part.last

    def take(self, key: SigningKey) -> list[Result]:
        unsent, self.unsent = self.unsent, []
        return [
            Result(
                self.task.id,
                self._digest,
                version,
                tuple(self._signed(Part.joined(p), version, key) for p in parts.values()),
            )
            for version, parts in unsent
        ]

    def _signed(self, part: Part, version: int, key: SigningKey) -> PackedPart:
        receipt = self._receipts.get(part.row) or self._receipts.setdefault(
            part.row, Receipt(self._rows[part.row])
        )
        receipt.add(part.tokens, part.logprobs, [version] * len(part.drawn))
        return PackedPart.of(part, receipt.sign(key))

    def _checked(self, language: Language) -> list[Row]:
        for row in self._rows:
            language.check(row)
        return self._rows


class Reporter:
    """For one channel. Tokens come to it on the engine's thread alone."""

    def __init__(self, key: SigningKey, send: Callable[[Message], None]) -> None:
        self._key, self._send = key, send
        self._holding: dict[Batch, int] = {}  # how many tokens
        self._tokens = self._results = 0
        self._sent_at, self._said = 0.0, ("", 0.0)

    def report(self, batch: Batch, report: Report) -> None:
        if isinstance(report, list):
            for part in report:
                self._hold(batch, part)
            if time.monotonic() - self._sent_at >= batch.seconds:
                self.flush()
            elif batch.task.streamed or any(part.last for part in report):
                self._flush([batch])
        elif isinstance(report, NoRoomFor):
            self._flush([batch])
            batch.left -= len(report.rows)
            self._send(HandedBack(batch.task.id, report.rows))
        else:
            self._flush([batch])
            self._send(self._ending(batch, report))

    def flush(self) -> None:
        self._flush(list(self._holding))
        self._sent_at = time.monotonic()

    def _hold(self, batch: Batch, part: Part) -> None:
        before = len(batch.unsent)
        batch.add(part)
        self._holding[batch] = self._holding.get(batch, 0) + len(part.drawn)
        self._tokens += len(part.drawn)
        self._results += len(batch.unsent) - before
        if self._tokens >= limits.MAX_RESULT_TOKENS or self._results >= limits.MAX_OPEN_ROWS or part.prompt:
            self.flush()

    def _flush(self, batches: list[Batch]) -> None:
        shared: list[Result] = []
        for batch in (batch for batch in batches if batch.unsent):
            self._tokens -= self._holding.pop(batch)
            self._results -= len(results := batch.take(self._key))
            for result in results:
                if batch.is_fixed:
                    self._send(self._key.sign(protocol.RESULT, wire.pack(result)))
                else:
                    shared.append(result)
        if shared:
            self._send(Results(tuple(shared)))

    def _ending(self, batch: Batch, error: PulseError | None) -> Ended:
        reason, now = plain(error or "", limits.MAX_REASON), time.monotonic()
        is_returned = isinstance(error, Returned | Closed)
        if error and not is_returned and (reason != self._said[0] or now > self._said[1]):
            self._said = reason, now + _QUIET_SECONDS
            log.warning("A batch from the trainer failed: %s", error)
        return Ended(batch.task.id, reason, isinstance(error, InputError), is_returned)
