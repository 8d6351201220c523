"""Operations that Numba lacks, as portable LLVM IR: bit counts, and work on 64 elements at once.

LLVM lowers the vectors to whatever the CPU has. Every integer here is an int64 taken as 64 bits, since Numba
turns a mix of signed and unsigned into a float. The vector loads do not check bounds; their callers do.
"""

import functools
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

WORD = 64  # elements that one mask covers
LANES = 32  # that the grid rounds at once

_AHEAD = 1024  # bytes; prefetching past the end of an array is harmless
_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)


def _address(context: Any, builder: Any, kind: Any, array: Any, start: Any, of: Any) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [start]), of.as_pointer())


def _load(context: Any, builder: Any, kind: Any, array: Any, start: Any, lanes: int) -> Any:
    vector = ir.VectorType(ir.IntType(kind.dtype.bitwidth), lanes)
    return builder.load(_address(context, builder, kind, array, start, vector), align=1)


def _prefetch(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> None:
    address = _address(context, builder, kind, array, start, _I8)
    signature = ir.FunctionType(ir.VoidType(), [address.type, _I32, _I32, _I32])
    prefetch = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
    for line in range(0, WORD * kind.dtype.bitwidth // 8, 64):
        builder.call(prefetch, [builder.gep(address, [_I64(_AHEAD + line)]), _I32(0), _I32(3), _I32(1)])


def _stream(context: Any, builder: Any, kind: Any, array: Any, start: Any) -> Any:
    """Loads a word of elements, and asks for later ones: the CPU's own prefetcher stops at each page."""
    _prefetch(context, builder, kind, array, start)
    return _load(context, builder, kind, array, start, WORD)


def _splat(builder: Any, value: Any, vector: Any) -> Any:
    empty = ir.Constant(vector, ir.Undefined)
    first = builder.insert_element(empty, builder.trunc(value, vector.element), _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, vector.count), None))


def _reduce(builder: Any, operation: str, vector: Any) -> Any:
    kind = vector.type
    name = f"llvm.vector.reduce.{operation}.v{kind.count}{kind.element}"
    function = cgutils.get_or_insert_function(builder.module, ir.FunctionType(kind.element, [kind]), name)
    return builder.call(function, [vector])


def _opaque(builder: Any, bits: Any) -> Any:
    """Costs nothing, and keeps LLVM from redoing later work on a mask with the vectors that it came from."""
    return builder.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", [bits], side_effect=False)


@intrinsic
def pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], cgutils.voidptr_t)

    return types.voidptr(types.int64), generate


@intrinsic
def prefetch(_: Any, values: Any, start: Any) -> Any:
    """Asks for 64 elements that lie a little past `start`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        _prefetch(context, builder, values, *args)

    return types.void(values, types.int64), generate


@intrinsic
def popcount(_: Any, bits: Any) -> Any:
    return types.int64(types.int64), lambda context, builder, signature, args: builder.ctpop(args[0])


@intrinsic
def trailing_zeros(_: Any, bits: Any) -> Any:
    """64 for zero."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], ir.IntType(1)(0))

    return types.int64(types.int64), generate


@intrinsic
def bit_length(_: Any, bits: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sub(_I64(64), builder.ctlz(args[0], ir.IntType(1)(0)))

    return types.int64(types.int64), generate


@intrinsic
def shift_right(_: Any, bits: Any, by: Any) -> Any:
    """Shifts zeros in. `by` is below 64."""
    return types.int64(types.int64, types.int64), lambda context, builder, _, args: builder.lshr(*args)


@intrinsic
def differing(_: Any, old: Any, new: Any, start: Any) -> Any:
    """Bit i is set where `old[start + i] != new[start + i]`, for 64 elements."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        left = _load(context, builder, old, args[0], args[2], WORD)
        right = _stream(context, builder, new, args[1], args[2])
        return builder.bitcast(builder.icmp_unsigned("!=", left, right), _I64)

    return types.int64(old, new, types.int64), generate


@intrinsic
def differing_rounded(_: Any, old: Any, new: Any, start: Any) -> Any:
    """As `differing`, for bf16 `old` and fp32 `new` rounded to nearest even. A NaN in `new` always counts."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        narrow = _load(context, builder, old, args[0], args[2], WORD)
        wide = _load(context, builder, new, args[1], args[2], WORD)
        each = functools.partial(ir.Constant, wide.type)
        odd = builder.and_(builder.lshr(wide, each(16)), each(1))
        rounded = builder.lshr(builder.add(builder.add(wide, each(0x7FFF)), odd), each(16))
        is_nan = builder.icmp_signed(">", builder.and_(wide, each(0x7FFFFFFF)), each(0x7F800000))
        differs = builder.icmp_unsigned("!=", rounded, builder.zext(narrow, wide.type))
        return builder.bitcast(builder.or_(differs, is_nan), _I64)

    return types.int64(old, new, types.int64), generate


@intrinsic
def class_planes(_: Any, values: Any, start: Any, shift: Any, base: Any) -> Any:
    """Bits 0, 1 and 2 of the classes of 64 elements, as three masks.

    An element's exponent lies from bit `shift` up to its sign, and its class is
    `clamp(exponent - base, 0, 15) // 2`. Here the class is moved to the top of a byte, so that one
    saturating pack does the clamping.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide = _stream(context, builder, values, args[0], args[1])
        kind, narrow = wide.type, ir.VectorType(_I8, WORD)
        level = builder.and_(wide, ir.Constant(kind, (1 << kind.element.width - 1) - 1))
        level = builder.sub(level, _splat(builder, builder.shl(args[3], args[2]), kind))
        level = builder.ashr(level, _splat(builder, builder.sub(args[2], _I64(4)), kind))
        for order, bound in ((">", ir.Constant(kind, None)), ("<", ir.Constant(kind, 255))):
            level = builder.select(builder.icmp_signed(order, level, bound), level, bound)
        level, planes = builder.trunc(level, narrow), []
        for by in (2, 1, 0):
            top = builder.icmp_signed(
                "<", builder.shl(level, ir.Constant(narrow, by)), ir.Constant(narrow, None)
            )
            planes.append(_opaque(builder, builder.bitcast(top, _I64)))
        return context.make_tuple(builder, signature.return_type, planes)

    return types.UniTuple(types.int64, 3)(values, *[types.int64] * 3), generate


@intrinsic
def count_at_most(_: Any, values: Any, start: Any, limit: Any) -> Any:
    """How many of the 16 int32 from `start` on are at most `limit`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _load(context, builder, values, args[0], args[1], 16)
        within = builder.icmp_signed("<=", vector, _splat(builder, args[2], vector.type))
        return builder.ctpop(builder.zext(builder.bitcast(within, ir.IntType(16)), _I64))

    return types.int64(values, types.int64, types.int64), generate


@intrinsic
def largest_size(_: Any, values: Any, start: Any) -> Any:
    """The bits of the largest of 32 floats, without its sign. NaN counts as larger than infinity."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = _load(context, builder, values, args[0], args[1], LANES)
        sizes = builder.and_(bits, ir.Constant(bits.type, (1 << values.dtype.bitwidth - 1) - 1))
        return builder.zext(_reduce(builder, "umax", sizes), _I64)

    return types.int64(values, types.int64), generate


@intrinsic
def put_products(_: Any, out: Any, values: Any, start: Any, factor: Any) -> Any:
    """Multiplies 32 bf16 or fp32, and writes the nearest whole numbers, which must fit, to `out` as int8."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ints, floats, narrow = (ir.VectorType(each, LANES) for each in (_I32, ir.FloatType(), _I8))
        bits = builder.zext(_load(context, builder, values, args[1], args[2], LANES), ints)
        bits = builder.shl(bits, ir.Constant(ints, 32 - values.dtype.bitwidth))
        by = _splat(builder, builder.bitcast(args[3], _I32), ints)
        products = builder.fmul(builder.bitcast(bits, floats), builder.bitcast(by, floats))
        # Floats of this size are 1 apart, so the sum is rounded to even, and its low bits are the result.
        whole = builder.bitcast(builder.fadd(products, ir.Constant(floats, [1.5 * 2**23] * LANES)), ints)
        target = _address(context, builder, out, args[0], args[2], narrow)
        builder.store(builder.trunc(whole, narrow), target, align=1)

    return types.void(out, values, types.int64, types.float32), generate


@intrinsic
def any_far(_: Any, values: Any, start: Any, codes: Any, first: Any, scale: Any, near: Any) -> Any:
    """Whether any of 32 bf16 or fp32 is NaN, or is not less than `near` from its int8 code times `scale`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        ints, floats = (ir.VectorType(each, LANES) for each in (_I32, ir.FloatType()))
        _prefetch(context, builder, values, args[0], args[1])
        _prefetch(context, builder, codes, args[2], args[3])
        bits = builder.zext(_load(context, builder, values, args[0], args[1], LANES), ints)
        wide = builder.bitcast(builder.shl(bits, ir.Constant(ints, 32 - values.dtype.bitwidth)), floats)
        held = builder.sitofp(_load(context, builder, codes, args[2], args[3], LANES), floats)
        by, limit = (_splat(builder, builder.bitcast(each, _I32), ints) for each in args[4:])
        product = builder.fmul(held, builder.bitcast(by, floats), flags=["contract"])
        off = builder.bitcast(builder.fsub(wide, product, flags=["contract"]), ints)
        far = builder.icmp_signed(">=", builder.and_(off, ir.Constant(ints, 0x7FFFFFFF)), limit)
        return builder.icmp_unsigned("!=", builder.bitcast(far, _I32), _I32(0))

    return types.boolean(values, types.int64, codes, types.int64, types.float32, types.float32), generate


@intrinsic
def any_beyond(_: Any, codes: Any, start: Any, limit: Any) -> Any:
    """Whether any of 32 int8 is further from 0 than `limit`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        own = _load(context, builder, codes, args[0], args[1], LANES)
        sizes = builder.select(
            builder.icmp_signed("<", own, ir.Constant(own.type, None)), builder.neg(own), own
        )
        beyond = builder.icmp_unsigned(">", sizes, _splat(builder, args[2], own.type))
        return builder.icmp_unsigned("!=", builder.bitcast(beyond, _I32), _I32(0))

    return types.boolean(codes, types.int64, types.int64), generate
