"""The CPU kernels with nothing to tune: the ends of the two gradients, and a step of decoding."""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit

from nbtune import constexpr, specialize

from .. import _simd as simd
from .._simd import PointerValue, Value, lanes_of, load, parallel_for, pointer, staged
from ._borders import sum_copies
from ._cpu_common import SMALLEST_TASK, TASKS_PER_THREAD, Array, activate, digits
from ._spec import ConvSizes, ConvSpec, Dims, FilterSteps

Sides = tuple[tuple[Any, Any], ...]


def _put(target: PointerValue, step: Value, vector: Value, count: Value) -> None:
    """Write up to `count` lanes, `step` apart."""
    lanes = vector.lanes or 1
    with simd.when(step == 1):
        simd.store(target, 0, vector, count)
    with simd.when(step != 1):
        room = simd.scratch(lanes, vector.dtype)
        simd.store(room, 0, vector)

        def lane(n: Value, _: object) -> None:
            target[n * step] = room[n]

        simd.loop(0, simd.minimum(count, lanes), lane, unroll=False)


def _get(source: PointerValue, step: Value, lanes: int, count: Value, dtype: np.dtype) -> Value:
    """Read up to `count` lanes, `step` apart."""
    room = simd.scratch(lanes, dtype)
    with simd.when(step == 1):
        simd.store(room, 0, load(source, 0, lanes, count))
    with simd.when(step != 1):
        simd.store(room, 0, simd.gather(source, 0, step, lanes, count))
    return load(room, 0, lanes)


@staged
def _add_parts(
    sums: PointerValue,
    dw: PointerValue,
    dbias: PointerValue,
    counts: tuple[Value, ...],
    steps: FilterSteps,
) -> None:
    (parts, taps, channels, first, stop), lanes = counts, lanes_of(sums.dtype)

    def vector(n: Value, _: object) -> None:
        channel, count = n * lanes, channels - n * lanes

        def tap(k: Value, _: object) -> None:
            def add(part: Value, total: Value) -> Value:
                return total + load(
                    sums, (part * (taps + 1) + k) * channels + channel, lanes, count
                )

            total = simd.loop(0, parts, add, simd.broadcast(0, lanes, sums.dtype), unroll=False)
            with simd.when(k < taps):
                _put(
                    dw + (channel * steps.channels + k * steps.columns),
                    steps.channels,
                    total,
                    count,
                )
            with simd.when(k == taps):
                simd.store(dbias, channel, total, count)

        simd.loop(first, stop, tap, unroll=False)

    simd.loop(0, (channels + lanes - 1) // lanes, vector, unroll=False)


@specialize
@njit(nogil=True, error_model="numpy")
def add_parts(
    sums: Array, dw: Array, dbias: Array, counts: tuple[int, ...], steps: FilterSteps
) -> None:
    """`counts` are the parts, taps and channels of `sums`, and the range of taps to write."""
    _add_parts(sums, dw, dbias, counts, steps)


@staged
def _fold_line(
    number: Value,
    arrays: tuple[PointerValue, PointerValue],
    shape: Dims,
    steps: tuple[Dims, Dims],
    sides: Sides,
    multiplier: int,
    border: int,
    channels_last: bool,
) -> None:
    """One pixel's channels or one row's pixels: in vectors where that can be, else one by one."""
    (wide, dx), lanes = arrays, lanes_of(arrays[0].dtype)
    if channels_last:
        column, row, layer, image = digits(number, (shape.columns, shape.rows, shape.layers))
        axis, place, size, ends = (
            "channels",
            Dims(image, row, column, 0, layer),
            shape.channels,
            (0, 0),
        )
    else:
        row, layer, channel, image = digits(number, (shape.rows, shape.layers, shape.channels))
        axis, place, size = "columns", Dims(image, row, 0, channel, layer), shape.columns
        ends = sides[2][0] + sides[2][1] + 1, sides[2][0] + sides[2][1] + 1  # which have copies

    def fold(start: Value, count: int) -> None:
        def read(offset: Value) -> Value:
            if count > 1 and channels_last and multiplier > 1:
                return simd.gather(wide, offset, multiplier, count)
            return load(wide, offset, count)

        at, zero = place._replace(**{axis: start}), simd.broadcast(0, count, wide.dtype)
        total = sum_copies(read, zero, at, shape, steps[0], sides, multiplier, border)
        simd.store(dx, sum(i * step for i, step in zip(at, steps[1], strict=True)), total)

    # The last vector moves inwards, and writes some elements again.
    first, stop = simd.minimum(ends[0], size), size - ends[1]
    stop = simd.where(stop - first >= lanes, stop, first)
    simd.loop(
        0,
        (stop - first + lanes - 1) // lanes,
        lambda n, _: fold(simd.minimum(first + n * lanes, stop - lanes), lanes),
        unroll=False,
    )
    simd.loop(
        0,
        size - (stop - first),
        lambda n, _: fold(simd.where(n < first, n, n + stop - first), 1),
        unroll=False,
    )


@specialize
@njit(nogil=True, error_model="numpy")
def fold(
    team: Array,
    wide: Array,
    dx: Array,
    shape: Dims,
    wide_steps: Dims,
    dx_steps: Dims,
    sides: Sides,
    MULTIPLIER: constexpr,
    BORDER: constexpr,
    CHANNELS_LAST: constexpr,
) -> None:
    def task(
        index: int, thread: int, shares: Any, arrays: Any, shape: Dims, steps: Any, sides: Sides
    ) -> None:
        lines, tasks = shares
        for number in range(lines * index // tasks, lines * (index + 1) // tasks):
            _fold_line(number, arrays, shape, steps, sides, MULTIPLIER, BORDER, CHANNELS_LAST)

    lines = (
        shape.images
        * shape.layers
        * shape.rows
        * (shape.columns if CHANNELS_LAST else shape.channels)
    )
    tasks = min(len(team) * TASKS_PER_THREAD, wide.size // SMALLEST_TASK + 1)
    arrays = pointer(wide), pointer(dx)
    parallel_for(team, tasks, task, ((lines, tasks), arrays, shape, (wide_steps, dx_steps), sides))


@staged
def _step_sequence(
    spec: ConvSpec,
    image: Value,
    arrays: tuple[PointerValue, ...],
    sizes: ConvSizes,
    w_steps: FilterSteps,
    steps: tuple[Dims, ...],
) -> None:
    (_, w, bias, *_), axis, lanes = arrays, spec.columns, lanes_of(spec.dtype)
    held = axis.reach - 1

    def vector(n: Value, _: object) -> None:
        channel, count = n * lanes, sizes.channels - n * lanes
        x, old, new, out = (
            start + (image * step.images + channel * step.channels)
            for start, step in zip((arrays[0], *arrays[3:]), steps, strict=True)
        )

        def get(source: PointerValue, step: Value) -> Value:
            return _get(source, step, lanes, count, spec.dtype)

        def add(k: Any, inputs: Value, total: Value) -> Value:
            taps = get(w + (channel * w_steps.channels + k * w_steps.columns), w_steps.channels)
            return simd.fma(taps, inputs, total)

        def earlier(i: Value) -> Value:
            return get(old + i * steps[1].columns, steps[1].channels)

        total = simd.cast(load(bias, channel, lanes, count * sizes.biased), spec.dtype)
        total = simd.loop(
            0,
            axis.size - 1,
            lambda k, t: add(k, earlier(k * axis.dilation), t),
            total,
            unroll=False,
        )
        latest = get(x, steps[0].channels)
        _put(out, steps[3].channels, activate(spec, add(axis.size - 1, latest, total)), count)

        def keep(i: Any, inputs: Value) -> None:
            _put(new + i * steps[2].columns, steps[2].channels, inputs, count)

        simd.loop(1, held, lambda i, _: keep(i - 1, earlier(i)), unroll=False)
        keep(held - 1, latest)

    simd.loop(0, (sizes.channels + lanes - 1) // lanes, vector, unroll=False)


@specialize
@njit(nogil=True, error_model="numpy")
def step(
    team: Array,
    x: Array,
    w: Array,
    bias: Array,
    old: Array,
    new: Array,
    out: Array,
    sizes: ConvSizes,
    w_steps: FilterSteps,
    steps: tuple[Dims, ...],
    SPEC: constexpr,
) -> None:
    """`steps` are those of x, the old and the new state, which may be one, and the result."""

    def task(
        image: int, thread: int, arrays: Any, sizes: ConvSizes, w_steps: Any, steps: Any
    ) -> None:
        _step_sequence(SPEC, image, arrays, sizes, w_steps, steps)

    arrays = pointer(x), pointer(w), pointer(bias), pointer(old), pointer(new), pointer(out)
    parallel_for(team, sizes.batch, task, (arrays, sizes, w_steps, steps))
