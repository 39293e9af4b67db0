"""Any library's arrays, seen without a copy: as NumPy's on the host, as `DeviceView` on a GPU."""

from __future__ import annotations

import ctypes
import functools
import itertools
import math
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import _numba_cuda
from ._gpu import LEGACY_STREAM, borrow, device_holding, numba_cuda, on_device, stream_handle

Shape = tuple[int, ...]

WIDEST_ACCESS = 16  # bytes. No CUDA load or store asks for more alignment.
_DLPACK_CUDA = (2, 13)  # Device memory and managed memory.
_numbers = itertools.count()


class Layout:
    """All that there is to know of an array but for its address. Get one from `Layout.of`.

    Attributes:
        shape, strides, dtype, size, ndim: As NumPy has them.
        device: The ordinal of its GPU, or None on the host.
        misalignment: On a GPU, its address modulo 16. On the host, 1 if it is not aligned, else 0.
        order: Numba's name for the strides: "C", "F", or "A" for any other.
        number: No other layout has this one, so it is a quick key.
    """

    __slots__ = (
        *("shape", "strides", "dtype", "device", "readonly", "misalignment"),
        *("size", "ndim", "order", "number", "type_key"),
    )  # fmt: skip

    def __init__(
        self,
        shape: Shape,
        strides: Shape,
        dtype: np.dtype[Any],
        device: int | None = None,
        readonly: bool = False,
        misalignment: int = 0,
    ) -> None:
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self.device, self.readonly, self.misalignment = device, readonly, misalignment
        self.size, self.ndim = math.prod(shape), len(shape)
        self.order, self.number = order_name(shape, strides, dtype.itemsize), next(_numbers)
        self.type_key = dtype, self.ndim, self.order, readonly, device

    @staticmethod
    def of(view: View) -> Layout:
        """The layout of a NumPy array or a `DeviceView`."""
        if isinstance(view, DeviceView):
            return view.layout
        readonly, misalignment = not view.flags.writeable, int(not view.flags.aligned)
        return _layout(view.shape, view.strides, view.dtype, None, readonly, misalignment)

    @property
    def is_aligned(self) -> bool:
        """Whether its address is a multiple of its elements' size."""
        return not self.misalignment % min(self.dtype.itemsize, WIDEST_ACCESS)

    def __repr__(self) -> str:
        place = "the host" if self.device is None else f"GPU {self.device}"
        return f"<Layout {self.dtype}{list(self.shape)}, strides {self.strides}, on {place}>"


_layout = functools.lru_cache(maxsize=8192)(Layout)


class DeviceView:
    """An array on a GPU: its `layout`, its address `ptr`, and an `owner` that keeps it alive.

    `stream` is the one that its library works on, or None if no work can be pending. Every kernel
    takes one in place of an array, and it is 20 times cheaper to make than Numba's.
    """

    __slots__ = ("layout", "owner", "ptr", "stream")
    __cuda_memory__ = True

    def __init__(
        self,
        ptr: int,
        shape: Sequence[int],
        strides: Sequence[int] | None,
        dtype: np.dtype[Any],
        owner: Any,
        readonly: bool = False,
        stream: int | None = None,
        device: int | None = None,
    ) -> None:
        shape = tuple(shape)
        strides = dense_strides(shape, None, dtype.itemsize) if strides is None else tuple(strides)
        device = device_holding(ptr) if device is None else device
        self.layout = _layout(shape, strides, dtype, device, readonly, ptr % WIDEST_ACCESS)
        self.ptr, self.owner, self.stream = ptr, owner, stream

    @staticmethod
    def at(ptr: int, layout: Layout, owner: Any, stream: int | None = None) -> DeviceView:
        """The view with a known layout."""
        view = _new(DeviceView)
        view.layout, view.ptr, view.owner, view.stream = layout, ptr, owner, stream
        return view

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.layout.dtype

    @property
    def size(self) -> int:
        return self.layout.size

    @property
    def ndim(self) -> int:
        return self.layout.ndim

    @property
    def readonly(self) -> bool:
        return self.layout.readonly

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        interface = {"shape": self.shape, "strides": self.strides, "typestr": self.dtype.str}
        data = self.ptr, self.readonly
        return interface | {"descr": self.dtype.descr, "data": data, "version": 3}

    def to_numba(self, record: bool = False) -> Any:
        """The same memory as a Numba device array."""
        cuda = numba_cuda()
        if cuda.__name__ != "numba.cuda":
            return cuda.as_cuda_array(self)
        low, high = extent(self.shape, self.strides, self.dtype.itemsize)
        return _numba_cuda.device_array(self.ptr, high - low, self.layout, self, record)


View = np.ndarray[Any, Any] | DeviceView
_new = object.__new__


@functools.lru_cache(maxsize=1024)
def dense_strides(shape: Shape, order: Shape | None = None, itemsize: int = 1) -> Shape:
    """The strides of a dense array whose axes run from slowest to fastest as in `order`, or C's."""
    strides = [0] * len(shape)
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = itemsize
        itemsize *= max(shape[axis], 1)
    return tuple(strides)


def order_name(shape: Shape, strides: Shape, itemsize: int) -> str:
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


def is_inexact(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "fc" or dtype.name == "bfloat16"


def extent(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The range of bytes that an array covers, counted from its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + itemsize


def address(view: View) -> int:
    """Where an array's first element lies."""
    return view.ptr if isinstance(view, DeviceView) else view.ctypes.data


def bfloat16() -> np.dtype[Any]:
    try:
        import ml_dtypes
    except ImportError:
        raise TypeError("bfloat16 arrays need ml_dtypes: pip install ml_dtypes") from None
    return np.dtype(ml_dtypes.bfloat16)


def is_numba_array(value: object) -> bool:
    """Whether `value` is one of numba-cuda's own device arrays or records."""
    return _readers[type(value)] is _from_numba


def view_of(value: Any) -> View | None:
    """The memory behind an array, as a NumPy array or a `DeviceView`. None for anything else.

    Takes NumPy's, Numba's, PyTorch's and CuPy's arrays, and any with DLPack or the CUDA array
    interface. Raises `TypeError` for a tensor whose memory does not hold all that it means.
    """
    return _readers[type(value)](value)


class _Readers(dict[type, Callable[[Any], View | None]]):
    """How to view each type of value. The interfaces take ten times as long as attributes."""

    def __missing__(self, kind: type) -> Callable[[Any], View | None]:
        torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
        reader: Callable[[Any], View | None] = _from_protocols
        if issubclass(kind, np.ndarray | DeviceView):
            reader = lambda value: value  # noqa: E731
        elif issubclass(kind, np.void):
            reader = lambda value: np.asarray(value) if value.dtype.names else None  # noqa: E731
        elif issubclass(kind, type | np.generic):
            reader = lambda value: None  # noqa: E731
        elif _numba_cuda.is_device_array_type(kind):
            reader = _from_numba
        elif kind.__module__.startswith("numba.cuda.simulator"):
            reader = _numba_cuda.simulated_contents
        elif torch and issubclass(kind, torch.Tensor):
            reader = _no_memory if kind.__module__.startswith("torch._subclasses") else _from_tensor
        elif cupy and issubclass(kind, cupy.ndarray):
            reader = _from_cupy
        if len(self) >= 1024:
            self.clear()
        self[kind] = reader
        return reader


_readers = _Readers()


def _from_numba(array: Any) -> DeviceView:
    """The view is kept on the array, whose layout never changes. It owns the memory alone."""
    try:
        return array._nbtune_view
    except AttributeError:
        memory = array.gpu_data
        device = memory.context.device.id if array.size else None
        ptr = array.device_ctypes_pointer.value or 0
        view = DeviceView(ptr, array.shape, array.strides, array.dtype, memory, device=device)
        array._nbtune_view = view
        return view


def _from_cupy(array: Any) -> DeviceView:
    memory, cuda = array.data, sys.modules["cupy"].cuda
    ptr, device = memory.ptr, memory.device_id
    layout = _layout(array.shape, array.strides, array.dtype, device, False, ptr % WIDEST_ACCESS)
    stream = cuda.get_current_stream(device).ptr
    return DeviceView.at(ptr, layout, array, stream if stream > 1 else LEGACY_STREAM)


def _no_memory(tensor: Any) -> View:
    raise TypeError(
        f"a {type(tensor).__name__} has no memory, and this call is not a PyTorch operator, so it "
        f"cannot be exported; wrap it in torch.library.custom_op"
    )


def _from_tensor(tensor: Any) -> View:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise TypeError(
            "this tensor requires grad, and this call has no gradient, so it would cut the graph; "
            "pass tensor.detach(), or make the call under torch.no_grad() or inside a "
            "torch.autograd.Function"
        )
    if tensor.is_conj() or tensor.is_neg():
        raise TypeError(
            "this tensor is a lazy conjugate or negation, whose memory holds other values; "
            "pass tensor.resolve_conj().resolve_neg()"
        )
    # The public forms of the two private parts below take 1 and 3 us.
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError("this tensor has a tangent, which a Numba kernel would drop; detach() it")
    if tensor.layout is not torch.strided:
        raise TypeError(f"this tensor is {tensor.layout}, not dense; pass tensor.to_dense()")
    if tensor.is_cuda:
        ptr, device = tensor.data_ptr(), tensor.get_device()
        layout = _tensor_layout(
            tensor.shape, tensor.stride(), tensor.dtype, device, ptr % WIDEST_ACCESS
        )
        stream = torch._C._cuda_getCurrentRawStream(device)
        return DeviceView.at(ptr, layout, tensor, stream or LEGACY_STREAM)
    if not tensor.is_cpu:
        raise TypeError(f"this tensor is on {tensor.device}; move it to the CPU or a CUDA device")
    if tensor.dtype is torch.bfloat16:
        return tensor.view(torch.int16).numpy().view(bfloat16())
    return tensor.numpy()


@functools.lru_cache(maxsize=8192)
def _tensor_layout(
    shape: Shape, steps: Shape, torch_dtype: object, device: int, misalignment: int
) -> Layout:
    dtype = _dtype_named(str(torch_dtype).removeprefix("torch."))
    strides = tuple(step * dtype.itemsize for step in steps)
    return _layout(tuple(shape), strides, dtype, device, False, misalignment)


def _from_protocols(value: Any) -> View | None:
    interface = getattr(value, "__cuda_array_interface__", None)
    if not hasattr(type(value), "__dlpack__"):
        return interface and _from_interface(value, interface)
    if interface is None:
        return _from_dlpack(value, readonly=False)
    # Before version 3, as in JAX's arrays, the interface says nothing of pending work.
    if interface.get("version", 0) < 3:
        return _from_dlpack(value, readonly=bool(interface["data"][1]))
    return _from_interface(value, interface)


def _from_interface(value: Any, interface: dict[str, Any]) -> DeviceView:
    if interface.get("mask") is not None:
        raise TypeError("masked device arrays are not supported; pass the data without its mask")
    dtype = np.dtype(interface["typestr"])
    if dtype.kind == "V":
        is_bfloat16 = str(getattr(value, "dtype", "")).endswith("bfloat16")
        dtype = bfloat16() if is_bfloat16 else np.dtype(interface.get("descr", dtype))
    ptr, readonly = interface["data"]
    stream = stream_handle(interface["stream"]) if interface.get("stream") else None
    strides = interface.get("strides") or None
    return DeviceView(ptr or 0, interface["shape"], strides, dtype, value, bool(readonly), stream)


def _from_dlpack(value: Any, readonly: bool) -> View:
    if value.__dlpack_device__()[0] not in _DLPACK_CUDA:
        is_bfloat16 = getattr(getattr(value, "dtype", None), "kind", "") == "V"
        return np.asarray(value) if is_bfloat16 else np.from_dlpack(value)  # NumPy cannot read it.
    # The producer orders its work before stream 1, which is DLPack's name for the legacy stream.
    # The capsule is only read, so it keeps the memory until it dies. cuda.core takes 10 us here.
    try:
        capsule = value.__dlpack__(stream=1, max_version=(1, 0))
    except TypeError:  # The protocol's own way to find an older producer.
        capsule = value.__dlpack__(stream=1)
    start = _capsule_pointer(capsule, name := _capsule_name(capsule))
    if name == b"dltensor_versioned":
        readonly |= bool(_WORDS[4](start)[3] & 1)
        start += 32
    data, _, device, rank, kind, shape, steps, offset = _DLTENSOR.unpack(_WORDS[6](start))
    sizes, steps = (
        bytes(_WORDS[rank](shape or start)),
        bytes(_WORDS[steps and rank](steps or start)),
    )
    ptr = data + offset
    layout = _dlpack_layout(sizes, steps, kind, device, readonly, ptr % WIDEST_ACCESS)
    is_jax = hasattr(value, "block_until_ready")  # It cannot donate an array that is on loan.
    loan = borrow((capsule, value), device, layout.size * layout.dtype.itemsize, is_jax)
    return DeviceView.at(ptr, layout, loan, LEGACY_STREAM)


_DLTENSOR = struct.Struct("Piii4sPPQ")
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex", 6: "bool"}
_WORDS = [(ctypes.c_int64 * count).from_address for count in range(65)]
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@functools.lru_cache(maxsize=8192)
def _dlpack_layout(
    sizes: bytes, steps: bytes, kind: bytes, device: int, readonly: bool, misalignment: int
) -> Layout:
    code, bits, lanes = struct.unpack("BBH", kind)
    if code not in _DLPACK_KINDS or lanes != 1:
        raise TypeError(
            f"DLPack's type {code} of {lanes} x {bits} bits has no NumPy dtype; cast it"
        )
    dtype = _dtype_named(f"{_DLPACK_KINDS[code]}{bits}".replace("bool8", "bool"))
    shape = tuple(memoryview(sizes).cast("q"))
    strides = tuple(step * dtype.itemsize for step in memoryview(steps).cast("q"))
    strides = strides or dense_strides(shape, None, dtype.itemsize)
    return _layout(shape, strides, dtype, device, readonly, misalignment)


def _dtype_named(name: str) -> np.dtype[Any]:
    return bfloat16() if name == "bfloat16" else np.dtype(name)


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
    view = view_of(value.detach() if getattr(value, "requires_grad", False) is True else value)
    if not isinstance(view, DeviceView) or not view.stream:
        return 0
    with on_device(view.layout.device or 0):
        return numba_cuda().external_stream(view.stream)
