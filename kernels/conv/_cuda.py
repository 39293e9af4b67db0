"""The CUDA kernels, and the arguments that each takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from math import gcd, prod
from typing import Any

from nbtune import OperationSet, cdiv
from nbtune.library import Layout

from .._operands import Bound, View, alignment, dense, element_strides, flat
from . import _cuda_small, _cuda_weights
from ._cuda_registers import NARROW, channel_tiles, one_output, row_tiles
from ._cuda_shared import shared_tiles
from ._problem import ConvProblem
from ._spec import ConvSizes, ConvSpec, Dims, Meta, flops, nbytes, size_class

VECTOR_BYTES = 16
# Outputs below the first do not fill a large GPU, and those past the second not fit its L2 cache.
SIZE_BOUNDS = 1 << 20, 32 << 20
BLOCK = 256


def alike(meta: Meta) -> tuple[Any, ...]:
    """Calls share a race if their sizes are of one class, and their vectors, which `SPEC` has."""
    return *size_class(meta, SIZE_BOUNDS), meta["SPEC"].rank == 1 and min(meta["sizes"].height, 4)


tuned = OperationSet("depthwise_cuda", key=[alike], outputs=["out"], flops=flops, nbytes=nbytes)
tuned.candidate(channel_tiles)
tuned.candidate(row_tiles)
tuned.candidate(shared_tiles)
tuned.candidate(one_output)


def _steps(problem: ConvProblem, array: Layout | View) -> Dims:
    """Strides by the kernels' names; 0 along an axis of one element."""
    pairs = zip(array.shape, element_strides(array), strict=True)
    return problem.dims([step if size > 1 else 0 for size, step in pairs], 0)


def _widest(problem: ConvProblem, array: Layout) -> int:
    """The longest vector along an array's inner axis, such that every one is aligned."""
    itemsize, inner = array.dtype.itemsize, problem.inner_axis
    if not problem.is_dense(array):
        return 1
    axes = enumerate(zip(array.shape, element_strides(array), strict=True))
    others = [step for axis, (size, step) in axes if axis != inner and size > 1]
    return gcd(VECTOR_BYTES // itemsize, alignment(array) // itemsize, array.shape[inner], *others)


def _plan(
    problem: ConvProblem, out: Layout, x: Layout, w: Layout | None, biased: bool
) -> tuple[ConvSizes, Dims, Dims, ConvSpec]:
    """What kernels take after the arrays: the sizes, the steps of x and of `out`, and the spec."""
    spec, x_shape, out_shape = problem.spec, problem.x_shape, problem.out_shape
    x_steps, out_steps, sizes = _steps(problem, x), _steps(problem, out), problem.sizes(biased)
    source, vector, phase = _widest(problem, x), _widest(problem, out), 0
    if spec.channels_last:
        # A vector of outputs must come from one input channel, or from a whole vector of them.
        multiplier = spec.multiplier
        vector = gcd(vector, multiplier * source if multiplier in (1, 2, 4) else multiplier)
        if w is not None and alignment(w) < VECTOR_BYTES:
            vector = gcd(vector, alignment(w) // w.dtype.itemsize)
        source = cdiv(vector, multiplier)
    else:
        if (spread := spec.columns.spread) > 1:  # A vector counts the zeros between its inputs.
            most = VECTOR_BYTES // x.dtype.itemsize
            source = gcd(most, source * spread) if most % spread == 0 else 1
        vector, phase = min(vector, source), -sizes.left % source

    # Offsets are also worked out for the padding, and for outputs that a tile has too many.
    layers, rows, columns = (
        size * axis.spread + abs(before) + axis.reach + axis.pitch
        for size, (before, _), axis in zip(
            (x_shape.layers, x_shape.rows, x_shape.columns),
            problem.padding,
            (spec.layers, spec.rows, spec.columns),
            strict=True,
        )
    )
    padded = Dims(x_shape.images - 1, rows, columns, x_shape.channels, layers)
    spans = [
        sum(size * max(step, 1) for size, step in zip(shape, steps, strict=True))
        for shape, steps in ((padded, x_steps), (out_shape, out_steps))
    ]
    wide = max(*spans, sizes.outputs, spec.taps * out_shape.channels) >= NARROW
    spec = replace(
        spec,
        vector=vector,
        source_vector=source,
        phase=phase,
        taps_last=problem.taps_last,
        wide=wide,
    )
    if spec.rank == 1:  # The sequences become the rows of one image, so that tiles share weights.
        sizes = sizes._replace(batch=1, height=sizes.batch, out_height=sizes.batch)
        x_steps, out_steps = (s._replace(images=0, rows=s.images) for s in (x_steps, out_steps))
    return sizes, x_steps, out_steps, spec


def bind_problem(
    problem: ConvProblem, out: Layout, x: Layout, w: Layout, bias: Layout | None
) -> Bound:
    """The weights and the bias must be dense, and `out` dense along the vectors."""
    constants = _plan(problem, out, x, w, bias is not None)

    def arguments(outputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        x, w, bias = inputs
        return *map(flat, (x, w, w if bias is None else bias, *outputs)), *constants

    return Bound([out], [x, w, bias], tuned, arguments)


def bind_products(problem: ConvProblem, dy: Layout, x: Layout) -> Bound:
    """The sums of x times dy, as (parts, taps and then the bias, channels)."""
    sizes, x_steps, dy_steps, spec = _plan(problem, dy, x, None, False)
    tile = _cuda_weights.tile_for(spec, sizes)
    parts = tile.parts(sizes)
    sums = dense((parts, spec.taps + 1, sizes.channels), spec.dtype, x.device)

    def arguments(outputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        return *map(flat, (*inputs, *outputs)), parts, sizes, x_steps, dy_steps, tile

    return Bound([sums], [dy, x], _cuda_weights.tile_products, arguments)


def add_parts(
    problem: ConvProblem, sums: View, parts: int, dw: View, dbias: View, taps: range, stream: int
) -> None:
    """Finish these `taps` of the weights' gradient, of which the one after the last is the bias."""
    size, channels, block = problem.spec.taps, problem.out_shape.channels, _cuda_small.SUMMING_BLOCK
    counts = parts, size, channels, taps.start * channels, taps.stop * channels
    steps = (1, size) if problem.taps_last else (channels, 1)
    launch = _cuda_small.add_parts[cdiv(len(taps) * channels, block[0]), block, stream]
    launch(*map(flat, (sums, dw, dbias)), counts, steps)


def fold(problem: ConvProblem, wide: View, dx: View, stream: int) -> None:
    """x's gradient, from one with a channel for each filter and with the padding."""
    spec, steps = problem.spec, (_steps(problem, wide), _steps(problem, dx))
    constants = spec.multiplier, spec.border, spec.channels_last
    launch = _cuda_small.fold[cdiv(prod(problem.x_shape), BLOCK), BLOCK, stream]
    launch(flat(wide), flat(dx), problem.x_shape, *steps, problem.copied, *constants)


def step(problem: ConvProblem, outputs: Sequence[View], inputs: Sequence[Any], stream: int) -> None:
    """One step of a causal convolution: the result and the new state, from x, w, bias and state."""
    (out, new), (x, w, bias, old) = outputs, inputs
    steps = tuple(_steps(problem, each) for each in (x, old, new, out))
    spec = replace(problem.spec, taps_last=problem.taps_last)
    launch = _cuda_small.step[cdiv(out.size, BLOCK), BLOCK, stream]
    arrays = map(flat, (x, w, w if bias is None else bias, old, new, out))
    launch(*arrays, problem.sizes(bias is not None), steps, spec)
