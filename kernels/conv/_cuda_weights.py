"""The CUDA kernel for the weights' gradient: each thread keeps a sum for each tap in registers.

A warp takes some channels, a *group* of taps, and a *part* of the tiles, and writes its sums on
their own, with no atomics. The shapes alone decide all that, so the order of adding does not depend
on the GPU, nor on a race, which only varies how many warps share a block.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import product
from typing import Any

from numba import cuda

from nbtune import Config, autotune, cdiv, constexpr

from ..primitives import fma, index, load, pointer, registers, shuffle_xor, store, unroll
from ..primitives._index import Index
from ..primitives._memory import Pointer
from ._cuda_common import (
    Array,
    advance,
    as_indices,
    as_wide_as,
    inside,
    load_span,
    locate,
    repeat,
    split,
    thread_number,
)
from ._cuda_registers import LONGEST_STEP, MOST_UNROLLED, WARP
from ._spec import ConvSizes, ConvSpec, Dims, FilterAxis, Meta

MOST_REGISTERS = 200  # for the sums, a tile of dy and a row of inputs
MOST_LOADED = 10  # values for each element of dy, for which narrower vectors are worth it
WIDEST_FOR_ONE_RUN = 7  # taps: beyond, longer runs save enough loads to pay for worse coalescing
LONG = 48  # a side that every tile divides
FEWEST_WARPS, MOST_WARPS = 1024, 4096
FEWEST_TILES = 8  # for each thread, once there are enough warps: else writing the sums would show


@dataclass(frozen=True)
class ProductTile:
    """`rows` by `columns` pixels of dy, and a group of the filter's taps, `down` by `across`.

    Channels last, a thread has a vector of channels, and `lanes` threads have neighbouring ones.
    """

    spec: ConvSpec
    rows: int
    columns: int
    down: FilterAxis
    across: FilterAxis
    lanes: int

    def __str__(self) -> str:
        group = f"{self.down.size}x{self.across.size}"
        return f"{self.spec}, {group} taps of {self.rows}x{self.columns}x{self.channels}"

    @property
    def channels(self) -> int:
        return self.spec.vector if self.spec.channels_last else 1

    @property
    def row_spacing(self) -> int:
        return self.down.spacing if self.rows > 1 else 1

    @property
    def column_spacing(self) -> int:
        return self.across.spacing if self.columns > 1 and self.spec.channels_last else 1

    @property
    def groups_down(self) -> int:
        return cdiv(self.spec.rows.size, self.down.size)

    @property
    def groups_across(self) -> int:
        return cdiv(self.spec.columns.size, self.across.size)

    @property
    def groups(self) -> int:
        return self.spec.layers.size * self.groups_down * self.groups_across

    @property
    def height(self) -> int:
        """The rows of inputs that it reads."""
        return self.down.slots(self.rows)

    @property
    def width(self) -> int:
        """The inputs that it needs of a row. Channels first, that includes the gaps."""
        if self.spec.channels_last:
            return self.across.slots(self.columns)
        return (self.columns - 1) * self.across.stride + self.across.reach

    @property
    def few(self) -> int:
        """Channels first: how little of a vector is better loaded one by one, to save values."""
        return self.spec.source_vector // 2 * (self.spec.deep or self.across.stride > 1)

    @property
    def accesses(self) -> list[int]:
        """How many values each load from a row of inputs brings."""
        vector, first = self.spec.source_vector, self.spec.phase
        if self.spec.channels_last:
            return [vector] * self.width
        end = first + self.width
        needed = [min(n + vector, end) - max(n, first) for n in range(0, end, vector)]
        return [size for n in needed for size in ([1] * n if n <= self.few else [vector])]

    @property
    def loaded(self) -> float:
        """The values that all groups together load for each element of dy."""
        outputs = self.rows * self.columns * self.channels
        return self.groups * (1 + self.height * sum(self.accesses) / outputs)

    @property
    def words(self) -> int:
        inputs = self.width * (self.spec.source_vector if self.spec.channels_last else 1)
        held = (self.down.size * self.across.size + 1 + self.rows * self.columns) * self.channels
        return (held + inputs) * self.spec.dtype.itemsize // 4

    @property
    def products(self) -> int:
        return self.rows * self.columns * self.channels * self.down.size * self.across.size

    def per_plane(self, height: int, width: int) -> int:
        down = cdiv(height, self.rows * self.row_spacing) * self.row_spacing
        return down * cdiv(width, self.columns * self.column_spacing) * self.column_spacing

    def warps(self, sizes: ConvSizes) -> int:
        """For each part."""
        return self.groups * cdiv(sizes.channels // self.channels, self.lanes)

    def parts(self, sizes: ConvSizes) -> int:
        turns = cdiv(
            sizes.planes * self.per_plane(sizes.out_height, sizes.out_width), WARP // self.lanes
        )
        fewest, most = (cdiv(count, self.warps(sizes)) for count in (FEWEST_WARPS, MOST_WARPS))
        return cdiv(turns, cdiv(turns, max(fewest, min(turns // FEWEST_TILES, most))))


def _narrower(spec: ConvSpec) -> Iterator[ConvSpec]:
    """The spec, and then with vectors that halve."""
    widest = spec.vector if spec.channels_last else spec.source_vector
    for vector in (widest >> n for n in range(widest.bit_length())):
        source = cdiv(vector, spec.multiplier) if spec.channels_last else vector
        yield replace(
            spec, vector=min(vector, spec.vector), source_vector=source, phase=spec.phase % source
        )


def _tiles(spec: ConvSpec, channels: int) -> Iterator[ProductTile]:
    """Those with the spec's vectors that fit the registers. Of scalars, there is always one."""
    size, lanes = spec.columns.size, 1
    widths = [size, *(n for n in (64, 32, 16, 8, 1) if n < size)]
    if spec.channels_last:
        runs = [1, 2, 4, 8, 16]
        # A cache line of channels for each warp, unless there are fewer.
        line = max(128 // (spec.vector * spec.dtype.itemsize), 8)
        lanes = min(line, 1 << (channels // spec.vector - 1).bit_length())
    else:
        runs = [spec.run * n for n in ((1, 2, 4) if size > WIDEST_FOR_ONE_RUN else (1,))]
        # Each group must start at a whole vector.
        widths = [
            n for n in widths if n == size or n * spec.columns.dilation % spec.source_vector == 0
        ]
    heights = dict.fromkeys(cdiv(spec.rows.size, n) for n in (1, 2, 3, 4, 8, 16, 64))
    is_sparse = any(axis.stride * axis.dilation > LONGEST_STEP for axis in spec.axes)
    for rows, columns, height, width in product((1, 2, 3, 4, 8), runs, heights, widths):
        down, across = replace(spec.rows, size=height), replace(spec.columns, size=width)
        tile = ProductTile(spec, rows, columns, down, across, lanes)
        fits = tile.words <= MOST_REGISTERS and tile.products <= MOST_UNROLLED
        if tile.products == 1 or (fits and not is_sparse):
            yield tile


def tile_for(spec: ConvSpec, sizes: ConvSizes) -> ProductTile:
    """The same one for all long sides, so that sizes share code."""
    sides = (sizes.out_height, spec.rows), (sizes.out_width, spec.columns)
    height, width = (min(1 << (n - 1).bit_length(), LONG * axis.spacing) for n, axis in sides)
    width = LONG if spec.rank == spec.columns.spacing == 1 else width
    return _best_tile(spec, sizes.channels, height, width)


@lru_cache(maxsize=256)
def _best_tile(spec: ConvSpec, channels: int, height: int, width: int) -> ProductTile:
    def cost(tile: ProductTile) -> tuple[float, ...]:
        vector = tile.channels if spec.channels_last else tile.spec.source_vector
        loads = tile.height * len(tile.accesses) + tile.rows * tile.columns * tile.channels / vector
        work = (tile.products + 6 * loads + 100) * tile.groups * tile.per_plane(height, width)
        # Registers cost warps, which hide the wait for memory.
        work *= (1 + tile.words / MOST_REGISTERS) / tile.channels
        return (0, -vector, work) if tile.loaded <= MOST_LOADED else (1, work)

    tiles = (tile for each in _narrower(spec) for tile in _tiles(each, channels))
    return min(
        (t for t in tiles if t.row_spacing <= height and t.column_spacing <= width), key=cost
    )


def _blocks(meta: Meta) -> int:
    return cdiv(meta["parts"] * meta["TILE"].warps(meta["sizes"]) * WARP, meta["block"])


def _channels(meta: Meta) -> int:
    return meta["sizes"].channels


@autotune(
    configs=[Config(block=128), Config(block=64)], key=[_channels], grid=_blocks, outputs=["sums"]
)
@cuda.jit
def tile_products(
    dy: Array,
    x: Array,
    sums: Array,
    parts: int,
    sizes: ConvSizes,
    x_steps: Dims,
    dy_steps: Dims,
    TILE: constexpr,
) -> None:
    SPEC, DOWN, ACROSS, V = TILE.spec, TILE.down, TILE.across, TILE.channels
    ROWS, COLUMNS, SOURCE, TAPS = (
        TILE.rows,
        TILE.columns,
        SPEC.source_vector,
        DOWN.size * ACROSS.size,
    )
    TALL, WIDE, END = (
        ROWS * TILE.row_spacing,
        COLUMNS * TILE.column_spacing,
        SPEC.phase + TILE.width,
    )
    PIECE = V if SPEC.channels_last else min(COLUMNS, SPEC.vector)
    size = as_indices(sizes, SPEC.wide)
    x_step, dy_step = as_indices(x_steps, SPEC.wide), as_indices(dy_steps, SPEC.wide)

    lane, count = index(cuda.threadIdx.x) % 32, as_wide_as(parts, size.batch)
    number = thread_number(size.batch) // 32
    group = number % TILE.groups
    part, channel = split(
        number // TILE.groups, (size.channels // V + TILE.lanes - 1) // TILE.lanes
    )
    if part >= count:
        return
    channel = (channel * TILE.lanes + lane % TILE.lanes) * V
    first_kx = group % TILE.groups_across * ACROSS.size
    first_ky = group // TILE.groups_across % TILE.groups_down * DOWN.size
    kz = group // (TILE.groups_across * TILE.groups_down)

    def add_row(r: Index, totals: Pointer, grads: Pointer, source: Pointer, place: Any) -> None:
        (first_row, first_column), has_layer, size, x_step = place
        in_row = first_row + (r // DOWN.step * DOWN.pitch + r % DOWN.step * DOWN.dilation)
        is_read = SPEC.plain or in_row + size.top < size.out_height * DOWN.stride + SPEC.rows.reach
        in_row, has_row = locate(in_row, size.height, 1, SPEC.border)
        # With no branch between the rows, ptxas starts so many loads at once that it spills.
        if not (is_read & has_row & has_layer):
            return
        line = advance(source, in_row * x_step.rows)
        values = registers(TILE.width * SOURCE if SPEC.channels_last else END + SOURCE, source)
        if SPEC.channels_last:
            for c in unroll(TILE.width):
                across = c // ACROSS.step * ACROSS.pitch + c % ACROSS.step * ACROSS.dilation
                at, present = locate(first_column + across, size.width, 1, SPEC.border)
                found = load(advance(line, at * x_step.columns), SOURCE, present)
                store(values + c * SOURCE, found)
        else:
            columns = first_column, size.width, x_step.columns
            load_span(
                values,
                line,
                columns,
                True,
                SPEC.phase,
                END,
                TILE.few,
                SOURCE,
                SOURCE,
                1,
                SPEC.border,
            )
        for i in unroll(ROWS):
            ky = r - i * DOWN.step
            if inside(ky, DOWN.size):
                for tap in unroll(ACROSS.size * V):
                    kx, v, total = tap // V, tap % V, totals[ky * ACROSS.size * V + tap]
                    for j in unroll(COLUMNS):
                        if SPEC.channels_last:
                            value = values[(j * ACROSS.step + kx) * SOURCE + v * SOURCE // V]
                        else:
                            value = values[SPEC.phase + j * ACROSS.stride + kx * ACROSS.dilation]
                        total = fma(grads[(i * COLUMNS + j) * V + v], value, total)
                    totals[ky * ACROSS.size * V + tap] = total

    totals = registers((TAPS + 1) * V, x)
    down, across = (size.out_height + TALL - 1) // TALL, (size.out_width + WIDE - 1) // WIDE
    tiles = size.batch * size.out_depth * down * across * (TILE.row_spacing * TILE.column_spacing)
    share = ((tiles - 1) // (32 // TILE.lanes) // count + 1) * (32 // TILE.lanes)
    tile = part * share + lane // TILE.lanes
    stop = min(tiles, (part + 1) * share) * (channel < size.channels)
    while tile < stop:
        number, column = split(tile, across)
        number, row = split(number, down)
        column = column * WIDE + number % TILE.column_spacing
        row = row * TALL + number // TILE.column_spacing % TILE.row_spacing
        image = number // (TILE.column_spacing * TILE.row_spacing)
        here, there, has_layer = (
            channel * dy_step.channels,
            channel // SPEC.multiplier * x_step.channels,
            True,
        )
        if SPEC.deep:
            image, layer = split(image, size.out_depth)
            in_layer = layer * SPEC.layers.stride - size.front + kz * SPEC.layers.dilation
            in_layer, has_layer = locate(in_layer, size.depth, 1, SPEC.border)
            here, there = here + layer * dy_step.layers, there + in_layer * x_step.layers

        grads, start = (
            registers(ROWS * COLUMNS * V, x),
            advance(pointer(dy), here + image * dy_step.images),
        )
        for i in unroll(ROWS):
            out_row = row + i * TILE.row_spacing
            for n in unroll(0, COLUMNS * V, PIECE):
                out_column = column + n // V * TILE.column_spacing
                wanted = (out_row < size.out_height) & (out_column < size.out_width)
                piece = advance(start, out_row * dy_step.rows + out_column * dy_step.columns)
                store(grads + (i * COLUMNS * V + n), load(piece, PIECE, wanted))
        for n in unroll(ROWS * COLUMNS * V):
            totals[TAPS * V + n % V] += grads[n]
        corner = (
            row * DOWN.stride - size.top + first_ky * DOWN.dilation,
            column * ACROSS.stride - size.left - SPEC.phase + first_kx * ACROSS.dilation,
        )
        source = advance(pointer(x), there + image * x_step.images)
        repeat(TILE.height, add_row, (totals, grads, source, (corner, has_layer, size, x_step)))
        tile += 32 // TILE.lanes

    for bit in unroll(5):
        if TILE.lanes << bit < 32:
            for n in unroll((TAPS + 1) * V):
                totals[n] += shuffle_xor(totals[n], TILE.lanes << bit)
    if (lane < TILE.lanes) & (channel < size.channels):
        channels = sizes.channels
        target = pointer(sums) + (part * (SPEC.taps + 1) * channels + channel)
        for n in unroll(TAPS):
            ky, kx = first_ky + n // ACROSS.size, first_kx + n % ACROSS.size
            tap = (kz * SPEC.rows.size + ky) * SPEC.columns.size + kx
            wanted = (ky < SPEC.rows.size) & (kx < SPEC.columns.size)
            store(target + tap * channels, load(totals + n * V, V), wanted)
        store(target + SPEC.taps * channels, load(totals + TAPS * V, V), group == 0)
