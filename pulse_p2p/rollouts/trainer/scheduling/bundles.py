"""What the scheduler deals in: bundles, the assignments that they go out in, and the volunteers."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pulse_p2p.limits import MAX_CONTEXT
from pulse_p2p.records.figures import MOVED, Counts
from pulse_p2p.records.work import NOISE_NAMES, Part, Row
from pulse_p2p.rollouts.trainer.scheduling.drafts import Draft, with_ends
from pulse_p2p.rollouts.trainer.standing import Standing

_SPEED_SECONDS, _PACE_SECONDS = 20.0, 4.0  # of work, over which a volunteer's figures are averaged
_FIRST_REST, _LONGEST_REST = 0.25, 30.0


@dataclass(frozen=True)
class Versions:
    head: int  # the last that was published
    newest: int  # one more while a step is on its way to becoming a version
    # What a version's token ids mean: equal for the same config and tokenizer. None once it is forgotten.
    model: Callable[[int], object]
    floor: int = 0  # versions before this are of another run, however little stale they seem


class Terms(NamedTuple):
    """All that decides which volunteers may take a bundle."""

    min_version: int
    max_staleness: int | None
    spans: bool
    alone: bool
    begun_on: int  # the version of its latest token; 0 if it has none
    avoid: frozenset[str]
    abilities: frozenset[str] = frozenset()
    context: int = 0  # the least that a volunteer must have
    crowded: frozenset[str] = frozenset()  # volunteers that get it only if no other could

    def needs(self, versions: Versions) -> int:
        """Of a rollout's first token."""
        if self.max_staleness is None:
            return max(self.min_version, 1)
        return max(self.min_version, versions.newest - self.max_staleness, versions.floor, 1)

    def accepts(self, version: int, versions: Versions) -> bool:
        """For the next token."""
        if version > versions.head or (model := versions.model(version)) is None:
            return False
        if not self.begun_on:
            return version >= self.needs(versions)
        if not self.spans:
            return version == self.begun_on
        return version >= self.begun_on and model == versions.model(self.begun_on)


@dataclass(eq=False, slots=True)
class Bundle:
    """Rows that are answered together. Unless it `spans`, one version draws them all."""

    rows: tuple[Row, ...]
    vocabulary: int
    min_version: int
    max_staleness: int | None = None
    alone: bool = False  # a fixed batch: rows beside it, or a change of volunteer, would alter the rounding
    streamed: bool = False  # its tokens go out at once, so it can never start again
    spans: bool = False
    owner: Any = None  # not the scheduler's business
    since: float = 0.0
    drafts: tuple[Draft, ...] = ()  # of each row, once any has a token
    oldest: int = 0  # version among those tokens
    latest: int = 0
    lane: Any = None  # while it waits
    assignment: "Assignment | None" = None  # while it runs
    avoid: frozenset[str] = frozenset()  # volunteers that failed on it, or were too slow
    failed_on: tuple[str, ...] = ()
    withheld_by: frozenset[str] = frozenset()
    doubted: frozenset[str] = frozenset()  # volunteers whose draw of it has failed the audit
    refusal: str = ""  # why it is to be given up, if there are no others
    moves: int = 0  # for being late
    prefers: str | None = None  # the volunteer that drew the episode's last turn, and may have it cached
    abilities: frozenset[str] = frozenset()  # that its rows take
    context: int = 0  # the least that it is known to need; raised only by meeting a volunteer with less
    drops: dict[str, int] = field(default_factory=dict)  # how often each volunteer has let go of it
    crowded: frozenset[str] = frozenset()  # those that have done so twice
    owed_by: str | None = None  # the one that handed its tokens back, until somebody has gone on from them
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))  # by their cause
    entered: dict[str, float] | None = None  # its lane's clock, when it began to wait there

    def __post_init__(self) -> None:
        self.abilities = self.abilities.union(*(row.sampling.needs for row in self.rows))

    @property
    def terms(self) -> Terms:
        bounds, room = (self.min_version, self.max_staleness), (self.context, self.crowded)
        return Terms(*bounds, self.spans, self.alone, self.latest, self.avoid, self.abilities, *room)

    @property
    def length(self) -> int:
        """Of its longest unfinished row, with the prompt. A volunteer's context must be longer."""
        lengths = (
            len(self.rows[n].prompt) + (self.drafts[n].count if self.drafts else 0) for n in self.unfinished
        )
        return max(lengths, default=0)

    @property
    def reach(self) -> int:
        """The length that a row may come to."""
        return max(len(row.prompt) + row.sampling.max_tokens for row in self.rows)

    @property
    def unfinished(self) -> list[int]:
        return [n for n in range(len(self.rows)) if not (self.drafts and self.drafts[n].last)]

    @property
    def peers(self) -> set[str]:
        """That have drawn its tokens."""
        return {stretch.peer for draft in self.drafts for stretch in draft.stretches}

    @property
    def task_tokens(self) -> int:
        """That a task would carry. Rows share a prompt only until they have tokens of their own."""
        if not self.drafts:
            return sum(map(len, {row.prompt for row in self.rows}))
        return sum(len(self.rows[n].prompt) + self.drafts[n].count for n in self.unfinished)

    def is_stale(self, versions: Versions) -> bool:
        """Whether the tokens that it has are of no use any more."""
        if not self.oldest or self.streamed:
            return False
        return self.oldest < self.terms.needs(versions) or versions.model(self.oldest) is None

    def record(self, assignment: "Assignment", slot: "Slot", part: Part, receipt: bytes) -> None:
        self.drafts, peer = self.drafts or tuple(Draft() for _ in self.rows), assignment.worker.id
        self.drafts[slot.place].add(part, peer, receipt, is_first=not slot.version, noise=assignment.noise)
        self.oldest, self.latest = (
            min(self.oldest or part.version, part.version),
            max(self.latest, part.version),
        )
        self.owed_by = None

    def throw_away(self, reason: str, counts: Counts) -> None:
        """Counts its tokens as lost, but for those that have been returned."""
        for draft in (each for each in self.drafts if each.count and not each.is_counted):
            for stretch, stop in with_ends(draft.stretches, draft.count):
                counts[stretch.peer, reason] += stop - stretch.start
            draft.is_counted = True

    def start_again(self, reason: str, counts: Counts) -> None:
        self.throw_away(reason, counts)
        self.drafts, self.oldest, self.latest, self.owed_by = (), 0, 0, None


@dataclass(eq=False, slots=True)
class Slot:
    """One row of an assignment."""

    bundle: Bundle
    place: int  # in the bundle
    start: int  # tokens that the row had when it was sent
    count: int  # that it has, whether or not they are still wanted
    moved_at: float
    version: int = 0  # of the last that this volunteer sent
    last: bool = False  # nothing more may come for it
    is_handed_back: bool = False
    loss: str = MOVED  # why tokens that come once its bundle has left are of no use
    experts: bytearray | None = None  # of its prompt, as far as they have come ahead of its first token


@dataclass(eq=False, slots=True)
class Assignment:
    """A task that a volunteer has not ended yet."""

    worker: "Worker"
    id: int
    min_version: int
    spans: bool
    slots: list[Slot]
    wanted: dict[Bundle, range]  # the slots of each bundle that still waits for this task
    prompt_tokens: int
    sent_at: float
    moved_at: float  # when it was sent, or when tokens last came
    load: int = 0  # its volunteer's places that it still takes
    was_queued: bool = False  # it was sent ahead, to wait for a place
    version: int = 0  # of its first tokens; 0 until it has sent any
    steps: int = 0  # tokens that its longest row has drawn
    noise: str = ""  # as the volunteer had declared when it was sent
    context: int = MAX_CONTEXT  # as `noise`
    has_handed_back: bool = False
    experts: bytearray | None = None  # of the last prompt that they came for

    def slots_of(self, bundle: Bundle) -> list[Slot]:
        return [self.slots[n] for n in self.wanted[bundle]]


@dataclass(slots=True)
class Ratio:
    """Of two sums that fade. A mean of single ratios would be skewed by reports that end between steps."""

    above: float = 0.0
    below: float = 0.0

    @property
    def value(self) -> float | None:
        return self.above / self.below if self.above and self.below else None

    def add(self, above: float, below: float, kept: float) -> None:
        self.above, self.below = self.above * kept + above, self.below * kept + below


@dataclass(eq=False)
class Worker:
    """A volunteer. It is remembered after it has left, with its speed."""

    id: str
    standing: Standing
    connected: bool = True
    version: int = 0
    offered: int = 0  # places
    draining: bool = False
    is_resting: bool = False
    abilities: frozenset[str] = frozenset()
    context: int = MAX_CONTEXT  # as it last said
    served: int = 0  # the last version that it had, whose model that context is for
    assignments: dict[int, Assignment] = field(default_factory=dict)
    load: int = 0  # of those together
    moved_at: float = 0.0  # when it last sent tokens, or stopped being idle
    failures: int = 0  # in a row
    rests_until: float = 0.0
    begun: int = 0  # the latest task that it has sent tokens for
    forgotten: int = 0  # tasks up to this one were taken from it, and its answers may still be on their way
    checked_at: float = 0.0
    _speed: Ratio = field(default_factory=Ratio)
    _pace: Ratio = field(default_factory=Ratio)

    @property
    def works(self) -> bool:
        return self.connected and self.standing.works

    @property
    def places(self) -> int:
        """Fewer if it withholds rollouts, or has failed several audits in a row."""
        share = max(1 - 2 * self.standing.withholding, 0.0) / max(self.standing.record.failures, 1)
        return min(math.ceil(self.offered * share) or 1, self.offered)

    @property
    def room(self) -> int:
        return self.places - self.load

    @property
    def noise(self) -> str:
        return min(self.abilities.intersection(NOISE_NAMES), default="")

    @property
    def tokens_per_second(self) -> float | None:
        return self._speed.value

    @property
    def pace(self) -> float | None:
        """Seconds that a token of one row takes."""
        return self._pace.value

    def keeps_version_for(self, terms: Terms) -> bool:
        """It keeps the version that a begun rollout needs only while that waits with it."""
        return self.draining and bool(terms.begun_on) and not terms.spans

    def latest_first(self) -> list[tuple[Assignment, Bundle]]:
        """Its bundles, so that putting each back at the front of its lane keeps their order."""
        return [(each, bundle) for each in self.assignments.values() for bundle in each.wanted][::-1]

    def hold_off(self, now: float) -> None:
        self.rests_until = max(self.rests_until, now + _FIRST_REST)

    def doubt(self, now: float) -> None:
        """One that cannot pass the audit, and cannot be proved a cheat, soon costs next to nothing."""
        if (failures := self.standing.record.failures) > 1:
            self.rests_until = max(self.rests_until, now + min(_FIRST_REST * (failures - 1), _LONGEST_REST))

    def fail(self, now: float) -> None:
        """One fault may fail all its tasks at once, and counts once."""
        if now >= self.rests_until:
            self.rests_until = now + min(_FIRST_REST * 2 ** min(self.failures, 10), _LONGEST_REST)
            self.failures += 1

    def drew(self, tokens: int, steps: int, step_seconds: float, now: float) -> None:
        """`steps` and `step_seconds` are sums over the tasks that the tokens belong to."""
        seconds, self.moved_at = now - self.moved_at, now
        self._speed.add(tokens, seconds, math.exp(-seconds / _SPEED_SECONDS))
        self._pace.add(step_seconds, steps, math.exp(-seconds / _PACE_SECONDS))
