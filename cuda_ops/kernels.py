"""The Triton kernels. With TRITON_INTERPRET=1 set before the import, they run on CPU tensors.

Those for weights take a table of addresses, so that a single launch reaches every tensor of a model.
"""

import triton
import triton.language as tl


@triton.jit
def scatter_kernel(tiles: tl.tensor, indices: tl.tensor, values: tl.tensor, TILE: tl.constexpr) -> None:
    """A row of `tiles` is (address that indices count from, first change, end of the tensor's changes)."""
    row = tiles + 3 * tl.program_id(0).to(tl.int64)
    target = tl.load(row).to(tl.pointer_type(values.dtype.element_ty))
    at = tl.load(row + 1) + tl.arange(0, TILE)
    live = at < tl.load(row + 2)
    index = tl.load(indices + at, mask=live, other=0).to(tl.int64)
    tl.store(target + index, tl.load(values + at, mask=live), mask=live)


@triton.jit
def diff_kernel(
    spans: tl.tensor,
    counts: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    TO_BF16: tl.constexpr,
    WRITE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """A row of `spans` is (address of new, address of old, elements). The grid is (tiles, rows).

    Without WRITE it stores how many elements of each tile differ. With it, `counts` holds how many come
    before each tile, and the changes go to `indices`, `values` and the old tensor.
    """
    row = spans + 3 * tl.program_id(1)
    slot = counts + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    live = at < tl.load(row + 2)
    old = tl.load(row + 1).to(tl.pointer_type(values.dtype.element_ty)) + at
    if TO_BF16:
        # Round to nearest even on the bits, and give a NaN the bits that CUDA's own cast gives it.
        wide = tl.load(tl.load(row).to(tl.pointer_type(tl.int32)) + at, mask=live, other=0)
        rounded = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16
        new = tl.where((wide & 0x7FFFFFFF) > 0x7F800000, 0x7FFF, rounded).to(tl.int16)
    else:
        new = tl.load(tl.load(row).to(tl.pointer_type(values.dtype.element_ty)) + at, mask=live, other=0)
    differs = new != tl.load(old, mask=live, other=0)
    if WRITE:
        place = tl.load(slot) + tl.cumsum(differs.to(tl.int32), 0) - 1
        tl.store(indices + place, at, mask=differs)
        tl.store(values + place, new, mask=differs)
        tl.store(old, new, mask=differs)
    else:
        tl.store(slot, tl.sum(differs.to(tl.int32), 0))


@triton.jit
def checksum_kernel(
    spans: tl.tensor, sums: tl.tensor, like: tl.tensor, STEP: tl.constexpr, TILE: tl.constexpr
) -> None:
    """A row of `spans` is (address, elements, index of the first in its tensor). The grid is (tiles, rows).

    `like` gives the type of the elements, and is not read.
    """
    row = spans + 3 * tl.program_id(1)
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    source = tl.load(row).to(tl.pointer_type(like.dtype.element_ty))
    bits = tl.load(source + at, mask=at < tl.load(row + 1), other=0).to(tl.int64)
    if like.dtype.element_ty.primitive_bitwidth < 64:
        bits = bits & ((1 << like.dtype.element_ty.primitive_bitwidth) - 1)
    mixed = (((tl.load(row + 2) + at) * STEP) >> 32) & 0xFFFFFFFF
    slot = sums + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(slot, tl.sum(bits * ((mixed ^ (mixed >> 15)) | 1), 0))


@triton.jit
def gumbel_kernel(
    scores: tl.tensor,
    states: tl.tensor,
    best: tl.tensor,
    tokens: tl.tensor,
    vocabulary: int,
    TILE: tl.constexpr,
) -> None:
    """Stores each tile's highest score with noise, and its token. The grid is (tiles, rows)."""
    row = tl.program_id(1).to(tl.int64)
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    word = at.to(tl.uint32) * 0xCC9E2D51
    mixed = tl.load(states + row).to(tl.uint32) ^ (((word << 15) | (word >> 17)) * 0x1B873593)
    mixed = (((mixed << 13) | (mixed >> 19)) * 5 + 0xE6546B64) ^ 16
    mixed = (mixed ^ (mixed >> 16)) * 0x85EBCA6B
    mixed = (mixed ^ (mixed >> 13)) * 0xC2B2AE35
    uniform = ((mixed ^ (mixed >> 16)).to(tl.float32) + 0.5) * 2.0**-32
    # The winners are the smallest, of which 1 - uniform would keep no digits. A series does.
    series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform * 0.25)))
    waited = tl.where(uniform < 0.03, series, -tl.log(tl.maximum(1 - uniform, 2.0**-24)))
    score = tl.load(scores + row * vocabulary + at, mask=at < vocabulary, other=float("-inf"))
    highest, place = tl.max(score - tl.log(waited), 0, return_indices=True)
    slot = row * tl.num_programs(0) + tl.program_id(0)
    tl.store(best + slot, highest)
    tl.store(tokens + slot, tl.program_id(0) * TILE + place)
