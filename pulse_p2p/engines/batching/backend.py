"""What the batcher needs of whatever runs the model."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch


class Piece(NamedTuple):
    held: Any  # a row's part of the cache, whose `length` is how many tokens it has
    tokens: Sequence[int]
    experts: list[bytes] | None = None  # if they are wanted, each position's are added to it


class Store(Protocol):
    """The attention cache. Room is counted in a unit of its own."""

    def spare(self) -> int: ...

    def cost(self, start: int, stop: int, piece: int) -> int:
        """For a row to grow from one length to another, in pieces of that size."""

    def fork_cost(self, start: int, stop: int) -> int: ...

    def open(self) -> Any: ...

    def fork(self, held: Any) -> Any: ...

    def close(self, held: Any) -> None: ...

    def clear(self) -> None: ...


class Reader(Protocol):
    @property
    def store(self) -> Store: ...

    def read(self, pieces: Sequence[Piece]) -> torch.Tensor:
        """Adds each piece to its row, and returns the logits that follow it."""


@dataclass(frozen=True, kw_only=True)
class Pacing:
    """Where a prompt may be cut into pieces."""

    resumes: bool = True  # more than one token may follow on what the cache holds
    # With longrope, the longest sequence that gets the short frequencies. A pass that reaches beyond it gets
    # the long ones for all its tokens, so rows on either side are kept apart, and one that crosses starts
    # over.
    switch: float = math.inf

    def piece_end(self, start: int, prompt: int, most: int) -> int:
        """Where the next piece of a prompt ends: within `most` tokens, unless the model needs more."""
        if not self.resumes:
            return prompt
        return int(min(max(start + most, self.switch + 1 if prompt > self.switch else 0), prompt))


@dataclass(frozen=True, kw_only=True)
class Backend:
    reader: Reader
    # The logits that a prompt's tokens after the first were drawn from, a few at a time. Its row is empty.
    score: Callable[[Piece], Iterator[torch.Tensor]]
    longest: int  # the model's context
    piece: int  # tokens of prompts in one step, which holds up the others' tokens
    row_cost: int  # the store's room that there must be for each place
    pacing: Pacing = Pacing()
    lower: Callable[[int], None] = lambda _: None  # the store's room, which was this when the device ran out
    lift: Callable[[], None] = lambda: None  # it again
