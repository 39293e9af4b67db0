"""Memory for the values that pass between steps.

Each thread keeps one block for all plans. Fresh memory would cost a page fault for every 4 KiB on
the host, and a call to the driver on the GPU.
"""

from __future__ import annotations

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._operands import empty, workspace
from .._operands.views import Array, Shape, dense_strides, device_view

ALIGNMENT = 256
LARGEST_KEPT = 64 << 20  # bytes, on the host: larger blocks go back to the system after each call

_BYTE = np.dtype(np.uint8)
_local = threading.local()


def padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def block(cuda: bool, stream: Any, nbytes: int, pool: str) -> Array:
    """At least `nbytes` of uninitialised bytes: this thread's until its next call for `pool`."""
    if cuda:
        return workspace(stream, (max(nbytes, 1), _BYTE), pool=pool)[0]
    if nbytes > LARGEST_KEPT:
        return empty((nbytes,), _BYTE)
    kept = vars(_local).get(pool)
    if kept is None or kept.size < nbytes:
        kept = vars(_local)[pool] = empty((1 << max(nbytes - 1, 1 << 15).bit_length(),), _BYTE)
    return kept


def carved(memory: Array, start: int, shape: Shape, strides: Shape, dtype: np.dtype) -> Array:
    """An array at byte `start` of a block. `strides` count elements."""
    steps = tuple([stride * dtype.itemsize for stride in strides])
    start = start if math.prod(shape) else 0
    if isinstance(memory, np.ndarray):
        return np.ndarray(shape, dtype, memory, start, steps)
    return device_view(memory, shape, steps, dtype, start)


def temporaries(cuda: bool, stream: Any, wanted: Sequence[tuple[Shape, np.dtype]]) -> list[Array]:
    """Dense arrays for use within one step."""
    sizes = [padded(math.prod(shape) * dtype.itemsize) for shape, dtype in wanted]
    memory = block(cuda, stream, sum(sizes), "unfused")
    return [
        carved(memory, sum(sizes[:number]), shape, dense_strides(shape), dtype)
        for number, (shape, dtype) in enumerate(wanted)
    ]


def pack(lifetimes: Sequence[tuple[int, int, int]]) -> tuple[list[int], int]:
    """Where in one block to put buffers of (bytes, first use, last use), and the block's size.

    Each takes the lowest gap that is free while it lives, so that the caches see few addresses.
    """
    starts: list[int] = []
    alive: list[tuple[int, int, int]] = []  # start, end, last use
    total = 0
    for nbytes, first, last in lifetimes:
        alive = sorted(each for each in alive if each[2] >= first)
        start, size = 0, padded(nbytes)
        for taken, end, _ in alive:
            if start + size <= taken:
                break
            start = max(start, end)
        starts.append(start)
        alive.append((start, start + size, last))
        total = max(total, start + size)
    return starts, total
