"""What `kernels.depthwise` computes, in NumPy and float64, for tests and benchmarks."""

from __future__ import annotations

import numpy as np

from .._expr import ACTIVATION_REFERENCES

Option = int | tuple[int, int]


def depthwise(
    x: np.ndarray,
    w: np.ndarray,
    stride: Option = 1,
    padding: Option | str = 0,
    dilation: Option = 1,
    bias: np.ndarray | None = None,
    *,
    layout: str = "NCHW",
    activation: str | None = None,
) -> np.ndarray:
    """Takes the public function's arguments, and checks none."""
    if layout == "NHWC":
        x, w = np.moveaxis(x, -1, -3), np.moveaxis(w.reshape(*w.shape[:2], -1), -1, 0)
    x, w = x.astype(np.float64), w.astype(np.float64).reshape(len(w), *w.shape[-2:])
    (down, across), gaps = np.broadcast_to(stride, 2), np.broadcast_to(dilation, 2)
    halo = (np.array(w.shape[1:]) - 1) * gaps
    if padding == "same":
        pads = [(extra // 2, extra - extra // 2) for extra in halo]
    else:
        pads = [(side, side) for side in np.broadcast_to(0 if padding == "valid" else padding, 2)]
    x = np.pad(x, [(0, 0)] * (x.ndim - 2) + pads).repeat(len(w) // x.shape[-3], -3)
    rows, columns = x.shape[-2:] - halo

    total = np.zeros(()) if bias is None else bias.astype(np.float64)[:, None, None]
    with np.errstate(invalid="ignore", over="ignore"):
        for i, j in np.ndindex(w.shape[1:]):
            shifted = x[..., i * gaps[0] :, j * gaps[1] :]
            total = total + shifted[..., :rows:down, :columns:across] * w[:, i, j, None, None]
        result = ACTIVATION_REFERENCES[activation](total)
    return np.moveaxis(result, -3, -1) if layout == "NHWC" else result
