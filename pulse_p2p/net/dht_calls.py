"""Every DHT call that a node makes or answers: counted, held to the node's limits, and given its time."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from pulse_p2p.errors import NetworkError
from pulse_p2p.limits import MAX_KNOWN_PEERS
from pulse_p2p.net.throttle import Throttle

T = TypeVar("T")
Send = Callable[[str, str, bytes], Awaitable[bytes]]  # to a peer, under a handler's name
Handler = Callable[[bytes], Awaitable[bytes]]

QUICK_SECONDS, PATIENT_SECONDS = 3.0, 20.0
SLOWEST_RATE = 12_500  # bytes a second, of a link that a node may have

_AROUND_BYTES = 500  # each call opens a stream of its own, in small packets: 530 to 670 bytes each way
_SHARE = 0.5  # of a limit, for this node's calls and again for its answers, so neither crowds the weights out
_SHUNNED_SECONDS = 30.0


class _Share:
    """Calls wait for their own share of a limit, and not behind the chunks that fill the rest."""

    def __init__(self, whole: Throttle) -> None:
        self.whole, self.own = whole, Throttle(whole.rate and whole.rate * _SHARE)

    async def take(self, size: int) -> None:
        await self.own.take(size + _AROUND_BYTES)
        self.whole.charge(size + _AROUND_BYTES)


class Calls:
    def __init__(self, send: Send, upload: Throttle, download: Throttle) -> None:
        self.seconds: dict[str, float] = {}  # that the last call took, for each peer that answers
        self.silent: dict[str, float] = {}  # since when, of those that did and may only be slow
        self._failed: dict[str, float] = {}
        self._send, self._asking, self._replied = send, _Share(upload), _Share(download)
        self._asked, self._replying = _Share(download), _Share(upload)
        self._tasks: set[asyncio.Task[Any]] = set()
        self.now = asyncio.get_running_loop().time

    def has_failed(self, peer: str) -> bool:
        return peer in self._failed and self.now() - self._failed[peer] < _SHUNNED_SECONDS

    def spawn(self, routine: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        """For calls that go on after their caller has stopped waiting."""
        self._tasks.add(task := asyncio.create_task(routine))
        task.add_done_callback(self._tasks.discard)
        return task

    async def ask(self, peer: str, name: str, request: bytes, *, is_patient: bool = True) -> bytes:
        """A call that is not patient allows for how slow that peer has been. Raises `NetworkError`."""
        usual = PATIENT_SECONDS if peer in self.silent else QUICK_SECONDS + 2 * self.seconds.get(peer, 0)
        patience = PATIENT_SECONDS if is_patient else min(usual, PATIENT_SECONDS)
        await self._asking.take(len(request))
        began = self.now()
        try:
            async with asyncio.timeout(patience + len(request) / SLOWEST_RATE):
                reply = await self._send(peer, name, request)
        except TimeoutError:
            if is_patient:
                self._note(peer, self.silent if peer in self.seconds or peer in self.silent else self._failed)
            raise NetworkError("no answer in time") from None
        except NetworkError:
            self._note(peer, self._failed)
            raise
        self._note(peer, self.seconds, self.now() - began)
        await self._replied.take(len(reply))
        return reply

    async def answer(self, handler: Handler, request: bytes) -> bytes:
        if max(self._asked.own.backlog(), self._replying.own.backlog()) > PATIENT_SECONDS:
            self._asked.whole.count(len(request) + _AROUND_BYTES)
            self._replying.whole.count(_AROUND_BYTES)
            raise NetworkError("it is busy")
        await self._asked.take(len(request))
        reply = b""
        try:
            return (reply := await handler(request))
        finally:  # a refusal takes packets too
            await self._replying.take(len(reply))

    def _note(self, peer: str, kind: dict[str, float], value: float | None = None) -> None:
        for each in (self.seconds, self.silent, self._failed):
            each.pop(peer, None)
        kind[peer] = self.now() if value is None else value
        if len(kind) > MAX_KNOWN_PEERS:
            del kind[next(iter(kind))]
