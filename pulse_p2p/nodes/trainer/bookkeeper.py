"""Counts what a running trainer's run costs and yields, for the home's logbook."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pulse_p2p.limits import MAX_MEMBERS
from pulse_p2p.monitoring import report
from pulse_p2p.records import figures as f
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store.logbook import Logbook, LoggedRun

_TRIM_SECONDS = 3600.0
_LATELY_SECONDS = 60.0  # in which a count loses two thirds of its weight among the recent ones


class Bookkeeper:
    """For any thread. Only `save` waits for the disk, and that is the clerk's to call."""

    def __init__(
        self, logbook: Logbook, run: int, last: VersionInfo | None, uploads: Callable[[], dict[str, int]]
    ) -> None:
        """Until the next version, counts go to the run of the last one. `uploads` gives totals so far."""
        self.queue: Callable[[], tuple[int, int]] = lambda: (0, 0)  # rollouts that wait, and that run
        self._logbook, self._uploads, self._uploaded = logbook, uploads, uploads()
        self._run = _logged(run, last) if last else None
        self._page = f.counts()  # of that run
        self._unsaved = deque[tuple[LoggedRun, f.Counts]]()  # the pages before it
        self._fresh, self._recent = f.counts(), f.counts()
        self._faded_at = self._trimmed_at = time.monotonic()
        self._stored_queue: tuple[int, int] | None = None
        self._lock = threading.RLock()

    def count(self, counts: Mapping[tuple[str, str], float]) -> None:
        """Identities cost nothing, so names are kept only up to a cap, or with tokens that were returned."""
        with self._lock:
            for (peer, name), value in counts.items():
                has_room = (peer, name) in self._page or len(self._page) < MAX_MEMBERS
                self._page[peer if has_room else f.NOBODY, name] += value
                self._fresh[peer if name == f.TOKENS else f.NOBODY, name] += value

    def published(self, run: int, info: VersionInfo) -> None:
        manifest, new = info.manifest, _logged(run, info)
        sent = (f.PATCHES, manifest.patch.size) if manifest.patch else (f.WHOLE, manifest.model_bytes)
        sizes = sent, (f.FULL, manifest.model_bytes), (f.VERSIONS, 1)
        with self._lock:
            if self._run and self._run.number != run:
                self._turn_page()
                self._fresh, self._recent, self._run = f.counts(), f.counts(), None
            self._run = replace(self._run or new, last_version=info.version, is_on_grid=new.is_on_grid)
            self.count({(f.NOBODY, name): value for name, value in sizes})

    def lately(self) -> dict[str, Any]:
        """Of the latest rollouts, however long ago they were returned."""
        recent, (waiting, running) = self._faded(), self.queue()
        pace = report.pace(f.totals(recent), is_on_grid=bool(self._run and self._run.is_on_grid))
        return pace | {"waiting": waiting, "running": running, "shares": f.shares(recent)}

    def save(self) -> None:
        self._write()  # first, so that pages do not pile up while the disk fails
        self._turn_page()
        self._write()
        if self._run and time.monotonic() > self._trimmed_at + _TRIM_SECONDS:
            self._trimmed_at = time.monotonic()
            self._logbook.trim(self._run.number)

    def _turn_page(self) -> None:
        with self._lock:
            before, self._uploaded, queue = self._uploaded, self._uploads(), self.queue()
            more = {name: total - before[name] for name, total in self._uploaded.items()}
            self.count({(f.NOBODY, name): value for name, value in more.items() if value})
            if self._run and (self._page or queue != self._stored_queue):
                self._unsaved.append((replace(self._run, ended=time.time()), self._page))
                self._page, self._stored_queue = f.counts(), queue

    def _write(self) -> None:
        while self._unsaved:
            self._logbook.add(*self._unsaved[0], self.lately())
            self._unsaved.popleft()

    def _faded(self) -> f.Counts:
        """Counts join the recent ones only together with a rollout, so a long step changes nothing."""
        with self._lock:
            if (f.NOBODY, f.ROLLOUTS) in self._fresh:
                kept = math.exp((self._faded_at - (now := time.monotonic())) / _LATELY_SECONDS)
                recent, self._fresh, self._faded_at = self._fresh, f.counts(), now
                for key, value in self._recent.items():
                    if value * kept > 1e-3:
                        recent[key] += value * kept
                self._recent = recent
            return self._recent


def _logged(run: int, info: VersionInfo) -> LoggedRun:
    return LoggedRun(run, time.time(), time.time(), info.version, info.version, info.layout.is_on_grid)
