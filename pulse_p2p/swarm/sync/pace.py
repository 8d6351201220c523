"""When the trainer makes its next version. Steps that come sooner merge into it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from pulse_p2p.errors import InputError
from pulse_p2p.swarm.neighbour import Neighbour

_MOST_SECONDS = 60.0  # a 7B model's patch takes about half of that at 20 Mbit/s


@dataclass(frozen=True)
class Pace:
    """Seconds between versions. Peers' reports decide only within these bounds, so liars cannot stall it."""

    least: float
    most: float

    @classmethod
    def of(cls, merge: bool, least: float, most: float | None) -> "Pace":
        for bound in (least, 0 if most is None else most):
            if not isinstance(bound, int | float) or not 0 <= bound < math.inf:
                raise InputError(f"An interval is a number of seconds from 0 up, not {bound!r}.")
        if not merge and (least or most):
            raise InputError(
                "Intervals need merging: without it every step is a version. Drop one or the other."
            )
        if most is not None and least > most:
            raise InputError(f"The minimum interval, {least:g} s, is above the maximum, {most:g} s.")
        return cls(least, max(least, _MOST_SECONDS) if most is None else most) if merge else cls(0, 0)

    def is_due(self, elapsed: float, swarm_is_behind: bool) -> bool:
        return elapsed >= (self.most if swarm_is_behind else self.least)


def following(neighbours: Iterable[Neighbour], heard_since: float) -> list[Neighbour]:
    """Those whose lag says that the swarm is behind: not joiners, and not peers that have gone quiet."""
    return [n for n in neighbours if n.whole and not n.is_trainer and n.heard_at >= heard_since]


def held_by_half(versions: list[int], default: int) -> int:
    return sorted(versions)[len(versions) // 2] if versions else default
