"""A traced function as a graph. Every node passes its kind's rule, whether traced or loaded."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nbtune.library import dense_strides

from .._expr import ARITY, Program, dtype_of, name_of
from .._operands import Shape, take
from ..conv import ConvOptions, ConvProblem, check_dtypes, checked, describe
from ..gemm import result_shape
from ..reduction import ReducedAxes, rows_of

# Numbers live on the host, and a "scalar" is one of them as a kernel receives it. A "guard" is a
# number whose value the function looked at while it was traced.
NUMBERS = ("number", "literal", "arithmetic")
ON_HOST = (*NUMBERS, "guard", "scalar")
GIVEN = ("argument", "constant")
VIEWS = ("transpose", "reshape", "broadcast", "slice")
ROWS = ("elementwise", "reduction")
PRODUCTS = ("matmul", "depthwise")

UNARY_OPERATORS = ("neg", "pos", "abs", "invert")
BINARY_OPERATORS = (
    *("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"),
    *("lshift", "rshift", "and", "or", "xor"),
)
COMPARISON_OPERATORS = ("lt", "le", "gt", "ge", "eq", "ne")
# All that an "arithmetic" node can do, with the number of arguments.
ARITHMETIC: dict[str, tuple[Callable[..., Any], int]] = {
    "truth": (operator.truth, 1),
    **{name: (getattr(operator, f"__{name}__"), 1) for name in UNARY_OPERATORS},
    **{
        name: (getattr(operator, f"__{name}__"), 2)
        for name in (*BINARY_OPERATORS, *COMPARISON_OPERATORS)
    },
    **{
        f"np.{name}": (getattr(np, name), count)
        for name, count in ARITY.items()
        if isinstance(getattr(np, name, None), np.ufunc)
    },
}

Signature = tuple[Shape, Any]
_NO_ARRAY: Signature = ((), None)
_serials = itertools.count()


@dataclass(eq=False, slots=True)
class Node:
    """One value. `name` is what the user called, and `serial` orders nodes as they were made."""

    kind: str
    name: str
    args: tuple[Node, ...] = field(repr=False)
    options: dict[str, Any]
    shape: Shape
    dtype: Any
    serial: int = field(default_factory=_serials.__next__)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> Shape:
        """Those of a dense array, so that the library's checks can take a node for one."""
        return dense_strides(self.shape, None, self.dtype.itemsize)

    @property
    def root(self) -> Node:
        """The node that owns this one's memory."""
        node = self
        while node.kind in VIEWS:
            node = node.args[0]
        return node


class Graph(NamedTuple):
    """The nodes in order, and the function's result with a node for each traced value."""

    nodes: list[Node]
    result: Any

    def is_like(self, other: Graph) -> bool:
        """Whether both do the same, if perhaps to different captured arrays."""
        return self._outline() == other._outline()

    def has_other_numbers(self, other: Graph) -> bool:
        """Whether both make the same calls, but not with the same constants."""
        ours, theirs = ([(n.name, n.shape) for n in graph.nodes] for graph in (self, other))
        return ours == theirs and not self.is_like(other)

    def has_numbers_for_other_sizes(self, other: Graph) -> bool:
        """Whether both make the same calls, on other shapes and with other constants."""
        calls, shapes, programs = (
            [[read(node) for node in graph.nodes] for graph in (self, other)]
            for read in (
                operator.attrgetter("name", "dtype"),
                operator.attrgetter("shape"),
                lambda node: node.options.get("program"),
            )
        )
        return calls[0] == calls[1] and shapes[0] != shapes[1] and programs[0] != programs[1]

    def is_same(self, other: Graph) -> bool:
        """Whether a plan for one is a plan for the other."""
        pairs = zip(self.nodes, other.nodes, strict=False)
        arrays = (
            (a.options["array"], b.options["array"]) for a, b in pairs if "array" in a.options
        )
        return self.is_like(other) and all(itertools.starmap(_is_same_view, arrays))

    def _outline(self) -> list[object]:
        numbers = {node: number for number, node in enumerate(self.nodes)}
        outline: list[object] = [
            (_work_of(node), node.shape, node.dtype, [numbers[arg] for arg in node.args])
            for node in self.nodes
        ]
        pending = [self.result]
        while pending:
            if isinstance(value := pending.pop(), tuple | list | dict):
                outline.append((type(value), len(value)))
                pending += value.items() if isinstance(value, dict) else value
            else:
                outline.append(
                    numbers[value] if type(value) is Node else (type(value), repr(value))
                )
        return outline


def _work_of(node: Node) -> tuple[object, ...]:
    """All that a node does, apart from its arguments and any captured array."""
    options = [
        id(value) if name == "operator" else (type(value), repr(value))
        for name, value in node.options.items()
        if name != "array"
    ]
    return node.kind, node.name, *options


def _is_same_view(a: Any, b: Any) -> bool:
    are_views = type(a) is type(b) is np.ndarray and a.base is b.base is not None
    return a is b or (are_views and a.__array_interface__ == b.__array_interface__)


def make(kind: str, *args: Node, name: str = "", **options: Any) -> Node:
    """A node, with the shape and dtype that follow from its arguments."""
    for position, arg in enumerate(args):
        if kind in ON_HOST:
            allowed = arg.kind in NUMBERS
        elif arg.kind == "scalar":
            allowed = kind in ROWS or (kind == "matmul" and position > 1)
        else:
            allowed = arg.kind not in ON_HOST
        _require(allowed, f"a {kind} cannot take a {arg.kind}")
    return Node(kind, name or kind, args, options, *RULES[kind](*args, **options))


def is_number(value: object) -> bool:
    """Whether `value` is one of Python's or NumPy's real scalars."""
    kind = type(value)
    return issubclass(kind, int | float | np.bool_ | np.integer | np.floating) or (
        kind.__name__ == "bfloat16"
    )


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _sizes(sizes: Any) -> Shape:
    is_valid = type(sizes) is tuple and all(type(size) is int and size >= 0 for size in sizes)
    _require(is_valid, f"expected a tuple of non-negative integers, not {sizes!r}")
    return sizes


def _argument(*, index: int, shape: Shape, dtype: np.dtype) -> Signature:
    _sizes((index,))
    return _sizes(shape), dtype_of(name_of(dtype))


def _constant(*, array: Any) -> Signature:
    array = take("a captured array", array)
    return array.shape, dtype_of(name_of(array.dtype))


def _number() -> Signature:
    return _NO_ARRAY


def _literal(*, value: object) -> Signature:
    _require(is_number(value), f"{value!r} is not a number")
    return _NO_ARRAY


def _guard(number: Node, *, value: object) -> Signature:
    return _literal(value=value)


def _arithmetic(*numbers: Node, op: str) -> Signature:
    _require(op in ARITHMETIC and ARITHMETIC[op][1] == len(numbers), f"unknown operation {op!r}")
    return _NO_ARRAY


def _scalar(number: Node, *, dtype: np.dtype) -> Signature:
    return (), dtype_of(name_of(dtype))


def _result_of(program: Program, args: Iterable[Node], skipped: int = 0) -> np.dtype:
    _require(isinstance(program, Program) and len(program.outputs) == 1, "expected a program")
    given = tuple(arg.dtype.name for arg in args)
    is_fit = program.inputs[skipped:] == given and len(program.inputs) >= skipped
    _require(is_fit, f"the program takes {program.inputs}, not {given}")
    return dtype_of(program.output_dtypes[0])


def _check_elementwise(program: Program) -> None:
    for step in program.steps:
        _require(step.op in ARITY or step.op == "constant", f"{step.op} is not elementwise")


def _check_broadcasts(args: Iterable[Node], shape: Shape) -> None:
    for arg in args:
        sizes = zip(reversed(arg.shape), reversed(shape), strict=False)
        fits = arg.ndim <= len(shape) and all(size in (1, wanted) for size, wanted in sizes)
        _require(fits, f"an array of shape {arg.shape} does not broadcast to {shape}")


def _elementwise(*args: Node, program: Program) -> Signature:
    dtype = _result_of(program, args)
    _check_elementwise(program)
    return np.broadcast_shapes(*(arg.shape for arg in args)), dtype


def _reduction(
    x: Node, *others: Node, program: Program, axes: Shape, result: ReducedAxes, operator: object
) -> Signature:
    _require(result in ("dropped", "kept", "whole"), f"unknown result {result!r}")
    dtype, rows = _result_of(program, (x, *others)), rows_of(x, _sizes(axes), result)
    needs_operator = any(step.detail == "operator" for step in program.steps)
    _require(rows.axes == axes, f"axes {axes} are not in order")
    _require(callable(operator) if needs_operator else operator is None, "invalid operator")
    _check_broadcasts(others, x.shape)
    return rows.shape, dtype


def _matmul(a: Node, b: Node, *operands: Node, program: Program, tf32: bool) -> Signature:
    shape, dtype = result_shape(a.shape, b.shape), _result_of(program, operands, skipped=1)
    _require(type(tf32) is bool, "tf32 must be true or false")
    _check_elementwise(program)
    _check_broadcasts(operands, shape)
    return shape, dtype


def convolution(x: Node, w: Node, bias: Node | None = None, **options: Any) -> ConvProblem:
    """The problem that a "depthwise" node's arguments and options pose."""
    check_dtypes(x, w, bias)
    shapes = x.shape, x.strides, x.dtype, w.shape, None if bias is None else bias.shape
    return describe(*shapes, *checked(ConvOptions(**options)))


def _depthwise(x: Node, w: Node, bias: Node | None = None, **options: Any) -> Signature:
    is_known = {*options, "padding_mode"} == {*ConvOptions._fields}
    _require(is_known, f"unknown options among {list(options)}")
    return convolution(x, w, bias, **options).result_shape, x.dtype


def _transpose(x: Node, *, axes: Shape) -> Signature:
    _require(sorted(_sizes(axes)) == list(range(x.ndim)), f"{axes} does not permute {x.ndim} axes")
    return tuple(x.shape[axis] for axis in axes), x.dtype


def _reshape(x: Node, *, shape: Shape) -> Signature:
    _require(math.prod(_sizes(shape)) == x.size, f"cannot reshape {x.shape} to {shape}")
    return shape, x.dtype


def _broadcast(x: Node, *, shape: Shape) -> Signature:
    _check_broadcasts([x], _sizes(shape))
    return shape, x.dtype


def _slice(x: Node, *, ranges: tuple[tuple[int, int, int], ...]) -> Signature:
    """`ranges` has the first index, the step and the count for each axis."""
    for (first, step, count), size in zip(ranges, x.shape, strict=True):
        ends = _sizes((first, first + step * max(count - 1, 0)))
        _require(not count or max(ends) < size, f"a slice reaches outside the shape {x.shape}")
    return _sizes(tuple(count for _, _, count in ranges)), x.dtype


RULES: dict[str, Callable[..., Signature]] = {
    "argument": _argument,
    "constant": _constant,
    "number": _number,
    "literal": _literal,
    "guard": _guard,
    "arithmetic": _arithmetic,
    "scalar": _scalar,
    "elementwise": _elementwise,
    "reduction": _reduction,
    "matmul": _matmul,
    "depthwise": _depthwise,
    "transpose": _transpose,
    "reshape": _reshape,
    "broadcast": _broadcast,
    "slice": _slice,
}


def ancestors(roots: Iterable[Node]) -> list[Node]:
    """`roots` and all that they depend on, in the order of making."""
    found, pending = set(), list(roots)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.args
    return sorted(found, key=lambda node: node.serial)


def share_duplicates(roots: Iterable[Node]) -> dict[Node, Node]:
    """Make equal computations one. Returns the node that now stands for each."""
    first: dict[Any, Node] = {}
    chosen: dict[Node, Node] = {}
    for node in ancestors(roots):
        node.args = tuple(chosen[arg] for arg in node.args)
        key = _work_of(node), node.args, id(node.options.get("array"))
        chosen[node] = first.setdefault(key, node)
    return chosen


class Calculator:
    """Redoes a graph's host arithmetic for one call's numbers. `fixed` values depend on none."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        on_host = [node for node in nodes if node.kind in ON_HOST]
        self.fixed: dict[Node, Any] = {}
        for node in on_host:
            if node.kind != "number" and all(arg in self.fixed for arg in node.args):
                self.fixed[node] = _evaluate(node, self.fixed)
        self._changing = [node for node in on_host if node not in self.fixed]

    def __call__(self, numbers: dict[str, Any]) -> dict[Node, Any] | Node:
        """Each node's value, or else the first guard that does not hold."""
        if not self._changing:
            return self.fixed
        values = self.fixed.copy()
        for node in self._changing:
            if node.kind == "number":
                values[node] = numbers[node.name]
            elif node.kind == "scalar":  # As `_evaluate` would, 0.2 us sooner.
                values[node] = node.dtype.type(values[node.args[0]])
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
