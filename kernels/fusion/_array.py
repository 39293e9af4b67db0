"""What a fused function receives in place of each array, while it is traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from . import _ufuncs, _views
from ._errors import untraceable
from ._graph import BINARY_OPERATORS, Node

_PASSED_THROUGH = ("shape", "dtype", "ndim", "size")
# Methods that mean the same as NumPy's function of that name.
_METHODS = (
    *("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"),
    *("clip", "round", "copy", "dot", "ravel", "squeeze", "swapaxes"),
)
_OUTSIDE = "do that outside the fused function"


def _needs_data(what: str, fix: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> Any:
        raise untraceable(what, fix)

    return refuse


def _in_place(name: str) -> Callable[..., Any]:
    def operate(self: Traced, other: Any) -> Any:
        if self.ndim or self.is_scalar is False:
            return getattr(NDArrayOperatorsMixin, name)(self, other)
        if self.is_scalar is None:
            raise untraceable("work in place on this 0-d value", "write `y = y + 1` for `y += 1`")
        return NotImplemented  # A scalar cannot change, so Python makes a new one.

    return operate


class Traced(NDArrayOperatorsMixin):
    """An array of which only the shape and dtype are known. Work on it is added to `trace`.

    Without axes, `is_scalar` says whether NumPy would have a scalar here, or None if that depends.
    """

    def __init__(self, trace: Any, node: Node, is_scalar: bool | None) -> None:
        self.trace, self.node, self.is_scalar = trace, node, is_scalar

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("trace", "node", "is_scalar"):
            raise untraceable(f"assignment to ndarray.{name}", "make a new array, as reshape does")
        super().__setattr__(name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(bias, np.ndarray)` takes the branch that it does without tracing."""
        return np.ndarray

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.trace.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.trace.call_numpy(function, args, kwargs)

    def __getattr__(self, name: str) -> Any:
        if name in _PASSED_THROUGH:
            return getattr(self.node, name)
        if name in _METHODS:
            return lambda *args, **kwargs: getattr(np, name)(self, *args, **kwargs)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        raise untraceable(f"ndarray.{name}", _OUTSIDE)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def real(self) -> Traced:
        return self

    @property
    def T(self) -> Traced:
        return self.transpose()

    @property
    def mT(self) -> Traced:
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: Any) -> Any:
        return np.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        shape = shape[0] if len(shape) == 1 else shape
        return self.trace.call("reshape", _views.reshape, (self, shape), options)

    def flatten(self, *args: Any, **options: Any) -> Any:
        return self.trace.call("flatten", _views.flatten, (self, *args), options)

    def astype(self, dtype: Any, **options: Any) -> Any:
        return self.trace.call("astype", _ufuncs.astype, (self, dtype), options, self.is_scalar)

    def __pow__(self, exponent: Any) -> Any:
        is_square = self.dtype.kind == "b" and isinstance(exponent, int) and exponent == 2
        # NumPy's operator takes this shortcut, which gives int8 where np.power gives int64.
        return np.square(self) if is_square and self.ndim else np.power(self, exponent)

    def __getitem__(self, key: Any) -> Any:
        is_view = any(item is ... for item in (key if type(key) is tuple else (key,)))
        return self.trace.call("indexing", _views.index, (self, key), {}, not is_view)

    def __setitem__(self, key: Any, value: Any) -> None:
        is_mask = getattr(key, "dtype", None) == np.bool_ and key.shape == self.shape
        if key is ... or (type(key) is slice and key == slice(None)):
            self.trace.overwrite(self, np.full_like(self, value))
        elif is_mask and not np.ndim(value):
            self.trace.overwrite(self, np.where(key, np.full_like(self, value), self))
        else:
            raise untraceable("assignment to part of an array", "use np.where")

    def __len__(self) -> int:
        return len(_views.phantom(self.node))

    def __iter__(self) -> Iterator[Any]:
        return iter([self[number] for number in range(len(self))])

    def __repr__(self) -> str:
        return f"<traced {self.dtype}{list(self.shape)}>"

    __bool__ = _needs_data(
        "a branch on an array's data (if, while, and, or, not, min, max)",
        "use np.where, the operators & | ~, or np.minimum and np.maximum",
    )
    __float__ = __int__ = __index__ = __complex__ = __round__ = _needs_data(
        "the use of an array's data as a Python number",
        "keep it an array, and use NumPy's functions in place of those of math",
    )
    __array__ = _needs_data(
        "a conversion to a real array, by np.asarray or a function that calls it",
        f"leave it out, or {_OUTSIDE}",
    )
    __contains__ = _needs_data("the operator `in`", "use (x == value).any()")


for _name in BINARY_OPERATORS:
    setattr(Traced, f"__i{_name}__", _in_place(f"__i{_name}__"))
