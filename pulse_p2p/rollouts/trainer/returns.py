"""Checks what volunteers have drawn, makes rollouts of it, and remembers whose each one was.

Text is made here from token ids, so no volunteer can send text that its log-probabilities do not stand for.
"""

import asyncio
import itertools
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

from pulse_p2p.errors import EngineError, Malformed
from pulse_p2p.limits import RECALLED_ROLLOUTS
from pulse_p2p.records.work import Row
from pulse_p2p.rollouts.counts import Counts
from pulse_p2p.rollouts.request import Started, Token
from pulse_p2p.rollouts.rollout import Rollout
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.text.transcript import Narrator
from pulse_p2p.rollouts.trainer.audit.auditor import Auditor
from pulse_p2p.rollouts.trainer.audit.suspicion import Caught
from pulse_p2p.rollouts.trainer.members import Members
from pulse_p2p.rollouts.trainer.past_versions import PastVersions
from pulse_p2p.rollouts.trainer.pending import PendingRequest
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle
from pulse_p2p.rollouts.trainer.scheduling.outputs import Answer, More


class Returns:
    def __init__(
        self, members: Members, auditor: Auditor | None, counts: Counts, versions: PastVersions
    ) -> None:
        self.versions = versions
        self._members, self._auditor, self._counts = members, auditor, counts
        self._auditing = ThreadPoolExecutor(1, "pulse-auditor")
        self._ids = itertools.count(time.time_ns() // 1000)  # above those of any earlier start
        self._returned: deque[tuple[int, tuple[str, ...]]] = deque(maxlen=RECALLED_ROLLOUTS)
        self._lock = threading.Lock()

    async def finish(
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
        while len(done) < len(bundles) or not self._accept((r for _, some in done.values() for r in some)):
            if len(done) == len(bundles):
                for place, (earlier, _) in list(done.items()):
                    if any(map(self._members.is_banned, earlier.bundle.peers)):
                        again(done.pop(place)[0].bundle)
                continue
            answer = await pending.next()
            assert isinstance(answer, Answer)
            bundle = answer.bundle
            try:
                rollouts = [
                    await self._read(next(self._ids), bundle, n, language) for n in range(len(bundle.rows))
                ]
                done[places[bundle]] = answer, rollouts
            except Caught as caught:
                self._members.ban(caught.peer, caught.reason)
                again(bundle)
        return [
            (answer, [replace(each, superseded=self.versions.is_superseded(each.line)) for each in rollouts])
            for _, (answer, rollouts) in sorted(done.items())
        ]

    async def stream(
        self, bundle: Bundle, language: Language, pending: PendingRequest
    ) -> AsyncIterator[Started | Token]:
        narrators, peer, oldest = [Narrator(language, row) for row in bundle.rows], None, 0
        ids = [next(self._ids) for _ in bundle.rows]
        pending.add([bundle])
        while not all(narrator.reason for narrator in narrators):
            more = await pending.next()
            assert isinstance(more, More), "each row's last token ends its narrator, or is caught below"
            if more.peer != peer:
                peer, oldest = more.peer, oldest or more.part.version
                yield self.started(oldest, peer, language, list(bundle.rows), ids)
            narrator = narrators[more.place]
            tokens = list(narrator.tell(more.place, more.part, itertools.repeat(more.part.version)))
            try:
                if more.part.last != bool(narrator.reason):
                    raise Caught(more.peer, "a result ends in the wrong place")
                if more.part.last:  # its last token waits for the checks, so no client takes a lie for whole
                    rollout = await self._read(ids[more.place], bundle, more.place, language)
                    if not self._accept([rollout]):
                        raise EngineError("A volunteer behind this reply has been banned.")
            except Caught as caught:
                self._members.ban(caught.peer, caught.reason)
                raise EngineError(
                    f"The volunteer behind this reply was set aside: {caught.reason}."
                ) from None
            for token in tokens:
                yield token

    def started(
        self, version: int, peer: str, language: Language, rows: list[Row], ids: list[int]
    ) -> Started:
        manifest = self.versions[version]
        more = {
            "policy_step": manifest.step,
            "policy_line": manifest.line,
            "superseded": self.versions.is_superseded(manifest.line),
            "volunteer": peer,
        }
        return Started(version, language, rows, more, ids)

    def drawn_by(self, peer: str) -> list[int]:
        with self._lock:
            returned = list(self._returned)
        return [id for id, peers in returned if peer in peers]

    def close(self) -> None:
        self._auditing.shutdown(cancel_futures=True)

    async def _read(self, id: int, bundle: Bundle, place: int, language: Language) -> Rollout:
        """Raises `Caught`."""
        row, draft = bundle.rows[place], bundle.drafts[place]
        manifest = self.versions[draft.stretches[0].version]
        part, narrator = draft.part(), Narrator(language, row)
        try:
            text = narrator.read(part.tokens)
        except Malformed as error:
            raise Caught(draft.peer_at(narrator.count - 1), str(error)) from None
        rollout = Rollout(
            text,
            list(row.prompt),
            part.tokens,
            part.logprobs,
            str(narrator.reason),
            manifest.version,
            manifest.step,
            manifest.line,
            volunteer=draft.stretches[-1].peer,
            superseded=False,
            audited=False,
            token_versions=draft.versions(),
            id=id,
            seed=row.seed,
            sampling=asdict(row.sampling) | {"cache_salt": row.sampling.cache_salt.hex()},
            stretches=[
                {
                    "start": s.start,
                    "volunteer": s.peer,
                    "version": s.version,
                    "reread": s.reread,
                    "noise": s.noise,
                }
                for s in draft.stretches
            ],
            signatures=[
                {"start": stint.start, "volunteer": stint.peer, "signature": stint.receipt.hex()}
                for stint in draft.stints
            ],
        )
        for stint, is_right in zip(draft.stints, rollout.check_signatures(), strict=True):
            if not is_right:
                raise Caught(stint.peer, "a rollout is not signed by the volunteer's key")
        if self._auditor and self._auditor.wants(draft):
            audited = await asyncio.wrap_future(self._auditing.submit(self._auditor.check, row, draft))
            return replace(rollout, audited=audited)
        return rollout

    def _accept(self, rollouts: Iterable[Rollout]) -> bool:
        """Unless any volunteer behind them has been banned. A later ban then names these."""
        head = self.versions.head
        drawn = [(rollout, rollout.tokens_by_volunteer()) for rollout in rollouts]
        with self._lock:
            if any(self._members.is_banned(peer) for _, counts in drawn for peer in counts):
                return False
            self._returned.extend((rollout.id, tuple(counts)) for rollout, counts in drawn)
            self._counts.tokens += sum(len(rollout.token_ids) for rollout, _ in drawn)
            self._counts.rollouts += len(drawn)
            self._counts.behind += sum(max(head - rollout.version, 0) for rollout, _ in drawn)
        for rollout, counts in drawn:
            for peer, tokens in counts.items():
                self._members.count(peer, tokens=tokens, rollouts=peer == rollout.volunteer)
        return True
