"""What nodes report. With `--json`, each is one line of standard output."""

import atexit
import logging
import queue
import threading
import time
from collections.abc import Callable
from typing import Any

from pulse_p2p.limits import MAX_WAITING_EVENTS

log = logging.getLogger(__name__)

Event = dict[str, Any]
OnEvent = Callable[[Event], None]

_CATCHING_UP_SECONDS = 0.5


def event(kind: str, **fields: object) -> Event:
    return {"event": kind, "time": time.time(), **fields}


def guarded(on_event: OnEvent) -> OnEvent:
    """A user's function that fails does not stop the node."""

    def call(each: Event) -> None:
        try:
            on_event(each)
        except (Exception, SystemExit) as error:  # the second would silently end just this thread
            log.exception("on_event failed on a `%s` event: %r", each["event"], error)

    return call


class EventThread:
    """Calls a user's function in order, on a thread of its own. So it may be slow, or call back."""

    def __init__(self, on_event: OnEvent) -> None:
        self._on_event = guarded(on_event)
        self._queue: queue.Queue[tuple[Event, threading.Event] | None] = queue.Queue(MAX_WAITING_EVENTS)
        self._latest: threading.Event | None = None
        self._thread = threading.Thread(target=self._run, name="pulse-events", daemon=True)
        self._thread.start()
        atexit.register(self.close)

    def __call__(self, each: Event) -> None:
        self._latest = is_handled = threading.Event()
        self._queue.put((each, is_handled))

    def catch_up(self) -> None:
        """So that whoever learns of a version finds its event handled, unless the function is slow."""
        if self._latest and threading.current_thread() is not self._thread:
            self._latest.wait(_CATCHING_UP_SECONDS)

    def close(self) -> None:
        """Waits until every event has been handled."""
        atexit.unregister(self.close)
        self._queue.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _run(self) -> None:
        while entry := self._queue.get():
            self._on_event(entry[0])
            entry[1].set()


def ignore(_: Event) -> None:
    """The default receiver of events."""
