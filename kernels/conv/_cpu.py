"""The CPU kernels as one operation set, and the arguments that it takes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from nbtune import OperationSet

from .._operands import Call, flat
from .._operands.views import flattener
from .._simd import CACHE_LINE, as_storage, lanes_of, team
from ._cpu_channels import channel_vectors
from ._cpu_common import Array
from ._cpu_rows import row_vectors
from ._problem import ConvProblem, Shape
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


class _Layout(NamedTuple):
    """What all calls with one problem and one set of strides and flags share."""

    flatten_x: Callable[[Array], Array]
    flatten_out: Callable[[Array], Array]
    constants: tuple[Any, ...]
    shortcut: Callable[..., None]


def _flatten_half(array: Array) -> Array:
    return as_storage(flat(array)[0])


@lru_cache(maxsize=1024)
def _layout(
    problem: ConvProblem,
    taps_last: bool,
    strides: tuple[Shape, Shape],
    dtype: np.dtype,
    biased: bool,
    *_: Any,
) -> _Layout:
    """The last arguments are what else a shortcut must not be shared across."""
    spec, steps, flatteners = _spec(problem), [], []
    for shape, given in zip((problem.x_shape, problem.out_shape), strides, strict=True):
        steps.append(problem.steps([stride // dtype.itemsize for stride in given]))
        in_bytes = tuple(step * dtype.itemsize for step in steps[-1])
        flatten = flattener(cuda=False, dtype=dtype, shape=tuple(shape), strides=in_bytes)
        flatteners.append(_flatten_half if dtype.itemsize == 2 else flatten)
    size, channels = spec.columns.size, problem.out_shape.channels
    w_steps = FilterSteps(*((size, 1, spec.taps) if taps_last else (size * channels, channels, 1)))
    constants = problem.sizes(biased), steps[0], w_steps, steps[1], spec
    return _Layout(flatteners[0], flatteners[1], constants, tuned.shortcut())


def launch_of(
    call: Call, problem: ConvProblem, layout: str, x: Array, w: Array, bias: Array, out: Array
) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The quickest way to call `tuned`, and its arguments."""
    scattered = x.strides[problem.inner_axis] != x.itemsize
    if scattered and problem.spec.channels_last and problem.x_shape.channels > 1:
        x = call.copy(x, order=problem.order)
    threads, w, biased = team(), w.ravel(), bias is not None
    bias = bias if biased else w
    if x.itemsize == 2:
        w, bias = as_storage(w), as_storage(bias)
    flatten_x, flatten_out, constants, shortcut = _layout(
        problem,
        layout == "NCHW",
        (x.strides, out.strides),
        x.dtype,
        biased,
        len(threads),
        x.flags.writeable,
        w.flags.writeable,
        bias.flags.writeable,
    )
    return shortcut, (threads, flatten_x(x), w, bias, flatten_out(out), *constants)
