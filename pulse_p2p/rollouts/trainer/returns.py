"""Makes rollouts of what volunteers have drawn, has them audited, and remembers whose each one was.

Text is made here from token ids, so no volunteer can send text that its log-probabilities do not stand for.
"""

import asyncio
import base64
import itertools
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict

from pulse_p2p.errors import Malformed
from pulse_p2p.limits import RECALLED_ROLLOUTS
from pulse_p2p.records import figures
from pulse_p2p.records.work import Row
from pulse_p2p.rollouts.counts import Counts
from pulse_p2p.rollouts.request import Started
from pulse_p2p.rollouts.rollout import Rollout
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.text.transcript import Narrator
from pulse_p2p.rollouts.trainer.audit.auditor import Auditor, Finding
from pulse_p2p.rollouts.trainer.audit.record import Doubt
from pulse_p2p.rollouts.trainer.members import Members
from pulse_p2p.rollouts.trainer.past_versions import PastVersions
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle
from pulse_p2p.weights.replica import Forgotten


class Returns:
    def __init__(
        self,
        members: Members,
        auditor: Auditor | None,
        counts: Counts,
        versions: PastVersions,
        count: figures.Count,
    ) -> None:
        self.versions, self.ban, self.count = versions, members.ban, count
        self._members, self._auditor, self._counts = members, auditor, counts
        self._ids = itertools.count(time.time_ns() // 1000)  # above those of any earlier start
        self._returned: deque[tuple[int, tuple[str, ...]]] = deque(maxlen=RECALLED_ROLLOUTS)
        self._lock = threading.Lock()

    def ids(self, count: int) -> list[int]:
        return [next(self._ids) for _ in range(count)]

    def keeping(self, bundle: Bundle) -> AbstractContextManager[None]:
        """The versions that may draw it."""
        stalest = 0 if bundle.max_staleness is None else self.versions.head - bundle.max_staleness
        return (
            self._auditor.history.keeping(max(bundle.min_version, stalest))
            if self._auditor
            else nullcontext()
        )

    def oldest_version(self) -> int:
        """That the audit can still read."""
        with suppress(Forgotten):
            return self._auditor.history.reach()[1] if self._auditor else 0
        return self.versions.head + 1

    async def audit(self, bundle: Bundle, place: int, doubts: list[Doubt]) -> Finding:
        if not self._auditor:
            return Finding.PASSED
        finding = self._auditor.check(bundle.rows[place], bundle.drafts[place], doubts)
        return finding.result() if finding.done() else await asyncio.wrap_future(finding)

    def is_watched(self, peer: str) -> bool:
        return bool(self._auditor and self._auditor.is_watched(peer))

    def has_passed(self, peer: str) -> bool:
        """Any audit at all."""
        return bool(self._members.get(peer).record.longest)

    def why_banned(self, peers: Iterable[str]) -> str | None:
        return next((self._members.get(peer).banned for peer in peers if self._members.is_banned(peer)), None)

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

    def make(self, id: int, bundle: Bundle, place: int, language: Language) -> Rollout | None:
        """None if it is malformed or not signed, for which its volunteer is banned."""
        row, draft = bundle.rows[place], bundle.drafts[place]
        manifest = self.versions[draft.stretches[0].version]
        part, narrator = draft.part(), Narrator(language, row)
        try:
            text = narrator.read(part.tokens)
        except Malformed as error:
            self.ban(draft.peer_at(narrator.count - 1), str(error))
            return None
        mixture = row.sampling.routed_experts
        if mixture and (position := mixture.first_impossible(part.experts)) is not None:
            peer = draft.peer_at(max(position + 1 - len(row.prompt), 0))
            self.ban(peer, "a result has experts that no router can choose")
            return None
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
            packed_experts=base64.b64encode(part.experts).decode(),
        )
        for stint, is_right in zip(draft.stints, rollout.check_signatures(), strict=True):
            if not is_right:
                self.ban(stint.peer, "a rollout is not signed by the volunteer's key")
                return None
        return rollout

    def accept(self, rollouts: Iterable[Rollout]) -> bool:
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
        accepted = figures.counts()
        for rollout, counts in drawn:
            for peer, tokens in counts.items():
                self._members.count(peer, tokens=tokens, rollouts=peer == rollout.volunteer)
                accepted[peer, figures.TOKENS] += tokens
        self.count(accepted)
        return True
