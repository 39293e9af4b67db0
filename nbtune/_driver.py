"""Asks the NVIDIA driver about itself, with no CUDA package needed."""

from __future__ import annotations

import ctypes
import sys
from typing import NamedTuple

_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


class Driver(NamedTuple):
    version: tuple[int, int]  # The newest CUDA that it runs.
    gpus: list[tuple[str, tuple[int, int]]]  # Each one's name and compute capability.
    error: str | None = None

    @property
    def toolkit(self) -> int:
        """The newest CUDA major version that can compile for this driver and all of its GPUs."""
        return 13 if self.version[0] >= 13 and all(cc >= (7, 5) for _, cc in self.gpus) else 12


def driver_library() -> ctypes.CDLL:
    """Raises `OSError` if no driver is installed."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def find_driver() -> Driver | None:
    try:
        library = driver_library()
    except OSError:
        return None

    def number(function: str, *arguments: int) -> int:
        getattr(library, function)(ctypes.byref(value := ctypes.c_int()), *arguments)
        return value.value

    version = divmod(number("cuDriverGetVersion") // 10, 100)
    if code := library.cuInit(0):
        library.cuGetErrorName(code, ctypes.byref(name := ctypes.c_char_p()))
        return Driver(version, [], name.value.decode() if name.value else f"error {code}")
    gpus = []
    for index in range(number("cuDeviceGetCount")):
        device, text = number("cuDeviceGet", index), ctypes.create_string_buffer(256)
        library.cuDeviceGetName(text, len(text), device)
        major = number("cuDeviceGetAttribute", _CAPABILITY_MAJOR, device)
        minor = number("cuDeviceGetAttribute", _CAPABILITY_MINOR, device)
        gpus.append((text.value.decode(errors="replace"), (major, minor)))
    return Driver(version, gpus)


def toolkit_for(driver: Driver) -> int:
    """The major version of CUDA to install: 12 if PyTorch pins its wheels, or else the driver's."""
    import importlib.metadata

    try:
        pins = importlib.metadata.requires("torch") or ()
    except importlib.metadata.PackageNotFoundError:
        pins = ()
    return 12 if any(pin.startswith("nvidia-cudnn-cu12") for pin in pins) else driver.toolkit


def cuda_extra() -> str | None:
    """The extra that fits this machine and its PyTorch: "cu12", "cu13", or None with no GPU.

    It needs no CUDA package. It starts the driver, so a child forked afterwards cannot use CUDA.
    """
    driver = find_driver()
    return f"cu{toolkit_for(driver)}" if driver and driver.gpus else None
