"""The event loop that network code runs on."""

import asyncio
import logging
from collections.abc import Coroutine
from typing import Any, TypeVar

import uvloop

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK = 0.25


async def tick() -> None:
    """Sleeps until the next quarter second. All who poll then wake together, which costs one wake-up."""
    now = asyncio.get_running_loop().time()
    await asyncio.sleep(_TICK - (now + 0.01) % _TICK + 0.01)


def run(main: Coroutine[Any, Any, T]) -> T:
    """On a uvloop of its own, leaving the process's loop policy alone."""
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        # hivemind leaves tasks behind that fail when a peer does. Ours are all awaited, so none is lost here.
        runner.get_loop().set_exception_handler(lambda _, context: log.debug("In hivemind: %r", context))
        return runner.run(main)
