"""Counts what a running trainer's run costs and yields. A thread adds the counts to the home's logbook."""

import logging
import math
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from pulse_p2p.errors import HomeError
from pulse_p2p.monitoring import report
from pulse_p2p.records import figures as f
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.store.logbook import Logbook, LoggedRun
from pulse_p2p.swarm.core import Traffic

log = logging.getLogger(__name__)

_SAVE_SECONDS, _TRIM_SECONDS = 2.0, 3600.0
_LATELY_SECONDS = 60.0  # in which a count loses two thirds of its weight among the recent ones


class Bookkeeper:
    """For any thread. Only `published`, `save` and `close` wait for the disk."""

    def __init__(self, logbook: Logbook, traffic: Callable[[], Traffic]) -> None:
        self.queue: Callable[[], tuple[int, int]] = lambda: (0, 0)  # rollouts that wait, and that run
        self._logbook, self._traffic, self._sent = logbook, traffic, traffic()
        self._run: LoggedRun | None = None
        self._unsaved, self._fresh, self._recent = f.counts(), f.counts(), f.counts()
        self._faded_at = self._trimmed_at = time.monotonic()
        self._stored_queue: tuple[int, int] | None = None
        self._lock, self._saving = threading.Lock(), threading.RLock()
        self._closing, self._has_failed = threading.Event(), False
        self._thread = threading.Thread(target=self._keep, name="pulse-logbook", daemon=True)

    def start(self, run: int, last: VersionInfo | None) -> None:
        """Until the next version, counts go to the run of the last one."""
        self._run = _logged(run, last) if last else None
        self._thread.start()

    def count(self, counts: Mapping[tuple[str, str], float]) -> None:
        with self._lock:
            for key, value in counts.items():
                self._unsaved[key] += value
                self._fresh[key] += value

    def published(self, run: int, info: VersionInfo) -> None:
        manifest, new = info.manifest, _logged(run, info)
        with self._saving:
            if self._run and self._run.number != run:
                self.save()
                with self._lock:
                    self._fresh, self._recent, self._run = f.counts(), f.counts(), None
            self._run = replace(self._run or new, last_version=info.version, is_on_grid=new.is_on_grid)
            sent = (f.PATCHES, manifest.patch.size) if manifest.patch else (f.WHOLE, manifest.model_bytes)
            sizes = sent, (f.FULL, manifest.model_bytes), (f.VERSIONS, 1)
            self.count({(f.NOBODY, name): value for name, value in sizes})

    def lately(self) -> dict[str, Any]:
        """Of the latest rollouts, however long ago they were returned."""
        recent, (waiting, running) = self._faded(), self.queue()
        pace = report.pace(f.totals(recent), is_on_grid=bool(self._run and self._run.is_on_grid))
        return pace | {"waiting": waiting, "running": running, "shares": f.shares(recent)}

    def save(self) -> None:
        """What cannot be written now is kept for the next time."""
        with self._saving:
            before, self._sent, queue = self._sent, self._traffic(), self.queue()
            if self._sent.sent != before.sent:  # greetings and status alone do not keep a run going
                uploaded, chunks = self._sent.sent - before.sent, self._sent.chunks_sent - before.chunks_sent
                self.count({(f.NOBODY, f.UPLOADED): uploaded, (f.NOBODY, f.CHUNKS): chunks})
            if not (self._run and (self._unsaved or queue != self._stored_queue)):
                return
            with self._lock:
                unsaved, self._unsaved = self._unsaved, f.counts()
            try:
                self._logbook.add(replace(self._run, ended=time.time()), unsaved, self.lately())
                unsaved, self._stored_queue, self._has_failed = f.counts(), queue, False
                if time.monotonic() > self._trimmed_at + _TRIM_SECONDS:
                    self._trimmed_at = time.monotonic()
                    self._logbook.trim(self._run.number)
            except HomeError as error:
                if not self._has_failed:
                    log.warning("%s", error)
                self._has_failed = True
                with self._lock:
                    for key, value in unsaved.items():
                        self._unsaved[key] += value

    def close(self) -> None:
        self._closing.set()
        if self._thread.is_alive():
            self._thread.join()

    def _keep(self) -> None:
        while not self._closing.wait(_SAVE_SECONDS):
            self.save()
        self.save()

    def _faded(self) -> f.Counts:
        """Counts join the recent ones only together with a rollout, so a long step changes nothing."""
        with self._lock:
            if any(name == f.ROLLOUTS for _, name in self._fresh):
                kept = math.exp((self._faded_at - (now := time.monotonic())) / _LATELY_SECONDS)
                recent, self._fresh, self._faded_at = self._fresh, f.counts(), now
                for key, value in self._recent.items():
                    if value * kept > 1e-3:
                        recent[key] += value * kept
                self._recent = recent
            return self._recent


def _logged(run: int, info: VersionInfo) -> LoggedRun:
    return LoggedRun(run, time.time(), time.time(), info.version, info.version, info.layout.is_on_grid)
