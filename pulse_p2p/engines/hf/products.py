"""Matrix products that go through another precision than their weights have."""

import types

import torch
from torch import nn

_SLICE = 1 << 20  # weights that are cast at once, which stay in the cache
_LEAST_WEIGHTS, _LEAST_ROWS = 1 << 16, 4  # with fewer, the casts cost more than they gain


def quicken(model: nn.Module) -> None:
    """On a CPU without bf16 instructions, torch's bf16 products take five to eight times as long as fp32's.

    Those also add up in fp32 and round once, so casting first changes only the order of the sums.
    """
    if torch.backends.mkldnn.is_available() and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        for each in model.modules():
            if type(each) is nn.Linear and each.weight.is_cpu and each.weight.numel() >= _LEAST_WEIGHTS:
                each.forward = types.MethodType(_quickest, each)  # type: ignore[method-assign]


def in_slices(linear: nn.Linear, hidden: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Computed in `dtype`, and returned in that of `hidden`."""
    output, cast = hidden.new_empty(*hidden.shape[:-1], linear.out_features), hidden.to(dtype)
    rows = max(_SLICE // linear.in_features, 1)
    for start in range(0, linear.out_features, rows):
        own = slice(start, start + rows)
        bias = None if linear.bias is None else linear.bias[own].to(dtype)
        output[..., own] = nn.functional.linear(cast, linear.weight[own].to(dtype), bias)
    return output


def _quickest(linear: nn.Linear, hidden: torch.Tensor) -> torch.Tensor:
    if (
        hidden.is_cpu
        and hidden.dtype == torch.bfloat16
        and hidden.numel() >= _LEAST_ROWS * linear.in_features
    ):
        return in_slices(linear, hidden, torch.float32)
    return nn.functional.linear(hidden, linear.weight, linear.bias)
