"""Picks the rollouts that are recomputed, and judges their volunteers."""

import logging
import math
import secrets
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace

import torch

from pulse_p2p.engines.model_config import ModelConfig
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Row
from pulse_p2p.rollouts.trainer.audit.margins import sensitivity
from pulse_p2p.rollouts.trainer.audit.measuring import measure, prompt_gaps
from pulse_p2p.rollouts.trainer.audit.model_copy import ModelCopy
from pulse_p2p.rollouts.trainer.audit.suspicion import WITH_EXPERTS, Caught, Thresholds
from pulse_p2p.rollouts.trainer.members import Members
from pulse_p2p.rollouts.trainer.scheduling.drafts import Draft
from pulse_p2p.weights.history import History

log = logging.getLogger(__name__)

MARGIN_BOUNDS = (0.0, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0, math.inf)  # of the histogram
_EXPERTS = ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts")


@dataclass(frozen=True)
class Audit:
    share: float
    tolerance: float | None
    margin: float | None
    device: torch.device
    dtype: torch.dtype
    calibration: int  # tokens


class Auditor:
    """`wants` is for any thread, and `check` for one."""

    def __init__(
        self, audit: Audit, history: History, last: Callable[[], VersionInfo | None], members: Members
    ) -> None:
        self.thresholds = Thresholds()
        self._audit, self._last, self._members = audit, last, members
        self._model, self._judged = ModelCopy(history, audit.device, audit.dtype), ""
        self._samples: tuple[list[float], list[float]] | None = ([], []) if audit.calibration else None
        self._random = secrets.SystemRandom()
        members.is_calibrating = bool(audit.calibration)

    def wants(self, draft: Draft) -> bool:
        suspicions = (self._members.get(stretch.peer).suspicion for stretch in draft.stretches)
        is_watched = self._samples is not None or any(each.is_watched(self.thresholds) for each in suspicions)
        return is_watched or self._random.random() < self._audit.share

    def histogram(self) -> tuple[list[float], float]:
        """Of the margins of volunteers that are not banned: the count within each bound, and their sum."""
        found = [
            each.suspicion for each in self._members.standings() if each.suspicion.bins and not each.banned
        ]
        counts = [sum(each.bins.get(n, 0.0) for each in found) for n in range(len(MARGIN_BOUNDS))]
        return counts, math.fsum(each.total for each in found)

    def check(self, row: Row, draft: Draft) -> bool:
        """Whether all of it was audited. Raises `Caught` once a peer is shown wrong."""
        if banned := next(filter(self._members.is_banned, (each.peer for each in draft.stretches)), None):
            raise Caught(banned, "it is banned")
        whole, count = draft.part(), 0
        for found in measure(self._model.at, row, whole, draft.stretches):
            stretch, gaps = found.stretch, found.gaps
            if whole.prompt and not stretch.start:
                gaps = prompt_gaps(self._model.at(stretch.version), row.prompt, whole.prompt) + gaps
            if any(map(math.isnan, gaps + found.margins)):  # the auditor's own logits have overflowed
                continue
            margins = [margin / sensitivity(row.sampling) for margin in found.margins]
            if proved := self._judge(stretch.peer, gaps, margins):
                raise Caught(stretch.peer, f"{proved} {stretch.version}")
            count += len(found.gaps)
        for peer in {stretch.peer for stretch in draft.stretches} if count else ():
            self._members.count(peer, audits=1)
        return count == draft.count

    def _judge(self, peer: str, gaps: list[float], margins: list[float]) -> str | None:
        self._choose_thresholds()
        suspicion = self._members.get(peer).suspicion
        for place in (bisect_left(MARGIN_BOUNDS, margin) for margin in margins):
            suspicion.bins[place] = suspicion.bins.get(place, 0) + 1
        suspicion.total += sum(margins)
        if self._samples is None:
            return suspicion.add(gaps, margins, self.thresholds)
        self._samples[0].extend(gaps)
        self._samples[1].extend(margins)
        if len(self._samples[0]) >= self._audit.calibration:
            found, self._samples = self.thresholds.calibrated(*self._samples), None
            self._members.calibrated(self._judged, astuple(found))
            self._use(found)
            log.info(
                "The audit is calibrated: %s.", ", ".join(f"{k} {v:.3g}" for k, v in vars(found).items())
            )
        return None

    def _choose_thresholds(self) -> None:
        """A calibration holds for one model, read in one precision."""
        info = self._last()
        assert info is not None
        if self._judged != (judged := f"{info.manifest.layout.hash.hex()} {self._audit.dtype}"):
            self._judged, config = judged, ModelConfig.of(info).text
            has_experts = any(getattr(config, name, None) for name in _EXPERTS)
            stored = self._members.calibration(judged)
            self._use(Thresholds(*stored) if stored else WITH_EXPERTS if has_experts else Thresholds())

    def _use(self, found: Thresholds) -> None:
        tolerance, margin = (
            self._audit.tolerance or found.gap_allowance,
            self._audit.margin or found.margin_limit,
        )
        self.thresholds = replace(found, gap_allowance=tolerance, margin_limit=margin)
