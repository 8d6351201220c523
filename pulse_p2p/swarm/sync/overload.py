"""Notices that patches come faster than this node can fetch them, and stops a join that cannot end."""

from collections import deque
from collections.abc import Iterator
from logging import INFO, WARNING

from pulse_p2p.limits import HISTORY
from pulse_p2p.swarm.commands import Say
from pulse_p2p.text import size

_WINDOW_SECONDS = 60.0
_LEAST_LAG = 3  # versions
_BUSY_SHARE = 0.8  # of the window, in which data must have been coming; otherwise it is not the link's fault
_LONGEST_REST = 600.0  # the link may have got better
_SAY_AGAIN_SECONDS = 600.0


class Overload:
    def __init__(self) -> None:
        self._announced: deque[tuple[float, int]] = deque(maxlen=16 * HISTORY)
        self._start: tuple[float, int, int] | None = None  # of the window: the time, bytes fetched, version
        self._busy: set[int] = set()
        self._fetched = 0
        self._resting: tuple[float, float] | None = None  # until when, and the link's rate
        self._said_at = -_SAY_AGAIN_SECONDS

    @property
    def is_resting(self) -> bool:
        return self._resting is not None

    def announced(self, patch_bytes: int, now: float) -> None:
        self._announced.append((now, patch_bytes))

    def poll(self, head: int, synced: int, fetched: int, now: float) -> Iterator[Say]:
        """`fetched` is all the bytes so far."""
        if self._resting:
            if now > self._resting[0] or self._patch_rate(now) < 0.8 * self._resting[1]:
                self._resting = self._start = None
                yield Say(INFO, "Fetching again.")
            return
        if self._start is None or head - synced < _LEAST_LAG:
            self._start, self._busy = (now, fetched, synced), set()
        elif fetched > self._fetched:
            self._busy.add(int(now))
        since, before, held = self._start
        self._fetched = fetched
        if now - since >= _WINDOW_SECONDS:
            rate, needed = (fetched - before) / (now - since), self._patch_rate(now)
            if needed > rate and len(self._busy) >= _BUSY_SHARE * (now - since):
                self._resting = (now + _LONGEST_REST, rate) if synced == held else None
                yield from self._say(needed, rate, now)
            self._start = None

    def _patch_rate(self, now: float) -> float:
        return sum(size for at, size in self._announced if at > now - _WINDOW_SECONDS) / _WINDOW_SECONDS

    def _say(self, needed: float, rate: float, now: float) -> Iterator[Say]:
        if self._resting or now - self._said_at >= _SAY_AGAIN_SECONDS:
            self._said_at = now
            outcome = "It rests until they slow down" if self._resting else "It is falling behind"
            yield Say(
                WARNING,
                f"Patches come at {size(needed)}/s, and this node fetches {size(rate)}/s. {outcome}."
                " A faster link would help, or --min-interval on the trainer.",
            )
