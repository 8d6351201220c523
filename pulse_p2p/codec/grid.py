"""The 8-bit grid: each row of a matrix as whole numbers from -127 to 127, times one scale.

A row keeps its scale from version to version, so only a weight that crosses to another code changes. The
scale is renewed when the row outgrows it, or has shrunk to half its range. `cuda_ops.grid` has the same rule.
"""

import numpy as np

from pulse_p2p.codec.bitstream import PADDING, get_steps, get_subset, put_steps, put_subset
from pulse_p2p.codec.change import Change, compare
from pulse_p2p.codec.intrinsics import WORD, differing, largest_size, prefetch, put_products
from pulse_p2p.codec.jit import kernel

LARGEST, FRESH, SMALLEST = 127, 120, 60  # the code of a row's largest value: at most, when renewed, at least
TINY = 1e-30  # a row below this counts as zeros, since its scale would lose its own precision
_LARGEST_F16 = 65504.0


def round_rows(bits: np.ndarray, dtype: str, scales: np.ndarray) -> np.ndarray:
    """The codes of whole rows. Renews `scales` where it must. A row that is not finite gets NaN."""
    return _round(_rows(bits, dtype, len(scales)), scales).reshape(-1)


def compare_rows(bits: np.ndarray, dtype: str, scales: np.ndarray, old: np.ndarray, skipped: int) -> Change:
    """As comparing `old` with `round_rows` from element `skipped` on, in one pass over memory."""
    return Change(*_round_and_compare(_rows(bits, dtype, len(scales)), scales, old, skipped))


def expand(codes: np.ndarray, scales: np.ndarray, start: int, width: int, dtype: str) -> np.ndarray:
    """The values of a tensor's codes from element `start` on, as bits. `scales` are of all its rows."""
    return _narrow(_times(codes.view(np.int8), scales, start, width), dtype)


def expand_change(
    codes: np.ndarray, change: Change, scales: np.ndarray, start: int, width: int, dtype: str
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The positions whose code or scale changes, and their values before and after.

    As `expand`, but `scales` has two columns: the old scale and the new.
    """
    positions, wide = _moved(codes, change.all_positions(), change.values, scales, start, width)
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


def _rows(bits: np.ndarray, dtype: str, count: int) -> np.ndarray:
    if dtype == "F16":
        bits = bits.view(np.float16).astype(np.float32).view(np.uint32)
    return np.ascontiguousarray(bits).reshape(count, -1)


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
def _times(codes: np.ndarray, scales: np.ndarray, start: int, width: int) -> np.ndarray:
    wide = np.empty(len(codes), np.float32)
    for row in range(start // width, -(-(start + len(codes)) // width)):
        first, stop = max(row * width - start, 0), (row + 1) * width - start
        own, out, scale = codes[first:stop], wide[first:stop], scales[row]
        for index in range(len(own)):
            out[index] = np.float32(own[index]) * scale
    return wide


@kernel
def _round(rows: np.ndarray, scales: np.ndarray) -> np.ndarray:
    codes = np.empty(rows.shape, np.uint8)
    for row in range(len(rows)):
        scales[row] = _round_row(rows[row], scales[row], codes[row], codes[row])
    return codes


@kernel
def _round_and_compare(
    rows: np.ndarray, scales: np.ndarray, old: np.ndarray, skipped: int
) -> tuple[np.ndarray, np.ndarray]:
    positions, values, count = np.empty(len(old), np.int32), np.empty(len(old), np.uint8), 0
    codes, width = np.empty(rows.shape[1], np.uint8), rows.shape[1]
    for row in range(len(rows)):
        start = row * width - skipped
        first = max(start, 0)
        before, after = old[first : start + width], codes[first - start :]
        scales[row] = _round_row(rows[row], scales[row], codes, before)
        for word in range(0, len(before), WORD):
            stop = min(word + WORD, len(before))
            if stop - word < WORD or differing(after, before, word):
                for index in range(word, stop):
                    if after[index] != before[index]:
                        positions[count], values[count] = first + index, after[index]
                        count += 1
    return positions[:count].copy(), values[:count].copy()


@kernel
def _round_row(row: np.ndarray, scale: np.float32, codes: np.ndarray, wanted: np.ndarray) -> np.float32:
    """Returns its scale. While it multiplies, the next row and `wanted` are fetched from memory."""
    shift, width, most = 32 - 8 * row.itemsize, len(row), 0
    whole = width - width % WORD
    for start in range(0, whole, WORD):
        most = max(most, largest_size(row, start) << shift)
    for index in range(whole, width):
        most = max(most, int(row[index]) << shift & 0x7FFFFFFF)
    peak = np.uint32(most).view(np.float32)
    if not np.float32(SMALLEST) * scale <= peak <= np.float32(LARGEST) * scale:
        scale = np.float32(0) if peak < np.float32(TINY) else peak * np.float32(1 / FRESH)
        scale = scale if most < 0x7F800000 else np.float32(np.nan)
    if not scale > 0:
        codes[:] = 0
        return scale
    factor = np.float32(1) / scale  # dividing each would take longer than reading it
    for start in range(0, whole, WORD):
        prefetch(row, width + start)
        prefetch(wanted, start)
        put_products(codes, row, start, factor)
    for index in range(whole, width):
        codes[index] = np.int32(np.rint(np.uint32(row[index] << shift).view(np.float32) * factor))
    return scale


@kernel
def _moved(
    codes: np.ndarray, positions: np.ndarray, values: np.ndarray, scales: np.ndarray, start: int, width: int
) -> tuple[np.ndarray, np.ndarray]:
    first, stop = start // width, -(-(start + len(codes)) // width)
    bits = scales[first:stop].view(np.uint32)  # so that a NaN equals itself
    is_renewed = bits[:, 0] != bits[:, 1]
    most = len(positions) + width * np.count_nonzero(is_renewed)
    where, wide, count, taken = np.empty(most, np.int32), np.empty((2, most), np.float32), 0, 0
    for row in range(first, stop):
        at, end = max(row * width - start, 0), min((row + 1) * width - start, len(codes))
        while True:
            upcoming = positions[taken] if taken < len(positions) else len(codes)
            if (at := at if is_renewed[row - first] else upcoming) >= end:
                break
            where[count] = at
            wide[0, count] = np.float32(np.int8(codes[at])) * scales[row, 0]
            wide[1, count] = (
                np.float32(np.int8(values[taken] if at == upcoming else codes[at])) * scales[row, 1]
            )
            count, taken, at = count + 1, taken + (at == upcoming), at + 1
    return where[:count], wide[:, :count].flatten()
