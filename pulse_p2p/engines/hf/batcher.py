"""The batcher of a transformers model."""

from typing import Any

import torch

from pulse_p2p.engines.batching import batcher
from pulse_p2p.engines.batching.backend import Backend
from pulse_p2p.engines.hf.decoder import Traits, logits_in_pieces
from pulse_p2p.engines.hf.products import quicken
from pulse_p2p.engines.hf.readers import reader_for
from pulse_p2p.engines.hf.room import Room
from pulse_p2p.engines.model_config import context_of

_PIECE, _CPU_PIECE = 2048, 512
_DRAWING_BYTES = 16  # for each token of the vocabulary, while a row's token is drawn
_BESIDE_CACHE = 0.2  # of the cache's room: what the rows in a pass may take of the margin beside it


class Batcher(batcher.Batcher):
    @torch.inference_mode()
    def __init__(self, model: Any, most: int) -> None:
        quicken(model)
        config, traits, room = model.config.get_text_config(), Traits.of(model), Room(model.device)
        reader = reader_for(model, traits, room)
        backend = Backend(
            reader=reader,
            score=lambda prompt: logits_in_pieces(model, prompt.tokens[:1], prompt.tokens[1:]),
            longest=context_of(config),
            piece=_CPU_PIECE if model.device.type == "cpu" else _PIECE,
            row_cost=int((_DRAWING_BYTES * config.vocab_size + reader.store.state_bytes) / _BESIDE_CACHE),
            pacing=traits,
            lower=room.lower,
            lift=room.lift,
        )
        super().__init__(backend, most)
