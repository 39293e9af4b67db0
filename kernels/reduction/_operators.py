"""The user's own operator for `reduce`."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Hashable
from copy import deepcopy
from functools import lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import njit

from nbtune import Snapshot

from .._expr import (
    COMBINERS,
    HALVES,
    OPERATOR,
    Program,
    constant,
    dtype_of,
    is_float,
    reduce,
    variable,
)

# Python's functions that mean the same as an operation of the table, which is vectorised.
_SYNONYMS: dict[Any, str] = {
    operator.add: "add",
    operator.mul: "multiply",
    operator.and_: "bitwise_and",
    operator.or_: "bitwise_or",
    operator.xor: "bitwise_xor",
    max: "maximum",
    min: "minimum",
}

_MOST_REMEMBERED = 256


_frozen: dict[Hashable, tuple[Snapshot, Any]] = {}


def frozen_operator(op: Any) -> Any:
    """`op` in a form that never changes. It is the same object until what `op` reads changes."""
    if not callable(op) or not isinstance(op, Hashable):
        raise TypeError(f"op must be a function of two values, or a ufunc, not {op!r}")
    if type(function := getattr(op, "py_func", op)) is not FunctionType:
        return op
    # A lambda that is written in the call is a new object each time.
    has_state = function.__closure__ or function.__defaults__ or function.__kwdefaults__
    key = function if has_state else (function.__code__, id(function.__globals__))
    if (known := _frozen.get(key)) is None or known[0].has_changed():
        if len(_frozen) >= _MOST_REMEMBERED:
            _frozen.clear()
        known = _frozen[key] = (
            (snapshot := Snapshot(function)),
            _jitted(snapshot, function.__code__),
        )
    return known[1]


def _jit(op: Callable[..., Any]) -> Any:
    """`op` for Numba, with all that it reads as it is now."""
    function = getattr(op, "py_func", op)
    if not isinstance(function, FunctionType):
        return _calling(op)
    return _jitted(Snapshot(function), function.__code__)


@lru_cache(maxsize=_MOST_REMEMBERED)
def _calling(op: Callable[..., Any]) -> Any:
    """Known by `op` itself: a snapshot does not look into the closures of this library."""
    return njit(error_model="numpy")(lambda a, b: op(a, b))


@lru_cache(maxsize=_MOST_REMEMBERED)
def _jitted(snapshot: Snapshot, code: CodeType) -> Any:
    """A lambda written in the call is a new object each time, but its snapshots are equal."""

    def frozen(original: Any, copy: Any) -> Any:
        if not isinstance(original, FunctionType):
            return deepcopy(original)
        # Numba would keep a helper's first code for good. One that reads only libraries' modules
        # is left to it, since its code may come from an `@overload`.
        is_constant = not copy.__closure__ and all(
            isinstance(value, ModuleType) and value is original.__globals__[name]
            for name, value in copy.__globals__.items()
            if not name.startswith("__")
        )
        is_left = is_constant and original.__code__ is not code
        return original if is_left else njit(error_model="numpy")(copy)

    [operator] = snapshot.copy(frozen)
    return njit(error_model="numpy")(operator) if isinstance(operator, FunctionType) else operator


def _check_laws(op: Callable[..., Any], identity: Any, dtype: np.dtype) -> None:
    """Catch the common mistakes, whose results would depend on the config."""
    start, a, b, c = np.array([identity, *np.array([2, 3, 7]).astype(dtype)], dtype)
    try:
        with np.errstate(all="ignore"):
            twice = op(start, start)
            pairs = [(op(a, b), op(b, a)), (op(op(a, b), c), op(a, op(b, c)))]
    except Exception:  # It may run only when compiled, or not on these values.
        return
    if twice != start and start == start:
        raise ValueError(
            f"identity must leave values unchanged, but op({start}, {start}) is {twice}; "
            f"combine a starting value with the result instead"
        )
    if not all(np.isclose(x, y, rtol=1e-4, equal_nan=True) for x, y in pairs):
        raise ValueError("op must be associative and commutative, as it is applied in any order")


def _takes_two(op: Callable[..., Any]) -> bool:
    if isinstance(op, np.ufunc):
        return (op.nin, op.nout) == (2, 1)
    try:
        inspect.signature(op).bind(0, 0)
    except ValueError:  # A built-in function that does not tell.
        return True
    except TypeError:
        return False
    return True


def _as_identity(identity: Any, dtype: str, combiner: str) -> Any:
    if is_float(dtype):
        return identity
    if combiner == "bitwise_and" and identity == -1:
        return np.invert(dtype_of(dtype).type(0))
    try:
        if float(constant(identity, dtype).detail) == float(identity):
            return identity
    except (OverflowError, ValueError):
        pass
    raise ValueError(f"identity must be a value of dtype {dtype}, not {identity!r}")


@lru_cache(maxsize=_MOST_REMEMBERED, typed=True)
def _program(op: Any, combiner: str, identity: Any, dtype: str) -> Program:
    if not _takes_two(getattr(op, "py_func", op)):
        raise TypeError(f"op must take two values and give one, which {op.__name__} does not")
    x = variable(dtype)
    # A ufunc chooses its type as in NumPy: np.add widens integers, np.logical_or gives bool.
    result = dtype
    if isinstance(op, np.ufunc):
        result = op.reduce(np.ones(1, dtype_of(dtype))).dtype.name
    elif combiner.startswith("bitwise") and is_float(dtype):
        raise TypeError(f"op {op.__name__} needs integers, but x has dtype {dtype}")
    identity = _as_identity(identity, result, combiner)
    working = np.dtype("float32" if result in HALVES else result)
    _check_laws(getattr(op, "py_func", op), identity, working)
    return Program.of([x], [reduce(x.astype(result), combiner, identity)])


def program_for(op: Any, identity: Any, dtype: str) -> tuple[Program, Any]:
    """The program that reduces `dtype` with `op`, and the jitted operator if it needs one."""
    if not callable(op):
        raise TypeError(f"op must be a function of two values, or a ufunc, not {op!r}")
    if not isinstance(identity, int | float | np.integer | np.floating | np.bool_):
        raise TypeError(f"identity must be a real number, not {identity!r}")
    name = op.__name__ if isinstance(op, np.ufunc) else _SYNONYMS.get(op)
    if name in COMBINERS and name != OPERATOR:
        return _program(op, name, identity, dtype), None
    jitted = _jit(op)
    return _program(op if isinstance(op, np.ufunc) else jitted, OPERATOR, identity, dtype), jitted
