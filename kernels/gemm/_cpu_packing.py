"""Matrices inside the CPU kernel, and copying them to where register tiles read them fastest."""

from __future__ import annotations

from typing import Any, NamedTuple

from kernels import _cpu as simd
from kernels._cpu import Pointer, Value, load, loop, staged, store
from kernels.gemm._form import Form

ROWS_AHEAD = 4  # how far packing prefetches: hardware prefetchers stop at the end of each short row


class Matrix(NamedTuple):
    """A matrix from some element on, and the strides between its rows and between its columns."""

    data: Any
    down: Any
    across: Any


@staged
def matrices(arrays: Any, axes: Pointer, count: Value, batch: Value) -> list[Matrix]:
    """One batch element of each array. A scalar takes the place of its matrix's pointer.

    `axes` has a row for each of `count` axes, fastest first: its size, then each array's stride.
    """
    pitch = 1 + len(arrays)

    def descend(axis: Value, state: list[Value]) -> list[Value]:
        row, (rest, *offsets) = axes + axis * pitch, state
        position = rest % row[0]
        return [rest // row[0], *(at + position * row[i] for i, at in enumerate(offsets, 1))]

    _, *offsets = loop(2, count, descend, [batch, *[0] * len(arrays)])
    return [
        Matrix(data + at if isinstance(data, Pointer) else data, axes[pitch + i], axes[i])
        for i, (data, at) in enumerate(zip(arrays, offsets, strict=True), 1)
    ]


@staged
def moved(matrix: Matrix, row: Any, column: Any) -> Matrix:
    return matrix._replace(data=matrix.data + (row * matrix.down + column * matrix.across))


@staged
def lines(block: tuple[Matrix, Value], turn: Value, count: int, form: Form) -> list[Any]:
    """The `turn`-th group of `count` columns of cache lines in a (B, width), each (start, stride).

    Tiles take turns to prefetch the next block so. Past the last group, the stride is 0.
    """
    b, width = block
    line = simd.CACHE_LINE // b.data.dtype.itemsize
    starts = [(turn * count + i) * line for i in range(count if form.b.unit == "mn" else 0)]
    return [(b.data + simd.minimum(j, width), simd.where(j < width, b.down, 0)) for j in starts]


def _pack_strip(
    target: Pointer, pitch: int, source: Matrix, depth: Value, count: Value, unit: str
) -> None:
    """Copies up to a vector's worth of columns, converted, to rows that are `pitch` apart.

    Writes whole vectors, and up to a vector's worth of rows past `depth`.
    """
    lanes = simd.lanes_of(target.dtype)

    def copy_row(k: Value, _: Any) -> None:
        if unit == "mn":
            row = load(source.data, k * source.down, lanes, count)
        else:
            row = simd.gather(source.data, k * source.down, source.across, lanes, count)
        store(target, k * pitch, row)

    def transpose_square(square: Value, _: Any) -> None:
        k = square * lanes
        inside = simd.first_lanes(depth - k, lanes)
        starts = [simd.minimum(j, count - 1) * source.across + k for j in range(lanes)]
        for at in starts:
            simd.prefetch(source.data, at + lanes * source.across, 2)
        columns = [simd.cast(load(source.data, at, lanes, inside), target.dtype) for at in starts]
        for i, row in enumerate(simd.transpose(columns)):
            store(target, (k + i) * pitch, row)

    if unit == "k":
        loop(0, (depth + lanes - 1) // lanes, transpose_square)
    else:
        loop(0, depth, copy_row)


@staged
def rows_of_a(
    room: Pointer, a: Matrix, rows: Value, depth: Value, pitch: int, form: Form
) -> Matrix:
    """A tile's rows of A: in place if they are dense and need no conversion, else packed."""
    if form.a.unit == "k" and a.data.dtype == room.dtype:
        return a._replace(across=1)
    lanes = simd.lanes_of(room.dtype)
    strips = (rows + lanes - 1) // lanes

    def pack(strip: Value, _: Any) -> None:
        first = (strips - 1 - strip) * lanes  # the last strip spills over the first, so it leads
        transposed = Matrix(a.data + first * a.down, a.across, a.down)
        _pack_strip(room + first, pitch, transposed, depth, rows - first, form.a.unit)

    loop(0, strips, pack)
    return Matrix(room, 1, pitch)


@staged
def pack_b(
    room: Pointer, b: Matrix, depth: Value, width: Value, room_depth: Value, pitch: int, form: Form
) -> None:
    """Copies a block of B, converted, into dense panels of `room_depth` rows by `pitch` columns."""
    lanes, panel_size = simd.lanes_of(room.dtype), room_depth * pitch
    whole_panels = width // pitch if form.b.unit == "mn" else 0

    def copy_row(k: Value, _: Any) -> None:
        def copy_panel(panel: Value, _: Any) -> None:
            for j in range(0, pitch, lanes):
                at = k * b.down + panel * pitch + j
                simd.prefetch(b.data, at + ROWS_AHEAD * b.down)
                store(room, panel * panel_size + k * pitch + j, load(b.data, at, lanes))

        loop(0, whole_panels, copy_panel)

    def copy_strip(strip: Value, _: Any) -> None:
        j = strip * lanes
        place = room + (j // pitch * panel_size + j % pitch)
        _pack_strip(place, pitch, moved(b, 0, j), depth, width - j, form.b.unit)

    if form.b.unit == "mn":  # row by row, the order in which memory delivers fastest
        loop(0, depth, copy_row)
    loop(whole_panels * (pitch // lanes), (width + lanes - 1) // lanes, copy_strip)
