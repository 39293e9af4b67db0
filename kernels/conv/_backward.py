"""Binds a convolution's gradients: x's is a forward pass over dy, and w's has its own kernels."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from nbtune.library import Layout

from .._operands import Bound, Layouts, View, copy, dense, dense_unless, temporary, view
from ._forward import Launches, back_end, problem_of
from ._problem import ConvProblem
from ._spec import LAYOUTS, ZEROS, FilterAxis


def transposed(problem: ConvProblem, shape: Sequence[int]) -> ConvProblem:
    """The convolution of dy with the flipped filters, for an x of `shape`.

    Its result has a channel for each filter, and includes any padding that is not zeros.
    """
    spec, shape = problem.spec, list(shape)
    axes = spec.layers, spec.rows, spec.columns
    layers, rows, columns = (FilterAxis(a.size, 1, a.dilation, a.stride) for a in axes)
    padding = []
    for back, axis in enumerate(axes, -3):
        (before, after), copied = problem.padding[back], problem.copied[back]
        padding.append((axis.reach - 1 - before + copied[0], axis.reach - 1 - after + copied[1]))
        if any(copied):
            shape[problem.axes[back - 1]] += sum(copied)
    shape[problem.axes[-1]] *= spec.multiplier
    return replace(
        problem,
        spec=replace(spec, layers=layers, rows=rows, columns=columns, multiplier=1, border=ZEROS),
        x_shape=problem.out_shape,
        out_shape=problem.dims(shape, 1),
        padding=tuple(padding),
        result_shape=tuple(shape),
    )


def _input_gradient(problem: ConvProblem, dx: Layout, dy: Layout, w: Layout) -> Callable[..., None]:
    spec, backwards, kernels = problem.spec, transposed(problem, dx.shape), back_end(dx.device)
    is_direct = spec.multiplier == 1 and spec.border == ZEROS
    wide = dx if is_direct else dense(backwards.result_shape, spec.dtype, dx.device, problem.order)
    flipped = dense(w.shape, w.dtype, w.device)
    convolution = kernels.bind_problem(backwards, wide, dy, flipped, None)
    shape = spec.taps, problem.out_shape.channels
    tap, channel = (1, spec.taps) if problem.taps_last else (shape[1], 1)

    def launch(outputs: Sequence[View], inputs: Sequence[View], stream: int) -> None:
        (dx,), (dy, _, w) = outputs, inputs
        # With a flipped copy, a stride of 1 runs the very code and winner of the forward pass.
        filters = temporary(flipped, stream)
        backward = view(w, shape, (-tap, channel), (spec.taps - 1) * tap)
        copy(backward, view(filters, shape, (tap, channel)), stream)
        target = dx if is_direct else temporary(wide, stream)
        convolution.launch([target], [dy, filters, None], stream)
        if not is_direct:
            kernels.fold(problem, target, dx, stream)

    return launch


def _weight_gradient(
    problem: ConvProblem, dy: Layout, x: Layout, taps: range
) -> Callable[..., None]:
    """Writes dw, dbias or both, which are these `taps` of sums that end with the bias's."""
    kernels = back_end(x.device)
    products = kernels.bind_products(problem, dy, x) if x.size else None
    sums = products.outputs[0] if products else dense((1,), problem.spec.dtype, x.device)

    def launch(outputs: Sequence[View], inputs: Sequence[View], stream: int) -> None:
        partial, parts = temporary(sums, stream), sums.shape[0] if products else 0
        if products:
            products.launch([partial], inputs[:2], stream)
        kernels.add_parts(problem, partial, parts, outputs[0], outputs[-1], taps, stream)

    return launch


def bind_backward(
    layouts: Layouts, options: Sequence[Any], needs: tuple[bool, ...] = (True, True, True)
) -> Bound:
    """The inputs are dy, x and w. The outputs are those of dx, dw and dbias that `needs` names."""
    dy, x, w = layouts.inputs
    if x is None:
        raise TypeError("x must be an array, not None")
    problem = problem_of(x, w, None, options, tuple(LAYOUTS))
    if dy.shape != problem.result_shape:
        raise ValueError(f"dy must have the result's shape {problem.result_shape}, not {dy.shape}")
    if dy.dtype != x.dtype:
        raise TypeError(f"dy must have x's dtype {x.dtype}, not {dy.dtype}; cast one")
    dy, x = (dense_unless(problem.is_dense(each), each, problem.order) for each in (dy, x))
    w, channels = dense_unless(False, w), problem.out_shape.channels

    outputs, steps = [], []
    if needs[0]:
        outputs.append(dx := layouts.output(x.shape, x.dtype, problem.order, problem.is_dense))
        steps.append((_input_gradient(problem, dx, dy, w) if x.size else None, slice(1)))
    for shape in (w.shape,) * needs[1] + ((channels,),) * needs[2]:
        outputs.append(layouts.output(shape, w.dtype, None, lambda out: False, len(outputs)))
    if needs[1] or needs[2]:
        taps = range(0 if needs[1] else problem.spec.taps, problem.spec.taps + needs[2])
        steps.append((_weight_gradient(problem, dy, x, taps), slice(needs[0], None)))

    def launch(outputs: Sequence[View], inputs: Sequence[View], stream: int) -> None:
        for step, written in steps:
            if step:
                step(outputs[written], inputs, stream)

    return Launches(outputs, [dy, x, w], launch)
