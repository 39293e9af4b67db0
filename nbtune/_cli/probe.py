"""Tunes one small kernel for `nbtune doctor`, in a process that is free to crash or hang."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .. import autotune, cdiv, space


def _on_gpu(x: Any, y: Any, STEP: Any) -> None:
    first = (cuda.blockIdx.x * cuda.blockDim.x + cuda.threadIdx.x) * STEP
    for i in range(first, min(first + STEP, x.size)):
        y[i] += x[i]


def _on_cpu(x: Any, y: Any, STEP: Any) -> None:
    for first in range(0, x.size, STEP):
        for i in range(first, min(first + STEP, x.size)):
            y[i] += x[i]


if __name__ == "__main__":
    x, y = np.arange(100, dtype=np.float32), np.ones(100, np.float32)
    if sys.argv[1] == "GPU":
        from numba import cuda

        kernel = autotune(
            configs=space(STEP=[2], block=[32, 64]),
            key=["x"],
            grid=lambda meta: cdiv(x.size, meta["block"] * meta["STEP"]),
        )(cuda.jit(_on_gpu))
        kernel(cuda.to_device(x), result := cuda.to_device(y))
        y = result.copy_to_host()
    else:
        from numba import njit

        autotune(configs=space(STEP=[1, 2]), key=["x"])(njit(_on_cpu))(x, y)
    if not np.array_equal(y, x + 1):
        raise SystemExit("it gave a wrong result")
