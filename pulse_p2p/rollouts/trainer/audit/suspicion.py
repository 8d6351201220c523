"""When a volunteer's numbers are too far from the trainer's to be rounding.

There are two measures for each token: the *gap* between the two log-probabilities, and the *margin* by which
another token would have won the draw. Each has a score. A token adds its measure and takes an allowance off,
and the score never goes below zero. So a large lie shows within a few tokens and a small one within many,
and honest work buys no credit.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from statistics import fmean

_MOST_GAP = 2.0  # that one token adds
_PROBATION_TOKENS = 64  # all of a newcomer's rollouts are audited, until they come to this many
_HEADROOM = 3.0  # over what honest volunteers were seen to need


class Caught(Exception):
    """One of the volunteers behind a rollout has sent something false."""

    def __init__(self, peer: str, reason: str) -> None:
        super().__init__(peer, reason)
        self.peer, self.reason = peer, reason


@dataclass(frozen=True)
class Thresholds:
    """In nats. docs/performance.md has what honest volunteers need."""

    gap_allowance: float = 0.1
    gap_limit: float = 4.0
    margin_allowance: float = 0.015
    margin_limit: float = 4.0

    def calibrated(self, gaps: Sequence[float], margins: Sequence[float]) -> "Thresholds":
        """From honest volunteers' tokens. Without enough margins, those thresholds stay.

        A limit never falls, since a sample misses the rare large margins that it is there for.
        """
        gaps = [min(_MOST_GAP, abs(gap)) for gap in gaps]
        allowance = max(_HEADROOM * fmean(gaps), 0.03)
        found = replace(
            self, gap_allowance=allowance, gap_limit=max(_HEADROOM * _peak(gaps, allowance), self.gap_limit)
        )
        if 2 * len(margins) < len(gaps):
            return found
        allowance = max(_HEADROOM * fmean(margins), 0.005)
        limit = max(_HEADROOM * _peak(margins, allowance), self.margin_limit)
        return replace(found, margin_allowance=allowance, margin_limit=limit)


# Rounding can send a token to other experts, which changes its logits by far more than rounding does.
WITH_EXPERTS = Thresholds(gap_limit=8.0, margin_limit=6.0)


@dataclass
class Suspicion:
    tokens: int = 0  # since its probation began
    gaps: float = 0.0
    margins: float = 0.0
    bins: dict[int, int] = field(default_factory=dict)  # the histogram of all its margins
    total: float = 0.0  # of those

    def is_watched(self, limits: Thresholds) -> bool:
        is_high = self.gaps > limits.gap_limit / 4 or self.margins > limits.margin_limit / 4
        return is_high or self.tokens < _PROBATION_TOKENS

    def add(self, gaps: Sequence[float], margins: Iterable[float], limits: Thresholds) -> str | None:
        """Returns what is proved, in words that a version's number can follow."""
        self.tokens += len(gaps)
        for gap in gaps:
            self.gaps = max(self.gaps + min(_MOST_GAP, abs(gap)) - limits.gap_allowance, 0.0)
            if self.gaps > limits.gap_limit:
                return "its log-probabilities are not those of version"
        for margin in margins:
            self.margins = max(self.margins + margin - limits.margin_allowance, 0.0)
            if self.margins > limits.margin_limit:
                return "its tokens are not those that the trainer's seed draws from version"
        return None


def _peak(values: Iterable[float], allowance: float) -> float:
    return max(accumulate(values, lambda score, value: max(score + value - allowance, 0.0), initial=0.0))
