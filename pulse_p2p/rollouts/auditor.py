"""Recomputes a sample of the log-probabilities that volunteers report."""

import secrets
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pulse_p2p.engines.hf_decoder import logits_along
from pulse_p2p.engines.sampling import log_probabilities
from pulse_p2p.errors import InputError, Untrusted
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Part, Row
from pulse_p2p.rollouts.suspicion import DEFAULT_TOLERANCE, Suspicion
from pulse_p2p.weights.history import History


@dataclass(frozen=True)
class Audit:
    share: float
    tolerance: float
    device: torch.device

    @classmethod
    def of(cls, share: Any, tolerance: Any, device: Any) -> "Audit | None":
        tolerance = DEFAULT_TOLERANCE if tolerance is None else tolerance
        if not isinstance(share, int | float) or not 0 <= share <= 1:
            raise InputError(f"The share of rollouts to audit must be from 0 to 1, not {share!r}.")
        if not isinstance(tolerance, int | float) or not 0 < tolerance < 1:
            raise InputError(f"The audit's tolerance must be above 0 and below 1, not {tolerance!r}.")
        if not share:
            return None
        from pulse_p2p.engines.hf import choose_device

        return cls(share, tolerance, choose_device(str(device or "cpu"), "--audit-device"))


def gaps(model: Any, row: Row, part: Part) -> list[float]:
    """How far each log-probability of a whole rollout is from the model's, at temperature 1."""
    with torch.inference_mode():
        own = log_probabilities(logits_along(model, row.prompt, part.tokens), row.sampling)
        own = own.gather(1, torch.tensor(part.tokens, device=own.device)[:, None])[:, 0].cpu()
    # Dividing by a low temperature magnifies rounding too.
    scale = min(row.sampling.temperature or 1, 1) if row.sampling.scale_logprobs else 1
    return ((torch.tensor(part.logprobs) - own) * scale).tolist()


class Auditor:
    """Has a model of its own, since the trainer's has moved on, and is not what was published."""

    def __init__(self, audit: Audit, history: History, last: Callable[[], VersionInfo | None]) -> None:
        self._audit, self._history, self._last = audit, history, last
        self._suspicions: dict[str, Suspicion] = defaultdict(partial(Suspicion, audit.tolerance))
        self._random = secrets.SystemRandom()
        self._loaded: Any = None
        self._version, self._recipe = 0, object()

    def check(self, peer: str, version: int, row: Row, part: Part) -> bool:
        """Whether it was audited. Raises `Untrusted` once the peer is shown wrong. For one thread."""
        suspicion = self._suspicions[peer]
        is_chosen = suspicion.is_watched or self._random.random() < self._audit.share
        is_audited = is_chosen and not suspicion.is_proved and self._move_to(version)
        if is_audited:
            suspicion.add(gaps(self._loaded.model, row, part))
        if suspicion.is_proved:
            raise Untrusted(f"its log-probabilities are not those of version {version}")
        return is_audited

    def _move_to(self, version: int) -> bool:
        from pulse_p2p.engines.hf_loading import load, recipe, targets_in

        if version == self._version:
            return True
        with self._history.lock:
            info, read = self._last(), partial(self._history.tensor, version)
            if info is None or not (version == info.version or self._history.reaches(version)):
                return False
            self._version = 0
            if self._recipe == recipe(info) and self._loaded and self._loaded.sparse:
                for name, tensor in targets_in(self._loaded.model, info.layout):
                    tensor.copy_(read(name))
            else:
                self._loaded = None
                # With any other dtype, transformers would change the default under the trainer's threads.
                self._loaded = load(info, read, self._audit.device, torch.get_default_dtype())
            self._version, self._recipe = version, recipe(info)
        return True
