"""The 8-bit grid: each group of a row's weights as whole numbers from -127 to 127, times one scale.

A group keeps its scale from version to version, so only a weight that crosses to another code changes. The
scale is renewed when the group outgrows it, or has shrunk. `cuda_ops.grid` has the same rule. Scales are the
bits of fp16 or of fp32, and there is one for each group that the codes touch.

A code is always the nearest. A step moves a weight by a few thousandths of a code, so volunteers follow the
training only through the few weights that lie at a boundary. Any slack there would hold all of them back.
"""

import numpy as np
from numpy import uint64 as at

from pulse_p2p.codec.bitstream import PADDING, get_steps, get_subset, put_steps, put_subset
from pulse_p2p.codec.change import Change, compare
from pulse_p2p.codec.intrinsics import (
    LANES,
    WORD,
    any_beyond,
    any_far,
    differing,
    largest_size,
    prefetch,
    put_products,
)
from pulse_p2p.codec.jit import kernel

LARGEST, SMALLEST = 127, 60  # the code of a group's largest value: at most, and at least
# And when it is renewed. A patch grows with this, so a short group takes less, and still rounds more finely.
FRESH_IN_ROW, FRESH_IN_GROUP = 120, 94
TINY = 1e-30  # a group below this counts as zeros, since its scale would lose its own precision
_LARGEST_F16 = 65504.0
_SURELY_NEAR = 0.4999  # codes; under a half, however the products are rounded


def round_groups(bits: np.ndarray, dtype: str, scales: np.ndarray) -> np.ndarray:
    """The codes of whole groups. Renews `scales` where it must. A group that is not finite gets NaN."""
    _round(_readable(bits, dtype), scales, codes := np.empty(bits.size, np.uint8))
    return codes


def compare_groups(bits: np.ndarray, dtype: str, scales: np.ndarray, old: np.ndarray, skipped: int) -> Change:
    """As comparing `old` with `round_groups` from element `skipped` on, in one pass over memory."""
    return Change(*_round_and_compare(_readable(bits, dtype), scales, old, skipped))


def expand(codes: np.ndarray, scales: np.ndarray, skipped: int, group: int, dtype: str) -> np.ndarray:
    """The values of codes that begin `skipped` into a group, as bits."""
    return _narrow(_times(codes.view(np.int8), scales, skipped, group), dtype)


def expand_change(
    codes: np.ndarray,
    change: Change,
    scales: np.ndarray,
    renewal: Change,
    skipped: int,
    group: int,
    dtype: str,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The positions whose code or scale changes, and their values before and after.

    As `expand`. The codes are the old ones, the scales the new ones, and `renewal` leads back to the old.
    """
    changes = change.all_positions(), change.values, renewal.all_positions(), renewal.values
    positions, wide = _moved(codes, scales, *changes, skipped, group)
    bits = _narrow(wide, dtype)
    return positions, bits[: len(positions)], bits[len(positions) :]


def encode(old: np.ndarray, change: Change) -> tuple[bytes, int]:
    """The body of a segment, and how many codes differ. Any code is as likely to change as any other."""
    if change.positions is None:
        change = compare(old, change.values)
    steps = (change.values - old[change.positions]).view(np.int8).astype(np.int64)
    words = np.zeros(2 * len(steps) + 8, np.int64)
    bits = put_steps(words, put_subset(words, 0, change.positions, len(old)), steps)
    return words.data.cast("B")[: (bits + 7) // 8].tobytes(), len(steps)


def decode(old: np.ndarray, body: memoryview) -> tuple[Change, Change] | None:
    """The change and its undoing, or None if the bytes make no sense for this block."""
    words, end = np.frombuffer(bytearray(body) + bytes(8 * PADDING + -len(body) % 8), np.int64), 8 * len(body)
    positions, at = get_subset(words, 0, end, len(old))
    steps = np.empty(len(positions), np.int64)
    if not len(positions) or not 0 <= (at := get_steps(words, at, end, steps)) > end - 8:
        return None
    before = old[positions]
    return Change(positions, before + steps.astype(np.uint8)), Change(positions, before)


def _readable(bits: np.ndarray, dtype: str) -> np.ndarray:
    """As the bits of bf16 or fp32."""
    if dtype == "F16":
        bits = bits.view(np.float16).astype(np.float32).view(np.uint32)
    return np.ascontiguousarray(bits).reshape(-1)


def _narrow(wide: np.ndarray, dtype: str) -> np.ndarray:
    """A weight near the dtype's largest may have been rounded to a code beyond it, and stays finite."""
    if dtype == "F16":
        narrow = wide.clip(-_LARGEST_F16, _LARGEST_F16).astype(np.float16)
        return np.where(np.isnan(wide), np.uint16(0x7E00), narrow.view(np.uint16))
    return _to_bf16(wide.view(np.uint32))


@kernel
def _to_bf16(bits: np.ndarray) -> np.ndarray:
    narrow = np.empty(len(bits), np.uint16)
    for index in range(len(bits)):
        own = bits[index]
        rounded = np.uint32(own + np.uint32(0x7FFF) + (own >> np.uint32(16) & np.uint32(1))) >> np.uint32(16)
        rounded -= np.uint32(rounded & np.uint32(0x7FFF) == np.uint32(0x7F80))  # infinity
        narrow[index] = np.uint32(0x7FC0) if own & np.uint32(0x7FFFFFFF) > np.uint32(0x7F800000) else rounded
    return narrow


@kernel
def _value(bits: int, width: int) -> np.float32:
    """Of a scale that has this many bytes. Numba has no fp16."""
    if width == 4:
        return np.uint32(bits).view(np.float32)
    if 0x400 <= bits < 0x7C00:
        return np.uint32((bits << 13) + 0x38000000).view(np.float32)
    size = bits & 0x7FFF
    wide = np.uint32((size << 13) + (0x38000000 if size < 0x7C00 else 0x70000000)).view(np.float32)
    wide = wide if size >= 0x400 else np.float32(size) * np.float32(2**-24)
    return wide if bits == size else -wide


@kernel
def _renewed(peak: np.float32, width: int) -> int:
    """As bits. In fp16 it is rounded up, which is never 0."""
    share = np.float32(1 / FRESH_IN_ROW) if width == 4 else np.float32(1 / FRESH_IN_GROUP)
    scale = np.float32(0) if peak < np.float32(TINY) else peak * share
    bits = int(np.float32(scale).view(np.int32))
    if width == 4:
        return bits if bits < 0x7F800000 else 0x7FC00000
    if not scale <= _LARGEST_F16:
        return 0x7E00
    return (bits - 0x38000000 + 0x1FFF) >> 13 if scale >= 2**-14 else int(np.ceil(scale * 2**24))


@kernel
def _times(codes: np.ndarray, scales: np.ndarray, skipped: int, group: int) -> np.ndarray:
    wide = np.empty(len(codes), np.float32)
    for place in range(len(scales)):
        scale, first = _value(np.int64(scales[place]), scales.itemsize), max(place * group - skipped, 0)
        for index in range(min((place + 1) * group - skipped, len(codes)) - first):
            wide[at(first + index)] = np.float32(codes[at(first + index)]) * scale
    return wide


@kernel
def _round(bits: np.ndarray, scales: np.ndarray, codes: np.ndarray) -> None:
    shift, group = 32 - 8 * bits.itemsize, len(bits) // len(scales)
    for place in range(len(scales)):
        start, most = place * group, 0
        rest, stop = start + group - group % LANES, start + group
        for index in range(start, rest, LANES):
            most = max(most, largest_size(bits, index) << shift)
        for index in range(rest, stop):
            most = max(most, int(bits[index]) << shift & 0x7FFFFFFF)
        peak, scale = np.uint32(most).view(np.float32), _value(np.int64(scales[place]), scales.itemsize)
        if not np.float32(SMALLEST) * scale <= peak <= np.float32(LARGEST) * scale:
            scales[place] = renewed = _renewed(peak, scales.itemsize)
            scale = _value(renewed, scales.itemsize)
        if not scale > 0:
            for index in range(start, stop):
                codes[index] = 0
            continue
        factor = np.float32(1) / scale  # dividing each would take longer than reading it
        for index in range(start, rest, LANES):
            prefetch(bits, index + group)
            put_products(codes, bits, index, factor)
        for index in range(rest, stop):
            codes[index] = np.int32(np.rint(np.uint32(bits[index] << shift).view(np.float32) * factor))


@kernel
def _next_unsettled(bits: np.ndarray, scales: np.ndarray, old: np.ndarray, place: int) -> int:
    """The first group from `place` on that may change. Most of 32 are ruled out with no division."""
    if not len(bits) == len(old) == LANES * len(scales):
        return place
    while place < len(scales):
        start, scale = place * LANES, _value(np.int64(scales[at(place)]), scales.itemsize)
        is_far = any_far(bits, start, old, start, scale, np.float32(_SURELY_NEAR) * scale)
        if is_far | any_beyond(old, start, LARGEST - 1) | (not any_beyond(old, start, SMALLEST)):
            break
        place += 1
    return place


@kernel
def _round_and_compare(
    bits: np.ndarray, scales: np.ndarray, old: np.ndarray, skipped: int
) -> tuple[np.ndarray, np.ndarray]:
    positions, values, count = np.empty(len(old), np.int32), np.empty(len(old), np.uint8), 0
    group = len(bits) // len(scales)
    codes, place = np.empty(group, np.uint8), _next_unsettled(bits, scales, old, 0)
    while place < len(scales):
        start = place * group
        first = start - skipped
        _round(bits[start : start + group], scales[place : place + 1], codes)
        before = old[max(first, 0) : first + group]
        lead = max(-first, 0)  # of the group, before the block
        after = codes[lead:]
        for word in range(0, len(before), WORD):
            if word + WORD <= len(before) and not differing(after, before, word):
                continue
            for index in range(word, min(word + WORD, len(before))):
                if after[index] != before[index]:
                    positions[count], values[count] = first + lead + index, after[index]
                    count += 1
        place = _next_unsettled(bits, scales, old, place + 1)
    return positions[:count].copy(), values[:count].copy()


@kernel
def _moved(
    codes: np.ndarray,
    scales: np.ndarray,
    positions: np.ndarray,
    values: np.ndarray,
    renewed: np.ndarray,
    before: np.ndarray,
    skipped: int,
    group: int,
) -> tuple[np.ndarray, np.ndarray]:
    most, end = len(positions) + group * len(renewed), len(codes)
    where, wide = np.empty(most, np.int32), np.empty((2, most), np.float32)
    count = taken = passed = index = 0
    while index < end:
        while passed < len(renewed) and (renewed[passed] + 1) * group - skipped <= index:
            passed += 1
        changed = int(positions[taken]) if taken < len(positions) else end
        rescaled = max(renewed[passed] * group - skipped, index) if passed < len(renewed) else end
        index = min(changed, rescaled)
        if index >= end:
            break
        scale = np.int64(scales[(index + skipped) // group])
        old_scale = np.int64(before[passed]) if index == rescaled else scale
        code = values[taken] if index == changed else codes[index]
        where[count] = index
        wide[0, count] = np.float32(np.int8(codes[index])) * _value(old_scale, scales.itemsize)
        wide[1, count] = np.float32(np.int8(code)) * _value(scale, scales.itemsize)
        count, taken, index = count + 1, taken + (index == changed), index + 1
    return where[:count], wide[:, :count].flatten()
