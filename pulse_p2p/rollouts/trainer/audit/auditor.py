"""Keeps rollouts waiting until they have been checked, or need not be. A thread of its own does the reading.

A rollout that is not picked still waits for its volunteer's earlier ones that were. So a cheat gets no more
past the audit than lies between two picks, however far behind the audit is.
"""

import atexit
import enum
import secrets
import threading
import time
from collections import Counter
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from pulse_p2p.errors import Closed, EngineError
from pulse_p2p.records.work import Part, Row
from pulse_p2p.rollouts.trainer.audit.picking import Picker
from pulse_p2p.rollouts.trainer.audit.reader import Reader, Sample
from pulse_p2p.rollouts.trainer.audit.record import Doubt
from pulse_p2p.rollouts.trainer.audit.room import Rooms
from pulse_p2p.rollouts.trainer.audit.verdicts import Turn, Verdicts, turns_of
from pulse_p2p.rollouts.trainer.members import Members
from pulse_p2p.rollouts.trainer.scheduling.drafts import Draft
from pulse_p2p.text import plain
from pulse_p2p.weights.history import History
from pulse_p2p.weights.replica import Forgotten

_AT_ONCE = 32  # rollouts in one pass, all of which wait for its end


class Audit(NamedTuple):
    """The user's choices."""

    share: float | None = None
    tolerance: float | None = None
    margin: float | None = None
    device: torch.device | None = None
    dtype: torch.dtype | None = None


class Finding(enum.Enum):
    REPLAYED = enum.auto()  # all of it, with the weights that it names
    PASSED = enum.auto()  # such checks as all of it could be given
    TRUSTED = enum.auto()  # on its volunteers' record; at most its start was checked
    DOUBTED = enum.auto()
    UNPROVED = enum.auto()  # its version is gone, or its volunteer is banned; it is to be drawn again


@dataclass(eq=False)
class _Case:
    row: Row
    draft: Draft
    doubts: list[Doubt]
    peers: set[str]
    is_suspect: bool  # whoever drew it
    finding: Future[Finding] = field(default_factory=Future)
    picked: int | None = None  # tokens, once its volunteers have been found to be past probation


class Auditor:
    """For any thread."""

    def __init__(self, audit: Audit, history: History, members: Members) -> None:
        self.history, self.rooms = history, Rooms(audit.device)
        self.verdicts = Verdicts(members, audit.tolerance, audit.margin)
        self._members, self._reader = members, Reader(history, self.rooms, audit.dtype)
        self._picker = Picker(audit.share, secrets.SystemRandom())
        self._cases: dict[_Case, None] = {}
        self._open = Counter[str]()  # cases of each volunteer
        self._lock, self._is_closed = threading.Condition(), False
        self._thread = threading.Thread(target=self._run, name="pulse-auditor", daemon=True)
        self._thread.start()
        atexit.register(self.close)  # torch aborts the process if Python ends under it

    def is_watched(self, peer: str) -> bool:
        """Whether all that it sends is checked."""
        record = self._members.get(peer).record
        return record.is_new or record.scores.is_high(self.verdicts.thresholds)

    def check(self, row: Row, draft: Draft, doubts: list[Doubt]) -> Future[Finding]:
        """`doubts` are of earlier draws of this rollout. It is added to if this one fails too."""
        peers = {stretch.peer for stretch in draft.stretches}
        case = _Case(row, draft, doubts, peers, bool(doubts) or draft.is_outlandish)
        with self._lock:
            if self._is_closed:
                raise Closed("The publisher has been closed.")
            if self._wanted(case) or any(self._open[peer] for peer in case.peers):
                self._cases[case] = None
                self._open.update(case.peers)
                self._lock.notify()
            else:
                case.finding.set_result(Finding.TRUSTED)
        return case.finding

    def close(self) -> None:
        atexit.unregister(self.close)
        with self._lock:
            self._is_closed = True
            self._lock.notify()
        self._thread.join()
        for case in list(self._cases):
            self._end(case, Closed("The publisher has been closed."))

    def _wanted(self, case: _Case) -> int:
        """The tokens of it that are to be checked, as things stand."""
        if case.is_suspect or any(map(self.is_watched, case.peers)):
            return case.draft.count
        if case.picked is None:
            records = [self._members.get(peer).record for peer in case.peers]
            case.picked = self._picker.pick(records, case.draft.count)
            self._picker.waiting += case.picked and len(case.row.prompt) + case.picked
        return case.picked

    def _end(self, case: _Case, outcome: Finding | Exception) -> None:
        with self._lock:
            if self._cases.pop(case, self) is self:
                return
            self._open.subtract(case.peers)
            self._picker.waiting -= len(case.row.prompt) + case.picked if case.picked else 0
        with suppress(InvalidStateError):  # its request has been given up
            if isinstance(outcome, Finding):
                case.finding.set_result(outcome)
            else:
                case.finding.set_exception(outcome)

    def _run(self) -> None:
        with suppress(Closed):
            while due := self._next():
                self._attempt(due)

    def _attempt(self, due: dict[_Case, int]) -> None:
        began = time.monotonic()
        try:
            self._picker.timed(self._pass(due), time.monotonic() - began)
        except Forgotten:  # a version has gone meanwhile, so the nearest is read instead
            time.sleep(0.05)
        except Exception as error:  # noqa: BLE001 - it goes to the request, whatever a model has raised
            self._go_on()
            for case, tokens in due.items():
                if len(due) == 1:
                    self._end(case, self._unreadable(case, error))
                elif case in self._cases:  # so that only the request which is at fault fails
                    self._attempt({case: tokens})

    def _next(self) -> dict[_Case, int]:
        """Lets go of those that wait for nothing. Volunteers take turns, so none can hold the others up."""
        with self._lock:
            while not self._is_closed:
                turns, due = Counter[str](), list[tuple[int, _Case, int]]()
                for case in list(self._cases):
                    if case.finding.cancelled() or any(map(self._members.is_banned, case.peers)):
                        self._end(case, Finding.UNPROVED)
                    elif tokens := self._wanted(case):
                        turns.update(case.peers)
                        due.append((max(turns[peer] for peer in case.peers), case, tokens))
                    elif not any(turns[peer] for peer in case.peers):
                        self._end(case, Finding.TRUSTED)
                if due:
                    due.sort(key=lambda each: each[0])
                    return {case: tokens for _, case, tokens in due[:_AT_ONCE]}
                self._open.clear()
                self._lock.wait()
        return {}

    def _pass(self, due: dict[_Case, int]) -> int:
        """Returns the tokens that it has read."""
        info, oldest = self.history.reach()
        self.verdicts.suit(info)
        samples = {}
        for case, tokens in due.items():
            if case.draft.stretches[0].version >= self.history.first_alike:
                samples[case] = _sample(case, tokens, oldest)
            else:
                self._end(case, Finding.PASSED if self._are_approved(case) else Finding.UNPROVED)
        if not samples:
            return 0
        firsts, dtype = self._reader.read(info, list(samples.values()), self._go_on)
        doubtful = {}
        for (case, sample), first in zip(samples.items(), firsts, strict=False):
            if self.verdicts.is_clean(turns := turns_of(sample, first)):
                self._conclude(case, sample, turns)
            else:
                doubtful[case] = first
        while doubtful:
            seconds, _ = self._reader.read(info, [samples[case] for case in doubtful], self._go_on, dtype)
            for case, second in zip(list(doubtful), seconds, strict=False):
                self._conclude(case, samples[case], turns_of(samples[case], doubtful.pop(case), second))
        return sum(sample.length for sample in list(samples.values())[: len(firsts)])

    def _conclude(self, case: _Case, sample: Sample, turns: list[Turn]) -> None:
        is_exact = sample.stretches == case.draft.stretches[: len(sample.stretches)]
        if not all(turn.first.is_finite or (turn.second and turn.second.is_finite) for turn in turns):
            self._end(case, self._unreadable(case, OverflowError("the model's logits are not finite")))
        elif not (is_exact or self.verdicts.is_clean(turns)):
            for peer in case.peers:
                self._members.get(peer).record.begin_probation()
            self._end(case, Finding.UNPROVED)
        elif not self.verdicts.conclude(sample, turns, case.doubts):
            self._end(case, Finding.DOUBTED)
        else:
            is_replayed = is_exact and all(stretch.noise for stretch in sample.stretches)
            finding = Finding.REPLAYED if is_replayed else Finding.PASSED
            self._end(case, finding if len(sample.whole.drawn) == case.draft.count else Finding.TRUSTED)

    def _unreadable(self, case: _Case, error: Exception) -> Finding | Exception:
        if self._are_approved(case):
            return Finding.PASSED
        return EngineError(
            f"The audit cannot read this model: {plain(repr(error), 300)}. Try another --audit-device,"
            " approve the volunteers that you trust and give --approve, or give --audit 0."
        )

    def _are_approved(self, case: _Case) -> bool:
        return all(self._members.get(peer).approved for peer in case.peers)

    def _go_on(self) -> None:
        if self._is_closed:
            raise Closed


def _sample(case: _Case, tokens: int, oldest: int) -> Sample:
    """A version that is gone is read as the oldest that is left, which in training is nearly the same."""
    whole = case.draft.part()
    stretches = [s._replace(version=max(s.version, oldest)) for s in case.draft.stretches if s.start < tokens]
    return Sample(
        case.row, Part(0, whole.drawn[:tokens], prompt=whole.prompt, experts=whole.experts), stretches
    )
