"""What each operation of the table emits. Arguments have one dtype and one width."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._codegen import Value, bitcast, cast, fma, loop, maximum, minimum, where
from .functions import function
from .table import ARITY, COMPARISONS


def _negative(x: Value) -> Value:
    return -0.0 - x if x.dtype.kind == "f" else 0 - x  # NVVM has no fneg


def _absolute(x: Value) -> Value:
    if x.dtype.kind == "f":
        return function("fabs", x)
    return abs(x) if x.dtype.kind == "i" else x


def _sign(x: Value) -> Value:
    unit = cast(x > 0, x.dtype) - cast(x < 0, x.dtype)
    return where(x != x, x, unit)


def _compare(name: str, a: Value, b: Value) -> Value:
    names = dict(zip(COMPARISONS, ("lt", "le", "gt", "ge", "eq", "ne"), strict=True))
    compare = getattr(operator, names[name])
    if a.dtype == b.dtype:
        return compare(a, b)
    # int64 against uint64: a negative number is below all the others.
    negative, answer = (a < 0, compare(-1, 0)) if a.dtype.kind == "i" else (b < 0, compare(0, -1))
    unsigned = compare(cast(a, np.uint64), cast(b, np.uint64))
    return negative | unsigned if answer else ~negative & unsigned


def _truncated(a: Value, b: Value) -> tuple[Value, Value]:
    """C's quotient and remainder of integers, with NumPy's answers where C's would trap."""
    minus_one = (b == -1) if b.dtype.kind == "i" else (b != b)
    divisor = where((b == 0) | minus_one, 1, b)
    return where(b == 0, 0, where(minus_one, 0 - a, a // divisor)), a % divisor


def _fmod(a: Value, b: Value) -> Value:
    return function("fmod", a, b) if a.dtype.kind == "f" else _truncated(a, b)[1]


def _floored(a: Value, b: Value) -> tuple[Value, Value]:
    """`np.divmod`."""
    rest = _fmod(a, b)
    steps_down = (rest != 0) & ((rest < 0) ^ (b < 0))
    remainder = where(steps_down, rest + b, rest)
    if a.dtype.kind != "f":
        return _truncated(a, b)[0] - cast(steps_down, a.dtype), remainder
    near = (a - rest) / b - cast(steps_down, a.dtype)
    whole = function("floor", near)
    whole = where(near - whole > 0.5, whole + 1.0, whole)
    quotient = where(b == 0, a / b, where(near == 0, function("copysign", near, a / b), whole))
    return quotient, where(rest == 0, function("copysign", rest, b), remainder)


def _power(base: Value, exponent: Value) -> Value:
    if base.dtype.kind == "f":
        return function("pow", base, exponent)

    def square(_: Value, state: list[Value]) -> list[Value]:
        result, factor, bits = state
        return [where((bits & 1) != 0, result * factor, result), factor * factor, bits >> 1]

    return loop(0, 8 * base.dtype.itemsize, square, [base * 0 + 1, base, exponent])[0]


def _shift(shift: Callable[[Any, Any], Value], a: Value, count: Value) -> Value:
    """Shifting by the width or more, or by a negative count, moves every bit out."""
    width = 8 * a.dtype.itemsize
    within = cast(count, f"u{a.dtype.itemsize}") < width
    return where(within, shift(a, count & (width - 1)), shift(shift(a, width - 1), 1))


def _of_floats(name: str, otherwise: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(name, x) if x.dtype.kind == "f" else otherwise(x)


def _logical(combine: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: combine(cast(a, bool), cast(b, bool))


def _is_infinite(x: Value) -> Value:
    return _absolute(x) == math.inf if x.dtype.kind == "f" else x != x


def _c_name(name: str) -> str:
    return "a" + name.removeprefix("arc") if name.startswith("arc") else name


OPERATIONS: dict[str, Callable[..., Value]] = {
    # What is not listed below is the C library's function.
    **{name: partial(function, _c_name(name)) for name in ARITY if name != "cast"},
    **{name: partial(_compare, name) for name in COMPARISONS},
    **{name: _of_floats(name, lambda x: x) for name in ("floor", "ceil", "trunc", "rint")},
    "add": lambda a, b: a | b if a.dtype == bool else a + b,
    "subtract": operator.sub,
    "multiply": lambda a, b: a & b if a.dtype == bool else a * b,
    "divide": operator.truediv,
    "floor_divide": lambda a, b: _floored(a, b)[0],
    "remainder": lambda a, b: _floored(a, b)[1],
    "fmod": _fmod,
    "power": _power,
    "fma": fma,
    "negative": _negative,
    "positive": lambda x: x,
    "absolute": _absolute,
    "sign": _sign,
    "signbit": lambda x: bitcast(x, f"i{x.dtype.itemsize}") < 0,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x if x.dtype.kind == "f" else _truncated(x * 0 + 1, x)[0],
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: where(b != b, a, where(a > b, a, b)),
    "fmin": lambda a, b: where(b != b, a, where(a < b, a, b)),
    "isnan": lambda x: x != x,
    "isinf": _is_infinite,
    "isfinite": lambda x: _absolute(x) < math.inf if x.dtype.kind == "f" else x == x,
    "logical_not": lambda x: ~cast(x, bool),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "invert": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": partial(_shift, operator.lshift),
    "right_shift": partial(_shift, operator.rshift),
    "where": where,
}
