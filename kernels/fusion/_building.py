"""Making nodes from what a traced function passes: nodes, numbers and captured arrays.

Arithmetic on the function's scalar arguments is recorded too, and redone at each call.
"""

from __future__ import annotations

import linecache
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, Union

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .._expr import Expr, Program, dtype_of, name_of, variable
from .._operands import has_memory, take
from .._tracing import TRACE
from ..reduction import Rows
from ._arguments import leaves, mapped
from ._graph import (
    ARITHMETIC,
    BINARY_OPERATORS,
    COMPARISON_OPERATORS,
    UNARY_OPERATORS,
    Node,
    is_number,
    make,
)

Given = Union[Node, "Number", ArrayLike]  # what a traced function may pass as an array
Kind = Any  # a dtype's name, or `int` or `float` for a Python number, which widens nothing

_NOT_THE_USERS = ("nbtune", "numpy", "torch")


def untraceable(what: str, fix: str) -> TypeError:
    """An error that names an operation, and the line of the user's code that is running it."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        frame = frame.f_back
    code, number = frame.f_code, frame.f_lineno
    line = linecache.getline(code.co_filename, number, frame.f_globals).strip()
    return TypeError(
        f"kernels.fuse cannot trace {what}; {fix}\n"
        f'  File "{code.co_filename}", line {number}, in {code.co_name}'
        + (f"\n    {line}" if line else "")
    )


class Number:
    """Stands in for a Python or NumPy scalar, whose `value` in this call it knows.

    Code that needs the value itself gets it, and leaves a guard: the plan then serves only the
    calls in which the value is the same.
    """

    __slots__ = ("node", "trace", "value")

    def __init__(self, trace: Any, node: Node, value: Any) -> None:
        self.trace, self.node, self.value = trace, node, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """So that `isinstance(scale, float)` answers as it does without tracing."""
        return type(self.value)

    def pinned(self) -> Any:
        self.trace.guards.append(make("guard", self.node, value=self.value))
        return self.value

    def escaped(self) -> Any:
        """The value, for arithmetic that the trace cannot follow, such as `math.sqrt`."""
        self.trace.by_value = True
        return self.pinned()

    def __bool__(self) -> bool:
        return calculate("truth", self).pinned()

    def __array__(self, dtype: DTypeLike | None = None, copy: Any = None) -> np.ndarray:
        return np.array(self.escaped(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        op = f"np.{ufunc.__name__}"
        is_known = ARITHMETIC.get(op, (None,))[0] is ufunc and method == "__call__" and not options
        # A NumPy scalar's operators pass it on as an array of no axes.
        operands = [x[()] if type(x) is np.ndarray and not x.ndim else x for x in inputs]
        if is_known and all(map(is_scalar, operands)):
            return calculate(op, *operands)
        return self.trace.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self.trace.call_numpy(function, args, kwargs)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        number = next(leaf for leaf in leaves((args, kwargs)) if type(leaf) is Number)
        return number.trace.call_pytorch(function, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        of_the_type = name in ("dtype", "shape", "ndim", "size") or not hasattr(self.value, name)
        return getattr(self.value if of_the_type else self.escaped(), name)


def is_scalar(value: Any) -> bool:
    """Whether `value` is a number, traced or not."""
    return type(value) is Number or is_number(value)


def node_of(number: Any) -> Node:
    return number.node if type(number) is Number else make("literal", value=number)


def value_of(number: Any) -> Any:
    """A number's value in this call. It leaves no guard, so use only its type."""
    return number.value if type(number) is Number else number


def concrete(tree: Any) -> Any:
    """`tree` with the value of each traced number in it."""
    return mapped(tree, lambda leaf: leaf.pinned() if type(leaf) is Number else leaf)


def calculate(op: str, *operands: Any) -> Any:
    trace = next(operand.trace for operand in operands if type(operand) is Number)
    if op == "pow" and all(type(value_of(operand)) is int for operand in operands):
        bool(operands[1] < 0)  # decides between an int and a float, so it needs a guard
    value = ARITHMETIC[op][0](*map(value_of, operands))
    return Number(trace, make("arithmetic", *map(node_of, operands), op=op), value)


def _operator(op: str, reflected: bool = False) -> Callable[..., Any]:
    def method(*operands: Any) -> Any:
        if not all(map(is_scalar, operands)):
            if isinstance(operands[-1], list | tuple | str):
                return ARITHMETIC[op][0](*concrete(operands[:: -1 if reflected else 1]))
            return NotImplemented
        return calculate(op, *operands[:: -1 if reflected else 1])

    return method


def _forwarded(function: Callable[..., Any], read: Callable[[Number], Any]) -> Callable[..., Any]:
    return lambda number, *args: function(read(number), *args)


def _define_methods() -> None:
    methods = {
        op: _operator(op) for op in (*UNARY_OPERATORS, *BINARY_OPERATORS, *COMPARISON_OPERATORS)
    }
    methods |= {f"r{op}": _operator(op, reflected=True) for op in BINARY_OPERATORS}
    methods["divmod"] = lambda a, b: (a // b, a % b)
    methods["rdivmod"] = lambda b, a: (a // b, a % b)
    exact: Sequence[Any] = (operator.index, hash, repr, str, format)
    methods |= {function.__name__: _forwarded(function, Number.pinned) for function in exact}
    converting: Sequence[Any] = (float, int, round, math.floor, math.ceil, math.trunc)
    methods |= {function.__name__: _forwarded(function, Number.escaped) for function in converting}
    for name, method in methods.items():
        setattr(Number, f"__{name}__", method)


_define_methods()


def array(value: object) -> Node:
    """A node for anything that NumPy takes as an array."""
    if isinstance(value, Node):
        return value
    if any(isinstance(leaf, Node) for leaf in leaves(value)):
        raise untraceable("a list of traced arrays as one array", "work on each of them in turn")
    if not has_memory(value):
        value = take("an operand", concrete(value))
    return TRACE.get().capture(value)


def operand(value: Any) -> Any:
    """A number as it is, and anything else as a node."""
    return value if is_scalar(value) else array(value)


def kind_of(value: Any) -> Kind:
    """How an `operand` takes part in promotion."""
    value = value_of(value)
    if isinstance(value, Node | np.generic):
        return name_of(value.dtype)
    return "bool" if isinstance(value, bool) else int if isinstance(value, int) else float


def scalar(number: Any, dtype: DTypeLike) -> Node:
    """A number that kernels receive by value, so that another one compiles nothing."""
    return make("scalar", node_of(number), dtype=dtype_of(name_of(dtype)))


def _by_value(value: Any) -> bool:
    # A constant may have changed before, or depend on an argument that went through math.sqrt.
    return type(value) is Number or (is_number(value) and TRACE.get().by_value)


def elementwise(
    name: str, build: Callable[..., Expr], operands: Sequence[Any], dtypes: Sequence[Any] = ()
) -> Node:
    """The node `build(*operands)`. A number passed by value is converted to its one of `dtypes`.

    Other numbers, and those whose dtype is None, reach `build` as they are and are compiled in.
    """
    args = list(operands)
    for position, dtype in enumerate(dtypes):
        if dtype is not None and _by_value(args[position]):
            args[position] = scalar(args[position], dtype)
    values = [variable(arg.dtype) if isinstance(arg, Node) else arg for arg in args]
    program = Program.of([value for value in values if isinstance(value, Expr)], [build(*values)])
    nodes = [arg for arg in args if isinstance(arg, Node)]
    return make("elementwise", *nodes, name=name, program=program)


def reduction(
    name: str,
    build: Callable[..., Expr],
    operands: Sequence[Node | None],
    rows: Rows,
    operator: Callable[..., Any] | None = None,
) -> Node:
    """The node `build(*operands)` over the rows of the first operand."""
    values = [None if node is None else variable(node.dtype) for node in operands]
    program = Program.of([value for value in values if value is not None], [build(*values)])
    nodes = [node for node in operands if node is not None]
    options = {"program": program, "axes": rows.axes, "result": rows.result, "operator": operator}
    return make("reduction", *nodes, name=name, **options)


def cast(x: Node, dtype: DTypeLike, name: str = "astype") -> Node:
    """A copy of `x` in `dtype`."""
    return elementwise(name, lambda value: value.astype(dtype), [x])
