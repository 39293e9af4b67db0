"""The strategies that race on CUDA."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from numba import cuda

from nbtune import OperationSet, autotune, cdiv, space

from .._operands import bits, dense, temporary
from ._cuda_kernel import LARGEST_BLOCK, WARP, WIDEST_ACCESS, CudaTiling, kernel
from ._problem import JointAxis, RowProblem, power_of_two
from ._schedule import RowLaunch, ScratchSizes, Subproblem, spec_for, split

Array = Any
Meta = Mapping[str, Any]

_BLOCK = 256
_STREAMED_CHUNKS = 4  # 64 bytes in flight for each thread
_CHUNK_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)  # few, so that row lengths share code
_RESIDENT_BYTES = 256  # half of a thread's registers
_NARROW_REACH = 2**30  # for 32-bit indices, with room for threads that run past the end
_FEW_BLOCKS = 512  # Fewer than this may leave a large GPU partly idle.
_HOPELESS_STEPS = 64  # A thread of a handful of blocks that loops this often cannot win.


strategies = OperationSet(
    "reduction_cuda",
    key=[lambda meta: meta["problem"].key],
    outputs=["outputs"],
    nbytes=lambda meta: meta["problem"].nbytes,
    check=False,  # Sums that cancel differ by any factor from one order of addition to the next.
)


@lru_cache(maxsize=4096)
def _vectors(
    problem: RowProblem, parts: JointAxis | None = None
) -> tuple[int, int, frozenset[int]]:
    """The lanes of a vector, a row's whole vectors, and the operands not aligned for them."""
    across = problem.columnar
    fastest = (problem.kept if across else problem.reduced)[-1]
    others = [*problem.kept, *problem.reduced, *filter(None, [parts])]
    others = [axis for axis in others if axis is not fastest and axis.size > 1]

    def is_aligned(operand: int, lanes: int) -> bool:
        itemsize = problem.itemsizes[operand]
        steps = [axis.strides[operand] * itemsize for axis in others]
        size = min(lanes * itemsize, WIDEST_ACCESS)
        return not any(step % size for step in (problem.alignments[operand], *steps))

    lead = problem.lead
    lanes = WIDEST_ACCESS // problem.itemsizes[lead] if fastest.strides[lead] == 1 else 1
    may_be_ragged = not across and len(problem.reduced) == 1
    while lanes > 1 and not (
        is_aligned(lead, lanes)
        and (fastest.size >= lanes if may_be_ragged else not fastest.size % lanes)
    ):
        lanes //= 2
    unaligned = frozenset(i for i in range(len(problem.alignments)) if not is_aligned(i, lanes))
    return lanes, problem.length if across else problem.length // lanes, unaligned


def _fits_registers(problem: RowProblem, lanes: int, chunks: int) -> bool:
    """Whether a thread should keep so much of a row, which saves reading it for each stage."""
    if len(passes := problem.stages.passes) < 2:
        return chunks <= _STREAMED_CHUNKS
    held = {number for stage in passes if stage.reductions for number in stage.loads}
    size = chunks * lanes * sum(max(problem.itemsizes[number], 4) for number in held)
    return size <= _RESIDENT_BYTES and chunks <= _CHUNK_COUNTS[-1]


def _chunks(vectors: int, group: int) -> int:
    needed = cdiv(vectors, group)
    return next((count for count in _CHUNK_COUNTS if count >= needed), needed)


@lru_cache(maxsize=4096)
def _groups(problem: RowProblem) -> tuple[int, ...]:
    """The few numbers of threads to a row that could win. Each is compiled separately."""
    if problem.columnar:
        return ()
    lanes, vectors, _ = _vectors(problem)
    if len(problem.stages.passes) > 1:
        sizes = [1 << bit for bit in range(LARGEST_BLOCK.bit_length())]
        fitting = [g for g in sizes if _fits_registers(problem, lanes, _chunks(vectors, g))]
        if fitting:
            light = [g for g in fitting if _chunks(vectors, g) * lanes <= 32] or fitting[-1:]
            return tuple(g for g in light[:3] if g < 2 * max(vectors, 1))
    if problem.rows < WARP and vectors > _HOPELESS_STEPS * _STREAMED_CHUNKS * LARGEST_BLOCK:
        return ()
    shares = {16: _BLOCK, 4: LARGEST_BLOCK, 2: WARP}  # vectors to a thread: the largest group
    wanted = {min(power_of_two(cdiv(vectors, share)), most) for share, most in shares.items()}
    return tuple(wanted)


def _nearest(problem: RowProblem, group: int) -> int:
    """The group to run with, for a winner that may have been found at another length."""
    return min(_groups(problem) or [group], key=lambda own: max(own / group, group / own))


def _tiling(
    problem: RowProblem, parts: JointAxis | None, size: int, span: int | None = None
) -> CudaTiling:
    """`size` is the threads along a row, or for columns the threads across rows."""
    lanes, vectors, _ = _vectors(problem, parts)
    group, columns, span = size, 1, vectors if span is None else span
    if problem.columnar:
        columns = min(size, power_of_two(problem.kept[-1].size // lanes))
        group = min(_BLOCK // columns, power_of_two(cdiv(vectors, _STREAMED_CHUNKS)))
    chunks = _chunks(span, group)
    # Parts always stream, so that their code does not depend on the size of the GPU.
    resident = _fits_registers(problem, lanes, chunks) and span == vectors and not problem.merges
    ragged = not problem.columnar and problem.length % lanes > 0
    block = max(_BLOCK, group * columns)
    return CudaTiling(
        lanes, chunks if resident else _STREAMED_CHUNKS, group, columns, block, resident, ragged
    )


def _blocks(problem: RowProblem, tiling: CudaTiling) -> int:
    units = problem.rows // tiling.lanes if problem.columnar else problem.rows
    return cdiv(units, tiling.block // tiling.group)


def _launch(task: Subproblem, size: int) -> RowLaunch:
    problem = task.problem
    _, vectors, unaligned = _vectors(problem, task.parts)
    span = cdiv(vectors, task.parts.size)
    if task.parts.size > 1:
        span = cdiv(span, WARP) * WARP  # Parts start on a cache line if the row does.
    tiling = _tiling(problem, task.parts, size, span)
    batches = cdiv(span, tiling.chunks * tiling.group)
    spec, numbers = spec_for(task, tiling, problem.columnar, batches, unaligned)
    axes = (task.parts, *problem.kept, *problem.reduced)
    reach = sum(axis.size * max(axis.strides) for axis in axes) + problem.rows + problem.length
    index = np.int32 if reach < _NARROW_REACH else np.int64
    grid = _blocks(problem, tiling), task.parts.size
    return RowLaunch(spec, task.operands, tuple(map(index, (*numbers, span))), grid)


@lru_cache(maxsize=4096)
def _schedule(problem: RowProblem, size: int, parts: int) -> tuple[list[RowLaunch], ScratchSizes]:
    tasks, scratch = split(problem, parts, problem.columnar)
    sizes = [size or (WARP if task.problem.columnar else _BLOCK) for task in tasks]
    return list(map(_launch, tasks, sizes)), scratch


def _run(
    problem: RowProblem, operands: tuple[Array, ...], stream: Any, size: int, parts: int = 1
) -> None:
    launches, scratch = _schedule(problem, size, parts)
    device = operands[-1].layout.device
    operands += tuple([bits(temporary(dense((n,), dtype, device), stream)) for n, dtype in scratch])
    for spec, chosen, numbers, grid in launches:
        used = tuple([operands[number] for number in chosen]) if scratch else operands
        kernel[grid, spec.tiling.block, stream](used, numbers, spec)


def _group_suits(meta: Meta) -> bool:
    return meta["GROUP"] in _groups(meta["problem"])


@strategies.candidate
@autotune(configs=space(GROUP=[32, 16, 8, 4, 2]), when=_group_suits)
def warp_per_row(
    problem: RowProblem, inputs: Array, outputs: Array, GROUP: int, stream: Any = 0
) -> None:
    """A warp, or part of one, shares a row and combines its results by shuffles."""
    _run(problem, inputs + outputs, stream, _nearest(problem, GROUP))


@strategies.candidate
@autotune(configs=space(GROUP=[256, 512, 128, 64]), when=_group_suits)
def block_per_row(
    problem: RowProblem, inputs: Array, outputs: Array, GROUP: int, stream: Any = 0
) -> None:
    """Several warps share a row, and meet in shared memory once for each stage."""
    _run(problem, inputs + outputs, stream, _nearest(problem, GROUP))


@strategies.candidate(when=lambda meta: 1 in _groups(meta["problem"]))
def thread_per_row(problem: RowProblem, inputs: Array, outputs: Array, stream: Any = 0) -> None:
    """Each thread has a short row to itself."""
    _run(problem, inputs + outputs, stream, _nearest(problem, 1))


@lru_cache(maxsize=4096)
def _columns_suit(problem: RowProblem, columns: int) -> bool:
    if not problem.columnar:
        return False
    tiling = _tiling(problem, None, columns)
    is_long = problem.length > _HOPELESS_STEPS * tiling.chunks * tiling.group
    if is_long and _blocks(problem, tiling) < WARP:
        return False
    return columns == WARP or tiling != _tiling(problem, None, WARP)


@strategies.candidate
@autotune(
    configs=space(COLUMNS=[32, 8]),
    when=lambda meta: _columns_suit(meta["problem"], meta["COLUMNS"]),
)
def column_tiles(
    problem: RowProblem, inputs: Array, outputs: Array, COLUMNS: int, stream: Any = 0
) -> None:
    """Neighbouring threads take neighbouring rows, so that loads coalesce across them."""
    _run(problem, inputs + outputs, stream, COLUMNS)


@lru_cache(maxsize=4096)
def _parts(problem: RowProblem, blocks: int) -> int:
    """Into how many parts to cut each row to make about so many blocks; 1 if that cannot pay."""
    tiling = _tiling(problem, None, WARP if problem.columnar else _BLOCK)
    if len(problem.stages.passes) > 1 and any(
        _tiling(problem, None, group).resident for group in _groups(problem)
    ):
        return 1
    tiles = cdiv(_vectors(problem)[1], _STREAMED_CHUNKS * tiling.group)
    present = _blocks(problem, tiling)
    if present >= _FEW_BLOCKS or tiles < 4:
        return 1
    return cdiv(tiles, cdiv(tiles, cdiv(blocks, present)))


def _staging_suits(meta: Meta) -> bool:
    problem, blocks = meta["problem"], meta["PER_SM"] * _multiprocessors()
    return _parts(problem, blocks) > 1


def _multiprocessors() -> int:
    return cuda.get_current_device().MULTIPROCESSOR_COUNT


@strategies.candidate
@autotune(configs=space(PER_SM=[8, 32]), when=_staging_suits)
def staged(
    problem: RowProblem, inputs: Array, outputs: Array, PER_SM: int, stream: Any = 0
) -> None:
    """Many blocks share each of a few long rows. A second launch merges them, with no atomics."""
    _run(problem, inputs + outputs, stream, 0, _parts(problem, PER_SM * _multiprocessors()))
