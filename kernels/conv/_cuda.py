"""The CUDA kernels as one operation set, and the arguments that it takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import gcd
from typing import Any

from nbtune import OperationSet, cdiv
from nbtune.library import Layout

from .._operands import Bound, alignment, element_strides, flat
from ._cuda_registers import NARROW, channel_tiles, one_output, row_tiles
from ._cuda_shared import shared_tiles
from ._problem import ConvProblem, Shape
from ._spec import Dims, flops, nbytes, shapes

VECTOR_BYTES = 16

tuned = OperationSet(
    "depthwise_cuda", key=[shapes, "x_steps"], outputs=["out"], flops=flops, nbytes=nbytes
)
tuned.candidate(channel_tiles)
tuned.candidate(row_tiles)
tuned.candidate(shared_tiles)
tuned.candidate(one_output)


def _widest(itemsize: int, aligned: int, size: int, steps: Shape, inner: int) -> int:
    """The longest vector along axis `inner` of an array, such that every one is aligned."""
    if steps[inner] != 1:
        return 1
    others = [step for axis, step in enumerate(steps) if axis != inner]
    return gcd(VECTOR_BYTES // itemsize, aligned // itemsize, size, *others)


def bind_problem(
    problem: ConvProblem, taps_last: bool, out: Layout, x: Layout, w: Layout, bias: Layout | None
) -> Bound:
    """`taps_last` says whether each channel's weights lie together."""
    itemsize = x.dtype.itemsize
    spec, x_shape, out_shape = problem.spec, problem.x_shape, problem.out_shape
    x_steps, out_steps = (
        _steps(problem, x_shape, element_strides(x)),
        _steps(problem, out_shape, element_strides(out)),
    )
    inner = 3 if spec.channels_last else 2
    source = _widest(itemsize, alignment(x), x_shape[inner], x_steps, inner)
    vector = _widest(itemsize, alignment(out), out_shape[inner], out_steps, inner)
    phase = 0
    if spec.channels_last:
        # A vector of outputs must come from one input channel, or from a whole vector of them.
        multiplier = spec.multiplier
        vector = gcd(
            vector,
            alignment(w) // itemsize,
            multiplier * source if multiplier in (1, 2, 4) else multiplier,
        )
        source = cdiv(vector, multiplier)
    else:
        phase = -problem.padding[1] % source

    # Offsets are also worked out for the padding, and for outputs that a tile has too many.
    axes = spec.rows, spec.columns
    padded = [x_shape[1 + i] + problem.padding[i] + axes[i].reach + axes[i].pitch for i in (0, 1)]
    spans = [
        sum(size * max(step, 1) for size, step in zip(shape, steps, strict=True))
        for shape, steps in (
            ((x_shape.images - 1, *padded, x_shape.channels), x_steps),
            (out_shape, out_steps),
        )
    ]
    wide = max(*spans, spec.taps * out_shape.channels) >= NARROW
    spec = replace(
        spec, vector=vector, source_vector=source, phase=phase, taps_last=taps_last, wide=wide
    )
    constants = problem.sizes(bias is not None), x_steps, out_steps, spec

    def arguments(outputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        x, w, bias = inputs
        return *map(flat, (x, w, w if bias is None else bias, *outputs)), *constants

    return Bound([out], [x, w, bias], tuned, arguments)


def _steps(problem: ConvProblem, shape: Dims, strides: Shape) -> Dims:
    """Strides in the kernels' order; 0 along an axis of one element."""
    steps = problem.steps(strides)
    return Dims(*(step if size > 1 else 0 for size, step in zip(shape, steps, strict=True)))
