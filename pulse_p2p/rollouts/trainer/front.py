"""Puts the trainer's gateway behind the HTTP API."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace

from pulse_p2p.errors import WaitTimeout
from pulse_p2p.limits import MAX_WAITING_REQUESTS
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.rollouts.request import Request, Started, Token
from pulse_p2p.rollouts.trainer.gateway import Gateway


class Front:
    """A gateway as the HTTP API wants it."""

    def __init__(self, gateway: Gateway, timeout: float, max_staleness: int | None) -> None:
        self.model_name = gateway.name
        self._gateway, self._timeout, self._max_staleness = gateway, timeout, max_staleness
        self._open = 0

    @property
    def version(self) -> int:
        return info.version if (info := self.info) else 0

    @property
    def info(self) -> VersionInfo | None:
        return self._gateway.last() if self._gateway.has_begun else None

    def obstacle(self) -> str | None:
        return self._gateway.obstacle()

    async def answer(self, request: Request) -> AsyncGenerator[Started | Token, None]:
        if self._open >= MAX_WAITING_REQUESTS:
            raise WaitTimeout(f"{self._open} requests are already waiting. Try again later.")
        if request.max_staleness is None:
            request = replace(request, max_staleness=self._max_staleness)
        self._open += 1
        try:
            async with aclosing(
                self._gateway.answer(self._gateway.settle(request), self._timeout)
            ) as answers:
                async for answer in answers:
                    yield answer
        finally:
            self._open -= 1
