"""A segment: the coded changes of one block, with a checksum of the result."""

import enum
import struct

import numpy as np
import xxhash

from pulse_p2p.codec import classes, grid, planes
from pulse_p2p.codec.change import Change, compare, no_change
from pulse_p2p.errors import Malformed, WrongBase
from pulse_p2p.records.layout import GRID_DTYPES


class Mode(enum.IntEnum):
    SAME = 0  # no body
    CLASSES = 1  # see classes.py
    PLAIN = 2  # byte planes of old XOR new
    WHOLE = 3  # byte planes of new; needs no base
    STEPS = 4  # see grid.py


_HEAD = struct.Struct("<BQ")  # the mode, and xxh3 of the new block


def encode(
    old: np.ndarray | None, new: np.ndarray, dtype: str, change: Change | None = None
) -> tuple[bytes, int]:
    """The segment from `old` to `new`, and how many elements differ. Their `change` can spare a pass."""
    if old is None:
        return _join(Mode.WHOLE, new, planes.pack(new)), len(new)
    if dtype in classes.EXPONENTS:
        body, changed = classes.encode(old, new, dtype)
    elif dtype in GRID_DTYPES:
        body, changed = grid.encode(old, change or Change(None, new))
    else:
        body, changed = None, int(np.count_nonzero(old != new))
    if not changed:
        return _join(Mode.SAME, new, b""), 0
    if body is None or len(body) > new.nbytes // 2:
        plain = planes.pack(old ^ new)
        if body is None or len(plain) < len(body):
            return _join(Mode.PLAIN, new, plain), changed
    return _join(Mode.STEPS if dtype in GRID_DTYPES else Mode.CLASSES, new, body), changed


def needs_base(segment: bytes) -> bool:
    return segment[:1] != bytes([Mode.WHOLE])


def apply(block: np.ndarray, segment: bytes, dtype: str) -> None:
    """Patches `block` in place. After an error, the block is not to be trusted."""
    change, _ = decode(block, segment, dtype)
    change.write(block)
    check(block, segment)


def decode(block: np.ndarray, segment: bytes, dtype: str) -> tuple[Change, Change]:
    """The change and its undoing. Writes nothing, and stays in bounds on any bytes and any block."""
    if len(segment) < _HEAD.size:
        raise Malformed("a segment is cut short")
    mode, body = segment[0], memoryview(segment)[_HEAD.size :]
    if mode == Mode.SAME and not len(body):
        return no_change(block.itemsize), no_change(block.itemsize)
    if (mode == Mode.CLASSES and dtype in classes.EXPONENTS) or (mode == Mode.STEPS and dtype in GRID_DTYPES):
        decoded = grid.decode(block, body) if mode == Mode.STEPS else classes.decode(block, body, dtype)
        if decoded is None:
            raise WrongBase("the segment does not fit the block")
        return decoded[0], decoded[1].compact(block)
    if mode == Mode.PLAIN:
        flipped = planes.unpack(body, len(block), block.dtype)
        new = flipped ^ block
        if np.count_nonzero(flipped) * (4 + block.itemsize) > block.nbytes:  # positions would take more room
            return Change(None, new), Change(None, block.copy())
        return compare(block, new), compare(new, block)
    if mode == Mode.WHOLE:
        return Change(None, planes.unpack(body, len(block), block.dtype)), Change(None, block.copy())
    raise Malformed(f"a segment of mode {mode} is not valid here")


def matches(block: np.ndarray, segment: bytes) -> bool:
    """Whether `block` is what the segment leads to."""
    return _checksum(block) == _HEAD.unpack_from(segment)[1]


def check(block: np.ndarray, segment: bytes) -> None:
    if not matches(block, segment):
        raise WrongBase("the patched block fails its checksum")


def _join(mode: Mode, new: np.ndarray, body: bytes) -> bytes:
    return _HEAD.pack(mode, _checksum(new)) + body


def _checksum(block: np.ndarray) -> int:
    state = xxhash.xxh3_64()
    state.update(block.data)  # unlike the one-shot function, this releases the GIL
    return state.intdigest()
