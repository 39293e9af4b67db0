"""Matrix products and depthwise convolutions, on nodes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from .._expr import Program, variable
from ..conv._problem import pair
from ..gemm._matmul import _PRECISIONS, _epilogue
from . import _ufuncs, _views
from ._building import array, kind_of, operand, scalar
from ._errors import untraceable
from ._graph import Node, make
from ._numbers import concrete, is_scalar


def product(a: Any, b: Any) -> Node:
    """`a @ b`."""
    a, b = array(a), array(b)
    total = variable(_epilogue(True, a.dtype, b.dtype, None, None)[1])
    return make("matmul", a, b, program=Program.of([total], [total]), tf32=False)


def dot(a: Any, b: Any) -> Node:
    a, b = array(a), array(b)
    if not a.ndim or not b.ndim:
        return _ufuncs.call(np.multiply, [a, b])
    if a.ndim > 1 and b.ndim > 2:
        raise untraceable("np.dot of stacks of matrices", "use @, whose batch axes broadcast")
    return product(a, b)


def outer(a: Any, b: Any) -> Node:
    column, row = _views.reshape(array(a), (-1, 1)), _views.ravel(array(b))
    return _ufuncs.call(np.multiply, [column, row])


def matmul(
    a: Any, b: Any, *, bias: Any = None, activation: Any = None, precision: Any = "ieee"
) -> Node:
    """`kernels.matmul`."""
    if precision not in _PRECISIONS:
        raise ValueError(f"precision must be one of {_PRECISIONS}, not {precision!r}")
    a, b = array(a), array(b)
    bias = None if bias is None else operand(bias)
    kind = None if bias is None else kind_of(bias)
    kind = np.dtype(kind) if isinstance(kind, str) else kind
    epilogue, dtype = _epilogue(True, a.dtype, b.dtype, kind, activation)
    operands = [] if bias is None else [scalar(bias, dtype) if is_scalar(bias) else bias]
    inputs = [variable(epilogue.inputs[0]), *(variable(node.dtype) for node in operands)]
    [result] = epilogue(*(x.astype(name) for x, name in zip(inputs, epilogue.inputs, strict=True)))
    program = Program.of(inputs, [result.astype(dtype)])
    return make("matmul", a, b, *operands, program=program, tf32=precision == "tf32")


def depthwise(
    x: Any,
    w: Any,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    bias: Any = None,
    *,
    layout: Any = "NCHW",
    activation: Any = None,
) -> Node:
    """`kernels.depthwise`."""
    stride, padding, dilation = concrete((stride, padding, dilation))
    return make(
        "depthwise",
        *map(array, (x, w) if bias is None else (x, w, bias)),
        stride=pair("stride", stride, 1),
        padding=padding if isinstance(padding, str) else pair("padding", padding, 0),
        dilation=pair("dilation", dilation, 1),
        layout=layout,
        activation=activation,
    )


FUNCTIONS: dict[Any, Callable[..., Node]] = {np.dot: dot, np.outer: outer}
LIBRARY: dict[str, Callable[..., Node]] = {"matmul": matmul, "depthwise": depthwise}
