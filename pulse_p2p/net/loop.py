"""The event loop that network code runs on."""

import asyncio
import logging
import threading
import traceback
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import uvloop

from pulse_p2p.errors import NetworkError, PeerError, PulseError

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK = 0.25
_PACKAGE = f"{Path(__file__).parents[1]}/"


async def tick() -> None:
    """Sleeps until the next quarter second. All who poll then wake together, which costs one wake-up."""
    now = asyncio.get_running_loop().time()
    await asyncio.sleep(_TICK - (now + 0.01) % _TICK + 0.01)


async def first(*routines: Coroutine[Any, Any, object]) -> None:
    """Runs them until one returns or raises."""
    tasks = [asyncio.create_task(routine) for routine in routines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    for task in done:
        task.result()


class NetworkThread(Protocol):
    """How other threads reach what the network thread owns."""

    def post(self, function: Callable[[], None]) -> None:
        """Has `function` run there, unless that thread has ended."""

    def call(self, function: Callable[[], T]) -> T:
        """Waits for its result. Raises the error that stopped the node, if one has."""

    def read(self, function: Callable[[], T]) -> T:
        """As `call`, but it also answers once the node has stopped."""

    def when_stopped(self, function: Callable[[PulseError], None]) -> None:
        """Has `function` called with the reason, on any thread."""


class Mailbox(Generic[T]):
    """Any thread puts, and the loop that made it gets."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[T] = asyncio.Queue()
        self._loop = asyncio.get_running_loop()
        self.get = self._queue.get

    def put(self, item: T) -> None:
        with suppress(RuntimeError):  # that loop has ended
            self._loop.call_soon_threadsafe(self._queue.put_nowait, item)


class Background:
    """A loop on a thread of its own, for callers that are not asynchronous."""

    def __init__(self, name: str) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=name, daemon=True)
        self._thread.start()

    def submit(self, routine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(routine, self._loop)

    def close(self) -> None:
        """Waits for all that has been submitted."""

        async def finish() -> None:
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

        self.submit(finish()).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


def run(main: Coroutine[Any, Any, T]) -> T:
    """On a uvloop of its own, leaving the process's loop policy alone."""
    with asyncio.Runner(loop_factory=uvloop.new_event_loop) as runner:
        runner.get_loop().set_exception_handler(_report)
        return runner.run(main)


def _report(_: object, context: dict[str, Any]) -> None:
    """hivemind leaves tasks behind that fail when a peer does. Only what passed through our code is a bug."""
    error = context.get("exception")
    frames = traceback.extract_tb(error.__traceback__) if error else []
    own = [frame for frame in frames if frame.filename.startswith(_PACKAGE)]
    if own and not isinstance(error, PeerError | NetworkError | ConnectionError | asyncio.CancelledError):
        where = f"{own[-1].filename.removeprefix(_PACKAGE)}:{own[-1].lineno}"
        log.error("A bug in pulse-p2p, at %s: %r. Please report it.", where, error, exc_info=error)
    else:
        log.debug("In hivemind: %r", context)
