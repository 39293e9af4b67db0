"""The CPU kernel for channels-last data: each vector holds neighbouring channels of one pixel.

It walks down a *strip*: a few columns of the image, by a few cache lines of channels. Each row of
outputs reads its new inputs from memory, and leaves them in a ring buffer in the L1 cache for the
rows below. It finds them through a table of addresses in which padding points at zeros, so one
piece of code serves the borders, the interior and every view. Loads, stores and prefetches stand
among the multiply-adds, so that memory is busy while they run.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from numba import njit

from nbtune import Config, autotune, cdiv, constexpr

from .. import _simd as simd
from .._simd import CACHE_LINE, REGISTERS, Integer, PointerValue, Value, load, parallel_for, staged
from ._borders import locate
from ._cpu_common import (
    PIPELINE,
    Array,
    Filters,
    Images,
    Padding,
    activate,
    describe_arrays,
    each_layer,
    is_large,
    plausible,
    task_count,
)
from ._cpu_strips import (
    ChannelVector,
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
from ._cpu_tiles import is_unrivalled
from ._spec import ConvSizes, Dims, FilterAxis, FilterSteps, Meta

Reader = Callable[..., Value]  # from a slot of one row to the vector of inputs there
RowAdder = Callable[[PixelTile, PointerValue, Reader, Any], Any]

PREFETCH_ROWS = 3
MOST_UNROLLED = 400  # multiply-adds in straight-line code
L1_BYTES = 32 << 10
L2_BYTES = 384 << 10  # the part of it that a strip's ring and weights may take
SCRATCH_BYTES = 576 << 10

_WIDEST = (12, 8) if REGISTERS == 32 else (8,)
PIXEL_TILES = (  # columns, lines of channels, and whether to stream the output past the caches
    *((columns, 4, False) for columns in (*_WIDEST, *((14, 7) if REGISTERS == 32 else (7,)), 1)),
    *((columns, 1, False) for columns in (_WIDEST[0], 1)),
    *((columns, *rest) for columns in _WIDEST for rest in ((16, False), (4, True), (16, True))),
    (_WIDEST[0], 64, True),  # a page of each pixel, which Intel's prefetchers need
)
CONFIGS = [Config(COLUMNS=c, LINES=n, STREAM=s) for c, n, s in PIXEL_TILES]


@staged
def _pack_weights(tile: PixelTile, scratch: StripBuffers, vectors: Value, filters: Filters) -> None:
    """Lay out each vector's weights, tap after tap, and then its bias."""
    (down, across, step), size, lanes = filters.steps, tile.spec.columns.size, tile.lanes

    def pack(v: Value, _: object) -> None:
        packed, channel = scratch.weights + v * tile.filter, listed_vector(scratch, v).channel

        def copy(read: Callable[[Value], Value]) -> None:
            def tap(k: Value, _: object) -> None:
                at = k // size * down + k % size * across + channel * step
                simd.store(packed, k * lanes, read(at))

            simd.loop(0, tile.spec.taps, tap, unroll=tile.spec.taps <= 9)

        with simd.when(step == 1):
            copy(lambda at: load(filters.weights, at, lanes))
        with simd.when(step != 1):
            copy(lambda at: simd.gather(filters.weights, at, step, lanes))
        simd.store(
            packed,
            tile.spec.taps * lanes,
            load(filters.bias, channel, lanes, filters.biased * lanes),
        )

    simd.loop(0, vectors, pack, unroll=False)


def _locate(
    tile: PixelTile, strip: Strip, scratch: StripBuffers, x: Images, slot: Integer, n: Integer
) -> None:
    """Fill row `n` of each layer's table with the addresses of a row of inputs."""
    spec, itemsize = tile.spec, x.start.dtype.itemsize

    def moved(axis: FilterAxis, corner: Value, by: Integer, size: Value) -> tuple[Value, Value]:
        """How far an input lies from the strip's source, and whether there is one."""
        at, present = locate(corner + by, size, axis.spread, spec.border)
        return at - corner // axis.spread, present

    along = slot * (tile.span * spec.columns.stride) if spec.rank == 1 else 0
    down = 0 if spec.rank == 1 else spec.rows.offset(slot)

    def layer(kz: Integer, _: object) -> None:
        row, present = moved(spec.rows, strip.top, down, x.shape.rows)
        line = strip.source + row * x.steps.rows
        if spec.deep:
            back, there = moved(spec.layers, strip.front, kz * spec.layers.dilation, x.shape.layers)
            line, present = line + back * x.steps.layers, present & there
        for j in range(0, tile.width, 4):
            offsets = simd.constant([spec.columns.offset(j + i) for i in range(4)], np.int64)
            offsets, inside = moved(spec.columns, strip.left, offsets + along, x.shape.columns)
            places = offsets * (x.steps.columns * itemsize) + simd.address(line)
            entries = simd.where(inside & present, places, simd.address(scratch.zeros))
            simd.store(scratch.table, _table_row(tile, kz, n) + j, entries)

    each_layer(spec, layer)


def _table_row(tile: PixelTile, kz: Integer, n: Integer) -> Integer:
    return (kz * tile.spec.rows.step + n) * (cdiv(tile.width, 4) * 4)


def _reader(
    tile: PixelTile, strip: Strip, scratch: StripBuffers, x: Images, vector: ChannelVector
) -> Reader:
    """A function from an entry of the table to a vector's inputs there."""
    multiplier = tile.spec.multiplier
    skip = vector.channel - (strip.x_channel + vector.source) * multiplier
    feeds = (simd.iota(tile.lanes) + skip) // multiplier

    def read(entry: Integer) -> Value:
        pixel = simd.at_address(scratch.table[entry], x.start.dtype)
        inputs = load(pixel, vector.source, tile.spec.source_vector)
        return inputs if multiplier == 1 else simd.pick(inputs, feeds)

    return read


def lookahead(
    row: Integer, count: Integer, step: Value, here: PointerValue, there: PointerValue
) -> Value:
    """From `row` of a strip's `count` to the row to prefetch, which may be in the next strip."""
    distance = simd.minimum(count, PREFETCH_ROWS)
    leap = (simd.address(there) - simd.address(here)) // here.dtype.itemsize - count * step
    return distance * step + simd.where(row + distance < count, 0, leap)


def _later_inputs(
    tile: PixelTile, strips: tuple[Strip, Strip], x: Images, kz: Integer, slot: Integer
) -> PointerValue:
    (strip, upcoming), rows = strips, tile.spec.rows
    step = x.steps.rows * rows.dilation
    count, row = rows.slots(strip.rows), rows.offset(slot)
    if rows.spread > 1:
        count, slot, row = cdiv(count, rows.spread), slot // rows.spread, row // rows.spread
    ahead = lookahead(slot, count, step, strip.source, upcoming.source)
    back = kz * tile.spec.layers.dilation // tile.spec.layers.spread
    return strip.source + (back * x.steps.layers + row * x.steps.rows + ahead)


def _prefetch_inputs(tile: PixelTile, row: PointerValue, vector: ChannelVector) -> None:
    for at in simd.walk(row + vector.prefetched, vector.pace, tile.share):
        simd.prefetch(at, 0, 2)


@staged
def fill_ring(
    tile: PixelTile, strips: tuple[Strip, Strip], scratch: StripBuffers, vectors: Value, x: Images
) -> None:
    """Copy the rows that the first row of outputs expects to find in the ring."""

    def row(slot: Value, _: object) -> None:
        _locate(tile, strips[0], scratch, x, slot, 0)

        def layer(kz: Integer, _: object) -> None:
            later, first = _later_inputs(tile, strips, x, kz, slot), _table_row(tile, kz, 0)
            line = scratch.ring + (kz * tile.layer_ring + slot * (tile.width * tile.lanes))

            def copy(v: Value, _: object) -> None:
                vector, target = listed_vector(scratch, v), line + v * tile.ring
                read = _reader(tile, strips[0], scratch, x, vector)
                _prefetch_inputs(tile, later, vector)
                simd.loop(
                    0, tile.width, lambda j, _: simd.store(target, j * tile.lanes, read(first + j))
                )

            simd.loop(0, vectors, copy, unroll=False)

        each_layer(tile.spec, layer)

    simd.loop(0, tile.kept, row, unroll=False)


def tap_groups(tile: PixelTile) -> list[range]:
    """A row of the filter, in parts that fit the registers beside the tile."""
    size = tile.spec.columns.size
    rounds = cdiv(size, simd.REGISTERS - tile.columns - 1)
    return [range(size * n // rounds, size * (n + 1) // rounds) for n in range(rounds)]


def products(tile: PixelTile, group: range, read: Reader) -> Iterator[tuple[int, int, Value]]:
    """Each column of the tile with each tap of the group, and their input, which is read once."""
    step = tile.spec.columns.step
    for slot in range(tile.width):
        if fed := [j for j in range(tile.columns) if slot - j * step in group]:
            value = read(slot)
            yield from ((j, slot - j * step, value) for j in fed)


def _add_row(
    tile: PixelTile, weights: PointerValue, read: Reader, sums: list[Value]
) -> list[Value]:
    """Add one row of the filter. As many weights as fit stay in registers while the inputs pass."""
    sums = list(sums)
    for group in tap_groups(tile):
        taps = {kx: load(weights, kx * tile.lanes, tile.lanes) for kx in group}
        for j, kx, value in products(tile, group, read):
            sums[j] = simd.fma(taps[kx], value, sums[j])
        simd.reload()
    return sums


def _pass_layer(
    tile: PixelTile,
    ring: PointerValue,
    weights: PointerValue,
    row: Value,
    fresh: Callable[[Integer], Reader],
    add_row: RowAdder,
    state: Any,
) -> Any:
    """`add_row` for each row of a layer of the filter. `fresh(n)` reads its new row `n`."""
    rows, lanes = tile.spec.rows, tile.lanes

    def kept_row(ky: Integer) -> PointerValue:
        return simd.pinned(ring + (row * rows.step + ky) % tile.kept * (tile.width * lanes))

    def from_ring(ky: Integer) -> Reader:
        line = kept_row(ky)
        return lambda slot: load(line, slot * lanes, lanes)

    def from_memory(ky: Integer) -> Reader:
        return fresh(ky - tile.kept)

    def through_ring(ky: Integer) -> Reader:
        line, read, stored = kept_row(ky), from_memory(ky), set()

        def keep(slot: int) -> Value:
            if slot in stored:
                return load(line, slot * lanes, lanes)
            stored.add(slot)
            simd.store(line, slot * lanes, value := read(slot))
            return value

        return keep

    reused = max(tile.kept, rows.step)
    for span, reader in (
        (range(tile.kept), from_ring),
        (range(tile.kept, reused), from_memory),
        (range(reused, rows.size), through_ring),
    ):

        def add(ky: Integer, state: Any, reader: Callable[[Integer], Reader] = reader) -> Any:
            return add_row(tile, weights + ky * (tile.spec.columns.size * lanes), reader(ky), state)

        if len(span) > 1 and tile.spec.layer_taps * tile.columns > MOST_UNROLLED:
            state = simd.loop(span.start, span.stop, add, state, unroll=False)
        else:
            for ky in span:
                state = add(ky, state)
    return state


def locate_row(tile: PixelTile, strip: Strip, row: Value, scratch: StripBuffers, x: Images) -> None:
    """Tabulate the inputs that a row of outputs is the first to need."""
    first = row * tile.spec.rows.step + tile.kept
    simd.loop(0, tile.spec.rows.step, lambda n, _: _locate(tile, strip, scratch, x, first + n, n))


def pass_rows(
    tile: PixelTile,
    strips: tuple[Strip, Strip],
    row: Value,
    scratch: StripBuffers,
    x: Images,
    v: Value,
    weights: PointerValue,
    add_row: RowAdder,
    state: Any,
) -> Any:
    """`state = add_row(tile, its weights, its inputs, state)` for each row of the filter.

    That is for vector `v` of a row of outputs, after `locate_row`.
    """
    first = row * tile.spec.rows.step + tile.kept

    def layer(kz: Integer, state: Any) -> Any:
        def fresh(n: Integer) -> Reader:
            vector = listed_vector(scratch, v)
            _prefetch_inputs(tile, _later_inputs(tile, strips, x, kz, first + n), vector)
            read = _reader(tile, strips[0], scratch, x, vector)
            return lambda slot: read(_table_row(tile, kz, n) + slot)

        ring = scratch.ring + (v * tile.ring + kz * tile.layer_ring)
        own = weights + kz * (tile.spec.layer_taps * tile.lanes)
        return _pass_layer(tile, ring, own, row, fresh, add_row, state)

    return each_layer(tile.spec, layer, state)


def _write(
    tile: PixelTile,
    vector: ChannelVector,
    sums: list[Value],
    held: PointerValue,
    target: tuple[PointerValue, Value, Value],
) -> None:
    """Store a vector's results. `target` is (its first pixel, their step, where to prefetch)."""
    (start, step, ahead), lanes, pitch = target, tile.lanes, 2 * tile.line
    results = [activate(tile.spec, total) for total in sums]

    with simd.when(vector.direct):
        first = start - (tile.line - lanes) if tile.stream else start
        for j, at in enumerate(simd.walk(first, step, tile.columns)):
            if tile.stream:
                waiting = [
                    load(held, j * pitch + i * lanes, lanes) for i in range(tile.vectors - 1)
                ]
                for i, piece in enumerate([*waiting, results[j]]):
                    simd.store_streaming(at, i * lanes, piece)
            else:
                simd.prefetch(at, ahead, 2, True)
                simd.store(at, 0, results[j])

    def write_part(j: Value, _: object) -> None:
        at = start + (j * step + vector.skip - (vector.held & tile.line - 1))
        part = load(held, j * pitch + (vector.held & -tile.line) + vector.skip, tile.line)
        with simd.when(is_joined := (j < vector.joined) & tile.stream):
            simd.store_streaming(at, 0, part)
        with simd.when(~is_joined):
            simd.prefetch(at, ahead + vector.length - 1, 2, True)
            with simd.when(vector.length == tile.line):
                simd.store(at, 0, part)
            with simd.when(vector.length < tile.line):
                simd.store_first(at, 0, part, vector.length)

    with simd.when(vector.direct == 0):
        place = simd.pinned(held + vector.held)
        for j, result in enumerate(results):
            simd.store(place, j * pitch, result)
        with simd.when(vector.length):
            simd.loop(0, vector.columns, write_part, unroll=False)


@staged
def _compute_row(
    tile: PixelTile,
    strips: tuple[Strip, Strip],
    row: Value,
    scratch: StripBuffers,
    vectors: Value,
    x: Images,
    out: Images,
) -> None:
    """One row of a strip's outputs. `strips` are this one and the next."""
    (strip, upcoming), spec = strips, tile.spec
    locate_row(tile, strip, row, scratch, x)
    down, across = out.steps.rows * spec.rows.spacing, out.steps.columns * spec.columns.spacing
    outputs = strip.target + (row * down - strip.channel)
    ahead = lookahead(row, strip.rows, down, strip.target, upcoming.target)

    def compute(v: Value, _: object) -> None:
        weights = simd.pinned(scratch.weights + v * tile.filter)
        sums = [load(weights, spec.taps * tile.lanes, tile.lanes)] * tile.columns
        sums = pass_rows(tile, strips, row, scratch, x, v, weights, _add_row, sums)
        vector = listed_vector(scratch, v)
        _write(tile, vector, sums, scratch.results, (outputs + vector.channel, across, ahead))

    simd.loop(0, vectors, compute, unroll=False)


def _pixel_tile(meta: Meta) -> PixelTile:
    return PixelTile(meta["SPEC"], meta["COLUMNS"], meta["LINES"], meta["STREAM"])


def obstacle(meta: Meta) -> str | None:
    """Why a config cannot run a call, if it cannot."""
    tile = _pixel_tile(meta)
    if not tile.spec.channels_last:
        return "needs channels last"
    if (
        tile.nbytes > (L2_BYTES if tile.lines > 1 else SCRATCH_BYTES)
        and tile.columns * tile.lines > 1
    ):
        return f"needs {tile.nbytes >> 10} KiB of scratch memory"
    if tile.stream and (
        tile.line * meta["out"].itemsize != CACHE_LINE
        or any(step % tile.line for step in meta["out_steps"]._replace(channels=0))
    ):
        return "streaming needs pixels that are whole cache lines apart"
    return None


def tile_cost(sizes: ConvSizes, tile: PixelTile) -> float:
    work = max(tile.columns, PIPELINE) * tile.spec.columns.size + tile.width
    return cdiv(sizes.out_width, tile.span) * work


def prune(configs: list[Config], meta: Meta) -> list[Config]:
    legal = {_pixel_tile({**meta, **config}): config for config in configs}
    spec, sizes = meta["SPEC"], meta["sizes"]

    cost = partial(tile_cost, sizes)

    # Shorter runs of channels waste the memory's bandwidth, unless the filter is large.
    compact = any(
        tile.lines == 4 and tile.nbytes <= 2 * L1_BYTES for tile in legal if tile.columns > 1
    )
    plain = [tile for tile in legal if tile.lines == (4 if compact else 1) and not tile.stream]
    if spec.rank == 1:  # Only a sequence's last tile has a remainder, so one width serves all.
        plain = plain[:1]
    tiles = plausible({tile: cost(tile) for tile in plain}, 1.05)
    if compact and is_large(meta):
        # Long runs and streaming pay only for what comes from memory, in several lines a pixel.
        others = [
            t for t in legal if t not in plain and sizes.channels > max(2, t.lines // 4) * t.line
        ]
        least = min(map(cost, others), default=0)
        tiles += [tile for tile in others if tile.lines > 1 and cost(tile) == least][:4]
    return [legal[tile] for tile in tiles]


def contenders(configs: list[Config], meta: Meta) -> list[Config]:
    return [] if is_unrivalled(meta) else prune(configs, meta)


@autotune(
    configs=CONFIGS,
    when=lambda meta: not obstacle(meta),
    prune_configs_by={"early_config_prune": contenders},
)
@njit(nogil=True, error_model="numpy")
def channel_vectors(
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
    LINES: constexpr,
    STREAM: constexpr,
) -> None:
    def task(
        index: int,
        thread: int,
        x: Images,
        filters: Filters,
        out: Images,
        padding: Padding,
        grid: StripGrid,
        tasks: int,
    ) -> None:
        tile = pixel_tile(SPEC, COLUMNS, LINES, STREAM)
        scratch = reserve_scratch(tile, x)
        begin = grid.strips * index // tasks
        upcoming = find_strip(tile, begin, grid, x, out, padding)
        packed = out.shape.channels
        for number in range(begin, grid.strips * (index + 1) // tasks):
            strip, upcoming = upcoming, find_strip(tile, number + 1, grid, x, out, padding)
            vectors = list_vectors(tile, strip, scratch, x, out)
            if strip.channel != packed:
                _pack_weights(tile, scratch, vectors, filters)
                packed = strip.channel
            fill_ring(tile, (strip, upcoming), scratch, vectors, x)
            for row in range(strip.rows):
                _compute_row(tile, (strip, upcoming), row, scratch, vectors, x, out)
        simd.fence()

    images, filters, outputs, padding = describe_arrays(
        SPEC, (x, w, bias, out), sizes, x_steps, w_steps, out_steps
    )
    images, outputs = as_walked(pixel_tile(SPEC, COLUMNS, LINES, STREAM), images, outputs)
    grid = plan_strips(pixel_tile(SPEC, COLUMNS, LINES, STREAM), outputs, len(team))
    tasks = min(grid.strips, task_count(len(team), outputs, SPEC.taps))
    parallel_for(team, tasks, task, (images, filters, outputs, padding, grid, tasks))
