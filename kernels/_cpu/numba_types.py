"""Vectors, pointers and compile-time objects as Numba types, and the way to and from them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import typeof
from numba.core import cgutils, types
from numba.core.imputils import lower_constant, lower_getattr_generic
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import models, register_model, typeof_impl
from numba.np.numpy_support import as_dtype, from_dtype

from .pointers import BYTE_POINTER, Pointer
from .values import Value, as_value, builder, llvm_type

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
    def __init__(self, constant: Any) -> None:
        self.constant = constant
        super().__init__(f"constant({type(constant).__name__})")

    @property
    def key(self) -> Any:
        return self.constant


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: VectorType) -> None:
        super().__init__(manager, kind, llvm_type(kind.element, kind.lanes))


register_model(PointerType)(models.OpaqueModel)
register_model(ConstantType)(models.OpaqueModel)


@lower_constant(ConstantType)
def _lower_constant(context: Any, *_: Any) -> ir.Value:
    return context.get_dummy_value()


@infer_getattr
class _ConstantAttributes(AttributeTemplate):
    key = ConstantType

    def generic_resolve(self, kind: ConstantType, name: str) -> Any:
        member = getattr(kind.constant, name, None)
        return None if member is None else types.maybe_literal(member) or typeof(member)


@lower_getattr_generic(ConstantType)
def _lower_attribute(context: Any, into: Any, kind: ConstantType, _: Any, name: str) -> ir.Value:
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

    type: Any
    ir: ir.Value


def unwrap(context: Any, kind: Any, value: ir.Value) -> Any:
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
        return Pointer(value, kind.element)
    if isinstance(kind, types.Array):
        data = context.make_array(kind)(context, builder(), value).data
        return Pointer(data, as_dtype(kind.dtype))
    if isinstance(kind, types.BaseTuple):
        members = cgutils.unpack_tuple(builder(), value, len(kind))
        items = [unwrap(context, *member) for member in zip(kind, members, strict=True)]
        return kind.instance_class(*items) if hasattr(kind, "instance_class") else tuple(items)
    return Opaque(kind, value)


def wrap(context: Any, result: Any) -> tuple[Any, ir.Value]:
    """The Numba type and value of what a staged function returned."""
    if result is None:
        return types.none, context.get_dummy_value()
    if isinstance(result, Pointer):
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
