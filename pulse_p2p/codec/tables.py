"""Kernels that reach many arrays in one call, through a table of their addresses.

A mixture of experts has thousands of small tensors, and a call for each would cost more than the work. The
caller answers for the addresses.
"""

import numpy as np
from numba import carray

from pulse_p2p.codec.checksum import of_range
from pulse_p2p.codec.intrinsics import pointer
from pulse_p2p.codec.jit import kernel


@kernel
def scatter(rows: np.ndarray, indices: np.ndarray, values: np.ndarray) -> None:
    """A row is (address, elements, index that the changes count from, first change, end of the changes)."""
    for address, count, offset, start, stop in rows:
        target = carray(pointer(address), count, values.dtype)[offset:]
        for at in range(start, stop):
            target[np.uint64(indices[np.uint64(at)])] = values[np.uint64(at)]


@kernel
def checksums(rows: np.ndarray, like: np.ndarray) -> np.ndarray:
    """A row is (address, elements). `like` gives the type of the elements."""
    found = np.empty(len(rows), np.uint64)
    for place in range(len(rows)):
        found[place] = of_range(carray(pointer(rows[place, 0]), rows[place, 1], like.dtype), 0)
    return found
