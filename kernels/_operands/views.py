"""Layouts and views, on the host and on a GPU alike. Strides and offsets count elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nbtune.library import DeviceView, Layout, address, dense_strides, extent

Array = Any  # of whichever library the caller uses
View = np.ndarray | DeviceView
Shape = tuple[int, ...]

_OVERLAP_EFFORT = 10_000  # candidate solutions that NumPy's exact test may try


def dense(
    shape: Shape, dtype: np.dtype, device: int | None, order: Sequence[int] | None = None
) -> Layout:
    """The layout of fresh memory whose axes run from slowest to fastest as in `order`, or C's."""
    strides = dense_strides(shape, None if order is None else tuple(order), dtype.itemsize)
    return Layout(shape, strides, dtype, device)


def dense_unless(fits: bool, layout: Layout, order: Sequence[int] | None = None) -> Layout:
    """`layout` if it `fits` a kernel or is dense in `order` anyway, else that of such a copy."""
    copy = dense(layout.shape, layout.dtype, layout.device, order)
    return layout if fits or same_places(layout, copy) else copy


def same_places(a: Layout, b: Layout) -> bool:
    """Whether two layouts of one shape and element size put each element in the same place."""
    axes = zip(a.shape, a.strides, b.strides, strict=True)
    return not a.size or all(size == 1 or ours == theirs for size, ours, theirs in axes)


def is_readable(layout: Layout) -> bool:
    """Whether kernels can index it: native, aligned, and with no negative stride."""
    itemsize = layout.dtype.itemsize
    steps_fit = all(stride >= 0 and not stride % itemsize for stride in layout.strides)
    return layout.dtype.isnative and steps_fit and layout.is_aligned


def alignment(layout: Layout) -> int:
    """The largest power of two, up to 16, that divides the address of an array on a GPU."""
    return math.gcd(layout.misalignment, 16)


def order_of(shape: Shape, strides: Shape) -> Shape:
    """The axes from slowest to fastest. Axes of one element, or broadcast, keep their places."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    ranked = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(shape)))


def element_strides(array: View | Layout) -> Shape:
    return tuple([stride // array.dtype.itemsize for stride in array.strides])


def byte_view(array: View, shape: Shape, strides: Shape, dtype: np.dtype, offset: int = 0) -> View:
    """Any layout over the array's memory, with `strides` and `offset` in bytes. Not checked."""
    if isinstance(array, DeviceView):
        device = array.layout.device
        return DeviceView(array.ptr + offset, shape, strides, dtype, array.owner, device=device)
    if not math.prod(shape):
        return np.empty(shape, dtype)
    data = address(array) + offset, not array.flags.writeable
    return _at(data, shape, strides, dtype.itemsize, array).view(dtype)


def _at(
    data: tuple[int, bool], shape: Shape, strides: Shape, itemsize: int, owner: object
) -> np.ndarray:
    """Raw elements at an address. The array interface knows no bfloat16."""
    interface = {"shape": shape, "strides": strides, "data": data, "typestr": f"|V{itemsize}"}
    return np.asarray(SimpleNamespace(__array_interface__=interface | {"version": 3}, owner=owner))


def host_view(place: int, layout: Layout) -> np.ndarray:
    """The array at an address."""
    data, itemsize = (place, layout.readonly), layout.dtype.itemsize
    return _at(data, layout.shape, layout.strides, itemsize, None).view(layout.dtype)


def view(array: View, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> View:
    """Any layout over the array's memory, from `offset` past its first element. Not checked."""
    itemsize = array.dtype.itemsize
    steps = tuple([stride * itemsize for stride in strides])
    return byte_view(array, tuple(shape), steps, array.dtype, offset * itemsize)


def flat(array: View) -> View:
    """What kernels take: a 1-D array from the first element to the last."""
    if isinstance(array, np.ndarray) and array.flags.forc:
        return array.ravel("K")
    itemsize = array.dtype.itemsize
    return view(array, (extent(array.shape, array.strides, itemsize)[1] // itemsize,), (1,))


def bits(array: View) -> View:
    """A float16 or bfloat16 array viewed as uint16; any other array itself."""
    if array.dtype.itemsize != 2 or array.dtype.kind in "iu":
        return array
    return byte_view(array, array.shape, array.strides, np.dtype(np.uint16))


def components(array: View) -> list[View]:
    """The real and the imaginary parts of a complex array; any other array alone."""
    if array.dtype.kind != "c":
        return [array]
    part = np.finfo(array.dtype).dtype
    return [byte_view(array, array.shape, array.strides, part, at) for at in (0, part.itemsize)]


def reshaped_strides(shape: Shape, strides: Shape, target: Shape) -> Shape | None:
    """The strides that give a layout the shape `target`, in C order; None if none do."""
    if 0 in shape:
        return dense_strides(target)
    axes = [axis for axis in zip(shape, strides, strict=True) if axis[0] != 1]
    result, left, step = [], 1, 1  # `left` elements, `step` apart, remain of the axes taken
    for size in reversed(target):
        while left % size:
            more, stride = axes.pop()
            if left > 1 and stride != left * step:
                return None
            left, step = left * more, step if left > 1 else stride
        result.append(step)
        left, step = left // size, step * size
    return tuple(reversed(result))


def _phantom(array: View) -> np.ndarray:
    """A NumPy array with a device array's layout and address, for questions that read no data."""
    if isinstance(array, np.ndarray):
        return array
    return _at((array.ptr or 1, True), array.shape, array.strides, array.dtype.itemsize, None)


def overlaps(a: View, b: View) -> bool:
    """Whether two arrays share a byte. True too where that is very hard to decide."""
    if isinstance(a, np.ndarray) != isinstance(b, np.ndarray):
        return False
    try:
        return np.shares_memory(_phantom(a), _phantom(b), _OVERLAP_EFFORT)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


@lru_cache(maxsize=1024)
def overlaps_itself(shape: Shape, strides: Shape, itemsize: int) -> bool:
    """Whether two elements of a layout share a byte, as in a broadcast or a sliding window."""
    if 0 in shape:
        return False
    slowest_first = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    part = as_strided(np.empty(1, f"V{itemsize}"), shape, strides).transpose(slowest_first)
    # Two elements first differ along some axis. Shifted alike, one of them has index 0 up to there.
    while part.ndim:
        if overlaps(part[:1], part[1:]):
            return True
        part = part[0, ...]
    return False
