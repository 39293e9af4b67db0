"""32-bit index arithmetic, and loops over it."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import TypingError
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic, models, register_model

from ._llvm import (
    I32,
    Builder,
    Context,
    Conversion,
    RefType,
    Type,
    Typed,
    Value,
    define_operator,
    iternext_impl,
    lower_builtin,
    optional,
)


class Index(types.Integer):
    """An int32 that arithmetic does not widen."""

    def __init__(self) -> None:
        super().__init__("int32")  # Numba finds an integer's NumPy dtype by this name

    @property
    def mangling_args(self) -> tuple[str, tuple[()]]:
        return "index32", ()

    def can_convert_to(self, typingctx: Context, other: Type) -> Any:
        if other == types.int32:
            return Conversion.promote
        return typingctx.can_convert(types.int32, other)

    def can_convert_from(self, typingctx: Context, other: Type) -> Any:
        return Conversion.unsafe if isinstance(other, types.Integer) else None

    def unify(self, typingctx: Context, other: Type) -> Type:
        return self if _is_narrow(other) else typingctx.unify_pairs(types.int32, other)


index_type = Index()


@register_model(Index)
class _IndexModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Type) -> None:
        super().__init__(manager, kind, I32)


def _is_narrow(kind: Type) -> bool:
    if isinstance(kind, types.IntegerLiteral):
        return bool(-(2**31) <= kind.literal_value < 2**31)
    return isinstance(kind, types.Integer) and kind.bitwidth + (not kind.signed) <= 32


def _define(function: Callable[..., Any], result: Type, emit: Callable[..., Value]) -> None:
    def typer(a: Type, b: Type) -> Any:
        if index_type in (a, b) and _is_narrow(a) and _is_narrow(b):
            return result(index_type, index_type)
        return None

    @define_operator(function, typer, Index, Index)
    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        return emit(builder, *args)


def _no_overflow(name: str) -> Callable[..., Value]:
    # "nsw" lets LLVM move constants out of an index and into the load's immediate offset.
    return lambda builder, a, b: getattr(builder, name)(a, b, flags=["nsw"])


def _comparison(symbol: str) -> Callable[..., Value]:
    return lambda builder, a, b: builder.icmp_signed(symbol, a, b)


def _extreme(symbol: str) -> Callable[..., Value]:
    return lambda builder, a, b: builder.select(builder.icmp_signed(symbol, a, b), a, b)


for _name, _emit in {
    "add": _no_overflow("add"),
    "sub": _no_overflow("sub"),
    "mul": _no_overflow("mul"),
    "floordiv": ir.IRBuilder.udiv,
    "mod": ir.IRBuilder.urem,
    "lshift": ir.IRBuilder.shl,
    "rshift": ir.IRBuilder.ashr,
    "and": ir.IRBuilder.and_,
    "or": ir.IRBuilder.or_,
    "xor": ir.IRBuilder.xor,
}.items():
    _define(getattr(operator, f"__{_name}__"), index_type, _emit)
    _define(getattr(operator, f"i{_name}"), index_type, _emit)
for _name, _symbol in {
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "eq": "==",
    "ne": "!=",
}.items():
    _define(getattr(operator, _name), types.boolean, _comparison(_symbol))
_define(min, index_type, _extreme("<"))
_define(max, index_type, _extreme(">"))


@intrinsic
def index(typingctx: Context, value: Type) -> Typed:
    """`value` as a signed 32-bit integer that stays 32 bits wide.

    Arithmetic, comparisons, ``min`` and ``max`` with another index, a literal or an int32 (such as
    ``cuda.threadIdx.x``) are single instructions that give an index. With an int64, such as a
    Python int argument or ``array.shape[0]``, the result is an int64: use that for offsets that
    may pass 2**31. Overflow is undefined, and ``//`` and ``%`` need non-negative operands.
    """
    if not isinstance(value, (types.Integer, types.Boolean)):
        raise TypingError(f"index() takes an integer, not {value}")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        return context.cast(builder, args[0], value, types.int32)

    return index_type(value), codegen


class _Loop(types.SimpleIteratorType):
    def __init__(self, unrolled: bool) -> None:
        self.unrolled = unrolled
        super().__init__("unroll" if unrolled else "index_range", index_type)


@register_model(_Loop)
class _LoopModel(models.StructModel):
    def __init__(self, manager: Any, kind: Type) -> None:
        members = [
            ("next", types.EphemeralPointer(types.int32)),
            ("stop", types.int32),
            ("step", types.int32),
        ]
        super().__init__(manager, kind, members)


def _loop(unrolled: bool, start: Type, stop: Type | None, step: Type | None) -> Typed:
    kind, given = _Loop(unrolled), [bound for bound in (start, stop, step) if bound is not None]
    if not all(isinstance(bound, types.Integer) for bound in given):
        raise TypingError(f"{kind}() takes integers, not {given}")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        bounds = [context.cast(builder, args[i], t, types.int32) for i, t in enumerate(given)]
        first, last, stride = [I32(0), *bounds, I32(1)] if stop is None else [*bounds, I32(1)][:3]
        loop = context.make_helper(builder, kind)
        loop.next = cgutils.alloca_once_value(builder, first)
        loop.stop, loop.step = last, stride
        return loop._getvalue()

    return kind(start, optional(stop), optional(step)), codegen


@intrinsic
def index_range(typingctx: Context, start: Type, stop: Type = None, step: Type = None) -> Typed:
    """``range`` with a positive step that yields an `index` and counts in 32 bits."""
    return _loop(False, start, stop, step)


@intrinsic
def unroll(typingctx: Context, start: Type, stop: Type = None, step: Type = None) -> Typed:
    """An `index_range` that is always fully unrolled, so that `registers` stay in registers.

    The trip count must be constant once the enclosing `unroll` loops are unrolled.
    """
    return _loop(True, start, stop, step)


@lower_builtin("getiter", _Loop)
def _enter(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
    builder.block.enters_loop = True
    return args[0]


@lower_builtin("iternext", _Loop)
@iternext_impl(RefType.UNTRACKED)
def _advance(
    context: Context, builder: Builder, signature: Any, args: list[Value], result: Any
) -> None:
    loop = context.make_helper(builder, signature.args[0], args[0])
    counter, step = loop.next, loop.step
    current = builder.load(counter)
    result.set_valid(builder.icmp_signed("<", current, loop.stop))
    result.yield_(current)

    def count(into: Builder) -> None:
        into.store(into.add(current, step, flags=["nsw"]), counter)

    count(builder)
    if signature.args[0].unrolled:
        _request_unrolling(builder, count)


def _request_unrolling(builder: Builder, count: Callable[[Builder], None]) -> None:
    """Marks the loop whose header is being built, as ``#pragma unroll`` does.

    The mark belongs on the one branch back to the header, from a block that is not empty: LLVM
    would merge an empty one away, and lose the mark. So, as in C, a latch block does the counting.
    Numba has yet to emit the loop's body, so this builder is made to send its branches there.
    """
    module, header, terminate = builder.module, builder.block, builder._set_terminator
    latches: list[ir.Block] = []

    def latch() -> ir.Block:
        if not latches:
            latches.append(builder.append_basic_block("latch"))
            inside = ir.IRBuilder(latches[0])
            count(inside)
            mark = ir.MDValue(module, [], name=str(len(module.metadata)))
            mark.operands = (mark, module.add_metadata(["llvm.loop.unroll.full"]))
            inside.branch(header).set_metadata("llvm.loop", mark)
        return latches[0]

    def terminate_through_latch(branch: Any) -> Any:
        if header in branch.operands and not hasattr(builder.block, "enters_loop"):
            branch.replace_usage(header, latch())
        return terminate(branch)

    builder._set_terminator = terminate_through_latch
