"""Runs a volunteer's orders on its engine, and sends each order the tokens of its own rows."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from pulse_p2p.engines.base import ContinuousEngine, Engine
from pulse_p2p.errors import EngineError, PulseError
from pulse_p2p.records.work import Failure, Part
from pulse_p2p.rollouts.language import Language
from pulse_p2p.rollouts.orders import Begun, Order
from pulse_p2p.rollouts.transcript import Narrator
from pulse_p2p.text import plain


class Counts(Protocol):
    tokens: int
    behind: int
    rollouts: int
    accepted: int | None


@dataclass(eq=False)
class _Run:
    order: Order
    narrators: dict[int, Narrator]  # text is needed here only to find stop strings
    numbers: dict[int, int]  # the engine's number for each row that has not ended
    error: PulseError | None = None


class Runner:
    """For the engine's thread alone. Every order that it starts gets a last report."""

    def __init__(self, engine: Engine, work: Counts, interruption: Callable[[], PulseError | None]) -> None:
        self._engine, self._work, self._interruption = engine, work, interruption
        self._continuous = engine if isinstance(engine, ContinuousEngine) else None
        self._runs: dict[_Run, None] = {}
        self._rows: dict[int, tuple[_Run, int]] = {}
        self._numbers = itertools.count()

    @property
    def is_continuous(self) -> bool:
        return self._continuous is not None

    @property
    def load(self) -> int:
        """Rows that the engine has."""
        return len(self._rows)

    @property
    def holds_version(self) -> bool:
        """Whether any of them must end on the version that it began on."""
        return any(not run.order.spans for run in self._runs)

    def start(self, order: Order) -> None:
        """A fixed batch needs an empty engine, and has ended when this returns."""
        run = _Run(order, {}, {})
        try:
            assert self._engine.built_from is not None, "an engine with a version has been built"
            language = Language.of(self._engine.built_from)
            rows = order.rows(language)
            order.report(Begun(language, rows))
            run.narrators = {n: Narrator(language, row) for n, row in enumerate(rows) if row.sampling.stop}
            if self._continuous and not order.is_fixed:
                for place, row in enumerate(rows):
                    run.numbers[place] = number = next(self._numbers)
                    self._rows[number] = run, place
                    self._continuous.add(number, row)
                self._runs[run] = None
                return
            for parts in self._engine.generate(rows, order.dropped):
                if reason := self._interruption():
                    raise reason
                self._report(run, [replace(part, version=self._engine.version) for part in parts])
        except Exception as error:  # noqa: BLE001 - one request that fails must not stop the node
            run.error = _in_words(error)
        self._end(run)

    def step(self) -> None:
        self._retire()
        if not (self._continuous and self._rows):
            return
        drawn: dict[_Run, list[Part]] = defaultdict(list)
        try:
            for news in self._continuous.step():
                if news.row not in self._rows:
                    continue
                run, place = self._rows[news.row]
                if isinstance(news, Failure):
                    run.error = run.error or news.error
                    self._abort(run, place)
                else:
                    news.row = place
                    drawn[run].append(news)
            for run, parts in drawn.items():
                self._report(run, parts)
        except Exception as error:  # noqa: BLE001 - as above
            self.end_all(_in_words(error))
        self._retire()

    def end_all(self, error: PulseError) -> None:
        for run in list(self._runs):
            run.error = run.error or error
            self._end(run)

    def _report(self, run: _Run, parts: list[Part]) -> None:
        kept, dropped = [], run.order.dropped
        for part in (part for part in parts if part.row not in dropped):
            if narrator := run.narrators.get(part.row):
                narrator.add(*part.tokens)
                part.last = part.last or bool(narrator.reason)
            if part.last:
                dropped.add(part.row)
            kept.append(part)
        self._work.tokens += sum(len(part.tokens) for part in kept)
        self._work.rollouts += sum(part.last for part in kept)
        if kept:
            run.order.report(kept)

    def _retire(self) -> None:
        for run in list(self._runs):
            for place in [place for place in run.numbers if place in run.order.dropped]:
                self._abort(run, place)
            if not run.numbers or (run.error and not run.order.is_shared):
                self._end(run)

    def _abort(self, run: _Run, place: int) -> None:
        assert self._continuous is not None
        del self._rows[number := run.numbers.pop(place)]
        self._continuous.abort(number)

    def _end(self, run: _Run) -> None:
        for place in list(run.numbers):
            self._abort(run, place)
        self._runs.pop(run, None)
        run.order.report(run.error)


def _in_words(error: Exception) -> PulseError:
    if isinstance(error, PulseError):
        return error
    return EngineError(f"The engine failed on this request: {plain(repr(error), 300)}")
