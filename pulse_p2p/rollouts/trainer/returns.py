"""Checks what volunteers have drawn, makes rollouts of it, and remembers whose each one was."""

import asyncio
import itertools
import threading
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

from pulse_p2p.errors import Malformed
from pulse_p2p.limits import RECALLED_ROLLOUTS
from pulse_p2p.records.work import Row
from pulse_p2p.rollouts.rollout import Rollout
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.text.transcript import Narrator
from pulse_p2p.rollouts.trainer.audit.auditor import Auditor
from pulse_p2p.rollouts.trainer.audit.suspicion import Caught
from pulse_p2p.rollouts.trainer.members import Members
from pulse_p2p.rollouts.trainer.past_versions import Past
from pulse_p2p.rollouts.trainer.scheduling.drafts import Draft
from pulse_p2p.rollouts.volunteer.runner import Counts


class Returns:
    def __init__(self, members: Members, auditor: Auditor | None, counts: Counts) -> None:
        self._members, self._auditor, self._counts = members, auditor, counts
        self._auditing = ThreadPoolExecutor(1, "pulse-auditor")
        self._ids = itertools.count(time.time_ns() // 1000)  # above those of any earlier start
        self._returned: deque[tuple[int, tuple[str, ...]]] = deque(maxlen=RECALLED_ROLLOUTS)
        self._lock = threading.Lock()

    def new_id(self) -> int:
        return next(self._ids)

    async def read(self, id: int, row: Row, draft: Draft, language: Language, manifest: Past) -> Rollout:
        """`manifest` is of its first token. Raises `Caught`."""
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
                {
                    "start": stint.start,
                    "volunteer": stint.peer,
                    "signature": (stint.receipt or b"").hex() or None,
                }
                for stint in draft.stints
            ],
        )
        for stint, is_right in zip(draft.stints, rollout.check_signatures(), strict=True):
            if stint.receipt is not None and not is_right:
                raise Caught(stint.peer, "a rollout is not signed by the volunteer's key")
        if self._auditor and self._auditor.wants(draft):
            audited = await asyncio.wrap_future(self._auditing.submit(self._auditor.check, row, draft))
            return replace(rollout, audited=audited)
        return rollout

    def accept(self, rollouts: Iterable[Rollout], head: int) -> bool:
        """Unless any volunteer behind them has been banned. A later ban then names these."""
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

    def drawn_by(self, peer: str) -> list[int]:
        with self._lock:
            returned = list(self._returned)
        return [id for id, peers in returned if peer in peers]

    def close(self) -> None:
        self._auditing.shutdown(cancel_futures=True)
