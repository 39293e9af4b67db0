"""The CUDA kernels of plain multiply-adds, for every dtype and layout.

`tiled` is the general one, `matrix_vector` takes a few rows of A, and `add_parts` ends split-K.
"""

from __future__ import annotations

from typing import NamedTuple

from numba import cuda

from nbtune import Config, autotune, constexpr, specialize

from ..primitives import fma, index, index_range, load, pointer, registers, shared, store, unroll
from ..primitives._index import Index
from ..primitives._memory import Pointer
from ._cuda_common import (
    RUN,
    WARP,
    Array,
    Ints,
    Meta,
    Operands,
    Strides,
    depth_of_block,
    device,
    finish,
    grid,
    is_filled,
    offset,
    read_run,
    tile_of_block,
)

LANES_DOWN, LANES_ACROSS = 4, 8
PAD = 4  # shifts each row of a shared tile by four banks, for the stores that transpose


def _config(BM: int, BN: int, BK: int, TM: int, TN: int, **options: int) -> Config:
    return Config(BM=BM, BN=BN, BK=BK, TM=TM, TN=TN, block=BM * BN // (TM * TN), **options)


TILED = [  # The first fits every problem, and is the one that split-K launches.
    _config(32, 64, 16, 4, 4),
    _config(128, 32, 16, 8, 4),
    _config(64, 128, 8, 8, 8),
    _config(128, 128, 8, 8, 8, max_registers=128),  # two blocks to a multiprocessor
    _config(128, 256, 8, 8, 16),
]


def _tiled_fits(meta: Meta) -> bool:
    spec, results = meta["SPEC"], meta["TM"] * meta["TN"]
    room = 32 if spec.accumulator.itemsize == 8 else 128  # what the registers hold
    if not (spec.a.aligned and spec.b.aligned) and meta["BM"] * meta["BN"] > 64 * 128:
        return False  # an address for each element would spill
    return results <= room and is_filled(meta, TILED[0])


class FetchedTile(NamedTuple):
    """How a block's threads fetch a tile of A or B."""

    size: Index  # along m or n
    runs: Index  # of four elements, for each thread
    threads: Index
    along_k: bool  # whether runs lie along k
    aligned: bool


@device
def _place(run: Index, tile: FetchedTile) -> tuple[Index, Index]:
    """The (m or n, k) at which one of this thread's runs of four starts."""
    size, number = tile.size, run * tile.threads + cuda.threadIdx.x
    if tile.along_k:  # two lanes read one 32-byte sector
        return number // 2 % size, (number // (2 * size) * 2 + number % 2) * RUN
    return number % (size // RUN) * RUN, number // (size // RUN)


@device
def _fetch(
    held: Pointer, source: Pointer, strides: Ints, extent: Index, depth: Index, tile: FetchedTile
) -> None:
    """Reads this thread's part of a tile into registers, with zeros past `extent` and `depth`."""
    for run in unroll(tile.runs):
        mn, k = _place(run, tile)
        start = source + (mn * strides[0] + k * strides[1])
        if tile.along_k:
            values = read_run(start, strides[1], depth - k, mn < extent, tile.aligned)
        else:
            values = read_run(start, strides[0], extent - mn, k < depth, tile.aligned)
        store(held + run * RUN, values)


@device
def _publish(held: Pointer, target: Pointer, tile: FetchedTile) -> None:
    """Writes what `_fetch` read to a shared tile that has one row for each k."""
    for run in unroll(tile.runs):
        mn, k = _place(run, tile)
        if tile.along_k:
            for j in unroll(RUN):
                target[(k + j) * (tile.size + PAD) + mn] = held[run * RUN + j]
        else:
            store(target + (k * (tile.size + PAD) + mn), load(held + run * RUN, RUN))


@autotune(configs=TILED, grid=grid, when=_tiled_fits)
@cuda.jit(lto=False)
def tiled(
    a: Array,
    b: Array,
    out: Array,
    operands: Operands,
    sizes: Ints,
    strides: Strides,
    SPEC: constexpr,
    BM: constexpr,
    BN: constexpr,
    BK: constexpr,
    TM: constexpr,
    TN: constexpr,
) -> None:
    """A block computes BM x BN results, and each thread TM x TN of them.

    They are 4 x 4 squares, placed so that a warp's 128-bit reads of shared memory do not conflict.
    Both shared memory and the registers that feed the multiply-adds are double-buffered, which
    leaves one barrier for each BK of depth.
    """
    THREADS = BM * BN // (TM * TN)
    A_RUNS, B_RUNS = BM * BK // (RUN * THREADS), BN * BK // (RUN * THREADS)
    A_SIZE = BK * (BM + PAD)
    BUFFER = A_SIZE + BK * (BN + PAD)
    WARPS_ACROSS = BN // (LANES_ACROSS * TN)
    a_tile = FetchedTile(
        index(BM), index(A_RUNS), index(THREADS), SPEC.a.unit == "k", SPEC.a.aligned
    )
    b_tile = FetchedTile(
        index(BN), index(B_RUNS), index(THREADS), SPEC.b.unit == "k", SPEC.b.aligned
    )

    batch, top, left = tile_of_block(sizes, index(BM), index(BN))
    start, depth = depth_of_block(sizes, index(BK))
    a_at = pointer(a) + offset(strides[0], sizes, batch, top, start)
    b_at = pointer(b) + offset(strides[1], sizes, batch, start, left)
    a_strides, b_strides = (strides[0][-2], strides[0][-1]), (strides[1][-1], strides[1][-2])
    height, width = index(sizes[-3]) - top, index(sizes[-2]) - left

    warp, lane = index(cuda.threadIdx.x) // WARP, index(cuda.threadIdx.x) % WARP
    row = warp // WARPS_ACROSS * (LANES_DOWN * TM) + lane // LANES_ACROSS * RUN
    column = warp % WARPS_ACROSS * (LANES_ACROSS * TN) + lane % LANES_ACROSS * RUN

    tiles = shared(2 * BUFFER, SPEC.accumulator)
    a_held, b_held = registers(A_RUNS * RUN, tiles), registers(B_RUNS * RUN, tiles)
    x, y, sums = registers(2 * TM, tiles), registers(2 * TN, tiles), registers(TM * TN, tiles)

    def read_operands(buffer: Index, k: Index) -> None:
        for i in unroll(0, TM, RUN):
            at = buffer + row + (k * (BM + PAD) + i * LANES_DOWN)
            store(x + (k % 2 * TM + i), load(tiles + at, RUN))
        for j in unroll(0, TN, RUN):
            at = buffer + column + (A_SIZE + k * (BN + PAD) + j * LANES_ACROSS)
            store(y + (k % 2 * TN + j), load(tiles + at, RUN))

    buffer = index(0)
    _fetch(a_held, a_at, a_strides, height, depth, a_tile)
    _fetch(b_held, b_at, b_strides, width, depth, b_tile)
    _publish(a_held, tiles, a_tile)
    _publish(b_held, tiles + A_SIZE, b_tile)
    cuda.syncthreads()
    read_operands(buffer, index(0))

    for done in index_range(BK, depth + BK, BK):
        a_at += BK * a_strides[1]
        b_at += BK * b_strides[1]
        _fetch(a_held, a_at, a_strides, height, depth - done, a_tile)
        _fetch(b_held, b_at, b_strides, width, depth - done, b_tile)
        for k in unroll(BK):
            if k == BK - 1:
                buffer ^= BUFFER
                _publish(a_held, tiles + buffer, a_tile)
                _publish(b_held, tiles + buffer + A_SIZE, b_tile)
                cuda.syncthreads()
            read_operands(buffer, (k + 1) % BK)
            for at in unroll(TM * TN):
                sums[at] = fma(x[k % 2 * TM + at // TN], y[k % 2 * TN + at % TN], sums[at])

    for at in unroll(0, TM * TN, RUN):
        i, j = at // TN, at % TN
        down = i // RUN * (RUN * LANES_DOWN) + i % RUN
        place = batch, top + row + down, left + column + j * LANES_ACROSS
        finish(sums + at, out, operands, sizes, strides, place, SPEC.epilogue)


VECTOR_THREADS = 256
VECTOR = [
    Config(BM=rows, BN=columns, block=VECTOR_THREADS) for rows in (1, 4) for columns in (4, 32)
]


def vector_tile(meta: Meta) -> Config:
    """As many rows as A has, and as few columns as reading B in whole cache lines allows."""
    return VECTOR[2 * (meta["sizes"][-3] > 1) + (meta["SPEC"].b.unit != "k")]


def _vector_fits(meta: Meta) -> bool:
    tile = vector_tile(meta)
    return meta["BM"] == tile["BM"] and meta["BN"] >= tile["BN"]


@autotune(configs=VECTOR, grid=grid, when=_vector_fits)
@cuda.jit(lto=False)
def matrix_vector(
    a: Array,
    b: Array,
    out: Array,
    operands: Operands,
    sizes: Ints,
    strides: Strides,
    SPEC: constexpr,
    BM: constexpr,
    BN: constexpr,
) -> None:
    """Streams B once, straight into registers, for BM rows of A.

    Each thread reads 4 x 4 squares of B down four of the block's BN columns. The threads that share
    those columns then add their sums pairwise in shared memory.
    """
    GROUPS = BN // RUN
    SLOTS = VECTOR_THREADS // GROUPS
    thread = index(cuda.threadIdx.x)
    if SPEC.b.unit == "k":  # neighbouring lanes read neighbouring memory
        group, slot, neighbour = thread // SLOTS, thread % SLOTS, 1
    else:
        group, slot, neighbour = thread % GROUPS, thread // GROUPS, GROUPS

    batch, top, left = tile_of_block(sizes, index(BM), index(BN))
    start, depth = depth_of_block(sizes, index(SLOTS * RUN))
    column = left + group * RUN
    a_at = pointer(a) + offset(strides[0], sizes, batch, top, start)
    b_at = pointer(b) + offset(strides[1], sizes, batch, start, column)
    height, width = index(sizes[-3]) - top, index(sizes[-2]) - column
    (a_down, a_across), (b_down, b_across) = strides[0][-2:], strides[1][-2:]

    partial = shared(BM * VECTOR_THREADS * RUN, SPEC.accumulator) + thread * RUN
    x, square = registers(RUN, partial), registers(RUN * RUN, partial)
    sums = registers(BM * RUN, partial)
    for k in index_range(slot * RUN, depth, SLOTS * RUN):
        for j in unroll(RUN):
            if SPEC.b.unit == "k":
                source = b_at + k + j * b_across
                values = read_run(source, 1, depth - k, j < width, SPEC.b.aligned)
            else:
                source = b_at + (k + j) * b_down
                values = read_run(source, b_across, width, k + j < depth, SPEC.b.aligned)
            store(square + j * RUN, values)
        for i in unroll(BM):
            aligned = SPEC.a.aligned and SPEC.a.unit == "k"
            row = a_at + i * a_down + k * a_across
            store(x, read_run(row, a_across, depth - k, i < height, aligned))
            for at in unroll(RUN * RUN):
                step, j = at // RUN, at % RUN
                y = square[j * RUN + step] if SPEC.b.unit == "k" else square[at]
                sums[i * RUN + j] = fma(x[step], y, sums[i * RUN + j])

    half = index(SLOTS // 2)
    while half > 0:
        for i in unroll(BM):
            mine = partial + i * (VECTOR_THREADS * RUN)
            store(mine, load(sums + i * RUN, RUN), (half <= slot) & (slot < 2 * half))
        cuda.syncthreads()
        for i in unroll(BM):
            theirs = partial + (i * VECTOR_THREADS + half * neighbour) * RUN
            values = load(theirs, RUN, slot < half)
            for j in unroll(RUN):
                sums[i * RUN + j] += values[j]
        half //= 2
    if slot == 0:
        for i in unroll(BM):
            place = batch, top + i, column
            finish(sums + i * RUN, out, operands, sizes, strides, place, SPEC.epilogue)


@specialize
@cuda.jit(lto=False)
def add_parts(
    parts: Array,
    out: Array,
    operands: Operands,
    sizes: Ints,
    strides: Strides,
    count: int,
    SPEC: constexpr,
) -> None:
    """Adds `count` dense partial products, always in the same order, and finishes the result."""
    m, runs = index(sizes[-3]), (index(sizes[-2]) + RUN - 1) // RUN
    size = index(parts.size // count)  # of one part, whose rows are padded to whole runs
    thread = index(cuda.blockIdx.x) * cuda.blockDim.x + cuda.threadIdx.x
    if thread * RUN < size:
        sums = registers(RUN, parts)
        for part in index_range(count):
            values = load(pointer(parts) + (part * size + thread * RUN), RUN)
            for j in unroll(RUN):
                sums[j] += values[j]
        place = thread // runs // m, thread // runs % m, thread % runs * RUN
        finish(sums, out, operands, sizes, strides, place, SPEC.epilogue)
