"""One request's wait for its bundles: it says why while nothing can be done, and gives up in time."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Self

from pulse_p2p.errors import EngineError, InputError, WaitTimeout
from pulse_p2p.net.loop import Mailbox, NetworkThread
from pulse_p2p.rollouts.dispatcher import Dispatcher
from pulse_p2p.rollouts.scheduling.bundles import Bundle
from pulse_p2p.rollouts.scheduling.scheduler import Answer, GaveUp

log = logging.getLogger(__name__)

_QUIET_SECONDS, _AGAIN_SECONDS = 3.0, 30.0
_LOOK_SECONDS = 0.5


class PendingRequest:
    """Leaving it withdraws the bundles that are still open."""

    def __init__(
        self, node: NetworkThread, dispatcher: Dispatcher, timeout: float | None, said: dict[str, float]
    ) -> None:
        """`said` has when each obstacle was last logged, by any request."""
        self._node, self._dispatcher, self._timeout, self._said = node, dispatcher, timeout, said
        self._moved_at = time.monotonic()
        self._deadline = math.inf if timeout is None else self._moved_at + timeout
        self._mailbox = Mailbox[Answer | GaveUp]()
        self._open: dict[Bundle, None] = {}

    def add(self, bundles: list[Bundle]) -> None:
        self._open |= dict.fromkeys(bundles)
        self._node.post(lambda: self._dispatcher.add(bundles, self._mailbox.put))

    async def next(self) -> Answer:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(min(_LOOK_SECONDS, self._deadline - time.monotonic())):
                    output = await self._mailbox.get()
                    break
            self._look(self._node.call(lambda: self._dispatcher.scheduler.obstacle(next(iter(self._open)))))
        if isinstance(output, GaveUp):
            raise (InputError if output.refused else EngineError)(output.reason)
        if output.over:
            del self._open[output.bundle]
        self._moved_at = time.monotonic()
        return output

    async def until(self, condition: Callable[[], bool], obstacle: str) -> None:
        while not condition():
            self._node.call(lambda: None)  # raises if it has stopped
            self._look(obstacle)
            await asyncio.sleep(0.02)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._node.post(lambda: self._dispatcher.remove(list(self._open)))

    def _look(self, obstacle: str | None) -> None:
        now = time.monotonic()
        if now >= self._deadline:
            left = sum(len(bundle.rows) for bundle in self._open)
            reason = obstacle or f"volunteers still had {left} to make. Allow more time, or add volunteers"
            raise WaitTimeout(f"The rollouts did not arrive within {self._timeout:g} s: {reason}.")
        is_news = obstacle and now - self._said.get(obstacle, -math.inf) > _AGAIN_SECONDS
        if obstacle and is_news and now - self._moved_at > _QUIET_SECONDS:
            if len(self._said) > 64:
                self._said.clear()
            self._said[obstacle] = now
            log.warning("Rollouts are waiting: %s.", obstacle)
