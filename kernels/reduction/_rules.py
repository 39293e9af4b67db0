"""The rules of each reduction and norm: what it accepts, and the row program that computes it.

The public functions and `kernels.fuse` both read them from `RULES`.
"""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np

from .._expr import DTYPES, Program, complex_product, dtype_of, variable
from .._operands import order_of
from . import _programs as programs

Shape = tuple[int, ...]
Axes = int | Sequence[int] | None
Build = Callable[..., Any]  # from expressions for the inputs, to one or a list for the outputs
ReducedAxes = Literal[
    "dropped", "kept", "whole"
]  # in the result: left out, of size one, or as in x


class Shaped(Protocol):
    """An array, or what stands for one. The rules never read its data."""

    @property
    def shape(self) -> Shape: ...
    @property
    def strides(self) -> Shape: ...
    @property
    def dtype(self) -> np.dtype: ...


class Rows(NamedTuple):
    """The axes that make a row, its length, and the result's shape and order in memory."""

    axes: Shape
    length: int
    shape: Shape
    order: Shape | None
    result: ReducedAxes


def _index(axis: Any) -> int:
    if type(axis) is int:
        return axis
    if isinstance(axis, bool | np.bool_) or not hasattr(axis, "__index__") or np.ndim(axis):
        raise TypeError(f"axis must be None, an integer or a tuple of integers, not {axis!r}")
    return operator.index(axis)


def rows_of(x: Shaped, axis: Any, result: ReducedAxes) -> Rows:
    """The rows of `x` that run along `axis`, which is checked as NumPy does."""
    if axis is not None and type(axis) is not int:
        axis = tuple(map(_index, axis)) if isinstance(axis, tuple | list) else _index(axis)
    return _rows(x.shape, x.strides, axis, result)


def _rows(shape: Shape, strides: Shape, axis: Any, result: ReducedAxes) -> Rows:
    rank = len(shape)
    if axis is None or (not rank and axis in (0, -1)):
        axis = tuple(range(rank))
    given = axis if isinstance(axis, tuple) else (axis,)
    for number in given:
        if not -rank <= number < rank:
            raise np.exceptions.AxisError(number, rank)
    axes = tuple(sorted({number % rank for number in given}))
    if len(axes) < len(given):
        raise ValueError(f"duplicate value in 'axis': {axis}")
    length = math.prod(shape[number] for number in axes)
    left = [number for number in range(rank) if result != "dropped" or number not in axes]
    sizes = tuple(1 if result == "kept" and n in axes else shape[n] for n in left)
    # As in NumPy, the result's axes lie in memory in the input's order.
    order = order_of(sizes, tuple(strides[number] for number in left))
    return Rows(axes, length, sizes, None if order == tuple(range(len(left))) else order, result)


def dtype_name(name: str, dtype: np.dtype) -> str:
    """An argument's dtype as programs name it."""
    if dtype.name not in DTYPES:
        raise TypeError(
            f"{name} has dtype {dtype}, which this function does not take; "
            f"convert it to bool, an integer type, float16, bfloat16, float32 or float64"
        )
    return dtype.name


def working_type(dtype: np.dtype) -> type[np.floating[Any]]:
    """The type of the scalars, such as `eps`, that go with data of `dtype`."""
    return dtype_of(programs.working_dtype(dtype_name("x", dtype))).type


@lru_cache(maxsize=1024)
def program_of(build: Build, *dtypes: Any) -> tuple[Program, np.dtype]:
    """The program `build(*inputs)`, and its result's dtype. None stands for an absent input."""
    inputs = [None if dtype is None else variable(dtype) for dtype in dtypes]
    results = build(*inputs)
    outputs = results if isinstance(results, list) else [results]
    return Program.of([x for x in inputs if x is not None], outputs), dtype_of(outputs[0].dtype)


def _real(name: str, value: Any) -> float:
    if type(value) not in (int, float) and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    return value


_FOR_COMPLEX: dict[Build, Build] = {
    programs.total: programs.complex_total,
    programs.average: programs.complex_average,
    programs.variance: programs.complex_variance,
    programs.deviation: programs.complex_deviation,
    programs.product: complex_product,
    programs.nan_total: programs.complex_nan_total,
    programs.nan_average: programs.complex_nan_average,
    programs.any_true: programs.complex_any,
    programs.all_true: programs.complex_all,
}


class Recipe(NamedTuple):
    """One checked call: `build(x, *numbers, *parameters)` over the `rows` of x.

    Parameters are a norm's weight and bias. Every such call issues `warning`, if there is one, as
    a RuntimeWarning.
    """

    rows: Rows
    build: Build
    numbers: tuple[float, ...] = ()
    warning: str | None = None

    def program(
        self, x: np.dtype, *parameters: np.dtype | None
    ) -> tuple[Program, np.dtype, list[np.floating[Any]]]:
        """For arrays of these dtypes: the program, the result's dtype, and `numbers` as scalars.

        The program takes x, the scalars, and the parameters that are not None. It takes and gives
        a complex array as its real and imaginary parts.
        """
        parts, build = [x], self.build
        if x.kind == "c" and build in _FOR_COMPLEX:
            parts, build = [np.finfo(x).dtype] * 2, _FOR_COMPLEX[build]
        scalars = list(map(working_type(parts[0]), self.numbers))
        program, dtype = program_of(build, *parts, *(each.dtype for each in scalars), *parameters)
        return program, x if len(program.outputs) == 2 else dtype, scalars


def _plain(build: Build, x: Shaped, axis: Axes = None, keepdims: bool = False) -> Recipe:
    return Recipe(rows_of(x, axis, "kept" if keepdims else "dropped"), build)


def _mean(x: Shaped, axis: Axes = None, keepdims: bool = False) -> Recipe:
    rows = rows_of(x, axis, "kept" if keepdims else "dropped")
    warning = None if rows.length else "Mean of empty slice"
    return Recipe(rows, programs.average, (rows.length,), warning)


def _nan_mean(x: Shaped, axis: Axes = None, keepdims: bool = False) -> Recipe:
    return _mean(x, axis, keepdims)._replace(build=programs.nan_average, numbers=())


def _spread(
    build: Build, x: Shaped, axis: Axes = None, keepdims: bool = False, ddof: float = 0
) -> Recipe:
    rows = rows_of(x, axis, "kept" if keepdims else "dropped")
    # A NumPy scalar would subtract in its own dtype, which may be too narrow for the length.
    divisor = rows.length - (float(ddof) if isinstance(_real("ddof", ddof), np.generic) else ddof)
    if divisor <= 0:
        return Recipe(rows, build, (rows.length, 0), "Degrees of freedom <= 0 for slice")
    return Recipe(rows, build, (rows.length, divisor))


def _extreme(
    name: str, build: Build, x: Shaped, axis: Axes = None, keepdims: bool = False
) -> Recipe:
    if not (recipe := _plain(build, x, axis, keepdims)).rows.length:
        raise ValueError(f"zero-size array to reduction operation {name} which has no identity")
    return recipe


@lru_cache  # so that `program_of` meets the same function again
def _index_of(op: str, long: bool) -> Build:
    return partial(programs.index_of, op, long=long)


def _position(op: str, x: Shaped, axis: Axes = None, keepdims: bool = False) -> Recipe:
    if not (rows := rows_of(x, axis, "kept" if keepdims else "dropped")).length:
        raise ValueError(f"attempt to get {op} of an empty sequence")
    return Recipe(rows, _index_of(op, rows.length >= 2**31))


def _exponential(build: Build, x: Shaped, axis: Axes = -1) -> Recipe:
    return Recipe(rows_of(x, axis, "whole"), build)


def _norm(build: Build, x: Shaped, *parameters: Shaped | None, eps: float) -> Recipe:
    if not x.shape:
        raise ValueError("x must have at least one axis to normalise over")
    if not _real("eps", eps) >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")
    rank = 0
    for name, array in zip(("weight", "bias"), parameters, strict=False):
        if array is not None:
            dtype_name(name, array.dtype)
            rank = rank or len(array.shape) or 1
            if array.shape != x.shape[-rank:]:
                raise ValueError(
                    f"{name} must have the shape {x.shape[-rank:]} of the last axes of x, "
                    f"which is {x.shape}, not {array.shape}"
                )
    rows = rows_of(x, tuple(range(-rank, 0)) if rank > 1 else -1, "whole")
    return Recipe(rows, build, (rows.length, eps))


# Each takes the public function's arrays in order and its options by name, and raises its errors.
RULES: dict[str, Callable[..., Recipe]] = {
    "sum": partial(_plain, programs.total),
    "prod": partial(_plain, programs.product),
    "mean": _mean,
    "var": partial(_spread, programs.variance),
    "std": partial(_spread, programs.deviation),
    "any": partial(_plain, programs.any_true),
    "all": partial(_plain, programs.all_true),
    "logsumexp": partial(_plain, programs.log_total_exp),
    "nansum": partial(_plain, programs.nan_total),
    "nanmean": _nan_mean,
    "nanmax": partial(_extreme, "fmax", programs.nan_largest),
    "nanmin": partial(_extreme, "fmin", programs.nan_smallest),
    "max": partial(_extreme, "maximum", programs.largest),
    "min": partial(_extreme, "minimum", programs.smallest),
    "argmax": partial(_position, "argmax"),
    "argmin": partial(_position, "argmin"),
    "softmax": partial(_exponential, programs.softmax),
    "log_softmax": partial(_exponential, programs.log_softmax),
    "layer_norm": partial(_norm, programs.layer_norm),
    "rms_norm": partial(_norm, programs.rms_norm),
}
