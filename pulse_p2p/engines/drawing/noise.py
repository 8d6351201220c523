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

_GROUP = 128  # tokens that are passed over together if none of them can win
_LOWEST = -3e38  # above the score of a token that is ruled out


def draw(scores: torch.Tensor, seeds: Sequence[int], positions: Sequence[int]) -> torch.Tensor:
    if scores.device.type != "cpu":
        return gumbel.gumbel_argmax(scores, seeds, positions)
    states = np.array(gumbel.states(seeds, positions), np.uint32)
    return torch.from_numpy(_draw(scores.contiguous().numpy(), states))


@kernel
def _draw(scores: np.ndarray, states: np.ndarray) -> np.ndarray:
    u32, count = np.uint32, scores.shape[1]
    tokens, words, hashes = np.zeros(len(scores), np.int64), np.empty(count, u32), np.empty(count, u32)
    bounds = np.full(-(-count // _GROUP) * _GROUP, -np.inf, np.float32)
    groups = bounds.reshape(-1, _GROUP)
    for token in range(count):
        word = u32(u32(token) * u32(0xCC9E2D51))
        words[token] = u32(word << u32(15) | word >> u32(17)) * u32(0x1B873593)
    for row in range(len(scores)):
        state, own, best = states[row], scores[row], _LOWEST
        for token in range(count):  # this loop is vectorised, and so is the count below
            mixed = u32(state ^ words[token])
            mixed = u32(u32(u32(mixed << u32(13) | mixed >> u32(19)) * u32(5) + u32(0xE6546B64)) ^ u32(16))
            mixed = u32(u32(mixed ^ mixed >> u32(16)) * u32(0x85EBCA6B))
            mixed = u32(u32(mixed ^ mixed >> u32(13)) * u32(0xC2B2AE35))
            hashes[token] = mixed = u32(mixed ^ mixed >> u32(16))
            bounds[token] = own[token] + _most_noise(mixed)
        for group in range(len(groups)):
            hopeful, bar = 0, np.float32(best)
            for index in range(_GROUP):
                hopeful += groups[group, index] >= bar
            for token in range(group * _GROUP, (group + (hopeful > 0)) * _GROUP):
                if bounds[token] >= np.float32(best):
                    score = own[token] - math.log(-math.log1p(-(hashes[token] + 0.5) / 2.0**32))
                    if score > best:
                        best, tokens[row] = score, token
    return tokens


@kernel
def _most_noise(hashed: np.uint32) -> np.float32:
    """Noise is below log(2^32 / hash). Here that logarithm is rounded up, by way of a float's exponent."""
    exponent = np.float32(np.int32(hashed >> np.uint32(9))).view(np.uint32) >> np.uint32(23)
    return np.float32(np.int32(150 - np.int32(exponent))) * np.float32(0.7)
