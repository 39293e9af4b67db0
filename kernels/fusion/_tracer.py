"""Runs a function on stand-ins, and sends each call that it makes to what builds its node."""

from __future__ import annotations

import inspect
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from .._expr import dtype_of
from .._operands import frameworks
from .._tracing import TRACE
from ..reduction import dtype_name
from . import _products, _reductions, _ufuncs, _views
from ._arguments import Arguments, is_array
from ._array import Traced
from ._building import cast
from ._errors import untraceable
from ._graph import GIVEN, Node, ancestors, is_number, make, share_duplicates
from ._numbers import Number, concrete
from ._trees import leaves, mapped

_NUMPY = _ufuncs.FUNCTIONS | _views.FUNCTIONS | _reductions.FUNCTIONS | _products.FUNCTIONS
_LIBRARY = _reductions.LIBRARY | _products.LIBRARY
# Whether a result without axes is a scalar or an array. For the rest, that depends on the input.
_GIVES_SCALARS: dict[Any, bool] = {
    **dict.fromkeys([*_reductions.FUNCTIONS, *_products.FUNCTIONS, np.clip, np.round], True),
    **dict.fromkeys([np.zeros_like, np.ones_like, np.full_like, np.where], False),
}
# Functions that look at no data.
_OF_TYPES = (np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj)


class Graph(NamedTuple):
    """The nodes in order, and the function's result with a node for each traced value."""

    nodes: list[Node]
    result: Any


@contextmanager
def _recording(trace: Trace | None) -> Iterator[None]:
    token = TRACE.set(trace)
    try:
        yield
    finally:
        TRACE.reset(token)


def _has_arrays(*trees: Any) -> bool:
    return any(type(leaf) is Traced for leaf in leaves(trees))


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.ravel("K").view(np.uint8).data)


class Trace:
    """What one run of a function has done so far."""

    def __init__(self) -> None:
        self.guards: list[Node] = []
        self.numbers_escaped = False
        self._alive: WeakValueDictionary[int, Traced] = WeakValueDictionary()
        self._captured: list[tuple[np.ndarray, int]] = []

    def wrap(self, value: Any, is_scalar: bool | None = False) -> Any:
        if not isinstance(value, Node):
            return value
        traced = Traced(self, value, is_scalar)
        self._alive[id(traced)] = traced
        return traced

    def unwrap(self, value: Any) -> Any:
        if type(value) in (Traced, Number) and (value.trace is not self or TRACE.get() is not self):
            raise untraceable(
                "a value that is left over from another trace or thread",
                "return values from a fused function, and do not store them",
            )
        return value.node if type(value) is Traced else value

    def capture(self, array: Any) -> Node:
        """The node of an array that is not an argument. Plans refer to it, and hold no copy."""
        if isinstance(array, np.ndarray) and array.flags.writeable and array.dtype.kind != "O":
            self._captured.append((array, _checksum(np.asarray(array))))
        return make("constant", array=array)

    def check_captured(self) -> None:
        if any(_checksum(np.asarray(array)) != before for array, before in self._captured):
            raise untraceable(
                "a function that changes a NumPy array after using it with a traced one",
                "make a new array for each use",
            )

    def call(
        self,
        name: str,
        build: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        is_scalar: bool | None = None,
    ) -> Any:
        args, kwargs = mapped((args, kwargs), self.unwrap)
        try:
            inspect.signature(build).bind(*args, **kwargs)
        except TypeError as error:
            raise untraceable(f"this call of {name}", f"under tracing it {error}") from None
        return mapped(build(*args, **kwargs), partial(self.wrap, is_scalar=is_scalar))

    def _for_real(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.numbers_escaped |= any(type(leaf) is Number for leaf in leaves((args, kwargs)))
        args, kwargs = concrete((args, kwargs))
        with _recording(None):
            return function(*args, **kwargs)

    def call_ufunc(self, ufunc: np.ufunc, method: str, inputs: Any, options: dict[str, Any]) -> Any:
        if not _has_arrays(inputs, options):
            return self._for_real(getattr(ufunc, method), inputs, options)
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        targets = options.pop("out", (None,))
        supported = {"__call__": {"dtype"}, "reduce": {"axis", "dtype", "keepdims"}}
        if method not in supported or len(targets) > 1:
            raise untraceable(name, "call it outside the fused function")
        if unknown := [option for option in options if option not in supported[method]]:
            raise untraceable(f"{name} with {unknown[0]}=", "leave that out, or use np.where")
        build: Callable[..., Any]
        if method == "reduce":
            build, args = partial(_reductions.reduce_ufunc, ufunc), inputs
        elif ufunc is np.matmul:
            build, args = _products.product, inputs
        else:
            build, args = _ufuncs.call, (ufunc, list(inputs))
        result = self.call(name, build, args, options, is_scalar=True)
        [target] = targets
        return result if target is None else self.overwrite(target, result)

    def call_numpy(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
        if not _has_arrays(args, kwargs):
            return self._for_real(function, args, kwargs)
        if function in _OF_TYPES:
            plain = [_views.phantom(x.node) if type(x) is Traced else x for x in args]
            return self._for_real(function, plain, kwargs)
        if function not in _NUMPY:
            raise untraceable(name, "call it outside the fused function")
        kwargs = dict(kwargs)
        target = kwargs.pop("out", None)
        if target is not None and not _has_arrays(args, kwargs):
            raise untraceable(f"{name} of plain arrays with out=", "use its result instead")
        result = self.call(name, _NUMPY[function], args, kwargs, _GIVES_SCALARS.get(function))
        return result if target is None else self.overwrite(target, result)

    def call_library(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _has_arrays(args, kwargs):
            return self._for_real(function, args, kwargs)
        name = f"kernels.{function.__name__}"
        inspect.signature(function).bind(*args, **kwargs)
        for option in ("out", "stream", "device"):
            if kwargs.pop(option, None) is not None:
                raise untraceable(f"{name} with {option}=", "pass that to the fused function")
        return self.call(name, _LIBRARY[function.__name__], args, kwargs, is_scalar=True)

    def overwrite(self, target: Any, result: Traced) -> Traced:
        """Work in place, which is only a new name for `result` if nothing else could see it."""
        fix = "write `y = y + 1` for `y += 1`, and leave out out="
        if type(target) is not Traced:
            raise untraceable("writing to an array that is not traced", fix)
        old, new = self.unwrap(target), result.node
        if old.root.kind in GIVEN:
            raise untraceable("writing to an argument", fix)
        others = [each for each in self._alive.values() if each is not target]
        if any(each.node.root is old.root for each in others):
            raise untraceable("writing to an array that shares memory with a view", fix)
        if not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise TypeError(f"cannot write {new.dtype} to an array of {old.dtype} in place")
        if new.shape != old.shape:
            new = cast(_views.broadcast_to(new, old.shape), old.dtype)
        target.node = new if new.dtype == old.dtype else cast(new, old.dtype)
        return target


def _result(trace: Trace, value: Any) -> Any:
    value = trace.unwrap(value)
    if type(value) is Number:
        return value.node
    if is_array(value):
        return trace.capture(value)
    if not (isinstance(value, Node | str | np.dtype | None) or is_number(value)):
        raise TypeError(
            "a fused function must return arrays, numbers, or tuples, lists and dicts of them, "
            f"not a {type(value).__name__}"
        )
    return value


def trace(function: Callable[..., Any], signature: inspect.Signature, given: Arguments) -> Graph:
    """The graph of `function` for arguments like those `given`."""
    recorder = Trace()
    nodes = []
    for index, (name, value) in enumerate(given.arrays.items()):
        array = frameworks.take(name, value)
        dtype = dtype_of(dtype_name(name, array.dtype))
        nodes.append(make("argument", name=name, index=index, shape=array.shape, dtype=dtype))
    numbers = [Number(recorder, make("number", name=n), x) for n, x in given.numbers.items()]
    bound = given.replaced(signature, map(recorder.wrap, nodes), numbers)
    with _recording(recorder):
        result = mapped(function(*bound.args, **bound.kwargs), partial(_result, recorder))
    recorder.check_captured()
    roots = [leaf for leaf in leaves(result) if isinstance(leaf, Node)] + recorder.guards
    chosen = share_duplicates(roots)
    result = mapped(result, lambda leaf: chosen[leaf] if isinstance(leaf, Node) else leaf)
    return Graph(ancestors(chosen[root] for root in roots), result)
