"""The CPU strategies and their tilings, raced as one operation set."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from kernels._cpu import CACHE_LINE, REGISTERS, as_storage, lanes_of, team
from kernels._operands import Call, flat
from kernels._operands.views import flattener
from kernels.conv._cpu_channels import PixelTile, channel_vectors
from kernels.conv._cpu_common import Array, Ints
from kernels.conv._cpu_rows import row_tile, row_vectors
from kernels.conv._form import Form
from kernels.conv._problem import Problem
from nbtune import OperationSet, autotune, cdiv, space

Meta = Any

LARGE_BYTES = 8 << 20  # a smaller output is better left in the caches for the next layer
L1_BYTES = 32 << 10
L2_BYTES = 256 << 10  # the part of it that a strip's ring and weights may take
STACK_BYTES = 576 << 10
PIPELINE = 8  # the sums that it takes to keep the multiply-add units busy

PIXEL_COLUMNS = (12, 14, 8, 7, 4, 1) if REGISTERS == 32 else (8, 7, 4, 1)
ROW_TILES = (  # rows x vectors
    ((4, 3), (12, 1), (7, 2), (1, 8), (1, 1))
    if REGISTERS == 32
    else ((4, 2), (8, 1), (1, 8), (1, 1))
)


def _plausible(costs: dict[Any, float], slack: float) -> list[Any]:
    """The cheapest tile, and the next if it comes close. Each takes most of a second to compile."""
    best = min(costs.values())
    return [
        tile for tile in sorted(costs, key=costs.__getitem__)[:2] if costs[tile] <= slack * best
    ]


@lru_cache(maxsize=1024)
def _pixel_tiles(form: Form, sizes: Ints, steps: Ints, itemsize: int) -> list[PixelTile]:
    """The tilings of `channel_vectors` that are legal and plausible for a shape."""
    width, channels = sizes[6:8]

    def cost(tile: PixelTile) -> float:
        strips = cdiv(width, tile.columns * form.columns.spacing)
        return strips * (max(tile.columns, PIPELINE) * form.columns.size + tile.width)

    def lines(columns: int) -> int:
        """Shorter runs of channels waste the memory's bandwidth, unless the filter is large."""
        return 4 if PixelTile(form, columns, 4, False).nbytes <= 2 * L1_BYTES else 1

    single = [PixelTile(form, columns, lines(columns), False) for columns in PIXEL_COLUMNS]
    fitting = [tile for tile in single if tile.nbytes <= STACK_BYTES or tile.columns == 1]
    tiles = _plausible({tile: cost(tile) for tile in fitting}, 1.05)
    if prod(sizes[4:8]) * itemsize < LARGE_BYTES:
        return tiles
    deep = replace(tiles[0], lines=16)
    if channels > 4 * form.vector and deep.nbytes <= L2_BYTES:
        tiles.append(deep)
    # Only whole, aligned cache lines can be streamed.
    aligned = not any(step % form.vector for step in steps[4:7])
    if aligned and form.vector * itemsize == CACHE_LINE and channels > 2 * form.vector:
        tiles += [replace(tile, stream=True) for tile in tiles]
    return tiles


def _pixels_suit(meta: Meta) -> bool:
    form, itemsize = meta["FORM"], meta["out"].itemsize
    tile = PixelTile(form, meta["COLUMNS"], meta["LINES"], meta["STREAM"])
    return form.channels_last and tile in _pixel_tiles(form, meta["sizes"], meta["steps"], itemsize)


@lru_cache(maxsize=1024)
def _row_tiles(form: Form, height: int, width: int) -> list[tuple[int, int]]:
    """The tiles of `row_vectors` that fit their buffer and waste the least of the image."""

    def cost(rows: int, vectors: int) -> float:
        count = cdiv(height, rows * form.rows.spacing) * cdiv(width, vectors * form.vector)
        loads = form.rows.slots(rows) * vectors
        return count * (max(rows * vectors, PIPELINE) * form.rows.size + loads)

    return _plausible(
        {tile: cost(*tile) for tile in ROW_TILES if row_tile(form, *tile).width}, 1.25
    )


def _rows_suit(meta: Meta) -> bool:
    form, tile = meta["FORM"], (meta["ROWS"], meta["VECTORS"])
    return not form.channels_last and tile in _row_tiles(form, *meta["sizes"][5:7])


tuned = OperationSet(
    "depthwise_cpu",
    key=["team", lambda meta: meta["sizes"][:8], "steps"],
    outputs=["out"],
    flops=lambda meta: 2 * prod(meta["sizes"][4:8]) * meta["FORM"].taps,
    nbytes=lambda meta: (prod(meta["sizes"][:4]) + prod(meta["sizes"][4:8])) * meta["x"].itemsize,
)
_compile = njit(nogil=True, error_model="numpy")
tuned.candidate(
    autotune(
        configs=space(STREAM=[False, True], LINES=[4, 1, 16], COLUMNS=PIXEL_COLUMNS),
        when=_pixels_suit,
    )(_compile(channel_vectors))
)
tuned.candidate(
    autotune(
        configs=[{"ROWS": rows, "VECTORS": vectors} for rows, vectors in ROW_TILES],
        when=_rows_suit,
    )(_compile(row_vectors))
)


def _power_of_two_up_to(number: int) -> int:
    return 1 << (number.bit_length() - 1)


def _form(problem: Problem) -> Form:
    """The problem's form, with the widest vectors that its shape can fill."""
    form = problem.form
    lanes = lanes_of(form.dtype)
    if not form.channels_last:
        narrow = lanes > 8 and problem.out_shape[2] <= lanes // 2
        return replace(form, vector=lanes // 2 if narrow else lanes)
    channels = problem.x_shape[3]
    source = min(lanes, _power_of_two_up_to(channels))
    outputs = channels * form.multiplier
    # A vector of outputs may start in the middle of an input channel's.
    fed = outputs if source in (channels, lanes) else (source - 1) * form.multiplier + 1
    line = min(CACHE_LINE // form.dtype.itemsize, _power_of_two_up_to(fed))
    return replace(form, vector=line, source_vector=source)


class _Layout(NamedTuple):
    """What all calls with one problem and one set of strides and flags share."""

    flatten_x: Callable[[Array], Array]
    flatten_out: Callable[[Array], Array]
    constants: tuple[Any, ...]
    shortcut: Callable[..., None]


def _flatten_half(array: Array) -> Array:
    return as_storage(flat(array)[0])


@lru_cache(maxsize=1024)
def _layout(
    problem: Problem,
    taps_last: bool,
    strides: tuple[Ints, Ints],
    dtype: np.dtype,
    biased: bool,
    *_: Any,
) -> _Layout:
    """The last arguments are what else a shortcut must not be shared across."""
    form, shapes = _form(problem), (problem.x_shape, problem.out_shape)
    steps, flatteners = [], []
    for shape, given in zip(shapes, strides, strict=True):
        steps += problem.steps([stride // dtype.itemsize for stride in given])
        in_bytes = tuple(step * dtype.itemsize for step in steps[-4:])
        half = dtype.itemsize == 2
        flatteners.append(_flatten_half if half else flattener(dtype, shape, in_bytes, False))
    size, channels = form.columns.size, problem.out_shape[3]
    steps += (size, 1, form.taps) if taps_last else (size * channels, channels, 1)
    sizes = (*problem.x_shape, *problem.out_shape, *problem.padding, int(biased))
    return _Layout(flatteners[0], flatteners[1], (sizes, tuple(steps), form), tuned.shortcut())


def launch_of(
    call: Call, problem: Problem, layout: str, x: Array, w: Array, bias: Array, out: Array
) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """The quickest way to call `tuned`, and its arguments."""
    scattered = x.strides[problem.inner_axis] != x.itemsize
    if scattered and problem.form.channels_last and problem.x_shape[3] > 1:
        x = call.copy(x, order=problem.order)
    threads, w, biased = team(), w.ravel(), bias is not None
    bias = bias if biased else w
    if x.itemsize == 2:
        w, bias = as_storage(w), as_storage(bias)
    flatten_x, flatten_out, constants, shortcut = _layout(
        problem,
        layout == "NCHW",
        (x.strides, out.strides),
        x.dtype,
        biased,
        len(threads),
        x.flags.writeable,
        w.flags.writeable,
        bias.flags.writeable,
    )
    return shortcut, (threads, flatten_x(x), w, bias, flatten_out(out), *constants)
