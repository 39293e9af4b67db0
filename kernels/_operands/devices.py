"""Where a call on host arrays runs, and moving them to a GPU and back."""

from __future__ import annotations

import os
import warnings
from functools import cache
from importlib.util import find_spec

import numpy as np

import nbtune
from nbtune.library import (
    DeviceView,
    Layout,
    address,
    call_driver,
    capture_of,
    dense_strides,
    on_device,
    warn,
)

from .allocators import host_maker, pool, pool_maker
from .views import View, dense, order_of

_DEVICES = ("auto", "cuda", "cpu")
_BYTE = np.dtype(np.uint8)
_faults: list[str] = []


@cache
def _obstacle() -> tuple[str, bool] | None:
    """Why the CUDA kernels cannot run, and whether that is a fault of the installation."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
        return "Numba's simulator (NUMBA_ENABLE_CUDASIM) cannot run the library's kernels", False
    if os.environ.get("NUMBA_DISABLE_CUDA", "0") not in ("", "0"):
        return "NUMBA_DISABLE_CUDA is set", False
    if (extra := nbtune.cuda_extra()) is None:
        return "no NVIDIA driver with a visible GPU was found", False
    if find_spec("numba_cuda") is None:
        return f"numba-cuda is missing; install it with: pip install 'nbtune[{extra}]'", True
    return (_faults[0], True) if _faults else None


def is_broken() -> bool:
    """After a call has failed: whether no kernel at all can run, which is then remembered.

    Finding that out beforehand would cost every sound installation a compilation.
    """
    try:
        from numba import cuda

        with warnings.catch_warnings(action="ignore"):
            cuda.jit(lambda: None)[1, 1]()
    except Exception as error:
        reason = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        _faults.append(f"CUDA does not work ({reason}); `nbtune doctor` says how to mend it")
        _forget_gpu()
    return bool(_faults)


@cache
def _has_cuda() -> bool:
    """Whether device="auto" means the GPU. Says once if only the installation is in the way."""
    if (obstacle := _obstacle()) and obstacle[1]:
        warn(f"kernels runs on the CPU, although there is a GPU: {obstacle[0]}")
    return obstacle is None


def _forget_gpu() -> None:
    _obstacle.cache_clear()
    _has_cuda.cache_clear()


if hasattr(os, "register_at_fork"):  # A child cannot use a driver that its parent has started.
    os.register_at_fork(after_in_child=_forget_gpu)


def check_device(device: object, on_gpu: str | None) -> None:
    """`on_gpu` names an argument that is a device array, if there is one."""
    if device is not None and not (isinstance(device, str) and device in _DEVICES):
        raise ValueError(f"device must be one of {_DEVICES}, not {device!r}")
    if on_gpu and device == "cpu":
        raise ValueError(f"device='cpu', but {on_gpu} is on the GPU; copy it to the host")


def runs_on_cuda(device: str | None, stream: object) -> bool:
    """For a call whose arrays are all on the host."""
    check_device(device, None)
    device = device or nbtune.current_settings().device
    if device == "cuda" and (obstacle := _obstacle()):
        raise RuntimeError(f"cannot run on CUDA: {obstacle[0]}. For the CPU, pass device='cpu'")
    if device == "cuda" or (device == "auto" and _has_cuda()):
        return True
    if stream is not None and stream != 0:
        raise ValueError("stream is for CUDA, but this call runs on the CPU; leave it out")
    return False


def upload(array: np.ndarray, device: int, stream: int) -> DeviceView:
    """A host array on a GPU, with its order of axes. Broadcast axes are sent once.

    During a graph's capture it is sent at once, and the graph keeps the values that it has now.
    """
    core = array[(*(slice(None if stride else 1) for stride in array.strides), ...)]
    order, dtype = order_of(core.shape, core.strides), array.dtype.newbyteorder("=")
    data = np.ascontiguousarray(core.transpose(order), dtype)
    sizes = zip(
        dense_strides(core.shape, order, dtype.itemsize), core.shape, array.shape, strict=True
    )
    strides = tuple(stride if sent == size else 0 for stride, sent, size in sizes)

    def send(place: int, stream: int) -> None:
        if data.size and not stream:  # The caller may change even pinned memory at once.
            call_driver("cuMemcpyHtoD", place, address(data), data.nbytes)
        elif data.size:
            call_driver("cuMemcpyHtoDAsync", place, address(data), data.nbytes, stream)

    if capture_of(stream, device) is not None:
        owner = pool().pool_of(device).constant(max(data.nbytes, 1), send, stream)
        place = owner.address
    else:
        owner, place = pool_maker(dense((data.nbytes,), _BYTE, device))(stream, None)
        with on_device(device):
            send(place, stream)
    return DeviceView(place, array.shape, strides, dtype, owner, device=device)


def download(view: View, stream: int) -> np.ndarray:
    """A dense device array on the host, once `stream` has finished."""
    assert isinstance(view, DeviceView)
    result = host_maker(Layout(view.shape, view.strides, view.dtype))()
    with on_device(view.layout.device or 0):
        if result.size:
            call_driver("cuMemcpyDtoHAsync", address(result), view.ptr, result.nbytes, stream)
        call_driver("cuStreamSynchronize", stream)
    return result
