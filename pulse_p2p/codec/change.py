"""What differs between two versions of a block."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy import uint64 as at

from pulse_p2p.codec.intrinsics import WORD, differing, differing_rounded, popcount, trailing_zeros
from pulse_p2p.codec.jit import kernel

_TILE = 1 << 16  # elements, which are still in the processor's cache when they are written


@dataclass(frozen=True)
class Change:
    """New bits for some positions of a block or, without positions, for all of it."""

    positions: np.ndarray | None  # int32
    values: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.values.nbytes + (0 if self.positions is None else self.positions.nbytes)

    def all_positions(self) -> np.ndarray:
        return np.arange(len(self.values), dtype=np.int32) if self.positions is None else self.positions

    def write(self, block: np.ndarray) -> None:
        if self.positions is None:
            block[:] = self.values
        elif len(self.positions):
            _write(block, self.positions, self.values)

    def then(self, later: "Change", block: np.ndarray) -> "Change":
        """This change to `block` and a later one as one, at the cost of the two. Positions must ascend."""
        if later.positions is None:
            return later
        if self.positions is None:
            later.write(whole := self.values.copy())
            return Change(None, whole)
        return Change(*_merge(block, self.positions, self.values, later.positions, later.values))

    def in_order(self) -> "Change":
        """With ascending positions. A segment of floats gives them by their class."""
        if self.positions is None:
            return self
        order = self.positions.argsort()
        return Change(self.positions[order], self.values[order])

    def within(self, start: int, stop: int) -> "Change":
        """What it does to that range, from its start, which may lie before 0. Positions must ascend."""
        if self.positions is None:
            values = self.values[max(start, 0) : max(stop, 0)]
            return Change(np.arange(len(values), dtype=np.int32) + np.int32(max(-start, 0)), values)
        first, last = self.positions.searchsorted([start, stop])
        return Change(self.positions[first:last] - np.int32(start), self.values[first:last])

    def compact(self, block: np.ndarray) -> "Change":
        """This change, or all of `block` with it written in, whichever takes less memory."""
        if self.nbytes <= block.nbytes:
            return self
        self.write(whole := block.copy())
        return Change(None, whole)


@functools.cache
def bits_dtype(width: int) -> np.dtype:
    """Weights are always handled as unsigned integers, so that -0 and NaN compare by their bits."""
    return np.dtype(f"<u{width}")


@functools.cache
def no_change(width: int) -> Change:
    return Change(np.empty(0, np.int32), np.empty(0, bits_dtype(width)))


def compare(old: np.ndarray, new: np.ndarray) -> Change:
    """The elements of `new` that differ, in ascending order."""
    return Change(*_compare(old, new))


def catch_up(old: np.ndarray, new: np.ndarray) -> Change:
    """As `compare`, but it also writes the change into `old`."""
    return Change(*_catch_up(old, new))


def compare_rounded(old: np.ndarray, new: np.ndarray) -> Change | None:
    """As `compare`, casting fp32 to bf16 on the way. None for what is left to torch: NaN, and odd lengths."""
    if len(old) % WORD:
        return None
    positions, values, has_nan = _compare_rounded(old, new)
    return None if has_nan else Change(positions, values)


@kernel
def _compare_rounded(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray, bool]:
    masks = np.empty(len(old) // WORD, np.int64)
    for word in range(len(masks)):
        masks[word] = differing_rounded(old, new, word * WORD)
    positions = set_bits(masks)
    values, has_nan = np.empty(len(positions), np.uint16), False
    for index in range(len(positions)):
        bits = np.int64(new[at(positions[index])])
        values[index] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        has_nan |= bool(bits & 0x7FFFFFFF > 0x7F800000)
    return positions, values, has_nan


@kernel
def _write(block: np.ndarray, positions: np.ndarray, values: np.ndarray) -> None:
    for index in range(len(positions)):
        block[at(positions[index])] = values[index]


@kernel
def _merge(
    block: np.ndarray,
    first: np.ndarray,
    first_values: np.ndarray,
    second: np.ndarray,
    second_values: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    positions = np.empty(len(first) + len(second), np.int32)
    values = np.empty(len(positions), block.dtype)
    one = other = count = 0
    while one < len(first) or other < len(second):
        if other == len(second) or (one < len(first) and first[one] < second[other]):
            positions[count], values[count] = first[one], first_values[one]
            one += 1
        else:
            positions[count], values[count] = second[other], second_values[other]
            other += 1
            if one < len(first) and first[one] == positions[count]:
                one += 1
                if values[count] == block[at(positions[count])]:  # it has gone back
                    continue
        count += 1
    return positions[:count], values[:count]


@kernel
def _compare(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    words = len(old) // WORD
    masks = np.empty(words + 1, np.int64)
    for word in range(words):
        masks[word] = differing(old, new, word * WORD)
    masks[words] = 0
    for index in range(words * WORD, len(old)):
        masks[words] |= np.int64(old[index] != new[index]) << (index & 63)
    positions = set_bits(masks)
    values = np.empty(len(positions), new.dtype)
    for index in range(len(positions)):
        values[index] = new[at(positions[index])]
    return positions, values


@kernel
def _catch_up(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    positions, values, count = np.empty(len(old), np.int32), np.empty(len(old), new.dtype), 0
    for start in range(0, len(old), _TILE):
        tile = old[start : start + _TILE]
        found, bits = _compare(tile, new[start : start + _TILE])
        for index in range(len(found)):
            tile[at(found[index])] = values[at(count + index)] = bits[index]
            positions[at(count + index)] = found[index] + start
        count += len(found)
    return positions[:count].copy(), values[:count].copy()


@kernel
def set_bits(masks: np.ndarray) -> np.ndarray:
    """Their positions, found without a branch that could be mispredicted. `masks` is used up."""
    starts = np.empty(len(masks), np.int32)
    kept = count = 0
    for word in range(len(masks)):
        mask = masks[word]
        masks[at(kept)], starts[at(kept)] = mask, word * WORD
        kept += mask != 0
        count += popcount(mask)
    positions = np.empty(count, np.int32)
    word = 0
    for index in range(count):
        mask = masks[at(word)]
        positions[index] = starts[at(word)] + trailing_zeros(mask)
        mask &= mask - 1
        masks[at(word)] = mask
        word += mask == 0
    return positions
