"""The training run as a monitor sees it. All of this is the trainer's signed word."""

from collections.abc import Iterable
from typing import Any

from pulse_p2p.monitoring.remembered import SAMPLES
from pulse_p2p.records.account import Account, Lately, Period
from pulse_p2p.records.figures import STAGES
from pulse_p2p.records.journal import LIFETIME
from pulse_p2p.records.manifest import Manifest
from pulse_p2p.text import plain


class RunView:
    def __init__(self) -> None:
        self.periods: tuple[Period, ...] = ()
        self._account: Account | None = None

    @property
    def account(self) -> Account | None:
        return self._account

    def add(self, periods: Iterable[Period]) -> None:
        by_end = {period.end: period for period in (*self.periods, *periods)}
        self.periods = tuple(by_end[end] for end in sorted(by_end)[-SAMPLES:])

    def read(self, account: Account) -> None:
        if self._account is None or (account.epoch, account.expiry) > (
            self._account.epoch,
            self._account.expiry,
        ):
            self._account = account
            self.add(account.periods)

    def state(self, head: Manifest | None) -> dict[str, Any]:
        run, account = head.run if head else None, self._account
        totals = sorted(account.totals if account else (), key=lambda total: (-total.tokens, total.id))
        return {
            "model": head.model_words if head else None,
            "family": plain(run.family) or None if run else None,
            "weights": run.weights or None if run else None,
            "about": head.about or None if head else None,
            "finished": bool(head and head.is_finished),
            "rollouts": list(map(_rates, self.periods)),
            "lately": _pace(account.lately) if account and account.lately else None,
            "volunteer_count": account.volunteers if account else 0,
            "volunteers_time": account.expiry - LIFETIME if account and 0 < account.expiry < 1e12 else None,
            "volunteers": [
                {
                    "id": plain(total.id),
                    "name": plain(total.name),
                    "tokens": total.tokens,
                    "rollouts": total.rollouts,
                    "share": total.share / 1e6,
                    "last_contact": total.last_contact or None,
                    "connected": total.is_connected,
                    "banned": plain(total.banned) or None,
                    "waits": plain(total.waits) or None,
                }
                for total in totals
            ],
        }


def _pace(lately: Lately) -> dict[str, Any]:
    return {
        "seconds": {stage: n / 1000 for stage, n in zip(STAGES, lately.milliseconds, strict=False)} or None,
        "queue": lately.queue / 1000,
        "waiting": lately.waiting,
        "running": lately.running,
        "advice": plain(lately.advice),
        "remedy": plain(lately.remedy) or None,
    }


def _rates(period: Period) -> dict[str, float | None]:
    seconds = max(period.milliseconds, 1) / 1000
    return {
        "time": period.end,
        "rollouts_per_second": period.rollouts / seconds,
        "tokens_per_second": period.tokens / seconds,
        "staleness": period.behind / period.rollouts if period.rollouts else None,
    }
