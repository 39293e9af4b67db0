"""Views of NumPy arrays and Numba device arrays alike. Strides and offsets count elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from ctypes import addressof, c_char
from functools import lru_cache
from operator import methodcaller
from types import SimpleNamespace
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import as_strided

Array = Any
Shape = tuple[int, ...]

_UINT16 = np.dtype(np.uint16)
_PLAIN_DTYPES = frozenset(map(np.dtype, "?bhilqBHILQefd"))
_OVERLAP_EFFORT = 10_000  # candidate solutions that NumPy's exact test may try

# A Numba array takes about 10 us to make, and as long again to type at its first launch.
_flat_views: WeakKeyDictionary[Array, tuple[Array, Shape]] = WeakKeyDictionary()


def address(array: Array) -> int:
    """Where the first element lies."""
    if not isinstance(array, np.ndarray):
        return array.device_ctypes_pointer.value or 0
    try:  # This takes a fifth of the time of array.ctypes.data.
        return addressof(c_char.from_buffer(array))  # type: ignore[arg-type]
    except (TypeError, ValueError, BufferError):
        return array.ctypes.data


def alignment(array: Array) -> int:
    """The largest power of two, up to 256, that divides the first element's address."""
    where = address(array) | 256
    return where & -where


@lru_cache(maxsize=1024)
def dense_strides(shape: Shape, order: Shape | None = None, itemsize: int = 1) -> Shape:
    """The strides of a dense array whose axes run from slowest to fastest as in `order`."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def is_contiguous(array: Array, order: Sequence[int] | None = None) -> bool:
    """Whether the array is dense, with its axes from slowest to fastest as in `order`, or C's."""
    if order is None and isinstance(array, np.ndarray):
        return array.flags.c_contiguous
    dense = dense_strides(array.shape, order and tuple(order), array.dtype.itemsize)
    if array.strides == dense or not array.size:
        return True
    return all(n == 1 or a == b for n, a, b in zip(array.shape, array.strides, dense, strict=True))


def memory_order(array: Array) -> Shape:
    """The axes from slowest to fastest. Axes of one element, or broadcast, keep their places."""
    return order_of(array.shape, array.strides)


@lru_cache(maxsize=1024)
def order_of(shape: Shape, strides: Shape) -> Shape:
    """`memory_order`, of a layout."""
    moving = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    ranked = iter(sorted(moving, key=lambda axis: -abs(strides[axis])))
    return tuple(next(ranked) if axis in moving else axis for axis in range(len(shape)))


def element_strides(array: Array) -> Shape:
    """The strides in elements."""
    return _layout(array.shape, array.strides, array.dtype.itemsize)[1]


@lru_cache(maxsize=1024)
def _layout(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, Shape]:
    """How many elements lie from the first to the last, and the strides in elements."""
    steps = tuple(stride // itemsize for stride in strides)
    span = 1 + sum((size - 1) * step for size, step in zip(shape, steps, strict=True))
    return span if math.prod(shape) else 0, steps


def device_view(array: Array, shape: Shape, strides: Shape, dtype: Any, offset: int = 0) -> Array:
    """A device array over `array`'s memory, with `strides` and `offset` in bytes."""
    from numba.cuda.cudadrv import devicearray, driver

    memory = array.gpu_data
    if offset:
        pointer = driver.binding.CUdeviceptr(address(array) + offset)
        size = driver.memory_size_from_info(shape, strides, np.dtype(dtype).itemsize)
        memory = driver.MemoryPointer(memory.context, pointer, size, owner=(memory,))
    return devicearray.DeviceNDArray(shape, strides, dtype, gpu_data=memory)


def view(array: Array, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Array:
    """Any layout over the array's memory, from `offset` past its first element. Not checked."""
    itemsize = array.dtype.itemsize
    shape, steps = tuple(shape), tuple([stride * itemsize for stride in strides])
    if not isinstance(array, np.ndarray):
        return device_view(array, shape, steps, array.dtype, offset * itemsize)
    if not math.prod(shape):
        return np.empty(shape, array.dtype)
    if array.flags.forc:
        return np.ndarray(shape, array.dtype, array, offset * itemsize, steps)
    if type(base := array.base) is np.ndarray and base.flags.forc:  # 10 us less than as_strided
        start = array.ctypes.data - address(base) + offset * itemsize
        result = np.ndarray(shape, array.dtype, base, start, steps)
        result.flags.writeable &= array.flags.writeable
        return result
    # as_strided forgets dtypes that NumPy does not define, such as bfloat16.
    first = as_strided(array.view(f"V{itemsize}"), (2,), (offset * itemsize,))[1:]
    return as_strided(first, shape, steps).view(array.dtype)


def flat(array: Array) -> tuple[Array, Shape]:
    """What kernels read: a 1-D array from the first element to the last, and the strides in it."""
    span, strides = _layout(array.shape, array.strides, array.dtype.itemsize)
    if isinstance(array, np.ndarray):
        whole = array.ravel() if array.flags.c_contiguous else view(array, (span,), (1,))
        return whole, strides
    if strides == (1,):
        return array, strides
    if (found := _flat_views.get(array)) is None:
        found = _flat_views[array] = view(array, (span,), (1,)), strides
    return found


def bits(array: Array) -> Array:
    """A float16 or bfloat16 array viewed as uint16; any other array itself."""
    dtype = array.dtype
    return array.view(_UINT16) if dtype.itemsize == 2 and dtype.kind not in "iu" else array


def flattener(
    cuda: bool, dtype: np.dtype, shape: Shape, strides: Shape
) -> Callable[[Array], Array]:
    """The quickest function that gives `bits(flat(array)[0])` for arrays of one layout."""
    is_half = dtype.itemsize == 2 and dtype.kind not in "iu"
    dense = dense_strides(shape, order_of(shape, strides), dtype.itemsize)
    if (
        is_half
        or cuda
        or any(n > 1 and a != b for n, a, b in zip(shape, strides, dense, strict=True))
    ):
        return lambda array: bits(flat(array)[0])
    return methodcaller("ravel", "K")


def components(array: Array) -> list[Array]:
    """The real and the imaginary parts of a complex array; any other array alone."""
    if array.dtype.kind != "c":
        return [array]
    if isinstance(array, np.ndarray):
        return [array.real, array.imag]
    part = np.finfo(array.dtype).dtype
    return [device_view(array, array.shape, array.strides, part, at) for at in (0, part.itemsize)]


def transpose(array: Array, axes: Sequence[int]) -> Array:
    """`np.transpose`."""
    if isinstance(array, np.ndarray):
        return array.transpose(axes)
    strides = element_strides(array)
    return view(array, [array.shape[axis] for axis in axes], [strides[axis] for axis in axes])


def _phantom(array: Array) -> np.ndarray:
    """A NumPy array with a device array's layout and address, for questions that read no data."""
    if isinstance(array, np.ndarray):
        return array
    layout = {"shape": array.shape, "strides": array.strides, "data": (address(array) or 1, True)}
    interface = {**layout, "typestr": f"|V{array.dtype.itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def broadcast_to(array: Array, shape: Sequence[int]) -> Array:
    """`np.broadcast_to`."""
    if array.shape == tuple(shape):
        return array
    result = np.broadcast_to(_phantom(array), shape)
    return result if isinstance(array, np.ndarray) else view(array, shape, element_strides(result))


def reshape(array: Array, shape: Sequence[int]) -> Array | None:
    """`np.reshape` in C order, or None where that would copy."""
    shape = tuple(shape)
    if -1 in shape:
        missing = array.size // max(-math.prod(shape), 1)
        shape = tuple(missing if size == -1 else size for size in shape)
    if math.prod(shape) != array.size:
        raise ValueError(f"cannot reshape {array.shape} to {shape}")
    if isinstance(array, np.ndarray) and array.flags.c_contiguous:
        return array.reshape(shape)
    strides = reshaped_strides(array.shape, element_strides(array), shape)
    return None if strides is None else view(array, shape, strides)


@lru_cache(maxsize=1024)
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


def overlaps(a: Array, b: Array) -> bool:
    """Whether two arrays share a byte. True too where that is very hard to decide."""
    if isinstance(a, np.ndarray) != isinstance(b, np.ndarray):
        return False
    if not isinstance(a, np.ndarray):
        low, high = sorted((a, b), key=address)
        if min(low.strides + high.strides, default=0) >= 0 and (
            address(low) + low.alloc_size <= address(high)
        ):
            return False
        a, b = _phantom(a), _phantom(b)
    try:
        return np.shares_memory(a, b, _OVERLAP_EFFORT)  # type: ignore[arg-type]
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


def is_readable(array: Array) -> bool:
    """Whether kernels can index the array: native, aligned, and with no negative stride."""
    dtype = array.dtype
    if not _has_plain_layout(array.strides, dtype):
        return False
    if isinstance(array, np.ndarray):
        return array.flags.aligned
    return not address(array) % dtype.itemsize


def is_plain(array: np.ndarray) -> bool:
    """A quick test for the usual NumPy array, which `is_readable` and holds numbers."""
    flags = array.flags
    return (
        array.dtype in _PLAIN_DTYPES
        and flags.aligned
        and flags.num >= 0
        and (flags.forc or _has_plain_layout(array.strides, array.dtype))
    )


def silenced(array: Array) -> Array:
    """A read-only view of what `np.broadcast_arrays` made, which warns when asked if it is one."""
    if isinstance(array, np.ndarray) and array.flags.num < 0:  # NumPy marks it in the sign bit.
        (array := array.view()).flags.writeable = False
    return array


@lru_cache(maxsize=1024)
def _has_plain_layout(strides: Shape, dtype: np.dtype) -> bool:
    return dtype.isnative and all(s >= 0 and not s % dtype.itemsize for s in strides)
