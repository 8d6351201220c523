"""Between an element's position in a block and its rank among the elements of its class.

One pass over the old weights builds the index: three bit planes that spell each element's class, and for
each tile of 256 elements how many of each class come before it. Both directions then cost a few dozen
instructions for each change and none for the elements between changes.
"""

import numpy as np
from numpy import uint64 as at

from pulse_p2p.codec.intrinsics import WORD, class_planes, count_at_most, kernel, popcount, shift_right

CLASSES = 8
TILE = 4 * WORD
_LOOKAHEAD = 16  # `count_at_most` reads this far
_NEVER = np.iinfo(np.int32).max
_SET_BITS = np.array(
    [([bit for bit in range(8) if byte >> bit & 1] + [0] * 8)[:8] for byte in range(256)], np.uint8
).ravel()


@kernel
def _scan(
    values: np.ndarray, first: int, shift: int, mask: int, base: int, planes: np.ndarray, before: np.ndarray
) -> None:
    """Indexes whole tiles of `values` as the tiles from `first` on."""
    start = before[:, first].copy()
    a = b = c = ab = ac = bc = abc = 0  # elements so far with these class bits set
    for tile in range(len(values) // TILE):
        for word in range(4):
            low, middle, high = class_planes(values, tile * TILE + word * WORD, shift, mask, base)
            slot = (first + tile) * 12 + word
            planes[at(slot)], planes[at(slot + 4)], planes[at(slot + 8)] = low, middle, high
            a, b, c = a + popcount(low), b + popcount(middle), c + popcount(high)
            ab, ac = ab + popcount(low & middle), ac + popcount(low & high)
            bc, abc = bc + popcount(middle & high), abc + popcount(low & middle & high)
        after = at(first + tile + 1)
        before[0, after] = start[0] + (tile + 1) * TILE - a - b - c + ab + ac + bc - abc
        before[1, after] = start[1] + a - ab - ac + abc
        before[2, after] = start[2] + b - ab - bc + abc
        before[3, after] = start[3] + ab - abc
        before[4, after] = start[4] + c - ac - bc + abc
        before[5, after] = start[5] + ac - abc
        before[6, after] = start[6] + bc - abc
        before[7, after] = start[7] + abc


@kernel
def build_index(
    values: np.ndarray, shift: int, mask: int, base: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The bit planes, the counts before each tile by class, and the size of each class."""
    whole, tiles = len(values) // TILE, len(values) // TILE + 1
    planes = np.empty(tiles * 12, np.int64)
    before = np.empty((CLASSES, tiles + 1 + _LOOKAHEAD), np.int32)
    sizes = np.empty(CLASSES, np.int64)
    last = np.zeros(TILE, values.dtype)  # the zeros that fill it fall in class 0, after every real element
    for index in range(whole * TILE, len(values)):
        last[index - whole * TILE] = values[index]
    before[:, 0] = 0
    _scan(values, 0, shift, mask, base, planes, before)
    _scan(last, whole, shift, mask, base, planes, before)
    for cls in range(CLASSES):
        sizes[cls] = before[cls, tiles]
        before[cls, tiles:] = _NEVER
    sizes[0] -= tiles * TILE - len(values)
    return planes, before, sizes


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
