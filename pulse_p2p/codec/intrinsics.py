"""Operations that Numba lacks, as portable LLVM IR: bit counts, and vector compares that yield bit masks.

LLVM lowers the vectors to whatever the CPU has. Every integer here is an int64 taken as 64 bits, since Numba
turns a mix of signed and unsigned into a float. The vector loads do not check bounds; their callers do.
"""

import logging
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.core import event
from numba.extending import intrinsic

WORD = 64  # elements that one mask covers

_I8, _I32, _I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

kernel: Callable[[Callable[..., Any]], Any] = njit(nogil=True, cache=True, error_model="numpy")


class _CompileNotice(event.Listener):
    """Explains the pause on a first run. Loading kernels from the cache does not count as compiling."""

    said = False

    def on_start(self, happened: Any) -> None:
        if not self.said and happened.data["dispatcher"].py_func.__module__.startswith(__package__):
            self.said = True
            logging.getLogger(__name__).info("Compiling kernels for this machine; later runs skip this.")

    def on_end(self, happened: Any) -> None:
        """There is nothing more to say."""


event.register("numba:compile", _CompileNotice())


def _load(context: Any, builder: Any, kind: Any, array: Any, start: Any, lanes: int) -> Any:
    data = context.make_array(kind)(context, builder, array).data
    vector = ir.VectorType(ir.IntType(kind.dtype.bitwidth), lanes)
    return builder.load(builder.bitcast(builder.gep(data, [start]), vector.as_pointer()), align=1)


def _splat(builder: Any, value: Any, vector: Any) -> Any:
    empty = ir.Constant(vector, ir.Undefined)
    first = builder.insert_element(empty, builder.trunc(value, vector.element), _I32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_I32, vector.count), None))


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
        right = _load(context, builder, new, args[1], args[2], WORD)
        return builder.bitcast(builder.icmp_unsigned("!=", left, right), _I64)

    return types.int64(old, new, types.int64), generate


@intrinsic
def class_planes(_: Any, values: Any, start: Any, shift: Any, mask: Any, base: Any) -> Any:
    """Bits 0, 1 and 2 of the classes of 64 elements, as three masks.

    An element's exponent is `(value >> shift) & mask`, and its class `clamp(exponent - base, 0, 15) // 2`.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        wide, narrow = _load(context, builder, values, args[0], args[1], WORD), ir.VectorType(_I8, WORD)
        shifted = builder.trunc(builder.lshr(wide, _splat(builder, args[2], wide.type)), narrow)
        exponent = builder.and_(shifted, _splat(builder, args[3], narrow))
        lowest, top = _splat(builder, args[4], narrow), ir.Constant(narrow, 15)
        zero = ir.Constant(narrow, None)
        above = builder.select(
            builder.icmp_unsigned(">", exponent, lowest), builder.sub(exponent, lowest), zero
        )
        level = builder.select(builder.icmp_unsigned("<", above, top), above, top)
        planes = [
            builder.bitcast(builder.icmp_signed("<", builder.shl(level, ir.Constant(narrow, by)), zero), _I64)
            for by in (6, 5, 4)
        ]
        return context.make_tuple(builder, signature.return_type, planes)

    return types.UniTuple(types.int64, 3)(values, *[types.int64] * 4), generate


@intrinsic
def count_at_most(_: Any, values: Any, start: Any, limit: Any) -> Any:
    """How many of the 16 int32 from `start` on are at most `limit`."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = _load(context, builder, values, args[0], args[1], 16)
        within = builder.icmp_signed("<=", vector, _splat(builder, args[2], vector.type))
        return builder.ctpop(builder.zext(builder.bitcast(within, ir.IntType(16)), _I64))

    return types.int64(values, types.int64, types.int64), generate
