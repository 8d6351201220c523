"""Runs rows on a server, each as a stream of its own, so that any one can be ended."""

import asyncio
import json
import math
import secrets
from collections import deque
from collections.abc import Container, Generator, Mapping
from contextlib import suppress
from http import HTTPStatus

import httpx2

from pulse_p2p.engines.sampling import NOT_FINITE
from pulse_p2p.engines.servers.server import Drawn, Server, reason_in
from pulse_p2p.errors import EngineError, InputError
from pulse_p2p.records.work import Part, Row
from pulse_p2p.text import plain

_SILENCE_SECONDS = 600  # for a whole batch; a single row may wait longer for room in the cache
_LOOK_SECONDS = 0.2


class Unreachable(EngineError):
    """The engine has died or hangs."""


class NotFinite(EngineError):
    pass


def new_salt() -> str:
    """Not the version's number, which a new epoch may give to other weights."""
    return secrets.token_hex(16)


def generate(
    server: Server, rows: Mapping[int, Row], dropped: Container[int], salt: str
) -> Generator[list[Part], None, dict[int, InputError]]:
    """Yields one token a row at most, or nothing every so often, so that the caller can drop rows.

    Returns the rows that the engine would not do or finish.
    """
    with asyncio.Runner() as runner:
        batch = _Batch(server, rows, salt, runner.get_loop())
        try:
            while batch.tasks:
                parts = batch.take(dropped)
                yield parts
                if batch.tasks and not any(batch.waiting.values()):
                    runner.run(batch.wait())
        finally:
            runner.run(batch.close())
    return batch.refusals


class _Batch:
    def __init__(
        self, server: Server, rows: Mapping[int, Row], salt: str, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._server, self._salt, self._now = server, salt, loop.time
        unlimited = httpx2.Limits(max_connections=None)
        self._client = httpx2.AsyncClient(**server.client_options, timeout=None, limits=unlimited)
        self._news, self._heard_at = asyncio.Event(), loop.time()
        self.waiting: dict[int, deque[Part]] = {number: deque() for number in rows}
        self.refusals: dict[int, InputError] = {}
        self.tasks = {number: loop.create_task(self._stream(number, row)) for number, row in rows.items()}
        self._all = list(self.tasks.values())

    def take(self, dropped: Container[int]) -> list[Part]:
        parts = []
        for number, task in list(self.tasks.items()):
            if number not in dropped and self.waiting[number]:
                parts.append(self.waiting[number].popleft())
                if not parts[-1].last:
                    continue
            elif number not in dropped:
                if not task.done():
                    continue
                try:
                    task.result()
                except InputError as error:
                    self.refusals[number] = error
            task.cancel()  # the engine ends a request whose connection closes
            del self.tasks[number], self.waiting[number]
        return parts

    async def wait(self) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._news.wait(), _LOOK_SECONDS)
            self._heard_at = self._now()
        self._news.clear()
        if self._now() - self._heard_at > _SILENCE_SECONDS:
            raise Unreachable(f"{self._server.title} has drawn no token for {_SILENCE_SECONDS} s.")

    async def close(self) -> None:
        for task in self._all:
            task.cancel()
        await asyncio.gather(*self._all, return_exceptions=True)
        await self._client.aclose()

    async def _stream(self, number: int, row: Row) -> None:
        server, count = self._server, 0
        try:
            async with self._client.stream(
                "POST", server.generate_route, json=server.request(row, self._salt)
            ) as reply:
                if reply.is_error:
                    raise self._refused((await reply.aread()).decode(errors="replace"), reply.status_code)
                async for line in reply.aiter_lines():
                    if not line.startswith("data: {"):
                        continue
                    if error := (event := json.loads(data := line.removeprefix("data: "))).get("error"):
                        raise self._refused(data, isinstance(error, dict) and not count and error.get("code"))
                    for drawn in server.read(event):
                        self.waiting[number].append(part := _part(number, row, drawn, count := count + 1))
                        if part.last:
                            return
                    if server.is_full(event):
                        raise InputError(
                            f"{server.title}'s context was full after {count} of {row.sampling.max_tokens}"
                            " tokens. Lower max_tokens."
                        )
                    self._news.set()
            raise EngineError(f"{server.title} broke off a rollout after {count} tokens.")
        except httpx2.TransportError as error:
            raise Unreachable(f"{server.title} stopped answering: {plain(repr(error), 200)}") from None
        finally:
            self._news.set()

    def _refused(self, reply: str, status: object) -> EngineError | InputError:
        kind = InputError if status == HTTPStatus.BAD_REQUEST else EngineError
        return kind(f"{self._server.title} refused a rollout: {reason_in(reply)}")


def _part(number: int, row: Row, drawn: Drawn, count: int) -> Part:
    if drawn.logprob is None or not math.isfinite(drawn.logprob):
        raise NotFinite(NOT_FINITE)
    sampling = row.sampling
    others = [(token, -math.inf if value is None else min(value, 0.0)) for token, value in drawn.alternatives]
    top = sorted(others, key=lambda other: -other[1])[: sampling.top_logprobs]
    is_last = drawn.token in sampling.end_tokens or count == sampling.max_tokens
    return Part(
        number, [drawn.token], [min(drawn.logprob, 0.0)], [top] if sampling.top_logprobs else [], is_last
    )
