"""Judges what has been measured, and draws the consequences for the volunteers behind it."""

import logging
import math
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np

from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.rollouts.trainer.audit.margins import sensitivity
from pulse_p2p.rollouts.trainer.audit.measuring import Measured
from pulse_p2p.rollouts.trainer.audit.reader import Sample
from pulse_p2p.rollouts.trainer.audit.record import Doubt, settle
from pulse_p2p.rollouts.trainer.audit.suspicion import WITH_EXPERTS, Fault, Reading, Scores, Thresholds, judge
from pulse_p2p.rollouts.trainer.members import Members

log = logging.getLogger(__name__)

MARGIN_BOUNDS = (0.0, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, math.inf)  # of the histogram


class Turn(NamedTuple):
    """Tokens of one rollout that one volunteer drew in a row."""

    peer: str
    first: Reading
    second: Reading | None  # in the other precision
    versions: np.ndarray  # of each token
    end: int  # counted from the start of the prompt
    is_followed: bool  # each of its log-probabilities was read with the experts that gave it


def turns_of(sample: Sample, first: list[Measured], second: list[Measured] | None = None) -> list[Turn]:
    def joined(measures: list[Measured], numbers: list[int]) -> Reading:
        reading = Reading.joined([measures[n].reading for n in numbers])
        return reading._replace(margins=reading.margins / sensitivity(sample.row.sampling))

    turns, ends = [], [*(each.stretch.start for each in first[1:]), len(sample.whole.drawn)]
    for peer, group in groupby(range(len(first)), lambda n: first[n].stretch.peer):
        own = list(group)
        versions = np.repeat(
            [first[n].stretch.version for n in own], [len(first[n].reading.gaps) for n in own]
        )
        other, end = joined(second, own) if second else None, len(sample.row.prompt) + ends[own[-1]]
        reading = joined(first, own)  # a prompt's log-probabilities come from a pass with other experts
        turns.append(
            Turn(peer, reading, other, versions, end, reading.is_followed and not sample.whole.prompt)
        )
    return turns


class Verdicts:
    """For one thread, but for `thresholds` and `histogram`."""

    def __init__(self, members: Members, tolerance: float | None, margin: float | None) -> None:
        self.doubted = 0  # rollouts
        self._members, self._tolerance, self._margin = members, tolerance, margin
        self.thresholds = self._tight = self._adjusted(Thresholds())  # scores are kept against the first

    def suit(self, info: VersionInfo) -> None:
        self.thresholds = self._adjusted(WITH_EXPERTS) if ModelConfig.of(info).has_experts else self._tight

    def histogram(self) -> tuple[dict[float, float], float]:
        """Of the margins of volunteers that are not banned: the count within each bound, and their sum."""
        found = [each.record for each in self._members.standings() if each.record.bins and not each.banned]
        counts = {
            bound: sum(each.bins.get(n, 0.0) for each in found) for n, bound in enumerate(MARGIN_BOUNDS)
        }
        return counts, math.fsum(each.total for each in found)

    def is_clean(self, turns: list[Turn]) -> bool:
        """Whether it would pass. Nothing is recorded."""
        return not any(isinstance(self._judge(turn), Fault) for turn in turns)

    def conclude(self, sample: Sample, turns: list[Turn], doubts: list[Doubt]) -> bool:
        """Whether it has passed. If not, that is added to `doubts`."""
        for turn in turns:
            record = self._members.get(turn.peer).record
            margins = turn.first.margins[np.isfinite(turn.first.margins)]
            for place, count in enumerate(np.bincount(np.searchsorted(MARGIN_BOUNDS, margins)).tolist()):
                record.bins[place] = record.bins.get(place, 0) + count
            record.total += float(margins.sum())
            if isinstance(found := self._judge(turn), Fault):  # what others drew after it says nothing
                self._doubt(sample, turn, found, doubts)
                return False
            record.passed(sample.row, found, min(len(turn.versions), len(sample.whole.drawn)), turn.end)
        peers = {turn.peer for turn in turns}
        for peer in peers:
            self._members.count(peer, audits=1)
        self._weigh(settle(doubts, peers, {self._members.get(peer).record.engine for peer in peers}))
        return True

    def _judge(self, turn: Turn) -> Scores | Fault:
        limits, before = self._tight if turn.is_followed else self.thresholds, self._members.get(turn.peer)
        found = judge(before.record.scores.moved(self.thresholds, limits), limits, turn.first, turn.second)
        return found if isinstance(found, Fault) else found.moved(limits, self.thresholds)

    def _doubt(self, sample: Sample, turn: Turn, fault: Fault, doubts: list[Doubt]) -> None:
        standing, reason = self._members.get(turn.peer), f"{fault.kind} {turn.versions[fault.place]}"
        fault = fault._replace(place=turn.end - len(turn.versions) + fault.place)
        doubts.append((record := standing.record).failed(turn.peer, sample.row, fault, reason))
        self.doubted += 1
        if record.failures.bit_count() == 1:  # ever more rarely
            level = logging.WARNING if fault.is_plain or record.failures > 1 else logging.INFO
            log.log(level, "A rollout of %s (%s) is drawn again: %s.", standing.name, standing.id, reason)
        others = [each for each in doubts if each.peer == turn.peer or not self._members.is_banned(each.peer)]
        self._weigh(record.settle_alone(others))

    def _weigh(self, evidence: list[Doubt]) -> None:
        for doubt in evidence:
            if self._members.get(doubt.peer).record.is_proved():
                self._members.ban(doubt.peer, doubt.reason)

    def _adjusted(self, found: Thresholds) -> Thresholds:
        tolerance, margin = self._tolerance or found.gap_allowance, self._margin or found.margin_limit
        return replace(found, gap_allowance=tolerance, margin_limit=margin)
