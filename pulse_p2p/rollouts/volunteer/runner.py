"""Runs a volunteer's orders on its engine, and sends each order the tokens of its own rows.

A row may run out of room: the engine's cache is full, or the row has reached the engine's context. The
trainer's rows are then handed back. One from the node's own API waits for the cache, or fails at the context.
"""

import itertools
from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import Protocol

from pulse_p2p.engines.interface import Engine
from pulse_p2p.errors import EngineError, InputError, PulseError, Returned
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Failure, Part, Row
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.text.transcript import Narrator
from pulse_p2p.rollouts.volunteer.orders import Begun, NoRoomFor, Order
from pulse_p2p.text import plain


class Counts(Protocol):
    tokens: int
    behind: int
    rollouts: int
    accepted: int | None


@dataclass(eq=False)
class _Run:
    order: Order
    rows: list[Row] = field(default_factory=list)
    tokens: list[list[int]] = field(default_factory=list)  # that each has drawn here
    ends: dict[int, int] = field(default_factory=dict)  # the length at which the engine ends each
    narrators: dict[int, Narrator] = field(default_factory=dict)  # text is needed only to find stop strings
    numbers: dict[int, int] = field(default_factory=dict)  # the engine's, for each row that has not ended
    error: PulseError | None = None

    def length(self, place: int) -> int:
        return len(self.rows[place].prompt) + len(self.tokens[place])

    def rest(self, place: int, context: int) -> Row:
        """What is left of a row, as far as the context goes."""
        row = self.rows[place].after(self.tokens[place])
        most = min(row.sampling.max_tokens, context - len(row.prompt))
        self.ends[place] = len(row.prompt) + most
        return replace(row, sampling=replace(row.sampling, max_tokens=most))

    def is_cut(self, place: int) -> bool:
        """Whether it has come to the end of the context, and not to its own."""
        sampling, tokens = self.rows[place].sampling, self.tokens[place]
        is_whole = len(tokens) >= sampling.max_tokens or tokens[-1] in sampling.end_tokens
        return not is_whole and self.length(place) >= self.ends[place]


class Runner:
    """For the engine's thread alone. Every order that it starts gets a last report."""

    def __init__(self, engine: Engine, work: Counts) -> None:
        self._engine, self._work = engine, work
        self._runs: dict[_Run, None] = {}
        self._rows: dict[int, tuple[_Run, int]] = {}
        self._numbers = itertools.count()
        self._put_back: set[int] = set()  # of those rows, the ones that wait here for the engine to have room

    @property
    def load(self) -> int:
        """Rows that the engine has, or is to have again."""
        return len(self._rows)

    @property
    def holds_version(self) -> bool:
        """Whether any of them must end on the version that it began on."""
        return any(not run.order.spans for run in self._runs)

    def has_room_for(self, order: Order) -> bool:
        """A fixed batch has the engine to itself."""
        first = next(iter(self._runs), None)
        return not first or (not (order.is_fixed or first.order.is_fixed) and self.load < self._engine.places)

    def start(self, order: Order, info: VersionInfo) -> None:
        """On that version, which the engine holds."""
        self._runs[run := _Run(order)] = None
        try:
            run.rows = rows = order.rows(language := Language.of(info))
            run.tokens = [[] for _ in rows]
            order.report(Begun(language, rows, info.manifest))
            run.narrators = {n: Narrator(language, row) for n, row in enumerate(rows) if row.sampling.stop}
            run.numbers = {place: next(self._numbers) for place in range(len(rows))}
            self._rows |= {number: (run, place) for place, number in run.numbers.items()}
            self._add(run, [*run.numbers])
        except Exception as error:  # noqa: BLE001 - one request that fails must not stop the node
            run.error = _in_words(error)
            self._end(run)

    def recall(self) -> None:
        """Takes every row off the engine. Later steps add them again, with the tokens that they have."""
        for number in self._rows:
            self._engine.abort(number)
        self._put_back = set(self._rows)

    def step(self) -> bool:
        """Whether a rollout has ended well."""
        self._retire()
        if not self._rows:
            return False
        before = self._work.rollouts
        drawn: dict[_Run, list[Part]] = defaultdict(list)
        crowded: dict[_Run, list[int]] = defaultdict(list)
        try:
            while self._put_back and self.load - len(self._put_back) < max(self._engine.places, 1):
                self._put_back.remove(number := min(self._put_back))
                run, place = self._rows[number]
                self._add(run, [place])
            for news in self._engine.step():
                if news.row not in self._rows:
                    continue
                run, place = self._rows[news.row]
                if not isinstance(news, Failure):
                    news.row = place
                    drawn[run].append(news)
                elif isinstance(news.error, Returned):
                    crowded[run].append(place)
                else:
                    run.error = run.error or news.error
                    self._abort(run, place)
            for run, parts in drawn.items():
                self._report(run, parts)
            for run, places in crowded.items():  # only now, so that their last tokens go first
                if run.order.hands_back:
                    self._hand_back(run, places)
                else:
                    self._put_back.update(run.numbers[place] for place in places)
        except Exception as error:  # noqa: BLE001 - as above
            self.end_all(_in_words(error))
        self._retire()
        return self._work.rollouts > before

    def end_all(self, error: PulseError) -> None:
        for run in list(self._runs):
            run.error = run.error or error
            self._end(run)

    def _add(self, run: _Run, places: list[int]) -> None:
        context, is_fixed = self._engine.context, run.order.is_fixed
        if full := [place for place in places if run.length(place) >= context]:
            self._outgrown(run, full)
            run.order.dropped.update(places if is_fixed else ())  # it runs whole or not at all
        rows = {run.numbers[n]: run.rest(n, context) for n in places if n not in run.order.dropped}
        self._engine.add(rows, is_fixed=is_fixed)

    def _outgrown(self, run: _Run, places: list[int]) -> None:
        if run.order.hands_back:
            self._hand_back(run, places)
            return
        run.order.dropped.update(places)
        run.error = run.error or InputError(
            f"This node's engine has room for a context of {self._engine.context:,} tokens, and a rollout"
            f" needs more than {run.length(places[0]):,}. Shorten the prompt, or lower max_tokens."
        )

    def _hand_back(self, run: _Run, places: list[int]) -> None:
        if wanted := tuple(place for place in places if place not in run.order.dropped):
            run.order.dropped.update(wanted)
            run.order.report(NoRoomFor(wanted))

    def _report(self, run: _Run, parts: list[Part]) -> None:
        kept, full, dropped = [], [], run.order.dropped
        for part in (part for part in parts if part.row not in dropped):
            run.tokens[part.row] += part.tokens
            is_cut = part.last and run.is_cut(part.row)
            part.last = part.last and not is_cut
            if narrator := run.narrators.get(part.row):
                narrator.add(*part.tokens)
                part.last = part.last or bool(narrator.reason)
            if part.last:
                dropped.add(part.row)
            elif is_cut:
                full.append(part.row)
            kept.append(part)
        self._work.tokens += sum(len(part.drawn) for part in kept)
        self._work.rollouts += sum(part.last for part in kept)
        if kept:
            run.order.report(kept)
        if full:
            self._outgrown(run, full)

    def _retire(self) -> None:
        for run in list(self._runs):
            for place in [place for place in run.numbers if place in run.order.dropped]:
                self._abort(run, place)
            if not run.numbers or (run.error and not run.order.is_shared):
                self._end(run)

    def _abort(self, run: _Run, place: int) -> None:
        del self._rows[number := run.numbers.pop(place)]
        self._put_back.discard(number)
        self._engine.abort(number)

    def _end(self, run: _Run) -> None:
        for place in list(run.numbers):
            self._abort(run, place)
        self._runs.pop(run, None)
        run.order.report(run.error)


def _in_words(error: Exception) -> PulseError:
    if isinstance(error, PulseError):
        return error
    return EngineError(f"The engine failed on this request: {plain(repr(error), 300)}")
