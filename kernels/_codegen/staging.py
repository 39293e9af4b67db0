"""Staged functions: Python that runs while a kernel compiles, and leaves instructions behind.

Vectors, pointers and compile-time objects pass to and from them as the Numba types defined here.
"""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import TypingError, typeof
from numba.core import types
from numba.extending import intrinsic, lower_builtin, models, register_model, typeof_impl

from .internals import (
    AbstractTemplate,
    AttributeTemplate,
    Signature,
    TargetContext,
    Typed,
    TypingContext,
    as_dtype,
    cgutils,
    cpu_target,
    fold_arguments,
    from_dtype,
    infer_getattr,
    infer_global,
    lower_constant,
    lower_getattr_generic,
    target_override,
)
from .values import (
    BYTE_POINTER,
    Integer,
    PointerValue,
    Value,
    as_value,
    builder,
    emitting,
    llvm_type,
)

Class = TypeVar("Class", bound=type)


class VectorType(types.Type):
    def __init__(self, element: np.dtype, lanes: int) -> None:
        self.element, self.lanes = element, lanes
        super().__init__(f"vector({element} x {lanes})")


class PointerType(types.Type):
    def __init__(self, element: np.dtype) -> None:
        self.element = element
        super().__init__(f"pointer({element})")


class ConstantType(types.Dummy):
    def __init__(self, constant: Hashable) -> None:
        self.constant = constant
        super().__init__(f"constant({type(constant).__name__})")

    @property
    def key(self) -> Hashable:
        return self.constant


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, llvm_type(kind.element, kind.lanes))


register_model(PointerType)(models.OpaqueModel)
register_model(ConstantType)(models.OpaqueModel)


@lower_constant(ConstantType)
def _lower_constant(context: TargetContext, *_: object) -> ir.Value:
    return context.get_dummy_value()


@infer_getattr
class _ConstantAttributes(AttributeTemplate):
    key = ConstantType

    def generic_resolve(self, kind: ConstantType, name: str) -> Any:
        member = getattr(kind.constant, name, None)
        return None if member is None else types.maybe_literal(member) or typeof(member)


@lower_getattr_generic(ConstantType)
def _lower_attribute(
    context: TargetContext, into: ir.IRBuilder, kind: ConstantType, _: object, name: str
) -> ir.Value:
    member = getattr(kind.constant, name)
    return context.get_constant_generic(into, typeof(member), member)


def compile_time(cls: Class) -> Class:
    """Let the hashable instances of a class pass unchanged between kernels and staged functions.

    A kernel can read their attributes, and gets integers as literals.
    """
    typeof_impl.register(cls)(lambda constant, _: ConstantType(constant))
    return cls


@dataclass(frozen=True)
class Opaque:
    """An argument that staged functions have no view of: its Numba type and its LLVM value."""

    type: types.Type
    ir: ir.Value


def unwrap(context: TargetContext, kind: types.Type, value: ir.Value) -> Any:
    """What a staged function receives for a Numba value."""
    if isinstance(kind, types.IntegerLiteral | types.StringLiteral | types.BooleanLiteral):
        return kind.literal_value
    if isinstance(kind, types.Omitted):
        return kind.value
    if isinstance(kind, types.NoneType):
        return None
    if isinstance(kind, ConstantType):
        return kind.constant
    if isinstance(kind, types.DTypeSpec):
        return as_dtype(kind.dtype)
    if isinstance(kind, types.Function):
        return kind.typing_key
    if isinstance(kind, types.Integer | types.Float | types.Boolean):
        return Value(value, as_dtype(kind))
    if isinstance(kind, VectorType):
        return Value(value, kind.element, kind.lanes)
    if isinstance(kind, PointerType):
        return PointerValue(value, kind.element)
    if isinstance(kind, types.Array):
        data = context.make_array(kind)(context, builder(), value).data
        return PointerValue(data, as_dtype(kind.dtype))
    if isinstance(kind, types.BaseTuple):
        members = cgutils.unpack_tuple(builder(), value, len(kind))
        items = [unwrap(context, *member) for member in zip(kind, members, strict=True)]
        return kind.instance_class(*items) if hasattr(kind, "instance_class") else tuple(items)
    return Opaque(kind, value)


def wrap(context: TargetContext, result: Any) -> tuple[types.Type, ir.Value]:
    """The Numba type and value of what a staged function returned."""
    if result is None:
        return types.none, context.get_dummy_value()
    if isinstance(result, PointerValue):
        return PointerType(result.dtype), builder().bitcast(result.ir, BYTE_POINTER)
    if isinstance(result, list | tuple):
        members = [wrap(context, item) for item in result]
        cls = tuple if isinstance(result, list) else type(result)
        kind = types.BaseTuple.from_types([member[0] for member in members], cls)
        return kind, context.make_tuple(builder(), kind, [member[1] for member in members])
    if not isinstance(result, Value | int | float | np.generic):
        return typeof(result), context.get_dummy_value()
    value = as_value(result)
    if value.lanes is None:
        return from_dtype(value.dtype), value.ir
    return VectorType(value.dtype, value.lanes), value.ir


def _emit(
    function: Callable[..., Any],
    context: TargetContext,
    into: ir.IRBuilder,
    kinds: Sequence[types.Type],
    values: Sequence[ir.Value],
) -> tuple[types.Type, ir.Value]:
    try:
        with emitting(into):
            arguments = [unwrap(context, *pair) for pair in zip(kinds, values, strict=True)]
            if kinds and isinstance(kinds[-1], types.StarArgTuple | types.StarArgUniTuple):
                arguments.extend(arguments.pop())
            return wrap(context, function(*arguments))
    except (TypeError, ValueError, IndexError) as error:
        frame = inspect.trace(0)[-1]
        raise TypingError(f"{error} ({frame.filename}:{frame.lineno})") from error


@lru_cache(maxsize=4096)
def _result_type(function: Callable[..., Any], kinds: tuple[types.Type, ...]) -> types.Type:
    """Find what a staged function returns by running it into a module that is thrown away."""
    context = cpu_target.target_context
    signature = ir.FunctionType(ir.VoidType(), [context.get_value_type(kind) for kind in kinds])
    draft = ir.Function(ir.Module(), signature, "draft")
    into = ir.IRBuilder(draft.append_basic_block())
    # CUDA kernels get here too. If the CPU's context loads its registries while the target is
    # CUDA, Numba drops the CPU's overloads for good, and `np.empty` no longer compiles.
    with target_override("cpu"):
        return _emit(function, context, into, kinds, draft.args)[0]


def _register(
    function: Callable[..., Any], typer: Callable[..., Any], *patterns: tuple[Any, ...]
) -> None:
    members = {"key": function, "generic": typer, "prefer_literal": True}
    template = type(f"Staged_{function.__name__}", (AbstractTemplate,), members)
    infer_global(function, types.Function(template))

    def lower(
        context: TargetContext, into: ir.IRBuilder, signature: Signature, values: Sequence[ir.Value]
    ) -> ir.Value:
        return _emit(function, context, into, signature.args, values)[1]

    for pattern in patterns:
        lower_builtin(function, *pattern)(lower)


def staged(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a Python function callable from `@njit` code, as instructions emitted in place.

    The function runs at compile time, so its loops unroll and its lists become registers, at a
    small part of what Numba takes to type the same statements. It receives

    - literal integers, strings and booleans, None, dtypes, other staged functions and instances
      of `compile_time` classes as themselves;
    - other numbers (float literals too) and vectors as `Value`;
    - pointers, and arrays, as `PointerValue`;
    - tuples as tuples of these.

    It may call any Python, other staged functions included, and returns None, a number, a Value,
    a PointerValue or nested lists of them, which the kernel sees as tuples. Branch and loop on
    run-time values in the kernel, or here with `where`, `when` and `loop`.

    It is run twice, first to learn the type of its result, unless it is declared `-> None`.
    """
    parameters = inspect.signature(function)
    gives_nothing = parameters.return_annotation in (None, "None")

    def typer(
        _: object, args: Sequence[types.Type], keywords: dict[str, types.Type]
    ) -> Signature | None:
        kinds = fold_arguments(
            parameters,
            args,
            keywords,
            lambda index, parameter, kind: kind,
            lambda index, parameter, default: types.Omitted(default),
            lambda index, parameter, rest: types.StarArgTuple(rest),
        )
        result = types.none if gives_nothing else _result_type(function, tuple(kinds))
        return result(*kinds).replace(pysig=parameters)

    _register(function, typer, (types.VarArg(types.Any),))
    return function


def statement(function: Callable[..., None]) -> Any:
    """Like `staged`, for a function that returns nothing and takes Numba's context first."""

    @intrinsic
    def call(typing_context: TypingContext, *arguments: types.Type) -> Typed:
        packed = types.StarArgTuple.from_types(arguments)

        def lower(
            context: TargetContext,
            into: ir.IRBuilder,
            signature: Signature,
            values: Sequence[ir.Value],
        ) -> ir.Value:
            with emitting(into):
                function(context, *unwrap(context, packed, values[0]))
            return context.get_dummy_value()

        return types.none(packed), lower

    return call


@contextmanager
def when(condition: Value | bool) -> Iterator[None]:
    """In a staged function, run the block only if a scalar is true. Its values end with it."""
    with builder().if_then(as_value(condition, bool).ir):
        yield


def _map(function: Callable[..., Any], *trees: Any) -> Any:
    if isinstance(trees[0], list | tuple):
        return [_map(function, *branches) for branches in zip(*trees, strict=True)]
    return function(*trees)


def loop(
    start: Integer,
    stop: Integer,
    body: Callable[[Value, Any], Any],
    state: Any = (),
    unroll: bool = True,
) -> Any:
    """In a staged function, a run-time loop: `state = body(i, state)` for each `i`.

    `state` is a Value, a PointerValue or nested lists of them. Returns the last one.
    `unroll=False` forbids LLVM to unroll it, which also saves compile time.
    """
    emit = builder()
    first, last = as_value(start, np.int64), as_value(stop, np.int64)
    before = emit.block
    head, inside, after = (emit.append_basic_block(name) for name in ("head", "body", "after"))
    state = _map(lambda item: item if isinstance(item, PointerValue) else as_value(item), state)
    emit.branch(head)

    def carry(item: Any) -> Any:
        phi = emit.phi(item.ir.type)
        phi.add_incoming(item.ir, before)
        return PointerValue(phi, item.dtype) if isinstance(item, PointerValue) else item.like(phi)

    emit.position_at_end(head)
    index, carried = _map(carry, [first, state])
    emit.cbranch((index < last).ir, inside, after)
    emit.position_at_end(inside)
    result = body(index, carried)
    following = [index + 1, () if result is None else result]
    _map(lambda old, new: old.ir.add_incoming(new.ir, emit.block), [index, carried], following)
    back = emit.branch(head)
    if not unroll:
        mark = ir.MDValue(emit.module, [], name=str(len(emit.module.metadata)))
        mark.operands = (mark, emit.module.add_metadata(["llvm.loop.unroll.disable"]))
        back.set_metadata("llvm.loop", mark)
    emit.position_at_end(after)
    return carried


def _register_operator(function: Callable[..., Any], *patterns: tuple[Any, ...]) -> None:
    def typer(
        _: object, args: Sequence[types.Type], keywords: dict[str, types.Type]
    ) -> Signature | None:
        for pattern in patterns:
            if len(pattern) == len(args) and all(map(isinstance, args, pattern)):
                return _result_type(function, tuple(args))(*args)
        return None

    _register(function, typer, *patterns)


def _register_operators() -> None:
    scalars = (types.Number, types.Boolean)
    pairs: list[tuple[Any, ...]] = [(VectorType, other) for other in (VectorType, *scalars)]
    pairs += [(scalar, VectorType) for scalar in scalars]
    moved = (PointerType, types.Integer)
    for name in ("add", "sub", "mul", "truediv", "and", "or", "xor", "lshift", "rshift"):
        patterns = [*pairs, moved] if name in ("add", "sub") else pairs
        _register_operator(getattr(operator, f"__{name}__"), *patterns)
        _register_operator(getattr(operator, f"__i{name}__"), *patterns)
    for name in ("lt", "le", "gt", "ge", "eq", "ne"):
        _register_operator(getattr(operator, name), *pairs)
    for function in (operator.neg, operator.invert, abs):
        _register_operator(function, (VectorType,))
    _register_operator(operator.getitem, moved, (VectorType, types.Integer))
    _register_operator(operator.setitem, *((*moved, scalar) for scalar in scalars))


_register_operators()
