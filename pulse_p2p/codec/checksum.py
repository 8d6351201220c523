"""`cuda_ops.checksum` for arrays in host memory, whole or as the difference that a change makes."""

import numpy as np
from numpy import uint64

from pulse_p2p.codec.change import Change
from pulse_p2p.codec.intrinsics import WORD, prefetch
from pulse_p2p.codec.jit import kernel

STEP = 0x1E3779B97F4A7C15  # as in cuda_ops, which is not imported here because it brings torch
_STRETCH = 8 * WORD


def of(bits: np.ndarray, start: int) -> int:
    """The part of a tensor's checksum that comes from its elements from `start` on."""
    return int(of_range(bits, start))


def difference(old: np.ndarray, change: Change, start: int) -> int:
    """What a change to the block `old`, which begins at `start`, will add to its tensor's checksum."""
    if change.positions is None:
        return of(change.values, start) - of(old, start)
    return between(change.positions, old.take(change.positions), change.values, start)


def of_codes(codes: np.ndarray, start: int) -> int:
    """For whole groups of 8-bit codes. Eight count as one element, which is as many times quicker."""
    return of(codes.view(np.uint64), start // 8)


def difference_of_codes(old: np.ndarray, change: Change, start: int) -> int:
    """As `difference`, for `of_codes`."""
    positions = change.all_positions()
    shifts = (positions & 7).astype(np.uint64) << uint64(3)
    return between(positions >> 3, old.take(positions) << shifts, change.values << shifts, start // 8)


def of_groups(groups: np.ndarray, start: int, first_scale: int) -> tuple[int, int]:
    """`of_codes` and `of` for the codes and the scales of Q8_0, where each scale lies before its 32 codes."""
    return _of_groups(groups.view(np.uint16), start // 8, first_scale)


def between(positions: np.ndarray, old: np.ndarray, new: np.ndarray, start: int) -> int:
    """As `difference`, from the old values at those positions alone."""
    return int(_of_changes(positions, old, new, start))


@kernel
def _factor(product: uint64) -> uint64:
    mixed = product >> uint64(32)
    return (mixed ^ (mixed >> uint64(15))) | uint64(1)


@kernel
def of_range(bits: np.ndarray, start: int) -> uint64:
    total = uint64(0)
    for first in range(0, len(bits), _STRETCH):
        for word in range(first, first + _STRETCH, WORD):
            prefetch(bits, word + _STRETCH)
        own, product = bits[first : first + _STRETCH], uint64(start + first) * uint64(STEP)
        for index in range(len(own)):
            total += uint64(own[index]) * _factor(product)
            product += uint64(STEP)
    return total


@kernel
def _of_groups(pairs: np.ndarray, first_word: int, first_scale: int) -> tuple[uint64, uint64]:
    codes = scales = uint64(0)
    for_code, for_scale = uint64(first_word) * uint64(STEP), uint64(first_scale) * uint64(STEP)
    for start in range(0, len(pairs), 17):
        prefetch(pairs, start)
        scales += uint64(pairs[uint64(start)]) * _factor(for_scale)
        for_scale += uint64(STEP)
        for place in range(4):
            word = uint64(0)
            for part in range(4):
                word |= uint64(pairs[uint64(start + 1 + 4 * place + part)]) << uint64(16 * part)
            codes += word * _factor(for_code)
            for_code += uint64(STEP)
    return codes, scales


@kernel
def _of_changes(positions: np.ndarray, old: np.ndarray, new: np.ndarray, start: int) -> uint64:
    total = uint64(0)
    for index in range(len(positions)):
        step = uint64(new[index]) - uint64(old[index])
        total += step * _factor(uint64(start + positions[index]) * uint64(STEP))
    return total
