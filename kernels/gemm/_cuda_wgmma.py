"""The kernel for sm_90: TMA copies tiles of A and B to shared memory, and wgmma multiplies them.

A block computes BM x BN results at a time, 64 rows for each four warps. One thread keeps the copies
STAGES - 1 steps ahead. A persistent block takes tile after tile, and the copies for its next one
run during the epilogue. Where TMA can write the output, each warp leaves its results in BUFFERS
tiles of shared memory, and TMA stores them while the next products run.

Each block writes its own tensor maps to a temporary. So the launch takes plain addresses, and a
bound call, a graph or another thread repeats it like any other.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from cuda.bindings import nvjitlink
from cuda.core import Linker
from numba import cuda, float32, int32, uint64

from nbtune import Config, autotune, constexpr, specialize
from nbtune.library import call_driver, unproven

from .._operands import dense, temporary
from ..primitives import (
    align_tiles,
    expect_bytes,
    fence_tiles,
    index,
    index_range,
    init_barrier,
    load_tile,
    multiply_tiles,
    pointer,
    registers,
    shared,
    shuffle,
    store_map,
    store_tile,
    tensor_map,
    unroll,
    wait_barrier,
    wait_products,
    wait_stores,
)
from ..primitives._hopper import MAP_BYTES, ROW_BYTES, TILE_ALIGNMENT
from ..primitives._index import Index
from ..primitives._memory import Pointer
from ..primitives._tile_stores import CHUNK_BYTES
from ._cuda_buffers import UNKNOWN, finish_in_buffer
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
WARP_ROWS = 16  # of the results
MAPS = 3  # of A, B and the output
OLDEST_CUDA = 12, 5  # Earlier assemblers take a tensor map's strides in units of 16 bytes.
SMALL = 256  # up to this m, n or k, the pipeline hardly fills
LONGEST_STRIDE = 2**40  # bytes

WGMMA = [  # GROUP rows of tiles run together, and share B through L2.
    Config(BN=256, STAGES=4, GROUP=8, PERSISTENT=False, BUFFERS=0),
    Config(BN=256, STAGES=4, GROUP=8, PERSISTENT=True, BUFFERS=0),
    Config(BN=256, STAGES=4, GROUP=8, PERSISTENT=True, BUFFERS=2),
    Config(BN=256, STAGES=4, GROUP=16, PERSISTENT=True, BUFFERS=2),
    Config(BN=256, STAGES=3, GROUP=8, PERSISTENT=True, BUFFERS=4),  # a stage buys two buffers
    Config(BN=128, STAGES=6, GROUP=8, PERSISTENT=True, BUFFERS=2),
]


def _oldest_tool() -> tuple[int, int]:
    """The lowest CUDA version among the driver, the toolkit and the linker that assembles PTX."""
    versions = [divmod(call_driver("cuDriverGetVersion") // 10, 100), cuda.runtime.get_version()]
    if Linker.which_backend() != "driver":
        versions.append(nvjitlink.version())
    return min(map(tuple, versions))


def _can_store_tiles(out: Any, sizes: Ints, strides: Ints) -> bool:
    """Whether TMA can write the output, which it does in whole chunks."""
    size = out.dtype.itemsize
    lengths = out.layout.misalignment, sizes[-2] * size, *(stride * size for stride in strides[:-1])
    is_aligned = not any(length % CHUNK_BYTES for length in lengths)
    return size in (2, 4) and is_aligned and max(strides) * size < LONGEST_STRIDE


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
    if meta["BUFFERS"] and not _can_store_tiles(meta["out"], sizes, meta["strides"][2]):
        return False
    is_hopper = cuda.current_context().device.compute_capability == (9, 0)
    return bool(is_hopper and _oldest_tool() >= OLDEST_CUDA)


@device
def _map_axes(sizes: Ints, strides: Ints, sides: Ints, flipped: bool) -> tuple[Ints, Ints]:
    """The shape and strides of a tensor map of matrices. A broadcast batch axis has one element."""
    pitch = max(strides[2], strides[3])
    rows, length = (sides[1], sides[0]) if flipped else sides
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
    BUFFERS: constexpr,
    WIDTH: constexpr,
    STEPS: constexpr,
) -> None:
    """Takes every gridDim-th tile. An operand is ACROSS if its rows run along m or n.

    A buffer's rows hold WIDTH results. With no BUFFERS, the threads store the results themselves.
    STEPS are those of the operands along a row.
    """
    BK = ROW_BYTES // SPEC.a.dtype.itemsize
    STAGE = (BM + BN) * BK
    tiles, barriers = align_tiles(shared(0, a)), shared(STAGES, uint64)
    thread, depth, count = index(cuda.threadIdx.x), index(sizes[4]), index(tile_count)
    warp = index(shuffle(thread // WARP, 0))  # so ptxas knows that the lanes agree
    a_map = pointer(maps) + cuda.blockIdx.x * (MAPS * MAP_BYTES)
    b_map, out_map = a_map + MAP_BYTES, a_map + 2 * MAP_BYTES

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
        shape, steps = _map_axes(sizes, strides[0], (sizes[2], sizes[4]), A_ACROSS)
        tensor_map(a_map, pointer(a), shape, steps, BM - (BM - SIDE) * A_ACROSS)
        shape, steps = _map_axes(sizes, strides[1], (sizes[3], sizes[4]), B_ACROSS)
        tensor_map(b_map, pointer(b), shape, steps, BN - (BN - SIDE) * B_ACROSS)
    if BUFFERS and warp == 1:
        shape, steps = _map_axes(sizes, strides[2], (sizes[2], sizes[3]), False)
        store_map(out_map, pointer(out), shape, steps, WARP_ROWS)
    if thread == 0:
        for stage in unroll(STAGES):
            init_barrier(barriers + stage)
    cuda.syncthreads()
    for stage in index_range(STAGES - 1):
        load_next(stage)

    sums = registers(BN // 2, float32)
    rows = tiles + warp // 4 * (SIDE * BK)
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
        top, epilogue = top + warp * WARP_ROWS, SPEC.epilogue
        if BUFFERS:
            buffers = align_tiles(shared(0, out)) + STAGES * (BM + BN) * WIDTH
            outer, inner = batch // index(sizes[1]), batch % index(sizes[1])
            for j in unroll(0, BN, WIDTH):
                buffer = buffers + (warp * BUFFERS + j // WIDTH % BUFFERS) * (WARP_ROWS * WIDTH)
                wait_stores(BUFFERS - 1)
                cuda.syncwarp()
                for i in unroll(0, WIDTH, PIECE):
                    piece, place = sums + (j + i) // 2, (batch, top, left + j)
                    finish_in_buffer(
                        piece, buffer, i, operands, sizes, strides, STEPS, place, epilogue
                    )
                fence_tiles()
                cuda.syncwarp()
                if thread % WARP == 0:
                    store_tile(out_map, (outer, inner, top, left + j), buffer)
        else:
            strip = shared(THREADS // WARP * STRIP, float32) + warp * STRIP
            for j in unroll(0, BN, PIECE):
                place = batch, top, left + j
                finish_piece(sums + j // 2, strip, out, operands, sizes, strides, place, epilogue)
    if BUFFERS:
        wait_stores(0)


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
    BUFFERS: int,
    stream: Any = 0,
) -> None:
    """Launches a block for each tile, or if PERSISTENT for each multiprocessor."""
    gpu, count = out.layout.device, blocks(sizes, {"BM": BM, "BN": BN})
    grid = min(count, cuda.gpus[gpu].MULTIPROCESSOR_COUNT) if PERSISTENT else count
    maps = temporary(dense((grid * MAPS * MAP_BYTES,), np.dtype(np.uint8), gpu), stream)
    rows = STAGES * (BM + BN) + BUFFERS * BM
    launch = pipelined[grid, THREADS, stream, rows * ROW_BYTES + TILE_ALIGNMENT]
    across = SPEC.a.unit == "mn", SPEC.b.unit == "mn"
    steps = tuple(UNKNOWN if step is None else step for step in SPEC.operand_steps)
    constants = SPEC, *across, BN, STAGES, BUFFERS, ROW_BYTES // out.dtype.itemsize, steps
    launch(a, b, out, maps, operands, sizes, strides, count, GROUP, *constants)
