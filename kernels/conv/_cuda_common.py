"""What the CUDA kernels share.

Each takes flat arrays, their sizes, and the strides of x and out. Weights are dense: (channels, kh,
kw) if the spec says `taps_last`, else (kh, kw, channels). Grids have one axis, since y and z stop
at 65,535.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from numba import cuda
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from nbtune import Config

from .. import _codegen, _expr
from .._codegen.internals import Signature
from .._codegen.values import emitting
from ..primitives import load, unroll
from ..primitives._index import Index, index_type
from ..primitives._llvm import I64, Builder, Context, Type, Typed, Value, ptx
from ..primitives._memory import GLOBAL_SPACE, Pointer, shared_address
from . import _borders
from ._spec import ZEROS

Array: TypeAlias = types.Array

SHARED_BYTES = 48 << 10
FEWEST_BLOCKS = 256  # fewer leave a large GPU idle
PLAUSIBLE = 3  # times the least estimated cost: no GPU has confirmed the estimates

device = cuda.jit(device=True, forceinline=True)
_inlined = lru_cache(maxsize=16)(device)  # a Numba type refers to its function weakly


class Coverage(NamedTuple):
    """How many blocks cover a call under one config, or else why the config cannot run it."""

    blocks: int
    obstacle: str | None


def contenders(configs: list[Config], cost: Callable[[Config], float], pace: int) -> list[Config]:
    """The plausible configs, cheapest first: `pace` of them for every two cores at hand."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    ranked = sorted(configs, key=cost)
    plausible = sum(cost(config) <= PLAUSIBLE * cost(ranked[0]) for config in ranked)
    return ranked[: max(pace, min(plausible, pace * (cores or 1) // 2))]


@intrinsic
def as_indices(typing_context: Context, numbers: Type, wide: Type) -> Typed | None:
    """A named tuple of integers as 32-bit indices or, if `wide`, as int64."""
    if not isinstance(wide, types.BooleanLiteral):
        return None
    kind = types.int64 if wide.literal_value else index_type
    result = types.NamedUniTuple(kind, len(numbers), numbers.instance_class)

    def lower(
        context: Context, builder: Builder, signature: Signature, values: list[Value]
    ) -> Value:
        given = zip(cgutils.unpack_tuple(builder, values[0]), numbers, strict=True)
        members = [context.cast(builder, *member, kind) for member in given]
        # Seeing a parameter, NVVM would fetch it and redo the arithmetic on it for every row.
        move = f"mov.b{kind.bitwidth} $0, $1;"
        moved = [ptx(builder, move, [member.type], [member])[0] for member in members]
        return context.make_tuple(builder, result, moved)

    return result(numbers, wide), lower


@intrinsic
def as_wide_as(typing_context: Context, number: Type, like: Type) -> Typed:
    """An integer as an index of the same width as `like`."""

    def lower(
        context: Context, builder: Builder, signature: Signature, values: list[Value]
    ) -> Value:
        return context.cast(builder, values[0], number, like)

    return like(number, like), lower


@device
def thread_number(like: Index) -> Index:
    """This thread's number in the grid, as wide as `like`."""
    return as_wide_as(cuda.blockIdx.x, like) * cuda.blockDim.x + cuda.threadIdx.x


@device
def split(number: Index, radix: Index) -> tuple[Index, Index]:
    """`divmod`, with one division."""
    quotient = number // radix
    return quotient, number - quotient * radix


@intrinsic
def advance(typing_context: Context, p: Type, count: Type) -> Typed:
    """`p + count` for a pointer into global memory, in one instruction.

    Left to itself, NVVM merges the offsets of a tile and spends three on each address.
    """

    def lower(
        context: Context, builder: Builder, signature: Signature, values: list[Value]
    ) -> Value:
        if count.bitwidth > 32:
            return builder.gep(values[0], [values[1]])
        in_global = values[0].type.pointee.as_pointer(GLOBAL_SPACE)
        start = builder.ptrtoint(builder.addrspacecast(values[0], in_global), I64)
        text = f"mad.wide.s32 $0, $1, {p.dtype.bitwidth // 8}, $2;"
        (moved,) = ptx(builder, text, [I64], [values[1], start])
        return builder.addrspacecast(builder.inttoptr(moved, in_global), values[0].type)

    return p(p, count), lower


@intrinsic
def load_afresh(typing_context: Context, p: Type, count: Type) -> Typed | None:
    """`load` from shared memory, which the compilers may not replace by keeping an earlier one."""
    if not isinstance(count, types.IntegerLiteral):
        return None
    result, bits = types.UniTuple(p.dtype, count.literal_value), p.dtype.bitwidth
    run = min(result.count, 128 // bits)
    places = ", ".join(f"${i}" for i in range(run))
    vector, target = (f".v{run}", f"{{{places}}}") if run > 1 else ("", places)

    def lower(
        context: Context, builder: Builder, signature: Signature, values: list[Value]
    ) -> Value:
        start, kinds = shared_address(builder, values[0]), [context.get_value_type(p.dtype)] * run
        loaded = []
        for offset in range(0, result.count * bits // 8, 16):
            text = f"ld.volatile.shared{vector}.f{bits} {target}, [${run} + {offset}];"
            loaded += ptx(builder, text, kinds, [start], memory=True)
        return context.make_tuple(builder, result, loaded)

    return result(p, count), lower


@intrinsic
def inside(typing_context: Context, position: Type, size: Type) -> Typed:
    """`0 <= position < size`, in one unsigned comparison."""
    kind = typing_context.unify_types(position, size)

    def lower(
        context: Context, builder: Builder, signature: Signature, values: list[Value]
    ) -> Value:
        return builder.icmp_unsigned("<", *values)

    return types.boolean(kind, kind), lower


@intrinsic
def locate(
    typing_context: Context, position: Type, size: Type, spread: Type, border: Type
) -> Typed | None:
    """The input that a position along an axis holds, and whether it holds one and not a zero."""
    if not all(isinstance(each, types.IntegerLiteral) for each in (spread, border)):
        return None
    result = types.Tuple([size, types.boolean])

    def lower(
        context: Context, builder: Builder, signature: Signature, values: list[Value]
    ) -> Value:
        at, count = (_codegen.Value(value, f"int{size.bitwidth}") for value in values[:2])
        with emitting(builder):
            found = _borders.locate(at, count, spread.literal_value, border.literal_value)
        return context.make_tuple(builder, result, [each.ir for each in found])

    return result(size, size, spread, border), lower


@device
def load_span(
    values: Pointer,
    line: Pointer,
    columns: tuple[Index, Index, Index],
    wanted: bool,
    first: int,
    end: int,
    few: int,
    VECTOR: int,
    STORED: int,
    SPREAD: int,
    BORDER: int,
) -> None:
    """Fill `values[first:end]` from a row of inputs, or with zeros unless they are `wanted`.

    `columns` is the position of `values[0]`, the row's width and its step. One load brings `VECTOR`
    positions, which hold `STORED` inputs. Where only a `few` of those are needed, or they lie in
    the padding, they are loaded one by one.
    """
    start, width, step = columns
    for n in unroll(0, end, VECTOR):
        at, present = locate(start + n, width, SPREAD, ZEROS)
        singly = min(n + VECTOR, end) - max(n, first) <= few
        if not singly:
            vector = load(advance(line, at * step), STORED, present & wanted)
            for v in unroll(STORED):
                values[n + v * SPREAD] = vector[v]
        if singly | ((BORDER != ZEROS) & ~present):
            for v in unroll(VECTOR):
                if (n + v >= first) & (n + v < end):
                    at, present = locate(start + n + v, width, SPREAD, BORDER)
                    values[n + v] = load(advance(line, at * step), 1, present & wanted)[0]


@intrinsic
def repeat(typing_context: Context, count: Type, body: Type, arguments: Type) -> Typed | None:
    """`body(i, *arguments)` for each `i` below a constant `count`; `body` is an inner function.

    NVVM will not unroll a loop of more than about 1,500 multiply-adds, but inlines any amount.
    """
    if not isinstance(count, types.IntegerLiteral):
        return None
    inlined = typing_context.resolve_value_type(_inlined(body.dispatcher.py_func))
    call = typing_context.resolve_function_type(inlined, (index_type, *arguments), {})

    def lower(
        context: Context, builder: Builder, signature: Signature, values: list[Value]
    ) -> Value:
        rest = cgutils.unpack_tuple(builder, values[2])
        for i in range(count.literal_value):
            context.get_function(inlined, call)(
                builder, [context.get_constant(index_type, i), *rest]
            )
        return context.get_dummy_value()

    return types.none(count, body, arguments), lower


@device
def activate(epilogue: _expr.Program, sums: Pointer, count: Index) -> None:
    for i in unroll(count):
        sums[i] = _expr.apply(epilogue, sums[i])
