"""The cache: one block of memory that is allocated ahead, lent out in pages, and written in place.

A page holds 32 tokens of one row, for several layers. Layers with the same window share a *table* of pages,
so a row gives back what has slid out of a window. Rollouts of one prompt share its pages. A row's recurrent
states lie in pages too. Page 0 is nobody's: it stands for a page that a row lacks.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch

from cuda_ops.attention import PAGE
from pulse_p2p.engines.hf.room import Room, confine

ENDLESS = 1 << 40  # the window of a layer that sees all
_ALIGNED = 64  # bytes
# While the block is below this share of the room, it grows by copying. Then it takes all the room, since a
# larger block would not fit beside its successor.
_SMALL = 0.1


class Layer(NamedTuple):
    """What one layer keeps of each token."""

    keys: tuple[int, int]  # heads, and their width
    values: tuple[int, int]
    window: int = ENDLESS


@dataclass(eq=False)
class Held:
    """One row's part of the cache."""

    length: int
    tables: np.ndarray  # (tables, pages)
    states: np.ndarray


class Pages:
    def __init__(
        self, layers: Sequence[Layer], states: Sequence[torch.Tensor], dtype: torch.dtype, room: Room
    ) -> None:
        """`states` are like those of one row."""
        self._layers, self._dtype, self._room = layers, dtype, room
        counts = Counter(layer.window for layer in layers)
        together = math.gcd(*counts.values())
        self.windows = [window for window, count in counts.items() for _ in range(count // together)]
        sizes = [PAGE * (math.prod(layer.keys) + math.prod(layer.values)) for layer in layers]
        slot, seen = _aligned(max(sizes, default=0) * dtype.itemsize), Counter[int]()
        self.table_of: list[int] = []
        self._offsets: list[int] = []
        for layer in layers:
            further, place = divmod(seen[layer.window], together)
            seen[layer.window] += 1
            self.table_of.append(self.windows.index(layer.window) + further)
            self._offsets.append(place * slot)
        self._states = [torch.empty_like(state, device="meta") for state in states]
        self.state_bytes = sum(_aligned(state.nbytes) for state in states)
        self._page_bytes = slot * together or self.state_bytes
        self.state_pages = -(-self.state_bytes // self._page_bytes)
        self._tables = Counter(self.windows)
        self.moves = 0  # of the block
        self.clear()

    def clear(self) -> None:
        """Frees the block. No row may be used again."""
        self._users, self._used, self._is_whole = np.ones(1, np.int32), 0, False
        self._place(torch.zeros((1, self._page_bytes), dtype=torch.uint8, device=self._room.device))

    def spare(self) -> int:
        """Bytes that rows can still get."""
        used, allocated = self._used * self._page_bytes, self.memory.nbytes - self._page_bytes
        room = self._room.bytes(allocated, used)
        # A GPU keeps an idle block, and so its graphs, unless a larger one would now fit.
        if self._is_whole and not used and (self.memory.is_cpu or room * (1 - _SMALL) > allocated):
            self.clear()
        return (min(room, allocated) if self._is_whole else room) - used

    def cost(self, start: int, stop: int, piece: int) -> int:
        """At most this many more bytes are needed at once, for a row to grow in pieces of that length."""
        further = _columns(stop) - _columns(start)
        pages = sum(n * min(further, _columns(window + piece) + 1) for window, n in self._tables.items())
        return (pages + (0 if start else self.state_pages)) * self._page_bytes

    def fork_cost(self, start: int, stop: int) -> int:
        return self.cost(0, start % PAGE + stop - start, 1)

    def open(self) -> Held:
        return Held(0, np.zeros((len(self.windows), 0), np.int32), np.zeros(0, np.int32))

    def fork(self, held: Held) -> Held:
        """A row with the same tokens. It shares the pages that are full."""
        twin = replace(held, tables=held.tables.copy(), states=held.states.copy())
        shared, own = np.split(twin.tables, [held.length // PAGE], axis=1)
        self._users[shared[shared > 0]] += 1
        for pages in (own, twin.states):
            copies = self._take(pages.size)
            self.memory[self._on_device(copies)] = self.memory[self._on_device(pages.ravel())]
            pages[:] = copies.reshape(pages.shape)
        return twin

    def close(self, held: Held) -> None:
        self._give_back(np.append(held.tables, held.states))

    def extend(self, held: Held, length: int) -> None:
        """Makes room for its tokens up to `length`. The caller writes them, and then sets `held.length`."""
        if not held.length:
            held.states = self._take(self.state_pages)
        if further := _columns(length) - held.tables.shape[1]:
            for table, window in zip(held.tables, self.windows, strict=True):
                self._give_back(behind := table[: max(held.length + 1 - window, 0) // PAGE])
                behind[:] = 0
            taken = self._take(len(self.windows) * further).reshape(len(self.windows), further)
            held.tables = np.concatenate([held.tables, taken], axis=1)

    @contextmanager
    def states(self, pages: torch.Tensor) -> Iterator[list[torch.Tensor]]:
        """Each state of the rows that have these pages. It is a copy, which is then written back."""
        words = self.memory.view(torch.int64)  # which are gathered sooner than bytes
        copied, found, start = words[pages], [], 0
        for state in self._states:
            own = copied.view(torch.uint8).flatten(1)[:, start : start + state.nbytes]
            found.append(own.view(state.dtype).unflatten(1, state.shape[1:]))
            start += _aligned(state.nbytes)
        yield found
        words[pages] = copied

    def _take(self, count: int) -> np.ndarray:
        if not count:
            return np.zeros(0, np.int32)
        if self._used + count >= len(self.memory):
            self._grow(self._used + count)
        pages = np.flatnonzero(self._users == 0)[:count].astype(np.int32)
        self._users[pages], self._used = 1, self._used + count
        # A masked NaN of an earlier row would still spoil a product.
        self.memory.index_fill_(0, self._on_device(pages), 0)
        return pages

    def _give_back(self, pages: np.ndarray) -> None:
        pages = pages[pages > 0]
        self._users[pages] -= 1
        self._used -= int(np.count_nonzero(self._users[pages] == 0))

    def _grow(self, needed: int) -> None:
        confine(self._room.device)
        old, used = self.memory, self._used * self._page_bytes
        most = self._room.bytes(old.nbytes - self._page_bytes, used) // self._page_bytes
        if needed > most:
            raise torch.OutOfMemoryError
        is_whole = 4 * needed > _SMALL * most
        memory = old.new_empty((1 + (most if is_whole else 4 * needed), self._page_bytes))
        memory[: len(old)] = old
        self._users, self._is_whole = np.pad(self._users, (0, len(memory) - len(old))), is_whole
        self._place(memory)

    def _place(self, memory: torch.Tensor) -> None:
        self.memory, self.moves = memory, self.moves + 1
        self.keys: list[torch.Tensor] = []
        self.values: list[torch.Tensor] = []
        for layer, start in zip(self._layers, self._offsets, strict=True):
            for views, (heads, width) in ((self.keys, layer.keys), (self.values, layer.values)):
                stop = start + heads * PAGE * width * self._dtype.itemsize
                views.append(memory[:, start:stop].view(self._dtype).unflatten(1, (heads, PAGE, width)))
                start = stop

    def _on_device(self, pages: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(pages.astype(np.int64)).to(self._room.device)


def _columns(tokens: int) -> int:
    return -(-tokens // PAGE)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNED) * _ALIGNED
