"""Counts a trainer's accepted rollouts in periods, for the account that monitors read."""

from collections import deque
from dataclasses import replace

from pulse_p2p.limits import MAX_ACCOUNTED, MAX_DHT_ACCOUNT_BYTES
from pulse_p2p.monitoring.telemetry import Work
from pulse_p2p.records import account, wire
from pulse_p2p.records.account import Account, Period, Total
from pulse_p2p.rollouts.trainer.members import Members
from pulse_p2p.text import plain

_AROUND_BYTES = 8192  # the periods, the credentials and the seal


class Tally:
    def __init__(self, members: Members, work: Work) -> None:
        self._members, self._work = members, work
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
        for each in sorted(members, key=lambda member: -(member.last_contact or 0))[:MAX_ACCOUNTED]:
            seen, reason = int(each.last_contact or 0), plain(each.banned or "", account.REASON_CHARS)
            total = Total(
                each.id, each.name, each.tokens, each.rollouts, seen, reason, self._members.waits(each.id)
            )
            if (room := room - len(wire.pack(total))) >= 0:
                totals.append(total)
        return Account(0, 0.0, (*self._periods,), (*totals,), len(members)) if members else None
