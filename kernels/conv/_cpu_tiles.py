"""The CPU kernel for channels-last images that the caches hold, and small filters.

A register tile covers two rows of a few pixels, and one vector of channels after another. It reads
its inputs where they are, once each, through a table in which padding points at zeros. With
nothing to prefetch and no ring to fill, it takes half the instructions of `channel_vectors`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from numba import njit

from nbtune import Config, autotune, cdiv, constexpr

from .. import _simd as simd
from .._simd import REGISTERS, Integer, PointerValue, Value, load, parallel_for, staged
from ._borders import locate
from ._cpu_common import (
    CACHED_BYTES,
    Array,
    Filters,
    Images,
    Padding,
    activate,
    describe_arrays,
    digits,
    is_large,
    shares_rows,
    task_count,
)
from ._spec import ZEROS, ConvSizes, ConvSpec, Dims, FilterAxis, FilterSteps, Meta

ROWS = 2
MOST_VECTORS = 32  # of channels, for one table
MOST_TAPS = 25
CONFIGS = [Config(COLUMNS=7 if REGISTERS == 32 else 4)]


@simd.compile_time
@dataclass(frozen=True)
class WindowTile:
    """`ROWS` by `columns` output pixels."""

    spec: ConvSpec
    columns: int

    @property
    def lanes(self) -> int:
        return simd.lanes_of(self.spec.dtype)

    @property
    def height(self) -> int:
        return self.spec.rows.slots(ROWS)

    @property
    def width(self) -> int:
        return self.spec.columns.slots(self.columns)

    @property
    def pitch(self) -> int:
        """Of the tables, which are written in whole vectors."""
        return cdiv(self.width, entries := simd.lanes_of(np.int64)) * entries


@staged
def window_tile(spec: ConvSpec, columns: int) -> WindowTile:
    return WindowTile(spec, columns)


class TileGrid(NamedTuple):
    """How many tiles cover an image, into how many parts its channels are cut, and the total."""

    across: Any
    down: Any
    parts: Value
    tiles: Value


@staged
def plan_tiles(tile: WindowTile, out: Images, threads: Any) -> TileGrid:
    images, height, width, channels, _ = out.shape
    vectors = cdiv(channels, tile.lanes)
    sharing = simd.where(shares_rows(tile.spec, out), 1, cdiv(threads, images))
    parts = simd.minimum(cdiv(vectors, MOST_VECTORS * sharing) * sharing, vectors)
    across, down = cdiv(width, tile.columns), cdiv(height, ROWS)
    return TileGrid(across, down, parts, images * parts * down * across)


class Tables(NamedTuple):
    """The addresses of a tile's pixels, and what stands for those that the arrays lack."""

    inputs: PointerValue
    outputs: PointerValue
    zeros: PointerValue
    spare: PointerValue


@staged
def reserve_tables(tile: WindowTile, x: Images, out: Images) -> Tables:
    zeros = simd.scratch(MOST_VECTORS * tile.lanes, x.start.dtype)
    blank = simd.broadcast(0, tile.lanes, tile.spec.dtype)
    simd.loop(0, MOST_VECTORS, lambda n, _: simd.store(zeros, n * tile.lanes, blank))
    # Unless they are pinned, LLVM takes the entries out of their vectors one by one.
    inputs, outputs = (
        simd.pinned(simd.scratch(rows * tile.pitch, np.int64)) for rows in (tile.height, ROWS)
    )
    return Tables(inputs, outputs, zeros, simd.scratch(MOST_VECTORS * tile.lanes, out.start.dtype))


Axis = Callable[[Integer], tuple[Value, Value]]  # where slots lie, and whether they exist


def _tabulate(
    table: PointerValue, size: tuple[int, int], array: Images, axes: tuple[Axis, Axis], other: Value
) -> None:
    """The addresses of `size` pixels of an array's first image, or `other` where it has none."""
    (height, pitch), entries, itemsize = size, simd.lanes_of(np.int64), array.start.bits.itemsize
    columns = [axes[1](simd.iota(entries, np.int64) + j) for j in range(0, pitch, entries)]
    offsets = [(at * (array.steps.columns * itemsize), inside) for at, inside in columns]
    for i in range(height):
        row, present = axes[0](i)
        line = simd.address(array.start + row * array.steps.rows)
        for j, (offset, inside) in enumerate(offsets):
            addresses = simd.where(inside & present, offset + line, other)
            simd.store(table, i * pitch + j * entries, addresses)


def _axis(axis: FilterAxis, corner: Value, size: Value, border: int) -> Axis:
    return lambda slots: locate(axis.offset(slots) + corner, size, axis.spread, border)


def _reader(tile: WindowTile, x: Images, channel: Value) -> Callable[[Value], Value]:
    """From a pixel's address to the inputs of the vector of outputs that starts at `channel`."""
    multiplier, lanes = tile.spec.multiplier, tile.lanes
    source = channel // multiplier
    feeds = (simd.iota(lanes) + (channel - source * multiplier)) // multiplier
    inside = simd.first_lanes(x.shape.channels - source, lanes)

    def read(address: Value) -> Value:
        pixel = simd.at_address(address, x.start.dtype)
        if multiplier == 1:
            return load(pixel, channel, lanes)
        return simd.pick(load(pixel, source, lanes, inside), feeds)

    return read


def _convolve(
    tile: WindowTile, tables: Tables, x: Images, filters: Filters, dtype: np.dtype, channel: Value
) -> None:
    """One vector of the tile's channels. `dtype` is the output's."""
    rows, columns, lanes = tile.spec.rows, tile.spec.columns, tile.lanes
    read, weights = _reader(tile, x, channel), filters.weights + channel

    @cache
    def taps(ky: int) -> list[Value]:
        places = simd.walk(weights + ky * filters.steps.rows, filters.steps.columns, columns.size)
        return [load(at, 0, lanes) for at in places]

    bias = load(filters.bias, channel, lanes, filters.biased * lanes)
    sums = [[bias] * tile.columns for _ in range(ROWS)]
    for i in range(tile.height):
        fed = {o: ky for o in range(ROWS) if 0 <= (ky := i - o * rows.step) < rows.size}
        for j in range(tile.width):
            value = read(tables.inputs[i * tile.pitch + j])
            for (o, ky), p in product(fed.items(), range(tile.columns)):
                if 0 <= (kx := j - p * columns.step) < columns.size:
                    sums[o][p] = simd.fma(taps(ky)[kx], value, sums[o][p])
        for o in (o for o, ky in fed.items() if ky == rows.size - 1):
            for p, total in enumerate(sums[o]):
                pixel = simd.at_address(tables.outputs[o * tile.pitch + p], dtype)
                simd.store(pixel, channel, activate(tile.spec, total))
        simd.reload()


@staged
def compute_tiles(
    tile: WindowTile,
    tables: Tables,
    grid: TileGrid,
    number: Value,
    stop: Value,
    x: Images,
    filters: Filters,
    out: Images,
    padding: Padding,
) -> Value:
    """The tiles from `number` to the end of their row, or to `stop`. Returns the next one's."""
    spec, lanes, single = tile.spec, tile.lanes, FilterAxis(1, 1, 1)
    start, down, part, image = digits(number, grid[:3])
    count = simd.minimum(grid.across - start, stop - number)
    x, out = (a._replace(start=a.start + image * a.steps.images) for a in (x, out))
    vectors = cdiv(out.shape.channels, lanes)
    first, last = (vectors * n // grid.parts for n in (part, part + 1))

    def channel_of(v: Value) -> Value:
        """The last vector moves inwards, and so repeats some of the one before."""
        return simd.minimum(v * lanes, out.shape.channels - lanes)

    zeros = simd.address(tables.zeros - channel_of(first) // spec.multiplier)
    spare, top = simd.address(tables.spare - channel_of(first)), down * ROWS

    def compute(across: Value, _: object) -> None:
        left = across * tile.columns
        inputs = (
            _axis(spec.rows, top * spec.rows.stride - padding.top, x.shape.rows, spec.border),
            _axis(
                spec.columns,
                left * spec.columns.stride - padding.left,
                x.shape.columns,
                spec.border,
            ),
        )
        outputs = (
            _axis(single, top, out.shape.rows, ZEROS),
            _axis(single, left, out.shape.columns, ZEROS),
        )
        _tabulate(tables.inputs, (tile.height, tile.pitch), x, inputs, zeros)
        _tabulate(tables.outputs, (ROWS, tile.pitch), out, outputs, spare)

        simd.reload()

        def vector(v: Value, _: object) -> None:
            _convolve(tile, tables, x, filters, out.start.dtype, simd.pinned(channel_of(v)))

        simd.loop(first, last, vector, unroll=False)

    simd.loop(start, start + count, compute, unroll=False)
    return number + count


def obstacle(meta: Meta) -> str | None:
    """Why a config cannot run a call, if it cannot."""
    spec = meta["SPEC"]
    if not spec.channels_last or spec.rank != 2 or meta["w_steps"].channels != 1:
        return "needs images and weights with channels last"
    if spec.taps > MOST_TAPS:
        return f"needs a filter of up to {MOST_TAPS} taps"
    if spec.rows.dilation > 1 or spec.columns.dilation > 1:
        return "needs a dilation of 1"
    if meta["sizes"].channels < (lanes := simd.lanes_of(spec.dtype)):
        return f"needs {lanes} channels"
    if spec.multiplier > 1 and meta["x"].itemsize == 2:
        return "needs a multiplier of 1 for 16-bit floats"
    return "needs an output that the caches can hold" if is_large(meta) else None


def is_unrivalled(meta: Meta) -> bool:
    """Whether this kernel is so sure to win that no other is worth the second it takes to compile.

    Every limit ends a class of sizes.
    """
    sizes = meta["sizes"]
    is_small = sizes.outputs * meta["out"].itemsize < CACHED_BYTES and meta["SPEC"].taps <= 9
    return is_small and sizes.out_height > 1 and sizes.out_width > 4 and not obstacle(meta)


@autotune(configs=CONFIGS, when=lambda meta: not obstacle(meta))
@njit(nogil=True, error_model="numpy")
def window_tiles(
    team: Array,
    x: Array,
    w: Array,
    bias: Array,
    out: Array,
    sizes: ConvSizes,
    x_steps: Dims,
    w_steps: FilterSteps,
    out_steps: Dims,
    SPEC: constexpr,
    COLUMNS: constexpr,
) -> None:
    def task(
        index: int,
        thread: int,
        x: Images,
        filters: Filters,
        out: Images,
        padding: Padding,
        grid: TileGrid,
        tasks: int,
    ) -> None:
        tile = window_tile(SPEC, COLUMNS)
        tables = reserve_tables(tile, x, out)
        number, stop = grid.tiles * index // tasks, grid.tiles * (index + 1) // tasks
        while number < stop:
            number = compute_tiles(tile, tables, grid, number, stop, x, filters, out, padding)

    images, filters, outputs, padding = describe_arrays(
        SPEC, (x, w, bias, out), sizes, x_steps, w_steps, out_steps
    )
    grid = plan_tiles(window_tile(SPEC, COLUMNS), outputs, len(team))
    tasks = min(grid.tiles, task_count(len(team), outputs, SPEC.taps))
    parallel_for(team, tasks, task, (images, filters, outputs, padding, grid, tasks))
