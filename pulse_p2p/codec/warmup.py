"""Loads the bf16 kernels ahead of the first patch, compiling them if this is the first run."""

import numpy as np

from pulse_p2p.codec import classes, planes, tables
from pulse_p2p.codec.change import Change, compare_rounded
from pulse_p2p.codec.intrinsics import WORD


def encoder() -> None:
    block = _shared()
    compare_rounded(block, np.zeros(WORD, np.uint32))
    classes.encode(block, block, "BF16")


def decoder() -> None:
    block = _shared()
    planes.unpack(memoryview(planes.pack(block)), WORD, block.dtype)
    classes.decode(block, memoryview(b""), "BF16")
    tables.scatter(np.zeros((0, 5), np.int64), np.zeros(0, np.int32), block)


def _shared() -> np.ndarray:
    block = np.zeros(WORD, np.uint16)
    Change(np.zeros(1, np.int32), block[:1]).write(block)
    return block
