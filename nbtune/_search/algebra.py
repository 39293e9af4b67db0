"""Linear algebra in pieces so small that BLAS does each on the calling thread.

BLAS's own threads spin after a call, which disturbs the timing of CPU kernels, and they wait for
each other, which is slow while other cores compile. Limiting them would limit the whole process.
"""

from __future__ import annotations

import numpy as np

from .traits import Floats

# OpenBLAS uses one thread up to this many multiply-adds, and for factors up to this order.
SERIAL_PRODUCT = 1 << 18
SERIAL_ORDER = 48


def product(a: Floats, b: Floats) -> Floats:
    """The matrix product `a @ b`."""
    b = np.ascontiguousarray(b)
    rows = max(SERIAL_PRODUCT // b.size, 1)
    return np.concatenate([a[first : first + rows] @ b for first in range(0, len(a), rows)])


def whitener(matrix: Floats) -> Floats:
    """The inverse of the lower Cholesky factor: `w @ matrix @ w.T` is the identity."""
    if len(matrix) <= SERIAL_ORDER:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    half = len(matrix) // 2
    result = np.zeros_like(matrix)
    result[:half, :half] = upper = whitener(matrix[:half, :half])
    link = product(matrix[half:, :half], upper.T)
    result[half:, half:] = lower = whitener(matrix[half:, half:] - product(link, link.T))
    result[half:, :half] = -product(lower, product(link, upper))
    return result
