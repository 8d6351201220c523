"""Turns the trainer's requests into bundles for volunteers, and what they send back into rollouts.

Text is made here from token ids, so no volunteer can send text that its log-probabilities do not stand for.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from pulse_p2p.errors import EngineError, InputError, Malformed, PeerError, WaitTimeout
from pulse_p2p.limits import MAX_TASK_TOKENS
from pulse_p2p.net.loop import Background, NetworkThread
from pulse_p2p.records.keys import SigningKey
from pulse_p2p.records.ledger import Ledger
from pulse_p2p.records.manifest import Credentials, Manifest
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Part, Row, derive_seed
from pulse_p2p.rollouts.auditor import Auditor
from pulse_p2p.rollouts.dispatcher import Dispatcher
from pulse_p2p.rollouts.interface import Rollout, VolunteerInfo
from pulse_p2p.rollouts.language import Language
from pulse_p2p.rollouts.pending import PendingRequest
from pulse_p2p.rollouts.requests import Request, Started, Token
from pulse_p2p.rollouts.scheduling.bundles import Bundle, Versions
from pulse_p2p.rollouts.scheduling.scheduler import Answer, Scheduler
from pulse_p2p.rollouts.transcript import Narrator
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
        auditor: Auditor | None,
    ) -> None:
        self.name = plain(credentials.verify(credentials.swarm)[0].name)
        self.promised = 0  # the version that the last step handed to `publish` becomes
        self.floor = 0  # the first version since training last started or went back; none before it is stale
        self._node, self._ledger, self._last, self._auditor = node, ledger, last, auditor
        self.dispatcher = Dispatcher(Scheduler(self._versions), credentials, key)
        self._auditing = ThreadPoolExecutor(1, "pulse-auditor")
        self._background = Background("pulse-gateway")
        self._said: dict[str, float] = {}

    @property
    def version(self) -> int:
        return info.version if (info := self._last()) else 0

    def volunteers(self) -> list[VolunteerInfo]:
        return self._node.read(
            lambda: [
                VolunteerInfo(
                    w.id, w.name, w.connected, w.version, w.tokens_per_second, w.rollouts, w.set_aside
                )
                for w in self.dispatcher.scheduler.workers.values()
            ]
        )

    def settle(self, request: Request) -> Request:
        """Without a bound, a request wants the last step that was published before it."""
        is_bound = request.min_version is not None or request.max_staleness is not None
        return request if is_bound else replace(request, min_version=max(self.version, self.promised))

    async def _rollouts(
        self, request: Request, batch_size: int | None, timeout: float | None
    ) -> list[Rollout]:
        with PendingRequest(self._node, self.dispatcher, timeout, self._said) as pending:
            language, rows = await self._rows(request, pending)
            size = batch_size or 1
            bundles = [
                _bundle(rows[start : start + size], language, request, alone=batch_size is not None)
                for start in range(0, len(rows), size)
            ]
            return [
                rollout
                for _, rollouts in await self._finish(bundles, language, pending)
                for rollout in rollouts
            ]

    async def answer(self, request: Request, timeout: float | None) -> AsyncGenerator[Started | Token, None]:
        """A reply names one version, so all of its choices make one bundle."""
        with PendingRequest(self._node, self.dispatcher, timeout, self._said) as pending:
            language, rows = await self._rows(request, pending)
            bundle = _bundle(rows, language, request, streamed=request.stream)
            if request.stream:
                async for item in self._stream(bundle, language, pending):
                    yield item
                return
            ((answer, _),) = await self._finish([bundle], language, pending)
        yield self._started(answer, rows)
        for part in answer.parts:
            for token in Narrator(language, rows[part.row]).tell(part.row, part):
                yield token
            await asyncio.sleep(0)

    def submit(
        self, request: Request, batch_size: int | None, timeout: float | None
    ) -> Future[list[Rollout]]:
        return self._background.submit(self._rollouts(self.settle(request), batch_size, timeout))

    def close(self) -> None:
        """After the node has closed, which ends every request."""
        self._background.close()
        self._auditing.shutdown(cancel_futures=True)

    def _versions(self) -> Versions:
        head = self.version
        return Versions(
            head, max(head, self.promised), lambda version: self._ledger.get(version) is not None, self.floor
        )

    async def _rows(self, request: Request, pending: PendingRequest) -> tuple[Language, list[Row]]:
        # The step that is waited for may bring another tokenizer.
        needed = max(min(request.min_version or 0, self.promised), 1)
        await pending.until(lambda: self.version >= needed, f"version {needed} has not been published")
        info = self._last()
        assert info is not None

        def make() -> tuple[Language, list[Row]]:
            return (language := Language.of(info)), language.rows(request)

        return await asyncio.to_thread(make)

    async def _finish(
        self, bundles: list[Bundle], language: Language, pending: PendingRequest
    ) -> list[tuple[Answer, list[Rollout]]]:
        """When a volunteer is set aside, whatever it has added to this request is made again."""
        places = {bundle: place for place, bundle in enumerate(bundles)}
        done: dict[int, tuple[Answer, list[Rollout]]] = {}

        def again(answer: Answer) -> None:
            places[bundle := replace(answer.bundle, copies=[], failed_on=[])] = places[answer.bundle]
            pending.add([bundle])

        pending.add(bundles)
        while len(done) < len(bundles):
            answer = await pending.next()
            try:
                done[places[answer.bundle]] = answer, await self._read(answer, language)
            except PeerError as error:
                self._set_aside(answer.peer, error)
                again(answer)
            if len(done) == len(bundles):
                aside = {each.id for each in self.volunteers() if each.set_aside}
                for place in [place for place, (earlier, _) in done.items() if earlier.peer in aside]:
                    again(done.pop(place)[0])
        line = self._manifest(self.version).line
        return [
            (answer, [replace(rollout, superseded=rollout.line != line) for rollout in rollouts])
            for _, (answer, rollouts) in sorted(done.items())
        ]

    async def _read(self, answer: Answer, language: Language) -> list[Rollout]:
        manifest, rollouts = self._manifest(answer.version), []
        for row, part in zip(answer.bundle.rows, answer.parts, strict=True):
            text = (narrator := Narrator(language, row)).read(part.tokens)
            rollout = Rollout(
                text,
                list(row.prompt),
                part.tokens,
                part.logprobs,
                str(narrator.reason),
                answer.version,
                manifest.step,
                manifest.line,
                superseded=False,
                volunteer=answer.peer,
                audited=await self._audit(answer, row, part),
            )
            rollouts.append(rollout)
        return rollouts

    async def _stream(
        self, bundle: Bundle, language: Language, pending: PendingRequest
    ) -> AsyncIterator[Started | Token]:
        """If its volunteer is lost, another on the same version carries on from the last token."""
        rows, choices = bundle.rows, list(range(len(bundle.rows)))
        narrators, sent = [Narrator(language, row) for row in rows], [Part(n) for n in choices]
        pending.add([bundle])
        answer = await pending.next()
        yield self._started(answer, list(rows))
        while True:
            try:
                for part in answer.parts:
                    choice = choices[part.row]
                    for token in narrators[choice].tell(choice, part):
                        sent[choice].extend(Part(choice, [token.id], [token.logprob]))
                        yield token
                    if part.last and not narrators[choice].reason:
                        raise Malformed("a result ends in the wrong place")
                for part in (part for part in answer.parts if part.last):
                    row, whole = bundle.rows[part.row], sent[choices[part.row]]
                    first = len(row.prompt) - len(rows[whole.row].prompt)
                    await self._audit(answer, row, Part(0, whole.tokens[first:], whole.logprobs[first:]))
            except PeerError as error:
                self._set_aside(answer.peer, error)
                raise EngineError(f"The volunteer behind this reply was set aside: {error}.") from None
            if all(narrator.reason for narrator in narrators):
                return
            if answer.over:
                choices = [choice for choice in choices if not narrators[choice].reason]
                rest = tuple(_rest(rows[choice], sent[choice].tokens) for choice in choices)
                pending.add(
                    [bundle := Bundle(rest, bundle.vocabulary, answer.version, streamed=True, pinned=True)]
                )
            peer, answer = answer.peer, await pending.next()
            if answer.peer != peer:
                yield self._started(answer, list(rows))

    async def _audit(self, answer: Answer, row: Row, part: Part) -> bool:
        if self._auditor is None or not part.tokens:
            return False
        arguments = answer.peer, answer.version, row, part
        return await asyncio.wrap_future(self._auditing.submit(self._auditor.check, *arguments))

    def _set_aside(self, peer: str, error: PeerError) -> None:
        self._node.post(lambda: self.dispatcher.set_aside(peer, str(error)))

    def _manifest(self, version: int) -> Manifest:
        if (last := self._last()) and last.version == version:
            return last.manifest
        announcement = self._node.read(lambda: self._ledger.get(version))
        if announcement is None:
            raise WaitTimeout(f"Version {version} has been forgotten while this request waited.")
        return announcement.manifest

    def _started(self, answer: Answer, rows: list[Row]) -> Started:
        manifest = self._manifest(answer.version)
        more = {
            "policy_step": manifest.step,
            "policy_line": manifest.line,
            "superseded": manifest.line != self._manifest(self.version).line,
            "volunteer": answer.peer,
        }
        return Started(answer.version, [list(row.prompt) for row in rows], more)


def _bundle(
    rows: list[Row], language: Language, request: Request, *, alone: bool = False, streamed: bool = False
) -> Bundle:
    bundle = Bundle(
        tuple(rows), language.vocabulary, request.min_version or 0, request.max_staleness, alone, streamed
    )
    if bundle.prompt_tokens > MAX_TASK_TOKENS:
        raise InputError(f"The prompts of one batch may have {MAX_TASK_TOKENS} tokens at most.")
    return bundle


def _rest(row: Row, tokens: list[int]) -> Row:
    if not tokens:
        return row
    sampling = replace(row.sampling, max_tokens=row.sampling.max_tokens - len(tokens), continues=True)
    return Row((*row.prompt, *tokens), derive_seed(row.seed, len(tokens)), sampling)
