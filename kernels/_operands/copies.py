"""Copies between any two layouts, by kernels, so that a bound call can repeat them."""

from __future__ import annotations

import math
from functools import cache
from typing import Any

import numpy as np
from numba import njit

from nbtune import Tuned, cdiv, specialize
from nbtune.library import DeviceView, address

from .views import Shape, View, byte_view, order_of

_BLOCK = 256
_MOST_BLOCKS = 8192


# Both kernels take the axes from fastest to slowest. Each set of strides ends with an offset.
@specialize
@njit(nogil=True, error_model="numpy")
def _copy_on_host(
    source: np.ndarray, target: np.ndarray, count: int, shape: Shape, reading: Shape, writing: Shape
) -> None:
    for row in range(count // shape[0]):
        rest, read, write = row, reading[-1], writing[-1]
        for axis in range(1, len(shape)):
            rest, index = divmod(rest, shape[axis])
            read += index * reading[axis]
            write += index * writing[axis]
        if reading[0] == writing[0] == 1:  # Unsigned indices need no test, and so vectorise.
            for column in range(shape[0]):
                target[np.uint64(write + column)] = source[np.uint64(read + column)]
        else:
            for column in range(shape[0]):
                target[write + column * writing[0]] = source[read + column * reading[0]]


@cache
def _copy_on_gpu() -> Tuned:
    from numba import cuda

    @specialize
    @cuda.jit
    def copy_words(
        source: Any, target: Any, count: int, shape: Shape, reading: Shape, writing: Shape
    ) -> None:
        for number in range(cuda.grid(1), count, cuda.gridsize(1)):
            rest, read, write = np.uint64(number), reading[-1], writing[-1]
            for axis in range(len(shape)):
                size = np.uint64(shape[axis])
                index: Any = np.int64(rest % size)
                rest = rest // size
                read += index * reading[axis]
                write += index * writing[axis]
            target[write] = source[read]

    return copy_words


def copy(source: View, target: View, stream: int) -> None:
    """`target[...] = source`, for arrays of one shape and type that are both on one side.

    They may have any strides, alignment and byte order. Elements are moved as the widest unsigned
    words that are aligned in both, or as bytes if they are to be swapped.
    """
    if not source.size:
        return
    itemsize = source.dtype.itemsize
    scalar = itemsize // 2 if source.dtype.kind == "c" else itemsize
    swapped = source.dtype.isnative != target.dtype.isnative
    on_gpu = isinstance(source, DeviceView)
    if on_gpu:
        word = math.gcd(scalar, address(source), address(target), *source.strides, *target.strides)
    else:  # A later call's addresses are known only to be aligned, or not.
        word = scalar if source.flags.aligned and target.flags.aligned else 1  # type: ignore[union-attr]
    word = 1 if swapped else min(word, 8)

    sizes = (*source.shape, itemsize // scalar, scalar // word)
    reading = (*source.strides, scalar, -1 if swapped else word)
    writing = (*target.strides, scalar, word)
    axes = [axis for axis in order_of(sizes, writing)[::-1] if sizes[axis] > 1]
    padding = -len(axes) % 4 if axes else 4  # so that ranks share compiled code
    shape = (*(sizes[axis] for axis in axes), *[1] * padding)

    def words(array: View, strides: Shape, first: int) -> tuple[View, Shape]:
        steps = [strides[axis] // word for axis in axes] + [0] * padding
        reaches = [(size - 1) * step for size, step in zip(shape, steps, strict=True)]
        below, count = -sum(reach for reach in reaches if reach < 0), 1 + sum(map(abs, reaches))
        memory = byte_view(array, (count,), (word,), np.dtype(f"u{word}"), first - below * word)
        return memory, (*steps, below)

    reads, read_steps = words(source, reading, scalar - 1 if swapped else 0)
    writes, write_steps = words(target, writing, 0)
    arguments = reads, writes, (count := math.prod(shape)), shape, read_steps, write_steps
    if on_gpu:
        _copy_on_gpu()[min(cdiv(count, _BLOCK), _MOST_BLOCKS), _BLOCK, stream](*arguments)
    else:
        _copy_on_host(*arguments)
