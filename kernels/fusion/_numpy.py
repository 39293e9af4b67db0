"""NumPy's elementwise functions, its views and basic indexing, on nodes.

For a view, NumPy itself checks the arguments and works out the shape, on an array with no memory.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from numpy.typing import DTypeLike

from .._expr import (
    ARITY,
    COMPARISONS,
    Expr,
    constant,
    dtype_of,
    erf,
    is_float,
    operate,
    resolve,
    where,
)
from ._building import (
    Given,
    Kind,
    Number,
    array,
    cast,
    concrete,
    elementwise,
    is_scalar,
    kind_of,
    operand,
    scalar,
    untraceable,
    value_of,
)
from ._graph import Node, make


def _logaddexp(a: Expr, b: Expr) -> Expr:
    gap = operate("log1p", operate("exp", -abs(a - b)))
    return where(a == b, a + math.log(2), operate("maximum", a, b) + gap)


def _power_by_argument(base: Expr, exponent: Expr) -> Expr:
    """NumPy takes a scalar exponent of a half as `sqrt`, which is not `pow` at -inf and -0."""
    return where(exponent == 0.5, operate("sqrt", base), operate("power", base, exponent))


# Ufuncs that the table lacks, from arguments that NumPy's rules have already converted.
_COMPOSED: dict[str, Callable[..., Expr]] = {
    "conjugate": lambda x: x,
    "deg2rad": lambda x: x * (math.pi / 180),
    "radians": lambda x: x * (math.pi / 180),
    "rad2deg": lambda x: x * (180 / math.pi),
    "degrees": lambda x: x * (180 / math.pi),
    "float_power": partial(operate, "power"),
    "heaviside": lambda x, at_zero: where(x == 0, at_zero, where(x < 0, 0, operate("sign", x))),
    "logaddexp": _logaddexp,
}
_SCIPY: dict[str, Callable[[Expr], Expr]] = {
    "erf": erf,
    "expit": lambda x: 1 / (1 + operate("exp", -x)),
}


def _typed(value: Any, dtype: str) -> Expr:
    return value.astype(dtype) if isinstance(value, Expr) else constant(value, dtype)


def _converting(build: Callable[..., Expr], dtypes: list[str]) -> Callable[..., Expr]:
    return lambda *values: build(*map(_typed, values, dtypes))


def call(ufunc: np.ufunc, inputs: list[Any], dtype: DTypeLike | None = None) -> Any:
    """`ufunc(*inputs, dtype=dtype)`."""
    name, operands = ufunc.__name__, list(map(operand, inputs))
    if ufunc is np.divmod:
        return call(np.floor_divide, operands, dtype), call(np.remainder, operands, dtype)
    kinds = list(map(kind_of, operands))
    if name in _SCIPY and getattr(sys.modules.get("scipy.special"), name, None) is ufunc:
        dtypes = [ufunc(np.zeros(1, dtype_of(kinds[0])), dtype=dtype).dtype.name]
        return elementwise(name, _converting(_SCIPY[name], dtypes), operands, dtypes)
    if getattr(np, name, None) is not ufunc or (name not in ARITY and name not in _COMPOSED):
        raise untraceable(f"the ufunc {name}", "call it outside the fused function")
    if dtype is not None:
        given = [dtype_of(kind) if isinstance(kind, str) else kind for kind in kinds]
        signature = (*[None] * ufunc.nin, np.dtype(dtype))
        dtypes = [d.name for d in ufunc.resolve_dtypes((*given, None), signature=signature)[:-1]]
    else:
        dtypes = resolve(name, kinds)[:-1]
    composed = _COMPOSED.get(name)
    if name == "power" and type(operands[1]) is Number and is_float(dtypes[1]):
        composed = _power_by_argument
    build: Callable[..., Expr] = composed or partial(operate, name)
    if dtype is not None or composed:
        build = _converting(build, dtypes)
    return elementwise(name, build, operands, _passed_as(name, operands, kinds, dtypes))


def _passed_as(name: str, operands: list[Any], kinds: list[Kind], dtypes: list[str]) -> list[Any]:
    """The dtype in which each operand would be passed by value, if it is a number."""
    passed: list[Any] = list(dtypes)
    if name in COMPARISONS and not is_float(dtypes[0]):
        # NumPy compares Python's integers by value, so 300 may meet a uint8.
        for position in (i for i, kind in enumerate(kinds) if kind is int):
            number = operands[position]
            fits = -(2**63) <= number < 2**63
            passed[position] = "int64" if fits else "uint64" if 0 < number < 2**64 else "float64"
    if name == "power" and is_scalar(operands[1]):
        if not is_float(dtypes[1]) and operands[1] < 0:
            raise ValueError("Integers to negative integer powers are not allowed.")
        if type(operands[1]) is not Number:
            passed[1] = None  # A square is a multiplication only if the 2 is compiled in.
    return passed


def _common(operands: list[Any]) -> str:
    """The dtype that NumPy promotes operands to. Arrays come first, as numbers bend to them."""
    kinds = sorted(map(kind_of, operands), key=lambda kind: not isinstance(kind, str))
    return reduce(lambda a, b: resolve("add", [a, b])[-1], kinds, kinds[0])


def choose(condition: Given, x: Given | None = None, y: Given | None = None, /) -> Node:
    """`np.where`."""
    if x is None or y is None:
        raise untraceable(
            "np.where with one argument, whose result's shape depends on the data",
            "use np.where(condition, x, y)",
        )
    operands = list(map(operand, (condition, x, y)))
    dtypes = ["bool", *[_common(operands[1:])] * 2]
    return elementwise("where", _converting(where, dtypes), operands, dtypes)


def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Node:
    x = scalar(a, np.asarray(value_of(a)).dtype) if is_scalar(a) else array(a)
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    if x.dtype.kind in "iu":
        # As in NumPy, a Python integer beyond the dtype's range is no bound at all.
        limits = np.iinfo(x.dtype)
        low = None if is_scalar(low) and kind_of(low) is int and low <= limits.min else low
        high = None if is_scalar(high) and kind_of(high) is int and high >= limits.max else high
    pairs = (("maximum", low), ("minimum", high))
    bounds = {op: operand(bound) for op, bound in pairs if bound is not None}
    operands = [x, *bounds.values()]

    def build(value: Expr, *limits: Expr) -> Expr:
        for op, limit in zip(bounds, limits, strict=True):
            if limit.op == "constant" and limit.detail != "nan":  # one instruction, not three
                value = where(value < limit if op == "maximum" else value > limit, limit, value)
            else:
                value = operate(op, value, limit)
        return value

    dtypes = [_common(operands)] * len(operands)
    return elementwise("clip", _converting(build, dtypes), operands, dtypes)


def astype(x: Node, dtype: DTypeLike, /, *, copy: bool = True) -> Node:
    return x if not copy and x.dtype == np.dtype(dtype) else cast(x, dtype)


def copy(a: Node, order: str = "K") -> Node:
    return cast(a, a.dtype, "copy")


def round_(a: Node, decimals: int = 0) -> Node:
    decimals = concrete(decimals)
    if not is_float(a.dtype.name):
        if decimals < 0 or a.dtype.kind == "b":
            raise untraceable(f"np.round of {a.dtype}", "convert it to floats first")
        return copy(a)
    scale = 10.0 ** abs(decimals)

    def build(x: Expr) -> Expr:
        if decimals < 0:
            return operate("rint", x / scale) * scale
        return operate("rint", x * scale) / scale if decimals else operate("rint", x)

    return elementwise("round", build, [a])


def nan_to_num(
    x: Node, *, nan: Given = 0.0, posinf: Given | None = None, neginf: Given | None = None
) -> Node:
    if x.dtype.kind != "f":
        return copy(x)
    limits = np.finfo(x.dtype)
    high, low = limits.max if posinf is None else posinf, limits.min if neginf is None else neginf

    def build(value: Expr, nan: Expr, high: Expr, low: Expr) -> Expr:
        finite = where(value == math.inf, high, where(value == -math.inf, low, value))
        return where(value != value, nan, finite)

    operands, dtypes = [x, *map(operand, (nan, high, low))], [x.dtype.name] * 4
    return elementwise("nan_to_num", _converting(build, dtypes), operands, dtypes)


def full_like(a: Node, fill_value: Given, dtype: DTypeLike | None = None) -> Node:
    dtype = a.dtype if dtype is None else np.dtype(dtype)
    if not is_scalar(fill_value):
        return cast(make("broadcast", array(fill_value), shape=a.shape), dtype, "full_like")
    # A kernel takes its shape from its operands, so one of them must have it.
    anchor = make("broadcast", array(np.zeros((), bool)), shape=a.shape)
    return elementwise("full_like", lambda _, value: value, [anchor, scalar(fill_value, dtype)])


def phantom(x: Node) -> np.ndarray:
    """An array with the node's shape and dtype, and one element of memory."""
    return np.broadcast_to(np.zeros((), x.dtype), x.shape)


def reshaped(x: Node, shape: tuple[int, ...]) -> Node:
    return x if shape == x.shape else make("reshape", x, shape=shape)


def _reshaping(function: Callable[..., Any]) -> Callable[..., Node]:
    return lambda a, *args, **kwargs: reshaped(
        a, function(phantom(a), *concrete(args), **concrete(kwargs)).shape
    )


def _transposing(function: Callable[..., Any]) -> Callable[..., Node]:
    def transpose(a: Node, *args: Any, **kwargs: Any) -> Node:
        numbered = as_strided(np.empty(1, bool), (0,) * a.ndim, range(a.ndim))
        axes = function(numbered, *concrete(args), **concrete(kwargs)).strides
        return make("transpose", a, axes=axes)

    return transpose


def _check_order(order: str) -> None:
    if order != "C":
        raise untraceable(f"order={order!r}", "transpose, and then reshape in C order")


def reshape(a: Node, shape: Any, order: str = "C") -> Node:
    _check_order(order)
    return reshaped(a, phantom(a).reshape(concrete(shape)).shape)


def ravel(a: Node, order: str = "C") -> Node:
    return reshape(a, a.size, order)


def flatten(a: Node, order: str = "C") -> Node:
    return ravel(copy(a), order)


def broadcast_to(array_: Given, shape: Any) -> Node:
    x = array(array_)
    return make("broadcast", x, shape=np.broadcast_to(phantom(x), concrete(shape)).shape)


def index(x: Node, key: Any) -> Node:
    """`x[key]`, for integers, slices, None and `...`."""
    keys = concrete(key if type(key) is tuple else (key,))
    for item in keys:
        is_integer = isinstance(item, int | np.integer) and not isinstance(item, bool)
        if not (is_integer or item is None or item is ... or isinstance(item, slice)):
            raise untraceable(
                "indexing with an array, a list or a mask",
                "use slices or np.where, or index outside the fused function",
            )
    shape = np.shape(phantom(x)[keys])
    items = [item for item in keys if item is not None]
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    before, after = items[:at], items[at + 1 :]
    items = [*before, *[slice(None)] * (x.ndim - len(before) - len(after)), *after]
    ranges = []
    for item, size in zip(items, x.shape, strict=True):
        chosen = range(size)[item]
        chosen = chosen if isinstance(chosen, range) else range(chosen, chosen + 1)
        ranges.append((chosen[0] if chosen else 0, chosen.step if chosen[1:] else 1, len(chosen)))
    if ranges != [(0, 1, size) for size in x.shape]:
        x = make("slice", x, ranges=tuple(ranges))
    return reshaped(x, shape)


def _splitting(function: Callable[..., Any]) -> Callable[..., list[Node]]:
    def split(ary: Node, indices_or_sections: Any, axis: int = 0) -> list[Node]:
        axis = range(ary.ndim)[operator.index(axis)]
        parts = function(np.arange(ary.shape[axis]), concrete(indices_or_sections))
        slices = [slice(part[0], part[-1] + 1) if part.size else slice(0) for part in parts]
        return [index(ary, (*[slice(None)] * axis, each)) for each in slices]

    return split


def flip(m: Node, axis: Any = None) -> Node:
    steps = np.flip(as_strided(np.empty(1, bool), (2,) * m.ndim, (1,) * m.ndim), concrete(axis))
    return index(m, tuple(slice(None, None, step) for step in steps.strides))


_TRANSPOSING: list[Any] = [np.transpose, np.swapaxes, np.moveaxis]
_TRANSPOSING += [np.matrix_transpose] if hasattr(np, "matrix_transpose") else []  # from NumPy 2.0

FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: choose,
    np.clip: clip,
    np.copy: copy,
    np.round: round_,
    np.around: round_,
    np.nan_to_num: nan_to_num,
    np.full_like: full_like,
    np.zeros_like: lambda a, dtype=None: full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: full_like(a, 1, dtype),
    np.real: lambda val: val,
    getattr(np, "astype", None): astype,  # from NumPy 2.0
    np.reshape: reshape,
    np.ravel: ravel,
    np.broadcast_to: broadcast_to,
    np.flip: flip,
    np.squeeze: _reshaping(np.squeeze),
    np.expand_dims: _reshaping(np.expand_dims),
    np.split: _splitting(np.split),
    np.array_split: _splitting(np.array_split),
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: np.size(phantom(a), concrete(axis)),
    **{function: _transposing(function) for function in _TRANSPOSING},
}
