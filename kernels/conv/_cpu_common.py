"""What the CPU kernels share.

Each takes flat arrays and two tuples. `sizes` is x's and out's shapes as (batch, rows, columns,
channels), the padding above and to the left, and whether there is a bias. `steps` is x's and out's
strides in elements, and w's for (rows, columns, channels). `out` is dense along the axis that
vectors run on, and so is `x` if that is the channels.
"""

from __future__ import annotations

from math import prod
from typing import Any, NamedTuple

from .. import _expr
from .. import _simd as simd
from .._simd import Pointer, Value, staged
from ._spec import ConvSpec, FilterAxis

Array = Any
Ints = tuple[int, ...]

TASKS_PER_THREAD = 4  # so that a thread that was held up does not hold up the call
SMALLEST_TASK = 100_000  # multiply-adds: a few microseconds, which is what waking a thread takes

simd.compile_time(FilterAxis)
simd.compile_time(ConvSpec)


class Images(NamedTuple):
    start: Any
    shape: Any
    steps: Any


class Filters(NamedTuple):
    weights: Any
    steps: Any
    bias: Any
    biased: Any


@staged
def describe_arrays(
    x: Pointer, w: Pointer, bias: Pointer, out: Pointer, sizes: Any, steps: Any
) -> tuple[Images, Filters, Images, Any]:
    """A kernel's arguments as inputs, filters, outputs and padding."""
    filters = Filters(w, steps[8:], bias, sizes[10])
    return (
        Images(x, sizes[:4], steps[:4]),
        filters,
        Images(out, sizes[4:8], steps[4:8]),
        sizes[8:10],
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
