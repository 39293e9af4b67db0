"""The CPU kernels for the weights' gradient: the forward kernels' walks, with dy in the registers.

The pixels are cut into *parts* by the shapes alone, and each part's sums are written on their own.
So the order of adding depends neither on the threads nor on a race, which only varies the channels
that go together.
"""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import Any

import numpy as np
from numba import njit

from nbtune import Config, Tuned, autotune, constexpr, specialize

from .. import _simd as simd
from .._simd import Integer, PointerValue, Value, load, parallel_for, staged
from ._cpu_channels import (
    L1_BYTES,
    L2_BYTES,
    PIXEL_TILES,
    SCRATCH_BYTES,
    Reader,
    fill_ring,
    locate_row,
    lookahead,
    pass_rows,
    products,
    tap_groups,
    tile_cost,
)
from ._cpu_common import LARGE_BYTES, Array, Images, Padding, describe_arrays, task_count
from ._cpu_rows import (
    ROW_TILES,
    Band,
    BandGrid,
    Products,
    RowTile,
    band_buffers,
    band_cost,
    corners,
    find_band,
    pack_band,
    pass_columns,
    plan_bands,
    row_tile,
)
from ._cpu_strips import (
    PixelTile,
    Strip,
    StripBuffers,
    StripGrid,
    as_walked,
    find_strip,
    list_vectors,
    listed_vector,
    pixel_tile,
    plan_strips,
    reserve_scratch,
)
from ._spec import ConvSizes, ConvSpec, Dims, FilterSteps, Meta


def kernel_for(spec: ConvSpec, sizes: ConvSizes) -> tuple[Tuned, tuple[int, ...]]:
    """The kernel, and the tile that fits the sizes best."""
    if not spec.channels_last:
        fitting = [tile for tile in ROW_TILES if row_tile(spec, *tile).width]
        return row_products, min(fitting, key=lambda tile: band_cost(spec, sizes, *tile))
    widths = dict.fromkeys(tile[0] for tile in PIXEL_TILES)
    tiles = [PixelTile(spec, columns, 1, False) for columns in widths]
    tiles = [tile for tile in tiles if tile.nbytes <= SCRATCH_BYTES or tile.columns == 1]
    best = tiles[0] if spec.rank == 1 else min(tiles, key=lambda tile: tile_cost(sizes, tile))
    return channel_products, (best.columns,)


@staged
def _clear(sums: PointerValue, count: Integer, lanes: int) -> None:
    zero = simd.broadcast(0, lanes, sums.dtype)
    simd.loop(0, count, lambda n, _: simd.store(sums, n * lanes, zero), unroll=False)


def _increase(sums: PointerValue, number: Integer, by: Value) -> None:
    """A tile's sum is formed first, which keeps chains short and rounding errors small."""
    lanes = by.lanes or 1
    simd.store(sums, number * lanes, load(sums, number * lanes, lanes) + by)


def _multiply_add(totals: dict[int, Value], tap: int, a: Value, b: Value) -> None:
    totals[tap] = simd.fma(a, b, totals[tap]) if tap in totals else a * b


@staged
def _add_pixels(
    tile: PixelTile,
    strips: tuple[Strip, Strip],
    row: Value,
    scratch: StripBuffers,
    vectors: Value,
    x: Images,
    dy: Images,
) -> None:
    """Add one row of a strip to the sums, which lie where the forward kernel has its weights."""
    (strip, upcoming), spec = strips, tile.spec
    locate_row(tile, strip, row, scratch, x)
    down, across = dy.steps.rows * spec.rows.spacing, dy.steps.columns * spec.columns.spacing
    ahead = lookahead(row, strip.rows, down, strip.target, upcoming.target)
    first, table = (
        listed_vector(scratch, simd.cast(0, np.int64)).channel,
        simd.scratch(tile.columns, np.int64),
    )
    for j in range(tile.columns):
        pixel = strip.target + (row * down + j * across + first - strip.channel)
        table[j] = simd.where(j < strip.columns, simd.address(pixel), simd.address(scratch.zeros))

    def vector(v: Value, _: object) -> None:
        offset, gradients = listed_vector(scratch, v).channel - first, []
        for j in range(tile.columns):
            pixel = simd.at_address(table[j], dy.start.dtype) + offset
            gradients.append(load(pixel, 0, tile.lanes))
            simd.prefetch(pixel, ahead, 2)

        def add_row(tile: PixelTile, sums: PointerValue, read: Reader, state: Any) -> Any:
            for group in tap_groups(tile):
                totals: dict[int, Value] = {}
                for j, kx, value in products(tile, group, read):
                    _multiply_add(totals, kx, gradients[j], value)
                for kx, total in totals.items():
                    _increase(sums, kx, total)
                simd.reload()
            return state

        sums = simd.pinned(scratch.weights + v * tile.filter)
        _increase(sums, spec.taps, reduce(add, gradients))
        pass_rows(tile, strips, row, scratch, x, v, sums, add_row, ())

    simd.loop(0, vectors, vector, unroll=False)


@staged
def _write_vectors(
    tile: PixelTile, scratch: StripBuffers, vectors: Value, target: PointerValue, channels: Value
) -> None:
    def vector(v: Value, _: object) -> None:
        sums, first = scratch.weights + v * tile.filter, target + listed_vector(scratch, v).channel

        def tap(k: Value, _: object) -> None:
            simd.store(first, k * channels, load(sums, k * tile.lanes, tile.lanes))

        simd.loop(0, tile.spec.taps + 1, tap, unroll=False)

    simd.loop(0, vectors, vector, unroll=False)


def _is_large(meta: Meta) -> bool:
    return meta["sizes"].outputs * meta["dy"].itemsize >= LARGE_BYTES


def _key(meta: Meta) -> tuple[int, bool]:
    return meta["sizes"].channels, _is_large(meta)


def _nbytes(meta: Meta, lines: int) -> int:
    return PixelTile(meta["SPEC"], meta["COLUMNS"], lines, False).nbytes


def _prune(configs: list[Config], meta: Meta) -> list[Config]:
    """Four lines if L1 about holds them, and longer runs too for what comes from memory."""
    wanted = [4] if _nbytes(meta, 4) <= 2 * L1_BYTES else [1]
    wanted += [16] * (
        wanted == [4] and _is_large(meta) and meta["sizes"].channels > 4 * meta["SPEC"].vector
    )
    return [config for config in configs if config["LINES"] in wanted]


@autotune(
    configs=[Config(LINES=lines) for lines in (4, 16, 1)],
    key=["team", _key],
    outputs=["sums"],
    when=lambda meta: meta["LINES"] == 1 or _nbytes(meta, meta["LINES"]) <= L2_BYTES,
    prune_configs_by={"early_config_prune": _prune},
)
@njit(nogil=True, error_model="numpy")
def channel_products(
    team: Array,
    dy: Array,
    x: Array,
    sums: Array,
    parts: int,
    sizes: ConvSizes,
    x_steps: Dims,
    dy_steps: Dims,
    SPEC: constexpr,
    COLUMNS: constexpr,
    LINES: constexpr,
) -> None:
    def task(
        index: int,
        thread: int,
        x: Images,
        dy: Images,
        sums: PointerValue,
        padding: Padding,
        grid: StripGrid,
        shares: tuple[int, int],
    ) -> None:
        tile, (parts, tasks) = pixel_tile(SPEC, COLUMNS, LINES, False), shares
        scratch = reserve_scratch(tile, x)
        places, units = grid.strips // grid.blocks, parts * grid.blocks
        for unit in range(units * index // tasks, units * (index + 1) // tasks):
            part, block = unit // grid.blocks, unit % grid.blocks
            begin = places * part // parts
            upcoming = find_strip(tile, begin * grid.blocks + block, grid, x, dy, padding)
            vectors = list_vectors(tile, upcoming, scratch, x, dy)
            _clear(scratch.weights, vectors * (SPEC.taps + 1), tile.lanes)
            for place in range(begin, places * (part + 1) // parts):
                strip = upcoming
                upcoming = find_strip(tile, (place + 1) * grid.blocks + block, grid, x, dy, padding)
                fill_ring(tile, (strip, upcoming), scratch, vectors, x)
                for row in range(strip.rows):
                    _add_pixels(tile, (strip, upcoming), row, scratch, vectors, x, dy)
            target = sums + part * (SPEC.taps + 1) * dy.shape.channels
            _write_vectors(tile, scratch, vectors, target, dy.shape.channels)

    images, filters, gradients, padding = describe_arrays(
        SPEC, (x, sums, sums, dy), sizes, x_steps, FilterSteps(0, 0, 0), dy_steps
    )
    images, gradients = as_walked(pixel_tile(SPEC, COLUMNS, LINES, False), images, gradients)
    grid = plan_strips(pixel_tile(SPEC, COLUMNS, LINES, False), gradients, 1)
    tasks = min(parts * grid.blocks, task_count(len(team), gradients, SPEC.taps))
    arguments = images, gradients, filters.weights, padding, grid, (parts, tasks)
    parallel_for(team, tasks, task, arguments)


@staged
def _add_tile(
    tile: RowTile,
    corner: PointerValue,
    band: Band,
    place: tuple[Value, Value],
    dy: Images,
    sums: PointerValue,
    ahead: tuple[PointerValue, PointerValue],
) -> None:
    """Add the tile at a row and column of the band to the sums: a vector for each tap."""
    (row, column), axis, lanes = place, tile.spec.rows, tile.lanes
    first = Dims(
        band.image, band.row + row * axis.spacing, band.column + column, band.channel, band.layer
    )
    start, gradients = dy.at(first), []
    for i in range(tile.rows):
        line = start + i * axis.spacing * dy.steps.rows
        count = simd.where(row + i < band.rows, band.columns - column, 0)
        gradients.append(
            [load(line, v * lanes, lanes, count - v * lanes) for v in range(tile.vectors)]
        )

    def add_column(first: Integer, products: Products, state: Any) -> Any:
        totals: dict[int, Value] = {}
        for i, v, ky, vector in products:
            _multiply_add(totals, ky, gradients[i][v], vector)
            if (i, v) == (tile.rows - 1, tile.vectors - 1):
                _increase(sums, first + ky, totals.pop(ky))
        return state

    _increase(sums, tile.spec.taps, reduce(add, [each for line in gradients for each in line]))
    wanted = (ahead[0], tile.inputs, False), (ahead[1], tile.rows * tile.columns, False)
    pass_columns(tile, corner, band.layer, wanted, add_column, ())


@staged
def _write_totals(tile: RowTile, sums: PointerValue, target: PointerValue, channels: Value) -> None:
    """Add up each tap's lanes. The sums lie column by column, and the totals row by row."""
    spec, rows = tile.spec, tile.spec.rows.size

    def tap(k: Value, _: object) -> None:
        total, size = load(sums, k * tile.lanes, tile.lanes), tile.lanes
        while size := size // 2:
            low, high = (simd.shuffle(total, total, range(at, at + size)) for at in (0, size))
            total = low + high
        within = k % spec.layer_taps
        target[(k - within + within % rows * spec.columns.size + within // rows) * channels] = (
            total[0]
        )

    simd.loop(0, spec.taps + 1, tap, unroll=False)


@staged
def _nth_band(
    tile: RowTile, n: Value, channel: Value, count: Value, grid: BandGrid, shape: Dims
) -> Band:
    """One of a channel's bands, of which each image has `count`. The next channel's follow them."""
    image = n // count
    plane = simd.where(image < shape.images, image * shape.channels + channel, channel + 1)
    return find_band(tile, plane * count + n % count, grid, shape)


@specialize
@njit(nogil=True, error_model="numpy")
def row_products(
    team: Array,
    dy: Array,
    x: Array,
    sums: Array,
    parts: int,
    sizes: ConvSizes,
    x_steps: Dims,
    dy_steps: Dims,
    SPEC: constexpr,
    ROWS: constexpr,
    VECTORS: constexpr,
) -> None:
    def task(
        index: int,
        thread: int,
        x: Images,
        dy: Images,
        sums: PointerValue,
        padding: Padding,
        grid: BandGrid,
        shares: tuple[int, int],
    ) -> None:
        tile, (parts, tasks) = row_tile(SPEC, ROWS, VECTORS), shares
        axis, channels = tile.spec.rows, dy.shape.channels
        buffer, totals = band_buffers(tile, tile.lanes)
        count = grid.lattices * grid.down * grid.across * dy.shape.layers
        bands, units = count * dy.shape.images, parts * channels
        per_row, tall = (
            (dy.shape.columns + tile.columns - 1) // tile.columns,
            min(tile.rows, dy.shape.rows),
        )
        x_pace = tall * axis.stride * x.shape.columns // per_row
        dy_pace = tall * dy.shape.columns // per_row
        zeroed = 0
        for unit in range(units * index // tasks, units * (index + 1) // tasks):
            channel, part = unit // parts, unit % parts
            begin = bands * part // parts
            upcoming = _nth_band(tile, begin, channel, count, grid, dy.shape)
            _clear(totals, SPEC.taps + 1, tile.lanes)
            for n in range(begin, bands * (part + 1) // parts):
                band, upcoming = upcoming, _nth_band(tile, n + 1, channel, count, grid, dy.shape)
                inputs = pack_band(tile, buffer, band, x, padding, band.rows <= zeroed, n > begin)
                zeroed = max(zeroed, band.rows) if grid.across == 1 else 0
                x_ahead, dy_ahead = corners(tile, upcoming, x, dy, padding)
                for row in range(0, band.rows, tile.rows):
                    for column in range(0, band.columns, tile.columns):
                        corner = inputs + (row * axis.step * tile.row_pitch + column)
                        _add_tile(
                            tile, corner, band, (row, column), dy, totals, (x_ahead, dy_ahead)
                        )
                        x_ahead += x_pace
                        dy_ahead += dy_pace
            _write_totals(
                tile, totals, sums + (part * (SPEC.taps + 1) * channels + channel), channels
            )

    images, filters, gradients, padding = describe_arrays(
        SPEC, (x, sums, sums, dy), sizes, x_steps, FilterSteps(0, 0, 0), dy_steps
    )
    grid = plan_bands(row_tile(SPEC, ROWS, VECTORS), gradients.shape)
    tasks = min(parts * sizes.channels, task_count(len(team), gradients, SPEC.taps))
    arguments = images, gradients, filters.weights, padding, grid, (parts, tasks)
    parallel_for(team, tasks, task, arguments)
