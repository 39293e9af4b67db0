"""How the channels-last CPU kernel cuts its output into strips, and a strip into vectors."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbtune import cdiv

from .. import _simd as simd
from .._simd import Integer, PointerValue, Value, staged
from ._cpu_common import Images, Padding, digits, even_parts, shares_rows
from ._spec import ConvSpec, Dims

TALLEST_STRIP = 48  # so that the columns it shares with the next are still in a cache
LOWEST_STRIP = 4  # rows, to pay for filling the ring
LONGEST_WALK = 16  # tiles along a sequence: enough to pay for packing the weights


@simd.compile_time
@dataclass(frozen=True)
class PixelTile:
    """`columns` output pixels of one row, in strips of up to `lines` lines of channels.

    A sequence has only one row, so there the rows of a strip are tiles that follow each other.
    """

    spec: ConvSpec
    columns: int
    lines: int
    stream: bool

    @property
    def line(self) -> int:
        """The channels in a line: a cache line's worth, if there are that many."""
        return self.spec.vector

    @property
    def lanes(self) -> int:
        return min(self.line, simd.lanes_of(self.spec.dtype))

    @property
    def width(self) -> int:
        return self.spec.columns.slots(self.columns)

    @property
    def span(self) -> int:
        """The output columns from one tile to the next."""
        return self.columns * self.spec.columns.spacing

    @property
    def kept(self) -> int:
        """The rows of inputs that a row of outputs shares with the next."""
        return self.spec.rows.size - self.spec.rows.step

    @property
    def layer_ring(self) -> int:
        return self.kept * self.width * self.lanes

    @property
    def ring(self) -> int:
        """The elements that one vector of channels takes in the ring."""
        return self.spec.layers.size * self.layer_ring

    @property
    def filter(self) -> int:
        """The elements of one vector's weights and bias."""
        return (self.spec.taps + 1) * self.lanes

    @property
    def vectors(self) -> int:
        return self.line // self.lanes

    @property
    def share(self) -> int:
        """The pixels of its line that each vector prefetches."""
        return cdiv(self.width, self.vectors)

    @property
    def nbytes(self) -> int:
        return self.lines * self.vectors * (self.ring + self.filter) * self.spec.dtype.itemsize


@staged
def pixel_tile(spec: ConvSpec, columns: int, lines: int, stream: bool) -> PixelTile:
    return PixelTile(spec, columns, lines, stream)


@staged
def as_walked(tile: PixelTile, x: Images, out: Images) -> tuple[Images, Images]:
    """The arrays, with the steps between the rows of a strip."""
    if tile.spec.rank > 1:
        return x, out
    axis = tile.spec.columns
    x_steps = x.steps._replace(rows=x.steps.columns * (tile.span * axis.stride // axis.spread))
    out_steps = out.steps._replace(rows=out.steps.columns * tile.span)
    return x._replace(steps=x_steps), out._replace(steps=out_steps)


class StripGrid(NamedTuple):
    """How the output is cut into strips."""

    lead: Integer  # the channels that the first line lacks, so that the others are aligned
    lines: Integer
    blocks: Integer  # of lines
    across: Integer
    down: Integer
    height: Integer
    lattice_columns: Value
    lattice_rows: Value
    strips: Value


@staged
def plan_strips(tile: PixelTile, out: Images, threads: Any) -> StripGrid:
    rows, columns = tile.spec.rows, tile.spec.columns
    batch, height, width, channels, layers = out.shape
    lead = simd.address(out.start) // out.start.dtype.itemsize % tile.line if tile.stream else 0
    lines = cdiv(channels + lead, tile.line)
    blocks, across = cdiv(lines, tile.lines), cdiv(width, tile.span)
    if tile.spec.rank == 1:  # What is left after the whole tiles is a strip of its own.
        across = cdiv(width // tile.span, LONGEST_WALK) + simd.where(width % tile.span, 1, 0)
    sharing = simd.where(shares_rows(tile.spec, out), cdiv(threads, batch * layers), 1)
    total = cdiv(height, rows.spacing)
    parts = cdiv(cdiv(total, TALLEST_STRIP), sharing) * sharing
    down, tall = even_parts(total, simd.maximum(cdiv(total, parts), LOWEST_STRIP), 1)
    lattices = simd.minimum(width, columns.spacing), simd.minimum(height, rows.spacing)
    strips = batch * layers * blocks * across * down * lattices[0] * lattices[1]
    return StripGrid(lead, lines, blocks, across, down, tall, *lattices, strips)


class Strip(NamedTuple):
    source: PointerValue  # the input in the first slot, which may be padding, at `x_channel`
    target: PointerValue  # the first output, at `channel`
    channel: Value  # where the first line starts, which may be before channel 0
    x_channel: Value
    lines: Value
    rows: Value
    columns: Value
    top: Value  # where the first slot lies in the image
    left: Value
    front: Value


def _inwards(tile: PixelTile, channel: Value, out: Images) -> Value:
    """A line that would overhang the channels moves inwards, and only its own part is written."""
    return simd.maximum(0, simd.minimum(channel, out.shape.channels - tile.line))


def _feeding(tile: PixelTile, channel: Value, x: Images) -> Value:
    """Where to read the inputs of the vector of outputs that starts at `channel`."""
    if tile.spec.multiplier == 1:
        return channel
    return simd.minimum(channel // tile.spec.multiplier, x.shape.channels - tile.spec.source_vector)


@staged
def find_strip(
    tile: PixelTile, number: Value, grid: StripGrid, x: Images, out: Images, padding: Padding
) -> Strip:
    layers, rows, columns = tile.spec.layers, tile.spec.rows, tile.spec.columns
    radices = grid.blocks, grid.across, grid.lattice_columns, grid.lattice_rows, grid.down
    block, across, column, row, down, image = digits(number, radices)
    layer, image = digits(image, (out.shape.layers if tile.spec.deep else 1,))
    row += down * grid.height * rows.spacing
    if tile.spec.rank == 1:
        whole = out.shape.columns // tile.span
        across = simd.minimum(across * LONGEST_WALK, whole)
        count = simd.maximum(simd.minimum(whole - across, LONGEST_WALK), 1)
    else:
        count = simd.minimum(grid.height, cdiv(out.shape.rows - row, rows.spacing))
    column += across * tile.span
    top, left = row * rows.stride - padding.top, column * columns.stride - padding.left
    front = layer * layers.stride - padding.front if tile.spec.deep else layer
    first, stop = (grid.lines * n // grid.blocks for n in (block, block + 1))
    channel = first * tile.line - grid.lead
    x_channel = _feeding(tile, _inwards(tile, channel, out), x)
    corner = top // rows.spread, left // columns.spread
    return Strip(
        x.at(Dims(image, *corner, 0, front // layers.spread)) + x_channel,
        out.at(Dims(image, row, column, 0, layer)) + channel,
        channel,
        x_channel,
        stop - first,
        count,
        simd.minimum(tile.columns, cdiv(out.shape.columns - column, columns.spacing)),
        top,
        left,
        front,
    )


class StripBuffers(NamedTuple):
    ring: PointerValue
    weights: PointerValue
    vectors: PointerValue
    # Of a line that is not written a vector at a time. Each pixel has room for two: the line that
    # it is on, and before that its first, which so follows the last of the pixel before.
    results: PointerValue
    table: PointerValue
    zeros: PointerValue


class ChannelVector(NamedTuple):
    """Where one vector of a strip's channels is. Tabulated, it costs each row a few loads."""

    channel: Value
    source: Value  # from the strip's source
    prefetched: Value  # from the strip's source, the first of the places that it prefetches
    pace: Value  # and the distance between them
    held: Value  # its place in the first pixel's `results`
    direct: Value  # whether it goes from the registers to the output
    skip: Value  # if it ends a line that is not direct, the part of that line to write
    length: Value
    columns: Value  # for how many pixels
    joined: Value  # and for how many the next pixel's first channels complete the line


def listed_vector(scratch: StripBuffers, v: Value) -> ChannelVector:
    fields = len(ChannelVector._fields)
    return ChannelVector(*(scratch.vectors[v * fields + i] for i in range(fields)))


@staged
def reserve_scratch(tile: PixelTile, x: Images) -> StripBuffers:
    vectors, dtype = tile.lines * tile.vectors, tile.spec.dtype
    zeros = simd.scratch((tile.lines + 1) * tile.line, x.start.dtype)
    blank = simd.broadcast(0, tile.line, dtype)
    simd.loop(0, tile.lines + 1, lambda n, _: simd.store(zeros, n * tile.line, blank))
    return StripBuffers(
        simd.scratch(vectors * tile.ring, dtype),
        simd.scratch(vectors * tile.filter, dtype),
        simd.scratch(vectors * len(ChannelVector._fields), np.int64),
        simd.scratch((2 * tile.columns + 1) * tile.line, dtype) + tile.line,
        simd.scratch(tile.spec.layers.size * tile.spec.rows.step * (tile.width + 3), np.int64),
        zeros,
    )


@staged
def list_vectors(
    tile: PixelTile, strip: Strip, scratch: StripBuffers, x: Images, out: Images
) -> Value:
    """Tabulate the strip's vectors, and return how many there are."""
    # Where the strip's rows are one run of memory, prefetching them in order is quicker.
    pixel_step = x.steps.columns * tile.spec.columns.dilation
    in_order = (pixel_step == x.shape.channels) & (strip.lines * tile.line >= out.shape.channels)
    requests = cdiv(out.shape.channels, tile.lanes) * tile.share
    pace = simd.where(in_order, cdiv(tile.width * pixel_step, requests), pixel_step)
    # A line that two pixels share can be streamed too, if the strip has both its parts.
    is_dense = out.steps.columns * tile.spec.columns.spacing == out.shape.channels
    stop = strip.channel + strip.lines * tile.line
    joins = is_dense & (strip.channel < 0) & (stop > out.shape.channels)

    def line(n: Value, v: Value) -> Value:
        start = strip.channel + n * tile.line
        channel, own = _inwards(tile, start, out), simd.maximum(start, 0)
        skip, count = own - channel, simd.minimum(start + tile.line, out.shape.channels) - own
        first, last = skip // tile.lanes, (skip + count - 1) // tile.lanes
        # Streaming takes whole lines. Otherwise it is enough that no vector is cut.
        uncut = start == channel if tile.stream else (skip | count) % tile.lanes == 0
        whole = uncut & (strip.columns == tile.columns)
        is_head, is_tail = joins & (n == 0), joins & (n == strip.lines - 1)
        # Of a line that is not aligned, the start came with the line before.
        end = (own + count - 1) // tile.spec.multiplier - strip.x_channel

        def vector(part: Value, v: Value) -> Value:
            pixel = simd.minimum(part * tile.share, tile.width - tile.share)
            entry = ChannelVector(
                channel + part * tile.lanes,
                _feeding(tile, channel + part * tile.lanes, x) - strip.x_channel,
                simd.where(in_order, v * tile.share * pace, end + pixel * pace),
                pace,
                part * tile.lanes - simd.where(is_head, tile.line, 0),
                # A streamed line goes out in one piece, so its vectors wait for the last of them.
                whole & (part == last if tile.stream else True),
                skip,
                simd.where(part == last, count, 0),
                simd.where(is_head, 1, strip.columns),
                simd.where(is_tail, strip.columns - 1, 0),
            )
            for i, field in enumerate(entry):
                scratch.vectors[v * len(entry) + i] = field
            return v + 1

        return simd.loop(first, last + 1, vector, v, unroll=False)

    return simd.loop(0, strip.lines, line, 0, unroll=False)
