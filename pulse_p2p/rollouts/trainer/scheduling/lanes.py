"""The bundles that wait, in one queue for each set of terms, so that only the queues' heads need a look."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from pulse_p2p.records.figures import PLACE
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle, Terms


@dataclass(eq=False)
class Lane:
    terms: Terms
    bundles: deque[Bundle] = field(default_factory=deque)  # some behind the head may have been removed
    count: int = 0
    rows: int = 0
    too_long_since: float | None = None  # for every volunteer that serves
    causes: dict[str, float] = field(default_factory=lambda: {PLACE: 1.0})  # of its wait, in shares
    _clock: dict[str, float] = field(default_factory=dict)
    _read_at: float | None = None

    def clock(self, now: float) -> dict[str, float]:
        """The seconds that it has waited so far, by cause. A bundle's wait is the difference of two."""
        if self._read_at is not None and (seconds := now - self._read_at) > 0:
            before = self._clock
            self._clock = before | {c: before.get(c, 0) + share * seconds for c, share in self.causes.items()}
        self._read_at = now
        return self._clock

    @property
    def head(self) -> Bundle:
        return self.bundles[0]


class Lanes:
    def __init__(self) -> None:
        self.rows, self.now = 0, 0.0
        self._lanes: dict[Terms, Lane] = {}

    def __iter__(self) -> Iterator[Lane]:
        """The one that has waited longest first. Of bundles that came together, those that were put back."""
        return iter(sorted(self._lanes.values(), key=_urgency))

    def add(self, bundle: Bundle, *, first: bool = False) -> None:
        terms = bundle.terms
        bundle.lane = lane = self._lanes.get(terms) or self._lanes.setdefault(terms, Lane(terms))
        bundle.entered = lane.clock(self.now)
        (lane.bundles.appendleft if first else lane.bundles.append)(bundle)
        lane.count, lane.rows, self.rows = (
            lane.count + 1,
            lane.rows + len(bundle.rows),
            self.rows + len(bundle.rows),
        )

    def remove(self, bundle: Bundle) -> None:
        """Only a lane's head may be added again later."""
        lane, bundle.lane = bundle.lane, None
        for cause, seconds in lane.clock(self.now).items():
            bundle.seconds[cause] += seconds - (bundle.entered or {}).get(cause, 0)
        lane.count, lane.rows, self.rows = (
            lane.count - 1,
            lane.rows - len(bundle.rows),
            self.rows - len(bundle.rows),
        )
        if not lane.count:
            del self._lanes[lane.terms]
            return
        while lane.head.lane is not lane:
            lane.bundles.popleft()
        if len(lane.bundles) > 64 + 16 * lane.count:
            lane.bundles = deque(each for each in lane.bundles if each.lane is lane)


def _urgency(lane: Lane) -> tuple[float, bool]:
    return lane.head.since, not (lane.terms.begun_on or lane.terms.avoid or lane.terms.crowded)
