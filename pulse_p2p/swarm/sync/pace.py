"""When the trainer makes its next version. Steps that come sooner merge into it."""

from collections.abc import Iterable
from dataclasses import dataclass

from pulse_p2p.swarm.neighbour import Neighbour


@dataclass(frozen=True)
class Pace:
    """Seconds between versions. Peers' reports decide only within these bounds, so liars cannot stall it."""

    least: float
    most: float

    def is_due(self, elapsed: float, swarm_is_behind: bool) -> bool:
        return elapsed >= (self.most if swarm_is_behind else self.least)


def following(neighbours: Iterable[Neighbour], heard_since: float) -> list[Neighbour]:
    """Those whose lag says that the swarm is behind: not joiners, and not peers that have gone quiet."""
    return [n for n in neighbours if n.whole and not n.is_trainer and n.heard_at >= heard_since]


def held_by_half(versions: list[int], default: int) -> int:
    return sorted(versions)[len(versions) // 2] if versions else default
