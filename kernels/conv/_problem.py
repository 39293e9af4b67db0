"""Checks a call's shapes and options against PyTorch's rules, and works out its geometry."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from .. import _expr
from ._spec import ConvSizes, ConvSpec, Dims, FilterAxis

Shape = tuple[int, ...]
Pair = tuple[int, int]

LARGEST_FILTER = 63
LARGEST_OPTION = 2**31 - 1
_ACCUMULATORS = {
    "float16": "float32",
    "bfloat16": "float32",
    "float32": "float32",
    "float64": "float64",
}


@dataclass(frozen=True, eq=False)
class ConvProblem:
    """One convolution. Kernels see every array as (batch, rows, columns, channels)."""

    spec: ConvSpec
    x_shape: Dims
    out_shape: Dims
    padding: Pair  # above and to the left
    axes: Shape  # of the caller's x and out, in the kernels' order; unbatched ones have three
    result_shape: Shape  # in the caller's order

    def sizes(self, biased: bool) -> ConvSizes:
        return ConvSizes(*self.x_shape[:3], *self.out_shape[1:], *self.padding, int(biased))

    def steps(self, strides: Sequence[int]) -> Dims:
        """The caller's strides in the kernels' order."""
        return Dims(*(0, *(strides[axis] for axis in self.axes))[-4:])

    @cached_property
    def inner_axis(self) -> int:
        """The caller's axis that vectors run along."""
        return self.axes[-1 if self.spec.channels_last else -2]

    @cached_property
    def order(self) -> Shape:
        """The caller's axes from slowest to fastest in a new result."""
        *batch, rows, columns, channels = self.axes
        return self.axes if self.spec.channels_last else (*batch, channels, rows, columns)


def pair(name: str, value: Any, least: int) -> Pair:
    """An option for (rows, columns), from an integer or a sequence of one or two."""
    if type(value) is int and least <= value <= LARGEST_OPTION:
        return value, value
    items = list(value) if isinstance(value, tuple | list) or np.ndim(value) == 1 else [value]
    if len(items) not in (1, 2):
        raise ValueError(f"{name} must be an integer or a pair of them, not {value!r}")
    if any(isinstance(item, bool) or not hasattr(item, "__index__") for item in items):
        raise TypeError(f"{name} must be an integer or a pair of them, not {value!r}")
    numbers = [operator.index(item) for item in items]
    if not least <= min(numbers) <= max(numbers) <= LARGEST_OPTION:
        raise ValueError(f"{name} must be at least {least} and below 2**31, not {value!r}")
    return numbers[0], numbers[-1]


def check_dtypes(x: Any, w: Any, bias: Any, cuda: bool) -> None:
    name = _name(x.dtype)
    if name not in _ACCUMULATORS:
        raise TypeError(f"x must be float16, float32, float64 or, on CUDA, bfloat16, not {name}")
    if name == "bfloat16" and not cuda:
        raise TypeError("x is bfloat16, which needs CUDA; on the CPU use float16 or float32")
    if w is None:
        raise TypeError("w must be an array, not None")
    for label, array in (("w", w), ("bias", bias)):
        if array is not None and array.dtype != x.dtype:
            raise TypeError(f"{label} must have x's dtype {name}, not {array.dtype}; cast one")


@lru_cache(maxsize=64)
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy takes 2 us to spell it


def _filter(w: Shape, channels: int, layout: str) -> tuple[int, int, int]:
    """The filter's rows and columns, and the multiplier."""
    if layout == "NCHW":
        expected = "(C*m, 1, kh, kw) or (C*m, kh, kw)"
        valid = len(w) == 3 or (len(w) == 4 and w[1] == 1)
    else:
        expected = "(kh, kw, C*m) or (kh, kw, C, m)"
        valid = len(w) == 3 or (len(w) == 4 and w[2] == channels)
    if valid:
        sizes, outputs = (w[-2:], w[0]) if layout == "NCHW" else (w[:2], int(np.prod(w[2:])))
        valid = outputs > 0 and outputs % channels == 0
    if not valid:
        raise ValueError(
            f"w must have shape {expected} for layout {layout!r}, "
            f"where x has C = {channels} channels, not {w}"
        )
    if not 1 <= min(sizes) <= max(sizes) <= LARGEST_FILTER:
        raise ValueError(
            f"w's filter must be 1 to {LARGEST_FILTER} on each side, not {sizes[0]} x {sizes[1]}"
        )
    return sizes[0], sizes[1], outputs // channels


def _total_padding(padding: Pair | str, rows: FilterAxis, columns: FilterAxis) -> Pair:
    if not isinstance(padding, str):
        return 2 * padding[0], 2 * padding[1]
    if padding == "valid":
        return 0, 0
    if padding != "same":
        raise ValueError(f"padding must be an integer, a pair, 'same' or 'valid', not {padding!r}")
    if rows.stride != 1 or columns.stride != 1:
        raise ValueError("padding='same' needs stride 1; give the padding as integers instead")
    return rows.reach - 1, columns.reach - 1


@lru_cache(maxsize=1024)
def describe(
    x: Shape,
    x_strides: Shape,
    dtype: np.dtype,
    w: Shape,
    bias: Shape | None,
    stride: Pair,
    padding: Pair | str,
    dilation: Pair,
    layout: str,
    activation: str | _expr.Program | None,
) -> ConvProblem:
    """The problem that these shapes and options pose, or an error that says what is wrong."""
    if len(x) not in (3, 4):
        shape = ", ".join(layout)
        raise ValueError(f"x must have shape ({shape}) or ({shape[3:]}), not {x}")
    names = layout[-len(x) :]
    axes = tuple(names.index(name) for name in "NHWC" if name in names)
    *batch, height, width, channels = (x[axis] for axis in axes)
    if not height * width * channels:
        raise ValueError(f"x may have an empty batch, but no other empty axis; its shape is {x}")
    filter_rows, filter_columns, multiplier = _filter(w, channels, layout)
    if bias is not None and bias != (channels * multiplier,):
        raise ValueError(f"bias must have shape {(channels * multiplier,)}, not {bias}")

    rows, columns = (
        FilterAxis(size, step, gap if size > 1 else 1)
        for size, step, gap in zip((filter_rows, filter_columns), stride, dilation, strict=True)
    )
    extra = _total_padding(padding, rows, columns)
    padded = height + extra[0], width + extra[1]
    if rows.reach > padded[0] or columns.reach > padded[1]:
        raise ValueError(
            f"w's filter spans {rows.reach} x {columns.reach} with its dilation, which must fit "
            f"in x's padded image of {padded[0]} x {padded[1]}"
        )
    image = (padded[0] - rows.reach) // stride[0] + 1, (padded[1] - columns.reach) // stride[1] + 1
    out_shape = (*batch, *image, channels * multiplier)

    if layout == "NHWC":
        channels_last = channels * multiplier > 1
    else:
        channels_last = min(channels, height * width) > 1 and x_strides[axes[-1]] == dtype.itemsize
    if not isinstance(activation, _expr.Program):
        activation = _expr.epilogue(_ACCUMULATORS[dtype.name], activation=activation)
    return ConvProblem(
        ConvSpec(rows, columns, multiplier, activation, channels_last),
        Dims(batch[0] if batch else 1, height, width, channels),
        Dims(*(1, *out_shape)[-4:]),
        (extra[0] // 2, extra[1] // 2),
        axes,
        tuple(out_shape[axes.index(axis)] for axis in range(len(x))),
    )
