"""Matrices inside the CPU kernel, and copying them to where register tiles read them fastest."""

from __future__ import annotations

from typing import Any, NamedTuple

import nbtune

from .. import _simd as simd
from .._simd import Pointer, Value, load, loop, store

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

    def at(self, row: Any, column: Any) -> Matrix:
        if not isinstance(self.data, Pointer):
            return self
        return self._replace(data=self.data + (row * self.down + column * self.across))

    @property
    def T(self) -> Matrix:
        return Matrix(self.data, self.across, self.down)

    @property
    def has_dense_rows(self) -> bool:
        return isinstance(self.across, int) and self.across == 1


def matrices(arrays: Any, axes: Pointer, count: Value, batch: Value) -> list[Matrix]:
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
        Matrix(data + at if isinstance(data, Pointer) else data, axes[pitch + i], axes[i])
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

    def copy_row(i: Value, _: Any) -> None:
        if source.has_dense_rows:
            row = load(source.data, i * source.down, lanes, count)
        else:
            row = simd.gather(source.data, i * source.down, source.across, lanes, count)
        store(target.data, i * target.down, row)

    def transpose_square(square: Value, _: Any) -> None:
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


def pack_panels(first: Matrix, panel_size: Any, source: Matrix, height: Value, width: Any) -> None:
    """Copies a block into panels, each as wide as the `first` one's rows and `panel_size` apart."""
    lanes, columns = simd.lanes_of(first.data.dtype), first.down
    whole = width // columns if source.has_dense_rows else 0

    def copy_row(i: Value, _: Any) -> None:
        def copy_panel(panel: Value, _: Any) -> None:
            start, target = source.at(i, panel * columns).data, first.at(i, panel * panel_size).data
            prefetch_row(source.at(i + ROWS_AHEAD, panel * columns), columns, level=1)
            for j in range(0, columns, lanes):
                store(target, j, load(start, j, lanes))

        loop(0, whole, copy_panel, unroll=False)

    def copy_strip(strip: Value, _: Any) -> None:
        j = strip * lanes
        target = first.at(0, j // columns * panel_size + j % columns)
        pack_strip(target, source.at(0, j), height, width - j)

    if source.has_dense_rows:  # row by row, the order in which memory delivers fastest
        loop(0, height, copy_row, unroll=False)
    loop(whole * (columns // lanes), cdiv(width, lanes), copy_strip, unroll=False)


def pack_rows(room: Pointer, pitch: int, source: Matrix, height: Value, width: Value) -> Matrix:
    """A converted copy with dense rows, `pitch` apart. It may overrun as `pack_strip` does."""
    lanes, target = simd.lanes_of(room.dtype), Matrix(room, pitch, 1)

    def copy_strip(strip: Value, _: Any) -> None:
        j = strip * lanes
        pack_strip(target.at(0, j), source.at(0, j), height, width - j)

    loop(0, cdiv(width, lanes), copy_strip, unroll=False)
    return target
