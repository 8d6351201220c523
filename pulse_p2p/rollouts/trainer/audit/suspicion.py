"""When a volunteer's numbers are too far from the trainer's to be rounding.

There are two measures for each token: the *gap* between the two log-probabilities, and the *margin* by which
another token would have won the draw. Each has a score. A token adds its measure and takes an allowance off,
and the score never goes below zero. So a large lie shows within a few tokens and a small one within many,
and honest work buys no credit.

How much rounding changes depends on the model and on the text. So before a rollout fails, the trainer reads
it in a second precision, and forgives a multiple of what its own two readings differ by.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

_FORGIVEN, _PLAINLY = 1.5, 4.5  # times the trainer's own rounding: to pass, and for a failure to be plain
_AROUND = 16  # tokens on either side, over which that is averaged
_LONG, _LEAST_PART = 256, 0.2  # tokens from which a rollout may use the whole limit; the part for one
_LONE_GAP = 2.5  # limits. A gap counts for half of the limit at most, unless it is as wide as this.

GAPS = "its log-probabilities are not those of version"
MARGINS = "its tokens are not those that the trainer's seed draws from version"


@dataclass(frozen=True)
class Thresholds:
    """In nats. docs/performance.md has what honest volunteers need."""

    gap_allowance: float = 0.1
    gap_limit: float = 4.0
    margin_allowance: float = 0.015
    margin_limit: float = 3.0


# Rounding can send a token to other experts, which changes its logits by far more than rounding does.
WITH_EXPERTS = Thresholds(gap_limit=8.0, margin_limit=4.0)


class Reading(NamedTuple):
    """With a row for each token."""

    gaps: np.ndarray  # as at temperature 1
    margins: np.ndarray
    logprobs: np.ndarray  # the trainer's: of that token, and of the likeliest few

    @classmethod
    def joined(cls, readings: Sequence["Reading"]) -> "Reading":
        return cls(*map(np.concatenate, zip(*readings, strict=True)))

    @property
    def is_finite(self) -> bool:
        """Not if the trainer's own logits have overflowed."""
        return not np.isnan(self.logprobs).any()


class Scores(NamedTuple):
    gaps: float = 0.0
    margins: float = 0.0

    def is_high(self, limits: Thresholds) -> bool:
        return self.gaps > limits.gap_limit / 4 or self.margins > limits.margin_limit / 4


class Fault(NamedTuple):
    kind: str  # `GAPS`; or `MARGINS`, if its log-probabilities are right
    place: int  # among the tokens that were read
    is_plain: bool = False  # rounding comes nowhere near to explaining it


def judge(
    before: Scores, limits: Thresholds, first: Reading, second: Reading | None = None
) -> Scores | Fault:
    """The scores after these tokens, unless one passes its limit."""
    if second is None:
        return _scores(before, limits, np.abs(first.gaps), first.margins, 0.0)
    gaps, margins = np.fmin(np.abs(first.gaps), np.abs(second.gaps)), np.fmin(first.margins, second.margins)
    rounding = np.nan_to_num(np.abs(first.logprobs - second.logprobs).max(1), posinf=0.0)
    window = np.ones(2 * _AROUND + 1)
    sums, counts = (np.convolve(each, window)[_AROUND:-_AROUND] for each in (rounding, np.ones_like(gaps)))
    rounding = np.maximum(rounding, sums / counts)

    def forgiving(times: float) -> Scores | Fault:
        """A rare large difference raises the limits too, since the volunteer has its like elsewhere."""
        left = (np.maximum(each - times * rounding, 0) for each in (gaps, margins))
        return _scores(before, limits, next(left), next(left), times * float(rounding.max()))

    if isinstance(found := forgiving(_FORGIVEN), Fault):
        return found._replace(is_plain=isinstance(forgiving(_PLAINLY), Fault))
    return Scores(min(found.gaps, limits.gap_limit), min(found.margins, limits.margin_limit))


def _scores(
    before: Scores, limits: Thresholds, gaps: np.ndarray, margins: np.ndarray, leeway: float
) -> Scores | Fault:
    """A short rollout gives rounding few chances, so by itself it has to keep within a part of each limit."""
    part, after = min(max(math.log(len(gaps)) / math.log(_LONG), _LEAST_PART), 1.0), []
    counted = np.where(
        gaps > _LONE_GAP * limits.gap_limit + leeway, 1e6, np.minimum(gaps, limits.gap_limit / 2)
    )
    for kind, start, steps, limit in (
        (GAPS, before.gaps, counted - limits.gap_allowance, limits.gap_limit),
        (MARGINS, before.margins, np.minimum(margins, 1e6) - limits.margin_allowance, limits.margin_limit),
    ):
        running = _running(start, steps)
        passes = (running <= limit + leeway) & (_running(0.0, steps) <= part * limit + leeway)
        if not passes.all():
            return Fault(kind, int(passes.argmin()))
        after.append(float(running[-1]))
    return Scores(*after)


def _running(start: float, steps: np.ndarray) -> np.ndarray:
    """Their sum so far, which is put back to zero whenever it falls below."""
    sums = start + steps.cumsum()
    return sums - np.minimum(np.minimum.accumulate(sums), 0)
