"""How the CPU kernels take their arguments, divide their work and write their results.

Each takes flat arrays, their sizes, and their strides. `out` is dense along the axis that vectors
run on, and so is `x` if that is the channels.
"""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .. import _expr
from .. import _simd as simd
from .._simd import CACHE_LINE, VECTOR_BYTES, Integer, PointerValue, Value, staged
from ._spec import ConvSizes, ConvSpec, Dims, FilterAxis, FilterSteps, Meta

Array = np.ndarray
Tile = TypeVar("Tile")

TASKS_PER_THREAD = 4  # so that a thread that was held up does not hold up the call
SMALLEST_TASK = 100_000  # multiply-adds: a few microseconds, which is what waking a thread takes
CACHED_BYTES = 512 << 10  # an output below this stays in a core's own cache, with its input
LARGE_BYTES = 8 << 20  # a smaller output is better left in the caches for the next layer
PIPELINE = 8  # the sums that it takes to keep the multiply-add units busy

simd.compile_time(FilterAxis)
simd.compile_time(ConvSpec)


class Images(NamedTuple):
    start: PointerValue
    shape: Dims
    steps: Dims

    def at(self, place: Dims) -> PointerValue:
        return self.start + sum(i * step for i, step in zip(place, self.steps, strict=True))


class Filters(NamedTuple):
    weights: PointerValue
    steps: FilterSteps
    bias: PointerValue
    biased: Value


class Padding(NamedTuple):
    top: Value
    left: Value
    front: Value


@staged
def describe_arrays(
    spec: ConvSpec,
    arrays: tuple[PointerValue, ...],
    sizes: ConvSizes,
    x_steps: Dims,
    w_steps: FilterSteps,
    out_steps: Dims,
) -> tuple[Images, Filters, Images, Padding]:
    """A kernel's arguments as inputs, filters, outputs and padding."""
    x, w, bias, out = arrays
    channels = sizes.channels // spec.multiplier
    x_shape = Dims(sizes.batch, sizes.height, sizes.width, channels, sizes.depth)
    out_shape = Dims(
        sizes.batch, sizes.out_height, sizes.out_width, sizes.channels, sizes.out_depth
    )
    return (
        Images(x, x_shape, x_steps),
        Filters(w, w_steps, bias, sizes.biased),
        Images(out, out_shape, out_steps),
        Padding(sizes.top, sizes.left, sizes.front),
    )


@staged
def task_count(threads: Value, out: Images, taps: int) -> Value:
    """How many tasks to cut a convolution into."""
    most = simd.where(threads > 1, threads * TASKS_PER_THREAD, 1)
    count = simd.maximum(1, simd.minimum(prod(out.shape) * taps // SMALLEST_TASK, most))
    return simd.where(count > threads, count // threads * threads, count)


def shares_rows(spec: ConvSpec, out: Images) -> Value:
    """Whether threads should divide an image by its rows, and not by its channels.

    The products around a layer mostly do, and then each thread finds its inputs in its own cache.
    """
    pixels = out.shape.rows * spec.rows.stride * out.shape.columns * spec.columns.stride
    return 4 * pixels >= out.shape.channels


def even_parts(total: Integer, most: Integer, unit: int) -> tuple[Integer, Integer]:
    """The count and size of nearly equal parts, each up to `most` whole units."""
    units = (total + unit - 1) // unit
    size = (units - 1) // ((units + most - 1) // most) + 1
    return (units + size - 1) // size, size * unit


def digits(number: Value, radices: tuple[Integer, ...]) -> list[Value]:
    """A number's digits in a mixed radix, fastest first, and then what is left of it."""
    found = []
    for radix in radices:
        found.append(number % radix)
        number = number // radix
    return [*found, number]


def each_layer(spec: ConvSpec, body: Callable[[Integer, Any], Any], state: Any = ()) -> Any:
    """`simd.loop` over the filter's layers, with no loop for a flat filter."""
    size = spec.layers.size
    return body(0, state) if size == 1 else simd.loop(0, size, body, state, unroll=False)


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


LONGEST_RUN = 64 << 10  # bytes
_HALF = LONGEST_RUN + CACHE_LINE


class Transfer(NamedTuple):
    """Bytes that go from one address to another. Both are equally far into a cache line."""

    source: Value
    target: Value
    size: Integer


class Outbox(NamedTuple):
    """Writes results past the caches, for a kernel whose tiles do not cover whole cache lines.

    An ordinary store first reads its line from memory, which is a third of a convolution's traffic.
    Here a *run* of neighbouring outputs is gathered in one half of a buffer, while the run before
    it leaves the other half in whole lines, a few after each tile.
    """

    room: Value
    filling: Transfer
    leaving: Transfer


@staged
def reserve_outbox() -> Outbox:
    room = simd.address(simd.scratch(2 * _HALF, np.uint8))
    return Outbox(room, Transfer(room, room, 0), Transfer(room, room, 0))


@staged
def send(outbox: Outbox, lines: Integer) -> Outbox:
    """Write out up to this many lines of the run that is leaving."""
    source, target, size = outbox.leaving
    sent = simd.minimum(size, lines * CACHE_LINE)

    def line(n: Value, _: object) -> None:
        here, there = (simd.at_address(at + n * CACHE_LINE, np.uint8) for at in (source, target))
        for i in range(0, CACHE_LINE, VECTOR_BYTES):
            simd.store_streaming(there, i, simd.load(here, i, VECTOR_BYTES))

    simd.loop(0, sent >> CACHE_LINE.bit_length() - 1, line, unroll=False)
    return outbox._replace(leaving=Transfer(source + sent, target + sent, size - sent))


def _trim(run: Transfer, bits: np.dtype) -> Transfer:
    """Store the elements that share a line with other runs, and return the rest."""
    source, target = (simd.at_address(at, bits) for at in run[:2])
    head = simd.minimum(-run.target & CACHE_LINE - 1, run.size)
    whole = (run.size - head) & -CACHE_LINE

    def copy(i: Value, _: object) -> None:
        target[i] = source[i]
        simd.reload()  # or LLVM turns this short loop into a call to memcpy

    for start, stop in (0, head), (head + whole, run.size):
        simd.loop(start // bits.itemsize, stop // bits.itemsize, copy, unroll=False)
    return Transfer(run.source + head, run.target + head, whole)


@staged
def begin_run(outbox: Outbox, start: PointerValue, count: Integer) -> Outbox:
    """Start on the `count` outputs from `start`. Those of the last run must all be written."""
    room, filled, _ = send(outbox, _HALF)
    half = simd.where(filled.source < room + _HALF, room + _HALF, room)
    target = simd.address(start)
    run = Transfer(half + (target & CACHE_LINE - 1), target, count * start.bits.itemsize)
    simd.prefetch(start, count, 2, True)  # the line that it shares with the next run
    return Outbox(room, run, _trim(filled, start.bits))


@staged
def redirect(outbox: Outbox, place: PointerValue) -> PointerValue:
    """Where to write an output of the present run. With no run begun, that is `place` itself."""
    source, target, _ = outbox.filling
    return simd.at_address(simd.address(place) + (source - target), place.dtype)


@staged
def close_outbox(outbox: Outbox, anywhere: PointerValue) -> None:
    """Write out all that is left. `anywhere` gives the outputs' dtype."""
    send(begin_run(outbox, anywhere, 0), _HALF)
    simd.fence()
