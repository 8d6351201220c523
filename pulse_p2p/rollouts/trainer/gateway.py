"""Where the trainer's requests come in, from Python and from the HTTP API.

It waits for the version that a request needs, turns the request into bundles for volunteers, and ends every
request when a step cannot be published or the node stops.
"""

import asyncio
import copy
import threading
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import Future
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Self

from pulse_p2p.errors import InputError, PulseError, WaitTimeout
from pulse_p2p.limits import MAX_TASK_TOKENS, MAX_WAITING_REQUESTS
from pulse_p2p.net.loop import Background, NetworkThread
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.ledger import Ledger
from pulse_p2p.records.manifest import Credentials
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Row
from pulse_p2p.rollouts.request import Request, Started, Token
from pulse_p2p.rollouts.rollout import Rollout, VolunteerInfo
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.text.transcript import Narrator
from pulse_p2p.rollouts.trainer.dispatcher import Dispatcher
from pulse_p2p.rollouts.trainer.episodes import Episodes
from pulse_p2p.rollouts.trainer.gathering import Gathering
from pulse_p2p.rollouts.trainer.members import Members
from pulse_p2p.rollouts.trainer.pending import PendingRequest
from pulse_p2p.rollouts.trainer.returns import Returns
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle, Versions, Worker
from pulse_p2p.rollouts.trainer.scheduling.scheduler import Scheduler
from pulse_p2p.text import plain


class Gateway:
    """Its coroutines run on any loop but the network's, which owns the ledger and the dispatcher."""

    def __init__(
        self,
        node: NetworkThread,
        ledger: Ledger,
        last: Callable[[], VersionInfo | None],
        credentials: Credentials,
        key: SigningKey,
        members: Members,
        returns: Returns,
    ) -> None:
        self.model_name = plain(credentials.verify(credentials.swarm)[0].name)
        self.promised = 0  # the version that the last step handed to `publish` becomes
        self.first = 0  # the first version of this start and this run; none before it answers anything
        self.floor = 0  # the first version since training last started or went back; none before it is stale
        self.failure: PulseError | None = None  # of the last step, which volunteers therefore lack
        self.is_failure_heard = False
        self._node, self._ledger, self.last = node, ledger, last
        self._returns, self.versions = returns, returns.versions
        self.dispatcher = Dispatcher(
            node, Scheduler(self._versions), members, credentials, key, returns.count
        )
        self.dispatcher.other_obstacle = self._unpublished
        self._waiting: set[PendingRequest] = set()  # on any loop
        self._early: dict[PendingRequest, str] = {}  # those that wait for a version, and how to say so
        self._lock = threading.Lock()
        self._stopped: PulseError | None = None
        self._api_timeout: float | None = None
        self._api_staleness: int | None = None
        self._api_requests = 0
        self._episodes = Episodes()
        self._background = Background("pulse-gateway")
        node.when_stopped(self._stop)

    @property
    def version(self) -> int:
        return self.versions.head

    @property
    def info(self) -> VersionInfo | None:
        return self.last() if self.has_begun else None

    @property
    def has_begun(self) -> bool:
        return 0 < self.first <= self.version

    def obstacle(self) -> str | None:
        """Why no request can be answered now, if none can."""
        if self.failure:
            return "The last step could not be published."
        if not self.has_begun:
            return "Nothing has been published since the trainer started."
        workers = self.dispatcher.scheduler.workers.values()
        is_served = self._node.call(lambda: any(w.works and w.version >= self.first for w in workers))
        return None if is_served else "No volunteer can generate now."

    def load(self) -> tuple[int, int]:
        """The API's open requests, and the places of the volunteers that work."""
        workers = self.dispatcher.scheduler.workers.values()
        return self._api_requests, self._node.call(lambda: sum(w.places for w in workers if w.works))

    def volunteers(self) -> list[VolunteerInfo]:
        def described(worker: Worker) -> VolunteerInfo:
            own = worker.standing
            now = own.id, own.name, worker.connected, worker.version, worker.tokens_per_second, own.finished
            return VolunteerInfo(*now, own.banned, own.tokens, own.approved, own.waits, bool(worker.noise))

        return self._node.read(lambda: list(map(described, self.dispatcher.scheduler.workers.values())))

    def published(self) -> None:
        with self._lock:
            self.failure, early = None, list(self._early)
        for pending in early:
            pending.mailbox.put(None)

    def fail(self, error: PulseError, *, is_heard: bool) -> None:
        """Ends every request, and refuses new ones until a version is published."""
        with self._lock:
            self.failure, self.is_failure_heard = error, is_heard or bool(self._waiting)
            for pending in self._waiting:
                pending.mailbox.put(error)

    def raise_failure(self) -> None:
        if error := self.failure:
            self.is_failure_heard = True
            raise copy.copy(error)

    def submit(
        self, request: Request, batch_size: int | None, timeout: float | None
    ) -> Future[list[Rollout]]:
        return self._background.submit(self._rollouts(self._settle(request), batch_size, timeout))

    def for_api(self, timeout: float | None, max_staleness: int | None) -> Self:
        """Sets how long `answer` waits without progress, and the bound for a request that names none."""
        self._api_timeout, self._api_staleness = timeout, max_staleness
        return self

    async def answer(self, request: Request) -> AsyncGenerator[Started | Token, None]:
        """For the HTTP API. All of a reply's choices make one bundle, so that its version holds for each."""
        if request.max_staleness is None:
            request = replace(request, max_staleness=self._api_staleness)
        with self._pending(self._api_timeout, is_patient=True) as pending:
            request, language, rows, peers = await self._rows(self._settle(request), pending)
            bundle = _bundle(rows, language, request, peers[0], streamed=request.stream)
            gathering = Gathering(self._returns, [bundle], language, pending)
            if request.stream:
                unfinished = len(rows)
                async with aclosing(gathering.stream()) as items:
                    async for item in items:
                        unfinished -= isinstance(item, Token) and bool(item.finish_reason)
                        if not unfinished:  # now, since a client may act on the last token at once
                            self._remember(request, [gathering.all[0].bundle])
                        yield item
                return
            (wanted,) = await gathering.finish()
        self._remember(request, [bundle := wanted.bundle])
        yield self._returns.started(bundle.oldest, wanted.peer, language, list(bundle.rows), wanted.ids)
        for choice, (row, draft) in enumerate(zip(bundle.rows, bundle.drafts, strict=True)):
            for token in Narrator(language, row).tell(choice, draft.part(), draft.versions()):
                yield token
            await asyncio.sleep(0)

    def close(self) -> None:
        """After the node has closed, which ends every request."""
        self._background.close()

    async def _rollouts(
        self, request: Request, batch_size: int | None, timeout: float | None
    ) -> list[Rollout]:
        with self._pending(timeout, is_patient=False) as pending:
            request, language, rows, peers = await self._rows(request, pending)
            size, alone = batch_size or 1, batch_size is not None
            bundles = [
                _bundle(rows[start : start + size], language, request, peers[start // request.n], alone=alone)
                for start in range(0, len(rows), size)
            ]
            finished = await Gathering(self._returns, bundles, language, pending).finish()
        self._remember(request, [wanted.bundle for wanted in finished])
        rollouts = (each for wanted in finished for each in wanted.rollouts.values())
        return [replace(each, superseded=self.versions.is_superseded(each.line)) for each in rollouts]

    def _settle(self, request: Request) -> Request:
        """Without a bound, a request wants the last step that was published before it."""
        is_bound = (request.min_version, request.min_step, request.max_staleness) != (None, None, None)
        return request if is_bound else replace(request, min_version=max(self.version, self.promised))

    @contextmanager
    def _pending(self, timeout: float | None, *, is_patient: bool) -> Iterator[PendingRequest]:
        """Only the API's requests are patient, and only they are capped."""
        pending = PendingRequest(self._node, self.dispatcher, timeout, is_patient=is_patient)
        with self._lock:
            if self._stopped:
                raise copy.copy(self._stopped)
            self.raise_failure()
            if is_patient and self._api_requests >= MAX_WAITING_REQUESTS:
                raise WaitTimeout(f"{self._api_requests} requests are already waiting. Try again later.")
            self._waiting.add(pending)
            self._api_requests += is_patient
        try:
            yield pending
        finally:
            with self._lock:
                self._waiting.remove(pending)
                self._api_requests -= is_patient
            pending.withdraw()

    async def _until(self, pending: PendingRequest, is_published: Callable[[], bool], needed: str) -> None:
        with self._lock:
            self._early[pending] = obstacle = f"{needed} has not been published"
        try:
            while not is_published():
                began = time.monotonic()
                await pending.wait(lambda: obstacle)
                pending.unpublished += time.monotonic() - began
        finally:
            with self._lock:
                del self._early[pending]

    def _unpublished(self) -> str | None:
        with self._lock:
            return next(iter(self._early.values()), None)

    def _stop(self, reason: PulseError) -> None:
        with self._lock:
            self._stopped = self._stopped or reason
            for pending in self._waiting:
                pending.mailbox.put(reason)

    def _versions(self) -> Versions:
        head = self.version
        return Versions(head, max(head, self.promised), self.versions.model, self.floor)

    async def _rows(
        self, request: Request, pending: PendingRequest
    ) -> tuple[Request, Language, list[Row], list[str | None]]:
        """With `min_step` turned into a version, and the volunteer that each prompt prefers."""
        if (step := request.min_step) is not None:
            await self._until(pending, lambda: self._has_reached(step), f"step {step}")
            first = await asyncio.to_thread(self._node.read, lambda: self._first_at(step))
            request = replace(request, min_version=max(first, request.min_version or 0))
        # The step that is waited for may bring another tokenizer.
        needed = min(request.min_version or 0, self.promised)
        awaited = f"version {max(needed, self.first, self.version + 1)}"
        await self._until(pending, lambda: self.has_begun and self.version >= needed, awaited)
        request = replace(request, min_version=max(request.min_version or 0, self.first))
        info = self.last()
        assert info is not None

        def make() -> tuple[Request, Language, list[Row], list[str | None]]:
            rows = (language := Language.of(info)).rows(request)
            turns = zip(request.prompts, rows[:: request.n], strict=True)
            peers = [self._episodes.recall(request.episode, prompt, row.prompt) for prompt, row in turns]
            return request, language, rows, peers

        return await asyncio.to_thread(make)

    def _has_reached(self, step: int) -> bool:
        info = self.last()
        return bool(info and 0 < self.floor <= info.version and info.manifest.has_reached(step))

    def _first_at(self, step: int) -> int:
        """The version since which this run has been at that step or beyond."""
        version = self.version
        line = (head := self._ledger.get(version)) and head.manifest.line
        while version > self.floor and (before := self._ledger.get(version - 1)):
            if before.manifest.line != line or not before.manifest.has_reached(step):
                break
            version -= 1
        return version

    def _remember(self, request: Request, bundles: list[Bundle]) -> None:
        drawn = (pair for bundle in bundles for pair in zip(bundle.rows, bundle.drafts, strict=True))
        for place, (row, draft) in enumerate(drawn):
            prompt, tokens = request.prompts[place // request.n], [*row.prompt, *draft.part().tokens]
            self._episodes.remember(request.episode, prompt, tokens, draft.stretches[-1].peer)


def _bundle(
    rows: list[Row],
    language: Language,
    request: Request,
    peer: str | None,
    *,
    alone: bool = False,
    streamed: bool = False,
) -> Bundle:
    bounds = request.min_version or 0, request.max_staleness
    bundle = Bundle(tuple(rows), language.vocabulary, *bounds, alone, streamed, request.span_versions)
    bundle.prefers = peer
    if bundle.task_tokens > MAX_TASK_TOKENS:
        raise InputError(f"The prompts of one batch may have {MAX_TASK_TOKENS} tokens at most.")
    return bundle
