"""A model's tensors in llama.cpp, written and checked in the swarm's terms."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from pulse_p2p.codec import pool
from pulse_p2p.engines.llama.slots import Q8_0, Slot
from pulse_p2p.errors import EngineError
from pulse_p2p.records.layout import GROUP, SCALES, Block

Edit = tuple[str, np.ndarray, np.ndarray]  # a stored tensor's name, positions in it, and their new bits


@dataclass(frozen=True)
class Plan:
    settings: dict[str, int | float | str]  # by their keys in GGUF
    slots: list[Slot]
    frequency_factors: np.ndarray
    vocabulary: int
    token_bytes: int  # in the attention cache


class Memory(Protocol):
    is_on_host: bool  # all of it, so that many threads may open slots

    def opened(self, slot: Slot, *, is_read: bool, is_written: bool) -> AbstractContextManager[np.ndarray]:
        """Its bytes."""


class Tensors:
    def __init__(self, slots: Sequence[Slot], memory: Memory) -> None:
        self._slots, self._memory = slots, memory
        self._ranges: dict[str, list[tuple[int, int, int]]] = defaultdict(list)  # with the slot's number
        for number, slot in enumerate(slots):
            source = slot.source
            self._ranges[source.tensor.name].append((source.start, source.stop, number))
            if slot.target.kind == Q8_0:
                self._ranges[SCALES].append(
                    (slot.first_scale, slot.first_scale + source.count // GROUP, number)
                )

    def fill(self, number: int, bits: np.ndarray, scales: np.ndarray | None) -> None:
        with self._memory.opened(slot := self._slots[number], is_read=False, is_written=True) as raw:
            slot.fill(raw, bits, scales)

    def write(self, edits: Sequence[Edit]) -> None:
        """In their order. Each slot is opened once."""
        due = defaultdict(list)
        for name, positions, values in edits:
            if name in self._ranges:
                order = positions.argsort(kind="stable")  # blocks were patched as their chunks came
                positions, values, ranges = positions[order], values[order], np.array(self._ranges[name])
                cuts = positions.searchsorted(ranges[:, :2])
                for n in np.flatnonzero(cuts[:, 0] < cuts[:, 1]):
                    own = slice(*cuts[n])
                    due[int(ranges[n, 2])].append((name, positions[own] - ranges[n, 0], values[own]))

        def write(number: int) -> None:
            with self._memory.opened(slot := self._slots[number], is_read=True, is_written=True) as raw:
                for name, positions, values in due[number]:
                    (slot.write_scales if name == SCALES else slot.write)(raw, positions, values)

        pool.run(write, list(due), self._threads)

    def sums(self) -> Counter[str]:
        """The checksum of each stored tensor, from what llama.cpp holds of it."""

        def read(slot: Slot) -> tuple[int, int]:
            with self._memory.opened(slot, is_read=True, is_written=False) as raw:
                return slot.sums(raw)

        found, sums = dict[Block, tuple[int, int]](), Counter[str]()
        for slot, own in zip(self._slots, pool.run(read, self._slots, self._threads), strict=True):
            if found.setdefault(slot.source, own) != own:
                raise EngineError("the two copies of its tied embedding differ")
        for source, (weights, scales) in found.items():
            sums[source.tensor.name] += weights
            sums[SCALES] += scales
        return sums

    @property
    def _threads(self) -> int | None:
        return None if self._memory.is_on_host else 1
