"""The CPU kernel for channels-first data: each vector holds neighbouring pixels of one row.

A band of one plane is copied into a buffer that stays in the L1 cache. The copy adds the padding,
converts the dtype and undoes the strides, so the register tile that follows has no bounds to check
and finds every input at a constant offset. While it computes, it prefetches the next band.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

from numba import njit

from nbtune import Config, autotune, cdiv, constexpr

from .. import _simd as simd
from .._simd import REGISTERS, Integer, PointerValue, Value, load, parallel_for, staged
from ._borders import locate
from ._cpu_common import (
    LONGEST_RUN,
    PIPELINE,
    Array,
    Filters,
    Images,
    Padding,
    activate,
    begin_run,
    close_outbox,
    describe_arrays,
    digits,
    each_layer,
    even_parts,
    is_large,
    plausible,
    redirect,
    reserve_outbox,
    send,
    task_count,
)
from ._spec import ZEROS, ConvSizes, ConvSpec, Dims, FilterSteps, Meta

# A tile's row and vector, a row of the filter, and the inputs that those two meet in.
Products = Iterator[tuple[int, int, int, Value]]

BAND_BYTES = 20 << 10  # what a band should occupy of the L1 cache
BUFFER_BYTES = 256 << 10  # the most scratch memory that it may reserve
WIDEST_BAND = 512
LONGEST_HALO = 64

ROW_TILES = (  # rows x vectors
    ((4, 3), (12, 1), (7, 2), (1, 8), (1, 1))
    if REGISTERS == 32
    else ((4, 2), (8, 1), (1, 8), (1, 1))
)
CONFIGS = [
    *(Config(ROWS=r, VECTORS=v, STREAM=False) for r, v in ROW_TILES),
    *(Config(ROWS=r, VECTORS=v, STREAM=True) for r, v in ROW_TILES if r * v > 1),
]


@simd.compile_time
@dataclass(frozen=True)
class RowTile:
    """`rows` output rows by `vectors` vectors of `lanes` pixels.

    The buffer holds each input row as one or more *strips*, in which the inputs of neighbouring
    outputs are neighbours. Taps share a strip, unless a large stride or dilation parts them.
    """

    spec: ConvSpec
    rows: int
    vectors: int
    stream: bool = False

    @property
    def lanes(self) -> int:
        return self.spec.vector

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def lines(self) -> int:
        """The cache lines that its outputs fill."""
        return cdiv(self.rows * self.columns * self.spec.dtype.itemsize, simd.CACHE_LINE)

    @property
    def inputs(self) -> int:
        """How many new inputs to prefetch for each tile."""
        return self.rows * self.columns * min(self.spec.rows.stride * self.spec.columns.stride, 4)

    @cached_property
    def shared_strips(self) -> bool:
        axis = self.spec.columns
        longest = max(LONGEST_HALO, 8 * axis.size)
        return axis.stride <= axis.size and axis.reach // axis.stride <= longest

    @cached_property
    def strips(self) -> range:
        """The input column at which each strip starts."""
        axis = self.spec.columns
        return range(axis.stride) if self.shared_strips else range(0, axis.reach, axis.dilation)

    @cached_property
    def halo(self) -> int:
        """How much longer a strip is than the outputs that it feeds."""
        axis = self.spec.columns
        return (axis.reach - 1) // axis.stride if self.shared_strips else 0

    def pitch_for(self, width: int) -> int:
        """A strip's length: an odd number of cache lines, which spreads rows over the cache."""
        line = simd.CACHE_LINE // self.spec.dtype.itemsize
        return (-(-(width + self.halo + self.lanes) // line) | 1) * line

    def bytes_for(self, width: int, tiles: int = 1) -> int:
        strips = self.spec.layers.size * self.spec.rows.slots(tiles * self.rows) * len(self.strips)
        return strips * self.pitch_for(width) * self.spec.dtype.itemsize

    @cached_property
    def width(self) -> int:
        """The most output columns in a band; 0 if not even one tile fits the buffer."""
        widths = range(self.columns, WIDEST_BAND + 1, self.columns)
        last_resort = self.columns if self.rows == self.vectors == 1 else 0
        return max((w for w in widths if self.bytes_for(w) <= BUFFER_BYTES), default=last_resort)

    @cached_property
    def depth(self) -> int:
        """The most tiles that a band has on top of each other."""
        fitting = (n for n in range(1, 65) if self.bytes_for(self.width, n) <= BUFFER_BYTES)
        return max(fitting, default=1)

    @cached_property
    def pitch(self) -> int:
        return self.pitch_for(self.width)

    @property
    def row_pitch(self) -> int:
        return len(self.strips) * self.pitch

    @property
    def layer_pitch(self) -> int:
        return self.spec.rows.slots(self.depth * self.rows) * self.row_pitch

    def layer_start(self, layer: Value, kz: Integer) -> Integer:
        """Where the buffer holds an output layer's inputs for a layer of the filter: a ring."""
        axis = self.spec.layers
        return (layer * axis.step + kz) % axis.size * self.layer_pitch if axis.size > 1 else 0


@staged
@lru_cache(maxsize=1024)
def row_tile(spec: ConvSpec, rows: int, vectors: int, stream: bool = False) -> RowTile:
    return RowTile(spec, rows, vectors, stream)


class BandGrid(NamedTuple):
    """A plane is cut into `lattices` x `down` x `across` bands, each `height` x `width`."""

    lattices: Value
    down: Integer
    across: Integer
    height: Integer
    width: Integer


@staged
def plan_bands(tile: RowTile, shape: Dims) -> BandGrid:
    rows = tile.spec.rows
    across, width = even_parts(shape.columns, tile.width // tile.columns, tile.columns)
    row_bytes = (width + tile.halo + tile.lanes) * (len(tile.strips) * tile.spec.dtype.itemsize)
    # A band is at least twice its halo, or copying halos would cost more than L1 saves.
    slots = simd.maximum(BAND_BYTES // (row_bytes * tile.spec.layers.size), 2 * rows.size)
    depth = simd.minimum(simd.maximum(slots // (rows.step * tile.rows), 1), tile.depth)
    down, height = even_parts((shape.rows + rows.spacing - 1) // rows.spacing, depth, tile.rows)
    return BandGrid(simd.minimum(shape.rows, rows.spacing), down, across, height, width)


class Band(NamedTuple):
    """A rectangle of one output plane; its rows are `spacing` apart."""

    image: Value
    channel: Value
    layer: Value
    row: Value
    column: Value
    rows: Value
    columns: Value
    opens: Value  # whether it is the first of the bands that share its range of rows


@staged
def find_band(tile: RowTile, number: Value, grid: BandGrid, shape: Dims) -> Band:
    lattices, down, across, height, width = grid
    spacing = tile.spec.rows.spacing
    # Layers come first, so that a band finds most of its inputs in the buffer already.
    layer, number = digits(number, (shape.layers if tile.spec.deep else 1,))
    right, lattice, below, channel, image = digits(number, (across, lattices, down, shape.channels))
    row, column = below * height * spacing + lattice, right * width
    rows = simd.minimum(height, (shape.rows - row + spacing - 1) // spacing)
    columns = simd.minimum(width, shape.columns - column)
    return Band(image, channel, layer, row, column, rows, columns, right + lattice == 0)


@staged
def band_buffers(tile: RowTile, lanes: int = 1) -> list[PointerValue]:
    """Room for a band, and `lanes` elements for each tap and the bias."""
    buffer = simd.scratch(
        tile.bytes_for(tile.width, tile.depth) // tile.spec.dtype.itemsize, tile.spec.dtype
    )
    return [buffer, simd.scratch((tile.spec.taps + 1) * lanes, tile.spec.dtype)]


@staged
def input_plane(tile: RowTile, band: Band, x: Images) -> PointerValue:
    return x.start + (
        band.image * x.steps.images + band.channel // tile.spec.multiplier * x.steps.channels
    )


@staged
def pack_band(
    tile: RowTile,
    buffer: PointerValue,
    band: Band,
    x: Images,
    padding: Padding,
    clean: Value,
    follows: Value,
) -> PointerValue:
    """Copy a band's inputs into the buffer, and return where its first one went.

    The copy is shifted so that the image's edge falls between two vectors. If `clean`, the last
    band had the same columns, and the vectors that are all padding are in place already. If it
    `follows`, the last band was the one whose number is one less.
    """
    spec, axis, lanes = tile.spec, tile.spec.layers, tile.lanes
    shift = (lanes - padding.left // spec.columns.stride % lanes) % lanes
    plane = input_plane(tile, band, x)
    if not spec.deep:
        _pack_layer(tile, buffer, band, x._replace(start=plane), padding, shift, clean)
        return buffer + shift

    def layer(kz: Value, _: object) -> None:
        position = band.layer * axis.stride - padding.front + kz * axis.dilation
        at, present = locate(position, x.shape.layers, axis.spread, spec.border)
        shape = x.shape._replace(rows=simd.where(present, x.shape.rows, 0))
        source = Images(plane + at * x.steps.layers, shape, x.steps)
        _pack_layer(
            tile, buffer + tile.layer_start(band.layer, kz), band, source, padding, shift, clean
        )

    kept = axis.size - axis.step if axis.spacing == 1 else 0
    simd.loop(simd.where(follows & (band.layer > 0), kept, 0), axis.size, layer, unroll=False)
    return buffer + shift


def _pack_layer(
    tile: RowTile,
    buffer: PointerValue,
    band: Band,
    x: Images,
    padding: Padding,
    shift: Value,
    clean: Value,
) -> None:
    """Copy a band's inputs from the one plane that `x` starts at."""
    plane, shape, down, across = x.start, x.shape, x.steps.rows, x.steps.columns
    rows, stride, lanes = tile.spec.rows, tile.spec.columns.stride, tile.lanes
    spread, border = tile.spec.columns.spread, tile.spec.border
    top, width = band.row * rows.stride - padding.top, shape.columns * spread
    left, span = (band.column - shift) * stride - padding.left, lanes * stride
    slots = rows.slots(_round_up(band.rows, tile.rows))
    vectors = (shift + _round_up(band.columns, tile.columns) + tile.halo + lanes - 1) // lanes

    def inside(first: Value, step: int) -> Value:
        below = [(edge - first + step - 1) // step for edge in (0, width)]
        return ~simd.first_lanes(below[0], lanes) & simd.first_lanes(below[1], lanes)

    def copy(start: Integer, stop: Integer, read: Callable[..., Value]) -> None:
        """Fill a range of vectors in each row; `read(line, first column, strip)` gives one."""

        def fill(
            target: PointerValue, line: PointerValue | None, read: Callable[..., Value]
        ) -> None:
            def vector(n: Value, _: object) -> None:
                for i, value in enumerate([read(line, left + n * span, s) for s in tile.strips]):
                    simd.store(target, i * tile.pitch + n * lanes, value)
                # With a stride, the multiply-adds are too few to prefetch it all among them.
                if stride > 1 and line is not None:
                    for i in range(2):
                        simd.prefetch(line, left + n * span + (32 + i) * lanes, 2)
                simd.reload()  # or LLVM turns this short loop into a call to memcpy

            simd.loop(start, stop, vector, unroll=False)

        def row(slot: Value, _: object) -> None:
            y, present = locate(top + rows.offset(slot), shape.rows, rows.spread, border)
            target = buffer + slot * tile.row_pitch
            with simd.when(present):
                fill(target, plane + y * down, read)
            with simd.when(~present):
                fill(target, None, zeros)

        simd.loop(0, slots, row, unroll=False)

    def zeros(*_: object) -> Value:
        return simd.broadcast(0, lanes, tile.spec.dtype)

    def adjacent(line: PointerValue, first: Value, strip: int, masked: bool = False) -> Value:
        if spread > 1:
            count, at = lanes // spread, first // spread
            part = load(line, at, count, shape.columns - at if masked else None)
            order = [count if i % spread else i // spread for i in range(lanes)]
            return simd.shuffle(part, simd.broadcast(0, count, part.dtype), order)
        places = [first + (strip - strip % stride + i * lanes) for i in range(stride)]
        parts = [load(line, at, lanes, inside(at, 1) if masked else None) for at in places]
        return simd.shuffle(parts[0], parts[-1], range(strip % stride, span, stride))

    def scattered(line: PointerValue, first: Value, strip: int) -> Value:
        on = inside(first + strip, stride)
        return simd.gather(line, (first + strip) * across, across * stride, lanes, on)

    def singly(spans: Callable[[Value, Value], tuple[Value, Value]], parts: int) -> None:
        """Copy columns one by one: in each strip, `spans(part, its first column)`."""

        def strip(n: Value, _: object) -> None:
            first = left + n // parts * tile.strips.step
            target = buffer + n // parts * tile.pitch

            def column(i: Value, _: object) -> None:
                at, there = locate(first + i * stride, shape.columns, spread, border)

                def row(slot: Value, _: object) -> None:
                    y, present = locate(top + rows.offset(slot), shape.rows, rows.spread, border)
                    with simd.when(there & present):
                        target[slot * tile.row_pitch + i] = plane[y * down + at * across]

                simd.loop(0, slots, row, unroll=False)

            simd.loop(*spans(n % parts, first), column, unroll=False)

        simd.loop(0, len(tile.strips) * parts, strip, unroll=False)

    def margin(side: Value, first: Value) -> tuple[Value, Value]:
        stop = shift + band.columns + tile.halo
        edge = (simd.maximum(side * width - first, 0) + stride - 1) // stride
        edge = simd.minimum(simd.maximum(edge, shift), stop)
        return simd.where(side, edge, shift), simd.where(side, stop, edge)

    if spread > 1 and (lanes % spread or not tile.shared_strips):
        copy(0, vectors, zeros)
        return singly(lambda _, first: (shift, vectors * lanes), 1)

    reach = (tile.strips[-1] // stride + lanes) * stride
    dense = ((across == 1) | (spread > 1)) & (stride <= 2)  # `x` is dense if it is to be spread
    begin = (simd.maximum(-left, 0) + span - 1) // span
    end = simd.minimum(simd.maximum(width - reach - left + span, 0) // span, vectors)
    if stride <= 2:
        with simd.when(dense & (begin < end)):
            copy(begin, end, adjacent)

    def edge(n: Value, _: object) -> None:
        first = left + n * span
        blank = (first + reach <= 0) | (first >= width)
        with simd.when(blank & ~clean):
            copy(n, n + 1, zeros)
        if stride <= 2:
            with simd.when(~blank & dense & ((n < begin) | (n >= end))):
                copy(n, n + 1, partial(adjacent, masked=True))
        with simd.when(~blank & ~dense):
            copy(n, n + 1, scattered)

    simd.loop(0, vectors, edge, unroll=False)
    if border != ZEROS:
        singly(margin, 2)


def _round_up(count: Value, unit: int) -> Value:
    return (count + unit - 1) // unit * unit


@staged
def _gather_weights(tile: RowTile, weights: PointerValue, filters: Filters, channel: Value) -> None:
    """Copy one channel's filter, column by column, in each layer."""
    w, (down, across, step) = filters.weights, filters.steps
    size = tile.spec.rows.size

    def layer(kz: Integer, _: object) -> None:
        source, target = (
            w + (channel * step + kz * size * down),
            weights + kz * tile.spec.layer_taps,
        )

        def column(kx: Value, _: object) -> None:
            for ky in range(size):
                target[kx * size + ky] = source[kx * across + ky * down]

        simd.loop(0, tile.spec.columns.size, column)

    each_layer(tile.spec, layer)


def pass_columns(
    tile: RowTile,
    corner: PointerValue,
    layer: Value,
    ahead: Sequence[tuple[PointerValue, int, bool]],
    add_column: Callable[[Integer, Products, Any], Any],
    state: Any,
) -> Any:
    """`state = add_column(its first tap, its products, state)` for each column of the filter.

    The tile's inputs start at `corner`. Each is loaded once for all the rows that it reaches.
    Among the products it prefetches, for each of `ahead`, (from where, how much, whether to write).
    """
    spec, rows, columns = tile.spec, tile.spec.rows, tile.spec.columns
    slots, requests = rows.slots(tile.rows), []
    for place, count, write in ahead:
        line = simd.CACHE_LINE // place.dtype.itemsize
        lines = -(-count // (line * columns.size * spec.layers.size))
        requests += [(place + i * line, lines * line, write) for i in range(lines)]

    def products(inputs: PointerValue, turn: Integer) -> Products:
        for slot in range(slots):
            for place, step, write in requests[
                len(requests) * slot // slots : len(requests) * (slot + 1) // slots
            ]:
                simd.prefetch(place, turn * step, 2, write)
            for v in range(tile.vectors):
                vector = load(inputs, slot * tile.row_pitch + v * tile.lanes, tile.lanes)
                for i in range(tile.rows):
                    if 0 <= (ky := slot - i * rows.step) < rows.size:
                        yield i, v, ky, vector

    def add_layer(kz: Integer, state: Any) -> Any:
        start = corner + tile.layer_start(layer, kz)

        def column(kx: Value, state: Any) -> Any:
            reach, turn = kx * columns.dilation, kz * columns.size + kx
            shift = reach % columns.stride * tile.pitch + reach // columns.stride
            inputs = start + (shift if tile.shared_strips else kx * tile.pitch)
            return add_column(turn * rows.size, products(inputs, turn), state)

        return simd.loop(0, columns.size, column, state, unroll=False)

    return each_layer(spec, add_layer, state)


@staged
def _convolve(
    tile: RowTile,
    corner: PointerValue,
    layer: Value,
    weights: PointerValue,
    bias: Value,
    ahead: tuple[PointerValue, ...],
) -> list[list[Value]]:
    """One tile. It prefetches a tile's worth of x and of the output from the pointers `ahead`."""

    def add_column(first: Integer, products: Products, sums: Any) -> list[list[Value]]:
        sums, taps = [list(line) for line in sums], {}
        for i, v, ky, vector in products:
            if ky not in taps:
                taps[ky] = weights[first + ky]
            sums[i][v] = simd.fma(taps[ky], vector, sums[i][v])
        return sums

    outputs = 0 if tile.stream else tile.rows * tile.columns
    wanted = (ahead[0], tile.inputs, False), (ahead[1], outputs, True)
    start = simd.full_tile(bias, tile.rows, tile.vectors, tile.lanes, tile.spec.dtype)
    return pass_columns(tile, corner, layer, wanted, add_column, start)


@staged
def corners(
    tile: RowTile, band: Band, x: Images, out: Images, padding: Padding
) -> tuple[PointerValue, PointerValue]:
    """About where the inputs that a band is the first to need start, and where its outputs do."""
    spec = tile.spec
    layer = band.layer * spec.layers.stride + (spec.layers.reach - 1 - padding.front)
    row = band.row * spec.rows.stride // spec.rows.spread
    column = band.column * spec.columns.stride // spec.columns.spread
    inputs = x.at(
        Dims(band.image, row, column, band.channel // spec.multiplier, layer // spec.layers.spread)
    )
    return inputs, out.at(Dims(band.image, band.row, band.column, band.channel, band.layer))


@staged
def _write(
    tile: RowTile,
    sums: list[list[Value]],
    outputs: PointerValue,
    down: Value,
    rows: Value,
    columns: Value,
) -> None:
    """Store as much of a tile as lies within `rows` and `columns`."""
    results = [[activate(tile.spec, vector) for vector in line] for line in sums]

    def each(put: Callable[[PointerValue, int, Value], None]) -> None:
        for i, line in enumerate(results):
            with simd.when(i < rows):
                for v, vector in enumerate(line):
                    put(outputs + i * down, v * tile.lanes, vector)

    with simd.when(columns >= tile.columns):
        each(simd.store)
    with simd.when(columns < tile.columns):
        each(lambda line, at, vector: simd.store(line, at, vector, columns - at))


@staged
def _can_stream(tile: RowTile, out: Images, rows: Value) -> Value:
    """Whether this many rows of a plane are one run of memory that fits the outbox."""
    fits = rows * out.shape.columns * out.start.bits.itemsize <= LONGEST_RUN
    return fits & (out.steps.rows == out.shape.columns) & tile.stream


def obstacle(meta: Meta) -> str | None:
    """Why a config cannot run a call, if it cannot."""
    if meta["SPEC"].channels_last:
        return "needs channels first"
    if meta["STREAM"] and meta["SPEC"].deep:
        return "streaming needs bands in the order of memory"
    fits = row_tile(meta["SPEC"], meta["ROWS"], meta["VECTORS"]).width
    return None if fits else "the tile's inputs do not fit its buffer"


def band_cost(spec: ConvSpec, sizes: ConvSizes, rows: int, vectors: int) -> float:
    down = cdiv(sizes.out_height, rows * spec.rows.spacing)
    work = max(rows * vectors, PIPELINE) * spec.rows.size + spec.rows.slots(rows) * vectors
    return down * cdiv(sizes.out_width, vectors * spec.vector) * work


def prune(configs: list[Config], meta: Meta) -> list[Config]:
    def cost(config: Config) -> float:
        return band_cost(meta["SPEC"], meta["sizes"], config["ROWS"], config["VECTORS"])

    tiles = plausible({c: cost(c) for c in configs if not c["STREAM"]}, 1.25)
    if not is_large(meta):
        return tiles
    streaming = [c for tile in tiles for c in configs if dict(c) == {**tile, "STREAM": True}]
    return tiles[:1] + streaming if streaming else tiles


@autotune(
    configs=CONFIGS,
    when=lambda meta: not obstacle(meta),
    prune_configs_by={"early_config_prune": prune},
)
@njit(nogil=True, error_model="numpy")
def row_vectors(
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
    ROWS: constexpr,
    VECTORS: constexpr,
    STREAM: constexpr,
) -> None:
    def task(
        index: int,
        thread: int,
        x: Images,
        filters: Filters,
        out: Images,
        padding: Padding,
        grid: BandGrid,
        shares: tuple[int, int],
    ) -> None:
        tile, (bands, tasks) = row_tile(SPEC, ROWS, VECTORS, STREAM), shares
        axis = tile.spec.rows
        buffer, weights = band_buffers(tile)
        # Prefetching runs through memory in order, one range of rows ahead, across planes.
        lead = min(grid.height * axis.spacing, out.shape.rows)
        per_row = (out.shape.columns + tile.columns - 1) // tile.columns
        x_pace = min(tile.rows, lead) * axis.stride * x.steps.rows // (per_row * axis.spread)
        out_pace = min(tile.rows, lead) * out.steps.rows // per_row
        x_ahead, out_ahead = x.start, out.start
        zeroed = 0
        outbox, streams = reserve_outbox(), _can_stream(tile, out, lead)
        group = grid.lattices * grid.across if streams else 1  # the bands of one run stay together
        groups = bands // group
        first = groups * index // tasks * group
        for number in range(first, groups * (index + 1) // tasks * group):
            band = find_band(tile, number, grid, out.shape)
            inputs = pack_band(tile, buffer, band, x, padding, band.rows <= zeroed, number > first)
            zeroed = max(zeroed, band.rows) if grid.across == 1 else 0
            _gather_weights(tile, weights, filters, band.channel)
            start = filters.bias[band.channel] if filters.biased else 0
            outputs = out.start + (
                band.image * out.steps.images
                + band.row * out.steps.rows
                + band.channel * out.steps.channels
            )
            if SPEC.deep:
                outputs += band.layer * out.steps.layers
                upcoming = find_band(tile, number + 1, grid, out.shape)
                x_ahead, out_ahead = corners(tile, upcoming, x, out, padding)
            elif band.opens:
                x_ahead = (
                    input_plane(tile, band, x)
                    + ((band.row + lead) * axis.stride + axis.reach) // axis.spread * x.steps.rows
                )
                out_ahead = outputs + lead * out.steps.rows
                if STREAM and streams:
                    count = min(lead, out.shape.rows - band.row) * out.shape.columns
                    outbox = begin_run(outbox, outputs, count)
            if STREAM:
                outputs = redirect(outbox, outputs)
            down = out.steps.rows * axis.spacing
            for row in range(0, band.rows, tile.rows):
                for column in range(0, band.columns, tile.columns):
                    corner = inputs + (row * axis.step * tile.row_pitch + column)
                    sums = _convolve(tile, corner, band.layer, weights, start, (x_ahead, out_ahead))
                    target = outputs + (row * down + band.column + column)
                    _write(tile, sums, target, down, band.rows - row, band.columns - column)
                    x_ahead += x_pace
                    out_ahead += out_pace
                    if STREAM:
                        outbox = send(outbox, tile.lines)
        if STREAM:
            close_outbox(outbox, out.start)

    images, filters, outputs, padding = describe_arrays(
        SPEC, (x, w, bias, out), sizes, x_steps, w_steps, out_steps
    )
    grid = plan_bands(row_tile(SPEC, ROWS, VECTORS), outputs.shape)
    bands = outputs.shape.images * outputs.shape.channels * grid.lattices * grid.down * grid.across
    bands *= outputs.shape.layers
    tasks = min(bands, task_count(len(team), outputs, SPEC.taps))
    parallel_for(team, tasks, task, (images, filters, outputs, padding, grid, (bands, tasks)))
