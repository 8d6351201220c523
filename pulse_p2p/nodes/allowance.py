"""`--max-monthly-upload`: what a node has sent in this calendar month, over all its starts."""

import logging
import time
from contextlib import suppress
from dataclasses import dataclass

from pulse_p2p.errors import HomeError, NetworkError
from pulse_p2p.store.home import FORMAT, Home
from pulse_p2p.text import size

log = logging.getLogger(__name__)

_FOR_WEIGHTS = 0.9  # the rest is kept for rollouts, and for following the swarm


@dataclass(frozen=True)
class _Uploaded:
    format: int
    month: str
    nbytes: int


def this_month() -> str:
    return time.strftime("%Y-%m")


class Allowance:
    def __init__(self, home: Home, limit: int) -> None:
        """Raises if it is used up."""
        self._home, self._limit, self._seen = home, limit, 0
        self._used = self._saved = _Uploaded(FORMAT, this_month(), 0)
        with suppress(HomeError):  # a damaged file costs only its count
            self._used = self._saved = home.read("uploaded", _Uploaded) or self._used
        self._is_supplying = True
        self.count(0)

    def count(self, total: int) -> bool:
        """With all that this start has sent. Says whether it may pass weights on, and raises at the limit."""
        before = self._used.nbytes if self._used.month == this_month() else 0
        self._used, self._seen = _Uploaded(FORMAT, this_month(), before + total - self._seen), total
        words = f"This node has uploaded {size(self._used.nbytes)} of this month's {size(self._limit)}"
        if self._used.nbytes >= self._limit:
            raise NetworkError(f"{words}. Start it again next month, or raise --max-monthly-upload.")
        was_supplying, self._is_supplying = self._is_supplying, self._used.nbytes < _FOR_WEIGHTS * self._limit
        if was_supplying and not self._is_supplying:
            log.warning("%s, and passes no weights on until next month. It goes on with all else.", words)
        return self._is_supplying

    def save(self) -> None:
        if self._used != self._saved:
            self._home.write_if_room("uploaded", used := self._used)
            self._saved = used
