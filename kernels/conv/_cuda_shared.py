"""The CUDA kernel for large filters and strides: a block's inputs go through shared memory.

Shared memory holds one padded plane for each of the block's channels, whatever the layout. Each
thread computes a few rows of four adjacent outputs, from 128-bit reads of a row and of the filter.
"""

from __future__ import annotations

from dataclasses import dataclass

from numba import cuda

from nbtune import Config, autotune, cdiv, constexpr

from ..primitives import fma, index, index_range, load, pointer, registers, shared, store, unroll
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
    locate,
    split,
)
from ._spec import ConvSizes, ConvSpec, Dims, Meta

RUN = 4  # adjacent outputs of a thread
WIDEST_ROW, CHUNK = 64, 16  # a longer row of the filter passes through the registers in chunks
_BLOCK_TILES = (  # planes, rows, columns, and rows for each thread
    (1, 32, 32, 2),
    (1, 32, 32, 4),
    (2, 16, 16, 1),
    (8, 8, 8, 1),
    (4, 8, 16, 1),
    (8, 16, 16, 2),
    (4, 1, 128, 1),
    (8, 1, 128, 1),
)
CONFIGS = [
    Config(PLANES=p, ROWS=r, COLUMNS=c, DEPTH=d, block=p * r * c // (RUN * d))
    for p, r, c, d in _BLOCK_TILES
]


def _bank_shifted(size: int) -> int:
    """At least `size`, and such that eight planes start in eight different groups of banks."""
    return (cdiv(size, RUN) | 1) * RUN


@dataclass(frozen=True)
class BlockTile:
    """A block's `planes` x `rows` x `columns` outputs, `depth` rows of them to a thread."""

    spec: ConvSpec
    planes: int
    rows: int
    columns: int
    depth: int

    @property
    def threads(self) -> int:
        return self.planes * self.rows // self.depth * self.columns // RUN

    @property
    def fetch(self) -> int:
        """How many inputs one load from global memory brings."""
        if not self.spec.channels_last:
            return self.spec.source_vector if self.spec.plain else 1
        return min(self.spec.source_vector, self.planes) if self.spec.multiplier == 1 else 1

    @property
    def chunk(self) -> int:
        """How many of a row's weights a thread holds at a time."""
        size = self.spec.columns.size
        return cdiv(size, RUN) * RUN if size <= WIDEST_ROW else CHUNK

    @property
    def span(self) -> int:
        """How much of a row of inputs a thread reads for one chunk."""
        across = self.spec.columns
        reach = (min(self.chunk, across.size) - 1) * across.dilation + 1
        return cdiv(self.spec.phase + (RUN - 1) * across.stride + reach, RUN) * RUN

    @property
    def height(self) -> int:
        return (self.rows - 1) * self.spec.rows.stride + self.spec.rows.reach

    @property
    def width(self) -> int:
        unit = RUN if self.spec.channels_last else max(RUN, self.fetch)
        last = (self.filter_width - self.chunk) * self.spec.columns.dilation + self.span
        return cdiv((self.columns - RUN) * self.spec.columns.stride + last, unit) * unit

    @property
    def plane(self) -> int:
        return _bank_shifted(self.height * self.width)

    @property
    def filter_width(self) -> int:
        return cdiv(self.spec.columns.size, self.chunk) * self.chunk

    @property
    def filter(self) -> int:
        return _bank_shifted(self.spec.rows.size * self.filter_width)

    @property
    def nbytes(self) -> int:
        return self.planes * (self.plane + self.filter) * self.spec.dtype.itemsize + 128


def _tile_of(meta: Meta) -> BlockTile:
    return BlockTile(meta["SPEC"], meta["PLANES"], meta["ROWS"], meta["COLUMNS"], meta["DEPTH"])


def cover(meta: Meta) -> Coverage:
    tile, spec, sizes = _tile_of(meta), meta["SPEC"], meta["sizes"]
    if spec.deep:
        return Coverage(0, "takes no volumes")
    if tile.nbytes > SHARED_BYTES:
        return Coverage(0, f"needs {tile.nbytes >> 10} KiB of shared memory")
    if (tile.span + tile.chunk) * spec.dtype.itemsize > 512:
        return Coverage(0, "a row of the filter does not fit in registers")
    if spec.channels_last and tile.planes < 4:
        return Coverage(0, "needs channels first")
    tiles = cdiv(sizes.out_height, tile.rows) * cdiv(sizes.out_width, tile.columns)
    return Coverage(sizes.batch * cdiv(sizes.channels, tile.planes) * tiles, None)


def prune(configs: list[Config], meta: Meta) -> list[Config]:
    """The tiles that fetch and compute the least. They rarely win for a filter that is small."""
    spec = meta["SPEC"]

    def cost(config: Config) -> float:
        tile = _tile_of({**meta, **config})
        # Channels last, a tile of fewer than eight channels wastes some of each sector.
        fetched = tile.height * tile.width * max(tile.planes, 8 * spec.channels_last)
        work = tile.planes * tile.rows * tile.columns * (spec.taps + 20 / tile.depth) + 8 * fetched
        return max(cover({**meta, **config}).blocks, FEWEST_BLOCKS) * work

    return contenders(configs, cost, 1 if spec.taps <= 25 else 3)


@autotune(
    configs=CONFIGS,
    grid=lambda meta: cover(meta).blocks,
    heuristics={"TILE": _tile_of},
    when=lambda meta: not cover(meta).obstacle,
    prune_configs_by={"early_config_prune": prune},
)
@cuda.jit
def shared_tiles(
    x: Array,
    w: Array,
    bias: Array,
    out: Array,
    sizes: ConvSizes,
    x_steps: Dims,
    out_steps: Dims,
    SPEC: constexpr,
    PLANES: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    TILE: constexpr,
) -> None:
    DOWN, ACROSS, FETCH = SPEC.rows, SPEC.columns, TILE.fetch
    size = as_indices(sizes, SPEC.wide)
    x_step, out_step = as_indices(x_steps, SPEC.wide), as_indices(out_steps, SPEC.wide)

    thread, number = index(cuda.threadIdx.x), as_wide_as(cuda.blockIdx.x, size.batch)
    if SPEC.channels_last:
        number, channel = split(number, (size.channels + PLANES - 1) // PLANES)
    number, column = split(number, (size.out_width + COLUMNS - 1) // COLUMNS)
    image, row = split(number, (size.out_height + ROWS - 1) // ROWS)
    if not SPEC.channels_last:
        image, channel = split(image, (size.channels + PLANES - 1) // PLANES)
    channel, row, column = channel * PLANES, row * ROWS, column * COLUMNS

    inputs, filters = (
        shared(PLANES * TILE.plane, SPEC.dtype),
        shared(PLANES * TILE.filter, SPEC.dtype),
    )
    source = pointer(x) + image * x_step.images
    first_row, first_column = (
        row * DOWN.stride - size.top,
        column * ACROSS.stride - size.left - SPEC.phase,
    )
    # A thread keeps to one place in the row, and fetches it from every TOGETHER-th row.
    ITEMS = PLANES * TILE.width // FETCH
    TOGETHER = max(1, TILE.threads // ITEMS)
    for item in index_range(thread, TOGETHER * ITEMS, TILE.threads):
        line, place = split(item, ITEMS)
        if SPEC.channels_last:
            c, p = split(place * FETCH, PLANES)
        else:
            p, c = split(place * FETCH, TILE.width)
        in_column, present = locate(first_column + c, size.width, ACROSS.spread, SPEC.border)
        limit = size.height * (present & (channel + p < size.channels))
        at = (channel + p) // SPEC.multiplier * x_step.channels + in_column * x_step.columns
        strip, copy = advance(source, at), inputs + (p * TILE.plane + line * TILE.width + c)
        for r in unroll(0, TILE.height, TOGETHER):
            if (r + TOGETHER <= TILE.height) | (r + line < TILE.height):
                in_row = first_row + line + r
                if not SPEC.plain:
                    in_row, present = locate(in_row, size.height, DOWN.spread, SPEC.border)
                    in_row = in_row if present else size.height
                fetched = load(advance(strip, in_row * x_step.rows), FETCH, inside(in_row, limit))
                if SPEC.channels_last:
                    for v in unroll(FETCH):
                        copy[v * TILE.plane + r * TILE.width] = fetched[v]
                else:
                    store(copy + r * TILE.width, fetched)
    for item in index_range(thread, PLANES * SPEC.taps, TILE.threads):
        if SPEC.taps_last:
            p, tap = split(item, SPEC.taps)
            at = channel * SPEC.taps + item
        else:
            tap, p = split(item, PLANES)
            at = tap * size.channels + channel + p
        place = p * TILE.filter + tap // ACROSS.size * TILE.filter_width + tap % ACROSS.size
        store(filters + place, load(pointer(w) + at, 1, channel + p < size.channels))
    cuda.syncthreads()

    if SPEC.channels_last:
        spot, plane = split(thread, PLANES)
    else:
        plane, spot = split(thread, TILE.threads // PLANES)
    down, across = spot // (COLUMNS // RUN) * DEPTH, spot % (COLUMNS // RUN) * RUN
    channel, row, column = channel + plane, row + down, column + across
    if (channel >= size.channels) | (row >= size.out_height) | (column >= size.out_width):
        return

    sums, values = registers(DEPTH * RUN, x), registers(TILE.span, x)
    weights = registers(TILE.chunk, x)
    start = load(pointer(bias) + channel, 1, size.biased != 0)
    for n in unroll(DEPTH * RUN):
        sums[n] = start[0]
    corner = inputs + (
        plane * TILE.plane + down * DOWN.stride * TILE.width + across * ACROSS.stride
    )
    # A small filter's rows are unrolled, so a row of inputs is read once for all that it feeds.
    UNROLLED = DOWN.size if SPEC.taps <= 25 else 1
    CHUNKS = TILE.filter_width // TILE.chunk
    for turn in index_range(DOWN.size // UNROLLED * CHUNKS):
        left = turn % CHUNKS * TILE.chunk
        for k in unroll(UNROLLED):
            ky = turn // CHUNKS + k
            line = filters + (plane * TILE.filter + ky * TILE.filter_width + left)
            store(weights, load(line, TILE.chunk))
            for i in unroll(DEPTH):
                at = (i * DOWN.stride + ky * DOWN.dilation) * TILE.width + left * ACROSS.dilation
                store(values, load(corner + at, TILE.span))
                for kx in unroll(min(TILE.chunk, ACROSS.size)):
                    if left + kx < ACROSS.size:
                        for j in unroll(RUN):
                            value = values[SPEC.phase + j * ACROSS.stride + kx * ACROSS.dilation]
                            sums[i * RUN + j] = fma(weights[kx], value, sums[i * RUN + j])

    activate(SPEC.epilogue, sums, DEPTH * RUN)
    PIECE = 1 if SPEC.channels_last else min(RUN, SPEC.vector)
    target = pointer(out) + (image * out_step.images + channel * out_step.channels)
    for i in unroll(DEPTH):
        for j in unroll(0, RUN, PIECE):
            wanted = (row + i < size.out_height) & (column + j < size.out_width)
            at = (row + i) * out_step.rows + (column + j) * out_step.columns
            store(advance(target, at), load(sums + (i * RUN + j), PIECE), wanted)
