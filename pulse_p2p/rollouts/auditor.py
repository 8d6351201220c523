"""Recomputes a sample of the log-probabilities that volunteers report.

A rollout that spans versions was drawn with a cache that older weights had filled. The audit does the same:
it reads each stretch with that stretch's version, and keeps the cache wherever the volunteer did.
"""

import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pulse_p2p.engines.hf_decoder import Decoder, logits_in_pieces
from pulse_p2p.engines.sampling import log_probabilities
from pulse_p2p.errors import InputError
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Part, Row
from pulse_p2p.rollouts.scheduling.drafts import Draft, Stretch
from pulse_p2p.rollouts.suspicion import DEFAULT_TOLERANCE, Caught, Suspicion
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
    """How far each log-probability is from the model's, at temperature 1, if it read everything itself."""
    with torch.inference_mode():
        return _gaps(torch.cat([*logits_in_pieces(model, row.prompt, part.tokens)]), row, part)


def stretch_gaps(
    model_at: Callable[[int], Any], row: Row, draft: Draft
) -> Iterator[tuple[Stretch, list[float]]]:
    """As `gaps`. It leaves out a stretch whose version `model_at` lacks, and those that kept its cache."""
    whole, spans = draft.part(), draft.spans()
    decoder: Decoder | None = None
    for place, (stretch, stop) in enumerate(spans):
        if not (stretch.reread or decoder) or (model := model_at(stretch.version)) is None:
            decoder = None
            continue
        part = Part(0, whole.tokens[stretch.start : stop], whole.logprobs[stretch.start : stop])
        with torch.inference_mode():
            if decoder and not stretch.reread:
                decoder.model = model
                found = _gaps(
                    torch.cat([*decoder.logits_after_each(whole.tokens[stretch.start - 1 : stop - 1])]),
                    row,
                    part,
                )
            else:
                found, decoder = gaps(model, row.after(whole.tokens[: stretch.start]), part), None
                if place + 1 < len(spans) and not spans[place + 1][0].reread:
                    (decoder := Decoder(model)).start([(*row.prompt, *whole.tokens[: stop - 1])])
        yield stretch, found


def _gaps(logits: torch.Tensor, row: Row, part: Part) -> list[float]:
    own = log_probabilities(logits, row.sampling)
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

    def check(self, row: Row, draft: Draft) -> bool:
        """Whether all of it was audited. Raises `Caught` once a peer is shown wrong. For one thread."""
        is_watched, count = any(self._suspicion(each).is_watched for each in draft.stretches), 0
        if is_watched or self._random.random() < self._audit.share:
            for stretch, found in stretch_gaps(self._model_at, row, draft):
                self._suspicions[stretch.peer].add(found)
                self._suspicion(stretch)
                count += len(found)
        return count == draft.count

    def _suspicion(self, stretch: Stretch) -> Suspicion:
        if (suspicion := self._suspicions[stretch.peer]).is_proved:
            raise Caught(stretch.peer, f"its log-probabilities are not those of version {stretch.version}")
        return suspicion

    def _model_at(self, version: int) -> Any:
        from pulse_p2p.engines.hf_loading import load, recipe, targets_in

        if version == self._version:
            return self._loaded.model
        with self._history.lock:
            info, read = self._last(), partial(self._history.tensor, version)
            if info is None or not (version == info.version or self._history.reaches(version)):
                return None
            self._version = 0
            if self._recipe == recipe(info) and self._loaded and self._loaded.sparse:
                for name, tensor in targets_in(self._loaded.model, info.layout):
                    tensor.copy_(read(name))
            else:
                self._loaded = None
                # With any other dtype, transformers would change the default under the trainer's threads.
                self._loaded = load(info, read, self._audit.device, torch.get_default_dtype())
            self._version, self._recipe = version, recipe(info)
        return self._loaded.model
