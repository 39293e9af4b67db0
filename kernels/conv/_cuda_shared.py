"""The CUDA kernel for large filters and strides: a block's inputs go through shared memory.

Shared memory holds one padded plane for each of the block's channels, whatever the layout. Each
thread computes a few rows of four adjacent outputs, from 128-bit reads of a row and of the filter.
"""

from __future__ import annotations

from dataclasses import dataclass

from numba import cuda

from nbtune import cdiv, constexpr

from ..primitives import (
    fma,
    index,
    index_range,
    load,
    pointer,
    registers,
    shared,
    store,
    unroll,
)
from ._cuda_common import Array, Ints, activate, advance, as_indices, inside, split
from ._spec import ConvSpec

RUN = 4  # adjacent outputs of a thread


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
            return self.spec.source_vector
        return min(self.spec.source_vector, self.planes) if self.spec.multiplier == 1 else 1

    @property
    def span(self) -> int:
        """How much of a row a thread reads."""
        across = self.spec.columns
        return cdiv(self.spec.phase + (RUN - 1) * across.stride + across.reach, RUN) * RUN

    @property
    def height(self) -> int:
        return (self.rows - 1) * self.spec.rows.stride + self.spec.rows.reach

    @property
    def width(self) -> int:
        unit = RUN if self.spec.channels_last else max(RUN, self.fetch)
        return cdiv((self.columns - RUN) * self.spec.columns.stride + self.span, unit) * unit

    @property
    def plane(self) -> int:
        return _bank_shifted(self.height * self.width)

    @property
    def filter_width(self) -> int:
        return cdiv(self.spec.columns.size, RUN) * RUN

    @property
    def filter(self) -> int:
        return _bank_shifted(self.spec.rows.size * self.filter_width)

    @property
    def nbytes(self) -> int:
        return self.planes * (self.plane + self.filter) * self.spec.dtype.itemsize + 128


def shared_tiles(
    x: Array,
    w: Array,
    bias: Array,
    out: Array,
    sizes: Ints,
    x_steps: Ints,
    out_steps: Ints,
    SPEC: constexpr,
    PLANES: constexpr,
    ROWS: constexpr,
    COLUMNS: constexpr,
    DEPTH: constexpr,
    TILE: constexpr,
) -> None:
    DOWN, ACROSS, FETCH = SPEC.rows, SPEC.columns, TILE.fetch
    batch, height, width, out_height, out_width, channels, top, left, biased = as_indices(
        sizes, SPEC.wide
    )
    x_image, x_row, x_column, x_channel = as_indices(x_steps, SPEC.wide)
    out_image, out_row, out_column, out_channel = as_indices(out_steps, SPEC.wide)

    thread, number = index(cuda.threadIdx.x), batch * 0 + cuda.blockIdx.x
    if SPEC.channels_last:
        number, channel = split(number, (channels + PLANES - 1) // PLANES)
    number, column = split(number, (out_width + COLUMNS - 1) // COLUMNS)
    image, row = split(number, (out_height + ROWS - 1) // ROWS)
    if not SPEC.channels_last:
        image, channel = split(image, (channels + PLANES - 1) // PLANES)
    channel, row, column = channel * PLANES, row * ROWS, column * COLUMNS

    inputs, filters = (
        shared(PLANES * TILE.plane, SPEC.dtype),
        shared(PLANES * TILE.filter, SPEC.dtype),
    )
    source = pointer(x) + image * x_image
    first_row, first_column = row * DOWN.stride - top, column * ACROSS.stride - left - SPEC.phase
    # A thread keeps to one place in the row, and fetches it from every TOGETHER-th row.
    ITEMS = PLANES * TILE.width // FETCH
    TOGETHER = max(1, TILE.threads // ITEMS)
    for item in index_range(thread, TOGETHER * ITEMS, TILE.threads):
        line, place = split(item, ITEMS)
        if SPEC.channels_last:
            c, p = split(place * FETCH, PLANES)
        else:
            p, c = split(place * FETCH, TILE.width)
        limit = height * (inside(first_column + c, width) & (channel + p < channels))
        at = (channel + p) // SPEC.multiplier * x_channel + (first_column + c) * x_column
        strip, copy = advance(source, at), inputs + (p * TILE.plane + line * TILE.width + c)
        for r in unroll(0, TILE.height, TOGETHER):
            if (r + TOGETHER <= TILE.height) | (r + line < TILE.height):
                y = first_row + line + r
                fetched = load(advance(strip, y * x_row), FETCH, inside(y, limit))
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
            at = tap * channels + channel + p
        place = p * TILE.filter + tap // ACROSS.size * TILE.filter_width + tap % ACROSS.size
        store(filters + place, load(pointer(w) + at, 1, channel + p < channels))
    cuda.syncthreads()

    if SPEC.channels_last:
        spot, plane = split(thread, PLANES)
    else:
        plane, spot = split(thread, TILE.threads // PLANES)
    down, across = spot // (COLUMNS // RUN) * DEPTH, spot % (COLUMNS // RUN) * RUN
    channel, row, column = channel + plane, row + down, column + across
    if (channel >= channels) | (row >= out_height) | (column >= out_width):
        return

    sums, values = registers(DEPTH * RUN, x), registers(TILE.span, x)
    weights = registers(TILE.filter_width, x)
    start = load(pointer(bias) + channel, 1, biased != 0)
    for n in unroll(DEPTH * RUN):
        sums[n] = start[0]
    corner = inputs + (
        plane * TILE.plane + down * DOWN.stride * TILE.width + across * ACROSS.stride
    )
    # A small filter's rows are unrolled, so a row of inputs is read once for all that it feeds.
    UNROLLED = DOWN.size if SPEC.taps <= 25 else 1
    for first in index_range(0, DOWN.size, UNROLLED):
        for k in unroll(UNROLLED):
            ky = first + k
            line = filters + (plane * TILE.filter + ky * TILE.filter_width)
            store(weights, load(line, TILE.filter_width))
            for i in unroll(DEPTH):
                store(
                    values,
                    load(corner + (i * DOWN.stride + ky * DOWN.dilation) * TILE.width, TILE.span),
                )
                for kx in unroll(ACROSS.size):
                    for j in unroll(RUN):
                        value = values[SPEC.phase + j * ACROSS.stride + kx * ACROSS.dilation]
                        sums[i * RUN + j] = fma(weights[kx], value, sums[i * RUN + j])

    activate(SPEC.epilogue, sums, DEPTH * RUN)
    PIECE = 1 if SPEC.channels_last else min(RUN, SPEC.vector)
    target = pointer(out) + (image * out_image + channel * out_channel)
    for i in unroll(DEPTH):
        for j in unroll(0, RUN, PIECE):
            wanted = (row + i < out_height) & (column + j < out_width)
            at = (row + i) * out_row + (column + j) * out_column
            store(advance(target, at), load(sums + (i * RUN + j), PIECE), wanted)
