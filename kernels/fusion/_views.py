"""NumPy's functions that only rearrange, and basic indexing, on nodes.

NumPy itself checks the arguments and works out the result, on an array that has no memory.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from ._building import array
from ._errors import untraceable
from ._graph import Node, make
from ._numbers import concrete
from ._ufuncs import copy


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


def broadcast_to(array_: Any, shape: Any) -> Node:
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
}
FUNCTIONS.update({function: _transposing(function) for function in _TRANSPOSING})
