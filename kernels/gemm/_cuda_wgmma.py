"""The kernel for sm_90: TMA copies tiles of A and B to shared memory, and wgmma multiplies them.

A block computes BM x BN results at a time, 64 rows for each four warps. One thread keeps the copies
STAGES - 1 steps ahead. A persistent block takes tile after tile, and the copies for its next one
run during the epilogue.

Each block writes its own two tensor maps to a temporary. So the launch takes plain addresses, and a
bound call, a graph or another thread repeats it like any other.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import cuda, float32, int32, uint64

from nbtune import Config, autotune, constexpr, specialize
from nbtune.library import unproven

from .._operands import dense, temporary
from ..primitives import (
    align_tiles,
    expect_bytes,
    index,
    index_range,
    init_barrier,
    load_tile,
    multiply_tiles,
    pointer,
    registers,
    shared,
    shuffle,
    tensor_map,
    unroll,
    wait_barrier,
    wait_products,
)
from ..primitives._hopper import MAP_BYTES, ROW_BYTES, TILE_ALIGNMENT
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
    blocks,
    device,
    finish_piece,
    tile_at,
)

BM, THREADS = 128, 256
SIDE = 64  # the rows of one wgmma, and the side of a tile that runs across k
SMALL = 256  # up to this m, n or k, the pipeline hardly fills
LONGEST_STRIDE = 2**40  # bytes

WGMMA = [  # GROUP rows of tiles run together, and share B through L2.
    Config(BN=256, STAGES=4, GROUP=8, PERSISTENT=False),
    Config(BN=256, STAGES=4, GROUP=8, PERSISTENT=True),
    Config(BN=256, STAGES=4, GROUP=16, PERSISTENT=True),
    Config(BN=128, STAGES=6, GROUP=8, PERSISTENT=True),
]


def _fits(meta: Meta) -> bool:
    spec, sizes = meta["SPEC"], meta["sizes"]
    if not (spec.tensor_cores and len(sizes) == 5 and min(sizes[-3:]) > SMALL):
        return False
    for access, strides, mn in zip((spec.a, spec.b), meta["strides"], sizes[-3:-1], strict=False):
        size, length = access.dtype.itemsize, sizes[-1] if access.unit == "k" else mn
        if not access.aligned or (size == 4 and access.unit != "k"):
            return False
        if max(strides[-2:]) < length or max(strides) * size >= LONGEST_STRIDE:
            return False  # TMA is not specified for rows that overlap
    return bool(cuda.current_context().device.compute_capability == (9, 0))


@device
def _map_axes(sizes: Ints, strides: Ints, mn: int, along_k: bool) -> tuple[Ints, Ints]:
    """The shape and strides of A's or B's tensor map. A broadcast batch axis has one element."""
    pitch = max(strides[2], strides[3])
    rows, length = (mn, sizes[4]) if along_k else (sizes[4], mn)
    shape = sizes[0] if strides[0] else 1, sizes[1] if strides[1] else 1, rows, length
    return shape, (strides[0] if strides[0] else pitch, strides[1] if strides[1] else pitch, pitch)


@device
def _load_operand(
    target: Pointer,
    tensor: Pointer,
    barrier: Pointer,
    strides: Ints,
    start: tuple[Index, ...],
    count: Index,
    along_k: bool,
) -> None:
    """Starts copying `count` rows of A or columns of B, from (two batch indices, mn, k)."""
    outer, inner = start[0] if strides[0] else index(0), start[1] if strides[1] else index(0)
    if along_k:
        load_tile(target, tensor, (outer, inner, start[2], start[3]), barrier)
    else:
        for i in unroll(0, count, SIDE):
            load_tile(target + i * SIDE, tensor, (outer, inner, start[3], start[2] + i), barrier)


@specialize
@cuda.jit(lto=False)
def pipelined(
    a: Array,
    b: Array,
    out: Array,
    maps: Array,
    operands: Operands,
    sizes: Ints,
    strides: Strides,
    tile_count: int,
    group: int,
    SPEC: constexpr,
    A_ACROSS: constexpr,
    B_ACROSS: constexpr,
    BN: constexpr,
    STAGES: constexpr,
) -> None:
    """Takes every gridDim-th tile. An operand is ACROSS if its rows run along m or n."""
    BK = ROW_BYTES // SPEC.a.dtype.itemsize
    STAGE = (BM + BN) * BK
    tiles, barriers = align_tiles(shared(0, a)), shared(STAGES, uint64)
    thread, depth, count = index(cuda.threadIdx.x), index(sizes[4]), index(tile_count)
    warp = thread // WARP
    strip = shared(THREADS // WARP * STRIP, float32) + warp * STRIP
    a_map = pointer(maps) + cuda.blockIdx.x * (2 * MAP_BYTES)
    b_map = a_map + MAP_BYTES

    ahead = registers(6, int32)  # the next copy's tile and k, two batch indices, row and column
    ahead[0] = cuda.blockIdx.x

    def load_next(stage: Index) -> None:
        tile, k = index(ahead[0]), index(ahead[1])
        if (thread == 0) & (tile < count):
            if k == 0:
                batch, ahead[4], ahead[5] = tile_at(sizes, tile, index(BM), index(BN), index(group))
                ahead[2], ahead[3] = batch // index(sizes[1]), batch % index(sizes[1])
            target, barrier = tiles + stage * STAGE, barriers + stage
            expect_bytes(barrier, (BM + BN) * ROW_BYTES)
            start = index(ahead[2]), index(ahead[3]), index(ahead[4]), k
            _load_operand(target, a_map, barrier, strides[0], start, index(BM), not A_ACROSS)
            target, start = target + BM * BK, (start[0], start[1], index(ahead[5]), k)
            _load_operand(target, b_map, barrier, strides[1], start, index(BN), not B_ACROSS)
            ahead[1] = k + BK
            if k + BK >= depth:
                ahead[0], ahead[1] = tile + cuda.gridDim.x, 0

    if warp == 0:
        shape, steps = _map_axes(sizes, strides[0], sizes[2], not A_ACROSS)
        tensor_map(a_map, pointer(a), shape, steps, BM - (BM - SIDE) * A_ACROSS)
        shape, steps = _map_axes(sizes, strides[1], sizes[3], not B_ACROSS)
        tensor_map(b_map, pointer(b), shape, steps, BN - (BN - SIDE) * B_ACROSS)
    if thread == 0:
        for stage in unroll(STAGES):
            init_barrier(barriers + stage)
    cuda.syncthreads()
    for stage in index_range(STAGES - 1):
        load_next(stage)

    sums = registers(BN // 2, float32)
    rows = tiles + shuffle(warp // 4, 0) * (SIDE * BK)  # so ptxas knows that the lanes agree
    reading, writing, parity = index(0), index(STAGES - 1), index(0)
    for tile in index_range(cuda.blockIdx.x, count, cuda.gridDim.x):
        for k in index_range(0, depth, BK):
            wait_barrier(barriers + reading, parity)
            x, y = rows + reading * STAGE, tiles + (reading * STAGE + BM * BK)
            multiply_tiles(sums, BN, x, y, k > 0, A_ACROSS, B_ACROSS)
            wait_products(sums, BN, 1)
            cuda.syncthreads()  # No warp reads the stage before this one any more.
            load_next(writing)
            writing, reading = reading, reading + 1
            if reading == STAGES:
                reading, parity = index(0), parity ^ 1
        wait_products(sums, BN, 0)
        batch, top, left = tile_at(sizes, tile, index(BM), index(BN), index(group))
        for j in unroll(0, BN, PIECE):
            place = batch, top + warp * 16, left + j
            finish_piece(sums + j // 2, strip, out, operands, sizes, strides, place, SPEC.epilogue)


@autotune(configs=WGMMA, key=[], when=_fits)
@unproven
def wgmma(
    a: Array,
    b: Array,
    out: Array,
    operands: tuple[Any, ...],
    sizes: Ints,
    strides: Strides,
    SPEC: constexpr,
    BN: int,
    STAGES: int,
    GROUP: int,
    PERSISTENT: bool,
    stream: Any = 0,
) -> None:
    """Launches a block for each tile, or if PERSISTENT for each multiprocessor."""
    gpu, count = out.layout.device, blocks(sizes, {"BM": BM, "BN": BN})
    grid = min(count, cuda.gpus[gpu].MULTIPROCESSOR_COUNT) if PERSISTENT else count
    maps = temporary(dense((grid * 2 * MAP_BYTES,), np.dtype(np.uint8), gpu), stream)
    launch = pipelined[grid, THREADS, stream, STAGES * (BM + BN) * ROW_BYTES + TILE_ALIGNMENT]
    across = SPEC.a.unit == "mn", SPEC.b.unit == "mn"
    launch(a, b, out, maps, operands, sizes, strides, count, GROUP, SPEC, *across, BN, STAGES)
