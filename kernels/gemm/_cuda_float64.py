"""float64 on tensor cores, from sm_80. It races `tiled`, since consumer cards gain nothing.

A block computes BM x BN results and each warp WM x WN, from tiles that are copied as `tensor`'s.
"""

from __future__ import annotations

from numba import cuda, float64

from nbtune import Config, autotune, constexpr

from ..primitives import (
    commit_copies,
    index,
    index_range,
    load,
    mma_float64,
    pointer,
    registers,
    shared,
    unroll,
    wait_copies,
)
from ..primitives._index import Index
from ..primitives._memory import Pointer
from ._cuda_common import (
    PIECE,
    STRIP,
    WARP,
    Array,
    Ints,
    Meta,
    Operands,
    Strides,
    device,
    device_limits,
    finish_piece,
    grid,
    offset,
    tile_of_block,
)
from ._cuda_tensor import FLOAT64_CHUNK, SharedTile, copy_tile, first_copy, swizzled

BK, STAGES = 16, 3
STEP = 4  # the depth of one mma
SMALL = 128  # up to this m, n or k, a product is not worth more configs


def _config(BM: int, BN: int, WM: int, WN: int) -> Config:
    threads, nbytes = BM // WM * (BN // WN) * WARP, STAGES * (BM + BN) * BK * 8
    return Config(BM=BM, BN=BN, WM=WM, WN=WN, block=threads, sharedmem=nbytes)


FLOAT64 = [_config(64, 64, 32, 32), _config(128, 128, 32, 64)]


def _fits(meta: Meta) -> bool:
    a, b = meta["SPEC"].a, meta["SPEC"].b
    if not (a.dtype == b.dtype == "f8" and min(meta["sizes"][-3:]) > SMALL):
        return False
    if not (a.aligned and b.aligned) and meta["WN"] > 32:
        return False  # an address for each element would spill
    return device_limits()[0]


@device
def _element(source: Pointer, mn: Index, k: Index, tile: SharedTile) -> float:
    """This lane's element of the fragment of 8 x STEP that starts at (mn, k)."""
    lane = index(cuda.threadIdx.x) % WARP
    if tile.along_k:
        return source[swizzled(lane // 4, k + lane % 4, tile) + mn * tile.length]
    return source[swizzled(lane % 4, mn + lane // 4, tile) + k * tile.length]


@autotune(configs=FLOAT64, grid=grid, when=_fits)
@cuda.jit(lto=False)
def tensor_float64(
    a: Array,
    b: Array,
    out: Array,
    operands: Operands,
    sizes: Ints,
    strides: Strides,
    SPEC: constexpr,
    BM: constexpr,
    BN: constexpr,
    WM: constexpr,
    WN: constexpr,
) -> None:
    STAGE, THREADS, CHUNK = (BM + BN) * BK, BM // WM * (BN // WN) * WARP, FLOAT64_CHUNK
    if SPEC.a.unit == "mn":
        a_tile = SharedTile(index(BK), index(BM), index(THREADS), index(CHUNK), False)
    else:
        a_tile = SharedTile(index(BM), index(BK), index(THREADS), index(CHUNK), True)
    if SPEC.b.unit == "mn":
        b_tile = SharedTile(index(BK), index(BN), index(THREADS), index(CHUNK), False)
    else:
        b_tile = SharedTile(index(BN), index(BK), index(THREADS), index(CHUNK), True)
    A_WIDTH, B_WIDTH = 1 + SPEC.a.aligned, 1 + SPEC.b.aligned

    batch, top, left = tile_of_block(sizes, index(BM), index(BN))
    (a_row, a_k), (b_column, b_k) = first_copy(a_tile, A_WIDTH), first_copy(b_tile, B_WIDTH)
    a_at = pointer(a) + offset(strides[0], sizes, batch, top + a_row, a_k)
    b_at = pointer(b) + offset(strides[1], sizes, batch, b_k, left + b_column)
    a_strides, b_strides = (strides[0][-2], strides[0][-1]), (strides[1][-1], strides[1][-2])
    height, width, depth = index(sizes[-3]) - top, index(sizes[-2]) - left, index(sizes[-1])

    warp = index(cuda.threadIdx.x) // WARP
    row, column = warp // (BN // WN) * WM, warp % (BN // WN) * WN
    tiles = shared(0, float64)
    x, sums = registers(WM // 8, float64), registers(WM * WN // WARP, float64)

    def copy(stage: Index, k: Index) -> None:
        limit = depth - k
        a_next, b_next = a_at + k * a_strides[1], b_at + k * b_strides[1]
        copy_tile(tiles + stage, a_next, a_strides, (height, limit), a_tile, A_WIDTH)
        copy_tile(tiles + stage + BM * BK, b_next, b_strides, (width, limit), b_tile, B_WIDTH)
        commit_copies()

    for stage in index_range(STAGES - 1):
        copy(stage * STAGE, stage * BK)
    reading, writing = index(0), index((STAGES - 1) * STAGE)
    for k in index_range(0, depth, BK):
        wait_copies(STAGES - 2)
        cuda.syncthreads()
        copy(writing, k + (STAGES - 1) * BK)
        for step in unroll(0, BK, STEP):
            for i in unroll(WM // 8):
                x[i] = _element(tiles + reading, row + i * 8, step, a_tile)
            for j in unroll(0, WN, 8):
                y = _element(tiles + reading + BM * BK, column + j, step, b_tile)
                for i in unroll(0, WM, 16):
                    mma_float64(sums + (i * WN // WARP + j // 2), load(x + i // 8, 2), y)
        writing = reading
        reading = index(0) if reading == (STAGES - 1) * STAGE else reading + STAGE

    wait_copies(0)
    cuda.syncthreads()
    for at in unroll(0, WM * WN // 16, PIECE):
        place = batch, top + row + at // WN * 16, left + column + at % WN
        strip = tiles + warp * STRIP
        finish_piece(sums + at // 2, strip, out, operands, sizes, strides, place, SPEC.epilogue)
