"""Conversions, fused multiply-add, warp shuffles, and the tensor cores."""

import operator
from typing import Any

from llvmlite import ir
from numba import TypingError
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from ._llvm import (
    F32,
    F64,
    I32,
    I64,
    Builder,
    Context,
    Type,
    Typed,
    Value,
    architecture,
    cast,
    compute_type,
    constant,
    from_ampere,
    optional,
    ptx,
)
from ._memory import Pointer, element_type, read, require_pointer, shared_address, write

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


_INSTRUCTIONS = {
    types.float16: ("m16n8k16", "f16"),
    types.bfloat16: ("m16n8k16", "bf16"),
    types.float32: ("m16n8k8", "tf32"),
}


def _operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


@intrinsic
def load_matrices(typingctx: Context, row: Type, count: Type, transpose: Type = None) -> Typed:
    """Loads 1, 2 or 4 matrices of 8 rows by 16 bytes from shared memory, as a tuple of uint32.

    The whole warp calls it. Lane ``8 * i + r`` passes the 16-byte-aligned address of row `r` of
    matrix `i`. Lane ``4 * r + c`` receives word `c` of row `r` of each matrix. `transpose` first
    transposes each as 8 by 8 16-bit elements.
    """
    require_pointer(row, "load_matrices")
    matrices = constant(count, "load_matrices()'s count")
    if matrices not in (1, 2, 4):
        raise TypingError(f"load_matrices() loads 1, 2 or 4 matrices, not {matrices}")
    flip = ".trans" if transpose is not None and constant(transpose, "transpose") else ""
    result = types.UniTuple(types.uint32, matrices)

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        text = f"ldmatrix.sync.aligned.m8n8.x{matrices}{flip}.shared.b16"
        text += f" {_operands(0, matrices)}, [${matrices}];"
        words = ptx(
            builder, text, [I32] * matrices, [shared_address(builder, args[0])], memory=True
        )
        return context.make_tuple(builder, result, words)

    return result(row, count, optional(transpose)), codegen


@intrinsic
def round_to_tf32(typingctx: Context, value: Type) -> Typed:
    """A float32, or a uint32 holding its bits, rounded to TF32 as a uint32 for `mma` (sm_80).

    Without this the tensor cores truncate, which biases long sums towards zero.
    """
    if value not in (types.float32, types.uint32):
        raise TypingError(f"round_to_tf32() takes a float32 or a uint32, not {value}")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        return ptx(builder, "cvt.rna.tf32.f32 $0, $1;", [I32], [builder.bitcast(args[0], F32)])[0]

    return types.uint32(value), codegen


def _multiply(
    builder: Builder, shape: str, kind: str, a: list[Value], b: list[Value], c: list[Value]
) -> list[Value]:
    groups = [(0, 4), (4, len(a)), (4 + len(a), len(b)), (4 + len(a) + len(b), 4)]
    text = f"mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 "
    text += ", ".join(_operands(*group) for group in groups) + ";"
    return ptx(builder, text, [F32] * 4, [*a, *b, *c], volatile=True)


@intrinsic
def mma(typingctx: Context, c: Type, a: Type, b: Type, dtype: Type) -> Typed:
    """Adds the product of a 16-by-k and a k-by-8 fragment to the four float32 `registers` at `c`.

    The whole warp calls it. `a` and `b` are tuples of 4 and 2 uint32. `dtype` (or an array or
    pointer of it) says what they hold: float16 or bfloat16 with k = 16, or float32, read as TF32,
    with k = 8. Only float16 runs before sm_80. With ``r = lane // 4`` and ``w = lane % 4``,
    counting k in 32-bit words:

    - `a` holds (row r, word w), (r + 8, w), (r, w + 4), (r + 8, w + 4);
    - `b` holds words w and w + 4 of column r;
    - `c` holds (r, 2w), (r, 2w + 1), (r + 8, 2w), (r + 8, 2w + 1).
    """
    element = element_type(dtype)
    if element not in _INSTRUCTIONS:
        raise TypingError(f"mma() multiplies float16, bfloat16 or float32, not {element}")
    if c != Pointer(types.float32, in_registers=True):
        raise TypingError(f"mma() accumulates into registers(n, float32), not {c}")
    if (a, b) != (types.UniTuple(types.uint32, 4), types.UniTuple(types.uint32, 2)):
        raise TypingError(f"mma() takes tuples of 4 and 2 uint32, not {a} and {b}")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        left, right = (cgutils.unpack_tuple(builder, fragment) for fragment in args[1:3])

        def accumulate(shape: str, kind: str, x: list[Value], y: list[Value]) -> None:
            sums = _multiply(builder, shape, kind, x, y, read(context, builder, c, args[0], 4))
            write(context, builder, c, args[0], sums)

        if element != types.float16:
            accumulate(*_INSTRUCTIONS[element], left, right)
            return context.get_dummy_value()
        with from_ampere(builder) as (ampere, turing):
            with ampere:
                accumulate(*_INSTRUCTIONS[element], left, right)
            with turing:
                accumulate("m16n8k8", "f16", left[:2], right[:1])
                accumulate("m16n8k8", "f16", left[2:], right[1:])
        return context.get_dummy_value()

    return types.none(c, a, b, dtype), codegen


@intrinsic
def mma_float64(typingctx: Context, c: Type, a: Type, b: Type) -> Typed:
    """Adds the product of a 16-by-4 and a 4-by-8 fragment to the four float64 `registers` at `c`.

    The whole warp calls it, from sm_80. With ``r = lane // 4`` and ``w = lane % 4``, the tuple `a`
    holds elements (r, w) and (r + 8, w), `b` is element (w, r), and `c` is laid out as for `mma`.
    """
    if c != Pointer(types.float64, in_registers=True):
        raise TypingError(f"mma_float64() accumulates into registers(n, float64), not {c}")
    if (a, b) != (types.UniTuple(types.float64, 2), types.float64):
        raise TypingError(f"mma_float64() takes a pair of float64 and a float64, not {a} and {b}")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        left = cgutils.unpack_tuple(builder, args[1])

        def accumulate(first: int, x: list[Value]) -> None:
            place, n = builder.gep(args[0], [I32(first)]), 2 * len(x)
            groups = [(0, n), (n, len(x)), (n + len(x), 1), (n + len(x) + 1, n)]
            text = f"mma.sync.aligned.m{4 * n}n8k4.row.col.f64.f64.f64.f64 "
            text += ", ".join(_operands(*group) for group in groups) + ";"
            operands = [*x, args[2], *read(context, builder, c, place, n)]
            sums = ptx(builder, text, [F64] * n, operands, volatile=True)
            write(context, builder, c, place, sums)

        has_16_rows = builder.icmp_unsigned(">=", architecture(builder), I32(900))
        with builder.if_else(has_16_rows) as (hopper, ampere):
            with hopper:
                accumulate(0, left)
            with ampere:
                accumulate(0, left[:1])
                accumulate(2, left[1:])
        return context.get_dummy_value()

    return types.none(c, a, b), codegen
