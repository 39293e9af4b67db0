"""The CUDA device and stream that a call runs on."""

from __future__ import annotations

import functools
from typing import Any

from cuda.bindings.driver import cuCtxGetDevice
from cuda.core import Stream

from .._arrays import DeviceView
from .._call import Call, leaves
from .package import cuda, driver


def current_device() -> int:
    """The number of this thread's device. Asking Numba takes 10 times as long as this."""
    try:
        failed, device = cuCtxGetDevice()
    except RuntimeError:  # There is no driver. Numba's error says more.
        failed = True
    return cuda.current_context().device.id if failed else int(device)


def handle_for(call: Call) -> int:
    """The caller's stream, or else that of the first array that came with one.

    Arrays that are ready on some other stream are waited for.
    """
    stream = call.geometry.stream
    handle = _handle(stream) if stream else None
    if call.converted:
        for view in leaves([*call.converted.values()]):
            if type(view) is DeviceView and view.stream and view.stream != handle:
                if handle is None:
                    handle = view.stream
                else:
                    driver.cuStreamSynchronize(view.stream)
    return handle or 0


def _handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int):
        raise TypeError(
            f"stream must be a Numba, PyTorch or CuPy stream or a raw handle, not {stream!r}"
        )
    return handle


@functools.lru_cache(maxsize=64)
def core_stream(handle: int, device: int) -> Any:
    """The stream in the form that Numba's launcher takes."""
    return Stream.from_handle(handle)
