"""The seeded draw of `cuda_ops.gumbel`, on any device. On a CPU a kernel skips tokens that cannot win."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch

from cuda_ops import gumbel
from pulse_p2p.codec.jit import kernel
from pulse_p2p.records.work import GUMBEL, MIRRORED_GUMBEL

# That the auditor can follow. SGLang makes its noise from the other end of the same hash.
NOISES: dict[str, Callable[..., torch.Tensor]] = {
    GUMBEL: gumbel.noise,
    MIRRORED_GUMBEL: partial(gumbel.noise, mirrored=True),
}

_LUCKY = 1 << 22  # one hash in 1,024 is below this
_UNLUCKY_NOISE = math.log(1024)  # and no other gives more noise than this


def draw(scores: torch.Tensor, seeds: Sequence[int], positions: Sequence[int]) -> torch.Tensor:
    if scores.device.type != "cpu":
        return gumbel.gumbel_argmax(scores, seeds, positions)
    states = np.array(gumbel.states(seeds, positions), np.uint32)
    return torch.from_numpy(_draw(scores.contiguous().numpy(), states))


@kernel
def _draw(scores: np.ndarray, states: np.ndarray) -> np.ndarray:
    u32 = np.uint32
    tokens, hashes = np.zeros(len(scores), np.int64), np.empty(scores.shape[1], np.uint32)
    for row in range(len(scores)):
        state, own, best = states[row], scores[row], -np.inf
        for token in range(len(own)):  # by itself, this loop is vectorised
            word = u32(u32(token) * u32(0xCC9E2D51))
            mixed = u32(state ^ u32(u32(word << u32(15) | word >> u32(17)) * u32(0x1B873593)))
            mixed = u32(u32(u32(mixed << u32(13) | mixed >> u32(19)) * u32(5) + u32(0xE6546B64)) ^ u32(16))
            mixed = u32(u32(mixed ^ mixed >> u32(16)) * u32(0x85EBCA6B))
            mixed = u32(u32(mixed ^ mixed >> u32(13)) * u32(0xC2B2AE35))
            hashes[token] = mixed ^ mixed >> u32(16)
        for token in range(len(own)):
            if own[token] + _UNLUCKY_NOISE > best or hashes[token] < _LUCKY:
                score = own[token] - math.log(-math.log1p(-(hashes[token] + 0.5) / 2.0**32))
                if score > best:
                    best, tokens[row] = score, token
    return tokens
