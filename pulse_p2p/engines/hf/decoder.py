"""Runs a transformers model one token at a time, so that each row gets the numbers that it would get alone.

Prompts of different lengths share a cache by padding on the left. Attention is blind to that, given a mask
and each row's own positions. A recurrent layer is not, so there only prompts of one length are read together.
With longrope, a model switches its rotary frequencies for the whole batch once any row passes a certain
length. So rows on either side of that length are kept apart, and one that reaches it is read again.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from pulse_p2p.checkpoints.skeleton import family, model_class
from pulse_p2p.errors import Unservable

_PIECE_LOGITS = 1 << 23  # 32 MB in fp32
_CACHE_NAMES = ("past_key_values", "cache_params", "cache")
_PLAIN_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "dummy"}
# Their recurrent layers have no biases, so the zeros that transformers puts for padding leave no trace.
_RECURRENT_BUT_PADDED = ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
# They number positions in a way of their own, whatever they are told.
_NEVER_PADDED = re.compile("git|llama4_text|camembert|data2vec-text|xmod|.*roberta.*")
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


def rope_switch(model: Any) -> float:
    """The longest sequence that gets longrope's short frequencies."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    kinds = [rope, *(each for each in rope.values() if isinstance(each, dict))]  # one for each type of layer
    lengths = [
        each["original_max_position_embeddings"] for each in kinds if each.get("rope_type") == "longrope"
    ]
    return min(lengths, default=math.inf)


def takes_positions(model: Any) -> bool:
    """Whether each row of a batch can be told its own position."""
    has_positions = "position_ids" in inspect.signature(model.forward).parameters
    return has_positions and not _NEVER_PADDED.fullmatch(model.config.get_text_config().model_type)


def is_recurrent(model: Any) -> bool:
    """Whether any layer carries a state from token to token that padding would spoil."""
    return _has_state(model) and model.config.get_text_config().model_type not in _RECURRENT_BUT_PADDED


def _has_state(model: Any) -> bool:
    layers = set(getattr(model.config.get_text_config(), "layer_types", None) or ())
    has_convolution = any(isinstance(each, torch.nn.Conv1d) for each in model.get_decoder().modules())
    return has_convolution or not layers <= _PLAIN_LAYERS


def batch_key(model: Any) -> Callable[[int], int]:
    """Of a prompt's length. Prompts with the same key may be read together."""
    if is_recurrent(model) or not takes_positions(model):
        return lambda length: length
    switch = rope_switch(model)
    return lambda length: length > switch


class Decoder:
    """The attention cache of some rows, padded on the left to one width."""

    def __init__(self, model: Any) -> None:
        self.cache: Any = None
        self.lengths: list[int] = []  # tokens that each row has in the cache
        self.width = 0
        self.model = model
        self._name = next(
            name for name in _CACHE_NAMES if name in inspect.signature(model.forward).parameters
        )

    def start(self, prompts: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """The logits that follow each prompt. One that is repeated is read once."""
        places: dict[tuple[int, ...], int] = {}
        rows = [places.setdefault(prompt, len(places)) for prompt in prompts]
        self.lengths, self.width = list(map(len, places)), max(map(len, places))
        tokens = [(0,) * (self.width - len(prompt)) + prompt for prompt in places]
        logits = self._forward(torch.tensor(tokens, device=self.model.device))[:, -1]
        if len(places) < len(rows):
            self.keep(rows)
        return logits[rows]

    def keep(self, rows: list[int]) -> None:
        """Goes on with these rows, in this order."""
        self.cache.reorder_cache(torch.tensor(rows, device=self.model.device))
        self.lengths = [self.lengths[row] for row in rows]

    def next_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """`tokens` has a row for each sequence, with what has been added since the last call."""
        self.lengths = self.lengths or [0] * len(tokens)
        self.grow(tokens.shape[1])
        return self._forward(tokens)[:, -1]

    def logits_after_each(self, tokens: Sequence[int]) -> Iterator[torch.Tensor]:
        """For a single sequence. Recurrent layers go on from their state only one token at a time."""
        rows = 1 if _has_state(self.model) else _piece_rows(self.model)
        for some in torch.tensor([tokens], device=self.model.device).split(rows, dim=1):
            self.grow(count := some.shape[1])
            yield self._forward(some, count)[0, -count:]

    def grow(self, count: int) -> None:
        self.lengths, self.width = [length + count for length in self.lengths], self.width + count

    def mask(self) -> torch.Tensor | None:
        """True where a row has a token; None without padding."""
        if min(self.lengths) == self.width:
            return None
        device = self.model.device
        return (
            torch.arange(self.width, 0, -1, device=device)
            <= torch.tensor(self.lengths, device=device)[:, None]
        )

    def run(self, tokens: torch.Tensor, cache: Any, kept: int = 1, **more: Any) -> tuple[torch.Tensor, Any]:
        output = self.model(
            input_ids=tokens, use_cache=True, logits_to_keep=kept, **{self._name: cache}, **more
        )
        return output.logits, getattr(output, self._name)

    def _forward(self, tokens: torch.Tensor, kept: int = 1) -> torch.Tensor:
        more = {}
        if (mask := self.mask()) is not None:
            more["attention_mask"] = mask.long()
            more["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        logits, self.cache = self.run(tokens, self.cache, kept, **more)
        return logits


def logits_in_pieces(model: Any, prompt: Sequence[int], tokens: Sequence[int]) -> Iterator[torch.Tensor]:
    """The logits that `tokens` were drawn from, a few rows at a time, since all can take many gigabytes.

    The layers run once, or twice if longrope switched on the way. Each family finishes its logits in its own
    way, so for each piece the model is called again, and is given the output that its layers had.
    """
    early = rope_switch(model) + 1 - len(prompt)
    if 0 < early < len(tokens):
        yield from logits_in_pieces(model, prompt, tokens[: int(early)])
        yield from logits_in_pieces(model, [*prompt, *tokens[: int(early)]], tokens[int(early) :])
        return
    ids = torch.tensor([[*prompt, *tokens[:-1]]], device=model.device)
    layers, outputs = model.get_decoder(), list[Any]()
    forward, was_set = layers.forward, "forward" in vars(layers)

    def once(*given: Any, **named: Any) -> Any:
        outputs[:] = outputs or [forward(*given, **named)]
        return outputs[0]

    for start in range(0, len(tokens), rows := _piece_rows(model)):
        kept = torch.arange(start, min(start + rows, len(tokens)), device=ids.device) + len(prompt) - 1
        layers.forward = forward if layers is model else once
        try:
            logits = model(input_ids=ids, use_cache=False, logits_to_keep=kept).logits[0]
        finally:
            layers.forward = forward
            if not was_set:
                del layers.forward
        if len(logits) > len(kept):  # this family always makes all of them
            yield from logits[len(prompt) - 1 :].split(rows)
            return
        yield logits


def _piece_rows(model: Any) -> int:
    return max(_PIECE_LOGITS // model.config.get_text_config().vocab_size, 1)
