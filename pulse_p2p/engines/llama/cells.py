"""llama.cpp's attention cache, as the batcher sees it: a cell for each token, which rows may share."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain

import numpy as np
import torch

from pulse_p2p.engines.batching.backend import Piece
from pulse_p2p.engines.llama.process import Process
from pulse_p2p.limits import MAX_ROWS

_EMPTY = -1  # the source of a copy that clears a row
_SCORED = 32  # tokens of a prompt whose logits are taken at once


@dataclass(eq=False)
class Held:
    row: int  # llama.cpp's number for it
    length: int = 0
    shared: list[range] = field(default_factory=list)  # stretches that others have too, as the same object


class Cells:
    """Both the store and the reader. Changes to the cache reach the worker with the next pass."""

    def __init__(self, process: Process, count: int) -> None:
        self._process, self._count = process, count
        self._open: set[Held] = set()
        self._free = [*reversed(range(MAX_ROWS))]
        self._copies: list[tuple[int, int]] = []

    @property
    def store(self) -> "Cells":
        return self

    def spare(self) -> int:
        shared = {id(each): len(each) for held in self._open for each in held.shared}
        own = sum(held.length - sum(map(len, held.shared)) for held in self._open)
        return self._count - own - sum(shared.values())

    def cost(self, start: int, stop: int, piece: int) -> int:
        return stop - start

    def fork_cost(self, start: int, stop: int) -> int:
        return stop - start

    def open(self) -> Held:
        self._open.add(held := Held(self._free.pop()))
        return held

    def fork(self, held: Held) -> Held:
        if (start := sum(map(len, held.shared))) < held.length:
            held.shared.append(range(start, held.length))
        copy = self.open()
        copy.length, copy.shared = held.length, [*held.shared]
        self._copies.append((held.row, copy.row))
        return copy

    def close(self, held: Held) -> None:
        self._open.remove(held)
        self._free.append(held.row)
        self._copies.append((_EMPTY, held.row))

    def clear(self) -> None:
        """Every row has been closed, which leaves nothing."""

    def read(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """Valid until the next pass."""
        counts = np.array([len(piece.tokens) for piece in pieces])
        tokens = np.zeros((4, counts.sum()), np.int32)
        tokens[0] = [*chain.from_iterable(piece.tokens for piece in pieces)]
        firsts = np.array([piece.held.length for piece in pieces]) - (counts.cumsum() - counts)
        tokens[1] = np.arange(tokens.shape[1]) + firsts.repeat(counts)
        tokens[2] = np.repeat([piece.held.row for piece in pieces], counts)
        tokens[3, counts.cumsum() - 1] = 1
        for held, own, _ in pieces:
            held.length += len(own)
        return self._pass(tokens)

    def score(self, prompt: Piece) -> Iterator[torch.Tensor]:
        """In the row's own cells, which the batcher has set aside for the prompt. It leaves them empty."""
        row, ids = prompt.held.row, prompt.tokens[:-1]
        for start in range(0, len(ids), _SCORED):
            own = ids[start : start + _SCORED]
            count = len(own)
            logits = self._pass(
                np.array([own, range(start, start + count), [row] * count, [1] * count], np.int32)
            )
            if start + count == len(ids):
                self._copies.append((_EMPTY, row))
            yield logits

    def _pass(self, tokens: np.ndarray) -> torch.Tensor:
        copies, self._copies = self._copies, []
        self._process.call("read", copies, tokens)
        return torch.from_numpy(self._process.logits[: tokens[3].sum()])
