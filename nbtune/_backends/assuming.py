"""Tells LLVM what a call's premises are, so that it can unroll, vectorise and drop index checks."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import numpy as np
from llvmlite import ir

from .. import _numba
from .._premises import Premises, Value
from .._source.marking import marked
from .packing import Unpackable, parameters_of

# The largest value of each of a thread's registers on any GPU. NVVM does not take them for granted,
# and without them it wraps every index that comes from `cuda.grid`, in case it is negative.
_MOST = {"tid": 1023, "ntid": 1024, "ctaid": 2**31 - 2, "nctaid": 2**31 - 1}


def with_premises(
    function: FunctionType,
    premises: Premises,
    names: Sequence[str],
    types: Sequence[Any],
    package: Any,
    is_kernel: bool,
) -> FunctionType:
    """A copy of `function` that takes them for granted. `package` is `numba` or `numba.cuda`."""
    none, intrinsic = package.types.none, package.extending.intrinsic

    def at_start(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
        _declare_apart(builder.function, premises.apart, names, types)
        if is_kernel:
            _assume_launch_bounds(builder)
        return context.get_dummy_value()

    def marker(value: Value) -> Callable[..., Any]:
        def generate(context: Any, builder: ir.IRBuilder, signature: Any, args: Any) -> ir.Value:
            _assume_value(context, builder, signature.args[0], args[0], value)
            return context.get_dummy_value()

        return intrinsic(lambda typing, variable: (none(variable), generate))

    values = dict(zip(premises.names, premises.values, strict=True))
    return marked(function, values, intrinsic(lambda typing: (none(), at_start)), marker)


def _declare_apart(
    function: ir.Function, apart: Sequence[str], names: Sequence[str], types: Sequence[Any]
) -> None:
    try:
        parameters = parameters_of(names, types)
    except Unpackable:
        return
    # Numba's own parameters, for the result and for exceptions, come first.
    if len(function.args) - len(parameters) not in (1, 2):  # A generator's are in its state.
        return
    for parameter, argument in zip(parameters[::-1], function.args[::-1], strict=False):
        if parameter.is_address and parameter.argument in apart:
            argument.add_attribute("noalias")


def _assume_launch_bounds(builder: ir.IRBuilder) -> None:
    word = ir.IntType(32)
    for register, most in _MOST.items():
        for axis in "xyz":
            name = f"llvm.nvvm.read.ptx.sreg.{register}.{axis}"
            read = builder.module.declare_intrinsic(name, fnty=ir.FunctionType(word, ()))
            builder.assume(builder.icmp_unsigned("<=", builder.call(read, ()), word(most)))


def _assume_value(context: Any, builder: ir.IRBuilder, kind: Any, got: Any, value: Value) -> None:
    """Assumes nothing where a declared signature converts the value on its way."""
    classes = _numba.class_names(type(kind))

    def equal(variable: ir.Value, number: int | None) -> None:
        if number is not None:
            builder.assume(builder.icmp_signed("==", variable, variable.type(number)))

    if isinstance(value, tuple):
        shape, strides = value
        if "Array" in classes and kind.ndim == len(shape):
            array = context.make_array(kind)(context, builder, got)
            for known, variables in ((shape, array.shape), (strides, array.strides)):
                for axis, number in enumerate(known):
                    equal(builder.extract_value(variables, axis), number)
            equal(array.nitems, None if None in shape else math.prod(shape))  # type: ignore[arg-type]
    elif "Integer" in classes and isinstance(value, int):
        equal(got, int(value) if kind.minval <= value <= kind.maxval else None)
    elif "Boolean" in classes and isinstance(value, bool):
        equal(got, int(value))
    elif kind.name in ("float32", "float64") and value is not None:
        with np.errstate(over="ignore"):
            is_exact = float(np.dtype(kind.name).type(value)) == value
        if is_exact:
            builder.assume(builder.fcmp_ordered("==", got, got.type(float(value))))
