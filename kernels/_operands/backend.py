"""Whether host arrays can run on a GPU, found out without importing any CUDA package."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from importlib.util import find_spec

import nbtune
from kernels._operands.caller import warn

_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


@cache
def _driver_version() -> int | None:
    """The CUDA version that the driver supports, as 13000 for 13.0, if it sees a GPU."""
    try:
        driver = ctypes.CDLL(_DRIVER)
    except OSError:
        return None
    count, version = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)) or not count.value:
        return None
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value


@cache
def _obstacle() -> str | None:
    """Why the CUDA kernels cannot run, if they cannot."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
        return "Numba's simulator (NUMBA_ENABLE_CUDASIM) cannot run the library's kernels"
    if os.environ.get("NUMBA_DISABLE_CUDA", "0") not in ("", "0"):
        return "NUMBA_DISABLE_CUDA is set"
    version = _driver_version()
    if version is None:
        return "no NVIDIA driver with a visible GPU was found"
    if find_spec("numba_cuda") is None:
        extra = "cu13" if version >= 13000 else "cu12"
        return f"numba-cuda is missing; install it with: pip install 'nbtune[{extra}]'"
    return None


@cache
def has_cuda() -> bool:
    """Whether device="auto" means the GPU. Says once if all that it lacks is a package."""
    obstacle = _obstacle()
    if obstacle and obstacle.startswith("numba-cuda"):
        warn(f"kernels runs on the CPU, although there is a GPU: {obstacle}", nbtune.TuningWarning)
    return obstacle is None


def require_cuda() -> None:
    """Raise unless the CUDA kernels can run."""
    if obstacle := _obstacle():
        raise RuntimeError(f"cannot run on CUDA: {obstacle}. For the CPU, pass device='cpu'")
