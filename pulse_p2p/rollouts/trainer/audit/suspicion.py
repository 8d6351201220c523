"""When a volunteer's numbers are too far from the trainer's to be rounding.

There are two measures for each token: the *gap* between the two log-probabilities, and the *margin* by which
another token would have won the draw. Each has a score. A token adds its measure and takes an allowance off,
and the score never goes below zero. So a large lie shows within a few tokens and a small one within many,
and honest work buys no credit.

How much rounding changes depends on the model and on the text. So before a rollout fails, the trainer reads
it in a second precision, and forgives a multiple of what its own two readings differ by.

A rollout that has its experts has a third measure for each position and layer: the *lead* that the weakest of
them has with the router, over the strongest that it does not name. That has a score for each rollout.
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
EXPERTS = "its experts are not those that the routers choose in version"

# Leads are in standard deviations of a router's scores. Experts that trail by less are plausible.
NEAR_TIE = 0.25
_STRAY_ALLOWANCE, _STRAY_LIMIT = 0.005, 1.0  # for each position, of trailing by more


@dataclass(frozen=True)
class Thresholds:
    """In nats. docs/performance.md has what honest volunteers need."""

    gap_allowance: float = 0.1
    gap_limit: float = 4.0
    margin_allowance: float = 0.015
    margin_limit: float = 3.0


# Rounding can send a token to other experts, which changes its logits by far more than rounding does.
# So these hold for a mixture, unless the audit follows the rollout's experts.
WITH_EXPERTS = Thresholds(gap_limit=8.0, margin_limit=4.0)


class Reading(NamedTuple):
    """With a row for each token."""

    gaps: np.ndarray  # as at temperature 1
    margins: np.ndarray
    logprobs: np.ndarray  # the trainer's: of that token, and of the likeliest few
    # (positions, layers), from -1 to 1, and NaN where no router was seen. The first may be the prompt's.
    leads: np.ndarray = np.empty((0, 0))

    @classmethod
    def joined(cls, readings: Sequence["Reading"]) -> "Reading":
        return cls(*map(np.concatenate, zip(*readings, strict=True)))

    @property
    def is_finite(self) -> bool:
        """Not if the trainer's own logits have overflowed."""
        return not np.isnan(self.logprobs).any()

    @property
    def is_followed(self) -> bool:
        return not np.isnan(self.leads).all()


class Scores(NamedTuple):
    gaps: float = 0.0
    margins: float = 0.0

    def is_high(self, limits: Thresholds) -> bool:
        return self.gaps > limits.gap_limit / 4 or self.margins > limits.margin_limit / 4

    def moved(self, old: Thresholds, new: Thresholds) -> "Scores":
        """To the same part of other limits."""
        return Scores(
            self.gaps * (new.gap_limit / old.gap_limit), self.margins * (new.margin_limit / old.margin_limit)
        )


class Fault(NamedTuple):
    kind: str  # `GAPS`; `MARGINS`, if its log-probabilities are right; or `EXPERTS`, if both are
    place: int  # among the tokens that were read
    is_plain: bool = False  # rounding comes nowhere near to explaining it


def judge(
    before: Scores, limits: Thresholds, first: Reading, second: Reading | None = None
) -> Scores | Fault:
    """The scores after these tokens, unless one passes its limit."""
    found = _judge_tokens(before, limits, first, second)
    if isinstance(found, Fault) or not first.is_followed:
        return found
    return _judge_experts(limits, first, second) or found


def _judge_experts(limits: Thresholds, first: Reading, second: Reading | None) -> Fault | None:
    leads = first.leads, (second or first).leads
    near_tie = NEAR_TIE * limits.gap_allowance / Thresholds.gap_allowance  # so that one option loosens both
    strays = -np.nan_to_num(np.fmax(*leads)).min(1) - near_tie
    rounding = _smoothed(np.nan_to_num(np.abs(leads[0] - leads[1])).max(1))

    def passes(times: float) -> np.ndarray:
        return _running(0.0, np.maximum(strays - times * rounding, 0) - _STRAY_ALLOWANCE) <= _STRAY_LIMIT

    if (found := passes(_FORGIVEN)).all():
        return None
    place = max(int(found.argmin()) + len(first.gaps) - len(strays), 0)
    return Fault(EXPERTS, place, second is not None and not passes(_PLAINLY).all())


def _smoothed(rounding: np.ndarray) -> np.ndarray:
    """No less than its average nearby."""
    window = np.ones(2 * _AROUND + 1)
    sums, counts = (
        np.convolve(each, window)[_AROUND:-_AROUND] for each in (rounding, np.ones_like(rounding))
    )
    return np.maximum(rounding, sums / counts)


def _judge_tokens(
    before: Scores, limits: Thresholds, first: Reading, second: Reading | None
) -> Scores | Fault:
    if second is None:
        return _scores(before, limits, np.abs(first.gaps), first.margins, 0.0)
    gaps, margins = np.fmin(np.abs(first.gaps), np.abs(second.gaps)), np.fmin(first.margins, second.margins)
    rounding = _smoothed(np.nan_to_num(np.abs(first.logprobs - second.logprobs).max(1), posinf=0.0))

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
