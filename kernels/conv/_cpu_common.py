"""What the CPU kernels share.

Each takes flat arrays, their sizes, and their strides. `out` is dense along the axis that vectors
run on, and so is `x` if that is the channels.
"""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .. import _expr
from .. import _simd as simd
from .._simd import Pointer, Value, staged
from ._spec import ConvSizes, ConvSpec, Dims, FilterAxis, FilterSteps, Meta

Array = np.ndarray
Tile = TypeVar("Tile")

TASKS_PER_THREAD = 4  # so that a thread that was held up does not hold up the call
SMALLEST_TASK = 100_000  # multiply-adds: a few microseconds, which is what waking a thread takes
LARGE_BYTES = 8 << 20  # a smaller output is better left in the caches for the next layer
PIPELINE = 8  # the sums that it takes to keep the multiply-add units busy

simd.compile_time(FilterAxis)
simd.compile_time(ConvSpec)


class Images(NamedTuple):
    start: Pointer
    shape: Dims
    steps: Dims


class Filters(NamedTuple):
    weights: Pointer
    steps: FilterSteps
    bias: Pointer
    biased: Value


class Padding(NamedTuple):
    top: Value
    left: Value


@staged
def describe_arrays(
    spec: ConvSpec,
    arrays: tuple[Pointer, ...],
    sizes: ConvSizes,
    x_steps: Dims,
    w_steps: FilterSteps,
    out_steps: Dims,
) -> tuple[Images, Filters, Images, Padding]:
    """A kernel's arguments as inputs, filters, outputs and padding."""
    x, w, bias, out = arrays
    x_shape = Dims(sizes.batch, sizes.height, sizes.width, sizes.channels // spec.multiplier)
    out_shape = Dims(sizes.batch, sizes.out_height, sizes.out_width, sizes.channels)
    return (
        Images(x, x_shape, x_steps),
        Filters(w, w_steps, bias, sizes.biased),
        Images(out, out_shape, out_steps),
        Padding(sizes.top, sizes.left),
    )


@staged
def task_count(threads: Value, out: Images, taps: int) -> Value:
    """How many tasks to cut a convolution into."""
    most = simd.where(threads > 1, threads * TASKS_PER_THREAD, 1)
    return simd.maximum(1, simd.minimum(prod(out.shape) * taps // SMALLEST_TASK, most))


def even_parts(total: Any, most: Any, unit: int) -> tuple[Value, Value]:
    """The count and size of nearly equal parts, each up to `most` whole units."""
    units = (total + unit - 1) // unit
    size = (units - 1) // ((units + most - 1) // most) + 1
    return (units + size - 1) // size, size * unit


def digits(number: Value, radices: tuple[Value, ...]) -> list[Value]:
    """A number's digits in a mixed radix, fastest first, and then what is left of it."""
    found = []
    for radix in radices:
        found.append(number % radix)
        number = number // radix
    return [*found, number]


def activate(spec: ConvSpec, sums: Value) -> Value:
    return _expr.evaluate(spec.epilogue, [sums])[0]


def plausible(costs: dict[Tile, float], slack: float) -> list[Tile]:
    """The cheapest tile, and the next if it comes close. Each takes most of a second to compile."""
    best = min(costs.values())
    return [
        tile for tile in sorted(costs, key=costs.__getitem__)[:2] if costs[tile] <= slack * best
    ]


def is_large(meta: Meta) -> bool:
    return meta["sizes"].outputs * meta["out"].itemsize >= LARGE_BYTES
