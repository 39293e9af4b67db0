"""The CPU kernel's innermost loops: packing matrices, register tiles, and the epilogue.

A tile adds its product to `sums`, a buffer in the cache. The epilogue reads it from there, so its
code appears once however many shapes of tile there are. A short one can also run on the registers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import nbtune

from .. import _expr
from .. import _simd as simd
from .._simd import Integer, PointerValue, Value, cast, fma, load, loop, store, when
from ._spec import GemmSpec

cdiv: Any = nbtune.cdiv  # it takes run-time values too

ROWS_AHEAD = 4  # how far packing prefetches: hardware prefetchers stop at the end of each short row


class Matrix(NamedTuple):
    """A matrix from some element on, and the strides between its rows and between its columns.

    A stride that is known to be 1 when compiling is the Python integer. A scalar operand takes the
    place of the pointer.
    """

    data: Any
    down: Any
    across: Any

    def at(self, row: Integer, column: Integer) -> Matrix:
        if not isinstance(self.data, PointerValue):
            return self
        return self._replace(data=self.data + (row * self.down + column * self.across))

    @property
    def T(self) -> Matrix:
        return Matrix(self.data, self.across, self.down)

    @property
    def has_dense_rows(self) -> bool:
        return isinstance(self.across, int) and self.across == 1


def matrices(
    arrays: Sequence[PointerValue | Value], axes: PointerValue, count: Value, batch: Value
) -> list[Matrix]:
    """One batch element of each array.

    `axes` has a row for each of `count` axes, fastest first: its size, then each array's stride.
    """
    pitch = 1 + len(arrays)

    def descend(axis: Value, state: list[Value]) -> list[Value]:
        row, (rest, *offsets) = axes + axis * pitch, state
        position = rest % row[0]
        return [rest // row[0], *(at + position * row[i] for i, at in enumerate(offsets, 1))]

    _, *offsets = loop(2, count, descend, [batch, *[0] * len(arrays)], unroll=False)
    return [
        Matrix(data + at if isinstance(data, PointerValue) else data, axes[pitch + i], axes[i])
        for i, (data, at) in enumerate(zip(arrays, offsets, strict=True), 1)
    ]


def prefetch_row(matrix: Matrix, count: int, level: int = 2) -> None:
    """Asks for the first `count` elements of a dense row. Any address will do."""
    for j in range(0, count, simd.CACHE_LINE // matrix.data.dtype.itemsize):
        simd.prefetch(matrix.data, j, level)


def pack_strip(target: Matrix, source: Matrix, height: Value, count: Value) -> None:
    """Copies and converts `count` columns, or as many as fill a vector.

    Writes whole vectors, and up to a vector's worth of rows past `height`.
    """
    dtype = target.data.dtype
    lanes = simd.lanes_of(dtype)

    def copy_row(i: Value, _: object) -> None:
        if source.has_dense_rows:
            row = load(source.data, i * source.down, lanes, count)
        else:
            row = simd.gather(source.data, i * source.down, source.across, lanes, count)
        store(target.data, i * target.down, row)

    def transpose_square(square: Value, _: object) -> None:
        top = square * lanes
        inside = simd.first_lanes(height - top, lanes)
        starts = [source.at(top, simd.minimum(j, count - 1)).data for j in range(lanes)]
        for start in starts:
            simd.prefetch(start, lanes * source.across, 2)  # the next strip
        columns = [simd.cast(load(start, 0, lanes, inside), dtype) for start in starts]
        for i, row in enumerate(simd.transpose(columns)):
            store(target.data, (top + i) * target.down, row)

    if source.T.has_dense_rows and not source.has_dense_rows:
        loop(0, cdiv(height, lanes), transpose_square, unroll=False)
    else:
        loop(0, height, copy_row, unroll=False)


def pack_panels(
    first: Matrix, panel_size: Integer, source: Matrix, height: Value, width: Integer
) -> None:
    """Copies a block into panels, each as wide as the `first` one's rows and `panel_size` apart."""
    lanes, columns = simd.lanes_of(first.data.dtype), first.down
    whole = width // columns if source.has_dense_rows else 0

    def copy_row(i: Value, _: object) -> None:
        def copy_panel(panel: Value, _: object) -> None:
            start, target = source.at(i, panel * columns).data, first.at(i, panel * panel_size).data
            prefetch_row(source.at(i + ROWS_AHEAD, panel * columns), columns, level=1)
            for j in range(0, columns, lanes):
                store(target, j, load(start, j, lanes))

        loop(0, whole, copy_panel, unroll=False)

    def copy_strip(strip: Value, _: object) -> None:
        j = strip * lanes
        target = first.at(0, j // columns * panel_size + j % columns)
        pack_strip(target, source.at(0, j), height, width - j)

    if source.has_dense_rows:  # row by row, the order in which memory delivers fastest
        loop(0, height, copy_row, unroll=False)
    loop(whole * (columns // lanes), cdiv(width, lanes), copy_strip, unroll=False)


def pack_rows(
    room: PointerValue, pitch: Integer, source: Matrix, height: Value, width: Value
) -> Matrix:
    """A converted copy with dense rows, `pitch` apart. It may overrun as `pack_strip` does."""
    lanes, target = simd.lanes_of(room.dtype), Matrix(room, pitch, 1)

    def copy_strip(strip: Value, _: object) -> None:
        j = strip * lanes
        pack_strip(target.at(0, j), source.at(0, j), height, width - j)

    loop(0, cdiv(width, lanes), copy_strip, unroll=False)
    return target


Tile = list[list[Value]]

DOT_COLUMNS = 4
UNROLL = 4  # steps along k in one turn of a tile's loop, which gains 7% on a Xeon


def short(rows: int) -> int:
    """The height of the second tile, for edges. A lower one would wait for its own sums."""
    return max(1, 2 * rows // 3)


def _rows_of(a: Matrix, rows: Value, height: int) -> list[PointerValue]:
    """Where each row of a tile starts. Those past the edge repeat the last."""
    starts = [simd.pinned(a.data)]
    for i in range(1, height):
        starts.append(starts[-1] + simd.where(i < rows, a.down, 0))
    return starts


def _with_earlier(sums: Matrix, tile: Tile, is_first: Value) -> Tile:
    """A tile plus what the steps before it along k left in `sums`."""
    lanes = simd.lanes_of(sums.data.dtype)

    def add(_: Value, tile: Tile) -> Tile:
        return [
            [load(sums.data, i * sums.down + j * lanes, lanes) + v for j, v in enumerate(row)]
            for i, row in enumerate(tile)
        ]

    return loop(cast(is_first, "int64"), 1, add, tile, unroll=False)  # once or never


def keep(sums: Matrix, tile: Tile) -> None:
    """Writes a tile to `sums`, in whole vectors."""
    for i, row in enumerate(tile):
        for j, vector in enumerate(row):
            store(sums.data, i * sums.down + j * simd.lanes_of(sums.data.dtype), vector)


def outer_products(
    sums: Matrix,
    is_first: Value,
    a: Matrix,
    b: Matrix,
    size: tuple[Value, Integer, Value],
    max_rows: int,
    prefetch: Callable[[Value], None],
    deliver: Callable[[Tile], None],
    copy: Matrix | None = None,
) -> None:
    """Adds A times B to `sums`, one row of B and one broadcast column of A at a time.

    `size` is (rows, columns, depth). B and `sums` are read in whole vectors and whole tiles.
    `prefetch(k)` is called before every `UNROLL` rows of B, and `deliver` gets the total, in
    registers. The rows of B are left in `copy`, if there is one.
    """
    rows, columns, depth = size
    dtype = sums.data.dtype
    lanes = simd.lanes_of(dtype)

    def multiply(height: int, width: int) -> None:
        starts = _rows_of(a, rows, height)

        def step(k: Value, tile: Tile, ahead: int = 0) -> Tile:
            row = b.at(k, 0).at(ahead, 0).data
            right = [cast(load(row, j * lanes, lanes), dtype) for j in range(width)]
            if copy:
                keep(copy.at(k, 0).at(ahead, 0), [right])
            return [
                [fma(x, y, total) for y, total in zip(right, totals, strict=True)]
                for start, totals in zip(starts, tile, strict=True)
                for x in [simd.broadcast((start + k)[ahead], lanes)]
            ]

        def steps(tile: Tile, first: Value, stop: Value) -> Tile:
            return loop(first, stop, lambda k, tile: step(simd.pinned(k), tile), tile, unroll=False)

        def turn(number: Value, tile: Tile) -> Tile:
            prefetch(k := simd.pinned(number * UNROLL))
            if not is_unrolled:
                return steps(tile, k, simd.minimum(k + UNROLL, depth))
            for ahead in range(UNROLL):
                tile = step(k, tile, ahead)
                simd.reload()
            return tile

        is_unrolled = height == max_rows and dtype.kind == "f"  # It takes long to compile.
        turns = depth // UNROLL if is_unrolled else cdiv(depth, UNROLL)
        tile = loop(0, turns, turn, simd.full_tile(0, height, width, lanes, dtype), unroll=False)
        tile = steps(tile, turns * UNROLL, depth) if is_unrolled else tile
        deliver(_with_earlier(sums, tile, is_first))

    low, vectors = short(max_rows), cdiv(columns, lanes)
    widths = [vectors] if isinstance(vectors, int) else range(sums.down // lanes, 0, -1)
    for height, fits in {max_rows: rows > low, low: rows <= low}.items():
        with when(fits):
            for width in widths:
                with when(vectors == width):
                    multiply(height, width)


def add_scaled_rows(
    sums: PointerValue, a: Matrix, b: Matrix, depth: int, columns: Value, ahead: int
) -> None:
    """Adds a row of A times `depth` rows of B to `sums`, which is written in whole vectors.

    B is prefetched so many bytes `ahead`, if any.
    """
    lanes = simd.lanes_of(sums.dtype)
    scales = [simd.broadcast(a.at(0, k).data[0], lanes, sums.dtype) for k in range(depth)]
    starts = [b.at(k, 0).data for k in range(depth)]

    def add(j: Value, mask: Value | None = None) -> None:
        for start in starts if ahead else ():
            simd.prefetch(start, j + ahead // start.dtype.itemsize, 2)
        first, *rest = (cast(load(start, j, lanes, mask), sums.dtype) for start in starts)
        total = scales[0] * first
        for scale, vector in zip(scales[1:], rest, strict=True):
            total = fma(scale, vector, total)
        store(sums, j, load(sums, j, lanes) + total)

    loop(0, columns // lanes, lambda number, _: add(number * lanes), unroll=False)
    with when(columns % lanes != 0):
        add(columns // lanes * lanes, columns % lanes)


def dot_products(
    sums: Matrix, is_first: Value, a: Matrix, b: Matrix, size: tuple[Value, ...], max_rows: int
) -> None:
    """Adds A times B to `sums`, with the lanes running along k in both.

    `size` is (rows, columns, depth).
    """
    rows, columns, depth = size
    dtype = sums.data.dtype
    lanes = simd.lanes_of(dtype)
    group = min(DOT_COLUMNS, lanes)

    def multiply(height: int, number: Value, _: object) -> None:
        first = number * group
        starts = _rows_of(a, rows, height) + _rows_of(b.at(0, first).T, columns - first, group)

        def step(k: Value, tile: Tile, mask: Value | None = None) -> Tile:
            parts = [cast(load(start, k * lanes, lanes, mask), dtype) for start in starts]
            for start in starts[height:]:
                simd.prefetch(start, k * lanes + group * b.across, 2)
            return [
                [fma(x, y, total) for y, total in zip(parts[height:], totals, strict=True)]
                for x, totals in zip(parts[:height], tile, strict=True)
            ]

        tile = simd.full_tile(0, height, group, lanes, dtype)
        tile = loop(0, depth // lanes, step, tile, unroll=False)
        tile = step(depth // lanes, tile, simd.first_lanes(depth % lanes, lanes))
        for i, row in enumerate(tile):
            at = sums.at(i, first).data
            store(at, 0, _sum_each(row) + simd.where(is_first, 0, load(at, 0, group)))

    for height, fits in {max_rows: rows > 1, 1: rows == 1}.items():
        with when(fits):
            loop(0, cdiv(columns, group), partial(multiply, height), unroll=False)


def _sum_each(vectors: list[Value]) -> Value:
    """A vector of each vector's sum. Pairs share their shuffles until one vector is left."""
    count = len(vectors)
    while len(vectors) > 1 or vectors[0].lanes != count:
        lanes = vectors[0].lanes or 1
        pairs = [vectors[i : i + 2] for i in range(0, len(vectors), 2)]
        run = lanes * len(vectors) // count  # lanes that still belong to one sum
        low = [i for i in range(lanes * len(pairs[0])) if i % run < run // 2]
        high = [i + run // 2 for i in low]
        vectors = [simd.shuffle(p[0], p[-1], low) + simd.shuffle(p[0], p[-1], high) for p in pairs]
    return vectors[0]


def _result(
    total: Value, operands: list[Matrix], i: Integer, j: Integer, spec: GemmSpec, inside: Any = None
) -> Value:
    """The epilogue of the vector of sums that starts at row `i` and column `j`."""
    values, lanes = [total], simd.lanes_of(total.dtype)
    for operand, step in zip(operands, spec.operand_steps, strict=True):
        at = operand.at(i, 0).data
        if isinstance(at, Value):
            values.append(at)
        elif step is None:
            values.append(simd.gather(at, j * operand.across, operand.across, lanes, inside))
        else:
            values.append(load(at, j, lanes, inside) if step else at[0])
    return _expr.evaluate(spec.epilogue, values)[0]


def finish_tile(tile: Tile, targets: list[Matrix], spec: GemmSpec) -> None:
    """`finish`, without a loop, for sums that are in registers and all inside the result."""
    lanes, (out, *operands) = simd.lanes_of(spec.accumulator), targets
    for i, (row, at) in enumerate(zip(tile, simd.walk(out.data, out.down, len(tile)), strict=True)):
        for j, total in enumerate(row):
            store(at, j * lanes, _result(total, operands, i, j * lanes, spec))


def finish(
    sums: Matrix, targets: list[Matrix], rows: Integer, columns: Integer, spec: GemmSpec
) -> None:
    """Runs the epilogue on `sums`. `targets` are the output and then its operands."""
    lanes, (out, *operands) = simd.lanes_of(sums.data.dtype), targets

    def finish_column(number: Value, _: object) -> None:
        j = number * lanes
        inside = simd.first_lanes(columns - j, lanes)

        def finish_vector(i: Value, _: object) -> None:
            total = load(sums.data, i * sums.down + j, lanes)
            vector = _result(total, operands, i, j, spec, inside)
            with when(j + lanes <= columns):
                store(out.data, i * out.down + j, vector)
            with when(j + lanes > columns):
                simd.store_first(out.data, i * out.down + j, vector, columns - j)

        loop(0, rows, finish_vector, unroll=False)

    loop(0, cdiv(columns, lanes), finish_column, unroll=False)
