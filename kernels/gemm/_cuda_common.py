"""What the CUDA kernels share: finding a block's work, reading runs of four, and the epilogue.

Every kernel takes flat arrays, `sizes` as (*batch, m, n, k), and `strides` with one tuple of
(*batch, row, column) element strides for each of A, B, the output and the epilogue's operands.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeAlias

from numba import cuda
from numba.core import types
from numba.cuda.extending import overload

from nbtune import Config, cdiv

from .. import _expr
from ..primitives import index, index_range, is_aligned, load, pointer, store, unroll
from ..primitives._index import Index
from ..primitives._memory import Pointer

Array: TypeAlias = types.Array
Ints = tuple[int, ...]
Strides = tuple[Ints, ...]
Operands = tuple[Array | float, ...]  # of the epilogue
Place = tuple[Index | int, ...]  # batch element, row and column
Meta = Mapping[str, Any]

WARP = 32
RUN = 4  # adjacent elements that a thread reads, finishes or writes at once
GROUP = 8  # rows of tiles whose blocks run together, so that they share A and B through L2
PIECE = 32  # columns of the 16 rows of results that `finish_piece` takes
PITCH = PIECE + 8  # of its rows in shared memory
STRIP = 16 * PITCH

device = cuda.jit(device=True, forceinline=True)


@cache
def _limits_of(ordinal: int) -> tuple[bool, int]:
    device = cuda.gpus[ordinal]
    return device.compute_capability >= (8, 0), device.MAX_SHARED_MEMORY_PER_BLOCK_OPTIN


def device_limits() -> tuple[bool, int]:
    """Whether the current GPU is sm_80 or later, and the shared memory that a block may have."""
    return _limits_of(cuda.current_context().device.id)


def blocks(sizes: Ints, tile: Meta) -> int:
    return math.prod(sizes[:-3]) * cdiv(sizes[-3], tile["BM"]) * cdiv(sizes[-2], tile["BN"])


def grid(meta: Meta) -> int:
    return blocks(meta["sizes"], meta)


def is_filled(meta: Meta, smallest: Config) -> bool:
    """Whether the result covers more than half a tile's height and width, or none is smaller."""
    sides = zip(("BM", "BN"), meta["sizes"][-3:-1], strict=True)
    return all(meta[side] <= max(2 * size - 1, smallest[side]) for side, size in sides)


@device
def offset(strides: Ints, sizes: Ints, batch: Index, row: Index, column: Index) -> int:
    """Where an element lies, in 64 bits."""
    total = row * strides[-2] + column * strides[-1]
    for step in unroll(index(len(sizes) - 3)):
        axis = len(sizes) - 4 - step
        total += batch % index(sizes[axis]) * strides[axis]
        batch //= index(sizes[axis])
    return total


@device
def tile_at(sizes: Ints, number: Index, height: Index, width: Index, group: Index) -> Place:
    """A tile's batch element, first row and first column. Numbers run down `group` rows first."""
    down, across = (index(sizes[-3]) - 1) // height + 1, (index(sizes[-2]) - 1) // width + 1
    tile = number % (down * across)
    first = tile // (group * across) * group
    rows, inside = min(down - first, group), tile - first * across
    return number // (down * across), (first + inside % rows) * height, inside // rows * width


@device
def tile_of_block(sizes: Ints, height: Index, width: Index) -> Place:
    return tile_at(sizes, index(cuda.blockIdx.x), height, width, index(GROUP))


@device
def depth_of_block(sizes: Ints, step: Index) -> tuple[Index, Index]:
    """Where this block's share of k starts, and its length. The grid's y axis splits k."""
    k = index(sizes[-1])
    share = (k + step * cuda.gridDim.y - 1) // (step * cuda.gridDim.y) * step
    start = min(k, share * cuda.blockIdx.y)
    return start, min(share, k - start)


@device
def read_run(source: Pointer, stride: int, count: Index, valid: bool, aligned: bool) -> Any:
    """Four elements, with zeros from the `count`-th on, or for all unless `valid`."""
    if aligned:
        return load(source, RUN, valid & (count > 0))
    return (
        load(source, 1, valid & (count > 0))
        + load(source + stride, 1, valid & (count > 1))
        + load(source + 2 * stride, 1, valid & (count > 2))
        + load(source + 3 * stride, 1, valid & (count > 3))
    )


def elements(operands: Operands, strides: Strides, sizes: Ints, place: Place) -> Any:
    """In a kernel: each operand at (batch, row, column). They are any arrays or scalars."""


@overload(elements, strict=False)
def _elements(operands: Operands, strides: Strides, sizes: Any, place: Place) -> Any:
    def none(operands: Operands, strides: Strides, sizes: Ints, place: Place) -> Any:
        return ()

    def scalar_first(operands: Operands, strides: Strides, sizes: Ints, place: Place) -> Any:
        return operands[:1] + elements(operands[1:], strides[1:], sizes, place)

    def array_first(operands: Operands, strides: Strides, sizes: Ints, place: Place) -> Any:
        first = load(pointer(operands[0]) + offset(strides[0], sizes, *place), 1)
        return first + elements(operands[1:], strides[1:], sizes, place)

    if not len(operands):
        return none
    return array_first if isinstance(operands[0], types.Array) else scalar_first


@device
def finish(
    sums: Pointer,
    out: Array,
    operands: Operands,
    sizes: Ints,
    strides: Strides,
    place: Place,
    epilogue: _expr.Program,
) -> None:
    """Runs the epilogue on four `sums` along a row, and writes those inside the output.

    When k is split, `out` holds one dense result for each part.
    """
    batch, row, column = place
    n = index(sizes[-2])
    if (row >= index(sizes[-3])) | (column >= n):
        return

    def result(j: int) -> Any:
        values = elements(operands, strides[3:], sizes, (batch, row, min(column + j, n - 1)))
        return _expr.apply(epilogue, sums[j], values)

    results = result(0), result(1), result(2), result(3)
    part = cuda.blockIdx.y * sizes[0] * strides[2][0]
    target = pointer(out) + (part + offset(strides[2], sizes, batch, row, index(0)) + column)
    if is_aligned(target, RUN) & (column + RUN <= n):
        store(target, results)
    else:
        for j in unroll(RUN):
            store(target + j, (results[j],), column + j < n)


@device
def _results(
    source: Pointer,
    operands: Operands,
    sizes: Ints,
    strides: Strides,
    place: Place,
    epilogue: _expr.Program,
) -> Any:
    """The epilogue of the four sums at `source`, which lie inside the output."""
    sums, (batch, row, column) = load(source, RUN), place

    def result(j: int) -> Any:
        values = elements(operands, strides[3:], sizes, (batch, row, column + j))
        return _expr.apply(epilogue, sums[j], values)

    return result(0), result(1), result(2), result(3)


@device
def finish_piece(
    sums: Pointer,
    strip: Pointer,
    out: Array,
    operands: Operands,
    sizes: Ints,
    strides: Strides,
    place: Place,
    epilogue: _expr.Program,
) -> None:
    """`finish` for 16 x PIECE `sums` that a warp holds as tensor cores leave them.

    They cross the warp's own `strip` of shared memory, so that it writes whole sectors.
    """
    batch, top, left = place
    lane = index(cuda.threadIdx.x) % WARP
    for at in unroll(0, PIECE // 2, 2):
        spot = (lane // 4 + at % 4 * 4) * PITCH + at // 4 * 8 + lane % 4 * 2
        store(strip + spot, load(sums + at, 2))
    cuda.syncwarp()
    row, column, down = lane * RUN // PIECE, lane * RUN % PIECE, strides[2][-2]
    source, top, left = strip + (row * PITCH + column), top + row, left + column
    target = pointer(out) + (offset(strides[2], sizes, batch, top, index(0)) + left)
    is_inside = (top + 12 < index(sizes[-3])) & (left + RUN <= index(sizes[-2]))
    if is_inside & is_aligned(target, RUN):  # Rows are four apart, so all are aligned.

        def results(i: int) -> Any:
            start = batch, top + i, left
            return _results(source + i * PITCH, operands, sizes, strides, start, epilogue)

        runs = results(0), results(4), results(8), results(12)  # No load waits for a store.
        for i in unroll(4):
            store(target + 4 * i * down, runs[i])
    else:
        for i in index_range(0, 16, 4):
            finish(
                source + i * PITCH, out, operands, sizes, strides, (batch, top + i, left), epilogue
            )
    cuda.syncwarp()
