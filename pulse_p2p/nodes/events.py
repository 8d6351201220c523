"""What nodes report. With `--json`, each is one line of standard output."""

import logging
import time
from collections.abc import Callable
from typing import Any

log = logging.getLogger(__name__)

Event = dict[str, Any]
OnEvent = Callable[[Event], None]


def event(kind: str, **fields: object) -> Event:
    return {"event": kind, "time": time.time(), **fields}


def guarded(on_event: OnEvent) -> OnEvent:
    """A user's function that fails does not stop the node."""

    def call(each: Event) -> None:
        try:
            on_event(each)
        except Exception as error:
            log.exception("on_event failed on a `%s` event: %r", each["event"], error)

    return call


def ignore(_: Event) -> None:
    """The default receiver of events."""
