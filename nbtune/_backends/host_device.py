"""The CPU as a device: timed by the wall clock."""

from __future__ import annotations

import contextlib
import functools
import platform
import sys
import time
from collections.abc import Callable, Iterator

from .base import Device, Launch


class HostDevice(Device):
    def __init__(self, simulated: bool, may_use_gpu: bool) -> None:
        self._may_use_gpu = may_use_gpu
        self.name = "CUDA simulator" if simulated else _processor()
        self.identity = f"{platform.node()} cpu"

    @contextlib.contextmanager
    def timer(self, data_bytes: int | None) -> Iterator[Callable[[Launch], float]]:
        yield functools.partial(wall_time, gpu=self._may_use_gpu)

    def synchronize(self) -> None:
        """A host function has finished when it returns."""


def _finish_gpu_work() -> None:
    """Wait for kernels that a launcher started on arrays of its own. Starts no CUDA context."""
    devices = sys.modules.get("numba.cuda.cudadrv.devices")
    if devices and (context := getattr(devices._runtime._tls, "attached_context", None)):
        context.synchronize()


def wall_time(launch: Launch, gpu: bool = True) -> float:
    finish = _finish_gpu_work if gpu else bool
    finish()
    start = time.perf_counter()
    result = launch()  # noqa: F841  Freeing the result is not the function's time.
    finish()
    return (time.perf_counter() - start) * 1e3


@functools.cache
def _processor() -> str:
    """The processor's name, with its model number: virtual machines give many the same name."""
    fields: dict[str, str] = {}
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as file:
        for line in iter(file.readline, ""):
            if not line.strip():
                break
            name, _, value = line.partition(":")
            fields[name.strip()] = " ".join(value.split())
    title = fields.get("model name") or platform.processor() or platform.machine()
    numbers = [fields[name] for name in ("cpu family", "model", "CPU part") if name in fields]
    return f"{title} (model {'/'.join(numbers)})" if numbers else title
