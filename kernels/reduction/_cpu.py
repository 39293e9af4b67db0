"""The strategies that race on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from nbtune import OperationSet, autotune, cdiv, space

from .._expr import register_dtype
from .._operands import bits, dense, temporary
from .._simd import VECTOR_BYTES
from ._cpu_kernel import CpuTiling, kernel
from ._problem import RowProblem, power_of_two
from ._schedule import RowLaunch, ScratchSizes, Subproblem, has_float_sum, spec_for, split

Array = Any
Meta = Mapping[str, Any]

_TASK_BYTES = 32 << 10  # the least work that is worth handing to another thread
_THREADED_BYTES = 2 << 20  # From here, leaving threads idle cannot win.
_TASKS_PER_THREAD = 8
_SHORT_ROW = 16
_STREAMS = 8  # of a strip: as many as the hardware prefetcher follows well
_STRIPS = (1024, 4096, 256, 64)
_STACK_BYTES = 192 << 10  # for a strip's states. Some systems give a thread no more than 512 KiB.

strategies = OperationSet(
    "reduction_cpu",
    key=["team", lambda meta: meta["problem"].key],
    outputs=["outputs"],
    nbytes=lambda meta: meta["problem"].nbytes,
    check=False,  # Sums that cancel differ by any factor from one order of addition to the next.
)


def _lanes(problem: RowProblem) -> int:
    """As many as fill a register with the widest values that the stages work on."""
    names = [name for stage in problem.stages.passes for name in stage.element.dtypes]
    return VECTOR_BYTES // max((register_dtype(name).itemsize for name in names), default=4)


def _widest_strip(problem: RowProblem) -> int:
    """The most rows whose states, results and prepared values fit on the stack."""
    values = sum(
        len(stage.prepare.outputs) + 3 * len(stage.reductions) for stage in problem.stages.passes
    )
    return min(max(_STRIPS), max(256, power_of_two(_STACK_BYTES // (8 * values + 1)) // 2))


def _tiling(problem: RowProblem, across: bool) -> CpuTiling:
    lanes, available = _lanes(problem), (problem.kept if across else problem.reduced)[-1].size
    # Several vectors hide each other's latency. An operator of the user's is called for each lane.
    vectors = 4 if available >= 4 * lanes and not (problem.operator or problem.merges) else 1
    if across:
        return CpuTiling(lanes, vectors, _STREAMS, _widest_strip(problem))
    if not has_float_sum(problem):
        return CpuTiling(lanes, vectors, 128)
    # Sums round less in short batches. NumPy's pairwise sum adds eight to sixteen at a time.
    is_long_sum = vectors > 1 and available >= 64 * lanes and len(problem.stages.passes) == 1
    return CpuTiling(lanes, 8, 4) if is_long_sum else CpuTiling(lanes, vectors, 16)


def _batches(problem: RowProblem, tiling: CpuTiling) -> int:
    run = problem.reduced[-1].size
    return problem.length // max(run, 1) * cdiv(run, tiling.batch)


def _launch(task: Subproblem, strip: int, threads: int) -> RowLaunch:
    problem, parts = task.problem, task.parts.size
    tiling = _tiling(problem, strip > 0)
    span = cdiv(_batches(problem, tiling), parts)
    spec, numbers = spec_for(task, tiling, strip > 0, span)
    units, width = problem.rows, min(strip, tiling.strip)
    if strip:
        columns, step = problem.kept[-1].size, tiling.lanes * tiling.vectors
        strips = cdiv(columns, width)
        width = cdiv(columns, strips * step) * step  # even, so that the threads finish together
        units = units // columns * cdiv(columns, width)
    tasks = min(problem.nbytes // _TASK_BYTES, threads * _TASKS_PER_THREAD)
    shares = max(1, min(units, tasks // parts))
    table = np.array([units, shares, parts, width, *numbers, span])
    table.flags.writeable = False
    return RowLaunch(spec, task.operands, table)


@lru_cache(maxsize=4096)
def _parts(problem: RowProblem, tasks: int) -> int:
    """Into how many parts to cut each row, to make about so many tasks."""
    tiling = _tiling(problem, problem.columnar)
    units = problem.rows
    if problem.columnar:
        units = units // problem.kept[-1].size * cdiv(problem.kept[-1].size, tiling.strip)
    batches = _batches(problem, tiling)
    most = min(cdiv(tasks, units), problem.nbytes // _TASK_BYTES, problem.length // 32)
    return cdiv(batches, cdiv(batches, most)) if most > 1 else 1


@lru_cache(maxsize=4096)
def _schedule(
    problem: RowProblem, strip: int, parts: int, threads: int
) -> tuple[list[RowLaunch], ScratchSizes]:
    """With no `strip`, lanes run along rows."""
    tasks, scratch = split(problem, parts, strip > 0)
    return [_launch(task, strip, threads) for task in tasks], scratch


def _run(
    problem: RowProblem, operands: tuple[Array, ...], team: Array, strip: int = 0, parts: int = 1
) -> None:
    launches, scratch = _schedule(problem, strip, parts, len(team))
    operands += tuple([bits(temporary(dense((n,), dtype, None), 0)) for n, dtype in scratch])
    for spec, chosen, numbers, _ in launches:
        used = tuple([operands[number] for number in chosen]) if scratch else operands
        kernel(team, used, numbers, spec)


def _idles_threads(problem: RowProblem, units: int, threads: int) -> bool:
    """Whether `staged` must beat so few rows or strips. A race on a busy machine cannot tell."""
    # Parts do up to twice the work of whole rows, if there are several stages.
    needed = 2 if len(problem.stages.passes) == 1 else 4
    is_large = problem.nbytes >= _THREADED_BYTES
    return needed * units <= threads and is_large and _parts(problem, threads) > 1


def _rows_suit(meta: Meta) -> bool:
    problem = meta["problem"]
    return not problem.columnar and not _idles_threads(problem, problem.rows, len(meta["team"]))


@strategies.candidate(when=_rows_suit)
def rows(problem: RowProblem, inputs: Array, outputs: Array, team: Array) -> None:
    """A row at a time, with the lanes along it. Its later stages find it in the cache."""
    _run(problem, inputs + outputs, team)


@lru_cache(maxsize=4096)
def _strips(problem: RowProblem, threads: int) -> list[int]:
    """The widths that could win."""
    columns = problem.kept[-1].size
    if not problem.columnar:
        return [256] if problem.length < _SHORT_ROW <= columns else []
    widest = min(columns, _widest_strip(problem))
    return [
        strip
        for strip in _STRIPS
        if (strip < 4 * widest or strip == min(_STRIPS))
        and not _idles_threads(problem, problem.rows // columns * cdiv(columns, strip), threads)
    ]


def _columns_suit(meta: Meta) -> bool:
    return meta["STRIP"] in _strips(meta["problem"], len(meta["team"]))


@strategies.candidate
@autotune(configs=space(STRIP=_STRIPS), when=_columns_suit)
def columns(problem: RowProblem, inputs: Array, outputs: Array, team: Array, STRIP: int) -> None:
    """A strip of neighbouring rows at a time, one in each lane. All widths share their code."""
    _run(problem, inputs + outputs, team, STRIP)


def _staging_suits(meta: Meta) -> bool:
    threads = len(meta["team"])
    return threads > 1 and _parts(meta["problem"], meta["PER_THREAD"] * threads) > 1


@strategies.candidate
@autotune(configs=space(PER_THREAD=[8, 1]), when=_staging_suits)
def staged(
    problem: RowProblem, inputs: Array, outputs: Array, team: Array, PER_THREAD: int
) -> None:
    """Threads share a few long rows: they take parts of them, and the results are merged."""
    parts = _parts(problem, PER_THREAD * len(team))
    _run(problem, inputs + outputs, team, max(_STRIPS) * problem.columnar, parts)
