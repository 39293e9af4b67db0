"""The CUDA kernels as one operation set, and the arguments that it takes."""

from __future__ import annotations

from dataclasses import replace
from functools import lru_cache
from math import gcd
from typing import Any

from nbtune import OperationSet, cdiv

from .._operands import Call, alignment, flat
from ._cuda_common import Array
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


@lru_cache(maxsize=1024)
def _geometry(
    problem: ConvProblem,
    itemsize: int,
    strides: tuple[Shape, Shape],
    aligned: Shape,
    biased: bool,
    taps_last: bool,
) -> tuple[Any, ...]:
    spec, x_shape, out_shape = problem.spec, problem.x_shape, problem.out_shape
    x_steps, out_steps = (
        _steps(problem, x_shape, strides[0]),
        _steps(problem, out_shape, strides[1]),
    )
    inner = 3 if spec.channels_last else 2
    source = _widest(itemsize, aligned[0], x_shape[inner], x_steps, inner)
    vector = _widest(itemsize, aligned[2], out_shape[inner], out_steps, inner)
    phase = 0
    if spec.channels_last:
        # A vector of outputs must come from one input channel, or from a whole vector of them.
        multiplier = spec.multiplier
        vector = gcd(
            vector,
            aligned[1] // itemsize,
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
    return problem.sizes(biased), x_steps, out_steps, spec


def launch_of(
    call: Call, problem: ConvProblem, layout: str, x: Array, w: Array, bias: Array, out: Array
) -> tuple[Any, tuple[Any, ...]]:
    """The quickest way to call `tuned`, and its arguments."""
    aligned = tuple([min(alignment(array), VECTOR_BYTES) for array in (x, w, out)])
    (x_flat, x_steps), (w_flat, _), (out_flat, out_steps) = flat(x), flat(w), flat(out)
    geometry = _geometry(
        problem,
        x.dtype.itemsize,
        (x_steps, out_steps),
        aligned,
        bias is not None,
        layout == "NCHW",
    )
    return tuned, (x_flat, w_flat, w_flat if bias is None else bias, out_flat, *geometry)


def _steps(problem: ConvProblem, shape: Dims, strides: Shape) -> Dims:
    """Strides in the kernels' order; 0 along an axis of one element."""
    steps = problem.steps(strides)
    return Dims(*(step if size > 1 else 0 for size, step in zip(shape, steps, strict=True)))
