"""A GPU as a device: timed by events, with the host's work kept out of the timed span."""

from __future__ import annotations

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from .._gpu import bindings, call_driver, numba_cuda
from .base import Device, Launch, Target
from .kernel import CompiledKernel
from .python import wall_time
from .regions import DeviceBuffer

cuda = numba_cuda()

_ONE = 1, 1, 1
_NAP_US = 10
_LEAST_DELAY_US, _MOST_DELAY_US = 100, 2000


def _delay(naps: int) -> None:
    for _ in range(naps):
        cuda.nanosleep(_NAP_US * 1000)


@functools.lru_cache(maxsize=64)
def _delay_kernel(target_for: Callable[[Any], Target], device: str, stream: int) -> CompiledKernel:
    kernel = target_for(cuda.jit(_delay)).compile({}, {"naps": 0})
    assert isinstance(kernel, CompiledKernel)
    kernel.limits()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*under-utilization")
        kernel.launcher()({"naps": 0}, (_ONE, _ONE, 0, stream))()
    return kernel


class CudaDevice(Device):
    """The current GPU, with a call's stream.

    With `mixed`, some configs run on the host, so all are timed by the wall clock.
    """

    def __init__(self, stream: int, target_for: Callable[[Any], Target], mixed: bool) -> None:
        self._stream, self._target_for, self._mixed = stream, target_for, mixed
        self._gpu = gpu = cuda.get_current_device()
        major, minor = gpu.compute_capability
        name = gpu.name.decode() if isinstance(gpu.name, bytes) else gpu.name
        self.name, self.identity = f"{name} (sm_{major}{minor})", gpu.uuid

    def synchronize(self) -> None:
        cuda.synchronize()

    def is_capturing(self) -> bool:
        error, status = bindings().cuStreamIsCapturing(self._stream)
        if error:
            return bool(error == bindings().CUresult.CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)
        return bool(status != bindings().CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE)

    def is_faulted(self) -> bool:
        return bool(bindings().cuCtxSynchronize()[0])

    @contextlib.contextmanager
    def timer(self, data_bytes: int | None) -> Iterator[Callable[[Launch], float]]:
        if self._mixed:
            yield wall_time
            return
        timer = _EventTimer(self._stream)
        try:
            if data_bytes is not None:
                if self._gpu.compute_capability >= (7, 0):  # Older GPUs cannot sleep.
                    timer.delay = _delay_kernel(self._target_for, self.identity, self._stream)
                # Data much larger than L2 evicts itself. Smaller data would be found there by
                # every run but the first, which is not how the caller's one launch finds it.
                if data_bytes < 4 * (size := self._gpu.L2_CACHE_SIZE):
                    with contextlib.suppress(MemoryError):
                        timer.flush = DeviceBuffer(size)
            yield timer
        finally:
            timer.close()


class _EventTimer:
    """Times a launch between two events.

    An idle GPU would pass the first event at once and then wait for the host to send the launch,
    which takes longer than a small kernel runs. So a sleeping kernel goes first, and both events
    and the launch queue up behind it.
    """

    def __init__(self, stream: int) -> None:
        self._stream = stream
        self._start, self._stop = (call_driver("cuEventCreate", 0) for _ in range(2))
        self._delay_us: float = _MOST_DELAY_US
        self.delay: CompiledKernel | None = None
        self.flush: DeviceBuffer | None = None

    def __call__(self, launch: Launch) -> float:
        if self.flush:
            call_driver("cuMemsetD8Async", self.flush.address, 0, self.flush.size, self._stream)
        if self.delay:
            naps = {"naps": int(self._delay_us) // _NAP_US}
            self.delay.launcher()(naps, (_ONE, _ONE, 0, self._stream))()
        began = time.perf_counter()
        call_driver("cuEventRecord", self._start, self._stream)
        result = launch()  # noqa: F841  Freeing the result could wait for the device.
        call_driver("cuEventRecord", self._stop, self._stream)
        host_us = (time.perf_counter() - began) * 1e6
        call_driver("cuEventSynchronize", self._stop)
        needed = max(3 * host_us, 0.8 * self._delay_us, _LEAST_DELAY_US)
        self._delay_us = min(needed, _MOST_DELAY_US)
        return call_driver("cuEventElapsedTime", self._start, self._stop)

    def close(self) -> None:
        for event in (self._start, self._stop):
            bindings().cuEventDestroy(event)  # It fails only on a faulted device.
        if self.flush:
            self.flush.free()
