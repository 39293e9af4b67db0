"""The reductions, as NumPy defines them."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from kernels._expr import Expr, Program, dtype_of
from kernels._operands import Call
from kernels._operands.caller import warn
from kernels._operands.views import components
from kernels.reduction import _programs, _rows
from kernels.reduction._arguments import (
    Rows,
    dtype_name,
    program_of,
    real_number,
    rows_of,
    working_type,
)
from kernels.reduction._operators import program_for
from nbtune import replayable

Array = Any
Axes = int | Sequence[int] | None
Build = Callable[..., Any]

_INDEX_OF = {
    (op, long): partial(_programs.index_of, op, long=long)
    for op in ("argmax", "argmin")
    for long in (False, True)
}


def _complex_total(real: Expr, imaginary: Expr) -> list[Expr]:
    return [_programs.total(real), _programs.total(imaginary)]


def _complex_average(real: Expr, imaginary: Expr, count: Expr) -> list[Expr]:
    return [_programs.average(real, count), _programs.average(imaginary, count)]


_FOR_COMPLEX: dict[Build, Build] = {
    _programs.total: _complex_total,
    _programs.average: _complex_average,
    _programs.variance: _programs.complex_variance,
}


def _begin(x: Array, axis: Axes, keepdims: bool, *options: Any) -> tuple[Call, Rows]:
    call = Call(*options, x=x)
    return call, rows_of(call.inputs[0], axis, "kept" if keepdims else "dropped")


@lru_cache(maxsize=4096)
def _recipe(build: Build, dtype: np.dtype, *numbers: float) -> tuple[Program, np.dtype, list[Any]]:
    """The program `build(x, *numbers)`, its result's dtype, and the numbers as it takes them."""
    parts = [dtype]
    if dtype.kind == "c" and build in _FOR_COMPLEX:
        parts, build = [np.finfo(dtype).dtype] * 2, _FOR_COMPLEX[build]
    scalars = list(map(working_type(parts[0]), numbers))
    program, result = program_of(build, *parts, *(scalar.dtype for scalar in scalars))
    return program, dtype if len(program.outputs) == 2 else result, scalars


def _finish(call: Call, rows: Rows, build: Build, *numbers: float) -> Array:
    """Run `build(x, *numbers)` over the rows."""
    (x,) = call.inputs
    program, dtype, scalars = _recipe(build, x.dtype, *numbers)
    y = call.output(rows.shape, dtype, rows.order, strided=True, may_overlap=True)
    _rows.run(program, components(x) + scalars, components(y), rows.axes, call.stream)
    return call.finish()


@replayable
def sum(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The sum over an axis, a tuple of axes or, by default, all of them, as `np.sum`.

    Integers and booleans are added in 64 bits, and half precision in float32. The rounding error
    does not grow with the number of elements.
    """
    return _finish(*_begin(x, axis, keepdims, out, stream, device), _programs.total)


@replayable
def prod(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The product over the given axes, as `np.prod`."""
    return _finish(*_begin(x, axis, keepdims, out, stream, device), _programs.product)


@replayable
def mean(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The mean over the given axes, as `np.mean`. That of integers is float64."""
    call, rows = _begin(x, axis, keepdims, out, stream, device)
    if not rows.length:
        warn("Mean of empty slice", RuntimeWarning)
    return _finish(call, rows, _programs.average, rows.length)


@replayable
def var(
    x: Array,
    axis: Axes = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The sum of squared deviations from the mean, divided by `count - ddof`, as `np.var`."""
    call, rows = _begin(x, axis, keepdims, out, stream, device)
    divisor = builtins.max(rows.length - float(real_number("ddof", ddof)), 0)
    if not divisor:
        warn("Degrees of freedom <= 0 for slice", RuntimeWarning)
    return _finish(call, rows, _programs.variance, rows.length, divisor)


def _extreme(name: str, build: Build, call: Call, rows: Rows) -> Array:
    if not rows.length:
        raise ValueError(f"zero-size array to reduction operation {name} which has no identity")
    return _finish(call, rows, build)


@replayable
def max(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The largest value over the given axes, as `np.max`: NaN if there is one."""
    return _extreme("maximum", _programs.largest, *_begin(x, axis, keepdims, out, stream, device))


@replayable
def min(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The smallest value over the given axes, as `np.min`: NaN if there is one."""
    return _extreme("minimum", _programs.smallest, *_begin(x, axis, keepdims, out, stream, device))


def _index(op: str, call: Call, rows: Rows) -> Array:
    if not rows.length:
        raise ValueError(f"attempt to get {op} of an empty sequence")
    return _finish(call, rows, _INDEX_OF[op, rows.length >= 2**31])


@replayable
def argmax(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The index of the first largest value, or of the first NaN, as `np.argmax`.

    Over several axes it is the index among them, flattened in C order.
    """
    return _index("argmax", *_begin(x, axis, keepdims, out, stream, device))


@replayable
def argmin(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The index of the first smallest value, or of the first NaN. See `argmax`."""
    return _index("argmin", *_begin(x, axis, keepdims, out, stream, device))


@replayable
def reduce(
    x: Array,
    op: Callable[[Any, Any], Any],
    identity: float,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """Combine the values over the given axes with `op`, in no particular order.

    `op` is a ufunc, or a function of two scalars that Numba can compile; it must be associative and
    commutative. `identity` is the value that `op` ignores, and the result for no elements. The
    result has the dtype of `x`, or for a ufunc that of its own `reduce`.
    """
    call, rows = _begin(x, axis, keepdims, out, stream, device)
    program, operator = program_for(op, identity, dtype_name("x", call.inputs[0].dtype))
    y = call.output(
        rows.shape, dtype_of(program.output_dtypes[0]), rows.order, strided=True, may_overlap=True
    )
    _rows.run(program, call.inputs, [y], rows.axes, call.stream, operator)
    return call.finish()
