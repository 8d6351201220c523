"""Reads one sequence with a model as it stands, and with transformers' own cache.

The audit reads so, and the engine's quicker ways are tried against it. A long sequence is read in pieces,
since attention over all of it at once can take memory that grows with its square.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from pulse_p2p.checkpoints.config import is_at_least
from pulse_p2p.checkpoints.skeleton import family, model_class
from pulse_p2p.engines.batching.backend import Pacing
from pulse_p2p.errors import Unservable

_PIECE_TOKENS = 512
_PIECE_LOGITS = 1 << 21  # 8 MB in fp32
_PIECES_A_PASS = 16  # a pass over fewer tokens would take hardly less time
_CACHE_NAMES = ("past_key_values", "cache_params", "cache")
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "dummy"}
# From these releases of transformers on, their recurrent layers go on from their state for any number of
# tokens. Others may do so for only one, and silently start afresh for more.
_RESUMING = {
    "qwen3_(next|5).*": (5, 9),
    "granitemoehybrid|mamba2": (5, 15),
    "falcon_h1|lara_mini|lfm.*|nemotron_h|olmo_hybrid": (5, 25),
}
# They number positions in a way of their own, whatever they are told.
_OWN_POSITIONS = re.compile("git|llama4_text|camembert|data2vec-text|xmod|.*roberta.*")
# With their cache, these fail or give other numbers than without.
_UNDECODABLE = ("cpmant", "dory", "minimax", "moshi", "recurrent_gemma", "xlstm")


def check_decodable(files: Mapping[str, bytes]) -> None:
    kind, config = model_class(files)
    has_cache = not inspect.signature(kind.forward).parameters.keys().isdisjoint(_CACHE_NAMES)
    if not has_cache or config.model_type in _UNDECODABLE:
        raise Unservable(
            f"Models of this family ({family(files)}) cannot be served rightly with transformers."
            " `pulse join` works without."
        )


@dataclass(frozen=True)
class Traits(Pacing):
    """How a model may be given its tokens."""

    cache_name: str
    takes_positions: bool  # each row of a batch can be told its own

    @classmethod
    def of(cls, model: Any) -> "Traits":
        # Inside a wrapper, such as peft's, which passes on what it does not name.
        model = next((each for each in model.modules() if hasattr(type(each), "config_class")), model)
        config, parameters = model.config.get_text_config(), inspect.signature(model.forward).parameters
        rope = getattr(config, "rope_parameters", None) or {}
        ropes = [rope, *(each for each in rope.values() if isinstance(each, dict))]  # for each type of layer
        switches = [r["original_max_position_embeddings"] for r in ropes if r.get("rope_type") == "longrope"]
        has_state = not set(getattr(config, "layer_types", None) or ()) <= _PLAIN_LAYERS or any(
            isinstance(each, torch.nn.Conv1d) for each in model.get_decoder().modules()
        )
        since = next((each for kind, each in _RESUMING.items() if re.fullmatch(kind, config.model_type)), ())
        return cls(
            next((name for name in _CACHE_NAMES if name in parameters), _CACHE_NAMES[0]),
            "position_ids" in parameters and not _OWN_POSITIONS.fullmatch(config.model_type),
            resumes=bool(since) and is_at_least(*since) if has_state else config.model_type != "prophetnet",
            switch=min(switches, default=math.inf),
        )


class Decoder:
    """Some rows of one length, and their cache. `piece` is the most that `logits` reads in one pass."""

    def __init__(self, model: Any, traits: Traits | None = None, piece: int | None = None) -> None:
        self.model, self.traits, self._piece = model, traits or Traits.of(model), piece
        self.cache: Any = None
        self.length = 0
        # Around each pass, which it is told the end of.
        self.around: Callable[[int], AbstractContextManager[object]] = nullcontext

    def next_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """`tokens` has a row for each sequence, with what has been added since the last call."""
        return self._forward(tokens, 1)[:, -1]

    def logits(
        self, before: Sequence[int], tokens: Sequence[int], *, is_last: bool = False
    ) -> Iterator[torch.Tensor]:
        """That `tokens` were drawn from, a few rows at a time, since all can take many gigabytes.

        The cache holds the start of `before`, if anything. In the end it holds all but the last token,
        unless this call `is_last`.
        """
        if not tokens:
            return
        ids = torch.tensor([[*before, *tokens[:-1]]], device=self.model.device)
        rows = max(_PIECE_LOGITS // self.model.config.get_text_config().vocab_size, 1)
        traits, prompt, total = self.traits, len(before), ids.shape[1]
        turn, piece = int(min(traits.switch, total)), self._piece or _PIECE_TOKENS
        while self.length < total:
            if self.length == turn and prompt <= turn + 1:
                self.cache, self.length, prompt = None, 0, turn + 1
            start = self.length
            stop = traits.piece_end(start, prompt, piece) if start < prompt else start + 1
            if stop >= prompt and (traits.resumes or not start):
                more = min(start + piece, stop - 1 + (self._piece or _PIECES_A_PASS * rows))
                stop = max(stop, min(more, turn if stop <= turn else total))
            kept = stop - max(start, prompt - 1)
            is_cached = bool(start) or stop < total or not is_last
            logits = self._forward(ids[:, start:stop], max(kept, 1), is_cached=is_cached)
            if kept > 0:
                yield from logits[0, -kept:].split(rows)
            del logits  # before the next are made

    def _forward(self, tokens: torch.Tensor, kept: int, *, is_cached: bool = True) -> torch.Tensor:
        name, length = self.traits.cache_name, self.length + tokens.shape[1]
        given = {name: self.cache if self.length else _first_cache(self.model)} if is_cached else {}
        if self.traits.takes_positions:  # some families would begin each piece at 0
            given["position_ids"] = torch.arange(self.length, length, device=tokens.device).expand_as(tokens)
        with self.around(length):
            output = self.model(
                input_ids=tokens, use_cache=is_cached, logits_to_keep=kept, return_dict=True, **given
            )
        self.cache, self.length = getattr(output, name, None), length
        return output.logits


def _first_cache(model: Any) -> Any:
    """Or None for the model's own. That would forget by a window in the config, even one that no mask has."""
    from transformers import DynamicCache, cache_utils

    kinds = {type(layer) for layer in DynamicCache(config=model.config).layers} - {cache_utils.DynamicLayer}
    return DynamicCache() if kinds == {cache_utils.DynamicSlidingWindowLayer} else None


def logits_in_pieces(model: Any, prompt: Sequence[int], tokens: Sequence[int]) -> Iterator[torch.Tensor]:
    return Decoder(model).logits(prompt, tokens)
