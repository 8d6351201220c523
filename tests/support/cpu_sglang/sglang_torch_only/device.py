import torch
from sglang.srt.platforms.cpu import CpuSRTPlatform
from sglang.srt.platforms.device_mixin import PlatformEnum
from sglang.srt.platforms.interface import PlatformCapabilities

_WORD = 2**32 - 1


class TorchOnly(CpuSRTPlatform):
    # SGLang's own CPU platform calls compiled kernels. One from outside gets each layer's torch version.
    _enum = PlatformEnum.OOT
    capabilities = PlatformCapabilities()  # neither Triton nor graphs

    def post_load_model(self, model: torch.nn.Module) -> None:
        from sglang.srt.layers import sampler  # which cannot be imported until there is a platform

        sampler.murmur_hash32 = noise


def noise(seeds: torch.Tensor, positions: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """MurmurHash3 of each row's seed and position with each token: the bits that a GPU draws from."""
    seeds, state = seeds.long()[:, None], torch.tensor(0)
    for word in (seeds, seeds >> 32, positions.long()[:, None], tokens.long()):
        state = _rotated(state ^ _rotated(word * 0xCC9E2D51, 15) * 0x1B873593, 13) * 5 + 0xE6546B64
    state = (state ^ 16) & _WORD  # the key's length in bytes
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        state = (state ^ state >> shift) * factor & _WORD
    return state


def _rotated(words: torch.Tensor, bits: int) -> torch.Tensor:
    words = words & _WORD
    return (words << bits | words >> 32 - bits) & _WORD
