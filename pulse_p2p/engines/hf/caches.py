"""Lets rows that began at different times share one pass through a transformers model.

Padding every row to the longest would cost most of a step, and most of the memory, when lengths differ a
hundredfold. So rows of about one length share a `Decoder`, and `step_together` runs all decoders at once.
The model sees one batch with one new token in each row. Only in its attention is the batch taken apart
again, and the model's own attention function is called for each decoder's cache. Recurrent states have no
length, and are simply stacked.
"""

import copy
import sys
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import Any

import torch
from transformers import AttentionInterface, cache_utils

from pulse_p2p.engines.hf.decoder import Decoder, takes_positions

_APART = "pulse_apart"
_STATES = ("conv_states", "recurrent_states")
_ATTENTION = {cache_utils.DynamicLayer, cache_utils.DynamicSlidingWindowLayer}
_OTHERS = {"LinearAttentionLayer", "LinearAttentionAndFullAttentionLayer", "DummyLayer"}
_DRAWING_BYTES = 32  # for each token of the vocabulary, while a row's token is drawn


@dataclass(frozen=True)
class Traits:
    """What a model's caches take, and what can be done with them."""

    token_bytes: Counter[float]  # by the number of tokens that a layer keeps
    row_bytes: int
    runs_together: bool
    joins: bool

    @classmethod
    def of(cls, model: Any) -> "Traits":
        """Tries it on two tiny prompts."""
        decoders, tokens = [Decoder(model), Decoder(model)], torch.tensor([[1], [2]], device=model.device)
        for decoder, prompt in zip(decoders, [(3, 4), (5, 6, 7, 8)], strict=True):
            row_bytes = _DRAWING_BYTES * decoder.start([prompt]).shape[-1]
        layers, token_bytes = getattr(decoders[0].cache, "layers", []), Counter[float]()
        for layer in layers:
            row_bytes += sum(state.nbytes for _, _, state in _states(layer))
            if _attends(layer):
                window = getattr(layer, "sliding_window", inf)
                token_bytes[window] += layer.keys[..., :1, :].nbytes + layer.values[..., :1, :].nbytes
        kinds = {type(layer) for layer in layers}
        is_known = bool(kinds) and {kind.__name__ for kind in kinds - _ATTENTION} <= _OTHERS
        is_placed = is_known and (takes_positions(model) or not token_bytes)
        together = is_placed and _is_right_together(model, decoders, tokens)
        return cls(token_bytes, row_bytes, together, together or (is_placed and kinds <= _ATTENTION))

    def nbytes(self, rows: int, width: int) -> int:
        cache = sum(size * min(width, window) for window, size in self.token_bytes.items())
        return int(rows * (self.row_bytes + cache))


def join(decoder: Decoder, other: Decoder) -> None:
    """Moves the rows of `other` to the end of `decoder`."""
    decoder.lengths, decoder.width = decoder.lengths + other.lengths, max(decoder.width, other.width)
    for pair in zip(decoder.cache.layers, other.cache.layers, strict=True):
        _stack_states(pair[0], pair)
        if _attends(pair[0]):
            width = max(layer.keys.shape[-2] for layer in pair)
            for name in ("keys", "values"):
                setattr(pair[0], name, torch.cat([_padded(getattr(layer, name), width) for layer in pair]))
    trim(decoder)


def trim(decoder: Decoder) -> None:
    """Drops the padding that only rows which have left had a use for."""
    decoder.width = width = max(decoder.lengths)
    for layer in filter(_attends, decoder.cache.layers):
        layer.keys, layer.values = layer.keys[..., -width:, :], layer.values[..., -width:, :]
        if layer.is_sliding:
            layer.cumulative_length = width


def step_together(model: Any, decoders: Sequence[Decoder], tokens: torch.Tensor) -> torch.Tensor:
    """As `next_logits` of each decoder, for one token a row."""
    positions = torch.tensor([[n] for decoder in decoders for n in decoder.lengths], device=model.device)
    for decoder in decoders:
        decoder.grow(1)
    config = model.get_decoder().config
    apart = _Apart(decoders, config._attn_implementation, model.dtype)
    cache = copy.copy(decoders[0].cache)
    columns = list(zip(*(decoder.cache.layers for decoder in decoders), strict=True))
    cache.layers = [apart.layer(layers) for layers in columns]
    config._attn_implementation = _APART
    try:
        more: dict[str, Any] = {"position_ids": positions} if any(map(_attends, cache.layers)) else {}
        logits, _ = decoders[0].run(tokens, cache, **more)
    finally:
        config._attn_implementation = apart.implementation
    if apart.unused:
        raise NotImplementedError("This model reads its cache without an attention function.")
    for stacked, layers in zip(cache.layers, columns, strict=True):
        for name, index, state in _states(stacked):
            for layer, own in zip(layers, state.split(apart.counts), strict=True):
                getattr(layer, name)[index] = own
    return logits[:, -1]


class _Apart:
    """One step's link from the cache to the attention function: it rides on the new keys."""

    def __init__(self, decoders: Sequence[Decoder], implementation: str, dtype: torch.dtype) -> None:
        self.counts, self.implementation = [len(decoder.lengths) for decoder in decoders], implementation
        self.unused: set[int] = set()
        self._masks = [
            None if mask is None else (~mask).to(dtype)[:, None, None] * torch.finfo(dtype).min
            for mask in (decoder.mask() for decoder in decoders)
        ]

    def layer(self, layers: Sequence[Any]) -> Any:
        stacked = copy.copy(layers[0])
        _stack_states(stacked, layers)
        if _attends(stacked):
            stacked.update = partial(self._update, layers)
            stacked.keys = stacked.values = stacked.keys[:0].clone()  # or the old ones would stay in memory
        return stacked

    def _update(
        self, layers: Sequence[Any], keys: Any, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        pieces = zip(layers, keys.split(self.counts), values.split(self.counts), strict=True)
        caches = [layer.update(*new) for layer, *new in pieces]
        keys.attend = partial(self._attend, id(layers), caches)
        self.unused.add(id(layers))
        return keys, values

    def _attend(
        self, name: int, caches: list[tuple[Any, Any]], module: Any, query: torch.Tensor, **options: Any
    ) -> tuple[torch.Tensor, None]:
        self.unused.discard(name)
        eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", None)
        attention = AttentionInterface().get(self.implementation, eager)
        outputs = [
            attention(
                module, own, keys, values, None if mask is None else mask[..., -keys.shape[-2] :], **options
            )[0]
            for own, (keys, values), mask in zip(query.split(self.counts), caches, self._masks, strict=True)
        ]
        return torch.cat(outputs), None


def _attend_apart(
    module: Any, query: torch.Tensor, keys: Any, _values: object, attention_mask: object, **options: Any
) -> tuple[torch.Tensor, None]:
    if attention_mask is not None:
        raise NotImplementedError("This model makes masks of its own.")
    return keys.attend(module, query, **options)


AttentionInterface.register(_APART, _attend_apart)


def _is_right_together(model: Any, decoders: list[Decoder], tokens: torch.Tensor) -> bool:
    copies = [copy.copy(decoder) for decoder in decoders]
    try:
        for each in copies:
            each.cache = copy.deepcopy(each.cache)
        together = step_together(model, copies, tokens).float()
    except Exception:  # noqa: BLE001 - a model that uses its cache in another way fails in its own way
        return False
    alone = torch.cat([each.next_logits(token[None]) for each, token in zip(decoders, tokens, strict=True)])
    # Far wider than rounding. Weights that give NaN say nothing against it.
    return not (together - alone).std() > 0.2 * alone.float().std()


def _attends(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None


def _states(layer: Any) -> list[tuple[str, int, torch.Tensor]]:
    found = ((name, n, state) for name in _STATES for n, state in getattr(layer, name, {}).items())
    return [(name, index, state) for name, index, state in found if state is not None]


def _stack_states(into: Any, layers: Sequence[Any]) -> None:
    for name, index, _ in _states(into) if len(layers) > 1 else ():
        stacked = torch.cat([getattr(layer, name)[index] for layer in layers])
        setattr(into, name, getattr(into, name) | {index: stacked})


def _padded(tensor: torch.Tensor, width: int) -> torch.Tensor:
    return torch.nn.functional.pad(tensor, (0, 0, width - tensor.shape[-2], 0))
