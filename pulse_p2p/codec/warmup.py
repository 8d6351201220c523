"""Loads the bf16 kernels ahead of the first patch, compiling them if this is the first run."""

import numpy as np

from pulse_p2p.codec import segment


def encoder() -> bytes:
    old = np.arange(1000, dtype=np.uint16)
    return segment.encode(old, old + (old == 7), "BF16")[0]


def decoder() -> None:
    segment.apply(np.arange(1000, dtype=np.uint16), encoder(), "BF16")
