"""Sees one request's bundles through the checks, and has those that fail drawn again."""

import asyncio
import itertools
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from pulse_p2p.errors import EngineError
from pulse_p2p.records import figures
from pulse_p2p.records.work import derive_seed
from pulse_p2p.rollouts.request import Started, Token
from pulse_p2p.rollouts.rollout import Rollout
from pulse_p2p.rollouts.text.language import Language
from pulse_p2p.rollouts.text.transcript import Narrator
from pulse_p2p.rollouts.trainer.audit.auditor import Finding
from pulse_p2p.rollouts.trainer.audit.record import Doubt
from pulse_p2p.rollouts.trainer.pending import PendingRequest
from pulse_p2p.rollouts.trainer.returns import Returns
from pulse_p2p.rollouts.trainer.scheduling.bundles import Bundle
from pulse_p2p.rollouts.trainer.scheduling.obstacles import AUDIT_REMEDY
from pulse_p2p.rollouts.trainer.scheduling.outputs import Answer, More

_MOST_FAILURES = 4  # of one rollout by one volunteer, on two seeds


@dataclass(eq=False)
class Wanted:
    """A bundle, over all the times that it is drawn."""

    bundle: Bundle
    ids: list[int]
    doubts: list[list[Doubt]]  # of each row
    rollouts: dict[int, Rollout] = field(default_factory=dict)  # by their rows, once they have passed
    trusted: list[int] = field(default_factory=list)  # those of the rows that were not checked
    peer: str = ""  # that finished it
    returned: list[int] = field(default_factory=list)  # the rows that have been accepted

    def count_returned(self, counts: figures.Counts) -> None:
        """With their times, which are known only now. `Returns.accept` has counted their tokens."""
        seconds = dict(self.bundle.seconds)
        for place in self.returned:
            rollout, self.bundle.drafts[place].is_counted = self.rollouts[place], True
            rollout.seconds.update(figures.by_stage(seconds))
            counts[rollout.volunteer, figures.ROLLOUTS] += 1
        for cause, value in seconds.items():
            counts[figures.NOBODY, cause] += value * len(self.returned)


class Gathering:
    def __init__(
        self, returns: Returns, bundles: list[Bundle], language: Language, pending: PendingRequest
    ) -> None:
        self._returns, self._language, self._pending = returns, language, pending
        self.all = [Wanted(b, returns.ids(len(b.rows)), [[] for _ in b.rows]) for b in bundles]
        self._running = {wanted.bundle: wanted for wanted in self.all}

    async def finish(self) -> list[Wanted]:
        """Until all of it is returned, a ban or a doubt also touches what its volunteer has added before."""
        left = len(self.all)
        with self._open():
            self._pending.add(list(self._running))
            while left:
                if isinstance(news := await self._pending.next(), Answer):
                    (wanted := self._running.pop(news.bundle)).peer = news.peer
                    self._pending.expect(self._check(wanted))
                    continue
                assert isinstance(news, asyncio.Task)
                left -= news.result()
                if not left and not (left := self._look_again()):
                    if self._returns.accept(each for wanted in self.all for each in wanted.rollouts.values()):
                        break
                    left = self._look_again()
            for wanted in self.all:
                wanted.returned += wanted.rollouts
        return self.all

    async def stream(self) -> AsyncGenerator[Started | Token, None]:
        """Of one bundle. From a watched volunteer's first token on, all is held back until it has passed."""
        (wanted,), held, has_begun = self.all, list[More](), False
        narrators = [Narrator(self._language, row) for row in wanted.bundle.rows]
        teller = _Teller(self._returns, self._language, wanted, narrators)
        with self._open():
            self._pending.add([wanted.bundle])
            while not all(narrator.reason for narrator in narrators):
                news = await self._pending.next()
                if isinstance(news, Answer):
                    self._pending.expect(self._check(wanted, may_repeat=not has_begun))
                elif isinstance(news, asyncio.Task):
                    ready, held = held if news.result() else [], []
                    for more in ready:
                        for item in teller.tell(more):
                            yield item
                        await asyncio.sleep(0)
                elif held or any(wanted.doubts) or self._returns.is_watched(news.peer):
                    held.append(news)
                else:
                    has_begun = True
                    if news.part.last:  # its last token waits for the checks, so no lie is taken for whole
                        await self._check(wanted, [news.place], may_repeat=False)
                    for item in teller.tell(news):
                        yield item

    @contextmanager
    def _open(self) -> Iterator[None]:
        for wanted in self.all:
            wanted.bundle.seconds[figures.PUBLISHING] = self._pending.unpublished
        try:
            with self._returns.keeping(self.all[0].bundle):
                yield
        finally:
            counts = figures.counts()
            for wanted in self.all:
                wanted.count_returned(counts)
                if not self._pending.is_open(wanted.bundle):  # the scheduler counts the others
                    wanted.bundle.throw_away(self._loss_of(wanted.bundle, figures.WITHDRAWN), counts)
            self._returns.count(counts)

    def _loss_of(self, bundle: Bundle, otherwise: str) -> str:
        return figures.BANNED if self._returns.why_banned(bundle.peers) else otherwise

    async def _check(
        self, wanted: Wanted, places: list[int] | None = None, *, may_repeat: bool = True
    ) -> bool:
        """Whether these rows have passed; by default, all that have not yet. If not, it is drawn again."""
        bundle, began = wanted.bundle, time.monotonic()
        places = places or [n for n in range(len(bundle.rows)) if n not in wanted.rollouts]
        made = [self._returns.make(wanted.ids[n], bundle, n, self._language) for n in places]
        findings = [Finding.UNPROVED]
        if all(made):
            findings = await asyncio.gather(
                *(self._returns.audit(bundle, n, wanted.doubts[n]) for n in places)
            )
        bundle.seconds[figures.AUDIT] += time.monotonic() - began
        if {Finding.DOUBTED, Finding.UNPROVED}.isdisjoint(findings):
            for place, rollout, finding in zip(places, filter(None, made), findings, strict=True):
                wanted.rollouts[place] = replace(rollout, audited=finding is Finding.REPLAYED)
                wanted.trusted += [place] * (finding is Finding.TRUSTED)
            return True
        if not may_repeat:
            raise EngineError(f"This reply has been withdrawn, since {self._fault_of(wanted)}. Ask again.")
        self._again(wanted)
        return False

    def _look_again(self) -> int:
        """Returns how many bundles are open again."""
        count = 0
        for wanted in self.all:
            peers = wanted.bundle.peers
            if self._returns.why_banned(peers):
                self._again(wanted)
            elif wanted.trusted and any(map(self._returns.is_watched, peers)):
                trusted, wanted.trusted = wanted.trusted, []
                self._pending.expect(self._check(wanted, trusted))
            else:
                continue
            count += 1
        return count

    def _again(self, wanted: Wanted) -> None:
        """On the same seeds, so that failing gains a cheat nothing, until one has failed twice."""
        old, rows, doubted = wanted.bundle, list(wanted.bundle.rows), Counter[str]()
        for place, doubts in enumerate(wanted.doubts):
            doubted |= Counter(doubt.peer for doubt in doubts)
            if 2 in Counter(doubt.peer for doubt in doubts if doubt.seed == rows[place].seed).values():
                rows[place] = replace(rows[place], seed=derive_seed(rows[place].seed))
        bundle = replace(old, rows=tuple(rows), failed_on=(), prefers=None, withheld_by=frozenset())
        bundle.start_again(self._loss_of(old, figures.DOUBTED), lost := figures.counts())
        self._returns.count(lost)
        bundle.min_version = max(old.min_version, self._returns.oldest_version())
        bundle.avoid = bundle.doubted = frozenset(doubted)
        if any(count >= _MOST_FAILURES and self._returns.has_passed(peer) for peer, count in doubted.items()):
            fault = self._fault_of(wanted)
            bundle.refusal = (
                f"No volunteer's rollout of one prompt passes the audit: {fault}. {AUDIT_REMEDY}."
            )
        wanted.bundle, wanted.rollouts, wanted.trusted = bundle, {}, []
        self._running[bundle] = wanted
        self._pending.add([bundle])

    def _fault_of(self, wanted: Wanted) -> str:
        doubted = (doubts[-1].reason for doubts in wanted.doubts if doubts)
        return self._returns.why_banned(wanted.bundle.peers) or next(doubted, "its version cannot be checked")


class _Teller:
    """Turns a stream's parts into what its client is sent."""

    def __init__(
        self, returns: Returns, language: Language, wanted: Wanted, narrators: list[Narrator]
    ) -> None:
        self._returns, self._language, self._wanted, self._narrators = returns, language, wanted, narrators
        self._peer, self._oldest = "", 0

    def tell(self, more: More) -> Iterator[Started | Token]:
        wanted, narrator = self._wanted, self._narrators[more.place]
        if more.peer != self._peer:
            self._peer, self._oldest = more.peer, self._oldest or more.part.version
            rows = list(wanted.bundle.rows)
            yield self._returns.started(self._oldest, more.peer, self._language, rows, wanted.ids)
        tokens = list(narrator.tell(more.place, more.part, itertools.repeat(more.part.version)))
        if more.part.last != bool(narrator.reason):
            self._returns.ban(more.peer, "a result ends in the wrong place")
        is_whole = more.part.last and self._returns.accept([wanted.rollouts[more.place]])
        wanted.returned += [more.place] * is_whole
        if (more.part.last or narrator.reason) and not is_whole:
            reason = self._returns.why_banned(wanted.bundle.peers)
            raise EngineError(f"The volunteer behind this reply was set aside: {reason}.")
        yield from tokens
