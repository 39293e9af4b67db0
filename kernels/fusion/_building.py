"""Making nodes from what user code passes: nodes, numbers and captured arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._expr import Expr, Program, dtype_of, name_of, variable
from .._operands import frameworks
from .._tracing import TRACE
from ..reduction import Rows
from ._errors import untraceable
from ._graph import Node, is_number, make
from ._numbers import Number, concrete, is_scalar, node_of, value_of
from ._trees import leaves

Kind = Any  # a dtype's name, or `int` or `float` for a Python number, which widens nothing


def array(value: Any) -> Node:
    """A node for anything that NumPy takes as an array."""
    if isinstance(value, Node):
        return value
    if any(isinstance(leaf, Node) for leaf in leaves(value)):
        raise untraceable("a list of traced arrays as one array", "work on each of them in turn")
    if not frameworks.is_array(value):
        value = frameworks.take("an operand", concrete(value))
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


def scalar(number: Any, dtype: Any) -> Node:
    """A number that kernels receive by value, so that another one compiles nothing."""
    return make("scalar", node_of(number), dtype=dtype_of(name_of(dtype)))


def _by_value(value: Any) -> bool:
    # Once an argument has been through math.sqrt, any constant may depend on it.
    return type(value) is Number or (is_number(value) and TRACE.get().numbers_escaped)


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
    operator: Any = None,
) -> Node:
    """The node `build(*operands)` over the rows of the first operand."""
    values = [None if node is None else variable(node.dtype) for node in operands]
    program = Program.of([value for value in values if value is not None], [build(*values)])
    nodes = [node for node in operands if node is not None]
    options = {"program": program, "axes": rows.axes, "result": rows.result, "operator": operator}
    return make("reduction", *nodes, name=name, **options)


def cast(x: Node, dtype: Any, name: str = "astype") -> Node:
    """A copy of `x` in `dtype`."""
    return elementwise(name, lambda value: value.astype(dtype), [x])
