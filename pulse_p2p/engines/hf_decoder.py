"""Runs a transformers model one token at a time, so that each row gets the numbers that it would get alone.

Prompts of different lengths share a batch by padding on the left. Attention is blind to that, given a mask
and each row's own positions. A recurrent layer is not, so there only prompts of one length share a batch.
With longrope, a model switches its rotary frequencies for the whole batch once any row passes a certain
length. So rows on either side of that length are kept apart, and one that reaches it is read again.
"""

import inspect
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from pulse_p2p.checkpoints.skeleton import family, model_class
from pulse_p2p.errors import Unservable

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


def batch_key(model: Any) -> Callable[[int], int]:
    """Of a row's length. Rows with the same key may share a batch."""
    config, switch = model.config.get_text_config(), rope_switch(model)
    kind, layers = config.model_type, set(getattr(config, "layer_types", None) or ())
    has_convolution = any(isinstance(each, torch.nn.Conv1d) for each in model.get_decoder().modules())
    is_recurrent = has_convolution or not layers <= _PLAIN_LAYERS
    has_positions = "position_ids" in inspect.signature(model.forward).parameters
    if (
        (is_recurrent and kind not in _RECURRENT_BUT_PADDED)
        or not has_positions
        or _NEVER_PADDED.fullmatch(kind)
    ):
        return lambda length: length
    return lambda length: length > switch


class Decoder:
    """Holds the attention cache of one batch. It must not outlive the weights that filled it."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._cache: Any = None
        self._mask: torch.Tensor | None = None  # only if the prompts differ in length
        self._name = next(
            name for name in _CACHE_NAMES if name in inspect.signature(model.forward).parameters
        )

    def start(self, prompts: Sequence[tuple[int, ...]]) -> torch.Tensor:
        """The logits that follow each prompt. One that is repeated is read once."""
        places: dict[tuple[int, ...], int] = {}
        rows = [places.setdefault(prompt, len(places)) for prompt in prompts]
        longest, device = max(map(len, places)), self._model.device
        tokens = torch.tensor([(0,) * (longest - len(prompt)) + prompt for prompt in places], device=device)
        if any(len(prompt) < longest for prompt in places):
            self._mask = torch.tensor(
                [[0] * (longest - len(p)) + [1] * len(p) for p in places], device=device
            )
        logits = self._forward(tokens)
        if len(places) < len(rows):
            self.keep(rows)
        return logits[rows]

    def keep(self, rows: list[int]) -> None:
        """Goes on with these rows, in this order."""
        self._cache.reorder_cache(torch.tensor(rows, device=self._model.device))
        self._mask = None if self._mask is None else self._mask[rows]

    def next_logits(self, tokens: torch.Tensor) -> torch.Tensor:
        """`tokens` has a row for each sequence, with what has been added since the last call."""
        if self._mask is not None:
            self._mask = torch.cat([self._mask, torch.ones_like(tokens)], dim=1)
        return self._forward(tokens)

    def _forward(self, tokens: torch.Tensor) -> torch.Tensor:
        more = {self._name: self._cache}
        if self._mask is not None:
            more["attention_mask"] = self._mask
            more["position_ids"] = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._model(input_ids=tokens, use_cache=True, logits_to_keep=1, **more)
        self._cache = getattr(output, self._name)
        return output.logits[:, -1]


def logits_along(model: Any, prompt: Sequence[int], tokens: Sequence[int]) -> torch.Tensor:
    """The logits that `tokens` were drawn from: in one pass, or two if longrope switched on the way."""
    early = rope_switch(model) + 1 - len(prompt)
    if 0 < early < len(tokens):
        before, after = tokens[: int(early)], tokens[int(early) :]
        return torch.cat(
            [logits_along(model, prompt, before), logits_along(model, [*prompt, *before], after)]
        )
    ids = torch.tensor([[*prompt, *tokens[:-1]]], device=model.device)
    return model(input_ids=ids, use_cache=False, logits_to_keep=len(tokens)).logits[0, -len(tokens) :]
