"""Holds the one step that waits to become a version, and writes it when the pace allows."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

from pulse_p2p.errors import Closed
from pulse_p2p.swarm.sync.pace import Pace

T = TypeVar("T")

_POLL_SECONDS = 0.02


class Merger(Generic[T]):
    """A later step takes the place of one that still waits, and shares its future. So no queue grows."""

    def __init__(
        self,
        pace: Pace,
        swarm_is_behind: Callable[[], bool],
        write: Callable[[T], int],
        new_future: Callable[[], Future[int]] = Future,
    ) -> None:
        self._new_future = new_future
        self._pace, self._swarm_is_behind, self._write = pace, swarm_is_behind, write
        self._turn = threading.Condition()  # held while a step is taken or written
        self._waiting: tuple[T, Future[int]] | None = None
        self._written_at = -float("inf")
        self._hurry = self._closed = False
        self._thread = threading.Thread(target=self._run, name="pulse-encoder", daemon=True)
        self._thread.start()

    def is_due(self) -> bool:
        """Whether a step that came now would become a version at once."""
        elapsed = time.monotonic() - self._written_at
        return elapsed >= self._pace.most or self._pace.is_due(elapsed, self._swarm_is_behind())

    def submit(self, take: Callable[[], T], *, alone: bool = False) -> Future[int]:
        """`take` runs while nothing is being written. If it raises, the step before it still waits.

        A step that is `alone` is written at once, and merges with no other.
        """
        with self._turn:
            # Otherwise steps that follow each other closely could keep the writer from ever having its turn.
            while self._waiting and (alone or self._hurry or self.is_due()):
                self._hurry = True
                self._turn.notify_all()
                self._turn.wait()
            if self._closed:
                raise Closed("The publisher has been closed.")
            step, future = take(), self._waiting[1] if self._waiting else self._new_future()
            if self._waiting is None:
                future.set_running_or_notify_cancel()
            self._waiting, self._hurry = (step, future), alone
            self._turn.notify_all()
            return future

    def hurry(self) -> None:
        """Has the step that waits written now."""
        with self._turn:
            self._hurry = self._waiting is not None
            self._turn.notify_all()

    def drain(self) -> None:
        """As `hurry`, and waits for that."""
        with self._turn:
            self.hurry()
            self._turn.wait_for(lambda: not self._hurry)

    def close(self) -> None:
        """Writes the step that waits, whatever the pace."""
        with self._turn:
            self._closed = True
            self._turn.notify_all()
        self._thread.join()

    def _run(self) -> None:
        while self._write_next():
            pass

    def _write_next(self) -> bool:
        with self._turn:
            while not self._closed and not (self._waiting and (self._hurry or self.is_due())):
                self._turn.wait(_POLL_SECONDS if self._waiting else None)
            if self._waiting is None:
                return False
            (step, future), self._waiting, self._hurry = self._waiting, None, False
            self._turn.notify_all()
            try:
                version = self._write(step)
                self._written_at = time.monotonic()
            except Exception as error:  # noqa: BLE001 - the future raises it
                future.set_exception(error)
                return True
        future.set_result(version)
        return True
