"""Checks and caches that the public functions share."""

from __future__ import annotations

import math
import numbers
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._expr import Expr, Program, dtype_of, variable
from .._expr.table import DTYPES
from .._operands.views import order_of
from ._programs import working_dtype

Shape = tuple[int, ...]


class Rows(NamedTuple):
    """The axes that make a row, its length, and the result's shape and order in memory."""

    axes: Shape
    length: int
    shape: Shape
    order: Shape | None


def _index(axis: Any) -> int:
    if type(axis) is int:
        return axis
    if isinstance(axis, bool | np.bool_) or not hasattr(axis, "__index__") or np.ndim(axis):
        raise TypeError(f"axis must be None, an integer or a tuple of integers, not {axis!r}")
    return operator.index(axis)


def rows_of(x: Any, axis: Any, result: str) -> Rows:
    """`result` has the reduced axes "dropped", "kept" with size one, or "whole"."""
    if axis is not None and type(axis) is not int:
        axis = tuple(map(_index, axis)) if isinstance(axis, tuple | list) else _index(axis)
    return _rows(x.shape, x.strides, axis, result)


@lru_cache(maxsize=4096)
def _rows(shape: Shape, strides: Shape, axis: Any, result: str) -> Rows:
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
    return Rows(axes, length, sizes, None if order == tuple(range(len(left))) else order)


@lru_cache(maxsize=256)
def dtype_name(name: str, dtype: np.dtype) -> str:
    """An argument's dtype as programs name it."""
    if dtype.name not in DTYPES:
        raise TypeError(
            f"{name} has dtype {dtype}, which this function does not take; "
            f"convert it to bool, an integer type, float16, bfloat16, float32 or float64"
        )
    return dtype.name


@lru_cache(maxsize=256)
def working_type(dtype: np.dtype) -> type[np.floating[Any]]:
    """The type of the scalars, such as `eps`, that go with data of `dtype`."""
    return dtype_of(working_dtype(dtype_name("x", dtype))).type


@lru_cache(maxsize=1024)
def program_of(build: Callable[..., Expr | list[Expr]], *dtypes: Any) -> tuple[Program, np.dtype]:
    """The program `build(*inputs)`, and its result's dtype. None stands for an absent input."""
    inputs = [None if dtype is None else variable(dtype) for dtype in dtypes]
    results = build(*inputs)
    outputs = results if isinstance(results, list) else [results]
    return Program.of([x for x in inputs if x is not None], outputs), dtype_of(outputs[0].dtype)


def real_number(name: str, value: Any) -> float:
    if type(value) not in (int, float) and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    return value
