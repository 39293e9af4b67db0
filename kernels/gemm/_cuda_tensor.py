"""The tensor-core kernel: float16, bfloat16 and TF32 products, summed in float32.

A block computes BM x BN results and each warp WM x WN. Tiles of A and B, KB bytes deep, pass
through STAGES buffers of shared memory in the layout that they have in global memory. Their 16-byte
chunks are permuted within each row, so that neither the copies nor `ldmatrix` conflict.
"""

from __future__ import annotations

from typing import NamedTuple

from numba import cuda, float32, uint32

from nbtune import Config, autotune, constexpr

from ..primitives import (
    commit_copies,
    copy_async,
    index,
    index_range,
    load,
    load_matrices,
    mma,
    pointer,
    registers,
    round_to_tf32,
    shared,
    store,
    unroll,
    wait_copies,
)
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
    device_limits,
    finish,
    grid,
    is_filled,
    offset,
    tile_of_block,
)

CHUNK_BYTES = 16
STEP_BYTES = 32  # the depth of one mma
TF32_CHUNK, FLOAT64_CHUNK = 4, 2  # elements
PAD = 8  # floats after each row of results in shared memory


def _config(BM: int, BN: int, KB: int, WM: int, WN: int, STAGES: int) -> Config:
    threads, nbytes = BM // WM * (BN // WN) * WARP, STAGES * (BM + BN) * KB
    return Config(BM=BM, BN=BN, KB=KB, WM=WM, WN=WN, STAGES=STAGES, block=threads, sharedmem=nbytes)


TENSOR = [  # The first fits every problem, and is the one that split-K launches.
    _config(32, 64, 128, 16, 32, 4),
    _config(64, 128, 64, 32, 64, 4),
    _config(128, 128, 64, 64, 64, 4),
    _config(128, 256, 64, 64, 64, 3),
    _config(128, 256, 128, 64, 64, 3),
]


def _fits(meta: Meta) -> bool:
    spec = meta["SPEC"]
    if not (spec.a.aligned and spec.b.aligned) and meta["WM"] > 32:
        return False  # an address for each element would spill
    nbytes = meta["STAGES"] * (meta["BM"] + meta["BN"]) * meta["KB"]
    return nbytes <= device_limits()[1] and is_filled(meta, TENSOR[0])


class SharedTile(NamedTuple):
    """How a tile of A or B lies in shared memory."""

    rows: Index
    length: Index  # of a row
    threads: Index  # that copy it
    chunk: Index  # elements in 16 bytes
    along_k: bool  # whether rows run along k


@device
def swizzled(row: Index, column: Index, tile: SharedTile) -> Index:
    """Where an element lies in a shared tile. Adding 8 to `row` only moves it down."""
    length, chunk, along_k = tile.length, tile.chunk, tile.along_k
    shift = row % 8 * min(length // chunk, 8) // 8  # ldmatrix reads a chunk from each of 8 rows
    if chunk == FLOAT64_CHUNK or (chunk == TF32_CHUNK and not along_k):
        shift = row % 4 * 2  # plain loads read two chunks from each of 4 rows
    return row * length + (column ^ (shift * chunk))


@device
def first_copy(tile: SharedTile, width: int) -> tuple[Index, Index]:
    """The (mn, k) in a tile from which this thread copies `width` elements first."""
    length, along_k = tile.length, tile.along_k
    thread = index(cuda.threadIdx.x)
    row, column = thread // (length // width), thread % (length // width) * width
    return (row, column) if along_k else (column, row)


@device
def copy_tile(
    target: Pointer,
    source: Pointer,
    strides: Ints,
    limits: tuple[Index, Index],
    tile: SharedTile,
    width: int,
) -> None:
    """Starts this thread's copies, from its first at `source`, with zeros past (mn, k) `limits`."""
    rows, length, threads, along_k = tile.rows, tile.length, tile.threads, tile.along_k
    mn, k = first_copy(tile, width)
    row, column, down = (mn, k, strides[0]) if along_k else (k, mn, strides[1])
    last_row, last_column = limits if along_k else (limits[1], limits[0])
    remaining = last_row - row if column < last_column else index(0)
    for skip in unroll(0, rows, threads // (length // width)):
        first = target + swizzled(row + skip % 8, column, tile)
        copy_async(first + skip // 8 * 8 * length, source, width, skip < remaining)
        source += threads // (length // width) * down  # type: ignore[assignment]


@device
def _read_fragments(
    target: Pointer,
    source: Pointer,
    first: Index,
    count: Index,
    step: Index,
    tile: SharedTile,
    is_a: bool,
) -> None:
    """Reads `count` rows of A or columns of B for one mma step: four registers for each 16.

    They hold the quarters of the 16 in the order that `mma` takes: m before k, and k before n.
    """
    length, chunk, along_k = tile.length, tile.chunk, tile.along_k
    lane = index(cuda.threadIdx.x) % WARP
    for i in unroll(0, count, 16):
        if chunk == TF32_CHUNK and not along_k:  # ldmatrix cannot transpose 32-bit elements
            for quarter in unroll(4):
                mn, k = (quarter % 2, quarter // 2) if is_a else (quarter // 2, quarter % 2)
                at = source + swizzled(lane % 4, first + i + mn * 8 + lane // 4, tile)
                target[i // 4 + quarter] = round_to_tf32(at[(step * 8 + k * 4) * length])
            continue
        mn, k = (lane // 8 % 2, lane // 16) if is_a else (lane // 16, lane // 8 % 2)
        if along_k:
            at = source + swizzled(first + mn * 8 + lane % 8, (step * 2 + k) * chunk, tile)
            store(target + i // 4, load_matrices(at + i * length, 4))
        else:
            at = source + swizzled(k * 8 + lane % 8, first + i + mn * 8, tile)
            store(target + i // 4, load_matrices(at + step * 16 * length, 4, True))
        if chunk == TF32_CHUNK:
            for j in unroll(4):
                target[i // 4 + j] = round_to_tf32(target[i // 4 + j])


@autotune(configs=TENSOR, grid=grid, when=_fits)
@cuda.jit(lto=False)
def tensor(
    a: Array,
    b: Array,
    out: Array,
    operands: Operands,
    sizes: Ints,
    strides: Strides,
    SPEC: constexpr,
    BM: constexpr,
    BN: constexpr,
    KB: constexpr,
    WM: constexpr,
    WN: constexpr,
    STAGES: constexpr,
) -> None:
    BK, CHUNK = KB // SPEC.a.dtype.itemsize, CHUNK_BYTES // SPEC.a.dtype.itemsize
    STEPS, STAGE, THREADS = KB // STEP_BYTES, (BM + BN) * BK, BM // WM * (BN // WN) * WARP
    if SPEC.a.unit == "mn":
        a_tile = SharedTile(index(BK), index(BM), index(THREADS), index(CHUNK), False)
    else:
        a_tile = SharedTile(index(BM), index(BK), index(THREADS), index(CHUNK), True)
    if SPEC.b.unit == "mn":
        b_tile = SharedTile(index(BK), index(BN), index(THREADS), index(CHUNK), False)
    else:
        b_tile = SharedTile(index(BN), index(BK), index(THREADS), index(CHUNK), True)
    A_WIDTH = 1 + (CHUNK - 1) * SPEC.a.aligned
    B_WIDTH = 1 + (CHUNK - 1) * SPEC.b.aligned

    batch, top, left = tile_of_block(sizes, index(BM), index(BN))
    start, depth = depth_of_block(sizes, index(BK))
    (a_row, a_k), (b_column, b_k) = first_copy(a_tile, A_WIDTH), first_copy(b_tile, B_WIDTH)
    a_at = pointer(a) + offset(strides[0], sizes, batch, top + a_row, start + a_k)
    b_at = pointer(b) + offset(strides[1], sizes, batch, start + b_k, left + b_column)
    a_strides, b_strides = (strides[0][-2], strides[0][-1]), (strides[1][-1], strides[1][-2])
    height, width = index(sizes[-3]) - top, index(sizes[-2]) - left

    warp, lane = index(cuda.threadIdx.x) // WARP, index(cuda.threadIdx.x) % WARP
    row, column = warp // (BN // WN) * WM, warp % (BN // WN) * WN

    tiles = shared(0, a)
    x, y = registers(2 * WM // 4, uint32), registers(2 * WN // 4, uint32)
    sums = registers(WM * WN // WARP, float32)

    def copy(stage: Index, k: Index) -> None:
        limit = depth - k
        a_next, b_next = a_at + k * a_strides[1], b_at + k * b_strides[1]
        copy_tile(tiles + stage, a_next, a_strides, (height, limit), a_tile, A_WIDTH)
        copy_tile(tiles + stage + BM * BK, b_next, b_strides, (width, limit), b_tile, B_WIDTH)
        commit_copies()

    def read(stage: Index, step: Index) -> None:
        half = step % 2
        _read_fragments(x + half * (WM // 4), tiles + stage, row, index(WM), step, a_tile, True)
        source = tiles + stage + BM * BK
        _read_fragments(y + half * (WN // 4), source, column, index(WN), step, b_tile, False)

    for stage in index_range(STAGES - 1):
        copy(stage * STAGE, stage * BK)
    wait_copies(STAGES - 2)
    cuda.syncthreads()
    reading, writing = index(0), index((STAGES - 1) * STAGE)
    read(reading, index(0))

    for k in index_range(0, depth, BK):
        for step in unroll(STEPS):
            if step == STEPS - 1:  # the fragments for this step are in registers already
                wait_copies(STAGES - 2)
                cuda.syncthreads()
                writing = reading
                reading = index(0) if reading == (STAGES - 1) * STAGE else reading + STAGE
            read(reading, (step + 1) % STEPS)
            if step == 0:
                copy(writing, k + (STAGES - 1) * BK)
            for at in unroll(WM // 16 * (WN // 8)):
                from_a = load(x + (step % 2 * (WM // 4) + at // (WN // 8) * 4), 4)
                from_b = load(y + (step % 2 * (WN // 4) + at % (WN // 8) * 2), 2)
                mma(sums + at * 4, from_a, from_b, a)

    # Results cross shared memory 16 rows at a time, so that each warp writes whole rows.
    wait_copies(0)
    cuda.syncthreads()
    strip = shared(0, float32) + warp * (16 * (WN + PAD))
    for i in unroll(0, WM, 16):
        for at in unroll(0, WN // 2, 2):
            spot = (lane // 4 + at % 4 * 4) * (WN + PAD) + at // 4 * 8 + lane % 4 * 2
            store(strip + spot, load(sums + (i * WN // WARP + at), 2))
        cuda.syncwarp()
        for turn in index_range(16 * WN // (RUN * WARP)):
            number = (turn * WARP + lane) * RUN
            run = registers(RUN, float32)
            store(run, load(strip + (number // WN * (WN + PAD) + number % WN), RUN))
            place = batch, top + row + i + number // WN, left + column + number % WN
            finish(run, out, operands, sizes, strides, place, SPEC.epilogue)
        cuda.syncwarp()
