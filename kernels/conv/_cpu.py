"""The CPU kernels as one operation set, and the arguments that it takes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from nbtune import OperationSet
from nbtune.library import Layout

from .._operands import Bound, dense_unless, element_strides, flat
from .._simd import CACHE_LINE, as_storage, lanes_of, team
from ._cpu_channels import channel_vectors
from ._cpu_rows import row_vectors
from ._problem import ConvProblem
from ._spec import ConvSpec, FilterSteps, flops, nbytes, shapes

tuned = OperationSet(
    "depthwise_cpu",
    key=["team", shapes, "x_steps", "w_steps", "out_steps"],
    outputs=["out"],
    flops=flops,
    nbytes=nbytes,
)
tuned.candidate(channel_vectors)
tuned.candidate(row_vectors)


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


def bind_problem(
    problem: ConvProblem, taps_last: bool, out: Layout, x: Layout, w: Layout, bias: Layout | None
) -> Bound:
    """`taps_last` says whether each channel's weights lie together."""
    spec = _spec(problem)
    is_scattered = x.strides[problem.inner_axis] != x.dtype.itemsize
    has_lanes = spec.channels_last and problem.x_shape.channels > 1
    x = dense_unless(not (is_scattered and has_lanes), x, problem.order)
    size, channels = spec.columns.size, problem.out_shape.channels
    w_steps = FilterSteps(*((size, 1, spec.taps) if taps_last else (size * channels, channels, 1)))
    x_steps, out_steps = (problem.steps(element_strides(each)) for each in (x, out))
    constants = problem.sizes(bias is not None), x_steps, w_steps, out_steps, spec

    def arguments(outputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        x, w, bias = inputs
        arrays = x, w, w if bias is None else bias, *outputs
        return team(), *(as_storage(flat(array)) for array in arrays), *constants

    return Bound([out], [x, w, bias], tuned, arguments)
