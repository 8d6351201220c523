"""Attention over a cache that lies in pages, where each token looks at a stretch of its own row.

Keys and values are (pages, key heads, PAGE, width). A row of a *table* lists one sequence's pages in order.
Queries are (tokens, heads, width), and so is what comes back.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

from cuda_ops.dispatch import on

PAGE = 32  # tokens. A page of the widest heads in use must fit a home card's shared memory in fp32.
# That torch holds at once, so that memory grows with the cache and not its square. A CPU is quicker with few.
_MOST_SCORES, _MOST_HOST_SCORES = 1 << 25, 1 << 22
_BUSY_PROGRAMS = 1024  # that keep a GPU's memory busy; a guess until it has been timed on one


class Sight(NamedTuple):
    """What each token looks at."""

    table: torch.Tensor  # int32
    owners: torch.Tensor  # its row in the table; this and the next two are int64
    firsts: torch.Tensor
    lasts: torch.Tensor

    def of(self, tokens: slice) -> "Sight":
        return Sight(self.table, self.owners[tokens], self.firsts[tokens], self.lasts[tokens])


class Scoring(NamedTuple):
    scale: float
    cap: float = 0.0  # scores are squashed to within this, unless it is 0
    sinks: torch.Tensor | None = None  # for each head, a score whose value is zero

    @property
    def is_plain(self) -> bool:
        """Whether torch's fused attention can do it."""
        return not self.cap and self.sinks is None


Kernel = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, Sight, Scoring], torch.Tensor]


def attend_in_place(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, sight: Sight, scoring: Scoring
) -> torch.Tensor:
    """The Triton kernel. Its launch depends on shapes alone, and so can be part of a CUDA graph."""
    from cuda_ops.kernels import attention_kernel

    (count, heads, key), (_, key_heads, _, value) = query.shape, values.shape
    # Even a full batch is parted, or its longest row would finish alone. The interpreter is slow to launch.
    parts = min(max(_BUSY_PROGRAMS // (count * key_heads), 8), 32) if query.is_cuda else 2
    means = query.new_empty((count, heads, parts, value), dtype=torch.float32)
    logs = means.new_empty((count, heads, parts))
    sizes = {"GROUP": heads // key_heads, "KEY": key, "VALUE": value}
    tiles = {f"{name}_TILE": max(1 << (size - 1).bit_length(), 16) for name, size in sizes.items()}
    with on(query.device):
        attention_kernel[count, key_heads, parts](
            *(query.contiguous(), keys, values, *sight, means, logs),
            *(keys.stride(0), sight.table.stride(0), scoring.scale),
            CAP=scoring.cap,
            PAGE=PAGE,
            PRECISION="ieee" if query.dtype == torch.float32 else "tf32",  # which holds 16-bit floats exactly
            **sizes,
            **tiles,
        )
    return joined(means, logs, scoring.sinks).to(query.dtype)


def joined(means: torch.Tensor, logs: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    """Of parts, given each one's mean value and the logarithm of its weight."""
    return (_shares(logs, None if sinks is None else sinks[:, None])[..., None] * means).sum(2)


def attend_gathered(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    sight: Sight,
    scoring: Scoring,
    rows: int,
    pages: int,
) -> torch.Tensor:
    """In torch, on a copy of `pages` pages for each of `rows` sequences, whose tokens are next to each other.

    A shorter row is filled up from further pages of its table, which must hold finite numbers.
    """
    (count, heads, _), key_heads = query.shape, keys.shape[1]
    firsts, lasts = sight.firsts.view(rows, 1, -1, 1), sight.lasts.view(rows, 1, -1, 1)
    start, along = firsts[:, :, :1] // PAGE, torch.arange(pages * PAGE, device=query.device)
    columns = (start.view(rows, 1) + along[:pages]).clamp(max=sight.table.shape[1] - 1)
    chosen = sight.table[sight.owners[:: count // rows, None], columns]
    # Key heads go with the batch, and the heads that share one with the tokens, so that it is read once.
    keys, values = (
        each.transpose(0, 1)[:, chosen].view(key_heads * rows, 1, pages * PAGE, -1) for each in (keys, values)
    )
    group, at = heads // key_heads, start * PAGE + along
    whole = query.new_empty((count, heads, values.shape[-1]))
    asked, found = (
        each.view(rows, count // rows, key_heads, group, -1).permute(2, 0, 3, 1, 4) for each in (query, whole)
    )
    each_token = rows * pages * PAGE * (group if scoring.is_plain else heads)
    most = max((_MOST_SCORES if query.is_cuda else _MOST_HOST_SCORES) // each_token, 1)
    parts = asked.split(most, 3), found.split(most, 3), firsts.split(most, 2), lasts.split(most, 2)
    for some, result, first, last in zip(*parts, strict=True):
        mask = torch.where((first <= at) & (at <= last), query.new_zeros(()), -math.inf)
        mask = mask.repeat(1, 1, group, 1).expand(key_heads, -1, -1, -1, -1).flatten(0, 1)
        folded = some.reshape(key_heads * rows, 1, -1, some.shape[-1])
        if scoring.is_plain:
            own = scaled_dot_product_attention(folded, keys, values, mask, scale=scoring.scale)
        else:
            own = _weights(folded @ keys.mT, mask, scoring, some.shape) @ values
        result.copy_(own.reshape(result.shape))
    return whole


def attend_causally(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float, rows: int
) -> torch.Tensor:
    """For the first tokens of `rows` sequences, which need no pages. Keys and values are by token too."""
    group = query.shape[1] // keys.shape[1]
    query, keys, values = (each.unflatten(0, (rows, -1)).transpose(1, 2) for each in (query, keys, values))
    keys, values = (each.flatten(0, 1)[:, None].expand(-1, group, -1, -1) for each in (keys, values))
    shared = query.reshape(len(keys), group, *query.shape[2:])
    found = scaled_dot_product_attention(shared, keys, values, is_causal=True, scale=scale)
    return found.reshape(*query.shape[:3], -1).transpose(1, 2).flatten(0, 1)


def is_right(kernel: Kernel, like: torch.Tensor, key_heads: int, value: int, cap: float) -> bool:
    """Tries a kernel on a small input, with the heads, widths, dtype and device of one token's query."""
    random, (heads, key) = torch.Generator().manual_seed(0), like.shape
    memory = torch.randn(4, key_heads * PAGE * (key + value), generator=random).to(like)
    halves = memory.split([key_heads * PAGE * key, key_heads * PAGE * value], 1)
    keys, values = (each.unflatten(1, (key_heads, PAGE, -1)) for each in halves)
    table = torch.tensor([[3, 0, 2], [1, 0, 0]], dtype=torch.int32, device=like.device)
    sight = Sight(table, *torch.tensor([[1, 0], [0, 7], [2, 2 * PAGE + 3]], device=like.device))
    given = (
        torch.randn(2, heads, key, generator=random).to(like),
        keys,
        values,
        sight,
        Scoring(key**-0.5, cap),
    )
    return torch.allclose(kernel(*given), attend_gathered(*given, 2, 3), 0.02, 0.02)


def _weights(products: torch.Tensor, mask: torch.Tensor, scoring: Scoring, shape: torch.Size) -> torch.Tensor:
    """`shape` begins with the key heads, rows, heads for each key head, and tokens."""
    scores = products.float() * scoring.scale
    if scoring.cap:
        scores = (scores / scoring.cap).tanh() * scoring.cap
    sinks = None if scoring.sinks is None else scoring.sinks.view(shape[0], 1, shape[2], 1, 1)
    return _shares((scores + mask).view(*shape[:4], -1), sinks).to(products.dtype).reshape(products.shape)


def _shares(scores: torch.Tensor, sinks: torch.Tensor | None) -> torch.Tensor:
    if sinks is None:
        return scores.softmax(-1)
    return torch.cat([scores, sinks.float().expand(*scores.shape[:-1], 1)], -1).softmax(-1)[..., :-1]
