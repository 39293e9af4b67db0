"""A GPU as a device: timed by events, with the host's work kept out of the timed span."""

from __future__ import annotations

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as bindings

from .._call import Call
from . import target_for
from .base import Device, Launch
from .cuda_memory import DeviceBuffer
from .host_device import wall_time
from .package import cuda, driver
from .streams import core_stream, current_device, handle_for

_ONE = 1, 1, 1
_NAP_US = 10
_LEAST_DELAY_US, _MOST_DELAY_US = 100, 2000


def _delay(naps: int) -> None:
    for _ in range(naps):
        cuda.nanosleep(_NAP_US * 1000)


@functools.lru_cache(maxsize=64)
def _delay_kernel(device: int, stream: int) -> Any:
    compiled: Any = target_for(cuda.jit(_delay)).compile({}, {"naps": 0})
    compiled.limits(device)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*under-utilization")
        compiled.launch(_ONE, _ONE, core_stream(stream, device), 0, (0,))
    return compiled


class CudaDevice(Device):
    """With `mixed`, some contenders run on the host, so all are timed by the wall clock."""

    def __init__(self, call: Call, mixed: bool) -> None:
        self._mixed = mixed
        self._number = current_device()
        self._gpu = gpu = cuda.get_current_device()
        self._call = call
        major, minor = gpu.compute_capability
        name = gpu.name.decode() if isinstance(gpu.name, bytes) else gpu.name
        self.name, self.identity = f"{name} (sm_{major}{minor})", gpu.uuid

    def synchronize(self) -> None:
        cuda.synchronize()

    def is_capturing(self) -> bool:
        error, status = bindings.cuStreamIsCapturing(handle_for(self._call))
        if error:
            return bool(error == bindings.CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
        return bool(status != bindings.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)

    def is_faulted(self) -> bool:
        return bool(bindings.cuCtxSynchronize()[0])

    @contextlib.contextmanager
    def timer(self, data_bytes: int | None) -> Iterator[Callable[[Launch], float]]:
        if self._mixed:
            yield wall_time
            return
        handle = handle_for(self._call)
        timer = _EventTimer(handle, core_stream(handle, self._number))
        try:
            if data_bytes is not None:
                timer.delay = _delay_kernel(self._number, handle)
                # Data much larger than L2 evicts itself. Smaller data would be found there by
                # every run but the first, which is not how the caller's one launch finds it.
                if data_bytes < 4 * (size := self._gpu.L2_CACHE_SIZE):
                    with contextlib.suppress(MemoryError):
                        timer.flush = DeviceBuffer(size)
            yield timer
        finally:
            if timer.flush:
                timer.flush.free()


class _EventTimer:
    """Times a launch between two events.

    An idle GPU would pass the first event at once and then wait for the host to send the launch,
    which takes longer than a small kernel runs. So a sleeping kernel goes first, and both events
    and the launch queue up behind it.
    """

    def __init__(self, handle: int, stream: Any) -> None:
        self._handle, self._stream = handle, stream
        self._start, self._stop = cuda.event(), cuda.event()
        self._delay_us: float = _MOST_DELAY_US
        self.delay: Any = None
        self.flush: DeviceBuffer | None = None

    def __call__(self, launch: Launch) -> float:
        if self.flush:
            driver.cuMemsetD8Async(self.flush.address, 0, self.flush.size, self._handle)
        if self.delay:
            naps = int(self._delay_us) // _NAP_US
            self.delay.launch(_ONE, _ONE, self._stream, 0, (naps,))
        began = time.perf_counter()
        self._start.record(self._stream)
        result = launch()  # noqa: F841  Freeing the result could wait for the device.
        self._stop.record(self._stream)
        host_us = (time.perf_counter() - began) * 1e6
        self._stop.synchronize()
        needed = max(3 * host_us, 0.8 * self._delay_us, _LEAST_DELAY_US)
        self._delay_us = min(needed, _MOST_DELAY_US)
        return self._start.elapsed_time(self._stop)
