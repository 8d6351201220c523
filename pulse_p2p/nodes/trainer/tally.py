"""Counts a trainer's accepted rollouts in periods, for the account that monitors read."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pulse_p2p.limits import MAX_ACCOUNTED, MAX_DHT_ACCOUNT_BYTES
from pulse_p2p.monitoring.telemetry import Work
from pulse_p2p.records import account, wire
from pulse_p2p.records.account import Account, Lately, Period, Total
from pulse_p2p.rollouts.trainer.members import Members
from pulse_p2p.text import plain

_AROUND_BYTES = 8192  # the periods, the credentials and the seal


class Tally:
    def __init__(self, members: Members, work: Work, lately: Callable[[], dict[str, Any]]) -> None:
        self._members, self._work, self._lately = members, work, lately
        self._before: tuple[float, Work] | None = None
        self._periods: deque[Period] = deque(maxlen=account.PERIODS)

    def close_period(self, now: float, unix: float) -> Account | None:
        """None until a volunteer has called. Its epoch and expiry are left to whoever stores it."""
        before, self._before = self._before, (now, work := replace(self._work))
        if before and (milliseconds := round(1000 * (now - before[0]))) >= 1000:
            then = before[1]
            counts = work.rollouts - then.rollouts, work.tokens - then.tokens, work.behind - then.behind
            self._periods.append(Period(int(unix), milliseconds, *counts))
        elif before:  # too short to give a rate
            self._before = before
        members, totals, room = self._members.all(), [], MAX_DHT_ACCOUNT_BYTES - _AROUND_BYTES
        lately = self._lately()
        for each in sorted(members, key=lambda member: -(member.last_contact or 0))[:MAX_ACCOUNTED]:
            seen, reason = int(each.last_contact or 0), plain(each.banned or "", account.REASON_CHARS)
            total = Total(each.id, each.name, each.tokens, each.rollouts, seen, reason)
            share = round(1e6 * lately["shares"].get(each.id, 0))
            is_connected = each.id in self._members.connected
            total = replace(total, share=share, waits=self._members.waits(each.id), is_connected=is_connected)
            if (room := room - len(wire.pack(total))) >= 0:
                totals.append(total)
        return (
            Account(0, 0.0, (*self._periods,), (*totals,), len(members), _signed(lately)) if members else None
        )


def _signed(lately: dict[str, Any]) -> Lately:
    stages = tuple(round(1000 * seconds) for seconds in (lately["seconds"] or {}).values())
    queue = round(1000 * lately["queue"]), lately["waiting"], lately["running"]
    return Lately(stages, *queue, lately["advice"], lately["remedy"] or "")
