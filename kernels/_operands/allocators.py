"""Each library's arrays: taking them in, and making results of the same kind."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import numpy as np

from nbtune.library import DeviceView, Layout, address, dense_strides, view_of

from .tensors import refuse_tracing
from .views import Array, View, byte_view, element_strides

# Takes a stream's handle and the caller's own name for it. Gives a new array, and its address.
Maker = Callable[[int, object], tuple[Array, int]]
Allocator = Callable[[Layout], Maker]

_BYTE = np.dtype(np.uint8)
_CACHE_LINE = 64
_HUGE_PAGE = 2 << 20
_ALIGNED_FROM = 16 << 10  # bytes; below this, aligning takes longer than it saves


@cache
def pool() -> ModuleType:
    from . import pool

    return pool


def _is_from(library: str, name: str, value: object) -> bool:
    return bool(module := sys.modules.get(library)) and isinstance(value, getattr(module, name))


is_tensor = partial(_is_from, "torch", "Tensor")


def has_memory(value: object) -> bool:
    """Whether `value` exposes memory of its own, unlike a list or a number."""
    return hasattr(type(value), "__dlpack__") or hasattr(value, "__cuda_array_interface__")


def take(name: str, value: Array) -> View:
    """An argument as a NumPy array or a `DeviceView`. Only lists and numbers are copied."""
    try:
        view = view_of(value)
        if type(view) is DeviceView:
            return view
        array = np.asarray(value if view is None else view)
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{name}: {error}") from error
    if "numpy.ma" in sys.modules and isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array; pass {name}.filled(...) instead")
    if array.flags.num < 0:  # From `np.broadcast_arrays`: it warns when asked if it is writable.
        (array := array.view()).flags.writeable = False
    return array


def note_writing(name: str, out: Array) -> None:
    """Let autograd notice, as with PyTorch's own `out=`, if it had saved the old contents."""
    if (is_one := _are_tensors.get(type(out))) is None:
        if not has_memory(out):
            raise TypeError(f"{name} must be an array, not {type(out).__name__}")
        is_one = _are_tensors[type(out)] = is_tensor(out)
    if is_one:
        (torch := sys.modules["torch"]).autograd.graph.increment_version(out)
        if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
            refuse_tracing()


_are_tensors: dict[type, bool] = {}


def host_maker(layout: Layout) -> Callable[[], np.ndarray]:
    """What makes uninitialised arrays of a dense layout, which are quick to write at first."""
    shape, dtype, strides = layout.shape, layout.dtype, layout.strides
    size = layout.size * dtype.itemsize
    if size < _ALIGNED_FROM:
        if strides == dense_strides(shape, None, dtype.itemsize):
            return partial(np.empty, shape, dtype)
        return partial(np.ndarray, shape, dtype, None, 0, strides)  # type: ignore[arg-type]
    # NumPy asks for huge pages from 4 MiB, and gets them only for whole, aligned ones: each saves
    # 511 page faults. The padding before the array is never touched, so it takes no memory.
    boundary = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else _CACHE_LINE
    padded = (math.ceil(size / boundary) + 1) * boundary

    def make() -> np.ndarray:
        room = np.empty(padded, _BYTE)
        return np.ndarray(shape, dtype, room, -address(room) % boundary, strides)

    return make


def allocator_of(first: Array) -> Allocator:
    """The allocator of a device array's own library. Numba's, and all others, use the pool."""
    if is_tensor(first):
        return _tensor_maker
    return _cupy_maker if _is_from("cupy", "ndarray", first) else pool_maker


def pool_maker(layout: Layout) -> Maker:
    return pool().array_maker(layout)


def _tensor_maker(layout: Layout) -> Maker:
    torch, steps = sys.modules["torch"], element_strides(layout)
    dtype, device = getattr(torch, layout.dtype.name), torch.device("cuda", layout.device)
    empty = partial(torch.empty_strided, layout.shape, steps, dtype=dtype, device=device)
    return lambda handle, stream: (tensor := empty(), tensor.data_ptr())


def _cupy_maker(layout: Layout) -> Maker:
    cupy, nbytes = sys.modules["cupy"], layout.size * layout.dtype.itemsize

    def make(handle: int, stream: object) -> tuple[Array, int]:
        with cupy.cuda.Device(layout.device):
            memory = cupy.cuda.alloc(nbytes)
            return cupy.ndarray(layout.shape, layout.dtype, memory, layout.strides), memory.ptr

    return make


def _namespace(first: Array) -> Any:
    """The array API's namespace of a library such as JAX, whose allocator we cannot use."""
    is_known = isinstance(first, np.ndarray | np.generic) or allocator_of(first) is not pool_maker
    has_one = not is_known and hasattr(first, "__array_namespace__")
    return first.__array_namespace__() if has_one else None


def host_result(first: Array, result: np.ndarray) -> Array:
    """`result` as an array of `first`'s library, sharing its memory where that library can."""
    is_bfloat16 = result.dtype.kind == "V"  # Neither DLPack nor PyTorch reads NumPy's.
    if is_tensor(first):
        torch = sys.modules["torch"]
        if is_bfloat16:
            return torch.from_numpy(result.view(np.int16)).view(torch.bfloat16)
        return torch.from_numpy(result)
    if namespace := _namespace(first):
        return (namespace.asarray if is_bfloat16 else namespace.from_dlpack)(result)
    return result if result.ndim else result[()]


def exporter_for(first: Array) -> Callable[[Array], Array] | None:
    """What turns a finished array from the pool into one of `first`'s library, if it has to."""
    if (namespace := _namespace(first)) is None:
        return None
    from cuda.core.utils import StridedMemoryView

    def export(array: Array) -> Array:
        view, dtype = take("the result", array), array.dtype
        if dtype.kind == "V":  # The CUDA array interface has no bfloat16.
            view = byte_view(view, view.shape, view.strides, np.dtype(np.uint16))
        # Through DLPack the library keeps the memory alive. JAX does not through the interface.
        memory = StridedMemoryView.from_cuda_array_interface(view, stream_ptr=-1)
        result = namespace.from_dlpack(memory)
        return result.view(dtype) if dtype.kind == "V" else result

    return export
