"""How the CPU kernel cuts a product into blocks, and the methods that cover one with tiles.

Blocks suit the caches and the threads. All this is staged: it runs while the kernel compiles.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from .. import _simd as simd
from .._simd import CACHE_LINE, Integer, PointerValue, Value, compile_time, loop, store, when
from ._cpu_tiles import (
    UNROLL,
    Matrix,
    Tile,
    add_scaled_rows,
    cdiv,
    dot_products,
    finish,
    finish_tile,
    keep,
    outer_products,
    pack_panels,
    pack_rows,
    pack_strip,
    prefetch_row,
    short,
)
from ._spec import GemmSpec

TALLEST_BLOCK = 1024  # rows: packing B again for each block then costs about 1%
FEW_ROWS = 128  # the tallest block of the methods that do not pack B
TURNED_WIDTH = 384  # columns whose sums wait in the cache to be transposed
STREAMS = 32  # rows of B that hardware prefetchers follow at once
SHORT_EPILOGUE = 12  # operations; longer ones hide the cost of a loop around them
SERIAL_WORK = 200_000  # multiply-adds that take less time than handing half to another thread
# What a block pays for each of its columns and rows, in multiply-adds for each step of k.
COLUMN_COST, ROW_COST = 8, 4


class BlockGrid(NamedTuple):
    """The run-time result: blocks `down` and `across` each product, and their scratch memory."""

    threads: Value
    down: Value
    across: Value
    depth: Value  # of one step along k
    b_room: Value  # where packed B starts; packed A comes first
    sums_room: Value
    room: Value  # elements for each thread


def _round_up(size: Integer, unit: int) -> Value:
    return cdiv(size, unit) * unit


@compile_time
@dataclass(frozen=True)
class Blocking:
    """A config, for one spec. A register tile is `rows` by `vectors`."""

    spec: GemmSpec
    method: str
    rows: int
    vectors: int
    depth: int  # the most of k that one step takes
    block_kb: int  # what a block keeps in the cache: the packed matrix, or else the sums

    @property
    def lanes(self) -> int:
        return simd.lanes_of(self.spec.accumulator)

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def has_short_epilogue(self) -> bool:
        return len(self.spec.epilogue.steps) <= SHORT_EPILOGUE

    @property
    def line(self) -> int:
        return CACHE_LINE // self.spec.accumulator.itemsize

    @property
    def pitch(self) -> int:
        """Of packed A: an odd number of cache lines, so that rows spread over the cache's sets."""
        return (cdiv(self.depth, self.line) | 1) * self.line

    @property
    def unit(self) -> tuple[int, int]:
        """The height and width that every block but the last is a multiple of."""
        if self.method == "turned":
            return self.columns, math.lcm(self.rows, self.lanes)
        return self.rows, self.columns

    def panel_height(self, depth: Value) -> Value:
        """Of packed B: room for a transposed square's overrun, and odd like `pitch`."""
        return _round_up(depth, self.lanes) + 1

    def _largest_block(self, m: Value, depth: Value) -> tuple[Integer, Integer]:
        elements = self.block_kb * 1024 // self.spec.accumulator.itemsize
        if self.method == "packed":
            return TALLEST_BLOCK, elements // simd.maximum(depth, self.depth // 4)
        if self.method == "turned":
            return simd.minimum(elements // depth, FEW_ROWS), TURNED_WIDTH
        return FEW_ROWS, elements // simd.minimum(_round_up(m, self.unit[0]), FEW_ROWS)

    def rooms(self, height: Value, width: Value, k: Value, depth: Value) -> list[Value]:
        """The elements that a block needs for packed A, packed B and its sums."""
        if self.method == "turned":
            height, width = width, height
        a_rows = height if self.method == "direct" else self.rows
        a = simd.maximum(_round_up(a_rows, self.lanes) * self.pitch, self.columns * self.lanes)
        b_columns = {"packed": width, "turned": width, "direct": self.columns}.get(self.method, 0)
        if self.method == "dots" and self.spec.b.unit != "k":
            b_columns = self.columns
        b = self.panel_height(depth) * b_columns
        sums = (height + self.rows) * width
        if self.method == "packed":
            sums = simd.where(k > depth, sums, self.rows * self.columns)
        return [_round_up(size, self.line) for size in (a, b, sums)]

    def cut(self, sizes: tuple[Value, ...], team: Value) -> BlockGrid:
        """Equal steps along k, and the blocks with which the threads end soonest."""
        batch, m, n, k = sizes
        some = simd.maximum(k, 1)
        most: Any = self.depth
        if self.method == "direct":  # Few rows wait for memory, and more for their sums.
            most = simd.minimum(most, _round_up(m, STREAMS))
        depth = simd.minimum(_round_up(cdiv(some, cdiv(some, most)), self.lanes), most)
        threads = simd.where(batch * (m + COLUMN_COST) * n * some > SERIAL_WORK, team, 1)
        units = cdiv(m, self.unit[0]), cdiv(n, self.unit[1])
        fewest = [
            cdiv(count, cdiv(largest, unit))
            for count, largest, unit in zip(
                units, self._largest_block(m, depth), self.unit, strict=True
            )
        ]

        def size(down: Value, across: Value) -> tuple[Value, Value]:
            return cdiv(units[0], down) * self.unit[0], cdiv(units[1], across) * self.unit[1]

        def consider(down: Value, best: list[Value]) -> list[Value]:
            waves = cdiv(batch * down * fewest[1], threads)
            across = simd.minimum(units[1], waves * threads // (batch * down))
            height, width = size(down, across)
            cost = waves * (height * width + COLUMN_COST * width + ROW_COST * height)
            pairs = zip((cost, down, across), best, strict=True)
            return [simd.where(cost < best[0], new, old) for new, old in pairs]

        last = simd.minimum(units[0] + 1, fewest[0] + threads)
        _, down, across = loop(fewest[0], last, consider, [2**63 - 1, *fewest], unroll=False)
        a, b, sums = self.rooms(*size(down, across), k, depth)
        return BlockGrid(threads, down, across, depth, a, a + b, a + b + sums + 2 * self.line)


Body = Callable[[Value, Value], None]

PANELS_AHEAD = 2  # how far `direct` prefetches along B's rows
BYTES_AHEAD = 1024  # and how far `one_row_ahead` does


@dataclass(frozen=True)
class Block:
    """`height` rows of A times `width` columns of B, taken `depth` of k at a time."""

    blocking: Blocking
    a: Matrix
    b: Matrix
    targets: list[Matrix]  # the output, then the epilogue's operands
    height: Value
    width: Value
    k: Value
    depth: Value
    # This thread's scratch memory, as large as `Blocking.rooms` says.
    a_room: PointerValue
    b_room: PointerValue
    sums: PointerValue

    def each_step(self, body: Body) -> None:
        """Calls `body(first, count)` for each step along k, and once if k is 0."""
        _each(simd.maximum(self.k, 1), self.depth, lambda k, n: body(k, simd.minimum(n, self.k)))

    def each_row(self, body: Body) -> None:
        """Calls `body(first, count)` for each row of tiles. Two short ones may end the block."""
        rows, low = self.blocking.rows, short(self.blocking.rows)

        def row(_: Value, first: Value) -> Value:
            rest = self.height - first
            count = simd.minimum(rest, simd.where((rest > rows) & (rest <= 2 * low), low, rows))
            body(first, count)
            return first + count

        loop(0, cdiv(self.height, rows), row, 0, unroll=False)

    def each_column(self, body: Body) -> None:
        """Calls `body(first, count)` for each column of tiles."""
        _each(self.width, self.blocking.columns, body)

    def sums_at(self, i: Integer, j: Integer) -> Matrix:
        """A tile's sums, when they lie in panels as tall as the block and one tile more."""
        rows, columns = self.blocking.rows, self.blocking.columns
        return Matrix(self.sums + (j * (self.height + rows) + i * columns), columns, 1)

    def finish(self, sums: Matrix, i: Integer, j: Integer, rows: Integer, columns: Integer) -> None:
        targets = [target.at(i, j) for target in self.targets]
        finish(sums, targets, rows, columns, self.blocking.spec)

    def deliver(
        self, sums: Matrix, i: Value, j: Value, size: tuple[Any, ...], is_last: Value, tile: Tile
    ) -> None:
        """Finishes a tile in its registers if `skips_sums`, and else leaves it in `sums`."""
        if len(tile) < self.blocking.rows or not self.blocking.has_short_epilogue:
            return keep(sums, tile)
        with when(skips := is_last & self.skips_sums(*size)):
            finish_tile(tile, [target.at(i, j) for target in self.targets], self.blocking.spec)
        with when(~skips):
            keep(sums, tile)

    def skips_sums(self, rows: Value, columns: Value) -> Value:
        """Whether a tile of this size is finished in its registers."""
        is_whole = (rows == self.blocking.rows) & (columns & self.blocking.lanes - 1 == 0)
        return is_whole & self.blocking.has_short_epilogue


def _each(size: Value, most: Integer, body: Body) -> None:
    def part(number: Value, _: object) -> None:
        body(number * most, simd.minimum(most, size - number * most))

    loop(0, cdiv(size, most), part, unroll=False)


def _pack_and_multiply(block: Block, place: Callable[..., Matrix], is_turned: bool) -> None:
    """`place(i, j)` says where a tile's sums go. If it `is_turned`, they end there."""
    blocking = block.blocking
    panel_height = blocking.panel_height(block.depth)

    def step(start: Value, depth: Value) -> None:
        panels, is_last = Matrix(block.b_room, blocking.columns, 1), start + depth == block.k
        pack_panels(
            panels, panel_height * blocking.columns, block.b.at(start, 0), depth, block.width
        )

        def row(i: Value, rows: Value) -> None:
            a, next_a = block.a.at(i, start), block.a.at(i + rows, start)
            if not a.has_dense_rows or a.data.dtype != block.sums.dtype:
                a = pack_rows(block.a_room, blocking.pitch, a, rows, depth)

            def tile(j: Value, columns: Value) -> None:
                later = next_a.at(simd.minimum(j // blocking.columns, blocking.rows - 1), 0)

                def prefetch(k: Value) -> None:  # Each tile asks for one of A's next rows.
                    if later.has_dense_rows:
                        prefetch_row(later.at(0, k), 1)

                sums, b = place(i, j), panels.at(0, j * panel_height)
                size, deliver = (rows, columns, depth), partial(keep, sums)
                if not is_turned:
                    deliver = partial(block.deliver, sums, i, j, (rows, columns), is_last)
                outer_products(sums, start == 0, a, b, size, blocking.rows, prefetch, deliver)
                if not is_turned:
                    with when(is_last & ~block.skips_sums(rows, columns)):
                        block.finish(sums, i, j, rows, columns)

            block.each_column(tile)

        block.each_row(row)

    block.each_step(step)


def packed(block: Block) -> None:
    """Copies B into dense panels in the second-level cache, and passes A's rows over them."""
    rows, columns = block.blocking.rows, block.blocking.columns
    width = cdiv(block.width, columns) * columns

    def place(i: Value, j: Value) -> Matrix:
        # In the order of use. If one step takes all of k, tiles share the same few cache lines.
        at = simd.where(block.k > block.depth, cdiv(i, rows) * width + j, 0)
        return Matrix(block.sums + at * rows, columns, 1)

    _pack_and_multiply(block, place, is_turned=False)


def turned(block: Block) -> None:
    """`packed`, as B.T @ A.T: A's few rows are packed, and B's dense columns stream past them."""
    other = replace(block, a=block.b.T, b=block.a.T, height=block.width, width=block.height)
    _pack_and_multiply(other, other.sums_at, is_turned=True)
    strip = Matrix(block.a_room, block.blocking.lanes, 1)

    def finish_panel(i: Value, rows: Value) -> None:
        def finish_strip(j: Value, columns: Value) -> None:
            pack_strip(strip, other.sums_at(j, i).T, rows, columns)
            block.finish(strip, i, j, rows, columns)

        _each(block.width, block.blocking.lanes, finish_strip)

    other.each_column(finish_panel)


def direct(block: Block) -> None:
    """Streams B a few long rows at a time, so that memory delivers it while the tiles run.

    The first tile of each column reads B in place, and leaves a dense copy for those below it.
    If there are enough of those, they share the prefetching, which then overlaps all their work.
    """
    blocking, height, whole = block.blocking, block.blocking.rows, block.blocking.columns
    panel, ahead = Matrix(block.b_room, whole, 1), PANELS_AHEAD * whole
    below = cdiv(block.height, height) - 1
    share = cdiv(block.depth, simd.maximum(below, UNROLL))  # of B's rows, for each tile below

    def step(start: Value, depth: Value) -> None:
        a = pack_rows(block.a_room, blocking.pitch, block.a.at(0, start), block.height, depth)
        is_first, is_last = start == 0, start + depth == block.k

        def column(j: Value, columns: Value) -> None:
            b, wraps = block.b.at(start, j), simd.cast(j + ahead >= block.width, "int64")
            next_b = b.at(wraps * depth, ahead - wraps * block.width)

            def prefetch_all(k: Value) -> None:
                down = simd.where(below < UNROLL, b.down, 0)
                for row in simd.walk(next_b.data + k * down, down, UNROLL):
                    prefetch_row(Matrix(row, 0, 1), whole)

            def tile(i: Value, rows: Value) -> None:
                sums, in_place = block.sums_at(i, j), (columns == whole) & (i == 0)
                own = next_b.at(simd.maximum(cdiv(i, height) - 1, 0) * share, 0)

                def prefetch(k: Value) -> None:
                    prefetch_row(own.at(simd.minimum(k // UNROLL, share - 1), 0), whole)

                deliver = partial(block.deliver, sums, i, j, (rows, columns), is_last)
                multiply = partial(outer_products, sums, is_first, a.at(i, 0))
                with when(in_place):
                    multiply(b, (rows, whole, depth), height, prefetch_all, deliver, copy=panel)
                with when(~in_place):
                    multiply(panel, (rows, columns, depth), height, prefetch, deliver)
                with when(is_last & ~block.skips_sums(rows, columns)):
                    block.finish(sums, i, j, rows, columns)

            with when(columns != whole):
                pack_panels(panel, 0, b, depth, columns)
            block.each_row(tile)

        block.each_column(column)

    block.each_step(step)


def one_row(block: Block, ahead: int = 0) -> None:
    """For a single row of A: adds a few scaled rows of B at a time to one long row of sums."""
    lanes, depth = block.blocking.lanes, block.blocking.depth
    zero, whole = simd.broadcast(0, lanes, block.sums.dtype), block.k // depth

    def add(start: Value, count: int) -> None:
        add_scaled_rows(
            block.sums, block.a.at(0, start), block.b.at(start, 0), count, block.width, ahead
        )

    _each(block.width, lanes, lambda j, _: store(block.sums, j, zero))
    loop(0, whole, lambda number, _: add(number * depth, depth), unroll=False)
    loop(whole * depth, block.k, lambda k, _: add(k, 1), unroll=False)
    block.finish(Matrix(block.sums, 0, 1), 0, 0, 1, block.width)


def one_row_ahead(block: Block) -> None:
    """`one_row` with prefetching, which helps if B comes from memory, and hinders in the cache."""
    one_row(block, BYTES_AHEAD)


def dots(block: Block) -> None:
    """Takes dot products of A's rows with B's columns, which are copied if they are not dense.

    A few columns would leave most lanes of the other methods' vectors empty.
    """

    def step(start: Value, depth: Value) -> None:
        def column(j: Value, columns: Value) -> None:
            b = block.b.at(start, j)
            if block.blocking.spec.b.unit != "k":
                pitch = _round_up(depth, block.blocking.lanes)
                b = pack_rows(block.b_room, pitch, b.T, columns, depth).T

            def tile(i: Value, rows: Value) -> None:
                a, size = block.a.at(i, start), (rows, columns, depth)
                dot_products(block.sums_at(i, j), start == 0, a, b, size, block.blocking.rows)

            block.each_row(tile)
            with when(start + depth == block.k):
                block.finish(block.sums_at(0, j), 0, j, block.height, columns)

        block.each_column(column)

    block.each_step(step)


METHODS = {
    method.__name__: method for method in (packed, turned, direct, one_row, one_row_ahead, dots)
}
