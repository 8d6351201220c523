"""One pass of a model over new tokens of some rows, as its layers see it.

The model is given a cache of our own, which hands each layer's new keys and values to the pass. In a `Packed`
pass the attention is ours too, through transformers' interface for that, and reads the pages where they lie.
A model that cannot take it gets a `Padded` pass: a copy of each layer's pages, for its own attention.
Layers are told apart by the order of their calls, since some models use one module for several.
"""

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from transformers import AttentionInterface, AttentionMaskInterface, DynamicCache

from cuda_ops.attention import PAGE, Kernel, Scoring, Sight, attend_causally, attend_gathered
from pulse_p2p.engines.batching.backend import Piece
from pulse_p2p.engines.hf.decoder import Traits
from pulse_p2p.engines.hf.pages import ENDLESS, Layer, Pages

_OURS = "pulse"
_KNOWN_LAYERS = {
    "DummyLayer",
    "DynamicLayer",
    "DynamicSlidingWindowLayer",
    "LinearAttentionLayer",
    "LinearAttentionAndFullAttentionLayer",
    "LinearAttentionAndSlidingWindowAttentionLayer",
}
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}  # any other might change the scores

_running: ContextVar["Pass"] = ContextVar("pass")


class Inputs(NamedTuple):
    """All that differs between two passes of one shape."""

    numbers: torch.Tensor  # for each token: its id, its position, and its row
    tables: torch.Tensor  # (tables, rows, pages)
    states: torch.Tensor  # (rows, pages)

    @classmethod
    def of(cls, pieces: Sequence[Piece], padding: int = 0) -> "Inputs":
        """On the host. Each row of padding has one token, in page 0."""
        numbers = [
            (token, piece.held.length + place, row)
            for row, piece in enumerate(pieces)
            for place, token in enumerate(piece.tokens)
        ]
        numbers += [(0, 0, len(pieces) + row) for row in range(padding)]
        first, rows = pieces[0].held, len(pieces) + padding
        width = max(piece.held.tables.shape[1] for piece in pieces)
        tables = np.zeros((len(first.tables), rows, width), np.int32)
        states = np.zeros((rows, len(first.states)), np.int64)
        for row, (held, *_) in enumerate(pieces):
            tables[:, row, : held.tables.shape[1]], states[row] = held.tables, held.states
        return cls(*map(torch.from_numpy, (np.array(numbers, np.int64).T.copy(), tables, states)))

    def to(self, device: torch.device) -> "Inputs":
        return Inputs(*(each.to(device) for each in self))


class Reach(NamedTuple):
    """How far back a token looks."""

    window: int = ENDLESS
    is_chunked: bool = False  # to the last multiple of the window

    def firsts(self, positions: torch.Tensor) -> torch.Tensor:
        if self.is_chunked:
            return positions - positions % self.window
        return (positions + 1 - self.window).clamp(min=0)


class Call(NamedTuple):
    """Of the attention function."""

    layer: int  # whose keys it reads, which may be an earlier one's
    reach: Reach
    query: tuple[int, int]  # heads, and their width
    cap: float


class Block(NamedTuple):
    """Rows with equally many new tokens, next to each other, that torch attends for at once."""

    tokens: slice
    rows: int
    longest: int


class Cache(DynamicCache):
    """Keeps the recurrent states of the rows in a pass, and leaves the rest to that pass."""

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object) -> Any:
        return _running.get().store(keys, values)

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return _running.get().past_length()

    def get_query_offset(self, layer_idx: int = 0) -> int:
        return _running.get().past

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        return _running.get().past + query_length, 0

    def states(self) -> Iterator[tuple[dict[int, torch.Tensor], int]]:
        """Where each is kept."""
        for layer, kind in itertools.product(self.layers, ("conv_states", "recurrent_states")):
            kept = getattr(layer, kind, {})
            yield from ((kept, index) for index, state in kept.items() if state is not None)


class Pass:
    past = 0  # tokens in front of the new ones, in what `store` returns

    def run(self, model: Any, **given: object) -> torch.Tensor:
        token = _running.set(self)
        try:
            return model(use_cache=True, **given).logits
        finally:
            _running.reset(token)

    def past_length(self) -> int:
        return self.past

    def store(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError

    def mask(self, rule: Callable[..., torch.Tensor], window: int | None) -> Reach | None:
        return None

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: object, scoring: Scoring
    ) -> torch.Tensor:
        raise NotImplementedError


class Survey(Pass):
    """Notes what a model keeps and how it attends, and raises at anything that pages cannot serve."""

    def __init__(self, model: Any, traits: Traits) -> None:
        self.calls: list[Call] = []
        self.cache = Cache(config=model.config)
        self._stored: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._device = model.device
        if not {type(layer).__name__ for layer in self.cache.layers} <= _KNOWN_LAYERS:
            raise NotImplementedError("it has a cache of its own kind")
        places = torch.arange(2, device=model.device)
        given = {"position_ids": places[None]} if traits.takes_positions else {}
        self.run(
            model,
            input_ids=places[None] + 1,
            logits_to_keep=places,
            **given,
            **{traits.cache_name: self.cache},
        )
        if self.calls and len({call.layer for call in self.calls}) < len(self._stored):
            raise NotImplementedError("some of its layers attend in their own way")

    @property
    def layers(self) -> list[Layer]:
        return [
            Layer(
                (keys.shape[1], keys.shape[3]),
                (values.shape[1], values.shape[3]),
                max((call.reach.window for call in self.calls if call.layer == number), default=ENDLESS),
            )
            for number, (keys, values) in enumerate(self._stored)
        ]

    def store(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self._stored.append((keys, values))
        return keys, values

    def mask(self, rule: Callable[..., torch.Tensor], window: int | None) -> Reach | None:
        """The reach, if any, that agrees with the model's rule at the start and around the window's edges."""
        places = [max(edge * (window or 4) + off, 0) for edge in range(3) for off in range(-2, 3)]
        at = torch.tensor(places, device=self._device)
        seen = rule(0, 0, at[:, None], at[None])
        for reach in (Reach(window or ENDLESS), Reach(window or ENDLESS, is_chunked=True)):
            if torch.equal(seen, (reach.firsts(at)[:, None] <= at) & (at <= at[:, None])):
                return reach
        return None

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: object, scoring: Scoring
    ) -> torch.Tensor:
        layers = [n for n, stored in enumerate(self._stored) if stored[0] is keys and stored[1] is values]
        if not layers or not isinstance(mask, Reach) or keys.shape[1] != values.shape[1]:
            raise NotImplementedError("it changes its keys or its mask before it attends")
        self.calls.append(Call(layers[-1], mask, (query.shape[1], query.shape[2]), scoring.cap))
        return query.new_zeros((*query.shape[:2], values.shape[-1]))


class _Paged(Pass):
    def __init__(self, pages: Pages, inputs: Inputs) -> None:
        self._pages, self._tables, self._layers = pages, inputs.tables, itertools.count()
        _, self._positions, self._owners = inputs.numbers
        self._slots = self._positions % PAGE
        self._written = (
            list(inputs.tables[:, self._owners, self._positions // PAGE].long()) if pages.keys else []
        )

    def _write(self, keys: torch.Tensor, values: torch.Tensor) -> int:
        pages, layer = self._pages, next(self._layers)
        written = self._written[pages.table_of[layer]]
        for kept, new in ((pages.keys[layer], keys), (pages.values[layer], values)):
            kept[written, :, self._slots] = _by_token(new).to(kept.dtype)
        return layer


class Packed(_Paged):
    """The kernel attends for the tokens in front of the blocks. It reads nothing back from the device."""

    def __init__(
        self, pages: Pages, inputs: Inputs, calls: list[Call], kernel: Kernel | None, blocks: Sequence[Block]
    ) -> None:
        super().__init__(pages, inputs)
        self._calls, self._kernel, self._blocks = iter(calls), kernel, blocks
        self._firsts = {reach: reach.firsts(self._positions) for reach in {call.reach for call in calls}}

    def past_length(self) -> int:
        raise NotImplementedError("it takes all rows to have one length")

    def store(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        self._write(keys, values)
        return keys, values

    def attend(
        self, query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, mask: object, scoring: Scoring
    ) -> torch.Tensor:
        pages, (layer, reach, *_) = self._pages, next(self._calls)
        kept, dtype = (pages.keys[layer], pages.values[layer]), query.dtype
        sight = Sight(self._tables[pages.table_of[layer]], self._owners, self._firsts[reach], self._positions)
        query, found = query.to(kept[0].dtype), []
        if (
            self._kernel
            and (front := slice(self._blocks[0].tokens.start if self._blocks else None)).stop != 0
        ):
            found.append(self._kernel(query[front], *kept, sight.of(front), scoring))
        for tokens, rows, longest in self._blocks:
            own, count = query[tokens].contiguous(), (tokens.stop - tokens.start) // rows
            if longest == count <= reach.window and scoring.is_plain:
                new_keys, new_values = (_by_token(each)[tokens].to(own.dtype) for each in (keys, values))
                found.append(attend_causally(own, new_keys, new_values, scoring.scale, rows))
            else:
                columns = -(-min(longest, reach.window + PAGE + count) // PAGE)
                found.append(attend_gathered(own, *kept, sight.of(tokens), scoring, rows, columns))
        return (torch.cat(found) if len(found) > 1 else found[0]).to(dtype)


class Padded(_Paged):
    """Rows are padded on the left, to which attention is blind, given a mask and each row's own positions."""

    def __init__(self, pages: Pages, inputs: Inputs, width: int) -> None:
        super().__init__(pages, inputs)
        lasts = self._positions.view(len(inputs.states), -1)[:, -1:]
        self.past = width - len(self._positions) // len(lasts)
        at = lasts + torch.arange(1 - width, 1, device=lasts.device)
        self.is_token, self._seen_slots = at >= 0, at[:, None] % PAGE
        self._seen = [table.gather(1, at.clamp(min=0) // PAGE)[:, None] for table in inputs.tables]

    def store(self, keys: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        pages, layer = self._pages, self._write(keys, values)
        seen = self._seen[pages.table_of[layer]]

        def copied(kept: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
            heads = torch.arange(kept.shape[1], device=kept.device)[:, None]
            return kept[seen, heads, self._seen_slots].to(new.dtype)

        return copied(pages.keys[layer], keys), copied(pages.values[layer], values)


def with_our_attention(model: Any) -> Any:
    """A second module on the same tensors, so an update reaches both, and the first is as it was."""
    shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
    twin = copy.deepcopy(model, shared)
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # it warns of a model that cannot take it, which a trial finds
    try:
        twin.set_attn_implementation(_OURS)
    finally:
        transformers.logging.set_verbosity(verbosity)
    return twin


def _by_token(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.transpose(1, 2).flatten(0, 1)


def _attention(
    _module: object,
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    **more: Any,
) -> tuple[torch.Tensor, None]:
    if any(isinstance(each, torch.Tensor) for name, each in more.items() if name not in _KNOWN_TENSORS):
        raise NotImplementedError("its attention takes more than keys and values")
    scoring = Scoring(float(scaling or query.shape[-1] ** -0.5), float(softcap or 0), more.get("s_aux"))
    found = _running.get().attend(_by_token(query), keys, values, attention_mask, scoring)
    return found.unflatten(0, (len(query), -1)), None


def _mask(mask_function: Callable[..., torch.Tensor], local_size: int | None = None, **_: object) -> object:
    return _running.get().mask(mask_function, local_size)


AttentionInterface.register(_OURS, _attention)
AttentionMaskInterface.register(_OURS, _mask)
