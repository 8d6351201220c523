"""Measures rollouts against the trainer's own copy of the weights, as many at once as there is room for."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from pulse_p2p.engines.hf.decoder import Decoder
from pulse_p2p.engines.loadable import is_same_model
from pulse_p2p.records.version import VersionInfo
from pulse_p2p.records.work import Part, Row
from pulse_p2p.rollouts.trainer.audit.layered import LayeredModel
from pulse_p2p.rollouts.trainer.audit.measuring import Measured, measure
from pulse_p2p.rollouts.trainer.audit.room import Evicted, Room, Rooms
from pulse_p2p.rollouts.trainer.scheduling.drafts import Stretch
from pulse_p2p.weights.history import History

_LEAST_PIECE, _MOST_PIECE = 16, 2048  # tokens of one rollout in one forward pass


@dataclass(frozen=True)
class Sample:
    """A rollout, or its start. Its stretches name versions that the history has."""

    row: Row
    whole: Part
    stretches: list[Stretch]

    @property
    def length(self) -> int:
        return len(self.row.prompt) + len(self.whole.drawn)


class Reader:
    """For one thread. `dtype` is the user's: by default fp32 on the host, and as it is served on a GPU."""

    def __init__(self, history: History, rooms: Rooms, dtype: torch.dtype | None) -> None:
        self._history, self._rooms, self._dtype = history, rooms, dtype
        self._layered: LayeredModel | None = None

    def read(
        self,
        info: VersionInfo,
        samples: Sequence[Sample],
        between: Callable[[], None] = lambda: None,
        unlike: torch.dtype | None = None,
    ) -> tuple[list[list[Measured]], torch.dtype]:
        """One pass, over the first sample and as many more as fit. With `unlike`, in the other precision."""
        if not (self._layered and is_same_model(info, self._layered.info)):
            self._layered = LayeredModel(info, self._history.tensor)
        layered = self._layered
        while True:
            for room in self._rooms.offers(info.served.nbytes, layered.unit_bytes(torch.float32)):
                dtype = self._precision(room, layered.served, unlike)
                piece, count = _fit(layered.model, dtype.itemsize, room.bytes, samples)
                if count:
                    break
            decoder = partial(Decoder, traits=layered.traits, piece=piece)
            jobs = [partial(_measured, layered.at, each, decoder) for each in samples[: max(count, 1)]]
            try:
                with self._rooms.using(room) as stay:
                    return layered.run(jobs, room.device, dtype, partial(_both, between, stay)), dtype
            except Evicted:
                continue

    def _precision(self, room: Room, served: torch.dtype, unlike: torch.dtype | None) -> torch.dtype:
        if unlike is None:
            return self._dtype or (torch.float32 if room.device.type == "cpu" else served)
        return torch.float32 if unlike != torch.float32 else torch.bfloat16 if served == unlike else served


def _both(first: Callable[[], None], second: Callable[[], None]) -> None:
    first()
    second()


def _measured(at: Callable[[int], Any], sample: Sample, decoder: Callable[[Any], Decoder]) -> list[Measured]:
    return list(measure(at, sample.row, sample.whole, sample.stretches, decoder))


def _fit(model: Any, width: int, room: int, samples: Sequence[Sample]) -> tuple[int, int]:
    """The tokens of a piece, and how many samples there is room for.

    Half of the room is for the one whose turn it is, and half for what the others hold while they wait.
    """
    config, longest = model.config.get_text_config(), max(each.length for each in samples)
    hidden, heads = config.hidden_size, getattr(config, "num_attention_heads", None) or 1
    keys = (getattr(config, "num_key_value_heads", None) or heads) * (
        getattr(config, "head_dim", None) or hidden // heads
    )
    scores = 8 * heads * longest if config._attn_implementation == "eager" else 0
    most = room // 2 // max(width * config.vocab_size, 16 * width * hidden, scores)
    piece, left = min(max(most, _LEAST_PIECE), _MOST_PIECE), room // 2
    for count, sample in enumerate(samples):
        left -= min(sample.length, piece) * 4 * width * hidden
        if sample.length > piece or len(sample.stretches) > 1:  # it needs a cache, and a mask
            left -= sample.length * (2 * width * keys * config.num_hidden_layers + piece)
        if left < 0 or most < _LEAST_PIECE:
            return piece, count
    return piece, len(samples)
