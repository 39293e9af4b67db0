"""Other libraries' arrays: taking them in, and giving results back in kind."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

import nbtune

from .views import Array, Shape, dense_strides

_DLPACK_HOST = 1


def is_torch(value: Any) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def is_cupy(value: Any) -> bool:
    return "cupy" in sys.modules and isinstance(value, sys.modules["cupy"].ndarray)


def is_array(value: Any) -> bool:
    """Whether `value` exposes memory of its own, unlike a list or a number."""
    return hasattr(type(value), "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def _is_host_bfloat16(value: Any) -> bool:
    """Whether it is an array like JAX's, which NumPy reads through `__array__` but not DLPack."""
    dtype = getattr(value, "dtype", None)
    return (
        isinstance(dtype, np.dtype)
        and dtype.kind == "V"
        and hasattr(value, "__dlpack_device__")
        and value.__dlpack_device__()[0] == _DLPACK_HOST
    )


def take(name: str, value: Any) -> Array:
    """An argument as a NumPy or Numba array of numbers. Only array-likes are copied."""
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass {name}.filled(...) instead")
    try:
        foreign = not isinstance(value, np.ndarray) and is_array(value)
        foreign = foreign and not _is_host_bfloat16(value)
        array = nbtune.as_array(value) if foreign else np.asarray(value)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name}: {error}") from error
    check_numeric(name, array)
    return array


def check_numeric(name: str, array: Array) -> None:
    if array.dtype.kind not in "fiubc" and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} must be an array of numbers, not of dtype {array.dtype}")


def is_writable(value: Any, array: Array) -> bool:
    """Whether `value`, which `take` saw as `array`, may be written."""
    if isinstance(array, np.ndarray):
        return array.flags.writeable
    interface = None if value is array else getattr(value, "__cuda_array_interface__", None)
    return not (interface and interface["data"][1])


def note_writing(value: Any) -> None:
    """Let autograd notice, as with PyTorch's own `out=`, if it had saved the old contents."""
    if is_torch(value):
        sys.modules["torch"].autograd.graph.increment_version(value)


def has_stream(value: Any) -> bool:
    """Whether work on a device array may be queued, if only on the default stream."""
    if is_torch(value) or is_cupy(value):
        return True
    interface = getattr(value, "__cuda_array_interface__", None)
    return not interface or bool(interface.get("stream"))


def device_index(value: Any) -> int | None:
    """The GPU that a PyTorch or CuPy array is on."""
    return value.device.index if is_torch(value) else value.device.id if is_cupy(value) else None


def allocate_like(first: Any, shape: Shape, dtype: np.dtype, order: Shape | None) -> Any:
    """A device array from the allocator of `first`'s library; None if that is not known."""
    if is_torch(first):
        kind = getattr(sys.modules["torch"], dtype.name)
        return first.new_empty_strided(shape, dense_strides(shape, order), dtype=kind)
    if is_cupy(first):
        axes = range(len(shape)) if order is None else order
        dense = sys.modules["cupy"].empty([shape[axis] for axis in axes], dtype)
        return dense.transpose([axes.index(axis) for axis in range(len(shape))])
    return None


def give_back(first: Any, result: Array) -> Any:
    """`result` as an array of `first`'s library, sharing its memory where that library can."""
    if is_torch(first):
        torch = sys.modules["torch"]
        if result.dtype.kind == "V":
            return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(result)
    on_host = isinstance(result, np.ndarray)
    if isinstance(first, np.ndarray | np.generic) or not hasattr(first, "__array_namespace__"):
        return result if result.ndim or not on_host else result[()]
    namespace = first.__array_namespace__()
    if on_host:  # DLPack has no room for NumPy's bfloat16.
        return (namespace.asarray if result.dtype.kind == "V" else namespace.from_dlpack)(result)
    from cuda.core.utils import StridedMemoryView
    from numba import cuda

    # The library cannot be told to wait for our stream. Through DLPack it keeps the memory alive,
    # which JAX does not through the CUDA array interface.
    (result.stream or cuda.default_stream()).synchronize()
    return namespace.from_dlpack(StridedMemoryView.from_cuda_array_interface(result, stream_ptr=-1))
