"""Conversions, fused multiply-add and warp shuffles, for every scalar type."""

import operator
from typing import Any

from llvmlite import ir
from numba.core.errors import TypingError
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from ._elements import cast, compute_type
from ._llvm import F32, F64, I32, I64, Builder, Context, Type, Typed, Value, constant, optional
from ._memory import element_type

WARP = 32


@intrinsic
def convert(typingctx: Context, value: Type, like: Type) -> Typed:
    """`value` in the type that `like` is computed in.

    `like` is a dtype, a scalar, an array or a pointer. ``x * convert(0.5, x)`` stays float32 where
    ``x * 0.5`` would become float64.
    """
    result = compute_type(element_type(like))

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        return cast(context, builder, args[0], value, result)

    return result(value, like), codegen


@intrinsic
def fma(typingctx: Context, a: Type, b: Type, c: Type) -> Typed:
    """``a * b + c`` in the type of `c`: floats round once, integers wrap, booleans use and/or."""
    result = compute_type(element_type(c))

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        pairs = zip(args, signature.args, strict=True)
        x, y, z = (cast(context, builder, value, kind, result) for value, kind in pairs)
        if isinstance(result, types.Float):
            function = ir.FunctionType(z.type, [z.type] * 3)
            name = f"llvm.fma.f{result.bitwidth}"
            fused = cgutils.get_or_insert_function(builder.module, function, name)
            return builder.call(fused, [x, y, z])
        if isinstance(result, types.Integer):
            return builder.add(builder.mul(x, y), z)
        if result == types.boolean:
            return builder.or_(builder.and_(x, y), z)
        binary = result(result, result)
        product = context.get_function(operator.mul, binary)(builder, [x, y])
        return context.get_function(operator.add, binary)(builder, [product, z])

    return result(a, b, c), codegen


def _exchange(builder: Builder, mode: int, value: Value, lane: Value, bounds: Value) -> Value:
    """Shuffles any LLVM value, 32 bits at a time."""
    kind = value.type
    if isinstance(kind, ir.Aggregate):
        for i in range(len(kind)):
            part = _exchange(builder, mode, builder.extract_value(value, i), lane, bounds)
            value = builder.insert_value(value, part, i)
        return value
    if kind in (F32, F64):
        bits = builder.bitcast(value, I32 if kind == F32 else I64)
        return builder.bitcast(_exchange(builder, mode, bits, lane, bounds), kind)
    if kind == I64:
        halves = [builder.trunc(half, I32) for half in (value, builder.lshr(value, I64(32)))]
        low, high = (builder.zext(_exchange(builder, mode, h, lane, bounds), I64) for h in halves)
        return builder.or_(low, builder.shl(high, I64(32)))
    function = ir.FunctionType(ir.LiteralStructType([I32, ir.IntType(1)]), [I32] * 5)
    shfl = cgutils.get_or_insert_function(builder.module, function, "llvm.nvvm.shfl.sync.i32")
    moved = builder.call(shfl, [I32(-1), I32(mode), builder.zext(value, I32), lane, bounds])
    return builder.trunc(builder.extract_value(moved, 0), kind)


def _shuffle(mode: str, value: Type, lane: Type, width: Type | None) -> Typed:
    group = WARP if width is None else constant(width, "a shuffle's width")
    if group not in (1, 2, 4, 8, 16, 32):
        raise TypingError(f"a shuffle's width must be a power of two up to 32, not {group}")
    value = types.unliteral(value)

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        bounds = I32((WARP - group) << 8 | (0 if mode == "up" else WARP - 1))
        source = context.cast(builder, args[1], lane, types.int32)
        return _exchange(builder, ["idx", "up", "down", "xor"].index(mode), args[0], source, bounds)

    return value(value, lane, optional(width)), codegen


@intrinsic
def shuffle(typingctx: Context, value: Type, lane: Type, width: Type = None) -> Typed:
    """`value` as held by `lane` of this thread's group of `width` (default 32) lanes.

    `value` is any scalar or a tuple of them. All 32 lanes of the warp must make the call.
    """
    return _shuffle("idx", value, lane, width)


@intrinsic
def shuffle_xor(typingctx: Context, value: Type, mask: Type, width: Type = None) -> Typed:
    """`shuffle` from the lane whose number is this one's xor `mask`."""
    return _shuffle("xor", value, mask, width)


@intrinsic
def shuffle_down(typingctx: Context, value: Type, delta: Type, width: Type = None) -> Typed:
    """`shuffle` from `delta` lanes higher. The last lanes of a group keep their own value."""
    return _shuffle("down", value, delta, width)


@intrinsic
def shuffle_up(typingctx: Context, value: Type, delta: Type, width: Type = None) -> Typed:
    """`shuffle` from `delta` lanes lower. The first lanes of a group keep their own value."""
    return _shuffle("up", value, delta, width)
