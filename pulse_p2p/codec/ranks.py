"""Between an element's position in a block and its rank among the elements of its class.

One pass over the old weights builds the index: three bit planes that spell each element's class, and for
each tile of 256 elements how many of each class come before it. Both directions then cost a few dozen
instructions for each change and none for the elements between changes.
"""

import numpy as np
from numpy import uint64 as at

from pulse_p2p.codec.intrinsics import WORD, class_planes, count_at_most, differing, popcount, shift_right
from pulse_p2p.codec.jit import kernel

CLASSES = 8
TILE = 4 * WORD
_LOOKAHEAD = 16  # `count_at_most` reads this far
_NEVER = np.iinfo(np.int32).max
_SET_BITS = np.array(
    [([bit for bit in range(8) if byte >> bit & 1] + [0] * 8)[:8] for byte in range(256)], np.uint8
).ravel()


@kernel
def build_index(
    values: np.ndarray, other: np.ndarray, shift: int, base: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """The bit planes, the counts before each tile by class, the size of each class, and the differences.

    Unless `other` is empty, the same pass makes a mask for each word of where it differs from `values`:
    comparing waits for memory and classifying for the CPU, so together they cost little more than either.
    """
    whole, tiles, comparing = len(values) // TILE, len(values) // TILE + 1, len(other) > 0
    planes = np.empty(tiles * 12, np.int64)
    before = np.empty((CLASSES, tiles + _LOOKAHEAD), np.int32)
    masks = np.empty(4 * tiles if comparing else 0, np.int64)
    # The zeros that fill the last tile fall in class 0, after every real element.
    tail, other_tail = np.zeros(TILE, values.dtype), np.zeros(TILE, values.dtype)
    for index in range(whole * TILE, len(values)):
        tail[index % TILE], other_tail[index % TILE] = values[index], other[index] if comparing else 0

    before[:, 0] = 0
    a = b = c = ab = ac = bc = abc = 0  # elements so far with these class bits set
    for old, new, first, stop in ((values, other, 0, whole), (tail, other_tail, whole, tiles)):
        for tile in range(first, stop):
            for word in range(4):
                start, slot = (tile - first) * TILE + word * WORD, tile * 12 + word
                low, middle, high = class_planes(old, start, shift, base)
                planes[at(slot)], planes[at(slot + 4)], planes[at(slot + 8)] = low, middle, high
                a, b, c = a + popcount(low), b + popcount(middle), c + popcount(high)
                ab, ac = ab + popcount(low & middle), ac + popcount(low & high)
                bc, abc = bc + popcount(middle & high), abc + popcount(low & middle & high)
                if comparing:
                    masks[at(4 * tile + word)] = differing(old, new, start)
            after = at(tile + 1)
            before[0, after] = (tile + 1) * TILE - a - b - c + ab + ac + bc - abc
            before[1, after] = a - ab - ac + abc
            before[2, after] = b - ab - bc + abc
            before[3, after] = ab - abc
            before[4, after] = c - ac - bc + abc
            before[5, after] = ac - abc
            before[6, after] = bc - abc
            before[7, after] = abc

    sizes = np.empty(CLASSES, np.int64)
    for cls in range(CLASSES):
        sizes[cls] = before[cls, tiles]
        for tile in range(tiles, tiles + _LOOKAHEAD):
            before[cls, tile] = _NEVER
    sizes[0] -= tiles * TILE - len(values)
    return planes, before, sizes, masks


@kernel
def _members(planes: np.ndarray, slot: int, cls: int) -> int:
    """The elements of one word that are in class `cls`, as a mask."""
    return (
        (planes[at(slot)] ^ ((cls & 1) - 1))
        & (planes[at(slot + 4)] ^ ((cls >> 1 & 1) - 1))
        & (planes[at(slot + 8)] ^ ((cls >> 2) - 1))
    )


@kernel
def to_ranks(planes: np.ndarray, before: np.ndarray, cls: int, places: np.ndarray) -> None:
    """Replaces positions of elements of class `cls` with their ranks."""
    for index in range(len(places)):
        position = np.int64(places[index])
        tile, word = position >> 8, position >> 6 & 3
        rank = before[at(cls), at(tile)]
        for earlier in range(3):
            rank += popcount(_members(planes, tile * 12 + earlier, cls) & ((earlier - word) >> 63))
        lower_bits = (1 << (position & 63)) - 1
        places[index] = rank + popcount(_members(planes, tile * 12 + word, cls) & lower_bits)


@kernel
def to_positions(
    planes: np.ndarray, before: np.ndarray, cls: int, ranks: np.ndarray, out: np.ndarray
) -> None:
    """The positions of ascending ranks, each of which is below the size of class `cls`."""
    counts = before[cls]
    tile = 0
    for index in range(len(ranks)):
        passed = _LOOKAHEAD
        while passed == _LOOKAHEAD:
            passed = count_at_most(counts, tile + 1, ranks[index])
            tile += passed
        out[index] = tile
    # A second loop without branches, so that the CPU overlaps the cache misses of many changes.
    for index in range(len(ranks)):
        tile = out[index]
        rank = ranks[index] - counts[at(tile)]
        word = skipped = seen = 0
        for earlier in range(3):
            seen += popcount(_members(planes, tile * 12 + earlier, cls))
            beyond = (seen - rank - 1) >> 63
            word -= beyond
            skipped += (seen - skipped) & beyond
        bits, rank, bit = _members(planes, tile * 12 + word, cls), rank - skipped, 0
        for half in (32, 16, 8):
            below = popcount(shift_right(bits, bit) & ((1 << half) - 1))
            beyond = (below - rank - 1) >> 63
            bit += half & beyond
            rank -= below & beyond
        out[index] = (
            tile * TILE + word * WORD + bit + _SET_BITS[at((shift_right(bits, bit) & 255) * 8 + rank)]
        )
