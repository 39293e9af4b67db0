"""Scalar arguments while tracing. Their arithmetic is recorded, and redone at each call."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _graph
from ._graph import ARITHMETIC, Node, is_number, make
from ._trees import mapped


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
        self.trace.numbers_escaped = True
        return self.pinned()

    def __bool__(self) -> bool:
        return calculate("truth", self).pinned()

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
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
        op: _operator(op)
        for op in (*_graph.UNARY_OPERATORS, *_graph.BINARY_OPERATORS, *_graph.COMPARISON_OPERATORS)
    }
    methods |= {f"r{op}": _operator(op, reflected=True) for op in _graph.BINARY_OPERATORS}
    methods["divmod"] = lambda a, b: (a // b, a % b)
    methods["rdivmod"] = lambda b, a: (a // b, a % b)
    exact: Sequence[Any] = (operator.index, hash, repr, str, format)
    methods |= {function.__name__: _forwarded(function, Number.pinned) for function in exact}
    converting: Sequence[Any] = (float, int, round, math.floor, math.ceil, math.trunc)
    methods |= {function.__name__: _forwarded(function, Number.escaped) for function in converting}
    for name, method in methods.items():
        setattr(Number, f"__{name}__", method)


_define_methods()


class Calculator:
    """Redoes a graph's host arithmetic for one call's numbers. `fixed` values depend on none."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        on_host = [node for node in nodes if node.kind in _graph.ON_HOST]
        self.fixed: dict[Node, Any] = {}
        for node in on_host:
            if node.kind != "number" and all(arg in self.fixed for arg in node.args):
                self.fixed[node] = _evaluate(node, self.fixed)
        self._changing = [node for node in on_host if node not in self.fixed]

    def __call__(self, numbers: dict[str, Any]) -> dict[Node, Any] | Node:
        """Each node's value, or else the first guard that does not hold."""
        values = self.fixed.copy()
        for node in self._changing:
            if node.kind == "number":
                values[node] = numbers[node.name]
            elif node.kind != "guard":
                values[node] = _evaluate(node, values)
            elif repr(values[node.args[0]]) != repr(node.options["value"]):  # NaN, and -0.0
                return node
        return values


def _evaluate(node: Node, values: dict[Node, Any]) -> Any:
    if node.kind == "scalar":
        return node.dtype.type(values[node.args[0]])
    if node.kind == "arithmetic":
        return ARITHMETIC[node.options["op"]][0](*[values[arg] for arg in node.args])
    return node.options["value"]
