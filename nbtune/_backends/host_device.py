"""The CPU as a device: timed by the wall clock."""

from __future__ import annotations

import contextlib
import functools
import platform
import time
from collections.abc import Callable, Iterator

from .base import Device, Launch


class HostDevice(Device):
    def __init__(self, simulated: bool) -> None:
        self.name = "CUDA simulator" if simulated else _processor()
        self.identity = f"{platform.node()} cpu"

    @contextlib.contextmanager
    def timer(self, data_bytes: int | None) -> Iterator[Callable[[Launch], float]]:
        yield _wall_time

    def synchronize(self) -> None:
        """A host function has finished when it returns."""


def _wall_time(launch: Launch) -> float:
    start = time.perf_counter()
    result = launch()  # noqa: F841  Freeing the result is not the function's time.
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
