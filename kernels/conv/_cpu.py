"""The CPU's kernels, and the arguments that each takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

from nbtune import OperationSet, cdiv
from nbtune.library import Layout

from .._operands import Bound, View, dense, dense_unless, element_strides, flat
from .._simd import CACHE_LINE, as_storage, lanes_of, team
from . import _cpu_channels, _cpu_rows, _cpu_small, _cpu_tiles, _cpu_weights
from ._cpu_common import CACHED_BYTES, LARGE_BYTES
from ._problem import ConvProblem
from ._spec import ConvSpec, Dims, FilterSteps, Meta, flops, nbytes, size_class

MOST_TASKS = 256  # that the weights' gradient is cut into, however many threads there are
FEWEST_PIXELS = 32  # in a part, for each tap: else writing its sums would show


def alike(meta: Meta) -> tuple[Any, ...]:
    """Calls share a race if their sizes are of one class, and the same tile fits them best."""
    kernel = _cpu_channels if meta["SPEC"].channels_last else _cpu_rows
    legal = [config for config in kernel.CONFIGS if not kernel.obstacle({**meta, **config})]
    best = kernel.prune(legal, meta)[0]
    size = size_class(meta, (CACHED_BYTES, LARGE_BYTES))
    return *size, *best.values(), meta["x_steps"].columns == 1, meta["w_steps"].channels == 1


tuned = OperationSet(
    "depthwise_cpu", key=["team", alike], outputs=["out"], flops=flops, nbytes=nbytes
)
tuned.candidate(_cpu_channels.channel_vectors)
tuned.candidate(_cpu_rows.row_vectors)
tuned.candidate(_cpu_tiles.window_tiles)


def _power_of_two_up_to(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _spec(problem: ConvProblem) -> ConvSpec:
    """The problem's spec, with the widest vectors that its shape can fill."""
    spec = problem.spec
    lanes = lanes_of(spec.dtype)
    if not spec.channels_last:
        narrow = lanes > 8 and problem.out_shape.columns <= lanes // 2
        return replace(spec, vector=lanes // 2 if narrow else lanes)
    channels = problem.x_shape.channels
    source = min(lanes, _power_of_two_up_to(channels))
    outputs = channels * spec.multiplier
    # A vector of outputs may start in the middle of an input channel's.
    fed = outputs if source in (channels, lanes) else (source - 1) * spec.multiplier + 1
    line = min(CACHE_LINE // spec.dtype.itemsize, _power_of_two_up_to(fed))
    return replace(spec, vector=line, source_vector=source)


def _steps(problem: ConvProblem, array: Layout | View) -> Dims:
    steps = problem.dims(element_strides(array), 0)
    if problem.spec.rank == 1 and not problem.spec.channels_last:
        return steps._replace(rows=steps.channels)  # which is where prefetching goes on
    return steps


def _filter_steps(problem: ConvProblem) -> FilterSteps:
    size, channels = problem.spec.columns.size, problem.out_shape.channels
    if problem.taps_last:
        return FilterSteps(size, 1, problem.spec.taps)
    return FilterSteps(size * channels, channels, 1)


def _flat(*arrays: Any) -> list[Any]:
    return [as_storage(cast(Any, flat(array))) for array in arrays]


def bind_problem(
    problem: ConvProblem, out: Layout, x: Layout, w: Layout, bias: Layout | None
) -> Bound:
    """The weights and the bias must be dense, and `out` dense along the vectors."""
    spec = _spec(problem)
    x = dense_unless(problem.is_dense(x) or not spec.channels_last, x, problem.order)
    steps = _steps(problem, x), _filter_steps(problem), _steps(problem, out)
    constants = problem.sizes(bias is not None), *steps, spec

    def arguments(outputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        x, w, bias = inputs
        return team(), *_flat(x, w, w if bias is None else bias, *outputs), *constants

    return Bound([out], [x, w, bias], tuned, arguments)


def bind_products(problem: ConvProblem, dy: Layout, x: Layout) -> Bound:
    """The sums of x times dy, as (parts, taps and then the bias, channels)."""
    spec, sizes = _spec(problem), problem.sizes()
    tasks = cdiv(sizes.channels, 4 * spec.vector) if spec.channels_last else sizes.channels
    pixels = sizes.outputs // sizes.channels // (1 if spec.channels_last else spec.vector)
    parts = max(1, min(cdiv(MOST_TASKS, tasks), pixels // (FEWEST_PIXELS * (spec.taps + 1))))
    sums = dense((parts, spec.taps + 1, sizes.channels), spec.dtype, None)
    kernel, tile = _cpu_weights.kernel_for(spec, sizes)
    constants = parts, sizes, _steps(problem, x), _steps(problem, dy), spec, *tile

    def arguments(outputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        return team(), *_flat(*inputs, *outputs), *constants

    return Bound([sums], [dy, x], kernel, arguments)


def add_parts(
    problem: ConvProblem, sums: View, parts: int, dw: View, dbias: View, taps: range, stream: int
) -> None:
    """Finish these `taps` of the weights' gradient, of which the one after the last is the bias."""
    counts = parts, problem.spec.taps, problem.out_shape.channels, taps.start, taps.stop
    _cpu_small.add_parts(*_flat(sums, dw, dbias), counts, _filter_steps(problem))


def fold(problem: ConvProblem, wide: View, dx: View, stream: int) -> None:
    """x's gradient, from one with a channel for each filter and with the padding."""
    spec, steps = problem.spec, (_steps(problem, wide), _steps(problem, dx))
    constants = spec.multiplier, spec.border, spec.channels_last
    _cpu_small.fold(team(), *_flat(wide, dx), problem.x_shape, *steps, problem.copied, *constants)


def step(problem: ConvProblem, outputs: Sequence[View], inputs: Sequence[Any], stream: int) -> None:
    """One step of a causal convolution: the result and the new state, from x, w, bias and state."""
    (out, new), (x, w, bias, old) = outputs, inputs
    steps = tuple(_steps(problem, each) for each in (x, old, new, out))
    arrays = _flat(x, w, w if bias is None else bias, old, new, out)
    sizes = problem.sizes(bias is not None)
    _cpu_small.step(team(), *arrays, sizes, _filter_steps(problem), steps, problem.spec)
