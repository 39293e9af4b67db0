"""The reductions, as NumPy defines them."""

from __future__ import annotations

import builtins
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from nbtune import replayable

from .._expr import Expr, Program, dtype_of
from .._operands import Call, repeats
from .._operands.caller import warn
from .._operands.views import components
from . import _programs, _rows
from ._arguments import (
    Rows,
    dtype_name,
    program_of,
    real_number,
    rows_of,
    working_type,
)
from ._operators import program_for

Array = Any
Axes = int | Sequence[int] | None
Build = Callable[..., Any]
Method = tuple[Any, ...]  # What builds the program, and the numbers that it takes after x.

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


def _averaging(rows: Rows) -> Method:
    if not rows.length:
        warn("Mean of empty slice", RuntimeWarning)
    return _programs.average, rows.length


def _spread(rows: Rows, ddof: float) -> Method:
    divisor = builtins.max(rows.length - float(real_number("ddof", ddof)), 0)
    if not divisor:
        warn("Degrees of freedom <= 0 for slice", RuntimeWarning)
    return _programs.variance, rows.length, divisor


def _extreme(name: str, build: Build, rows: Rows) -> Method:
    if not rows.length:
        raise ValueError(f"zero-size array to reduction operation {name} which has no identity")
    return (build,)


def _index(op: str, rows: Rows) -> Method:
    if not rows.length:
        raise ValueError(f"attempt to get {op} of an empty sequence")
    return (_INDEX_OF[op, rows.length >= 2**31],)


_METHODS: dict[str, Callable[..., Method]] = {
    "sum": lambda rows: (_programs.total,),
    "prod": lambda rows: (_programs.product,),
    "mean": _averaging,
    "var": _spread,
    "max": partial(_extreme, "maximum", _programs.largest),
    "min": partial(_extreme, "minimum", _programs.smallest),
    "argmax": partial(_index, "argmax"),
    "argmin": partial(_index, "argmin"),
}


def _reduction(
    name: str, x: Array, out: Array, stream: Any, device: Any, options: tuple[Any, ...]
) -> Array:
    """`options` are the axis, `keepdims`, and any more that the operation has."""
    signature = repeats.signature(name, options, stream, device, out, x)
    if (result := repeats.run(signature, out, x)) is not None:
        return result
    axis, keepdims, *more = options
    call, rows = _begin(x, axis, keepdims, out, stream, device)
    build, *numbers = _METHODS[name](rows, *more)
    (data,) = call.inputs
    program, dtype, scalars = _recipe(build, data.dtype, *numbers)
    y = call.output(rows.shape, dtype, rows.order, strided=True, may_overlap=True)
    bound = _rows.run(program, components(data) + scalars, components(y), rows.axes, call.stream)
    if data.dtype.kind != "c" and all(numbers):  # A zero comes with a warning, every time.
        repeats.remember(
            signature, (out, x), (y, data), lambda y, x: bound((x, *scalars), (y,)), rows.order
        )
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
    return _reduction("sum", x, out, stream, device, (axis, keepdims))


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
    return _reduction("prod", x, out, stream, device, (axis, keepdims))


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
    return _reduction("mean", x, out, stream, device, (axis, keepdims))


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
    return _reduction("var", x, out, stream, device, (axis, keepdims, ddof))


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
    return _reduction("max", x, out, stream, device, (axis, keepdims))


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
    return _reduction("min", x, out, stream, device, (axis, keepdims))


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
    return _reduction("argmax", x, out, stream, device, (axis, keepdims))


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
    return _reduction("argmin", x, out, stream, device, (axis, keepdims))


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
