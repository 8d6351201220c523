"""Requests that wait for the swarm. Each sleeps until it has news, or until its time is up."""

import asyncio
import copy
import threading
from collections.abc import Callable
from typing import Self

from pulse_p2p.errors import EngineError, InputError, PulseError, WaitTimeout
from pulse_p2p.net.loop import Mailbox, NetworkThread
from pulse_p2p.rollouts.trainer.dispatcher import Dispatcher
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle
from pulse_p2p.rollouts.trainer.scheduling.outputs import Answer, GaveUp, More

_News = Answer | More | GaveUp | PulseError | None  # None: a version has been published
_LOOKS = 8  # at its tokens, within a patient request's time


class PendingRequests:
    """All of them, whatever loop each is on."""

    def __init__(self, node: NetworkThread, dispatcher: Dispatcher) -> None:
        self.node, self.dispatcher = node, dispatcher
        self._all: set[Mailbox[_News]] = set()
        self._early: dict[Mailbox[_News], str] = {}  # those that wait for a version, and its description
        self._lock, self._stopped = threading.Lock(), list[PulseError]()
        self.failure: PulseError | None = None  # of the last step, which volunteers therefore lack
        self.is_failure_heard = False
        node.when_stopped(self._stop)
        dispatcher.other_obstacle = self._obstacle

    def published(self) -> None:
        with self._lock:
            self.failure, early = None, list(self._early)
        for mailbox in early:
            mailbox.put(None)

    def fail(self, error: PulseError, *, is_heard: bool) -> None:
        """Ends every request, and refuses new ones until a version is published."""
        with self._lock:
            mailboxes = list(self._all)
            self.failure, self.is_failure_heard = error, is_heard or bool(mailboxes)
        for mailbox in mailboxes:
            mailbox.put(error)

    def raise_failure(self) -> None:
        if error := self.failure:
            self.is_failure_heard = True
            raise copy.copy(error)

    def enter(self, mailbox: Mailbox[_News], needed: str = "") -> None:
        """With `needed`, it hears of each version until it enters again."""
        with self._lock:
            self._all.add(mailbox)
            self._early.pop(mailbox, None)
            if needed:
                self._early[mailbox] = needed
            if self._stopped:
                raise self._stopped[0]
            self.raise_failure()

    def leave(self, mailbox: Mailbox[_News]) -> None:
        with self._lock:
            self._all.discard(mailbox)
            self._early.pop(mailbox, None)

    def _obstacle(self) -> str | None:
        with self._lock:
            return next(map(_unpublished, self._early.values()), None)

    def _stop(self, reason: PulseError) -> None:
        with self._lock:
            self._stopped.append(reason)
            mailboxes = list(self._all)
        for mailbox in mailboxes:
            mailbox.put(reason)


class PendingRequest:
    """Leaving it withdraws the bundles that are still open."""

    def __init__(self, requests: PendingRequests, timeout: float | None, *, is_patient: bool = False) -> None:
        """If it `is_patient`, its time starts again whenever it has more tokens than ever before."""
        self._is_patient, self._most_tokens = is_patient, 0
        self._requests, self._dispatcher, self._timeout = requests, requests.dispatcher, timeout
        self._deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        self._mailbox = Mailbox[_News]()
        self._open: dict[Bundle, None] = {}

    def add(self, bundles: list[Bundle]) -> None:
        deliver = self._mailbox.put
        for bundle in bundles:
            bundle.owner, self._open[bundle] = deliver, None
        self._dispatcher.add(bundles)

    async def next(self) -> Answer | More:
        while (news := await self._wait(self._obstacle)) is None:
            pass
        if isinstance(news, Answer):
            del self._open[news.bundle]
        return news

    async def until(self, is_published: Callable[[], object], needed: str) -> None:
        self._requests.enter(self._mailbox, needed)
        while not is_published():
            await self._wait(lambda: _unpublished(needed))
        self._requests.enter(self._mailbox)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._requests.leave(self._mailbox)
        self._dispatcher.remove(list(self._open))

    async def _wait(self, obstacle: Callable[[], str]) -> Answer | More | None:
        while True:
            try:
                async with asyncio.timeout_at(self._next_look()):
                    news = await self._mailbox.get()
                break
            except TimeoutError:
                self._look(obstacle)
        if isinstance(news, PulseError):
            raise copy.copy(news)  # or one traceback would grow with every request
        if isinstance(news, GaveUp):
            raise (InputError if news.refused else EngineError)(news.reason)
        return news

    def _next_look(self) -> float | None:
        if self._deadline is None or self._timeout is None or not (self._is_patient and self._open):
            return self._deadline
        return min(self._deadline, asyncio.get_running_loop().time() + self._timeout / _LOOKS)

    def _look(self, obstacle: Callable[[], str]) -> None:
        """Raises if its time is up."""
        assert self._deadline is not None and self._timeout is not None
        now = asyncio.get_running_loop().time()
        if self._is_patient and (tokens := self._requests.node.read(self._tokens)) > self._most_tokens:
            self._deadline, self._most_tokens = now + self._timeout, tokens
        elif now >= self._deadline:
            what = "made no progress for" if self._is_patient else "did not arrive within"
            raise WaitTimeout(f"The rollouts {what} {self._timeout:g} s: {obstacle()}.") from None

    def _tokens(self) -> int:
        return sum(draft.count for bundle in self._open for draft in bundle.drafts)

    def _obstacle(self) -> str:
        found = self._requests.node.call(lambda: self._dispatcher.scheduler.obstacle(next(iter(self._open))))
        left = sum(len(bundle.rows) for bundle in self._open)
        return found or f"volunteers still had {left} to make. Allow more time, or add volunteers"


def _unpublished(needed: str) -> str:
    return f"{needed} has not been published"
