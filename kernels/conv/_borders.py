"""What lies beyond an array's edge, as instructions for the CPU and CUDA alike."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from .._codegen import Integer, Value, as_value, loop, maximum, minimum, where
from ._spec import CIRCULAR, REFLECT, REPLICATE, ZEROS, Dims


def locate(position: Value, size: Value, spread: int, border: int) -> tuple[Value, Value]:
    """Which input a position along an axis holds, and whether it holds one and not a zero.

    A position beyond the padding, which only a tile's overhang asks for, gets any input.
    """
    if spread > 1:
        at = position // spread
        return at, (position >= 0) & (at * spread == position) & (at < size)
    if border == ZEROS:
        return position, (position >= 0) & (position < size)
    if border == REFLECT:
        position = where(position < size, abs(position), 2 * (size - 1) - position)
    elif border == CIRCULAR:
        position = where(position < size, position, position - size)
        position = where(position < 0, position + size, position)
    return maximum(minimum(position, size - 1), 0), as_value(True)


def _each_copy(
    i: Value,
    size: Value,
    sides: tuple[Value, Value],
    border: int,
    add: Callable[[Value, Value], Value],
    total: Value,
) -> Value:
    """`total = add(position, total)` for each position of a padded axis that holds input `i`."""
    (before, after), last = sides, size - 1
    if border == ZEROS:
        return add(i + before, total)
    if border == REPLICATE:
        return loop(
            where(i == 0, 0, i + before), before + i + 1 + where(i == last, after, 0), add, total
        )
    left, right = (-i, 2 * last - i) if border == REFLECT else (i - size, i + size)
    has_left, has_right = (left < 0) & (left >= -before), (right > last) & (right <= last + after)

    def copy(n: Value, total: Value) -> Value:
        return add(before + where(n == 0, left, where(n == 1, i, right)), total)

    return loop(where(has_left, 0, 1), where(has_right, 3, 2), copy, total)


def sum_copies(
    read: Callable[[Value], Value],
    zero: Value,
    place: Dims,
    shape: Dims,
    steps: Dims,
    sides: Sequence[tuple[Value, Value]],
    multiplier: int,
    border: int,
) -> Value:
    """An input's gradient: the sum over its copies in the padding, and over its filters.

    `read(offset)` reads a padded array with `steps`, which has a channel for each filter.
    `sides` is the padding of the layers, rows and columns.
    """
    names = "layers", "rows", "columns"

    def over(axis: int, offset: Integer, total: Value) -> Value:
        if axis == len(names):
            return loop(0, multiplier, lambda n, t: t + read(offset + n * steps.channels), total)
        i, size, step = (getattr(each, names[axis]) for each in (place, shape, steps))

        def add(position: Value, total: Value) -> Value:
            return over(axis + 1, offset + position * step, total)

        return _each_copy(as_value(i, np.int64), size, sides[axis], border, add, total)

    return over(0, place.images * steps.images + place.channels * multiplier * steps.channels, zero)
