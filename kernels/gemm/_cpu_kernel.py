"""The CPU kernel: threads share out blocks of the result, and register tiles cover each block.

A task walks its block DEPTH of k at a time. That part of B stays in the second-level cache while
ROWS rows of A at a time, from the first level, pass over it. METHOD says how B is read:

- "packed": copied into dense panels first, which pays when many rows of A will use it;
- "direct": in place, along its rows;
- "dots": in place, along its columns, when k is the dense axis of both A and B.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import njit

from kernels._cpu import CACHE_LINE, VECTOR_BYTES, address, parallel_for, pointer
from kernels.gemm._cpu_packing import Matrix, lines, matrices, moved, pack_b, rows_of_a
from kernels.gemm._cpu_tiles import dot_products, finish, fit, outer_products
from nbtune import constexpr

Array = Any

TALLEST_BLOCK = 1024  # rows: packing B again for each block then costs about 1%
SERIAL_WORK = 150_000  # multiply-adds that take less time than handing half to another thread
# What a block pays for each of its columns and rows, in multiply-adds for each step of k.
COLUMN_COST, ROW_COST = 12, 6


@njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")
def _partition(batch: int, tiles: Any, tile: Any, most: Any, threads: int) -> tuple[int, int]:
    """How many blocks to cut each product into, down and across, so that threads end together.

    Each pair is (down, across): the number of tiles, a tile's size, and the most tiles in a block.
    """
    fewest = (tiles[0] - 1) // most[0] + 1, (tiles[1] - 1) // most[1] + 1
    best, lowest = fewest, np.inf
    for down in range(fewest[0], min(tiles[0] + 1, fewest[0] + threads)):
        waves = (batch * down * fewest[1] - 1) // threads + 1
        across = min(tiles[1], waves * threads // (batch * down))
        height = ((tiles[0] - 1) // down + 1) * tile[0]
        width = ((tiles[1] - 1) // across + 1) * tile[1]
        cost = waves * (height * width + COLUMN_COST * width + ROW_COST * height)
        if cost < lowest:
            best, lowest = (down, across), cost
    return best


def blocked(
    team: Array,
    a: Array,
    b: Array,
    out: Array,
    operands: Any,
    axes: Array,
    batch: int,
    m: int,
    n: int,
    k: int,
    FORM: constexpr,
    METHOD: str,
    ROWS: int,
    VECTORS: int,
    DEPTH: int,
    BLOCK_KB: int,
) -> None:
    ITEM = FORM.accumulator.itemsize
    LANES = VECTOR_BYTES // ITEM
    COLUMNS = VECTORS * LANES

    def task(index: int, thread: int, arrays: Any, axes: Array, cut: Any, scratch: Array) -> None:
        m, n, k, down, across, depth, room_depth, a_room, sums_room = cut
        tiles, panels = (m - 1) // ROWS + 1, (n - 1) // COLUMNS + 1
        row, column = index // across % down, index % across
        top, bottom = row * tiles // down * ROWS, min(m, (row + 1) * tiles // down * ROWS)
        left = column * panels // across * COLUMNS
        width = min(n, (column + 1) * panels // across * COLUMNS) - left
        every = matrices(arrays, axes, len(axes), index // (down * across))
        room = pointer(scratch) + thread * scratch.shape[1]
        room += -address(room) % CACHE_LINE // ITEM

        for start in range(0, max(k, 1), depth):
            count, first = min(depth, k - start), start == 0
            b = moved(every[1], start, left)
            if METHOD == "packed":
                pack_b(room, b, count, width, room_depth, COLUMNS, FORM)
            upcoming = moved(b, count, 0), width if start + count < k else 0
            sums, i, turn = room + sums_room, top, 0
            while i < bottom:
                rows, j = fit(bottom - i, ROWS), 0
                a = moved(every[0], i, start)
                if METHOD != "dots":
                    a = rows_of_a(room + a_room, a, rows, count, ROWS, FORM)
                while j < width:
                    vectors = fit((width - j - 1) // LANES + 1, VECTORS)
                    columns, size = min(vectors * LANES, width - j), (rows, vectors, count)
                    if METHOD == "packed":
                        panel = room + (j // COLUMNS * COLUMNS * room_depth + j % COLUMNS)
                        part, ahead = Matrix(panel, COLUMNS, 1), lines(upcoming, turn, 1, FORM)
                        outer_products(sums, first, a, part, size, None, ahead, ROWS, VECTORS)
                    elif METHOD == "direct":
                        part, ahead = moved(b, 0, j), lines(upcoming, turn, 2 * (ROWS > 1), FORM)
                        outer_products(sums, first, a, part, size, columns, ahead, ROWS, VECTORS)
                    else:
                        dot_products(sums, first, a, moved(b, 0, j), (rows, columns, count), ROWS)
                    if start + count == k:
                        finish(sums, every[2:], i, left + j, rows, columns, FORM)
                    if k > depth:  # otherwise every tile can use the same few cache lines
                        sums += rows * vectors * LANES
                    j, turn = j + columns, turn + 1
                i += rows

    depth = max(k - 1, 0) // (max(k - 1, 0) // DEPTH + 1) + 1  # equal steps of at most DEPTH
    tiles = (m - 1) // ROWS + 1, (n - 1) // COLUMNS + 1
    most = (
        TALLEST_BLOCK // ROWS + 1,
        max(1, BLOCK_KB * 1024 // (ITEM * COLUMNS * max(depth, DEPTH // 4))),
    )
    threads = len(team) if batch * (m + COLUMN_COST) * n * k > SERIAL_WORK else 1
    down, across = _partition(batch, tiles, (np.int64(ROWS), np.int64(COLUMNS)), most, threads)
    height, width = ((tiles[0] - 1) // down + 1) * ROWS, ((tiles[1] - 1) // across + 1) * COLUMNS

    # Each thread's scratch memory holds packed B, then packed A, then sums.
    room_depth = ((depth - 1) // LANES + 1) * LANES
    a_room = room_depth * width if METHOD == "packed" else 0
    sums_room = a_room + room_depth * ROWS + LANES
    size = sums_room + (height * width if k > depth else ROWS * COLUMNS) + 2 * CACHE_LINE
    scratch = np.empty((threads, size), FORM.accumulator)
    cut = m, n, k, down, across, depth, room_depth, a_room, sums_room
    arrays = (a, b, out) + operands  # noqa: RUF005
    parallel_for(team[:threads], batch * down * across, task, (arrays, axes, cut, scratch))
