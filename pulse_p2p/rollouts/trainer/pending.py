"""A request that waits for the swarm. It sleeps until it has news, or until its time is up."""

import asyncio
import copy
from collections.abc import Callable, Coroutine
from typing import Any

from pulse_p2p.errors import EngineError, InputError, PulseError, WaitTimeout
from pulse_p2p.net.loop import Mailbox, NetworkThread
from pulse_p2p.rollouts.trainer.dispatcher import Dispatcher
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle
from pulse_p2p.rollouts.trainer.scheduling.outputs import Answer, GaveUp, More

_News = Answer | More | asyncio.Task | GaveUp | PulseError | None  # None: a version has been published
_LOOKS = 8  # at its tokens, within a patient request's time


class PendingRequest:
    def __init__(
        self, node: NetworkThread, dispatcher: Dispatcher, timeout: float | None, *, is_patient: bool
    ) -> None:
        """If it `is_patient`, its time starts again whenever it has more tokens than ever before."""
        self.mailbox = Mailbox[_News]()
        self.unpublished = 0.0  # seconds that it has waited for the trainer's own step
        self._is_patient, self._most_tokens = is_patient, 0
        self._node, self._dispatcher, self._timeout = node, dispatcher, timeout
        self._deadline = None if timeout is None else asyncio.get_running_loop().time() + timeout
        self._open: dict[Bundle, None] = {}
        self._checks: set[asyncio.Task[Any]] = set()

    def add(self, bundles: list[Bundle]) -> None:
        deliver = self.mailbox.put
        for bundle in bundles:
            bundle.owner, self._open[bundle] = deliver, None
        self._dispatcher.add(bundles)

    def is_open(self, bundle: Bundle) -> bool:
        """Whether the scheduler may still have it."""
        return bundle in self._open

    def expect(self, check: Coroutine[Any, Any, Any]) -> None:
        """Its task is news, once it is done."""
        self._checks.add(task := asyncio.create_task(check))
        task.add_done_callback(self.mailbox.put)

    async def next(self) -> Answer | More | asyncio.Task[Any]:
        while (news := await self.wait(self._obstacle)) is None:
            pass
        if isinstance(news, Answer):
            del self._open[news.bundle]
        elif isinstance(news, asyncio.Task):
            self._checks.remove(news)
        return news

    def withdraw(self) -> None:
        self._dispatcher.remove(list(self._open))
        for task in self._checks:
            if not task.cancel() and not task.cancelled():
                task.exception()  # or asyncio would log it

    async def wait(self, obstacle: Callable[[], str]) -> Answer | More | asyncio.Task[Any] | None:
        """For any news. `obstacle` says what was in the way, once its time is up."""
        while True:
            try:
                async with asyncio.timeout_at(self._next_look()):
                    news = await self.mailbox.get()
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
        if self._is_patient and (tokens := self._node.read(self._tokens)) > self._most_tokens:
            self._deadline, self._most_tokens = now + self._timeout, tokens
        elif now >= self._deadline:
            what = "made no progress for" if self._is_patient else "did not arrive within"
            raise WaitTimeout(f"The rollouts {what} {self._timeout:g} s: {obstacle()}.") from None

    def _tokens(self) -> int:
        return sum(draft.count for bundle in self._open for draft in bundle.drafts)

    def _obstacle(self) -> str:
        if not self._open:
            return "the audit was still checking them. Allow more time, or give it a GPU with --audit-device"
        found = self._node.call(lambda: self._dispatcher.scheduler.obstacle(next(iter(self._open))))
        left = sum(len(bundle.rows) for bundle in self._open)
        return found or f"volunteers still had {left} to make. Allow more time, or add volunteers"
