"""What nodes report. With `--json`, each is one line of standard output."""

import time
from collections.abc import Callable
from typing import Any

Event = dict[str, Any]
OnEvent = Callable[[Event], None]


def event(kind: str, **fields: object) -> Event:
    return {"event": kind, "time": time.time(), **fields}


def ignore(_: Event) -> None:
    """The default receiver of events."""
