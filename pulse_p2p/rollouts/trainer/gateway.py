"""Turns the trainer's requests into bundles for volunteers, and what they send back into rollouts.

Text is made here from token ids, so no volunteer can send text that its log-probabilities do not stand for.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import Future
from dataclasses import replace
from itertools import repeat

from pulse_p2p.errors import EngineError, InputError, PulseError
from pulse_p2p.limits import MAX_TASK_TOKENS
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
from pulse_p2p.rollouts.trainer.audit.suspicion import Caught
from pulse_p2p.rollouts.trainer.dispatcher import Dispatcher
from pulse_p2p.rollouts.trainer.episodes import Episodes
from pulse_p2p.rollouts.trainer.members import Members
from pulse_p2p.rollouts.trainer.past_versions import PastVersions
from pulse_p2p.rollouts.trainer.pending import PendingRequest, PendingRequests
from pulse_p2p.rollouts.trainer.returns import Returns
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle, Versions, Worker
from pulse_p2p.rollouts.trainer.scheduling.outputs import Answer, More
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
        self.name = plain(credentials.verify(credentials.swarm)[0].name)
        self.promised = 0  # the version that the last step handed to `publish` becomes
        self.first = 0  # the first version of this start and this run; none before it answers anything
        self.floor = 0  # the first version since training last started or went back; none before it is stale
        self.refusal: Callable[[], PulseError | None] = lambda: None  # why no prompt may go out at all
        self._node, self._ledger, self.last, self._members = node, ledger, last, members
        self.returns = returns
        self.dispatcher = Dispatcher(node, Scheduler(self._versions), members, credentials, key)
        self.requests = PendingRequests(node, self.dispatcher)
        self.versions = PastVersions(last)
        self._episodes = Episodes()
        self._background = Background("pulse-gateway")

    @property
    def version(self) -> int:
        return info.version if (info := self.last()) else 0

    @property
    def has_begun(self) -> bool:
        return 0 < self.first <= self.version

    def obstacle(self) -> str | None:
        """Why no request can be answered now, if none can."""

        def can_work(worker: Worker) -> bool:
            return (
                worker.connected and worker.version >= self.first and not (worker.set_aside or worker.waits)
            )

        if self.refusal():
            return "The trainer's home waits for `pulse volunteers confirm`."
        if self.requests.failure:
            return "The last step could not be published."
        if not self.has_begun:
            return "Nothing has been published since the trainer started."
        is_served = self._node.call(lambda: any(map(can_work, self.dispatcher.scheduler.workers.values())))
        return None if is_served else "No volunteer can generate now."

    def volunteers(self) -> list[VolunteerInfo]:
        def described(worker: Worker) -> VolunteerInfo:
            member, speed = self._members.get(worker.id), worker.tokens_per_second
            now = worker.id, worker.name, worker.connected, worker.version, speed, worker.rollouts
            return VolunteerInfo(
                *now, member.banned, member.tokens, member.approved, worker.waits, bool(worker.noise)
            )

        return self._node.read(lambda: list(map(described, self.dispatcher.scheduler.workers.values())))

    def settle(self, request: Request) -> Request:
        """Without a bound, a request wants the last step that was published before it."""
        if error := self.refusal():
            raise error
        is_bound = (request.min_version, request.min_step, request.max_staleness) != (None, None, None)
        return request if is_bound else replace(request, min_version=max(self.version, self.promised))

    async def _rollouts(
        self, request: Request, batch_size: int | None, timeout: float | None
    ) -> list[Rollout]:
        with PendingRequest(self.requests, timeout) as pending:
            request, language, rows, peers = await self._rows(request, pending)
            size, alone = batch_size or 1, batch_size is not None
            bundles = [
                _bundle(rows[start : start + size], language, request, peers[start // request.n], alone=alone)
                for start in range(0, len(rows), size)
            ]
            finished = await self._finish(bundles, language, pending)
        self._remember(request, [answer.bundle for answer, _ in finished])
        return [rollout for _, rollouts in finished for rollout in rollouts]

    async def answer(self, request: Request, timeout: float | None) -> AsyncGenerator[Started | Token, None]:
        """All of a reply's choices make one bundle, so that its version holds for each."""
        with PendingRequest(self.requests, timeout, is_patient=True) as pending:
            request, language, rows, peers = await self._rows(request, pending)
            bundle = _bundle(rows, language, request, peers[0], streamed=request.stream)
            if request.stream:
                unfinished = len(rows)
                async for item in self._stream(bundle, language, pending):
                    unfinished -= isinstance(item, Token) and bool(item.finish_reason)
                    if not unfinished:  # now, since a client may act on the last token at once
                        self._remember(request, [bundle])
                    yield item
                return
            ((answer, rollouts),) = await self._finish([bundle], language, pending)
        self._remember(request, [answer.bundle])
        yield self._started(answer.bundle.oldest, answer.peer, language, rows, [each.id for each in rollouts])
        for choice, (row, draft) in enumerate(zip(rows, answer.bundle.drafts, strict=True)):
            for token in Narrator(language, row).tell(choice, draft.part(), draft.versions()):
                yield token
            await asyncio.sleep(0)

    def submit(
        self, request: Request, batch_size: int | None, timeout: float | None
    ) -> Future[list[Rollout]]:
        return self._background.submit(self._rollouts(self.settle(request), batch_size, timeout))

    def close(self) -> None:
        """After the node has closed, which ends every request."""
        self._background.close()
        self.returns.close()

    def _versions(self) -> Versions:
        head = self.version
        return Versions(head, max(head, self.promised), self.versions.model, self.floor)

    async def _rows(
        self, request: Request, pending: PendingRequest
    ) -> tuple[Request, Language, list[Row], list[str | None]]:
        """With `min_step` turned into a version, and the volunteer that each prompt prefers."""
        if (step := request.min_step) is not None:
            await pending.until(lambda: self._has_reached(step), f"step {step}")
            first = await asyncio.to_thread(self._node.read, lambda: self._first_at(step))
            request = replace(request, min_version=max(first, request.min_version or 0))
        # The step that is waited for may bring another tokenizer.
        needed = min(request.min_version or 0, self.promised)
        awaited = f"version {max(needed, self.first, self.version + 1)}"
        await pending.until(lambda: self.has_begun and self.version >= needed, awaited)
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
            prompt, tokens = request.prompts[place // request.n], [*row.prompt, *draft.tokens()]
            self._episodes.remember(request.episode, prompt, tokens, draft.stretches[-1].peer)

    async def _finish(
        self, bundles: list[Bundle], language: Language, pending: PendingRequest
    ) -> list[tuple[Answer, list[Rollout]]]:
        """When a volunteer is set aside, whatever it has added to this request is made again."""
        places = {bundle: place for place, bundle in enumerate(bundles)}
        done: dict[int, tuple[Answer, list[Rollout]]] = {}

        def again(old: Bundle) -> None:
            bundle = replace(old, failed_on=(), prefers=None, withheld_by=frozenset())
            bundle.start_again()
            places[bundle] = places.pop(old)
            pending.add([bundle])

        pending.add(bundles)
        while len(done) < len(bundles) or not self.returns.accept(
            (r for _, some in done.values() for r in some), self.version
        ):
            if len(done) == len(bundles):
                for place, (earlier, _) in list(done.items()):
                    if any(map(self._members.is_banned, earlier.bundle.peers)):
                        again(done.pop(place)[0].bundle)
                continue
            answer = await pending.next()
            assert isinstance(answer, Answer)
            bundle, new_id = answer.bundle, self.returns.new_id
            try:
                rollouts = [await self._read(new_id(), bundle, n, language) for n in range(len(bundle.rows))]
                done[places[bundle]] = answer, rollouts
            except Caught as caught:
                self._members.ban(caught.peer, caught.reason)
                again(bundle)
        line = self.versions[self.version].line
        return [
            (answer, [replace(rollout, superseded=rollout.line != line) for rollout in rollouts])
            for _, (answer, rollouts) in sorted(done.items())
        ]

    async def _read(self, id: int, bundle: Bundle, place: int, language: Language) -> Rollout:
        draft = bundle.drafts[place]
        manifest = self.versions[draft.stretches[0].version]
        return await self.returns.read(id, bundle.rows[place], draft, language, manifest)

    async def _stream(
        self, bundle: Bundle, language: Language, pending: PendingRequest
    ) -> AsyncIterator[Started | Token]:
        narrators, peer, oldest = [Narrator(language, row) for row in bundle.rows], None, 0
        ids = [self.returns.new_id() for _ in bundle.rows]
        pending.add([bundle])
        while not all(narrator.reason for narrator in narrators):
            more = await pending.next()
            assert isinstance(more, More), "each row's last token ends its narrator, or is caught below"
            if more.peer != peer:
                peer, oldest = more.peer, oldest or more.version
                yield self._started(oldest, peer, language, list(bundle.rows), ids)
            narrator = narrators[more.place]
            tokens = list(narrator.tell(more.place, more.part.unpacked(), repeat(more.version)))
            try:
                if more.part.last != bool(narrator.reason):
                    raise Caught(more.peer, "a result ends in the wrong place")
                if more.part.last:  # its last token waits for the checks, so no client takes a lie for whole
                    rollout = await self._read(ids[more.place], bundle, more.place, language)
                    if not self.returns.accept([rollout], self.version):
                        raise EngineError("A volunteer behind this reply has been banned.")
            except Caught as caught:
                self._members.ban(caught.peer, caught.reason)
                raise EngineError(
                    f"The volunteer behind this reply was set aside: {caught.reason}."
                ) from None
            for token in tokens:
                yield token

    def _started(
        self, version: int, peer: str, language: Language, rows: list[Row], ids: list[int]
    ) -> Started:
        manifest = self.versions[version]
        more = {
            "policy_step": manifest.step,
            "policy_line": manifest.line,
            "superseded": manifest.line != self.versions[self.version].line,
            "volunteer": peer,
        }
        return Started(version, language, rows, more, ids)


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
    if bundle.prompt_tokens > MAX_TASK_TOKENS:
        raise InputError(f"The prompts of one batch may have {MAX_TASK_TOKENS} tokens at most.")
    return bundle
