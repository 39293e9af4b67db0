"""The CUDA kernels that keep a tile of outputs in each thread's registers.

A thread reads each input of its tile once, in vectors, and adds it to every output that it reaches.
Neighbouring tiles read each other's borders again, from the L1 cache.
"""

from __future__ import annotations

from math import gcd
from typing import Any

from numba import cuda

from nbtune import Config, autotune, cdiv, constexpr

from ..primitives import (
    convert,
    fma,
    index,
    index_range,
    load,
    pointer,
    registers,
    shared,
    shuffle_down,
    shuffle_up,
    store,
    unroll,
)
from ..primitives._index import Index
from ..primitives._memory import Pointer
from ._cuda_common import (
    FEWEST_BLOCKS,
    SHARED_BYTES,
    Array,
    Coverage,
    activate,
    advance,
    as_indices,
    as_wide_as,
    contenders,
    inside,
    load_afresh,
    load_span,
    locate,
    repeat,
    split,
    thread_number,
)
from ._spec import ConvSizes, ConvSpec, Dims, FilterAxis, Meta

GROUP_CHANNELS = 64  # the most channels that a block of `channel_tiles` takes
WARP = 32
BLOCK = 128
MOST_REGISTERS = 200  # for a tile's sums and the weights and inputs that are in use at one time
MOST_UNROLLED = 3200  # multiply-adds in a thread's straight-line code
NARROW = 2**31 - 2**22  # 32-bit indices stay below this, which leaves room for a tile's overhang
LONGEST_STEP = 2**16  # strides and dilations beyond this are left to the plain kernel

CHANNEL_CONFIGS = [
    Config(ROWS=r, COLUMNS=c) for r, c in ((2, 4), (4, 4), (2, 8), (2, 2), (1, 4), (1, 8))
]
ROW_CONFIGS = [Config(ROWS=rows, block=BLOCK) for rows in (8, 12, 4, 1)]
PLAIN_CONFIGS = [Config(block=256)]


def _tiles(axis: FilterAxis, outputs: int, size: int) -> int:
    return cdiv(outputs, size * axis.spacing) * axis.spacing


def _tile_obstacle(
    spec: ConvSpec, sizes: ConvSizes, threads: int, held: int, outputs: int
) -> str | None:
    """Why a thread cannot compute `outputs` with `held` values in registers, if it cannot."""
    if max(axis.stride * axis.dilation for axis in spec.axes) > LONGEST_STEP:
        return "the stride or the dilation is too large"
    if spec.rows.spacing > 4 * sizes.out_height or spec.columns.spacing > 4 * sizes.out_width:
        return "the dilation is so large that most threads would have no output"
    if (words := held * spec.dtype.itemsize // 4) > MOST_REGISTERS:
        return f"needs {words} registers"
    if outputs * spec.layer_taps > MOST_UNROLLED:
        return f"would unroll {outputs * spec.layer_taps} multiply-adds"
    return None if spec.wide or threads < NARROW else "needs too many threads"


def _channel_block(spec: ConvSpec, channels: int) -> tuple[int, int]:
    """Threads on neighbouring channels, for about a cache line with none idle; and tiles."""
    vectors, line = channels // spec.vector, GROUP_CHANNELS // 2 // spec.vector
    even = (lanes for lanes in range(line, 2 * line + 1, 2) if vectors % lanes == 0)
    lanes = vectors if vectors <= 2 * line else next(even, line)
    # Whole warps, unless that takes too many: 12 lanes take 16 tiles, not 10.
    unit = WARP // gcd(lanes, WARP)
    tiles = cdiv(BLOCK // lanes, unit) * unit
    return lanes, tiles if lanes * tiles <= 1.5 * BLOCK else BLOCK // lanes


def cover_channels(meta: Meta) -> Coverage:
    spec, sizes, rows, columns = meta["SPEC"], meta["sizes"], meta["ROWS"], meta["COLUMNS"]
    if not spec.channels_last:
        return Coverage(0, "needs channels last")
    if spec.taps * GROUP_CHANNELS * spec.dtype.itemsize > SHARED_BYTES:
        return Coverage(0, "the weights do not fit in shared memory")
    lanes, together = _channel_block(spec, sizes.channels)
    down = _tiles(spec.rows, sizes.out_height, rows)
    tiles = sizes.planes * down * _tiles(spec.columns, sizes.out_width, columns)
    blocks = cdiv(tiles, together) * cdiv(sizes.channels // spec.vector, lanes)
    held = (rows * columns + spec.columns.slots(columns) + spec.columns.size) * spec.vector
    outputs = rows * columns * spec.vector
    return Coverage(blocks, _tile_obstacle(spec, sizes, blocks * BLOCK, held, outputs))


def cover_rows(meta: Meta) -> Coverage:
    spec, sizes, rows = meta["SPEC"], meta["sizes"], meta["ROWS"]
    if spec.channels_last:
        return Coverage(0, "needs channels first")
    span = spec.phase + (spec.run - 1) * spec.columns.stride + spec.columns.reach
    down, across = _tiles(spec.rows, sizes.out_height, rows), cdiv(sizes.out_width, spec.run)
    threads = sizes.planes * sizes.channels * down * across
    held = rows * spec.run + min(rows, spec.rows.size) * spec.columns.size + span
    obstacle = _tile_obstacle(spec, sizes, threads, held, rows * spec.run)
    return Coverage(cdiv(threads, BLOCK), obstacle)


def prune(configs: list[Config], meta: Meta) -> list[Config]:
    """The register tiles that do the least work, allowing for those that leave a GPU idle."""
    spec = meta["SPEC"]
    cover = cover_channels if spec.channels_last else cover_rows

    def cost(config: Config) -> float:
        rows, columns = config["ROWS"], config.get("COLUMNS", 1)
        loads = spec.rows.slots(rows) * spec.columns.slots(columns)
        work = rows * columns * spec.layer_taps + 3 * loads + 30
        return max(cover({**meta, **config}).blocks, FEWEST_BLOCKS) * work

    return contenders(configs, cost, 3)


@autotune(
    configs=CHANNEL_CONFIGS,
    grid=lambda meta: cover_channels(meta).blocks,
    block=lambda meta: _channel_block(meta["SPEC"], meta["sizes"].channels),
    when=lambda meta: not cover_channels(meta).obstacle,
    prune_configs_by={"early_config_prune": prune},
)
@cuda.jit
def channel_tiles(
    x: Array,
    w: Array,
    bias: Array,
    out: Array,
    sizes: ConvSizes,
    x_steps: Dims,
    out_steps: Dims,
    SPEC: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
) -> None:
    """Channels last: ROWS x COLUMNS pixels by one vector of channels.

    A block takes neighbouring vectors of channels along x, and neighbouring tiles along y.
    Its weights stay in shared memory: in registers, a 5 x 5 filter's would take 80 and spill.
    """
    DOWN, ACROSS, V, SOURCE = SPEC.rows, SPEC.columns, SPEC.vector, SPEC.source_vector
    HEIGHT, WIDTH = (ROWS - 1) * DOWN.step + DOWN.size, (COLUMNS - 1) * ACROSS.step + ACROSS.size
    LEAP = ACROSS.pitch - (ACROSS.step - 1) * ACROSS.dilation
    TALL, WIDE = ROWS * DOWN.spacing, COLUMNS * ACROSS.spacing
    size = as_indices(sizes, SPEC.wide)
    x_step, out_step = as_indices(x_steps, SPEC.wide), as_indices(out_steps, SPEC.wide)

    lanes, tiles = index(cuda.blockDim.x), index(cuda.blockDim.y)
    block = as_wide_as(cuda.blockIdx.x, size.batch)
    number, first = split(block, (size.channels // V + lanes - 1) // lanes)
    first *= lanes * V
    channel = first + index(cuda.threadIdx.x) * V
    filters = shared(SPEC.taps * GROUP_CHANNELS, SPEC.dtype)
    own = filters + index(cuda.threadIdx.x) * V
    if SPEC.taps_last:
        count = min(lanes * V, size.channels - first) * SPEC.taps
        for item in index_range(lanes * cuda.threadIdx.y + cuda.threadIdx.x, count, lanes * tiles):
            c, tap = split(item, SPEC.taps)
            filters[tap * GROUP_CHANNELS + c] = pointer(w)[first * SPEC.taps + item]
    elif channel < size.channels:
        for tap in index_range(cuda.threadIdx.y, SPEC.taps, tiles):
            weights = load(advance(pointer(w), tap * size.channels + channel), V)
            store(own + tap * GROUP_CHANNELS, weights)
    cuda.syncthreads()

    number, column = split(number * tiles + cuda.threadIdx.y, (size.out_width + WIDE - 1) // WIDE)
    number, row = split(number, (size.out_height + TALL - 1) // TALL)
    column = column * WIDE + number % ACROSS.spacing
    row = row * TALL + number // ACROSS.spacing % DOWN.spacing
    image = number // (ACROSS.spacing * DOWN.spacing)
    if SPEC.deep:
        image, layer = split(image, size.out_depth)
    if (image >= size.batch) | (channel >= size.channels):
        return

    sums = registers(ROWS * COLUMNS * V, x)
    for v in unroll(V):
        (start,) = load(pointer(bias) + channel + v, 1, size.biased != 0)
        for n in unroll(ROWS * COLUMNS):
            sums[n * V + v] = start

    def add_row(r: Index, sums: Pointer, filters: Pointer, source: Pointer, place: Any) -> None:
        (first_row, first_column), size, x_step = place
        values = registers(WIDTH * SOURCE, source)
        in_row = first_row + (r // DOWN.step * DOWN.pitch + r % DOWN.step * DOWN.dilation)
        if not SPEC.plain:
            in_row, has_row = locate(in_row, size.height, DOWN.spread, SPEC.border)
        pixel = advance(source, in_row * x_step.rows)
        for c in unroll(WIDTH):
            across = c // ACROSS.step * ACROSS.pitch + c % ACROSS.step * ACROSS.dilation
            if SPEC.plain:
                present = inside(in_row, size.height * inside(first_column + across, size.width))
                store(values + c * SOURCE, load(pixel, SOURCE, present))
                gap = ACROSS.dilation if (c + 1) % ACROSS.step else LEAP
                pixel = advance(pixel, x_step.columns * gap)
            else:
                at, present = locate(first_column + across, size.width, ACROSS.spread, SPEC.border)
                found = load(advance(pixel, at * x_step.columns), SOURCE, present & has_row)
                store(values + c * SOURCE, found)
        for i in unroll(ROWS):
            ky = r - i * DOWN.step
            if inside(ky, DOWN.size):
                for kx in unroll(ACROSS.size):
                    tap = filters + (ky * ACROSS.size + kx) * GROUP_CHANNELS
                    weights = load_afresh(tap, V) if SPEC.layer_taps > 9 else load(tap, V)
                    for n in unroll(COLUMNS * V):
                        value = values[(n // V * ACROSS.step + kx) * SOURCE + n % V * SOURCE // V]
                        sums[i * COLUMNS * V + n] = fma(
                            weights[n % V], value, sums[i * COLUMNS * V + n]
                        )

    corner = row * DOWN.stride - size.top, column * ACROSS.stride - size.left
    source = pointer(x) + (
        image * x_step.images
        + (corner[1] * x_step.columns if SPEC.plain else 0)
        + channel // SPEC.multiplier * x_step.channels
    )
    target = pointer(out) + (image * out_step.images + channel)
    if SPEC.deep:
        target += layer * out_step.layers
        for kz in index_range(SPEC.layers.size):
            in_layer = layer * SPEC.layers.stride - size.front + kz * SPEC.layers.dilation
            in_layer, present = locate(in_layer, size.depth, SPEC.layers.spread, SPEC.border)
            if present:
                taps = own + kz * (SPEC.layer_taps * GROUP_CHANNELS)
                plane = advance(source, in_layer * x_step.layers)
                repeat(HEIGHT, add_row, (sums, taps, plane, (corner, size, x_step)))
    else:
        repeat(HEIGHT, add_row, (sums, own, source, (corner, size, x_step)))

    activate(SPEC.epilogue, sums, ROWS * COLUMNS * V)
    for i in unroll(ROWS):
        out_row = row + i * DOWN.spacing
        line = advance(target, out_row * out_step.rows)
        for j in unroll(COLUMNS):
            out_column = column + j * ACROSS.spacing
            wanted = inside(out_row, size.out_height * (out_column < size.out_width))
            pixel = advance(line, out_column * out_step.columns)
            store(pixel, load(sums + (i * COLUMNS + j) * V, V), wanted)


@autotune(
    configs=ROW_CONFIGS,
    grid=lambda meta: cover_rows(meta).blocks,
    when=lambda meta: not cover_rows(meta).obstacle,
    prune_configs_by={"early_config_prune": prune},
)
@cuda.jit
def row_tiles(
    x: Array,
    w: Array,
    bias: Array,
    out: Array,
    sizes: ConvSizes,
    x_steps: Dims,
    out_steps: Dims,
    SPEC: constexpr,
    ROWS: constexpr,
) -> None:
    """Channels first: ROWS rows by `SPEC.run` columns, so that a warp reads whole lines."""
    DOWN, ACROSS, V, COLUMNS = SPEC.rows, SPEC.columns, SPEC.source_vector, SPEC.run
    HEIGHT, TALL = (ROWS - 1) * DOWN.step + DOWN.size, ROWS * DOWN.spacing
    PIECE = min(COLUMNS, SPEC.vector)
    VECTORS = (SPEC.phase + (COLUMNS - 1) * ACROSS.stride + ACROSS.reach + V - 1) // V
    # With a stride, loading both neighbours' vectors too would take 14 values for each output.
    FLAT = SPEC.plain and not SPEC.deep
    SHUFFLED = FLAT and VECTORS == 3 and ACROSS.stride > 1 and COLUMNS * ACROSS.stride == V
    END = SPEC.phase + (COLUMNS - 1) * ACROSS.stride + ACROSS.reach
    FEW, STORED = V // 2 * (SPEC.deep or ACROSS.stride > 1), max(V // ACROSS.spread, 1)
    size = as_indices(sizes, SPEC.wide)
    x_step, out_step = as_indices(x_steps, SPEC.wide), as_indices(out_steps, SPEC.wide)

    number, column = split(thread_number(size.batch), (size.out_width + COLUMNS - 1) // COLUMNS)
    number, row = split(number, (size.out_height + TALL - 1) // TALL)
    column, row = column * COLUMNS, row * TALL + number % DOWN.spacing
    number //= DOWN.spacing
    if SPEC.deep:
        number, layer = split(number, size.out_depth)
    image, channel = split(number, size.channels)
    if image >= size.batch:
        return

    sums, weights = registers(ROWS * COLUMNS, x), registers(SPEC.layer_taps, x)
    start = load(pointer(bias) + channel, 1, size.biased != 0)
    for n in unroll(ROWS * COLUMNS):
        sums[n] = start[0]
    if not SPEC.deep:
        for tap in unroll(SPEC.taps):
            weights[tap] = advance(pointer(w), channel * SPEC.taps)[tap]

    def add_row(r: Index, sums: Pointer, weights: Pointer, source: Pointer, place: Any) -> None:
        (first_row, first_column), size, x_step, left_end, right_end, limits = place
        values = registers(VECTORS * V, source)
        in_row = first_row + (r // DOWN.step * DOWN.pitch + r % DOWN.step * DOWN.dilation)
        if not FLAT:
            in_row, has_row = locate(in_row, size.height, DOWN.spread, SPEC.border)
        line = advance(source, in_row * x_step.rows)
        if not FLAT:
            columns = first_column, size.width, x_step.columns
            load_span(
                values,
                line,
                columns,
                has_row,
                SPEC.phase,
                END,
                FEW,
                V,
                STORED,
                ACROSS.spread,
                SPEC.border,
            )
        elif SHUFFLED:
            store(values + V, load(line + V, V, inside(in_row, limits[1])))
            zero = convert(0, values[V])
            for n in unroll(SPEC.phase, V):
                passed = shuffle_up(values[n + V], 1)
                values[n] = zero if left_end else passed
            for n in unroll(2 * V, END):
                passed = shuffle_down(values[n - V], 1)
                values[n] = zero if right_end else passed
            for c in unroll(0, 3, 2):
                if inside(in_row, limits[c]):
                    store(values + c * V, load(line + c * V, V))
        else:
            for c in unroll(VECTORS):
                present = inside(in_row, size.height * inside(first_column + c * V, size.width))
                vector = advance(line, c * x_step.columns) if V == 1 else line + c * V
                store(values + c * V, load(vector, V, present))
        for i in unroll(ROWS):
            ky = r - i * DOWN.step
            if inside(ky, DOWN.size):
                for kx in unroll(ACROSS.size):
                    for j in unroll(COLUMNS):
                        value = values[SPEC.phase + j * ACROSS.stride + kx * ACROSS.dilation]
                        n = i * COLUMNS + j
                        sums[n] = fma(weights[ky * ACROSS.size + kx], value, sums[n])

    corner = row * DOWN.stride - size.top, column * ACROSS.stride - size.left - SPEC.phase
    first = (
        image * x_step.images
        + channel // SPEC.multiplier * x_step.channels
        + (corner[1] * x_step.columns if FLAT else 0)
    )
    # A thread at either end of its row or its warp has no neighbour on that side.
    lane = index(cuda.threadIdx.x) % 32
    left_end = (column == 0) | (lane == 0)
    right_end = (column + COLUMNS >= size.out_width) | (lane == 31)
    limits = registers(3, size.height)  # how many of the image's rows it loads each vector from
    for c in unroll(3):
        loads = (c == 1) | (left_end if c == 0 else right_end)
        limits[c] = size.height * (loads & inside(corner[1] + c * V, size.width))
    place = corner, size, x_step, left_end, right_end, limits
    target = pointer(out) + (image * out_step.images + channel * out_step.channels + column)
    if SPEC.deep:
        target += layer * out_step.layers
        for kz in index_range(SPEC.layers.size):
            in_layer = layer * SPEC.layers.stride - size.front + kz * SPEC.layers.dilation
            in_layer, present = locate(in_layer, size.depth, SPEC.layers.spread, SPEC.border)
            if present:
                taps = advance(pointer(w), channel * SPEC.taps + kz * SPEC.layer_taps)
                for tap in unroll(SPEC.layer_taps):
                    weights[tap] = taps[tap]
                plane = pointer(x) + (first + in_layer * x_step.layers)
                repeat(HEIGHT, add_row, (sums, weights, plane, place))
    else:
        repeat(HEIGHT, add_row, (sums, weights, pointer(x) + first, place))

    activate(SPEC.epilogue, sums, ROWS * COLUMNS)
    for i in unroll(ROWS):
        out_row = row + i * DOWN.spacing
        for j in unroll(0, COLUMNS, PIECE):
            wanted = (out_row < size.out_height) & ((j == 0) | (column + j < size.out_width))
            piece = advance(target, out_row * out_step.rows) + j
            store(piece, load(sums + (i * COLUMNS + j), PIECE), wanted)


@autotune(configs=PLAIN_CONFIGS, grid=lambda meta: cdiv(meta["sizes"].outputs, 256))
@cuda.jit
def one_output(
    x: Array,
    w: Array,
    bias: Array,
    out: Array,
    sizes: ConvSizes,
    x_steps: Dims,
    out_steps: Dims,
    SPEC: constexpr,
) -> None:
    """One output for each thread: any filter and view, and the most threads for small images."""
    DOWN, ACROSS = SPEC.rows, SPEC.columns
    size = as_indices(sizes, SPEC.wide)
    x_step, out_step = as_indices(x_steps, SPEC.wide), as_indices(out_steps, SPEC.wide)

    number = thread_number(size.batch)
    if SPEC.channels_last:
        number, channel = split(number, size.channels)
    number, column = split(number, size.out_width)
    image, row = split(number, size.out_height)
    if SPEC.deep:
        image, layer = split(image, size.out_depth)
    if not SPEC.channels_last:
        image, channel = split(image, size.channels)
    if image >= size.batch:
        return

    total = registers(1, x)
    store(total, load(pointer(bias) + channel, 1, size.biased != 0))
    source = pointer(x) + (image * x_step.images + channel // SPEC.multiplier * x_step.channels)
    for line in index_range(SPEC.layers.size * DOWN.size):
        in_row = row * DOWN.stride - size.top + as_wide_as(line % DOWN.size, row) * DOWN.dilation
        in_row, has_row = locate(in_row, size.height, DOWN.spread, SPEC.border)
        offset = in_row * x_step.rows
        if SPEC.deep:
            back = as_wide_as(line // DOWN.size, row) * SPEC.layers.dilation - size.front
            back += layer * SPEC.layers.stride
            in_layer, has_layer = locate(back, size.depth, SPEC.layers.spread, SPEC.border)
            offset, has_row = offset + in_layer * x_step.layers, has_row & has_layer
        for kx in index_range(ACROSS.size):
            in_column = column * ACROSS.stride - size.left + as_wide_as(kx, row) * ACROSS.dilation
            in_column, present = locate(in_column, size.width, ACROSS.spread, SPEC.border)
            tap = line * ACROSS.size + kx
            at = channel * SPEC.taps + tap if SPEC.taps_last else tap * size.channels + channel
            (value,) = load(source + (offset + in_column * x_step.columns), 1, has_row & present)
            total[0] = fma(pointer(w)[at], value, total[0])
    activate(SPEC.epilogue, total, 1)
    at = image * out_step.images + row * out_step.rows + column * out_step.columns
    if SPEC.deep:
        at += layer * out_step.layers
    pointer(out)[at + channel * out_step.channels] = total[0]
