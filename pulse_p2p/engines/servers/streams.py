"""Runs rows on a server, each as a stream of its own, so that any one can be ended.

The server does the batching. What is left to do here is to say which version drew each token. A stream that
lives through an update still has tokens of the old version on their way, so there the server's own labels
decide. Any other row is *sent again*: its stream is dropped with whatever it has not delivered, and a new one
goes on from the tokens that have come.
"""

import asyncio
import json
import secrets
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from typing import Self

import httpx2
import numpy as np

from pulse_p2p.engines.servers.server import Server, reason_in
from pulse_p2p.errors import EngineError, InputError, PulseError
from pulse_p2p.records.work import Failure, Part, Row
from pulse_p2p.text import plain

_SILENCE_SECONDS = 600  # of all streams; a single one may wait longer for room in the cache
_LOOK_SECONDS = 0.02
# Without a token, while others draw: the server has no room for it. After the longer time, it is given up.
_QUEUED_SECONDS, _STARVED_SECONDS = 3.0, 10.0
_READ_A_SECOND, _LONGEST_READ = 2000, 30.0  # tokens and seconds, which a long prompt is allowed on top


class Unreachable(EngineError):
    """The engine has died or hangs."""


def new_salt() -> str:
    """Not the version's number, which a new epoch may give to other weights."""
    return secrets.token_hex(16)


@dataclass(eq=False)
class _Stream:
    row: Row
    version: int  # that the server had when it was sent
    moved_at: float  # when it was sent, or when tokens last came
    task: asyncio.Task[None] = field(init=False)
    tokens: list[int] = field(default_factory=list)
    has_crossed: bool = False  # an update


class Streams:
    """They move only during `take`, on the caller's thread."""

    def __init__(self, server: Server) -> None:
        self._server, self._runner = server, asyncio.Runner()
        self._loop = self._runner.get_loop()
        # A connection for each stream: finding an idle one takes httpx a time that grows with their square.
        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=0)
        self._client = httpx2.AsyncClient(**server.client_options, timeout=None, limits=limits)
        self._streams: dict[int, _Stream] = {}
        self._news: list[Part | Failure] = []
        self._has_news, self._heard_at = asyncio.Event(), 0.0
        self._passed_at = 0.0  # a stream has been served in full since, so all that run should have been

    def __len__(self) -> int:
        return len(self._streams)

    @property
    def queued(self) -> int:
        """Rows that the server has no room for yet, or has set aside for others."""
        return sum(stream.moved_at < self._passed_at - _QUEUED_SECONDS for stream in self._streams.values())

    def drop_starved(self) -> list[int]:
        """Ends those that have long been queued, unless they could not go on from their tokens."""
        starved = []
        for number, stream in list(self._streams.items()):
            reading = min((len(stream.row.prompt) + len(stream.tokens)) / _READ_A_SECOND, _LONGEST_READ)
            is_starved = stream.moved_at < self._passed_at - _STARVED_SECONDS - reading
            if is_starved and not (stream.tokens and stream.row.sampling.counts_tokens):
                starved.append(number)
                self.abort(number)
        return starved

    def start(self, number: int, row: Row, version: int, salt: str) -> None:
        self._heard_at = self._heard_at if self._streams else self._loop.time()
        self._streams[number] = stream = _Stream(row, version, self._loop.time())
        stream.task = self._loop.create_task(self._run(number, stream, salt))

    def abort(self, number: int) -> None:
        if stream := self._streams.pop(number, None):
            stream.task.cancel()  # the engine ends a request whose connection closes

    def recall(self, *, keep_begun: bool) -> dict[int, Row]:
        """Before an update. Returns what is left of the rows that have to be sent again.

        One without a token yet must be among them, or it could read a prefix cache that old weights filled.
        """
        left = {}
        for number, stream in list(self._streams.items()):
            if keep_begun and stream.tokens:
                stream.has_crossed = True
            else:
                left[number] = stream.row.after(stream.tokens)
                self.abort(number)
        return left

    def take(self) -> list[Part | Failure]:
        self._loop.run_until_complete(self._wait())
        news, self._news = self._news, []
        if lost := next(
            (e for e in news if isinstance(e, Failure) and isinstance(e.error, Unreachable)), None
        ):
            raise lost.error
        if self._streams and self._loop.time() - self._heard_at > _SILENCE_SECONDS:
            raise Unreachable(f"{self._server.title} has drawn no token for {_SILENCE_SECONDS} s.")
        return news

    def close(self) -> None:
        self.recall(keep_begun=False)
        if tasks := asyncio.all_tasks(self._loop):
            self._loop.run_until_complete(asyncio.wait(tasks))
        self._loop.run_until_complete(self._client.aclose())
        self._runner.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _wait(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(_LOOK_SECONDS):
                await self._has_news.wait()
        self._has_news.clear()

    def _tell(self, news: Part | Failure) -> None:
        self._news.append(news)
        self._heard_at = self._loop.time()
        self._has_news.set()
        if isinstance(news, Failure) or news.last:
            del self._streams[news.row]

    async def _run(self, number: int, stream: _Stream, salt: str) -> None:
        server, error = self._server, None
        try:
            await self._read(number, stream, salt)
        except PulseError as caught:
            error = caught
        except httpx2.TransportError as caught:
            error = Unreachable(f"{server.title} stopped answering: {plain(repr(caught), 200)}")
        except Exception as caught:  # noqa: BLE001 - whatever it sent, the row must end
            error = EngineError(f"{server.title}'s answer cannot be read: {plain(repr(caught), 200)}")
        if error and self._streams.get(number) is stream:
            self._tell(Failure(number, error))

    async def _read(self, number: int, stream: _Stream, salt: str) -> None:
        server, row = self._server, stream.row
        if row.drawn and row.sampling.counts_tokens:
            raise EngineError(f"{server.title} cannot resume a rollout with a presence or frequency penalty.")
        salt, scores = salt + row.sampling.cache_salt.hex(), None
        if row.sampling.prompt_logprobs is not None:
            reply = await self._client.post(server.generate_route, json=server.scoring(row, salt))
            if reply.is_error:
                raise self._refused(reply.text, reply.status_code)
            scores = server.scores(row, reply.json())
        body = server.request(row if server.noise else row.anew(), salt)
        async with self._client.stream("POST", server.generate_route, json=body) as reply:
            if reply.is_error:
                raise self._refused((await reply.aread()).decode(errors="replace"), reply.status_code)
            async for line in reply.aiter_lines():
                if not line.startswith("data: {") or self._streams.get(number) is not stream:
                    continue
                if error := (event := json.loads(data := line.removeprefix("data: "))).get("error"):
                    raise self._refused(
                        data, isinstance(error, dict) and not stream.tokens and error.get("code")
                    )
                self._passed_at, stream.moved_at = max(self._passed_at, stream.moved_at), self._loop.time()
                for part in self._parts(number, stream, event):
                    part.prompt, scores = scores, None
                    self._tell(part)
                    if part.last:
                        return
                if server.is_full(event):
                    raise InputError(
                        f"{server.title}'s context was full after {row.drawn + len(stream.tokens)} of"
                        f" {row.drawn + row.sampling.max_tokens} tokens. Lower max_tokens."
                    )
        raise EngineError(f"{server.title} broke off a rollout after {len(stream.tokens)} tokens.")

    def _parts(self, number: int, stream: _Stream, event: object) -> Iterator[Part]:
        parts = list(self._server.read(event, stream.row))
        if parts and (mixture := stream.row.sampling.routed_experts):
            prompt = 0 if stream.tokens or stream.row.drawn else len(stream.row.prompt) - 1
            experts = self._server.experts(event)[-prompt - len(parts) :].astype(mixture.dtype)
            if experts.shape != (prompt + len(parts), mixture.layers, mixture.top_k):
                raise EngineError(f"{self._server.title} did not say which experts each position used.")
            for part, own in zip(parts, np.split(experts, range(prompt + 1, len(experts))), strict=True):
                part.experts = own.tobytes()
        for part in parts:
            count, part.row = len(stream.tokens), number
            part.version = self._server.version_at(event, count) if stream.has_crossed else stream.version
            stream.tokens += part.tokens
            part.reread, sampling = not count, stream.row.sampling
            part.last = stream.tokens[-1] in sampling.end_tokens or count + 1 == sampling.max_tokens
            yield part

    def _refused(self, reply: str, status: object) -> EngineError | InputError:
        kind = InputError if status == HTTPStatus.BAD_REQUEST else EngineError
        return kind(f"{self._server.title} refused a rollout: {reason_in(reply)}")


def draw(server: Server, row: Row) -> Part:
    """A whole rollout, while nothing else runs on the server."""
    parts: list[Part] = []
    with Streams(server) as streams:
        streams.start(0, row, 0, new_salt())
        while not (parts and parts[-1].last):
            for news in streams.take():
                if isinstance(news, Failure):
                    raise news.error
                parts.append(news)
    return Part.joined(parts)
