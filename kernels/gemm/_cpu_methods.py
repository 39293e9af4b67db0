"""The ways in which one thread covers a block of the result with register tiles.

Each is run while the kernel compiles, and emits its loops.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .. import _simd as simd
from .._simd import Pointer, Value, loop, store, when
from ._cpu_packing import Matrix, cdiv, pack_panels, pack_rows, pack_strip, prefetch_row
from ._cpu_tiles import add_scaled_rows, dot_products, finish, outer_products, short
from ._cpu_tiling import Blocking

Body = Callable[[Value, Value], None]

PANELS_AHEAD = 2  # how far `direct` prefetches along B's rows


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
    a_room: Pointer
    b_room: Pointer
    sums: Pointer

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

    def sums_at(self, i: Any, j: Any) -> Matrix:
        """A tile's sums, when they lie in panels as tall as the block and one tile more."""
        rows, columns = self.blocking.rows, self.blocking.columns
        return Matrix(self.sums + (j * (self.height + rows) + i * columns), columns, 1)

    def finish(self, sums: Matrix, i: Any, j: Any, rows: Any, columns: Any, usual: int = 0) -> None:
        targets = [target.at(i, j) for target in self.targets]
        finish(sums, targets, rows, columns, self.blocking.spec, usual)


def _each(size: Value, most: Any, body: Body) -> None:
    def part(number: Value, _: Any) -> None:
        body(number * most, simd.minimum(most, size - number * most))

    loop(0, cdiv(size, most), part, unroll=False)


def _pack_and_multiply(
    block: Block, place: Callable[..., Matrix], done: Callable[..., None] | None = None
) -> None:
    """`place(i, j)` says where a tile's sums go, and `done` is called when they are complete."""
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
                # Tiles prefetch A's next rows: all in one sweep if they adjoin, else one row each.
                adjoin = next_a.down == depth
                turn = simd.where(adjoin, 0, simd.minimum(j // blocking.columns, blocking.rows - 1))
                sweep = Matrix(next_a.at(turn, 0).data, simd.where(adjoin, blocking.rows, 1), 1)

                def prefetch(k: Value, _: Any) -> None:
                    if next_a.has_dense_rows:
                        prefetch_row(sweep.at(k, 0), 1)

                sums, b = place(i, j), panels.at(0, j * panel_height)
                size = rows, columns, depth
                outer_products(sums, start == 0, a, b, size, blocking.rows, prefetch)
                if done:
                    with when(is_last):
                        done(sums, i, j, rows, columns, blocking.rows)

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

    _pack_and_multiply(block, place, block.finish)


def turned(block: Block) -> None:
    """`packed`, as B.T @ A.T: A's few rows are packed, and B's dense columns stream past them."""
    other = replace(block, a=block.b.T, b=block.a.T, height=block.width, width=block.height)
    _pack_and_multiply(other, other.sums_at)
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
    """
    blocking = block.blocking
    panel, ahead = Matrix(block.b_room, blocking.columns, 1), PANELS_AHEAD * blocking.columns

    def step(start: Value, depth: Value) -> None:
        a = pack_rows(block.a_room, blocking.pitch, block.a.at(0, start), block.height, depth)

        def column(j: Value, columns: Value) -> None:
            b, is_whole = block.b.at(start, j), columns == blocking.columns
            wraps = simd.cast(j + ahead >= block.width, "int64")
            next_b = b.at(wraps * depth, ahead - wraps * block.width)

            def copy(k: Value, row: list[Value]) -> None:
                prefetch_row(next_b.at(k, 0), blocking.columns)
                for number, vector in enumerate(row):
                    store(panel.at(k, number * blocking.lanes).data, 0, vector)

            def tile(i: Value, rows: Value) -> None:
                sums, in_place = block.sums_at(i, j), is_whole & (i == 0)
                with when(in_place):
                    whole = rows, blocking.columns, depth
                    outer_products(sums, start == 0, a, b, whole, blocking.rows, copy)
                with when(~in_place):
                    size = rows, columns, depth
                    outer_products(sums, start == 0, a.at(i, 0), panel, size, blocking.rows)

            with when(~is_whole):
                pack_panels(panel, 0, b, depth, columns)
            block.each_row(tile)
            with when(start + depth == block.k):
                block.finish(block.sums_at(0, j), 0, j, block.height, columns)

        block.each_column(column)

    block.each_step(step)


def one_row(block: Block) -> None:
    """For a single row of A: adds a few scaled rows of B at a time to one long row of sums."""
    lanes, depth = block.blocking.lanes, block.blocking.depth
    zero, whole = simd.broadcast(0, lanes, block.sums.dtype), block.k // depth

    def add(start: Value, count: int) -> None:
        add_scaled_rows(block.sums, block.a.at(0, start), block.b.at(start, 0), count, block.width)

    _each(block.width, lanes, lambda j, _: store(block.sums, j, zero))
    loop(0, whole, lambda number, _: add(number * depth, depth), unroll=False)
    loop(whole * depth, block.k, lambda k, _: add(k, 1), unroll=False)
    block.finish(Matrix(block.sums, 0, 1), 0, 0, 1, block.width)


def dots(block: Block) -> None:
    """Takes dot products of A's rows with B's columns, both dense and both read in place."""

    def step(start: Value, depth: Value) -> None:
        def column(j: Value, columns: Value) -> None:
            def tile(i: Value, rows: Value) -> None:
                a, b, size = block.a.at(i, start), block.b.at(start, j), (rows, columns, depth)
                dot_products(block.sums_at(i, j), start == 0, a, b, size, block.blocking.rows)

            block.each_row(tile)
            with when(start + depth == block.k):
                block.finish(block.sums_at(0, j), 0, j, block.height, columns)

        block.each_column(column)

    block.each_step(step)


METHODS = {method.__name__: method for method in (packed, turned, direct, one_row, dots)}
