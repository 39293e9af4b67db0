"""What the reductions and norms compute, in NumPy and float64, for tests and benchmarks."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

Axes = int | tuple[int, ...] | None


def _log_softmax(x: np.ndarray, axis: Axes = -1) -> np.ndarray:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def _logsumexp(x: np.ndarray, axis: Axes = None, keepdims: bool = False) -> np.ndarray:
    return np.logaddexp.reduce(x, axis, keepdims=keepdims)  # type: ignore[call-overload]


def _normalised_axes(*parameters: np.ndarray | None) -> Axes:
    return tuple(range(-max(1, *(0 if each is None else each.ndim for each in parameters)), 0))


def _rms_norm(x: np.ndarray, weight: np.ndarray | None = None, eps: float = 1e-6) -> np.ndarray:
    y = x / np.sqrt((x * x).mean(_normalised_axes(weight), keepdims=True) + eps)
    return y if weight is None else y * weight


def _layer_norm(
    x: np.ndarray,
    weight: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    eps: float = 1e-5,
) -> np.ndarray:
    axes = _normalised_axes(weight, bias)
    y = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + eps)
    return y * (1 if weight is None else weight) + (0 if bias is None else bias)


_NOT_IN_NUMPY: dict[str, Callable[..., np.ndarray]] = {
    "softmax": lambda x, axis=-1: np.exp(_log_softmax(x, axis)),
    "log_softmax": _log_softmax,
    "logsumexp": _logsumexp,
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
}


def reference(name: str, *args: Any, **options: Any) -> np.ndarray:
    """`kernels.<name>(*args, **options)`. The reductions of integers stay exact, as in NumPy."""
    exact = "c" if name in _NOT_IN_NUMPY else "biuc"
    wide = [
        a.astype(np.float64) if isinstance(a, np.ndarray) and a.dtype.kind not in exact else a
        for a in args
    ]
    return np.asarray((_NOT_IN_NUMPY.get(name) or getattr(np, name))(*wide, **options))
