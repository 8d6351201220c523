"""The Triton kernels. With TRITON_INTERPRET=1 set before the import, they run on CPU tensors."""

import triton
import triton.language as tl


@triton.jit
def scatter_kernel(tiles: tl.tensor, indices: tl.tensor, values: tl.tensor, TILE: tl.constexpr) -> None:
    """One program for each row of `tiles`: (address that indices count from, first change, last change + 1).

    Addresses stand in a table so that a single launch reaches every tensor of a model.
    """
    row = tiles + 3 * tl.program_id(0).to(tl.int64)
    target = tl.load(row).to(tl.pointer_type(values.dtype.element_ty))
    at = tl.load(row + 1) + tl.arange(0, TILE)
    live = at < tl.load(row + 2)
    index = tl.load(indices + at, mask=live, other=0).to(tl.int64)
    tl.store(target + index, tl.load(values + at, mask=live), mask=live)
