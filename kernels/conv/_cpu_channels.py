"""The CPU kernel for channels-last data: each vector holds neighbouring channels of one pixel.

A tile of output pixels stays in registers while the kernel walks along the channels. It finds its
inputs through a table of addresses, where padding points at zeros, so one piece of code serves the
borders, the interior and every view.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from kernels import _cpu as simd
from kernels._cpu import Pointer, Value, load, parallel_for, pointer, staged
from kernels.conv._cpu_common import Array, activate, elements, task_count
from kernels.conv._form import Axis, Form
from nbtune import constexpr

WEIGHT_BYTES = 192 << 10  # a task's packed weights, which set how many channels it takes
MOST_VECTORS = 256
PREFETCH_VECTORS = 10
TILES_PER_PACKING = 32


@simd.compile_time
@dataclass(frozen=True)
class PixelTile:
    """`rows` x `columns` output pixels by one vector of channels."""

    form: Form
    rows: int
    columns: int
    stream: bool

    @property
    def lanes(self) -> int:
        return self.form.vector

    @property
    def width(self) -> int:
        return self.form.columns.slots(self.columns)

    @property
    def sources(self) -> int:
        return self.form.rows.slots(self.rows) * self.width

    @property
    def packed(self) -> int:
        """The elements of one vector's weights and bias."""
        return (self.form.taps + 1) * self.lanes

    @property
    def vectors(self) -> int:
        """The most vectors of channels in a task."""
        return max(1, min(MOST_VECTORS, WEIGHT_BYTES // (self.packed * self.form.dtype.itemsize)))


@staged
def pixel_tile(form: Form, rows: int, columns: int, stream: bool) -> PixelTile:
    return PixelTile(form, rows, columns, stream)


def _tiles_along(axis: Axis, outputs: Value, size: int) -> tuple[Value, Value]:
    """How many lattices an axis has, and how many tiles each lattice."""
    span = axis.spacing * size
    return simd.minimum(outputs, axis.spacing), (outputs + span - 1) // span


@staged
def _count_tiles(tile: PixelTile, shape: tuple[Value, ...]) -> Value:
    down = _tiles_along(tile.form.rows, shape[1], tile.rows)
    across = _tiles_along(tile.form.columns, shape[2], tile.columns)
    return shape[0] * down[0] * down[1] * across[0] * across[1]


@staged
def _clamp(channel: Value, last: Value) -> Value:
    return simd.maximum(0, simd.minimum(channel, last))


@staged
def _scratch(tile: PixelTile, x: Pointer) -> list[Pointer]:
    """Room for the packed weights, for zeros, and for two tables of addresses."""
    table = tile.sources + tile.rows * tile.columns
    zeros = simd.stack((tile.vectors + 2) * tile.lanes, x.dtype)
    weights = simd.stack(tile.vectors * tile.packed, tile.form.dtype)
    return [weights, zeros, simd.stack(table, np.int64), simd.stack(table, np.int64)]


@staged
def _pack(
    tile: PixelTile,
    packed: Pointer,
    v: Value,
    w: Pointer,
    strides: Any,
    bias: Pointer,
    biased: Value,
    channel: Value,
) -> None:
    """Lay out one vector's weights, tap after tap, and then its bias."""
    columns, lanes = tile.form.columns.size, tile.lanes
    down, across, step = elements(w, strides)
    packed += v * tile.packed

    def copy(read: Any) -> None:
        def tap(k: Value, _: Any) -> None:
            simd.store(
                packed, k * lanes, read(k // columns * down + k % columns * across + channel * step)
            )

        simd.loop(0, tile.form.taps, tap)

    with simd.when(step == 1):
        copy(lambda at: load(w, at, lanes))
    with simd.when(step != 1):
        copy(lambda at: simd.gather(w, at, step, lanes))
    simd.store(packed, tile.form.taps * lanes, load(bias, channel, lanes, biased * lanes))


def _write_addresses(
    table: Pointer, base: Value, shape: Any, strides: Any, corner: Any, offsets: Any, outside: Any
) -> None:
    """Tabulate the pixels at `corner + offsets`, with `outside` for those beyond the image."""
    count, row_offset, column_offsets = offsets
    chunks = [column_offsets[at : at + 8] for at in range(0, len(column_offsets), 8)]
    columns = [simd.constant(chunk, np.int64) + corner[1] for chunk in chunks]

    def row(i: Value, _: Any) -> None:
        y = corner[0] + row_offset(i)
        for n, column in enumerate(columns):
            inside = (column >= 0) & (column < shape[2]) & ((y >= 0) & (y < shape[1]))
            places = column * strides[2] + (base + y * strides[1])
            simd.store(table, i * len(column_offsets) + 8 * n, simd.where(inside, places, outside))

    simd.loop(0, count, row)


@staged
def _locate(
    tile: PixelTile,
    table: Pointer,
    number: Value,
    source: Any,
    target: Any,
    padding: Any,
    zeros: Pointer,
) -> None:
    """Fill a table with the addresses of one tile's inputs, and then of its outputs."""
    (x, x_shape, x_strides), (out, shape, strides) = source, target
    rows, columns = tile.form.rows, tile.form.columns
    corner = []
    for axis, outputs, size in ((columns, shape[2], tile.columns), (rows, shape[1], tile.rows)):
        lattices, tiles = _tiles_along(axis, outputs, size)
        corner.insert(0, number % tiles * (axis.spacing * size) + number // tiles % lattices)
        number = number // tiles // lattices

    first = [corner[0] * rows.stride - padding[0], corner[1] * columns.stride - padding[1]]
    slots = rows.slots(tile.rows), rows.offset, [columns.offset(j) for j in range(tile.width)]
    image = simd.address(x) + number * x_strides[0]
    _write_addresses(table, image, x_shape, x_strides, first, slots, simd.address(zeros))
    pixels = (
        tile.rows,
        lambda i: i * rows.spacing,
        [j * columns.spacing for j in range(tile.columns)],
    )
    image = simd.address(out) + number * strides[0]
    _write_addresses(table + tile.sources, image, shape, strides, corner, pixels, 0)


@staged
def _lookahead(v: Value, count: Value, table: Pointer, upcoming: Pointer) -> tuple[Pointer, Value]:
    """Which tile to prefetch from at vector `v` of `count`, and how many vectors further on.

    Staying with the same pixels while they last keeps the number of pages in use within the TLB.
    """
    distance = simd.minimum(count, PREFETCH_VECTORS)
    wraps = v + distance >= count
    entries = simd.where(wraps, simd.address(upcoming), simd.address(table))
    return simd.at_address(entries, np.int64), simd.where(wraps, distance - count, distance)


@staged
def _convolve(
    tile: PixelTile,
    packed: Pointer,
    v: Value,
    table: Pointer,
    x: Pointer,
    at: Value,
    skip: Value,
    lookahead: Any,
) -> list[Value]:
    """One vector of channels of every pixel in the tile. Each input is loaded once."""
    rows, columns = tile.form.rows, tile.form.columns
    upcoming, ahead = lookahead[0], at + lookahead[1] * tile.lanes // tile.form.multiplier
    weights = packed + v * tile.packed
    feeds = (simd.iota(tile.lanes) + skip) // tile.form.multiplier

    def read(slot: Any) -> Value:
        vector = load(simd.at_address(table[slot], x.dtype), at, tile.form.source_vector)
        return vector if tile.form.multiplier == 1 else simd.pick(vector, feeds)

    def add_row(slot: Any, sums: list[Value], uses: list[tuple[int, Any]]) -> list[Value]:
        sums, inputs = list(sums), {}
        for j in range(tile.width - tile.columns * columns.step, tile.width):
            simd.prefetch(simd.at_address(upcoming[slot * tile.width + j], x.dtype), ahead, 2)
        for kx in range(columns.size):
            for i, ky in uses:
                weight = load(weights, (ky * columns.size + kx) * tile.lanes, tile.lanes)
                for j in range(tile.columns):
                    column, n = j * columns.step + kx, i * tile.columns + j
                    if column not in inputs:
                        inputs[column] = read(slot * tile.width + column)
                    sums[n] = simd.fma(weight, inputs[column], sums[n])
        return sums

    sums = [load(weights, tile.form.taps * tile.lanes, tile.lanes)] * (tile.rows * tile.columns)
    if tile.rows == 1:
        return simd.loop(0, rows.size, lambda ky, sums: add_row(ky, sums, [(0, ky)]), sums)
    for slot in range(rows.slots(tile.rows)):
        taps = [(i, slot - i * rows.step) for i in range(tile.rows)]
        sums = add_row(slot, sums, [(i, ky) for i, ky in taps if 0 <= ky < rows.size])
        if tile.form.taps > 9:
            simd.reload()
    return sums


@staged
def _write(
    tile: PixelTile,
    sums: Any,
    table: Pointer,
    out: Pointer,
    at: Value,
    shift: Value,
    lookahead: Any,
) -> None:
    """Store a tile. `shift` is not zero in a vector that was moved to stay within the channels."""
    table, upcoming = table + tile.sources, lookahead[0] + tile.sources
    results = [activate(tile.form, vector) for vector in sums]

    def each(put: Any) -> None:
        for n, vector in enumerate(results):
            place = table[n]
            with simd.when(place != 0):
                put(simd.at_address(place, out.dtype), vector, n)

    def cached(target: Pointer, vector: Value, n: int) -> None:
        simd.prefetch(
            simd.at_address(upcoming[n], out.dtype), at + lookahead[1] * tile.lanes, 2, True
        )
        # An ordinary store must keep off the lines that are streamed.
        lane = simd.iota(tile.lanes) + shift
        simd.store(target, at, vector, (lane >= 0) & (lane < tile.lanes) if tile.stream else None)

    if tile.stream:
        with simd.when(shift == 0):
            each(lambda target, vector, n: simd.store_streaming(target, at, vector))
    with simd.when(shift != 0 if tile.stream else True):
        each(cached)


def channel_vectors(
    team: Array,
    x: Array,
    w: Array,
    bias: Array,
    out: Array,
    padding: Any,
    FORM: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    STREAM: constexpr,
) -> None:
    LANES, MULTIPLIER = FORM.vector, FORM.multiplier

    def task(
        index: int,
        thread: int,
        x: Array,
        w: Array,
        bias: Array,
        out: Array,
        padding: Any,
        plan: Any,
    ) -> None:
        tile = pixel_tile(FORM, ROWS, COLUMNS, STREAM)
        tiles, parts, vectors, blocks, lead = plan
        block, part = index // parts, index % parts
        # Vectors that would overhang the channels move inwards, and repeat some of the work.
        first, stop = (
            vectors * block // blocks * LANES - lead,
            vectors * (block + 1) // blocks * LANES - lead,
        )
        count = (stop - first) // LANES
        last, x_last = out.shape[3] - LANES, x.shape[3] - FORM.source_vector
        x_first = min(_clamp(first, last) // MULTIPLIER, x_last)

        packed, zeros, table, upcoming = _scratch(tile, x)
        for v in range(count):
            _pack(
                tile, packed, v, w, w.strides, bias, bias.size > 0, _clamp(first + v * LANES, last)
            )
        for i in range(stop - first + LANES):
            zeros[i] = 0

        source = (pointer(x) + x_first, x.shape, x.strides)
        target = (pointer(out), out.shape, out.strides)
        begin = tiles * part // parts
        # Each turn locates the next tile, so that this one can prefetch it.
        for number in range(begin - 1, tiles * (part + 1) // parts):
            table, upcoming = upcoming, table
            _locate(tile, upcoming, min(number + 1, tiles - 1), source, target, padding, zeros)
            for v in range(count if number >= begin else 0):
                channel = _clamp(first + v * LANES, last)
                x_channel = min(channel // MULTIPLIER, x_last)
                skip = channel - x_channel * MULTIPLIER
                lookahead = _lookahead(v, count, table, upcoming)
                sums = _convolve(tile, packed, v, table, x, x_channel - x_first, skip, lookahead)
                _write(tile, sums, table, out, channel, channel - first - v * LANES, lookahead)
        simd.fence()

    tile = pixel_tile(FORM, ROWS, COLUMNS, STREAM)
    # Streaming stores must be aligned, so the first vector falls short by `lead` channels.
    lead = simd.address(out) // out.itemsize % LANES if STREAM else 0
    vectors = (out.shape[3] + lead + LANES - 1) // LANES
    tiles = _count_tiles(tile, out.shape)
    tasks = task_count(len(team), out.size * FORM.taps)
    # Tasks split the pixels while there are enough to repay packing the weights, then the channels.
    blocks = (vectors + tile.vectors - 1) // tile.vectors
    parts = max(1, min(tiles // TILES_PER_PACKING, (tasks + blocks - 1) // blocks))
    blocks = max(blocks, min(vectors, tasks // parts))
    plan = (tiles, parts, vectors, blocks, lead)
    parallel_for(team, blocks * parts, task, (x, w, bias, out, padding, plan))
