"""When a volunteer's log-probabilities are too far from the trainer's to be rounding.

Each audited token adds its gap to a running sum and takes the tolerance off, and the sum never goes below
zero. So a large lie shows within a few tokens and a small one within many, and honest work buys no credit.
"""

from collections.abc import Iterable
from dataclasses import dataclass

DEFAULT_TOLERANCE = 0.1  # nats a token; docs/performance.md has what honest volunteers need
_MOST_FOR_ONE = 2.0  # so that no single token is enough
_LIMIT = 4.0
_PROBATION_TOKENS = 64  # all of a newcomer's rollouts are audited, until they come to this many


class Caught(Exception):
    """One of the volunteers behind a rollout has sent something false."""

    def __init__(self, peer: str, reason: str) -> None:
        super().__init__(peer, reason)
        self.peer, self.reason = peer, reason


@dataclass
class Suspicion:
    tolerance: float
    tokens: int = 0
    excess: float = 0.0

    @property
    def is_watched(self) -> bool:
        return self.tokens < _PROBATION_TOKENS or self.excess > _LIMIT / 4

    @property
    def is_proved(self) -> bool:
        return self.excess > _LIMIT

    def add(self, gaps: Iterable[float]) -> None:
        for gap in gaps:
            if not self.is_proved:
                self.tokens += 1
                self.excess = max(self.excess + min(_MOST_FOR_ONE, abs(gap)) - self.tolerance, 0.0)
