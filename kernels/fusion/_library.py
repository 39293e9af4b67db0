"""The library's reductions, products and convolutions, and NumPy's like them, on nodes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from nbtune.library import warn

from .._expr import COMBINERS, Expr, Program, is_float, operate, reduce, variable
from .._tracing import TRACE
from ..conv import checked
from ..gemm import PRECISIONS, epilogue_for
from ..reduction import RULES, Recipe, program_for, programs, working_type
from . import _numpy
from ._building import (
    Given,
    array,
    concrete,
    is_scalar,
    kind_of,
    operand,
    reduction,
    scalar,
    untraceable,
)
from ._graph import Node, make

Axes = int | tuple[int, ...] | None
Build = Callable[..., Expr]


def _recipe(rule: str, x: Node, axis: Axes, **options: Any) -> Recipe:
    return RULES[rule](x, concrete(axis), **options)


def node_for(
    name: str, recipe: Recipe, x: Node, *parameters: Node | None, dtype: DTypeLike | None = None
) -> Node:
    """A checked call's node. `dtype`, as in NumPy, converts the elements and the result."""
    if recipe.warning:
        warn(recipe.warning, RuntimeWarning)
    working = x.dtype if dtype is None else np.dtype(dtype)
    operands = [
        x,
        *(scalar(number, working_type(working)) for number in recipe.numbers),
        *parameters,
    ]

    def converted(value: Expr, *others: Expr) -> Expr:
        return recipe.build(value.astype(working), *others).astype(working)

    return reduction(name, recipe.build if dtype is None else converted, operands, recipe.rows)


def _plain(name: str, rule: str = "", build: Build | None = None) -> Callable[..., Node]:
    """NumPy's function `name`. One that the library lacks has another's `rule` and own `build`."""

    def run(a: Node, axis: Axes = None, *, keepdims: bool = False) -> Node:
        recipe = _recipe(rule or name, a, axis, keepdims=keepdims)
        return node_for(name, recipe._replace(build=build or recipe.build), a)

    return run


def _accumulating(name: str) -> Callable[..., Node]:
    def run(
        a: Node, axis: Axes = None, dtype: DTypeLike | None = None, *, keepdims: bool = False
    ) -> Node:
        if name.startswith("nan") and dtype is not None and not is_float(np.dtype(dtype).name):
            raise untraceable(f"np.{name} with dtype={np.dtype(dtype)}", "convert its result")
        return node_for(name, _recipe(name, a, axis, keepdims=keepdims), a, dtype=dtype)

    return run


def _spread(name: str) -> Callable[..., Node]:
    def run(
        a: Node,
        axis: Axes = None,
        dtype: DTypeLike | None = None,
        *,
        ddof: float = 0,
        keepdims: bool = False,
    ) -> Node:
        return node_for(name, _recipe(name, a, axis, keepdims=keepdims, ddof=ddof), a, dtype=dtype)

    return run


_NORMS: dict[float, Build] = {
    1: lambda x: programs.total(abs(x)),
    2: lambda x: operate("sqrt", programs.total(x * x)),
    math.inf: lambda x: reduce(abs(x), "maximum", 0),
}


def norm(
    x: Node, ord: float | str | None = None, axis: Axes = None, keepdims: bool = False
) -> Node:
    rows = _recipe("sum", x, axis, keepdims=keepdims).rows
    ord = concrete(ord)
    is_euclidean = ord is None or (ord == "fro" and len(rows.axes) == 2)
    if not is_euclidean and (ord not in _NORMS or len(rows.axes) != 1):
        raise untraceable(f"np.linalg.norm with ord={ord!r} here", "write it out with np.sum")
    dtype = x.dtype if is_float(x.dtype.name) else np.float64
    return node_for("norm", Recipe(rows, _NORMS[2 if is_euclidean else ord]), x, dtype=dtype)


def vector_norm(x: Node, ord: float, axis: Axes, keepdims: bool) -> Node:
    """PyTorch's norm of floats, which takes any axes as one vector."""
    if ord not in _NORMS:
        raise untraceable(f"a norm of order {ord!r}", "write it out with sum")
    rows = _recipe("sum", x, axis, keepdims=keepdims).rows
    return node_for("norm", Recipe(rows, _NORMS[ord]), x, dtype=x.dtype)


def reduce_with(
    x: Given, op: Callable[..., Any], identity: float, axis: Axes = None, *, keepdims: bool = False
) -> Node:
    """`kernels.reduce`."""
    x = array(x)
    program, operator = program_for(op, concrete(identity), x.dtype.name)
    if operator:
        TRACE.get().operators.append(getattr(op, "py_func", op))
    rows = _recipe("sum", x, axis, keepdims=keepdims).rows
    return reduction("reduce", lambda value: program(value)[0], [x], rows, operator)


def reduce_ufunc(ufunc: np.ufunc, a: Node, axis: Axes = 0, **options: Any) -> Node:
    """`ufunc.reduce`."""
    same = {np.add: np.sum, np.multiply: np.prod, np.maximum: np.max, np.minimum: np.min}
    same |= {np.fmax: np.nanmax, np.fmin: np.nanmin}
    if ufunc in same:
        return FUNCTIONS[same[ufunc]](a, axis, **options)
    if ufunc is np.logaddexp and is_float(a.dtype.name):
        return LIBRARY["logsumexp"](a, axis, **options)
    is_known = ufunc.__name__ in COMBINERS and getattr(np, ufunc.__name__) is ufunc
    if not is_known or ufunc.identity is None or options.pop("dtype", None) is not None:
        raise untraceable(f"{ufunc.__name__}.reduce", "use kernels.reduce, with an identity")
    return reduce_with(a, ufunc, ufunc.identity, axis, **options)


def _reducing(name: str) -> Callable[..., Node]:
    def run(x: Given, axis: Axes = None, **options: Any) -> Node:
        return node_for(name, _recipe(name, x := array(x), axis, **options), x)

    return run


def _norm(name: str, x: Given, eps: float, *given: Given | None) -> Node:
    x, parameters = array(x), [None if each is None else array(each) for each in given]
    return node_for(name, RULES[name](x, *parameters, eps=eps), x, *parameters)


def layer_norm(
    x: Given, weight: Given | None = None, bias: Given | None = None, eps: float = 1e-5
) -> Node:
    return _norm("layer_norm", x, eps, weight, bias)


def rms_norm(x: Given, weight: Given | None = None, eps: float = 1e-6) -> Node:
    return _norm("rms_norm", x, eps, weight)


def product(a: Given, b: Given) -> Node:
    """`a @ b`."""
    a, b = array(a), array(b)
    total = variable(epilogue_for(a.dtype, b.dtype, None, None)[1])
    return make("matmul", a, b, program=Program.of([total], [total]), tf32=False)


def dot(a: Given, b: Given) -> Node:
    a, b = array(a), array(b)
    if not a.ndim or not b.ndim:
        return _numpy.call(np.multiply, [a, b])
    if a.ndim > 1 and b.ndim > 2:
        raise untraceable("np.dot of stacks of matrices", "use @, whose batch axes broadcast")
    return product(a, b)


def outer(a: Given, b: Given) -> Node:
    column, row = _numpy.reshape(array(a), (-1, 1)), _numpy.ravel(array(b))
    return _numpy.call(np.multiply, [column, row])


def matmul(
    a: Given,
    b: Given,
    *,
    bias: Given | None = None,
    activation: str | None = None,
    precision: str = "ieee",
) -> Node:
    """`kernels.matmul`."""
    if precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
    a, b = array(a), array(b)
    bias = None if bias is None else operand(bias)
    kind = None if bias is None else kind_of(bias)
    kind = np.dtype(kind) if isinstance(kind, str) else kind
    epilogue, dtype = epilogue_for(a.dtype, b.dtype, kind, activation)
    operands = [] if bias is None else [scalar(bias, dtype) if is_scalar(bias) else bias]
    inputs = [variable(epilogue.inputs[0]), *(variable(node.dtype) for node in operands)]
    [result] = epilogue(*(x.astype(name) for x, name in zip(inputs, epilogue.inputs, strict=True)))
    program = Program.of(inputs, [result.astype(dtype)])
    return make("matmul", a, b, *operands, program=program, tf32=precision == "tf32")


def depthwise(
    x: Given,
    w: Given,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    bias: Given | None = None,
    *,
    layout: str = "NCHW",
    activation: str | None = None,
    padding_mode: str = "zeros",
    state: Given | None = None,
    rank: int = 2,
) -> Node:
    """`kernels.depthwise`, or its like for another `rank`."""
    if state is not None:
        raise untraceable("kernels.depthwise1d with state=", "call it outside the fused function")
    given = *concrete((stride, padding, dilation)), layout, activation, padding_mode
    options = checked(given, [rank])._asdict()
    if padding_mode == "zeros":  # So that the released version can read the plan.
        del options["padding_mode"]
    return make("depthwise", *map(array, (x, w) if bias is None else (x, w, bias)), **options)


def depthwise_backward(**arguments: Any) -> Node:
    raise untraceable("kernels.depthwise_backward", "call it outside the fused function")


FUNCTIONS: dict[Any, Callable[..., Node]] = {
    np.sum: _accumulating("sum"),
    np.prod: _accumulating("prod"),
    np.mean: _accumulating("mean"),
    np.var: _spread("var"),
    np.std: _spread("std"),
    np.nansum: _accumulating("nansum"),
    np.nanmean: _accumulating("nanmean"),
    np.nanmax: _plain("nanmax"),
    np.nanmin: _plain("nanmin"),
    **dict.fromkeys([np.max, np.amax], _plain("max")),
    **dict.fromkeys([np.min, np.amin], _plain("min")),
    np.ptp: _plain("ptp", "max", lambda x: programs.largest(x) - programs.smallest(x)),
    np.argmax: _plain("argmax"),
    np.argmin: _plain("argmin"),
    np.any: _plain("any"),
    np.all: _plain("all"),
    np.count_nonzero: _plain("count_nonzero", "sum", lambda x: programs.total(x.astype(bool))),
    np.linalg.norm: norm,
    np.dot: dot,
    np.outer: outer,
}
LIBRARY: dict[str, Callable[..., Node]] = {
    **{name: _reducing(name) for name in RULES},
    "reduce": reduce_with,
    "layer_norm": layer_norm,
    "rms_norm": rms_norm,
    "matmul": matmul,
    "depthwise": depthwise,
    "depthwise1d": partial(depthwise, rank=1),
    "depthwise3d": partial(depthwise, rank=3),
    "depthwise_backward": depthwise_backward,
}
