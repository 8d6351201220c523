"""The ways to run a model on new tokens of many rows, from the quickest to the one that suits any model."""

import copy
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeAlias

import torch

from cuda_ops import attention
from cuda_ops.dispatch import use_kernel
from pulse_p2p.engines.batching import backend
from pulse_p2p.engines.batching.backend import Piece
from pulse_p2p.engines.hf import cpu_attention, graphs
from pulse_p2p.engines.hf.decoder import Decoder, Traits
from pulse_p2p.engines.hf.pages import Pages
from pulse_p2p.engines.hf.passes import (
    Block,
    Cache,
    Inputs,
    Packed,
    Padded,
    Pass,
    Survey,
    with_our_attention,
)
from pulse_p2p.engines.hf.room import Room
from pulse_p2p.engines.hf.routing import Routers
from pulse_p2p.text import plain

log = logging.getLogger(__name__)

_COPIED_TOKENS = 1 << 16  # of one layer's cache, that are copied at once for several rows
_TRIAL_PROMPTS, _TRIAL_STEPS = [(3, 4), (5, 6, 7, 8), (9,)], 2

Reader: TypeAlias = "_InPages | Apart"  # each has a `store` for its rows, with the calls of `Pages`


def reader_for(model: Any, traits: Traits, room: Room) -> Reader:
    """The quickest that gets the model's own numbers on a small input."""
    reader: Reader = Apart(model, traits, room)
    expected, reasons = _trial(reader), []
    for kind in (Together, WithPadding):
        try:
            _check(quicker := kind(model, traits, room), expected)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # noqa: BLE001 - a model that uses its cache in another way fails in its own
            reasons.append(f"{kind.otherwise}, since {_reason(error)}.")
        else:
            reader = quicker
            break
    if reasons:
        log.info("%s", reasons[-1])
    if isinstance(reader, Together):
        reader.try_graphs(expected)
    return reader


class _InPages:
    def __init__(self, model: Any, traits: Traits, room: Room) -> None:
        self._model, self._traits, self._routers = model, traits, Routers(model)
        self._survey = Survey(model, traits)
        self._cache = self._survey.cache  # has met tokens, so recurrent layers go on from what is put into it
        states = [kept[index] for kept, index in self._cache.states()]
        self.store = Pages(self._survey.layers, states, model.dtype, room)

    def read(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """Adds each piece to its row, and returns the logits that follow it."""
        for held, tokens, _ in pieces:
            self.store.extend(held, held.length + len(tokens))
        passes = defaultdict[object, list[int]](list)
        for place in sorted(range(len(pieces)), key=lambda n: (len(pieces[n].tokens), pieces[n].held.length)):
            passes[self._kind(pieces[place])].append(place)
        order = [place for places in passes.values() for place in places]
        with _noting(self._routers, [pieces[place] for place in order]):
            found = [self._read([pieces[place] for place in places]) for places in passes.values()]
        for held, tokens, _ in pieces:
            held.length += len(tokens)
        logits = torch.cat(found) if len(found) > 1 else found[0]
        return logits if order == sorted(order) else logits[torch.tensor(order).argsort().to(logits.device)]

    def _kind(self, piece: Piece) -> object:
        """Pieces of one kind can share a pass."""
        return len(piece.tokens), not piece.held.length

    def _read(self, pieces: list[Piece]) -> torch.Tensor:
        """They are of one kind, and the shortest come first."""
        raise NotImplementedError

    def _forward(
        self, running: Pass, inputs: Inputs, rows: int, is_first: bool, **given: Any
    ) -> torch.Tensor:
        tokens, positions, _ = inputs.numbers.view(3, rows, -1)
        cache = Cache(config=self._model.config) if is_first and self.store.state_pages else self._cache
        given |= {"input_ids": tokens, self._traits.cache_name: cache}
        given |= {"position_ids": positions} if self._traits.takes_positions else {}
        if not self.store.state_pages:
            return running.run(self._model, **given)
        with self.store.states(inputs.states) as states:
            for (kept, index), state in zip(cache.states(), states, strict=not is_first):
                kept[index] = state
            logits = running.run(self._model, **given)
            for (kept, index), state in zip(cache.states(), states, strict=True):
                if kept[index] is not state:
                    state.copy_(kept[index])
                kept[index] = state.new_empty(0)  # or the copy would stay in memory
        return logits


class Together(_InPages):
    """With our attention, for which rows need not have one length. Prompts ride along with others' tokens."""

    otherwise = "Rollouts of uneven length will be slower with this model"

    def __init__(self, model: Any, traits: Traits, room: Room) -> None:
        super().__init__(with_our_attention(model), traits, room)
        if self.store.keys and not (self._survey.calls and traits.takes_positions):
            raise NotImplementedError("it attends in its own way")
        self.kernel = _kernel_for(self._survey, self.store, model)
        self.graphs: graphs.Graphs | None = None
        self._captured = 0  # where the cache then was

    def try_graphs(self, expected: torch.Tensor) -> None:
        if self.kernel and (capture := graphs.capture_on(self._model.device)):
            self.graphs = graphs.Graphs(capture, self._model.device)
            try:
                _check(self, expected)
            except Exception as error:  # noqa: BLE001 - as for a kernel
                self._go_without_graphs(error)

    def _kind(self, piece: Piece) -> object:
        return super()._kind(piece) if self.store.state_pages else None

    def _read(self, pieces: list[Piece]) -> torch.Tensor:
        counts, is_first = [len(piece.tokens) for piece in pieces], not pieces[0].held.length
        if self.graphs and counts[-1] == 1 and not (is_first or self._routers.is_tapped):
            if self._captured != self.store.moves:
                self._captured = self.store.moves
                self.graphs.clear()
            try:
                return self.graphs.run(self._even, pieces)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # noqa: BLE001 - as for a kernel
                self._go_without_graphs(error)
        inputs, blocks = Inputs.of(pieces).to(self._model.device), list(self._blocks(pieces))
        if counts[0] == counts[-1]:
            return self._even(inputs, blocks, is_first)
        ends = (torch.tensor(counts).cumsum(0) - 1).to(self._model.device)
        logits = self._forward(self._pass(inputs, blocks), inputs, 1, is_first, logits_to_keep=ends)[0]
        return logits if len(logits) == len(ends) else logits[ends]  # some families always make all of them

    def _even(self, inputs: Inputs, blocks: Sequence[Block] = (), is_first: bool = False) -> torch.Tensor:
        running = self._pass(inputs, blocks)
        rows = len(inputs.states)
        # As a tensor, since with a number Gemma 4 leaves the other tokens out of its later layers.
        last = inputs.numbers.new_full((1,), inputs.numbers.shape[1] // rows - 1)
        return self._forward(running, inputs, rows, is_first, logits_to_keep=last)[:, -1]

    def _pass(self, inputs: Inputs, blocks: Sequence[Block]) -> Packed:
        return Packed(self.store, inputs, self._survey.calls, self.kernel, blocks)

    def _blocks(self, pieces: list[Piece]) -> Iterator[Block]:
        """For torch. The kernel reads the cache again for each token, so it gets only single ones."""
        start = 0
        for alike in _of_one_size(pieces):
            count = len(alike[0].tokens)
            stop = start + count * len(alike)
            if not self.kernel or count > 1:
                yield Block(slice(start, stop), len(alike), alike[-1].held.length + count)
            start = stop

    def _go_without_graphs(self, error: Exception) -> None:
        self.graphs = None
        log.warning("Tokens will come more slowly, without CUDA graphs, since %s.", _reason(error))


class WithPadding(_InPages):
    """With the model's own attention."""

    otherwise = "Each rollout will take a pass of its own through this model"

    def _kind(self, piece: Piece) -> object:
        is_padded = self._traits.takes_positions and len(piece.tokens) == 1 and piece.held.length
        return None if is_padded else (len(piece.tokens), piece.held.length)

    def _read(self, pieces: list[Piece]) -> torch.Tensor:
        found = []
        for alike in _of_one_size(pieces, may_waste=True):
            inputs, (first, tokens, _) = Inputs.of(alike).to(self._model.device), alike[0]
            last = alike[-1].held
            running = Padded(self.store, inputs, last.length + len(tokens))
            more = {"attention_mask": running.is_token.long()} if first.length < last.length else {}
            logits = self._forward(running, inputs, len(alike), not first.length, logits_to_keep=1, **more)
            found.append(logits[:, -1])
        return torch.cat(found)


class Apart:
    """A pass and one of transformers' own caches for each row. It is its own store."""

    state_bytes = 0

    def __init__(self, model: Any, traits: Traits, room: Room) -> None:
        self._model, self._traits, self._room = model, traits, room
        self._open: set[Decoder] = set()
        self._routers = Routers(model)
        decoder, sizes = Decoder(model, traits), []
        for _ in range(2):
            decoder.next_logits(torch.ones((1, 1), dtype=torch.long, device=model.device))
            sizes.append(_bytes_in([vars(layer) for layer in getattr(decoder.cache, "layers", ())]))
        self._row_bytes, self._token_bytes = sizes[0], sizes[1] - sizes[0]

    @property
    def store(self) -> "Apart":
        return self

    def read(self, pieces: Sequence[Piece]) -> torch.Tensor:
        decoders: list[Any] = [piece.held for piece in pieces]
        tokens = (torch.tensor([piece.tokens], device=self._model.device) for piece in pieces)
        with _noting(self._routers, pieces):
            return torch.cat(list(map(Decoder.next_logits, decoders, tokens)))

    def clear(self) -> None:
        self._open.clear()

    def spare(self) -> int:
        used = sum(self.cost(0, decoder.length, 1) for decoder in self._open if decoder.length)
        return self._room.bytes(used, used) - used

    def cost(self, start: int, stop: int, piece: int) -> int:
        return (stop - start) * self._token_bytes + (0 if start else self._row_bytes)

    def fork_cost(self, start: int, stop: int) -> int:
        return self.cost(0, stop, 1)

    def open(self) -> Decoder:
        self._open.add(decoder := Decoder(self._model, self._traits))
        return decoder

    def fork(self, held: Decoder) -> Decoder:
        twin = self.open()
        twin.cache, twin.length = copy.deepcopy(held.cache), held.length
        return twin

    def close(self, held: Decoder) -> None:
        self._open.discard(held)


@torch.inference_mode()
def notes_experts(reader: backend.Reader) -> bool:
    """Whether its model is a mixture whose routers can be watched."""
    experts, prompt = list[bytes](), _TRIAL_PROMPTS[1]
    with suppress(NotImplementedError):
        reader.read([Piece(reader.store.open(), prompt, experts)])
    reader.store.clear()
    return len(experts) == len(prompt)


@contextmanager
def _noting(routers: Routers, pieces: Sequence[Piece]) -> Iterator[None]:
    """Around passes that read these pieces in order."""
    if all(piece.experts is None for piece in pieces):
        yield
        return
    with routers.noting(sum(len(piece.tokens) for piece in pieces)) as found:
        yield
    positions = iter(found)
    for piece in pieces:
        own = [next(positions).tobytes() for _ in piece.tokens]
        if piece.experts is not None:
            piece.experts.extend(own)


def _of_one_size(pieces: list[Piece], *, may_waste: bool = False) -> Iterator[list[Piece]]:
    """Parts sorted pieces into runs whose caches are worth copying to one width."""
    run: list[Piece] = []
    for piece in pieces:
        width = piece.held.length + len(piece.tokens)
        is_like = run and len(piece.tokens) == len(run[0].tokens) and (len(run) + 1) * width <= _COPIED_TOKENS
        if run and not (is_like and (may_waste or width <= 2 * run[0].held.length + attention.PAGE)):
            yield run
            run = []
        run.append(piece)
    yield run


def _kernel_for(survey: Survey, pages: Pages, model: Any) -> attention.Kernel | None:
    dtype, kernel = model.dtype, attention.attend_in_place
    shapes = {(call.query, pages.values[call.layer].shape, call.cap) for call in survey.calls}

    def trial(device: torch.device) -> bool:
        return all(
            attention.is_right(kernel, torch.empty(query, dtype=dtype, device=device), heads, width, cap)
            for query, (_, heads, _, width), cap in shapes
        )

    if use_kernel(model.device, None, trial):
        return kernel
    is_on_cpu = model.device.type == "cpu" and dtype in cpu_attention.DTYPES
    return cpu_attention.attend_in_place if is_on_cpu else None


def _trial(reader: Reader) -> torch.Tensor:
    """The logits of a few rows that begin one after another, and then go on together."""
    rows, found = list[Any](), []
    for step, prompt in enumerate([*_TRIAL_PROMPTS, *[None] * _TRIAL_STEPS]):
        pieces = [Piece(held, [1 + step]) for held in rows]
        if prompt:
            rows.append(reader.store.open())
            pieces.append(Piece(rows[-1], prompt))
        found.append(reader.read(pieces).float())
    reader.store.clear()
    return torch.cat(found)


def _check(reader: Reader, expected: torch.Tensor) -> None:
    # Far wider than rounding. Weights that give NaN say nothing against it.
    found = _trial(reader)
    if expected.isfinite().all() and not (found - expected).std() <= 0.2 * expected.std():
        raise NotImplementedError("a trial gave other numbers")


def _reason(error: Exception) -> str:
    is_ours = isinstance(error, NotImplementedError) and str(error)
    return plain(error if is_ours else f"a trial failed with {error!r}", 200)


def _bytes_in(thing: object) -> int:
    if isinstance(thing, torch.Tensor):
        return thing.nbytes
    inner = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, list | tuple) else ()
    return sum(map(_bytes_in, inner))
