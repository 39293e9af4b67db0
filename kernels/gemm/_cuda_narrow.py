"""Kernels for products with few results: matrix times vector, and the last step of split-K."""

from __future__ import annotations

from numba import cuda

from nbtune import Config, autotune, constexpr, specialize

from ..primitives import (
    fma,
    index,
    index_range,
    load,
    pointer,
    registers,
    shared,
    store,
    unroll,
)
from ._cuda_common import (
    RUN,
    Array,
    Ints,
    Meta,
    Operands,
    Strides,
    depth_of_block,
    finish,
    grid,
    offset,
    read_run,
    tile_of_block,
)

VECTOR_THREADS = 256
VECTOR = [
    Config(BM=rows, BN=columns, block=VECTOR_THREADS) for rows in (1, 4) for columns in (4, 32)
]


def vector_tile(meta: Meta) -> Config:
    """As many rows as A has, and as few columns as reading B in whole cache lines allows."""
    return VECTOR[2 * (meta["sizes"][-3] > 1) + (meta["SPEC"].b.unit != "k")]


def _fits(meta: Meta) -> bool:
    tile = vector_tile(meta)
    return meta["BM"] == tile["BM"] and meta["BN"] >= tile["BN"]


@autotune(configs=VECTOR, grid=grid, when=_fits)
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
