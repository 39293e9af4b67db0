"""Traces a function, and finds out what else than its arguments the trace depends on.

Kernels read a captured array at each call, so its contents may change freely, unless NumPy or
Python also computed with them while tracing, as in `W / 2` or `if W[0] > 0`. Nothing shows that in
a plain run. So a function that reaches arrays is run a second time, on copies of its objects in
which each array is `Watched`, and only the arrays that it looks into are compared at each call.
"""

from __future__ import annotations

import copy
import inspect
import operator
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

import numpy as np

from nbtune import Snapshot
from nbtune.library import warn

from .._operands import overlaps, take
from ._arguments import Arguments, is_array, leaves, mapped
from ._graph import BINARY_OPERATORS, COMPARISON_OPERATORS, UNARY_OPERATORS, Graph, Node, make
from ._tracer import Trace, Traced

# Attributes, methods and functions, NumPy's and PyTorch's, that read only an array's layout.
_OF_LAYOUT = frozenset(
    {"shape", "dtype", "ndim", "size", "strides", "itemsize", "nbytes", "result_type", "__len__"}
    | {"device", "is_cuda", "is_cpu", "requires_grad", "dim", "numel", "stride"}
    | {"zeros_like", "ones_like"}
)
# Those that write nothing, and look at no element when what they give is a view.
_VIEWING = frozenset(
    {"__getitem__", "__iter__", "T", "mT", "real", "data", "view", "reshape", "ravel", "flatten"}
    | {"transpose", "swapaxes", "moveaxis", "matrix_transpose", "t", "permute", "flip", "squeeze"}
    | {"unsqueeze", "expand_dims", "expand", "broadcast_to", "split", "array_split", "chunk"}
    | {"astype", "detach", "numpy", "contiguous", "cpu", "to", "float"}
)


class Watched:
    """Stands in for a captured array or a view of it, and reports the first look at its elements.

    From then on it works on a copy, so that the second run writes to nothing.
    """

    def __init__(self, array: Any, report: Callable[[], None]) -> None:
        self._array, self._report = array, report

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._array)

    @cached_property
    def _elements(self) -> Any:
        self._report()
        return copy.deepcopy(self._array)

    def __getattr__(self, name: str) -> Any:
        if name == "base":
            raise NotImplementedError  # It leads to elements that are not watched.
        if name not in _OF_LAYOUT and name not in _VIEWING:
            return getattr(self._elements, name)
        if callable(getattr(self._array, name)):
            return partial(self._call, name, getattr(type(self._array), name), self)
        return self._call(name, getattr, self, name)

    def _call(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_blind = name in _OF_LAYOUT or name in _VIEWING

        def opened(leaf: Any) -> Any:
            if type(leaf) is not Watched:
                return leaf
            return leaf._array if is_blind and leaf is self else leaf._elements

        result = function(*mapped(args, opened), **mapped(kwargs, opened))
        return mapped(result, self._watch) if name in _VIEWING else result

    def _watch(self, result: Any) -> Any:
        if is_array(result) and overlaps(*(_taken(each) for each in (result, self._array))):
            return Watched(result, self._report)
        self._report()
        return result

    def __iter__(self) -> Iterator[Any]:
        return map(self._watch, self._array)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if any(type(leaf) is Traced for leaf in leaves((args, kwargs))):
            return NotImplemented
        return self._call(function.__name__, function, *args, **kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.__array_function__(getattr(ufunc, method), (), inputs, options)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if any(type(leaf) is Traced for leaf in leaves((args, kwargs))):
            return NotImplemented
        first = next(leaf for leaf in leaves((args, kwargs)) if type(leaf) is Watched)
        return first._call(function.__name__, function, *args, **(kwargs or {}))


def _taken(array: Any) -> Any:
    return take("a captured array", getattr(array, "detach", lambda: array)())


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: self.__getattr__(name)(*args, **kwargs)


def _operator(function: Callable[[Any, Any], Any]) -> Callable[[Watched, Any], Any]:
    def method(self: Watched, other: Any) -> Any:
        if type(other) is Traced:  # The trace only notes the array.
            return function(self._array, other)
        return self._call("", function, self, other)

    return method


def _define_methods() -> None:
    names = ("getitem", "setitem", "len", "contains", "array", "dlpack", "repr", "str", "format")
    for name in (*names, "bool", "int", "float", "index", *UNARY_OPERATORS):
        setattr(Watched, f"__{name}__", _method(f"__{name}__"))
    for name in (*BINARY_OPERATORS, *COMPARISON_OPERATORS, "matmul"):
        function = getattr(operator, f"__{name}__")
        setattr(Watched, f"__{name}__", _operator(function))
        if name not in COMPARISON_OPERATORS:
            setattr(Watched, f"__r{name}__", _operator(lambda b, a, f=function: f(a, b)))  # type: ignore[misc]
            setattr(Watched, f"__i{name}__", _method(f"__i{name}__"))


_define_methods()


class _SecondTrace(Trace):
    def capture(self, array: Any) -> Node:
        return make("constant", array=array._array if type(array) is Watched else array)


def _record(
    function: Callable[..., Any], signature: inspect.Signature, given: Arguments, by_value: bool
) -> tuple[Graph, Snapshot, Trace]:
    """Trace the function as NumPy code or, if that fails and it may be PyTorch's, as that."""
    has_tensors = any(hasattr(type(x), "__torch_function__") for x in given.arrays.values())

    def run(recorder: Trace) -> tuple[Graph, Snapshot, Trace]:
        snapshot = Snapshot(function, *given.objects(), compiled=False)
        graph = snapshot.run(partial(recorder.record, function, signature, given))
        return graph, snapshot, recorder

    as_numpy, as_pytorch = Trace(by_value), Trace(by_value, as_pytorch=True)
    try:
        found = run(as_numpy)
    except Exception as error:
        if not (has_tensors or as_numpy.saw_pytorch):
            raise
        failure = error
    else:
        for doubt in dict.fromkeys(as_numpy.doubts if has_tensors else ()):
            warn(doubt, UserWarning)
        return found
    try:
        return run(as_pytorch)
    except Exception:
        if as_numpy.saw_pytorch or as_pytorch.saw_pytorch:
            raise
    raise failure


def trace(
    function: Callable[..., Any], signature: inspect.Signature, given: Arguments, by_value: bool
) -> tuple[Graph, Snapshot]:
    """The graph of `function` for arguments like those `given`, and what it depends on."""
    graph, snapshot, recorder = _record(function, signature, given, by_value)
    for op in recorder.operators:
        snapshot.include(op)
    if not (unseen := {id(array): array for array in snapshot.replaceable}):
        return graph, snapshot

    def watch(original: Any, duplicate: Any) -> Any:
        def report() -> None:
            unseen.pop(id(original), None)
            if not isinstance(_taken(original), np.ndarray):
                raise NotImplementedError  # There is no comparing it, so the answer is known.

        return Watched(original, report) if is_array(original) else duplicate

    try:
        function, *copies = snapshot.copy(watch)
        swaps = dict(zip(map(id, given.objects()), copies, strict=True))
        values = mapped(list(given.values), lambda leaf: swaps.get(id(leaf), leaf))
        second = _SecondTrace(by_value, recorder.as_pytorch).record(
            function, signature, Arguments(signature.parameters, values)
        )
    except Exception:  # The function needs real arrays for something, so it may look into any.
        return graph, snapshot
    if graph.is_like(second):
        snapshot.ignore_contents(unseen.values())
    return graph, snapshot
