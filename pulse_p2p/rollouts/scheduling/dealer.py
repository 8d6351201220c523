"""Decides which bundles each volunteer gets next.

Waiting rollouts are dealt out by measured speed, so that all volunteers finish at about the same time. A
bundle that is late is given to a second volunteer as well, and the first to finish wins. That one rule covers
volunteers that are slow, that hang, and that trickle.
"""

import math
from collections.abc import Iterable, Iterator

from pulse_p2p.limits import MAX_TASK_TOKENS
from pulse_p2p.rollouts.scheduling.bundles import Batch, Bundle, Versions, Worker

STALL_SECONDS = 30.0  # without a token; a long prompt on a slow machine can take nearly this
# Guesses. A bundle is late once it has taken this many times what the helper would need, and a margin.
_LATE_IF_IDLE, _LATE_IF_BUSY, _MARGIN_SECONDS = 2.0, 5.0, 1.0
_UNMEASURED_SECONDS = 10.0


class Dealer:
    """For one moment. The caller starts each batch before it asks for the next."""

    def __init__(
        self, workers: list[Worker], bundles: Iterable[Bundle], versions: Versions, fill: float, now: float
    ) -> None:
        """`fill` is the share of their greatest cost that batches have lately come to."""
        self._workers, self._versions, self._fill, self._now = workers, versions, fill, now
        self._waiting = [bundle for bundle in bundles if not bundle.copies]
        self._running = [batch for worker in workers for batch in worker.batches]
        self._usable = [w for w in workers if w.room and w.version and now >= w.rests_until]
        self._best = max((worker.speed or 0 for worker in self._usable), default=0)

    def deal(self) -> Iterator[tuple[Worker, list[Bundle]]]:
        idle = sorted((w for w in self._usable if not w.batches), key=self._speed, reverse=True)
        spent: set[int] = set()  # versions on which there is nothing more to do
        for worker in idle:
            if worker.version not in spent:
                bundles = self._eligible(worker, self._waiting)
                late = self._late(worker, _LATE_IF_BUSY if bundles else _LATE_IF_IDLE)
                if chosen := _first(late, worker.room) or _first(bundles, self._portion(worker, bundles)):
                    yield worker, chosen
                elif not worker.failures:
                    spent.add(worker.version)
        # While there is plenty, a second batch waits at the volunteer, so that no round trip is lost.
        plenty = sum(worker.room for worker in self._usable)
        for worker in self._usable:
            if len(worker.batches) == 1 and worker.version not in spent and not self._is_stalled(worker):
                bundles = self._eligible(worker, self._waiting)
                if _rows(bundles) >= plenty:
                    yield worker, _first(self._late(worker, _LATE_IF_BUSY) or bundles, worker.room)
                else:
                    spent.add(worker.version)

    def _speed(self, worker: Worker) -> float:
        """A newcomer counts as the fastest, or it might never be measured."""
        return worker.speed or self._best or 1.0

    def _is_stalled(self, worker: Worker) -> bool:
        return bool(worker.batches) and self._now - worker.batches[0].moved_at > STALL_SECONDS

    def _eligible(self, worker: Worker, bundles: list[Bundle], *, running: bool = False) -> list[Bundle]:
        return [
            bundle
            for bundle in bundles
            if bool(bundle.copies) == running and bundle.accepts(worker.version, self._versions)
            if worker.id not in bundle.failed_on
            or all(w.id in bundle.failed_on for w in self._workers if w.version)
        ]

    def _portion(self, worker: Worker, bundles: list[Bundle]) -> int:
        """The first time round, portions are also kept for those who are busy or about to get the version."""
        if not bundles:
            return 0
        first = bundles[0]

        def counts(other: Worker) -> bool:
            if not other.batches and first.accepts(other.version, self._versions):
                return True
            is_first_round = max(worker.given_at, other.given_at) < first.since
            return is_first_round and other.version >= worker.version - 1 and not self._is_stalled(other)

        total = sum(self._speed(other) for other in self._usable if counts(other))
        return min(math.ceil(_rows(bundles) * self._speed(worker) / total), worker.room)

    def _late(self, helper: Worker, factor: float) -> list[Bundle]:
        def is_late(batch: Batch) -> bool:
            speed, work = helper.speed or self._best, (batch.ahead + batch.most) * self._fill
            allowed = factor * work / speed + _MARGIN_SECONDS if speed else _UNMEASURED_SECONDS
            return self._now - batch.sent_at > allowed or self._is_stalled(batch.worker)

        bundles = dict.fromkeys(
            bundle for batch in self._running if is_late(batch) for bundle in batch.wanted
        )
        # A stream cannot have two sources.
        late = [bundle for bundle in bundles if not bundle.pinned]
        late = [
            bundle
            for bundle in late
            if all(is_late(copy) and copy.worker is not helper for copy in bundle.copies)
        ]
        return self._eligible(helper, late, running=True)


def _rows(bundles: list[Bundle]) -> int:
    return sum(len(bundle.rows) for bundle in bundles)


def _first(bundles: list[Bundle], rows: int) -> list[Bundle]:
    """The oldest bundle whatever its size, and those after it that fit."""
    chosen: list[Bundle] = []
    tokens = MAX_TASK_TOKENS
    for bundle in bundles:
        rows, tokens = rows - len(bundle.rows), tokens - bundle.prompt_tokens
        if chosen and (rows < 0 or tokens < 0 or bundle.alone or chosen[0].alone):
            break
        chosen.append(bundle)
    return chosen
