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


def index_of(op: str, x: Expr, long: bool = False) -> Expr:
    """`op` is "argmax" or "argmin". Indices take 32 bits on the way, unless rows are `long`."""
    return first_extreme(op, x, position("int64" if long else "int32")).astype(np.intp)


def average(x: Expr, count: Expr) -> Expr:
    return _like(total(_working(x)) / count, x)


def _centred(x: Expr, count: Expr) -> tuple[Expr, Expr, Expr]:
    """`x` less its rounded mean, what is left of the mean, and the sum of squared deviations.

    Near 10**4 a float32 mean is only good to 10**-3. The second pass recovers the rest.
    """
    deviation = _working(x) - average(_working(x), count)
    drift, squares = total(deviation), total(deviation * deviation)
    corrected = squares - drift * (drift / count)
    squares = where(squares < math.inf, where(corrected > 0, corrected, 0), squares)
    return deviation, drift / count, squares


def variance(x: Expr, count: Expr, divisor: Expr) -> Expr:
    return _like(_centred(x, count)[2] / divisor, x)


def complex_total(real: Expr, imaginary: Expr) -> list[Expr]:
    return [total(real), total(imaginary)]


def complex_average(real: Expr, imaginary: Expr, count: Expr) -> list[Expr]:
    return [average(real, count), average(imaginary, count)]


def complex_variance(real: Expr, imaginary: Expr, count: Expr, divisor: Expr) -> Expr:
    return (_centred(real, count)[2] + _centred(imaginary, count)[2]) / divisor


def _shifted(x: Expr) -> Expr:
    return _working(x) - largest(_working(x))


def softmax(x: Expr) -> Expr:
    weight = exp(_shifted(x))
    return _like(weight * (1 / total(weight)), x)


def log_softmax(x: Expr) -> Expr:
    shifted = _shifted(x)
    return _like(shifted - log(total(exp(shifted))), x)


def _affine(y: Expr, weight: Expr | None, bias: Expr | None) -> Expr:
    if weight is None:
        return y if bias is None else y + bias.astype(y.dtype)
    weight = weight.astype(y.dtype)
    return y * weight if bias is None else fma(y, weight, bias.astype(y.dtype))


def layer_norm(
    x: Expr, count: Expr, eps: Expr, weight: Expr | None = None, bias: Expr | None = None
) -> Expr:
    deviation, drift, squares = _centred(x, count)
    scale = 1 / sqrt(squares / count + eps)
    return _like(_affine((deviation - drift) * scale, weight, bias), x)


def rms_norm(x: Expr, count: Expr, eps: Expr, weight: Expr | None = None) -> Expr:
    y = _working(x)
    return _like(_affine(y * (1 / sqrt(total(y * y) / count + eps)), weight, None), x)
