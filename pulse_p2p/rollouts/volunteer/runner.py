"""Runs a volunteer's orders on its engine, and sends each order the tokens of its own rows.

A row may run out of room: the engine's cache is full, or the row has reached the engine's context. The
trainer's rows are then handed back. One from the node's own API waits for the cache, or fails at the context.
"""

import itertools
import time
from collections import defaultdict
from dataclasses import dataclass, field, replace

from pulse_p2p.engines.interface import Engine
from pulse_p2p.errors import Closed, EngineError, InputError, PulseError, Returned
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import ROUTED_EXPERTS, Failure, Part, Row
from pulse_p2p.rollouts.counts import Counts
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.text.transcript import Narrator
from pulse_p2p.rollouts.volunteer.orders import NoRoomFor, Order
from pulse_p2p.text import plain


@dataclass(eq=False)
class _Going:
    """A row of an order that has started."""

    order: Order
    place: int  # in that order
    row: Row
    narrator: Narrator | None  # text is needed only to find stop strings
    tokens: list[int] = field(default_factory=list)  # that it has drawn here
    end: int = 0  # the length at which the engine ends it

    @property
    def length(self) -> int:
        return len(self.row.prompt) + len(self.tokens)

    @property
    def is_dropped(self) -> bool:
        return self.place in self.order.dropped

    def rest(self, context: int) -> Row:
        """What is left of it, as far as the context goes."""
        row = self.row.after(self.tokens)
        self.end = min(self.length + row.sampling.max_tokens, context)
        return replace(row, sampling=replace(row.sampling, max_tokens=self.end - self.length))

    def take(self, part: Part) -> bool:
        """Makes the part its order's. True if the row has come to the end of the context, and not its own."""
        self.tokens += part.tokens
        sampling, is_ended = self.row.sampling, part.last
        is_whole = len(self.tokens) >= sampling.max_tokens or self.tokens[-1] in sampling.end_tokens
        part.row, part.last = self.place, is_ended and (is_whole or self.length < self.end)
        if self.narrator:
            self.narrator.add(*part.tokens)
            part.last = part.last or bool(self.narrator.reason)
        return is_ended and not part.last


class Runner:
    """For the engine's thread alone. Every order that it starts gets a last report."""

    def __init__(self, engine: Engine, work: Counts) -> None:
        self._engine, self._work = engine, work
        self._orders: list[Order] = []
        self._rows: dict[int, _Going] = {}  # by the number that the engine knows each by
        self._numbers = itertools.count()
        self._put_back: set[int] = set()  # of those rows, the ones that wait here for the engine to have room
        self._interruption: Closed | None = None

    @property
    def load(self) -> int:
        """Rows that the engine has, or is to have again."""
        return len(self._rows)

    @property
    def holds_version(self) -> bool:
        """Whether any of them must end on the version that it began on."""
        return any(not order.spans for order in self._orders)

    def has_room_for(self, order: Order) -> bool:
        """A fixed batch has the engine to itself."""
        if not self._orders:
            return True
        return not (order.is_fixed or self._orders[0].is_fixed) and self.load < self._engine.places

    def start(self, order: Order, info: VersionInfo) -> None:
        """On that version, which the engine holds."""
        try:
            order.info, order.language = info, (language := Language.of(info))
            order.rows = order.make_rows(language)
            wants_experts = any(row.sampling.routed_experts for row in order.rows)
            if wants_experts and ROUTED_EXPERTS not in self._engine.abilities:
                raise InputError("This node's engine cannot return routed_experts for this model.")
            rows = {
                next(self._numbers): _Going(
                    order, n, row, Narrator(language, row) if row.sampling.stop else None
                )
                for n, row in enumerate(order.rows)
            }
            self._rows |= rows
            self._add(order, [*rows])
        except Exception as error:  # noqa: BLE001 - one request that fails must not stop the node
            order.fail(_in_words(error))
        self._orders.append(order)
        if order.error:
            self._retire()

    def recall(self) -> None:
        """Takes every row off the engine. Later steps add them again, with the tokens that they have."""
        for number in self._rows:
            self._engine.abort(number)
        self._put_back = set(self._rows)

    def step(self) -> bool:
        """Whether a rollout has ended well."""
        self._retire()
        before = self._work.rollouts
        try:
            while self._put_back and self.load - len(self._put_back) < max(self._engine.places, 1):
                self._put_back.remove(number := min(self._put_back))
                self._add(self._rows[number].order, [number])
            self._note_places()
            news: dict[Order, list[Part | Failure]] = defaultdict(list)
            for each in self._engine.step() if self._rows else ():
                if (going := self._rows.get(each.row)) and not going.is_dropped:
                    news[going.order].append(each)
            for order, own in news.items():
                self._report(order, own)
        except Exception as error:  # noqa: BLE001 - as above
            self.end_all(_in_words(error))
        self._retire()
        return self._work.rollouts > before

    def end_all(self, error: PulseError) -> None:
        for order in self._orders:
            order.fail(error)
        self._retire()

    def interrupt(self, reason: Closed) -> None:
        """From any thread. Whatever the engine then makes of its rows, their orders hear this reason."""
        self._interruption = reason
        self._engine.interrupt()

    def _note_places(self) -> None:
        """An engine takes rows in order, and those beyond its places wait inside it."""
        now = time.monotonic()
        for going in itertools.islice(self._rows.values(), self._engine.places):
            going.order.placed_at.setdefault(going.place, now)

    def _add(self, order: Order, numbers: list[int]) -> None:
        rows, context = {number: self._rows[number] for number in numbers}, self._engine.context
        if full := [going for going in rows.values() if going.length >= context]:
            self._outgrown(order, full)
            if order.is_fixed:  # it runs whole or not at all
                order.abandon()
        wanted = {number: going.rest(context) for number, going in rows.items() if not going.is_dropped}
        self._engine.add(wanted, is_fixed=order.is_fixed)

    def _report(self, order: Order, news: list[Part | Failure]) -> None:
        """Tokens go first, also those of rows that then leave the engine."""
        parts, full, crowded = [], [], []
        for part in news:
            if isinstance(part, Part) and not (going := self._rows[part.row]).is_dropped:
                if going.take(part):
                    full.append(going)
                if part.last:
                    order.dropped.add(going.place)
                parts.append(part)
        self._work.tokens += sum(len(part.drawn) for part in parts)
        self._work.rollouts += sum(part.last for part in parts)
        if parts:
            order.report(parts)
        if full:
            self._outgrown(order, full)
        for failure in (each for each in news if isinstance(each, Failure)):
            if not isinstance(failure.error, Returned):
                order.fail(failure.error, self._rows[failure.row].place)
            elif order.hands_back:
                crowded.append(self._rows[failure.row])
            else:
                self._put_back.add(failure.row)
        _hand_back(order, crowded)

    def _outgrown(self, order: Order, rows: list[_Going]) -> None:
        if order.hands_back:
            _hand_back(order, rows)
            return
        order.fail(
            InputError(
                f"This node's engine has room for a context of {self._engine.context:,} tokens, and a rollout"
                f" needs more than {rows[0].length:,}. Shorten the prompt, or lower max_tokens."
            )
        )

    def _retire(self) -> None:
        for number in [number for number, going in self._rows.items() if going.is_dropped]:
            del self._rows[number]
            self._put_back.discard(number)
            self._engine.abort(number)
        running = {going.order for going in self._rows.values()}
        for order in [order for order in self._orders if order not in running]:
            self._orders.remove(order)
            order.report(order.error and (self._interruption or order.error))


def _hand_back(order: Order, rows: list[_Going]) -> None:
    if places := tuple(going.place for going in rows if not going.is_dropped):
        order.dropped.update(places)
        order.report(NoRoomFor(places))


def _in_words(error: Exception) -> PulseError:
    if isinstance(error, PulseError):
        return error
    return EngineError(f"The engine failed on this request: {plain(repr(error), 300)}")
