"""Whether host arrays can run on a GPU, found out without importing any CUDA package."""

from __future__ import annotations

import os
from functools import cache
from importlib.util import find_spec

import nbtune

from .caller import warn


@cache
def _obstacle() -> str | None:
    """Why the CUDA kernels cannot run, if they cannot."""
    if os.environ.get("NUMBA_ENABLE_CUDASIM", "0") not in ("", "0"):
        return "Numba's simulator (NUMBA_ENABLE_CUDASIM) cannot run the library's kernels"
    if os.environ.get("NUMBA_DISABLE_CUDA", "0") not in ("", "0"):
        return "NUMBA_DISABLE_CUDA is set"
    if (extra := nbtune.cuda_extra()) is None:
        return "no NVIDIA driver with a visible GPU was found"
    if find_spec("numba_cuda") is None:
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
