"""The CPU kernel's register tiles, and the epilogue that follows them.

A tile adds its product to `sums`, a dense buffer in the first-level cache. The epilogue reads it
from there in a loop, so its code appears once however many shapes of tile there are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from kernels import _cpu as simd
from kernels import _expr
from kernels._cpu import Pointer, Value, cast, fma, load, loop, staged, store, when
from kernels.gemm._cpu_packing import Matrix, moved
from kernels.gemm._form import Form

Tile = list[list[Value]]

DOT_COLUMNS = 4


def _sizes(largest: int) -> list[int]:
    """The sizes that have a register tile of their own, such as 1, 4, 6. Edges use the smaller."""
    return sorted({1, 1 << max(0, (largest - 1).bit_length() - 1), largest})


def _switch(chosen: Value, largest: int, emit: Callable[[int], None]) -> None:
    for size in _sizes(largest):
        with when(chosen == size):
            emit(size)


@staged
def fit(remaining: Value, largest: int) -> Value:
    """The largest tile size that `remaining` rows or vectors fill."""
    chosen = cast(1, np.int64)
    for size in _sizes(largest)[1:]:
        chosen = simd.where(remaining >= size, size, chosen)
    return chosen


def _add_to(sums: Pointer, tile: Tile, is_first: Value) -> None:
    vectors = [vector for row in tile for vector in row]
    lanes = simd.lanes_of(sums.dtype)
    with when(is_first):
        for i, vector in enumerate(vectors):
            store(sums, i * lanes, vector)
    with when(~is_first):
        for i, vector in enumerate(vectors):
            store(sums, i * lanes, load(sums, i * lanes, lanes) + vector)


@staged
def outer_products(
    sums: Pointer,
    is_first: Value,
    a: Matrix,
    b: Matrix,
    size: tuple[Value, Value, Value],
    columns: Value | None,
    ahead: tuple[tuple[Pointer, Value], ...],
    max_rows: int,
    max_vectors: int,
) -> None:
    """Adds A times B to `sums`, one row of B and one broadcast column of A at a time.

    `size` is (rows, vectors, depth). B is read only up to `columns`, unless that is None. For each
    (place, stride) in `ahead`, step k prefetches `place + k * stride`.
    """
    rows, vectors, depth = size
    lanes = simd.lanes_of(sums.dtype)

    def multiply(height: int, width: int) -> None:
        masks: list[Value | None] = [None] * width
        if columns is not None:
            masks[-1] = simd.first_lanes(columns - (width - 1) * lanes, lanes)
        starts = [a.data + i * a.down for i in range(height)]

        def step(k: Value, tile: Tile) -> Tile:
            row, column = b.data + k * b.down, k * a.across
            right = [cast(load(row, j * lanes, lanes, m), sums.dtype) for j, m in enumerate(masks)]
            for place, stride in ahead:
                simd.prefetch(place, k * stride, 2)
            left = [simd.broadcast(start[column], lanes) for start in starts]
            return [
                [fma(x, y, total) for y, total in zip(right, totals, strict=True)]
                for x, totals in zip(left, tile, strict=True)
            ]

        zeros = simd.full_tile(0, height, width, lanes, sums.dtype)
        _add_to(sums, loop(0, depth, step, zeros), is_first)

    _switch(rows, max_rows, lambda h: _switch(vectors, max_vectors, lambda w: multiply(h, w)))


@staged
def dot_products(
    sums: Pointer, is_first: Value, a: Matrix, b: Matrix, size: tuple[Value, ...], max_rows: int
) -> None:
    """Adds A times B to `sums`, one vector wide, with the lanes running along k in both.

    `size` is (rows, columns, depth).
    """
    rows, columns, depth = size
    lanes = simd.lanes_of(sums.dtype)
    group = min(DOT_COLUMNS, lanes)

    def multiply(height: int, first: Value) -> None:
        starts = [a.data + i * a.down for i in range(height)]
        starts += [b.data + simd.minimum(first + j, columns - 1) * b.across for j in range(group)]

        def step(k: Value, tile: Tile, mask: Value | None = None) -> Tile:
            parts = [cast(load(start, k * lanes, lanes, mask), sums.dtype) for start in starts]
            for start in starts[height:]:
                simd.prefetch(start, k * lanes + group * b.across, 2)
            return [
                [fma(x, y, total) for y, total in zip(parts[height:], totals, strict=True)]
                for x, totals in zip(parts[:height], tile, strict=True)
            ]

        tile = loop(0, depth // lanes, step, simd.full_tile(0, height, group, lanes, sums.dtype))
        tile = step(depth // lanes, tile, simd.first_lanes(depth % lanes, lanes))
        for i, row in enumerate(tile):
            at, totals = i * lanes + first, _sum_each(row)
            store(sums, at, totals + simd.where(is_first, 0, load(sums, at, group)))

    def multiply_all(height: int) -> None:
        loop(0, (columns + group - 1) // group, lambda j, _: multiply(height, j * group))

    _switch(rows, max_rows, multiply_all)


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


@staged
def finish(
    sums: Pointer, targets: Any, top: Value, left: Value, rows: Value, columns: Value, form: Form
) -> None:
    """Runs the epilogue on a tile of `sums`. `targets` are the output and then its operands."""
    lanes, program = simd.lanes_of(sums.dtype), form.epilogue
    out, *operands = targets
    first_row = moved(out, top, left).data
    vectors = (columns + lanes - 1) // lanes

    def finish_column(j: Value, _: Any) -> None:
        first = j * lanes
        inside = simd.first_lanes(columns - first, lanes)

        def read(operand: Matrix, step: int | None, i: Value) -> Value:
            if isinstance(operand.data, Value):
                return operand.data
            at = moved(operand, top + i, left + first).data
            if step is None:
                return simd.gather(at, 0, operand.across, lanes, inside)
            return load(at, 0, lanes, inside) if step else at[0]

        def finish_vector(i: Value, _: Any) -> None:
            values = [load(sums, (i * vectors + j) * lanes, lanes)]
            values += [read(*pair, i) for pair in zip(operands, form.operand_steps, strict=True)]
            [result] = _expr.evaluate(program, values)
            with when(first + lanes <= columns):
                store(first_row, i * out.down + first, result)
            with when(first + lanes > columns):
                store(first_row, i * out.down + first, result, inside)

        loop(0, rows, finish_vector)

    loop(0, vectors, finish_column)
