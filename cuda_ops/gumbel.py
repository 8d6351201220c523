"""Draws tokens with noise that anyone who knows the seed can make again.

The argmax of log-probabilities plus Gumbel noise is an exact sample. The noise of a token is

    hash  = MurmurHash3_x86_32 of four little-endian words: the seed's low and high half, position, token id
    noise = -log(-log(1 - (hash + 0.5) / 2^32))

where `position` is that of the last token read, from 0. vLLM's sampler for GPUs uses the same function.
"""

from collections.abc import Sequence
from typing import TypeVar

import torch

from cuda_ops.dispatch import on, use_kernel

TILE = 1024  # tokens for each program; a guess until it has been timed on a GPU
_WORD = 0xFFFFFFFF

Words = TypeVar("Words", int, torch.Tensor)


def states(seeds: Sequence[int], positions: Sequence[int]) -> list[int]:
    """Of the hash, for each row, before the token id goes in."""
    return [
        _mix(_mix(_mix(0, seed & _WORD), seed >> 32 & _WORD), position)
        for seed, position in zip(seeds, positions, strict=True)
    ]


def noise(
    seed: int, position: int, vocabulary: int, device: torch.device | None = None, *, mirrored: bool = False
) -> torch.Tensor:
    """For each token id, in fp32. `mirrored` inverts the bits of the hash first."""
    return _noise(torch.tensor(states([seed], [position]), device=device), vocabulary, mirrored * _WORD)[0]


def gumbel_argmax(
    scores: torch.Tensor, seeds: Sequence[int], positions: Sequence[int], *, kernel: bool | None = None
) -> torch.Tensor:
    """A token for each row of fp32 `scores`. `kernel` forces the kernel on or off."""
    begun = torch.tensor(states(seeds, positions), device=scores.device)
    if not use_kernel(scores.device, kernel, _trial):
        return (scores + _noise(begun, scores.shape[1])).argmax(-1)
    from cuda_ops.kernels import gumbel_kernel

    shape = len(scores), -(-scores.shape[1] // TILE)
    best, tokens = scores.new_empty(shape), scores.new_empty(shape, dtype=torch.int64)
    with on(scores.device):
        gumbel_kernel[shape[::-1]](scores.contiguous(), begun, best, tokens, scores.shape[1], TILE=TILE)
    return tokens.gather(1, best.argmax(-1, keepdim=True))[:, 0]


def _noise(begun: torch.Tensor, vocabulary: int, flipped: int = 0) -> torch.Tensor:
    mixed = _mix(begun[:, None], torch.arange(vocabulary, device=begun.device)) ^ 16
    mixed = (mixed ^ mixed >> 16) * 0x85EBCA6B & _WORD
    mixed = (mixed ^ mixed >> 13) * 0xC2B2AE35 & _WORD
    uniform = (((mixed ^ mixed >> 16 ^ flipped) + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return -(-(-uniform).log1p()).log()


def _mix(state: Words, word: Words) -> Words:
    word = word * 0xCC9E2D51 & _WORD
    state = state ^ (word << 15 | word >> 17) * 0x1B873593 & _WORD
    return (state << 13 | state >> 19) * 5 + 0xE6546B64 & _WORD


def _trial(device: torch.device) -> bool:
    scores, rows = torch.linspace(0, 1, 8 * (TILE + 5)).view(8, -1), range(2**62, 2**62 + 8)
    found = gumbel_argmax(scores.to(device), rows, range(8), kernel=True)
    return found.tolist() == gumbel_argmax(scores, rows, range(8), kernel=False).tolist()
