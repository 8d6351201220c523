"""Keeps a chart of the run's periods from drawing a line through times of which nothing is known."""

from collections.abc import Sequence
from typing import Any

from pulse_p2p.records.account import Period

Row = dict[str, Any]

_GAP_SECONDS = 3
_LONG_SECONDS = 15  # a longer period is drawn as a step, and not as a slope from the one before
_TAIL_SECONDS = 300  # after the trainer has gone; any more would squeeze the run out of the chart


def with_gaps(periods: Sequence[Period], rows: Sequence[Row]) -> list[Row]:
    """`rows` has one for each period. A gap is a row whose values are None."""
    charted: list[Row] = []
    for period, row in zip(periods, rows, strict=True):
        start = period.end - period.milliseconds // 1000
        if charted and start - charted[-1]["time"] > _GAP_SECONDS:
            charted += [dict.fromkeys(row) | {"time": charted[-1]["time"] + 1}, row | {"time": start}]
        elif charted and period.end - charted[-1]["time"] > _LONG_SECONDS:
            charted.append(row | {"time": charted[-1]["time"] + 1})
        charted.append(row)
    return charted


def ending(last: Row, now: float, *, is_finished: bool) -> list[Row]:
    """What follows once the trainer is silent: rates of zero if the run is over, and otherwise a gap."""
    row: Row = {key: 0.0 if is_finished and key.endswith("_per_second") else None for key in last}
    first = last["time"] + 1
    return [row | {"time": at} for at in sorted({first, max(min(int(now), first + _TAIL_SECONDS), first)})]
