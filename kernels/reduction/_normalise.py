"""Softmax and the norms, as PyTorch defines them. Each reads a row and writes it back rescaled."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nbtune import replayable

from .._operands import Call, repeats
from . import _programs, _rows
from ._arguments import (
    Rows,
    dtype_name,
    program_of,
    real_number,
    rows_of,
    working_type,
)

Array = Any
Axes = int | Sequence[int] | None


class _Outline(NamedTuple):
    """An array without its data."""

    dtype: np.dtype
    ndim: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


def _rescale(
    recipe: Callable[..., tuple[Any, ...]],
    build: Callable[..., Any],
    option: Any,
    out: Array,
    stream: Any,
    device: Any,
    *inputs: Array,
) -> Array:
    """`recipe` gives the rows, the program, its result's dtype and the scalars that follow x."""
    signature = repeats.signature(build, (option,), stream, device, out, *inputs)
    if (result := repeats.run(signature, out, *inputs)) is not None:
        return result
    call = Call(out, stream, device, **dict(zip(("x", "weight", "bias"), inputs, strict=False)))
    rows, program, dtype, scalars = recipe(build, option, *call.inputs)

    def operands(x: Array, *parameters: Array) -> list[Any]:
        return [x, *scalars, *[array for array in parameters if array is not None]]

    def repeat(y: Array, *inputs: Array) -> None:
        bound(operands(*inputs), (y,))

    y = call.output(rows.shape, dtype, rows.order, strided=True, may_overlap=True)
    bound = _rows.run(program, operands(*call.inputs), [y], rows.axes, call.stream)
    repeats.remember(signature, (out, *inputs), (y, *call.inputs), repeat, rows.order)
    return call.finish()


def _exponential(build: Callable[..., Any], axis: Axes, x: Array) -> tuple[Any, ...]:
    dtype_name("x", x.dtype)
    return rows_of(x, axis, "whole"), *program_of(build, x.dtype), ()


@replayable
def softmax(
    x: Array, axis: Axes = -1, *, out: Array = None, stream: Any = None, device: str | None = None
) -> Array:
    """`exp(x) / sum(exp(x))` over an axis or a tuple of axes, without overflow.

    Elements masked with -inf give 0, and a row of nothing else gives NaN. Integers give float64.
    """
    return _rescale(_exponential, _programs.softmax, axis, out, stream, device, x)


@replayable
def log_softmax(
    x: Array, axis: Axes = -1, *, out: Array = None, stream: Any = None, device: str | None = None
) -> Array:
    """`x - log(sum(exp(x)))` over an axis or a tuple of axes, without overflow."""
    return _rescale(_exponential, _programs.log_softmax, axis, out, stream, device, x)


def norm_rows(x: Array, eps: float, *parameters: Array) -> Rows:
    """Check a norm's arguments, and give the rows that it works on."""
    if not x.ndim:
        raise ValueError("x must have at least one axis to normalise over")
    if not real_number("eps", eps) >= 0:
        raise ValueError(f"eps must not be negative, but is {eps}")
    rank = 0
    for name, array in zip(("weight", "bias"), parameters, strict=False):
        if array is not None:
            dtype_name(name, array.dtype)
            rank = rank or array.ndim or 1
            if array.shape != x.shape[-rank:]:
                raise ValueError(
                    f"{name} must have the shape {x.shape[-rank:]} of the last axes of x, "
                    f"which is {x.shape}, not {array.shape}"
                )
    return rows_of(x, tuple(range(-rank, 0)) if rank > 1 else -1, "whole")


@lru_cache(maxsize=4096)
def _norm_recipe(build: Callable[..., Any], eps: float, *layouts: Any) -> tuple[Any, ...]:
    """The rows, the program, its result's dtype and its scalars. This saves 8 us of a call."""
    x, *parameters = (layout and _Outline(*layout) for layout in layouts)
    rows, scalar = norm_rows(x, eps, *parameters), working_type(x.dtype)
    scalars = [scalar(rows.length), scalar(eps)]
    dtypes = [None if each is None else each.dtype for each in (x, *scalars, *parameters)]
    return rows, *program_of(build, *dtypes), scalars


def _norm(build: Callable[..., Any], eps: float, *inputs: Array) -> tuple[Any, ...]:
    layouts = [None if a is None else (a.dtype, a.ndim, a.shape, a.strides) for a in inputs]
    return _norm_recipe(build, real_number("eps", eps), *layouts)


@replayable
def layer_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    eps: float = 1e-5,
    *,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis.

    If `weight` or `bias` has several axes, over that many. The result has the dtype of `x`.
    """
    return _rescale(_norm, _programs.layer_norm, eps, out, stream, device, x, weight, bias)


@replayable
def rms_norm(
    x: Array,
    weight: Array = None,
    eps: float = 1e-6,
    *,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axis or as many as `weight` has."""
    return _rescale(_norm, _programs.rms_norm, eps, out, stream, device, x, weight)
