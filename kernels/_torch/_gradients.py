"""The backward passes of softmax, the norms and the activations, as row programs on any arrays."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from nbtune import replayable

from .._expr import Expr, Program, erf, operate, variable, where
from .._operands import Array, Bound, Layouts, Operation, Shape, View, dense, temporary
from ..reduction import bind_rows, programs, rows_of, working_type

total = programs.total


def _sigmoid(z: Expr) -> Expr:
    return 1 / (1 + operate("exp", -z))


def _gelu(z: Expr, dy: Expr) -> Expr:
    density = operate("exp", z * z * -0.5) * (1 / math.sqrt(2 * math.pi))
    return dy * (erf(z * math.sqrt(0.5)) * 0.5 + 0.5 + z * density)


# From an operation's kept value and the gradient of its result, the gradient of its input. The
# kept value is the result for those in `FROM_RESULT`, and else the input.
_RULES: dict[str, Callable[[Expr, Expr], Expr]] = {
    "softmax": lambda y, dy: y * (dy - total(y * dy)),
    "log_softmax": lambda y, dy: dy - operate("exp", y) * total(dy),
    "relu": lambda y, dy: where(y <= 0, 0, dy),
    "relu6": lambda y, dy: where((y <= 0) | (y >= 6), 0, dy),
    "gelu": _gelu,
    "silu": lambda z, dy: dy * _sigmoid(z) * (1 + z * (1 - _sigmoid(z))),
    "hardswish": lambda z, dy: where(z <= -3, 0, where(z >= 3, dy, dy * (z * (1 / 3) + 0.5))),
}
FROM_RESULT = ("softmax", "log_softmax", "relu", "relu6")


def _working(x: Expr) -> Expr:
    return x.astype(programs.working_dtype(x.dtype))


def _bind_chain(layouts: Layouts, options: tuple[Any, ...]) -> Bound:
    (kept, _), (name, axes) = layouts.inputs, options
    inputs = [variable(each.dtype) for each in layouts.inputs]
    program = Program.of(inputs, [_RULES[name](*map(_working, inputs)).astype(kept.dtype)])
    rows = rows_of(kept, axes, "whole")
    out = layouts.output(kept.shape, kept.dtype, rows.order)
    return bind_rows([out], layouts.inputs, program, None if axes is None else rows.axes)


_chain = Operation(_bind_chain, ["kept", "dy"]).call


@replayable
def chain(
    kept: Array, dy: Array, name: str, axes: Shape | None, device: str | None, out: Array = None
) -> Array:
    """The gradient of the input of softmax or log_softmax over `axes`, or of an activation."""
    return _chain((name, axes), out, None, device, (kept, dy))


def _bind_share(layouts: Layouts, options: tuple[int]) -> Bound:
    (dy,), (count,) = layouts.inputs, options
    divisor = working_type(dy.dtype)(count)
    inputs = [variable(dy.dtype), variable(divisor.dtype)]
    program = Program.of(inputs, [(_working(inputs[0]) / inputs[1]).astype(dy.dtype)])
    out = layouts.output(dy.shape, dy.dtype)
    rows = bind_rows([out], [dy, divisor.dtype], program, None)
    return Bound([out], [dy], rows.tuned, lambda outs, ins: rows.arguments(outs, [*ins, divisor]))


_share = Operation(_bind_share, ["dy"]).call


@replayable
def share(dy: Array, count: int, device: str | None, out: Array = None) -> Array:
    """What each of the `count` terms of a mean gets of its gradient."""
    return _share((count,), out, None, device, (dy,))


def _along_rows(
    is_centred: bool, x: Expr, dy: Expr, count: Expr, eps: Expr, weight: Expr | None = None
) -> list[Expr]:
    """The gradient of x, and then what normalises a row: its scale, and its mean in two parts.

    As in the forward pass, the second part is what rounding took from the first.
    """
    y = _working(x)
    g = dy.astype(y.dtype) if weight is None else dy.astype(y.dtype) * weight.astype(y.dtype)
    if not is_centred:
        scale = 1 / operate("sqrt", total(y * y) / count + eps)
        slope = total(g * y) / count * scale
        return [((g - y * scale * slope) * scale).astype(x.dtype), scale]
    mean = total(y) / count
    y = y - mean
    drift, level = total(y) / count, total(g) / count
    variance = total(y * y) / count - drift * drift
    scale = 1 / operate("sqrt", where(variance < 0, 0, variance) + eps)
    slope = (total(g * y) / count - drift * level) * scale
    return [((g - level - (y - drift) * scale * slope) * scale).astype(x.dtype), scale, mean, drift]


def _across_rows(x: Expr, dy: Expr, scale: Expr, *centre: Expr) -> list[Expr]:
    """The gradients of the weight and of the bias."""
    y, g = _working(x), dy.astype(scale.dtype)
    for part in centre:
        y = y - part
    return [total(g * (y * scale)), total(g)]


class _NormBackward(Bound):
    """One pass along the rows for x's gradient, and one across them for the parameters'."""

    def __init__(self, is_centred: bool, layouts: Layouts, options: tuple[float]) -> None:
        x, dy, weight, bias = layouts.inputs
        parameters = {number: p for number, p in enumerate((weight, bias)) if p is not None}
        rank = max((p.ndim for p in parameters.values()), default=1)
        rows, real = rows_of(x, tuple(range(-rank, 0)), "whole"), working_type(x.dtype)
        outputs = [layouts.output(x.shape, x.dtype, rows.order)]
        for number, p in enumerate(parameters.values(), 1):
            outputs.append(layouts.output(p.shape, p.dtype, number=number))
        super().__init__(outputs, layouts.inputs)

        self._scalars = real(rows.length), real(*options)
        reads = [x, dy, np.dtype(real), np.dtype(real), *filter(None, [weight])]
        inputs = [variable(getattr(each, "dtype", each)) for each in reads]
        results = _along_rows(is_centred, *inputs)[: None if parameters else 1]
        column = dense(x.shape[:-rank] + (1,) * rank, np.dtype(real), layouts.device)
        self._statistics = [column] * (len(results) - 1)
        writes = [outputs[0], *self._statistics]
        self._along = bind_rows(writes, reads, Program.of(inputs, results), rows.axes)
        self._across = None
        if parameters:
            reads = [x, dy, *self._statistics]
            inputs = [variable(each.dtype) for each in (x, dy, *self._statistics)]
            sums = _across_rows(*inputs)
            program = Program.of(inputs, [sums[n].astype(p.dtype) for n, p in parameters.items()])
            self._across = bind_rows(outputs[1:], reads, program, tuple(range(x.ndim - rank)))

    def launch(self, outputs: Sequence[View], inputs: Sequence[Any], stream: int) -> None:
        x, dy, weight, _ = inputs
        statistics = [temporary(layout, stream) for layout in self._statistics]
        reads = [x, dy, *self._scalars, *[weight] * (weight is not None)]
        self._along.launch([outputs[0], *statistics], reads, stream)
        if self._across:
            self._across.launch(outputs[1:], [x, dy, *statistics], stream)


@cache
def _norm_call(is_centred: bool, results: int) -> Callable[..., Any]:
    return Operation(
        partial(_NormBackward, is_centred), ["x", "dy", "weight", "bias"], results
    ).call


@replayable
def norm_backward(
    x: Array,
    dy: Array,
    weight: Array,
    bias: Array,
    eps: float,
    is_centred: bool,
    device: str | None,
    out: Sequence[Array] | None = None,
) -> tuple[Array, ...]:
    """The gradients of x, and of those parameters that are not None, for layer_norm or rms_norm."""
    count = 1 + (weight is not None) + (bias is not None)
    call, outs = _norm_call(is_centred, count), tuple(out or [None] * count)
    if count == 1:
        return (call((eps,), outs[0], None, device, (x, dy, weight, bias)),)
    return call((eps,), outs, None, device, (x, dy, weight, bias))
