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


# Or it would be compiled again for each way that these happen to be aligned.
@triton.jit(do_not_specialize=["table", "owners", "firsts", "lasts", "table_stride"])
def attention_kernel(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    owners: tl.tensor,
    firsts: tl.tensor,
    lasts: tl.tensor,
    means: tl.tensor,
    logs: tl.tensor,
    page_stride: int,
    table_stride: int,
    scale: float,
    CAP: tl.constexpr,
    GROUP: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    PAGE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Attends to a part of one token's pages, for the heads that share one key head.

    The grid is (tokens, key heads, parts). It stores the weighted mean of the part's values, and the
    logarithm of their weight, by which the parts are then joined.
    """
    token, head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    member, slot = tl.arange(0, GROUP_TILE), tl.arange(0, PAGE)
    along_key, along_value = tl.arange(0, KEY_TILE)[None, :], tl.arange(0, VALUE_TILE)[None, :]
    own = (token * tl.num_programs(1) + head) * GROUP + member
    is_member = member < GROUP
    asked = tl.load(
        query + own[:, None] * KEY + along_key, mask=is_member[:, None] & (along_key < KEY), other=0.0
    ).to(tl.float32)
    first, last = tl.load(firsts + token), tl.load(lasts + token)
    pages = table + tl.load(owners + token) * table_stride
    top, weight = tl.full([GROUP_TILE], float("-inf"), tl.float32), tl.zeros([GROUP_TILE], tl.float32)
    total = tl.zeros([GROUP_TILE, VALUE_TILE], tl.float32)
    column = first // PAGE + part
    while column * PAGE <= last:
        start, at = tl.load(pages + column).to(tl.int64) * page_stride, column * PAGE + slot
        is_seen, line = (at >= first) & (at <= last), (head * PAGE + slot)[:, None]
        key = tl.load(
            keys + start + line * KEY + along_key, mask=is_seen[:, None] & (along_key < KEY), other=0.0
        )
        value = tl.load(
            values + start + line * VALUE + along_value,
            mask=is_seen[:, None] & (along_value < VALUE),
            other=0.0,
        )
        scores = tl.dot(asked, tl.trans(key.to(tl.float32)), input_precision=PRECISION) * scale
        if CAP > 0:
            scores = CAP * (2 / (1 + tl.exp(-2 / CAP * scores)) - 1)
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        kept, shares = tl.exp(top - higher), tl.exp(scores - higher[:, None])
        weight = weight * kept + tl.sum(shares, 1)
        total = total * kept[:, None] + tl.dot(shares, value.to(tl.float32), input_precision=PRECISION)
        top = higher
        column += tl.num_programs(2)
    weight = tl.maximum(weight, 1.0)  # which it is anyway, unless the part has no page
    own = own * tl.num_programs(2) + part
    tl.store(logs + own, top + tl.log(weight), mask=is_member)
    tl.store(
        means + own[:, None] * VALUE + along_value,
        total / weight[:, None],
        mask=is_member[:, None] & (along_value < VALUE),
    )


@triton.jit
def _widened(row: tl.tensor, at: tl.tensor, live: tl.tensor, TO_BF16: tl.constexpr) -> tl.tensor:
    """The fp32 bits of some elements, which are stored as those of bf16 or fp32."""
    bits = tl.load(row + at, mask=live, other=0).to(tl.int32)
    if row.dtype.element_ty.primitive_bitwidth == 16:
        bits = bits << 16
    if TO_BF16:
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
        bits = tl.where((bits & 0x7FFFFFFF) > 0x7F800000, bits, rounded)
    return bits


@triton.jit
def _scale(bits: tl.tensor) -> tl.tensor:
    """In fp32, from the bits of fp16 or fp32."""
    if bits.dtype.primitive_bitwidth == 16:
        value = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = bits.to(tl.float32, bitcast=True)
    return value


@triton.jit
def grid_kernel(
    new: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    counts: tl.tensor,
    indices: tl.tensor,
    values: tl.tensor,
    height: int,
    WIDTH: tl.constexpr,
    LARGEST: tl.constexpr,
    RENEWED: tl.constexpr,
    SMALLEST: tl.constexpr,
    TINY: tl.constexpr,
    TO_BF16: tl.constexpr,
    WRITE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """One program for `ROWS` rows, which is 1 unless `COLUMNS` covers them. `scales` are bits.

    WRITE and `counts` are as in `diff_kernel`, but `counts` begins with a 0. The launch that counts also
    settles the scales. The one that writes skips a program without changes.
    """
    program = tl.program_id(0)
    rows = program * ROWS + tl.arange(0, ROWS)
    held = tl.load(scales + rows, mask=rows < height, other=0)
    count = 0
    if WRITE:
        count = tl.load(counts + program)
        is_needed = tl.load(counts + program + 1) > count
    else:
        most = tl.zeros([ROWS], tl.int32)
        for start in range(0, WIDTH, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            live = (rows[:, None] < height) & (columns < WIDTH)
            bits = _widened(new, rows[:, None] * WIDTH + columns, live, TO_BF16)
            most = tl.maximum(most, tl.max(bits & 0x7FFFFFFF, 1))
        peak = most.to(tl.float32, bitcast=True)
        wide = tl.where(peak < TINY, 0.0, peak * RENEWED)
        fresh = wide.to(tl.int32, bitcast=True)
        if scales.dtype.element_ty.primitive_bitwidth == 16:
            small = tl.ceil(tl.where(wide < 1.0, wide, 0.0) * 16777216.0).to(tl.int32)
            fresh = tl.where(fresh >= 0x38800000, (fresh - 0x37FFE001) >> 13, small)
            fresh = tl.where((most < 0x7F800000) & (fresh < 0x7C00), fresh, 0x7E00)
        else:
            fresh = tl.where(most < 0x7F800000, fresh, 0x7FC00000)
        old = _scale(held)
        held = tl.where((SMALLEST * old <= peak) & (peak <= LARGEST * old), held, fresh.to(held.dtype))
        tl.store(scales + rows, held, mask=rows < height)
        is_needed = program >= 0
    if is_needed:
        scale = _scale(held)[:, None]
        factor = tl.div_rn(1.0, tl.where(scale > 0, scale, 1.0))
        for start in range(0, WIDTH, COLUMNS):
            columns = start + tl.arange(0, COLUMNS)[None, :]
            live = (rows[:, None] < height) & (columns < WIDTH)
            at = rows[:, None] * WIDTH + columns
            ratio = tl.where(
                scale > 0, _widened(new, at, live, TO_BF16).to(tl.float32, bitcast=True) * factor, 0.0
            )
            # Beside 1.5 * 2^23, fp32 has no fractions, so the sum rounds to the nearest even code.
            code = ((ratio + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000).to(tl.int8)
            differs = code != tl.load(codes + at, mask=live, other=0)
            in_rows = tl.sum(differs.to(tl.int32), 1)
            if WRITE:
                earlier = tl.cumsum(in_rows, 0) - in_rows
                place = count + earlier[:, None] + tl.cumsum(differs.to(tl.int32), 1) - 1
                tl.store(indices + place, at, mask=differs)
                tl.store(values + place, code, mask=differs)
                tl.store(codes + at, code, mask=differs)
            count += tl.sum(in_rows, 0)
    if not WRITE:
        tl.store(counts + program + 1, count)
