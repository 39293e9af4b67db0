"""Streams and copies on CUDA. Imported only when a call runs there."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import cuda

import nbtune

from .._expr import apply, conversion
from . import frameworks
from .memory import device_empty, empty, handle_of
from .views import (
    Array,
    Shape,
    address,
    bits,
    dense_strides,
    device_view,
    flat,
    memory_order,
    view,
)

_BLOCK = 256
_MOST_BLOCKS = 8192


def as_stream(stream: Any) -> Any:
    """A Numba, PyTorch, CuPy or cuda.core stream, or a raw handle, as a Numba stream or 0."""
    if isinstance(stream, cuda.cudadrv.driver.Stream):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        protocol = stream.__cuda_stream__
        handle = int((protocol() if callable(protocol) else protocol)[1])
    else:
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int | np.integer) or isinstance(handle, bool) or handle < 0:
        raise TypeError(
            f"stream must be a Numba, PyTorch or CuPy stream or an integer handle, not {stream!r}"
        )
    return cuda.external_stream(int(handle)) if handle else 0


def choose_stream(stream: Any, foreign: dict[str, Any]) -> Any:
    """The stream to launch on, made to wait for those that other libraries' arrays are made on."""
    chosen = None if stream is None else as_stream(stream)
    for name, value in foreign.items():
        index = frameworks.device_index(value)
        if index is not None and index != (current := cuda.current_context().device.id):
            raise ValueError(
                f"{name} is on GPU {index}, but the current one is {current}; "
                f"make the call inside `with numba.cuda.gpus[{index}]:`"
            )
        producer = nbtune.stream_of(value)
        if chosen is None:
            chosen = producer
        elif handle_of(producer) != handle_of(chosen) and frameworks.has_stream(value):
            ready = cuda.event(timing=False)
            ready.record(producer)
            ready.wait(chosen)
    return chosen or 0


def upload(array: np.ndarray, stream: Any) -> Array:
    """A host array on the device, with its order of axes. Broadcast axes are sent once."""
    if not array.size:
        return device_empty(array.shape, array.dtype, None, stream)
    core = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    order = memory_order(core)
    dense = np.ascontiguousarray(core.transpose(order)).reshape(-1).view(np.uint8)
    strides = dense_strides(core.shape, order, core.itemsize)
    sizes = zip(strides, core.shape, array.shape, strict=True)
    strides = tuple(stride if sent == size else 0 for stride, sent, size in sizes)
    return device_view(cuda.to_device(dense, stream), array.shape, strides, array.dtype)


def download(array: Array, stream: Any) -> np.ndarray:
    """A dense device array on the host, once `stream` has finished."""
    result = empty(array.shape, array.dtype, memory_order(array))
    if array.size:
        flat(array)[0].view(np.uint8).copy_to_host(flat(result)[0].view(np.uint8), stream)
        if stream:
            stream.synchronize()
    return result


@nbtune.specialize
@cuda.jit
def _copy(
    source: Array,
    target: Array,
    count: int,
    shape: Shape,
    reading: Shape,
    writing: Shape,
    CAST: nbtune.constexpr,
) -> None:
    """The axes run from fastest to slowest. Each set of strides ends with an offset."""
    for number in range(cuda.grid(1), count, cuda.gridsize(1)):
        rest, read, write = np.uint64(number), reading[-1], writing[-1]
        for axis in range(len(shape)):
            size = np.uint64(shape[axis])
            index: Any = np.int64(rest % size)
            rest = rest // size
            read += index * reading[axis]
            write += index * writing[axis]
        target[write] = apply(CAST, source[read])


def _launch_copy(source: Array, target: Array, stream: Any) -> None:
    """Copy and cast between native, aligned arrays with any strides."""
    axes = [axis for axis in memory_order(target)[::-1] if target.shape[axis] > 1]
    padding = -len(axes) % 4 if axes else 4  # so that ranks share compiled code
    shape = (*(target.shape[axis] for axis in axes), *[1] * padding)

    def walk(array: Array) -> tuple[Array, Shape]:
        strides = [array.strides[axis] // array.dtype.itemsize for axis in axes] + [0] * padding
        reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
        below = -sum(reach for reach in reaches if reach < 0)
        return bits(view(array, (1 + sum(map(abs, reaches)),), (1,), -below)), (*strides, below)

    (reads, reading), (writes, writing), count = walk(source), walk(target), math.prod(shape)
    blocks, cast = (
        min(nbtune.cdiv(count, _BLOCK), _MOST_BLOCKS),
        conversion(source.dtype, target.dtype),
    )
    _copy[blocks, _BLOCK, stream](reads, writes, count, shape, reading, writing, cast)


def _copy_bytes(source: Array, target: Array, stream: Any) -> None:
    """Copy between arrays of one type, whatever their alignments and byte orders."""
    itemsize = source.dtype.itemsize
    scalar = itemsize // 2 if source.dtype.kind == "c" else itemsize
    swapped = source.dtype.isnative != target.dtype.isnative
    places = address(source), address(target), *source.strides, *target.strides
    word = 1 if swapped else math.gcd(scalar, *places)

    def words(array: Array, step: int) -> Array:
        shape = (*array.shape, itemsize // scalar, scalar // word)
        offset = scalar - 1 if step < 0 else 0
        return device_view(array, shape, (*array.strides, scalar, step), f"u{word}", offset)

    _launch_copy(words(source, -1 if swapped else word), words(target, word), stream)


def copy(source: Array, target: Array, stream: Any) -> None:
    """`target[...] = source`, for device arrays of one shape.

    To change dtype, both must be readable by kernels.
    """
    if not source.size:
        return
    if source.dtype.name == target.dtype.name:
        _copy_bytes(source, target, stream)
    else:
        _launch_copy(source, target, stream)
