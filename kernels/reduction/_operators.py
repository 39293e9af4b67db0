"""The user's own operator for `reduce`."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable
from functools import lru_cache
from types import CellType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import njit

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
from .._names import names_in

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
_jitted: dict[Any, Any] = {}


def _token(value: Any) -> Any:
    """Equal only for values that Numba would compile to the same constant."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple):
        return tuple(map(_token, value))
    return (type(value), repr(value)) if np.isscalar(value) else id(value)


def _jit(op: Callable[..., Any]) -> Any:
    """`op` for Numba, with the outside values that it reads as they are now.

    A lambda written in the call is a new object each time, and must not compile again.
    """
    function = getattr(op, "py_func", op)
    if not isinstance(function, FunctionType):
        return _jit(lambda a, b: op(a, b))
    code, scope = function.__code__, function.__globals__
    captured = tuple(cell.cell_contents for cell in function.__closure__ or ())
    names = names_in(code)
    outside = [*captured, *map(scope.get, names)]
    for module in [value for value in outside if isinstance(value, ModuleType)]:
        outside += map(vars(module).get, names)
    key = code, _token((function.__defaults__, *outside))
    if (jitted := _jitted.get(key)) is None:
        cells = tuple(map(CellType, captured))
        frozen = FunctionType(code, dict(scope), function.__name__, function.__defaults__, cells)
        if len(_jitted) >= _MOST_REMEMBERED:
            _jitted.clear()
        jitted = _jitted[key] = njit(error_model="numpy")(frozen)
    return jitted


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
