"""The CPU strategies and their tilings, raced as one operation set."""

from __future__ import annotations

from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numba import njit

from kernels._cpu import CACHE_LINE, REGISTERS, as_storage, lanes_of, team
from kernels._operands import Call, address
from kernels.conv._cpu_channels import channel_vectors
from kernels.conv._cpu_common import Array
from kernels.conv._cpu_rows import row_tile, row_vectors
from kernels.conv._form import Form
from kernels.conv._problem import Problem
from nbtune import Config, OperationSet, autotune, cdiv

Meta = Any

STREAM_FROM = 4 << 20  # bytes of output; less is better left in the caches for the next layer
MOST_UNROLLED = 800  # multiply-adds in a tile's straight-line code

# Rows x columns of pixels, and rows x vectors. One row suits any filter.
PIXEL_TILES = ((2, 6), (4, 4), (2, 7), (1, 8)) if REGISTERS == 32 else ((2, 4), (2, 3), (1, 6))
ROW_TILES = (
    ((4, 3), (12, 1), (7, 2), (1, 8), (1, 1))
    if REGISTERS == 32
    else ((4, 2), (8, 1), (1, 8), (1, 1))
)


def _can_stream(meta: Meta) -> bool:
    """Whether the output is large, and lies so that whole cache lines can be written at once."""
    out, form = meta["out"], meta["FORM"]
    if out.nbytes < STREAM_FROM:
        return False
    image, row, column, channel = out.strides
    if form.channels_last:
        return not (image | row | column) % CACHE_LINE and out.shape[3] >= 2 * form.vector > 2
    return not (address(out) | image | row | channel) % CACHE_LINE


def _pixels_suit(meta: Meta) -> bool:
    form, rows = meta["FORM"], meta["ROWS"]
    if not form.channels_last or (meta["STREAM"] and not _can_stream(meta)):
        return False
    height = cdiv(meta["out"].shape[1], form.rows.spacing)
    if rows == 1:
        return height < 4 or form.taps > 25
    return rows * meta["COLUMNS"] * form.taps <= MOST_UNROLLED and rows < 2 * height


@lru_cache(maxsize=1024)
def _row_tiles(form: Form, height: int, width: int) -> list[tuple[int, int]]:
    """The tiles that fit their buffer and waste little more of the image than the best does."""

    def cost(rows: int, vectors: int) -> float:
        covered = (
            cdiv(height, rows * form.rows.spacing)
            * rows
            * cdiv(width, vectors * form.vector)
            * vectors
        )
        return covered * max(1, 8 / (rows * vectors))  # it takes eight sums to fill the pipelines

    costs = {tile: cost(*tile) for tile in ROW_TILES if row_tile(form, *tile, False).width}
    best = min(costs.values())
    return [tile for tile in sorted(costs, key=costs.__getitem__)[:3] if costs[tile] <= 1.35 * best]


def _rows_suit(meta: Meta) -> bool:
    form, shape = meta["FORM"], meta["out"].shape
    if form.channels_last or (meta["STREAM"] and not _can_stream(meta)):
        return False
    return (meta["ROWS"], meta["VECTORS"]) in _row_tiles(form, shape[1], shape[2])


tuned = OperationSet(
    "depthwise_cpu",
    key=["team", "x", "out", _can_stream],
    outputs=["out"],
    flops=lambda meta: 2 * meta["out"].size * meta["FORM"].taps,
    nbytes=lambda meta: meta["x"].nbytes + meta["out"].nbytes,
)
_compile = njit(nogil=True, error_model="numpy")
tuned.candidate(
    autotune(
        configs=[
            Config(ROWS=r, COLUMNS=c, STREAM=s) for s in (False, True) for r, c in PIXEL_TILES
        ],
        when=_pixels_suit,
    )(_compile(channel_vectors))
)
tuned.candidate(
    autotune(
        configs=[Config(ROWS=r, VECTORS=v, STREAM=s) for s in (False, True) for r, v in ROW_TILES],
        when=_rows_suit,
    )(_compile(row_vectors))
)


def _power_of_two_up_to(number: int) -> int:
    return 1 << (number.bit_length() - 1)


@lru_cache(maxsize=1024)
def _form(problem: Problem) -> Form:
    """The problem's form, with the widest vectors that its shape can fill."""
    form = problem.form
    lanes = lanes_of(form.dtype)
    if not form.channels_last:
        narrow = lanes > 8 and problem.out_shape[2] <= lanes // 2
        return replace(form, vector=lanes // 2 if narrow else lanes)
    channels = problem.x_shape[3]
    source = min(lanes, _power_of_two_up_to(channels))
    # A vector of outputs may start in the middle of an input channel's.
    fed = channels * form.multiplier if source == channels else (source - 1) * form.multiplier + 1
    return replace(form, vector=min(lanes, _power_of_two_up_to(fed)), source_vector=source)


@cache
def _no_bias(dtype: np.dtype) -> np.ndarray:
    return np.empty(0, dtype)


def arguments(
    call: Call, problem: Problem, layout: str, x: Array, w: Array, bias: Array, out: Array
) -> tuple[Any, ...]:
    """The arguments of `tuned`."""
    x, out = x.transpose(problem.axes), out.transpose(problem.axes)
    if x.ndim == 3:
        x, out = x[None], out[None]
    if problem.form.channels_last and x.strides[3] != x.itemsize and x.shape[3] > 1:
        x = call.copy(x)
    if layout == "NCHW":
        w = (w[:, 0] if w.ndim == 4 else w).transpose(1, 2, 0)
    elif w.ndim == 4:
        w = w.reshape(*w.shape[:2], -1)
    arrays = x, w, _no_bias(x.dtype) if bias is None else bias, out
    if x.itemsize == 2:
        arrays = tuple(map(as_storage, arrays))
    return team(), *arrays, problem.padding, _form(problem)
