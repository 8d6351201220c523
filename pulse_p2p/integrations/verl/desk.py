"""A Ray actor at which verl's agent loops leave their requests, and the publishing rank collects them.

That rank cannot be called instead, since it takes no calls while it trains.
"""

import asyncio
import itertools
from typing import Any

import ray

from pulse_p2p.limits import MAX_DESK_REQUESTS

_SPARE_CALLS = 256  # for the rank, however many requests wait


class _Desk:
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._answers: dict[int, asyncio.Future[Any]] = {}
        self._new = asyncio.Queue[tuple[int, Any]]()
        self._failure: Exception | None = None

    async def ask(self, request: Any) -> Any:
        number = next(self._numbers)
        self._answers[number] = answer = asyncio.get_running_loop().create_future()
        self._new.put_nowait((number, request))
        return await answer

    async def collect(self) -> list[tuple[int, Any]]:
        """Waits for one request at least."""
        first = await self._new.get()
        return [first, *(self._new.get_nowait() for _ in range(self._new.qsize()))]

    async def answer(self, number: int, outcome: Any) -> None:
        self._answers.pop(number).set_result(outcome)

    async def fail(self, error: Exception) -> None:
        """For an error that must end training. verl would log it, and try other prompts for ever."""
        self._failure = self._failure or error

    async def failure(self) -> Exception | None:
        return self._failure


def open_desk() -> Any:
    return ray.remote(_Desk).options(num_cpus=0, max_concurrency=MAX_DESK_REQUESTS + _SPARE_CALLS).remote()
