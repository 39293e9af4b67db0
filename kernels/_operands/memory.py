"""Fresh memory: results, and scratch space on the device."""

from __future__ import annotations

import math
import threading
from functools import lru_cache
from typing import Any

import numpy as np

from .views import Array, Shape, address, dense_strides, device_view

_BYTE = np.dtype(np.uint8)
_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_ALIGNED_FROM = 16 << 10  # bytes; below this, aligning takes longer than it saves
_DEVICE_ALIGNMENT = 256

_local = threading.local()


def empty(shape: Shape, dtype: np.dtype, order: Shape | None = None) -> np.ndarray:
    """An uninitialised host array, dense in `order`, that is quick to write for the first time."""
    padded, boundary, strides = _allocation(shape, dtype, order)
    if not boundary:
        return np.empty(shape, dtype)
    room = np.empty(padded, _BYTE)
    return np.ndarray(shape, dtype, room, -address(room) % boundary, strides)


@lru_cache(maxsize=1024)
def _allocation(shape: Shape, dtype: np.dtype, order: Shape | None) -> tuple[int, int, Shape]:
    """The bytes to ask for, the boundary to start on (0 for any), and the strides."""
    size = math.prod(shape) * dtype.itemsize
    if size < _ALIGNED_FROM and order is None:
        return size, 0, ()
    # NumPy asks for huge pages from 4 MiB, and gets them only for whole, aligned ones: each saves
    # 511 page faults. The padding before the array is never touched, so it takes no memory.
    boundary = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else _CACHE_LINE
    padded = -(-size // boundary) * boundary + boundary
    return padded, boundary, dense_strides(shape, order, dtype.itemsize)


def device_empty(shape: Shape, dtype: np.dtype, order: Shape | None, stream: Any) -> Array:
    """An uninitialised Numba device array, dense in `order`."""
    from numba import cuda

    return cuda.device_array(shape, dtype, dense_strides(shape, order, dtype.itemsize), "C", stream)


def handle_of(stream: Any) -> int:
    """The driver's handle of a Numba stream; 0 for the default stream."""
    return int(stream) if stream else 0


def _was_reset(array: Array) -> bool:
    """Whether a reset of its context took an array's memory away."""
    try:
        return not array.gpu_data.size
    except ReferenceError:
        return True


def workspace(stream: Any, *requests: tuple[int, Any], pool: str = "") -> list[Array]:
    """Flat, uninitialised device arrays, one for each (count, dtype), for work on `stream`.

    They are this thread's until its next call for that stream and `pool`, which reuses the memory.
    """
    from numba import cuda

    key = cuda.current_context().device.id, handle_of(stream), pool
    buffers, views = vars(_local).setdefault("workspaces", {}).setdefault(key, ([], {}))
    if buffers and _was_reset(buffers[-1]):
        buffers.clear()
        views.clear()
    if requests not in views:
        sizes = [count * np.dtype(dtype).itemsize for count, dtype in requests]
        sizes = [-(-size // _DEVICE_ALIGNMENT) * _DEVICE_ALIGNMENT for size in sizes]
        if not buffers or buffers[-1].size < sum(sizes):
            # Outgrown buffers stay, since a captured graph may refer to them. They add up to less.
            buffers.append(cuda.device_array(1 << max(sum(sizes), 1024).bit_length(), np.uint8))
        if len(views) > 256:
            views.clear()
        views[requests] = [
            device_view(buffers[-1], (count,), (np.dtype(kind).itemsize,), kind, sum(sizes[:i]))
            for i, (count, kind) in enumerate(requests)
        ]
    return list(views[requests])
