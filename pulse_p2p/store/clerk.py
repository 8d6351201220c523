"""The one thread that writes a running trainer's database, so that no other waits for the disk."""

import logging
import threading
from collections.abc import Callable

from pulse_p2p.errors import HomeError

log = logging.getLogger(__name__)

_SECONDS = 1.0


class Clerk:
    """Does its jobs once a second. A job that raises `HomeError` must keep its work for the next round."""

    def __init__(self) -> None:
        self._jobs: tuple[Callable[[], None], ...] = ()
        self._woken, self._working = threading.Event(), threading.Lock()
        self._is_closed = self._has_failed = False
        self._thread = threading.Thread(target=self._run, name="pulse-clerk", daemon=True)

    def start(self, *jobs: Callable[[], None]) -> None:
        self._jobs = jobs
        self._thread.start()

    def wake(self) -> None:
        self._woken.set()

    def work(self) -> None:
        """One round, on the caller's thread."""
        with self._working:
            failure = None
            for job in self._jobs:
                try:
                    job()
                except HomeError as error:
                    failure = error
            if failure and not self._has_failed:
                log.warning("%s", failure)
            self._has_failed = bool(failure)

    def close(self) -> None:
        """After one more round."""
        self._is_closed = True
        self.wake()
        if self._thread.is_alive():
            self._thread.join()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._woken.wait(_SECONDS)
            self._woken.clear()
            is_last = self._is_closed
            self.work()
