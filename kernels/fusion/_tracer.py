"""Runs a function on stand-ins for its arrays, and makes a node of each call that it makes."""

from __future__ import annotations

import inspect
import sys
import weakref
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

from .._expr import dtype_of
from .._operands import check_numeric, take
from .._tracing import TRACE
from ..reduction import dtype_name
from . import _library, _numpy, _pytorch
from ._arguments import Arguments, check_meaning, is_array, leaves, mapped
from ._building import Number, cast, concrete, untraceable
from ._graph import (
    BINARY_OPERATORS,
    GIVEN,
    Graph,
    Node,
    ancestors,
    is_number,
    make,
    share_duplicates,
)
from ._questions import asks_for_tensor, names_pytorch

_PASSED_THROUGH = ("shape", "dtype", "ndim", "size")
# Methods that mean the same as NumPy's function of that name.
_METHODS = (
    *("sum", "prod", "mean", "var", "std", "min", "max", "argmin", "argmax", "any", "all"),
    *("clip", "round", "copy", "dot", "ravel", "squeeze", "swapaxes"),
)
_OUTSIDE = "do that outside the fused function"
_AS_NUMPY = (
    "kernels.fuse gives this function NumPy's meaning, in which {}; ask that outside the function, "
    "or use a spelling that only PyTorch has, such as x = x.contiguous(), for PyTorch's"
)


def _needs_data(what: str, fix: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> Any:
        raise untraceable(what, fix)

    return refuse


def _in_place(name: str) -> Callable[..., Any]:
    def operate(self: Traced, other: Any) -> Any:
        if self.ndim or self.is_scalar is False or self.trace.as_pytorch:
            return getattr(NDArrayOperatorsMixin, name)(self, other)
        if self.is_scalar is None:
            raise untraceable("work in place on this 0-d value", "write `y = y + 1` for `y += 1`")
        return NotImplemented  # A scalar cannot change, so Python makes a new one.

    return operate


class Traced(NDArrayOperatorsMixin):
    """An array of which only the shape and dtype are known. Work on it is added to `trace`.

    Without axes, `is_scalar` says whether NumPy would have a scalar here, or None if that depends.
    """

    def __init__(self, trace: Trace, node: Node, is_scalar: bool | None) -> None:
        self.trace, self.node, self.is_scalar = trace, node, is_scalar

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("trace", "node", "is_scalar"):
            raise untraceable(f"assignment to ndarray.{name}", "make a new array, as reshape does")
        super().__setattr__(name, value)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(bias, np.ndarray)` takes the branch that it does without tracing."""
        if sys.modules.get("torch") and asks_for_tensor(sys._getframe(1)):
            if self.trace.as_pytorch:  # Only here: PyTorch's C code would read it as a real one.
                return sys.modules["torch"].Tensor
            self.trace.doubts.append(_AS_NUMPY.format("no array is a Tensor"))
        return np.ndarray

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return self.trace.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.trace.call_numpy(function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        traced = next(leaf for leaf in leaves((args, kwargs)) if type(leaf) is Traced)
        return traced.trace.call_pytorch(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        trace, is_pytorchs = self.trace, name.removesuffix("_") in _pytorch.FUNCTIONS
        if trace.as_pytorch and name == "dtype":
            return _pytorch.to_pytorch(self.node.dtype)
        if name == "dtype" and names_pytorch(sys._getframe(1)):
            trace.doubts.append(_AS_NUMPY.format("an array's dtype equals none of PyTorch's"))
        if name in _METHODS or (trace.as_pytorch and is_pytorchs):
            return partial(trace.call_method, name, self)
        if name in _PASSED_THROUGH:
            return getattr(self.node, name)
        trace.saw_pytorch |= is_pytorchs
        if trace.as_pytorch and not name.startswith("_") and _pytorch.is_member(name):
            raise untraceable(f"Tensor.{name}", _OUTSIDE)
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"an array has no attribute {name!r}")
        raise untraceable(f"ndarray.{name}", _OUTSIDE)

    @property
    def itemsize(self) -> int:
        return self.node.dtype.itemsize

    @property
    def real(self) -> Traced:
        return self

    @property
    def T(self) -> Any:
        return np.transpose(self)

    @property
    def mT(self) -> Traced:
        return self.swapaxes(-1, -2)

    def transpose(self, *axes: Any, **options: Any) -> Any:
        return self.trace.call_method("transpose", self, *axes, **options)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        shape = shape[0] if len(shape) == 1 else shape
        return self.trace.call("reshape", _numpy.reshape, (self, shape), options)

    def flatten(self, *args: Any, **options: Any) -> Any:
        return self.trace.call_method("flatten", self, *args, **options)

    def astype(self, dtype: DTypeLike, **options: Any) -> Any:
        return self.trace.call("astype", _numpy.astype, (self, dtype), options, self.is_scalar)

    def __pow__(self, exponent: Any) -> Any:
        is_square = self.node.dtype.kind == "b" and isinstance(exponent, int) and exponent == 2
        is_square = is_square and not self.trace.as_pytorch
        # NumPy's operator takes this shortcut, which gives int8 where np.power gives int64.
        return np.square(self) if is_square and self.ndim else np.power(self, exponent)

    def __getitem__(self, key: Any) -> Any:
        is_view = any(item is ... for item in (key if type(key) is tuple else (key,)))
        return self.trace.call("indexing", _numpy.index, (self, key), {}, not is_view)

    def __setitem__(self, key: Any, value: Any) -> None:
        dtype = _pytorch.from_pytorch(getattr(key, "dtype", None))
        is_mask = dtype == np.bool_ and key.shape == self.shape
        if key is ... or (type(key) is slice and key == slice(None)):
            self.trace.overwrite(self, np.full_like(self, value))
        elif is_mask and not np.ndim(value):
            self.trace.overwrite(self, np.where(key, np.full_like(self, value), self))
        else:
            raise untraceable("assignment to part of an array", "use np.where")

    def __len__(self) -> int:
        return len(_numpy.phantom(self.node))

    def __iter__(self) -> Iterator[Any]:
        return iter([self[number] for number in range(len(self))])

    def __repr__(self) -> str:
        return f"<traced {self.node.dtype}{list(self.shape)}>"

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


_NUMPY = _numpy.FUNCTIONS | _library.FUNCTIONS
# Whether a result without axes is a scalar or an array. For the rest, that depends on the input.
_GIVES_SCALARS: dict[Any, bool] = {
    **dict.fromkeys([*_library.FUNCTIONS, np.clip, np.round], True),
    **dict.fromkeys([np.zeros_like, np.ones_like, np.full_like, np.where], False),
}
# Functions that look at no data.
_OF_TYPES = (np.result_type, np.can_cast, np.iscomplexobj, np.isrealobj)


@contextmanager
def _recording(trace: Trace | None) -> Iterator[None]:
    token = TRACE.set(trace)
    try:
        yield
    finally:
        TRACE.reset(token)


def _has_arrays(*trees: Any) -> bool:
    return any(type(leaf) is Traced for leaf in leaves(trees))


def _other_meaning(name: str, x: Traced, args: Any, kwargs: dict[str, Any]) -> str | None:
    """If this call of a method of NumPy's is valid in PyTorch too, but differs: what to write."""
    if name in ("var", "std") and not kwargs.keys() & {"axis", "ddof"}:
        return "ddof=0 for NumPy's, or correction=1"
    if name in ("max", "min") and args:
        return "axis= for NumPy's, or dim="
    if name == "transpose" and len(args) == x.ndim == 2 and args[0] in (0, -2):
        return "x itself for NumPy's, or x.T"
    return None


def _checksum(array: np.ndarray) -> int:
    return zlib.crc32(np.asarray(array).ravel("K").view(np.uint8).data)


class Trace:
    """What one run of a function has done so far.

    While `by_value` holds, kernels take constants as arguments, and are not compiled for them.
    Methods and operators mean what NumPy's do, or with `as_pytorch` what PyTorch's do.
    """

    def __init__(self, by_value: bool, as_pytorch: bool = False) -> None:
        self.guards: list[Node] = []
        self.by_value, self.as_pytorch = by_value, as_pytorch
        self.saw_pytorch = False  # whether the function used a spelling that only PyTorch has
        self.doubts: list[str] = []  # about calls that PyTorch would take to mean something else
        self.operators: list[Callable[..., Any]] = []  # of `kernels.reduce`, which Numba compiles
        self._alive: list[weakref.ref[Traced]] = []
        self._captured: list[tuple[np.ndarray, int]] = []

    def wrap(self, value: Any, is_scalar: bool | None = False) -> Any:
        if not isinstance(value, Node):
            return value
        traced = Traced(self, value, is_scalar)
        self._alive.append(weakref.ref(traced))
        return traced

    def unwrap(self, value: Any) -> Any:
        if type(value) in (Traced, Number) and (value.trace is not self or TRACE.get() is not self):
            raise untraceable(
                "a value that is left over from another trace or thread",
                "return values from a fused function, and do not store them",
            )
        return value.node if type(value) is Traced else _pytorch.from_pytorch(value)

    def capture(self, array: Any) -> Node:
        """The node of an array that is not an argument. Plans refer to it, and hold no copy."""
        check_meaning("a captured array", array)
        if isinstance(array, np.ndarray) and array.flags.writeable and array.dtype.kind != "O":
            self._captured.append((array, _checksum(array)))
        return make("constant", array=array)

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
            return mapped(build(*args, **kwargs), partial(self.wrap, is_scalar=is_scalar))
        except TypeError:
            try:
                inspect.signature(build).bind(*args, **kwargs)
            except TypeError as error:
                raise untraceable(f"this call of {name}", f"under tracing it {error}") from None
            raise

    def _for_real(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.by_value |= any(type(leaf) is Number for leaf in leaves((args, kwargs)))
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
            build, args = partial(_library.reduce_ufunc, ufunc), inputs
        elif ufunc is np.matmul:
            build, args = _library.product, inputs
        else:
            build = _pytorch.call if self.as_pytorch and not options else _numpy.call
            args = ufunc, list(inputs)
        result = self.call(name, build, args, options, is_scalar=True)
        [target] = targets
        return result if target is None else self.overwrite(target, result)

    def call_numpy(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = f"{function.__module__}.{function.__name__}".replace("numpy", "np", 1)
        if not _has_arrays(args, kwargs):
            return self._for_real(function, args, kwargs)
        if function in _OF_TYPES:
            plain = [_numpy.phantom(x.node) if type(x) is Traced else x for x in args]
            return self._for_real(function, plain, kwargs)
        if function not in _NUMPY:
            raise untraceable(name, "call it outside the fused function")
        kwargs = dict(kwargs)
        target = kwargs.pop("out", None)
        if target is not None and not _has_arrays(args, kwargs):
            raise untraceable(f"{name} of plain arrays with out=", "use its result instead")
        result = self.call(name, _NUMPY[function], args, kwargs, _GIVES_SCALARS.get(function))
        return result if target is None else self.overwrite(target, result)

    def call_method(self, name: str, x: Traced, /, *args: Any, **kwargs: Any) -> Any:
        is_shared = name in (*_METHODS, "transpose", "flatten")
        self.saw_pytorch |= not (is_shared and _pytorch.KEYWORDS.isdisjoint(kwargs))
        is_known = name.removesuffix("_") in _pytorch.FUNCTIONS
        if self.as_pytorch and is_known and "ddof" not in kwargs:
            args = (*args[:1], x, *args[1:]) if name == "where" else (x, *args)
            return self._as_pytorch(name, f"Tensor.{name}", args, kwargs)
        if fix := _other_meaning(name, x, args, kwargs):
            self.doubts.append(
                f"kernels.fuse gives this function's .{name}() NumPy's meaning, which is not "
                f"PyTorch's; write {fix} for PyTorch's"
            )
        if name == "flatten":
            return self.call(name, _numpy.flatten, (x, *args), kwargs)
        if name == "transpose":
            args = (args[0] if len(args) == 1 else args or None,)
        return getattr(np, name)(x, *args, **kwargs)

    def call_pytorch(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not _has_arrays(args, kwargs):
            return self._for_real(function, args, kwargs)
        name, module = function.__name__, getattr(function, "__module__", None) or "torch"
        self.saw_pytorch = True
        if not self.as_pytorch or name.startswith("__"):
            return NotImplemented  # Python then tries the operator of the traced array.
        is_known = name.removesuffix("_") in _pytorch.FUNCTIONS
        if not is_known or module.partition(".")[0] != "torch":
            raise untraceable(f"PyTorch's {name}", "call it outside the fused function")
        return self._as_pytorch(name, f"PyTorch's {name}", args, kwargs)

    def _as_pytorch(self, name: str, label: str, args: Any, kwargs: dict[str, Any]) -> Any:
        kwargs = {_pytorch.SYNONYMS.get(key, key): value for key, value in kwargs.items()}
        kwargs.pop("_stacklevel", None)
        target = kwargs.pop("out", None)
        if kwargs.pop("inplace", False) or name.endswith("_"):
            target = args[0]
        result = self.call(label, _pytorch.FUNCTIONS[name.removesuffix("_")], args, kwargs, False)
        if type(target) is Traced and result.node is target.node:
            return target
        return result if target is None else self.overwrite(target, result)

    def call_library(self, function: Any, arguments: dict[str, Any]) -> Any:
        if not _has_arrays((), arguments):
            return self._for_real(function, (), arguments)
        name = f"kernels.{function.__name__}"
        for option in ("out", "stream", "device"):
            if arguments.pop(option) is not None:
                raise untraceable(f"{name} with {option}=", "pass that to the fused function")
        return self.call(name, _library.LIBRARY[function.__name__], (), arguments, is_scalar=True)

    def overwrite(self, target: object, result: Any) -> Traced:
        """Work in place, which is only a new name for `result` if nothing else could see it."""
        fix = "write `y = y + 1` for `y += 1`, and leave out out="
        if type(target) is not Traced:
            raise untraceable("writing to an array that is not traced", fix)
        old, new = self.unwrap(target), result.node
        if old.root.kind in GIVEN:
            raise untraceable("writing to an argument", fix)
        alive = [each for ref in self._alive if (each := ref()) is not None]
        self._alive = list(map(weakref.ref, alive))
        if any(each is not target and each.node.root is old.root for each in alive):
            raise untraceable("writing to an array that shares memory with a view", fix)
        if not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise TypeError(f"cannot write {new.dtype} to an array of {old.dtype} in place")
        if new.shape != old.shape:
            new = cast(_numpy.broadcast_to(new, old.shape), old.dtype)
        target.node = new if new.dtype == old.dtype else cast(new, old.dtype)
        return target

    def _result(self, value: Any) -> Any:
        value = self.unwrap(value)
        if type(value) is Number:
            return value.node
        if is_array(value):
            return self.capture(value)
        if not (isinstance(value, Node | str | np.dtype | None) or is_number(value)):
            raise TypeError(
                "a fused function must return arrays, numbers, or tuples, lists and dicts of them, "
                f"not a {type(value).__name__}"
            )
        return value

    def record(
        self, function: Callable[..., Any], signature: inspect.Signature, given: Arguments
    ) -> Graph:
        """The graph of `function` for arguments like those `given`."""
        nodes = []
        for index, (name, value) in enumerate(given.arrays.items()):
            check_numeric(name, (array := take(name, value)).dtype)
            dtype = dtype_of(dtype_name(name, array.dtype))
            nodes.append(make("argument", name=name, index=index, shape=array.shape, dtype=dtype))
        numbers = [Number(self, make("number", name=n), x) for n, x in given.numbers.items()]
        bound = given.replaced(signature, map(self.wrap, nodes), numbers)
        with _recording(self):
            result = mapped(function(*bound.args, **bound.kwargs), self._result)
        if any(_checksum(array) != before for array, before in self._captured):
            raise untraceable(
                "a function that changes a NumPy array after using it with a traced one",
                "make a new array for each use",
            )
        roots = [leaf for leaf in leaves(result) if isinstance(leaf, Node)] + self.guards
        chosen = share_duplicates(roots)
        result = mapped(result, lambda leaf: chosen[leaf] if isinstance(leaf, Node) else leaf)
        return Graph(ancestors(chosen[root] for root in roots), result)
