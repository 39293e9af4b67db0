"""Other libraries' arrays, seen as NumPy or Numba arrays without a copy."""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

import numpy as np

_DLPACK_CUDA = (2, 13)  # Device memory and managed memory.


class DeviceView:
    """Where an array lies on the GPU.

    Numba's launcher takes it as it does its own arrays, and it is 20 times cheaper to make.
    """

    __slots__ = ("dtype", "owner", "ptr", "readonly", "shape", "size", "stream", "strides")
    __cuda_memory__ = True

    def __init__(
        self,
        ptr: int,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        dtype: np.dtype[Any],
        owner: Any,
        readonly: bool = False,
        stream: int = 0,
    ) -> None:
        self.ptr, self.shape, self.dtype, self.owner = ptr, shape, dtype, owner
        self.strides = _dense_strides(shape, dtype.itemsize) if strides is None else strides
        self.size, self.readonly = math.prod(shape), readonly
        self.stream = stream  # The handle of the stream on which the data is ready.

    @property
    def _strided_memory_view_shim(self) -> DeviceView:
        return self

    _layout = _strided_memory_view_shim

    @property
    def strides_in_bytes(self) -> tuple[int, ...]:
        return self.strides

    is_contiguous_c = is_contiguous_f = True  # Numba asks only about arrays of no dimensions.

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        interface = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str}
        data = self.ptr, self.readonly
        return interface | {"descr": self.dtype.descr, "data": data, "version": 3}

    def to_numba(self, record: bool = False) -> Any:
        """The same memory as a Numba device array."""
        from ._backends.package import cuda

        if cuda.__name__ != "numba.cuda":
            return cuda.as_cuda_array(self)
        from numba.cuda.cudadrv import devicearray, driver

        low, high = extent(self.shape, self.strides, self.dtype.itemsize)
        pointer = driver.binding.CUdeviceptr(self.ptr)
        memory = driver.MemoryPointer(cuda.current_context(), pointer, high - low, owner=self)
        if record:
            return devicearray.DeviceRecord(self.dtype, gpu_data=memory)
        return devicearray.DeviceNDArray(self.shape, self.strides, self.dtype, gpu_data=memory)


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(maxsize=1024)
def layout(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> str:
    """Numba's name for a memory layout: "C", "F", or "A" for any other."""
    for name, order in (("C", -1), ("F", 1)):
        step = itemsize
        for size, stride in zip(shape[::order], strides[::order], strict=True):
            if size > 1 and stride != step and 0 not in shape:
                break
            step *= size
        else:
            return name
    return "A"


def extent(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> tuple[int, int]:
    """The range of bytes that an array covers, counted from its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + itemsize


def is_numba_array(value: Any) -> bool:
    """Whether `value` is one of numba-cuda's own device arrays or records."""
    kind = type(value)
    return hasattr(kind, "_strided_memory_view_shim") and any(
        base.__module__.startswith("numba.cuda") for base in kind.__mro__
    )


def view_of(value: Any) -> np.ndarray[Any, Any] | DeviceView | None:
    """The memory behind `value`, or None if it is no array. Reads its interface once."""
    kind = type(value)
    if isinstance(value, np.ndarray | DeviceView):
        return value
    if isinstance(value, np.void) and value.dtype.names:
        return np.asarray(value)
    if is_numba_array(value):
        pointer = value.device_ctypes_pointer.value or 0
        return DeviceView(pointer, value.shape, value.strides, value.dtype, value)
    if isinstance(value, type | np.generic):
        return None
    if kind.__module__.startswith("numba.cuda.simulator"):
        return getattr(value, "_ary", None)
    if getattr(value, "requires_grad", False) is True:
        raise TypeError(
            "this tensor requires grad, and a Numba kernel would cut it from the graph; "
            "pass tensor.detach(), or make the call inside a torch.autograd.Function"
        )
    if (interface := getattr(value, "__cuda_array_interface__", None)) is not None:
        return _from_interface(value, interface)
    if hasattr(kind, "__dlpack__"):
        return _from_dlpack(value)
    return None


def bfloat16() -> np.dtype[Any]:
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError("bfloat16 arrays need ml_dtypes: pip install ml_dtypes") from None
    return np.dtype(ml_dtypes.bfloat16)


def _is_bfloat16(value: Any) -> bool:
    return str(getattr(value, "dtype", "")).endswith("bfloat16")


def _from_interface(value: Any, interface: dict[str, Any]) -> DeviceView:
    if interface.get("mask") is not None:
        raise TypeError("masked device arrays are not supported; pass the data without its mask")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":
        dtype = bfloat16() if _is_bfloat16(value) else np.dtype(interface.get("descr", dtype))
    pointer, readonly = interface["data"]
    strides = interface.get("strides")
    stream = interface.get("stream") or _framework_stream(value)
    shape = tuple(interface["shape"])
    return DeviceView(pointer, shape, strides and tuple(strides), dtype, value, readonly, stream)


def _from_dlpack(value: Any) -> np.ndarray[Any, Any] | DeviceView:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and value.is_cpu:  # 5 us less than DLPack.
        if value.dtype is torch.bfloat16:
            return value.view(torch.int16).numpy().view(bfloat16())
        return value.numpy()
    if value.__dlpack_device__()[0] not in _DLPACK_CUDA:
        return np.from_dlpack(value)
    from cuda.core.utils import StridedMemoryView

    # The producer orders its work before stream 1, which is DLPack's name for the default stream.
    view = StridedMemoryView.from_dlpack(value, stream_ptr=1)
    strides = view.strides and tuple(step * view.dtype.itemsize for step in view.strides)
    return DeviceView(view.ptr, view.shape, strides, view.dtype, (view, value), view.readonly, 1)


def _framework_stream(value: Any) -> int:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor) and value.is_cuda:
        return torch.cuda.current_stream(value.device).cuda_stream
    cupy = sys.modules.get("cupy")
    if cupy and isinstance(value, cupy.ndarray):
        return cupy.cuda.get_current_stream().ptr
    return 0


def as_array(value: Any) -> Any:
    """Return `value` as a NumPy array or a Numba device array that shares its memory.

    Takes anything with the CUDA array interface or DLPack. Work that is queued on the array is
    not waited for: launch on `stream_of(value)`.
    """
    if isinstance(value, np.ndarray) or is_numba_array(value):
        return value
    view = view_of(value)
    if view is None:
        raise TypeError(
            f"expected an array (NumPy, Numba, or anything with the CUDA array interface or "
            f"DLPack), not a {type(value).__name__}"
        )
    return view.to_numba() if isinstance(view, DeviceView) else view


def stream_of(value: Any) -> Any:
    """Return the stream that the library owning `value` works on, as a Numba stream, or 0."""
    if isinstance(value, np.ndarray) or is_numba_array(value):
        return 0
    handle = _framework_stream(value)
    if not handle and not hasattr(value, "is_cuda"):
        handle = getattr(value, "__cuda_array_interface__", {}).get("stream", 0)
    if not handle:
        return 0
    from ._backends.package import cuda

    return cuda.external_stream(handle)
