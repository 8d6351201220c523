"""The 8-bit grid: each row of a matrix as whole numbers from -127 to 127, times one scale.

A row keeps its scale from version to version, so only a weight that crosses to another code changes. The
scale is renewed when the row outgrows it, or has shrunk to half its range. `cuda_ops.grid` has the same rule.
"""

import numpy as np

from pulse_p2p.codec.bitstream import PADDING, get_steps, get_subset, put_steps, put_subset
from pulse_p2p.codec.change import Change, compare
from pulse_p2p.codec.intrinsics import WORD, largest_size, put_quotients
from pulse_p2p.codec.jit import kernel

LARGEST, FRESH, SMALLEST = 127, 120, 60  # the code of a row's largest value: at most, when renewed, at least
TINY = 1e-30  # a row below this counts as zeros, since its scale would lose its own precision


def round_rows(bits: np.ndarray, dtype: str, scales: np.ndarray) -> np.ndarray:
    """The codes of whole rows. Renews `scales` where it must. A row that is not finite gets NaN."""
    if dtype == "F16":
        bits = bits.view(np.float16).astype(np.float32).view(np.uint32)
    return _round(np.ascontiguousarray(bits).reshape(len(scales), -1), scales).reshape(-1).view(np.uint8)


def expand(codes: np.ndarray, scales: np.ndarray, start: int, width: int, dtype: str) -> np.ndarray:
    """The values of a tensor's codes from element `start` on, as bits. `scales` are of all its rows."""
    return _narrow(_times(codes.view(np.int8), scales, start, width), dtype)


def values(codes: np.ndarray, scales: np.ndarray, dtype: str) -> np.ndarray:
    """As `expand`, with a scale for each code."""
    return _narrow(codes.view(np.int8).astype(np.float32) * scales, dtype)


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


def _narrow(wide: np.ndarray, dtype: str) -> np.ndarray:
    if dtype == "F16":
        with np.errstate(over="ignore"):
            return np.where(np.isnan(wide), np.uint16(0x7E00), wide.astype(np.float16).view(np.uint16))
    return _to_bf16(wide.view(np.uint32))


@kernel
def _to_bf16(bits: np.ndarray) -> np.ndarray:
    narrow = np.empty(len(bits), np.uint16)
    for index in range(len(bits)):
        own = bits[index]
        rounded = np.uint32(own + np.uint32(0x7FFF) + (own >> np.uint32(16) & np.uint32(1))) >> np.uint32(16)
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
    codes, shift, width = np.empty(rows.shape, np.int8), 32 - 8 * rows.itemsize, rows.shape[1]
    whole = width - width % WORD
    for row in range(len(rows)):
        own, out, most = rows[row], codes[row], 0
        for start in range(0, whole, WORD):
            most = max(most, largest_size(own, start) << shift)
        for index in range(whole, width):
            most = max(most, int(own[index]) << shift & 0x7FFFFFFF)
        peak, scale = np.uint32(most).view(np.float32), scales[row]
        if not np.float32(SMALLEST) * scale <= peak <= np.float32(LARGEST) * scale:
            scale = np.float32(0) if peak < np.float32(TINY) else peak * np.float32(1 / FRESH)
            scales[row] = scale = scale if most < 0x7F800000 else np.float32(np.nan)
        if not scale > 0:
            out[:] = 0
            continue
        for start in range(0, whole, WORD):
            put_quotients(out, own, start, scale)
        for index in range(whole, width):
            out[index] = np.int32(np.rint(np.uint32(own[index] << shift).view(np.float32) / scale))
    return codes
