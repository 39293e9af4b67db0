"""What `kernels.matmul` computes on floats, in NumPy and float64, for tests and benchmarks."""

from __future__ import annotations

import numpy as np

from .._expr import ACTIVATION_REFERENCES


def matmul(
    a: np.ndarray,
    b: np.ndarray,
    *,
    bias: np.ndarray | float | None = None,
    activation: str | None = None,
) -> np.ndarray:
    """Takes the public function's arguments, and checks none."""
    with np.errstate(invalid="ignore", over="ignore"):
        total = a.astype(np.float64) @ b.astype(np.float64)
        if bias is not None:
            total = total + np.asarray(bias, np.float64)
        return ACTIVATION_REFERENCES[activation](total)
