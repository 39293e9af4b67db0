"""The library's operations as expressions over one row. `count` is the row's length."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from .._expr import HALVES, Expr, first_extreme, fma, is_float, position, reduce, where
from ._problem import worst

exp: Any = np.exp
log: Any = np.log
sqrt: Any = np.sqrt


def working_dtype(dtype: str) -> str:
    """The floating type that means, variances and softmax are computed in."""
    return "float32" if dtype in HALVES else dtype if is_float(dtype) else "float64"


def _working(x: Expr) -> Expr:
    return x.astype(working_dtype(x.dtype))


def _like(result: Expr, x: Expr) -> Expr:
    return result.astype(x.dtype) if is_float(x.dtype) else result


def _widened(x: Expr) -> Expr:
    """NumPy adds and multiplies all integers in 64 bits."""
    return x if is_float(x.dtype) else x.astype("uint64" if x.dtype[0] == "u" else "int64")


def total(x: Expr) -> Expr:
    return reduce(_widened(x), "add", 0)


def product(x: Expr) -> Expr:
    return reduce(_widened(x), "multiply", 1)


def largest(x: Expr) -> Expr:
    return reduce(x, "maximum", worst("maximum", x.dtype))


def smallest(x: Expr) -> Expr:
    return reduce(x, "minimum", worst("minimum", x.dtype))


def any_true(x: Expr) -> Expr:
    return reduce(x.astype(bool), "logical_or", False)


def all_true(x: Expr) -> Expr:
    return reduce(x.astype(bool), "logical_and", True)


def index_of(op: str, x: Expr, long: bool = False) -> Expr:
    """`op` is "argmax" or "argmin". Indices take 32 bits on the way, unless rows are `long`."""
    return first_extreme(op, x, position("int64" if long else "int32")).astype(np.intp)


def average(x: Expr, count: Expr) -> Expr:
    return _like(total(_working(x)) / count, x)


def _corrected(squares: Expr, excess: Expr) -> Expr:
    """Their difference, but never negative, and `squares` if that is not finite."""
    return where(squares < math.inf, where(squares > excess, squares - excess, 0), squares)


def _squared_deviations(x: Expr, count: Expr) -> Expr:
    """Their sum.

    Near 10**4 a float32 mean is only good to 10**-3. The second pass recovers the rest.
    """
    offset = _working(x) - average(_working(x), count)
    drift = total(offset)
    return _corrected(total(offset * offset), drift * (drift / count))


def variance(x: Expr, count: Expr, divisor: Expr) -> Expr:
    return _like(_squared_deviations(x, count) / divisor, x)


def deviation(x: Expr, count: Expr, divisor: Expr) -> Expr:
    return _like(sqrt(_squared_deviations(x, count) / divisor), x)


def nan_total(x: Expr) -> Expr:
    return total(where(x == x, x, 0) if is_float(x.dtype) else x)


def _average_where(is_counted: Expr, x: Expr) -> Expr:
    y = _working(x)
    return _like(total(where(is_counted, y, 0)) / total(is_counted.astype(y.dtype)), x)


def nan_average(x: Expr) -> Expr:
    return _average_where(x == x, x)


def nan_largest(x: Expr) -> Expr:
    return reduce(x, "fmax", math.nan) if is_float(x.dtype) else largest(x)


def nan_smallest(x: Expr) -> Expr:
    return reduce(x, "fmin", math.nan) if is_float(x.dtype) else smallest(x)


def complex_total(real: Expr, imaginary: Expr) -> list[Expr]:
    return [total(real), total(imaginary)]


def complex_average(real: Expr, imaginary: Expr, count: Expr) -> list[Expr]:
    return [average(real, count), average(imaginary, count)]


def complex_variance(real: Expr, imaginary: Expr, count: Expr, divisor: Expr) -> Expr:
    return (_squared_deviations(real, count) + _squared_deviations(imaginary, count)) / divisor


def complex_deviation(real: Expr, imaginary: Expr, count: Expr, divisor: Expr) -> Expr:
    return sqrt(complex_variance(real, imaginary, count, divisor))


def _is_number(real: Expr, imaginary: Expr) -> Expr:
    return (real == real) & (imaginary == imaginary)


def complex_nan_total(*parts: Expr) -> list[Expr]:
    return [total(where(_is_number(*parts), part, 0)) for part in parts]


def complex_nan_average(*parts: Expr) -> list[Expr]:
    return [_average_where(_is_number(*parts), part) for part in parts]


def complex_any(real: Expr, imaginary: Expr) -> Expr:
    return any_true((real != 0) | (imaginary != 0))


def complex_all(real: Expr, imaginary: Expr) -> Expr:
    return all_true((real != 0) | (imaginary != 0))


def _shifted(x: Expr) -> Expr:
    return _working(x) - largest(_working(x))


def softmax(x: Expr) -> Expr:
    weight = exp(_shifted(x))
    return _like(weight * (1 / total(weight)), x)


def log_softmax(x: Expr) -> Expr:
    shifted = _shifted(x)
    return _like(shifted - log(total(exp(shifted))), x)


def log_total_exp(x: Expr) -> Expr:
    y = _working(x)
    shift = where(abs(top := largest(y)) < math.inf, top, 0)  # inf - inf would be NaN
    return _like(log(total(exp(y - shift))) + shift, x)


def _affine(y: Expr, weight: Expr | None, bias: Expr | None) -> Expr:
    if weight is None:
        return y if bias is None else y + bias.astype(y.dtype)
    weight = weight.astype(y.dtype)
    return y * weight if bias is None else fma(y, weight, bias.astype(y.dtype))


def layer_norm(
    x: Expr, count: Expr, eps: Expr, weight: Expr | None = None, bias: Expr | None = None
) -> Expr:
    """Exact as `variance` is, but few divisions wait for each other: 15% sooner in the cache."""
    offset = _working(x) - total(_working(x)) * (1 / count)
    drift, square = total(offset) / count, total(offset * offset) / count
    scale = 1 / sqrt(_corrected(square, drift * drift) + eps)
    return _like(_affine((offset - drift) * scale, weight, bias), x)


def rms_norm(x: Expr, count: Expr, eps: Expr, weight: Expr | None = None) -> Expr:
    y = _working(x)
    return _like(_affine(y * (1 / sqrt(total(y * y) / count + eps)), weight, None), x)
