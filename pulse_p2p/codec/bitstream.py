"""The integer codes of a class segment, over 64-bit words with the least significant bit first.

Writers take a zeroed array and a bit position and return the next position. Readers take an array with
`PADDING` spare words after the `end` bit, and return -1 as the position when the bits are not a valid code.
"""

import numpy as np
from numpy import uint64 as at

from pulse_p2p.codec.intrinsics import bit_length, shift_right, trailing_zeros
from pulse_p2p.codec.jit import constant, kernel

PADDING = 4
_COUNT_ORDER = constant(2)  # exp-Golomb order of a subset's size
_ORDER_BITS = 5
_MAX_NUMBER_BITS = 34  # the difference of two 32-bit values, with room to spare


@kernel
def _put(words: np.ndarray, position: int, bits: int) -> None:
    index, offset = position >> 6, position & 63
    words[at(index)] |= bits << offset
    words[at(index + 1)] = shift_right(bits >> 1, 63 - offset)


@kernel
def _peek(words: np.ndarray, position: int) -> int:
    index, offset = position >> 6, position & 63
    return shift_right(words[at(index)], offset) | (words[at(index + 1)] << 1 << (63 - offset))


@kernel
def _put_golomb(words: np.ndarray, position: int, value: int, order: int) -> int:
    value += 1 << order
    width = bit_length(value) - 1
    position += width - order
    _put(words, position, (value - (1 << width)) << 1 | 1)
    return position + width + 1


@kernel
def _get_golomb(words: np.ndarray, position: int, end: int, order: int) -> tuple[int, int]:
    zeros = trailing_zeros(_peek(words, position))
    width = zeros + order
    position += zeros + 1
    if width > _MAX_NUMBER_BITS or position + width > end:
        return 0, -1
    return (_peek(words, position) & ((1 << width) - 1)) + (1 << width) - (1 << order), position + width


@kernel
def _rice_order(members: int, size: int) -> int:
    """Close to the best Rice parameter for `members` scattered over `size`, and so not worth sending."""
    return max(bit_length(size // max(members, 1)) - 1, 0)


@kernel
def _complement(members: np.ndarray, size: int) -> np.ndarray:
    others = np.empty(size - len(members) + 1, np.int32)
    seen = 0
    for value in range(size):
        others[value - seen] = value
        seen += seen < len(members) and members[seen] == value
    return others[: size - len(members)]


@kernel
def put_subset(words: np.ndarray, position: int, members: np.ndarray, size: int) -> int:
    """Ascending numbers below `size`: their count, then Rice-coded gaps, of the absent ones if fewer."""
    position = _put_golomb(words, position, len(members), _COUNT_ORDER)
    listed = _complement(members, size) if 2 * len(members) > size else members
    order = _rice_order(len(listed), size)
    previous = -1
    for value in listed:
        gap = value - previous - 1
        position += gap >> order
        _put(words, position, (gap & ((1 << order) - 1)) << 1 | 1)
        position += order + 1
        previous = value
    return position


@kernel
def get_subset(words: np.ndarray, position: int, end: int, size: int) -> tuple[np.ndarray, int]:
    count, position = _get_golomb(words, position, end, _COUNT_ORDER)
    if position < 0 or count > size:
        return np.empty(0, np.int32), -1
    listed = np.empty(size - count if 2 * count > size else count, np.int32)
    order = _rice_order(len(listed), size)
    value = -1
    for index in range(len(listed)):
        quotient, window = 0, _peek(words, position)
        while window & 0xFFFFFFFF == 0 and position < end:
            quotient, position = quotient + 32, position + 32
            window = _peek(words, position)
        zeros = trailing_zeros(window | 1 << 32)
        value += ((quotient + zeros) << order | shift_right(window, zeros + 1) & ((1 << order) - 1)) + 1
        position += zeros + 1 + order
        if position > end or value >= size:
            return listed[:0], -1
        listed[index] = value
    return (_complement(listed, size) if 2 * count > size else listed), position


@kernel
def _best_order(numbers: np.ndarray) -> int:
    widths = np.zeros(_MAX_NUMBER_BITS + 1, np.int64)
    for number in numbers:
        widths[bit_length(number)] += 1
    best, least = 0, 1 << 62
    for order in range(1 << _ORDER_BITS):
        cost = 0
        for width in range(_MAX_NUMBER_BITS + 1):
            cost += widths[width] * (order + 1 if width <= order else max(2 * width - order - 1, order + 3))
        if cost < least:
            best, least = order, cost
    return best


@kernel
def put_steps(words: np.ndarray, position: int, steps: np.ndarray) -> int:
    """Numbers other than zero, most of them 1 or -1: the signs, which ones are larger, and by how much."""
    larger, excess = np.empty(len(steps), np.int32), np.empty(len(steps), np.int64)
    count = 0
    for first in range(0, len(steps), 32):
        signs = 0
        for index in range(first, min(first + 32, len(steps))):
            step = steps[at(index)]
            signs |= shift_right(step, 63) << (index - first)
            larger[at(count)], excess[at(count)] = index, abs(step) - 2
            count += abs(step) > 1
        _put(words, position + first, signs)
    position = put_subset(words, position + len(steps), larger[:count], len(steps))
    if count:
        order = _best_order(excess[:count])
        _put(words, position, order)
        position += _ORDER_BITS
        for number in excess[:count]:
            position = _put_golomb(words, position, number, order)
    return position


@kernel
def get_steps(words: np.ndarray, position: int, end: int, steps: np.ndarray) -> int:
    if position + len(steps) > end:
        return -1
    for index in range(len(steps)):
        bit = position + index
        steps[index] = 1 - 2 * (words[at(bit >> 6)] >> (bit & 63) & 1)
    larger, position = get_subset(words, position + len(steps), end, len(steps))
    if len(larger):
        order = _peek(words, position) & ((1 << _ORDER_BITS) - 1)
        position += _ORDER_BITS
        for index in larger:
            number, position = _get_golomb(words, position, end, order)
            if position < 0:
                break
            steps[at(index)] *= number + 2
    return position
