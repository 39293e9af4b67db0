"""What the convolutions compute, in NumPy and float64, for tests and benchmarks.

Each takes its public function's arguments, and checks none.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from .._expr import ACTIVATION_REFERENCES

_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def _channels_first(x: np.ndarray, w: np.ndarray, layout: str) -> tuple[np.ndarray, np.ndarray]:
    rank = len(layout) - 2
    if layout[-1] == "C":
        x, w = np.moveaxis(x, -1, -1 - rank), np.moveaxis(w.reshape(*w.shape[:rank], -1), -1, 0)
    return x.astype(np.float64), w.astype(np.float64).reshape(len(w), *w.shape[-rank:])


def _sides(x: np.ndarray, w: np.ndarray, stride: Any, padding: Any, dilation: Any) -> list[Any]:
    """The padding before and after each of x's axes."""
    rank = w.ndim - 1
    sizes, halo = np.array(x.shape[-rank:]), (np.array(w.shape[1:]) - 1) * dilation
    if not isinstance(padding, str):
        is_one = np.isscalar(padding) or (rank == 1 and len(padding) == 2)
        items = [padding] * rank if is_one else list(padding) * (rank // len(padding))
        sides = [np.broadcast_to(item, 2) for item in items]
    else:
        extra = np.maximum((-(-sizes // stride) - 1) * stride + halo + 1 - sizes, 0)
        before = {"valid": 0 * halo, "same": extra // 2, "causal": halo}[padding]
        sides = [*np.stack([before, (extra - before) * (padding == "same")], 1)]
    return [(0, 0)] * (x.ndim - rank) + sides


def _windows(
    padded: np.ndarray, w: np.ndarray, stride: Any, dilation: Any
) -> Iterator[tuple[Any, Any, np.ndarray]]:
    """For each tap: its index in w, that of the inputs that it meets, and its weights."""
    rank = w.ndim - 1
    steps, gaps = np.broadcast_to(stride, rank), np.broadcast_to(dilation, rank)
    spans = padded.shape[-rank:] - (np.array(w.shape[1:]) - 1) * gaps
    for tap in np.ndindex(w.shape[1:]):
        window = map(slice, tap * gaps, tap * gaps + spans, steps)
        yield (..., *tap), (..., *window), w[(..., *tap, *[None] * rank)]


def depthwise(
    x: np.ndarray,
    w: np.ndarray,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    bias: np.ndarray | None = None,
    *,
    layout: str = "NCHW",
    activation: str | None = None,
    padding_mode: str = "zeros",
) -> np.ndarray:
    """The layout gives the rank."""
    x, w = _channels_first(x, w, layout)
    x = np.pad(x, _sides(x, w, stride, padding, dilation), _MODES[padding_mode])  # type: ignore[call-overload]
    x = x.repeat(len(w) // x.shape[-w.ndim], -w.ndim)
    total = (
        np.zeros(()) if bias is None else bias.astype(np.float64).reshape(-1, *[1] * (w.ndim - 1))
    )
    with np.errstate(invalid="ignore", over="ignore"):
        for _, window, weights in _windows(x, w, stride, dilation):
            total = total + x[window] * weights
        result = ACTIVATION_REFERENCES[activation](total)
    return np.moveaxis(result, -w.ndim, -1) if layout[-1] == "C" else result


depthwise3d = partial(depthwise, layout="NCDHW")


def depthwise1d(
    x: np.ndarray,
    w: np.ndarray,
    stride: Any = 1,
    padding: Any = 0,
    *rest: Any,
    layout: str = "NCL",
    state: np.ndarray | None = None,
    **options: Any,
) -> np.ndarray:
    if state is not None:
        axis = -1 if layout == "NCL" else -2
        x, padding = np.concatenate([state, x], axis), 0
        state[...] = x.take(range(-state.shape[axis], 0), axis)
    return depthwise(x, w, stride, padding, *rest, layout=layout, **options)


def depthwise_backward(
    dy: np.ndarray,
    x: np.ndarray,
    w: np.ndarray,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    *,
    layout: str = "NCHW",
    padding_mode: str = "zeros",
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    shape, dy = w.shape, _channels_first(dy, w, layout)[0]
    x, w = _channels_first(x, w, layout)
    # Each place of the padded array holds the number of its input, from 1 on, or else 0.
    numbers = np.arange(1, x.size + 1).reshape(x.shape)
    numbers = np.pad(numbers, _sides(x, w, stride, padding, dilation), _MODES[padding_mode])  # type: ignore[call-overload]
    numbers = numbers.repeat(len(w) // x.shape[-w.ndim], -w.ndim)
    padded, others = np.append(0, x)[numbers], (*range(x.ndim - w.ndim), *range(1 - w.ndim, 0))
    dpadded, dw = np.zeros_like(padded), np.zeros_like(w)
    for tap, window, weights in _windows(padded, w, stride, dilation):
        dpadded[window] += dy * weights
        dw[tap] = (dy * padded[window]).sum(others)
    dx = np.bincount(numbers.ravel(), dpadded.ravel(), x.size + 1)[1:].reshape(x.shape)
    if layout[-1] == "C":
        dx, dw = np.moveaxis(dx, -w.ndim, -1), np.moveaxis(dw, 0, -1)
    return dx.astype(np.float64), dw.reshape(shape), dy.sum(others)
