"""What differs between two versions of a block."""

from dataclasses import dataclass

import numpy as np
from numpy import uint64 as at

from pulse_p2p.codec.intrinsics import WORD, differing, kernel, popcount, trailing_zeros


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

    def compact(self, new: np.ndarray) -> "Change":
        """This change or a copy of the `new` block that it leads to, whichever takes less memory."""
        return self if self.nbytes <= new.nbytes else Change(None, new.copy())


def bits_dtype(width: int) -> np.dtype:
    """Weights are always handled as unsigned integers, so that -0 and NaN compare by their bits."""
    return np.dtype(f"<u{width}")


def no_change(block: np.ndarray) -> Change:
    return Change(np.empty(0, np.int32), np.empty(0, block.dtype))


def compare(old: np.ndarray, new: np.ndarray) -> Change:
    """The elements of `new` that differ, in ascending order."""
    return Change(*_compare(old, new))


@kernel
def _write(block: np.ndarray, positions: np.ndarray, values: np.ndarray) -> None:
    for index in range(len(positions)):
        block[at(positions[index])] = values[index]


@kernel
def _compare(old: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    words = len(old) // WORD
    masks, starts = np.empty(words + 1, np.int64), np.empty(words + 1, np.int32)
    kept = count = 0
    for word in range(words):
        mask = differing(old, new, word * WORD)
        masks[at(kept)], starts[at(kept)] = mask, word * WORD
        kept += mask != 0
        count += popcount(mask)
    mask = 0
    for index in range(words * WORD, len(old)):
        mask |= np.int64(old[index] != new[index]) << (index & 63)
    masks[kept], starts[kept] = mask, words * WORD
    count += popcount(mask)

    positions, values = np.empty(count, np.int32), np.empty(count, new.dtype)
    word = 0
    for index in range(count):
        mask = masks[at(word)]
        positions[index] = starts[at(word)] + trailing_zeros(mask)
        mask &= mask - 1
        masks[at(word)] = mask
        word += mask == 0
    for index in range(count):
        values[index] = new[at(positions[index])]
    return positions, values
