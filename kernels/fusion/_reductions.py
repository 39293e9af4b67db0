"""NumPy's reductions and the library's, on nodes. Each is one of `kernels.reduction`'s programs."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .._expr import Expr, is_float, operate, reduce
from .._expr.table import COMBINERS
from ..reduction import _programs
from ..reduction._arguments import Rows, real_number, rows_of, working_type
from ..reduction._normalise import norm_rows
from ..reduction._operators import program_for
from ._building import array, reduction, scalar
from ._errors import untraceable
from ._graph import Node
from ._numbers import concrete

Build = Callable[..., Expr]


def _rows(x: Node, axis: Any, keepdims: Any) -> tuple[Rows, str]:
    result = "kept" if keepdims else "dropped"
    return rows_of(x, concrete(axis), result), result


def _in_dtype(build: Build, dtype: Any) -> Build:
    """`build` under NumPy's `dtype=`, which converts the elements and the result."""
    if dtype is None:
        return build
    return lambda x, *others: build(x.astype(dtype), *others).astype(dtype)


def _working(number: Any, x: Node, dtype: Any = None) -> Node:
    return scalar(number, working_type(x.dtype if dtype is None else np.dtype(dtype)))


def _accumulating(name: str, build: Build) -> Callable[..., Node]:
    def accumulate(a: Node, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Node:
        return reduction(name, _in_dtype(build, dtype), [a], *_rows(a, axis, keepdims))

    return accumulate


def _plain(name: str, build: Build, needs_elements: bool = False) -> Callable[..., Node]:
    def run(a: Node, axis: Any = None, *, keepdims: Any = False) -> Node:
        rows, result = _rows(a, axis, keepdims)
        if needs_elements and not rows.length:
            raise ValueError(f"zero-size array to reduction operation {name} which has no identity")
        return reduction(name, build, [a], rows, result)

    return run


def _index(op: str) -> Callable[..., Node]:
    def find(a: Node, axis: Any = None, *, keepdims: Any = False) -> Node:
        rows, result = _rows(a, axis, keepdims)
        if not rows.length:
            raise ValueError(f"attempt to get {op} of an empty sequence")
        build = partial(_programs.index_of, op, long=rows.length >= 2**31)
        return reduction(op, build, [a], rows, result)

    return find


def mean(a: Node, axis: Any = None, dtype: Any = None, *, keepdims: Any = False) -> Node:
    rows, result = _rows(a, axis, keepdims)
    if not rows.length:
        warnings.warn("Mean of empty slice", RuntimeWarning, stacklevel=2)
    operands = [a, _working(rows.length, a, dtype)]
    return reduction("mean", _in_dtype(_programs.average, dtype), operands, rows, result)


def _spread(name: str, build: Build) -> Callable[..., Node]:
    def spread(
        a: Node, axis: Any = None, dtype: Any = None, *, ddof: Any = 0, keepdims: Any = False
    ) -> Node:
        rows, result = _rows(a, axis, keepdims)
        divisor = rows.length - real_number("ddof", ddof)
        if divisor <= 0:
            warnings.warn("Degrees of freedom <= 0 for slice", RuntimeWarning, stacklevel=2)
            divisor = 0
        operands = [a, _working(rows.length, a, dtype), _working(divisor, a, dtype)]
        return reduction(name, _in_dtype(build, dtype), operands, rows, result)

    return spread


def _deviation(x: Expr, count: Expr, divisor: Expr) -> Expr:
    return operate("sqrt", _programs.variance(x, count, divisor))


_NORMS: dict[float, Build] = {
    1: lambda x: _programs.total(abs(x)),
    2: lambda x: operate("sqrt", _programs.total(x * x)),
    math.inf: lambda x: reduce(abs(x), "maximum", 0),
}


def norm(x: Node, ord: Any = None, axis: Any = None, keepdims: Any = False) -> Node:
    rows, result = _rows(x, axis, keepdims)
    ord = concrete(ord)
    is_euclidean = ord is None or (ord == "fro" and len(rows.axes) == 2)
    if not is_euclidean and (ord not in _NORMS or len(rows.axes) != 1):
        raise untraceable(f"np.linalg.norm with ord={ord!r} here", "write it out with np.sum")
    dtype = x.dtype if is_float(x.dtype.name) else np.float64
    return reduction(
        "norm", _in_dtype(_NORMS[2 if is_euclidean else ord], dtype), [x], rows, result
    )


def reduce_with(x: Any, op: Any, identity: Any, axis: Any = None, *, keepdims: Any = False) -> Node:
    """`kernels.reduce`."""
    x = array(x)
    program, operator = program_for(op, concrete(identity), x.dtype.name)
    rows, result = _rows(x, axis, keepdims)
    return reduction("reduce", lambda value: program(value)[0], [x], rows, result, operator)


def reduce_ufunc(ufunc: np.ufunc, a: Node, axis: Any = 0, **options: Any) -> Node:
    """`ufunc.reduce`."""
    same = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
    if ufunc in same:
        return FUNCTIONS[same[ufunc]](a, axis, **options)
    is_known = ufunc.__name__ in COMBINERS and getattr(np, ufunc.__name__) is ufunc
    if not is_known or ufunc.identity is None or options.pop("dtype", None) is not None:
        raise untraceable(f"{ufunc.__name__}.reduce", "use kernels.reduce, with an identity")
    return reduce_with(a, ufunc, ufunc.identity, axis, **options)


FUNCTIONS: dict[Any, Callable[..., Node]] = {
    np.sum: _accumulating("sum", _programs.total),
    np.prod: _accumulating("prod", _programs.product),
    np.mean: mean,
    np.var: _spread("var", _programs.variance),
    np.std: _spread("std", _deviation),
    **dict.fromkeys([np.max, np.amax], _plain("max", _programs.largest, True)),
    **dict.fromkeys([np.min, np.amin], _plain("min", _programs.smallest, True)),
    np.ptp: _plain("ptp", lambda x: _programs.largest(x) - _programs.smallest(x), True),
    np.argmax: _index("argmax"),
    np.argmin: _index("argmin"),
    np.any: _plain("any", lambda x: reduce(x.astype(bool), "logical_or", False)),
    np.all: _plain("all", lambda x: reduce(x.astype(bool), "logical_and", True)),
    np.count_nonzero: _plain("count_nonzero", lambda x: _programs.total(x.astype(bool))),
    np.linalg.norm: norm,
}


def _like_numpys(function: Any) -> Callable[..., Node]:
    return lambda x, axis=None, **options: FUNCTIONS[function](array(x), axis, **options)


def _exponential(name: str, build: Build) -> Callable[..., Node]:
    def run(x: Any, axis: Any = -1) -> Node:
        x = array(x)
        return reduction(name, build, [x], rows_of(x, concrete(axis), "whole"), "whole")

    return run


def _norm(name: str, build: Build, x: Any, eps: Any, *given: Any) -> Node:
    x, parameters = array(x), [None if each is None else array(each) for each in given]
    rows = norm_rows(x, eps, *parameters)
    operands = [x, _working(rows.length, x), _working(eps, x), *parameters]
    return reduction(name, build, operands, rows, "whole")


def layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: Any = 1e-5) -> Node:
    return _norm("layer_norm", _programs.layer_norm, x, eps, weight, bias)


def rms_norm(x: Any, weight: Any = None, eps: Any = 1e-6) -> Node:
    return _norm("rms_norm", _programs.rms_norm, x, eps, weight)


LIBRARY: dict[str, Callable[..., Node]] = {
    **{
        name: _like_numpys(getattr(np, name))
        for name in ("sum", "prod", "mean", "var", "max", "min", "argmax", "argmin")
    },
    "reduce": reduce_with,
    "softmax": _exponential("softmax", _programs.softmax),
    "log_softmax": _exponential("log_softmax", _programs.log_softmax),
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
}
