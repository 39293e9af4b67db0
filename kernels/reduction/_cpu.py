"""The strategies that race on the CPU."""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from kernels._cpu import REGISTERS, VECTOR_BYTES
from kernels._expr.casts import register_dtype
from kernels._operands import bits
from kernels.reduction._cpu_kernel import Tiling, kernel
from kernels.reduction._problem import Problem
from kernels.reduction._schedule import Launch, Scratch, Task, has_float_sum, plan_task, split
from nbtune import OperationSet, autotune, cdiv, space

Array = Any
Meta = Mapping[str, Any]

_TASK_BYTES = 64 << 10  # the least work that is worth handing to another thread
_TASKS_PER_THREAD = 8
_SHORT_ROW = 16

strategies = OperationSet(
    "reduction_cpu",
    key=["team", lambda meta: meta["problem"].key],
    outputs=["outputs"],
    nbytes=lambda meta: meta["problem"].nbytes,
)


@lru_cache(maxsize=4096)
def _lanes(problem: Problem) -> int:
    """As many as fill a register with the widest values that the stages work on."""
    names = [name for stage in problem.stages.passes for name in stage.element.dtypes]
    return VECTOR_BYTES // max((register_dtype(name).itemsize for name in names), default=4)


def _tiling(problem: Problem, across: bool, vectors: int) -> Tiling:
    # Sums round less in short batches; NumPy's pairwise sum also adds sixteen at a time.
    steps = (32 if across else 16) if has_float_sum(problem) else 64
    return Tiling(_lanes(problem), vectors, steps)


def _batches(problem: Problem, tiling: Tiling, across: bool) -> int:
    run = problem.reduced[-1].size
    return problem.length // max(run, 1) * cdiv(run, tiling.batch(across))


def _launch(task: Task, across: bool, vectors: int, threads: int) -> Launch:
    problem, parts = task.problem, task.parts.size
    tiling = _tiling(problem, across, 1 if problem.merges and not across else vectors)
    span = cdiv(_batches(problem, tiling, across), parts)
    plan, numbers = plan_task(task, tiling, across, span)
    units = problem.rows
    if across:
        columns = problem.kept[-1].size
        units = units // columns * cdiv(columns, tiling.lanes * vectors)
    tasks = min(problem.nbytes // _TASK_BYTES, threads * _TASKS_PER_THREAD)
    shares = max(1, min(units, tasks // parts))
    return Launch(plan, task.operands, (*numbers, span), (units, shares, parts))


@lru_cache(maxsize=4096)
def _parts(problem: Problem, vectors: int, least: int, threads: int) -> int:
    """Into how many parts to cut a row, if each is to have at `least` so many elements."""
    across = problem.columnar
    tiling = _tiling(problem, across, vectors)
    most = min(problem.length // least, problem.nbytes // _TASK_BYTES)
    if not across:
        most = min(most, cdiv(threads * _TASKS_PER_THREAD, problem.rows))
    batches = _batches(problem, tiling, across)
    return cdiv(batches, cdiv(batches, most)) if most > 1 else 1


@lru_cache(maxsize=4096)
def _schedule(
    problem: Problem, across: bool, vectors: int, parts: int, threads: int
) -> tuple[list[Launch], Scratch]:
    tasks, scratch = split(problem, parts, across)
    return [_launch(task, across, vectors, threads) for task in tasks], scratch


def _run(
    problem: Problem, operands: tuple[Array, ...], team: Array, *choice: Any, parts: int = 1
) -> None:
    launches, scratch = _schedule(problem, *choice, parts, len(team))
    if 2 in problem.itemsizes:
        operands = tuple(map(bits, operands))
    if scratch:
        operands += tuple([np.empty(*request) for request in scratch])
    for plan, chosen, numbers, grid in launches:
        used = tuple([operands[number] for number in chosen]) if scratch else operands
        kernel(team, used, numbers, grid, plan)


@lru_cache(maxsize=4096)
def _suits(problem: Problem, across: bool, vectors: int) -> bool:
    """Whether so many vectors at a time could win. Each count is compiled separately."""
    if problem.operator is not None:  # It is called for each lane.
        return vectors == 1
    available = (problem.kept if across else problem.reduced)[-1].size // _lanes(problem)
    if vectors == 1:
        return available < (4 if across else 16)
    states = sum(len(r.dtypes) for stage in problem.stages.passes for r in stage.reductions)
    return available >= vectors and (vectors == 4 or vectors * states <= REGISTERS // 2)


def _rows_suit(meta: Meta) -> bool:
    problem = meta["problem"]
    return not problem.columnar and _suits(problem, False, meta["VECTORS"])


@strategies.candidate
@autotune(configs=space(VECTORS=[4, 1]), when=_rows_suit)
def rows(problem: Problem, inputs: Array, outputs: Array, team: Array, VECTORS: int) -> None:
    """A row at a time, with the lanes along it. Its later stages find it in the cache."""
    _run(problem, inputs + outputs, team, False, VECTORS)


def _columns_suit(meta: Meta) -> bool:
    problem = meta["problem"]
    is_short = problem.length < _SHORT_ROW <= problem.kept[-1].size and meta["VECTORS"] == 4
    return (problem.columnar or is_short) and _suits(problem, True, meta["VECTORS"])


@strategies.candidate
@autotune(configs=space(VECTORS=[4, 16, 1]), when=_columns_suit)
def columns(problem: Problem, inputs: Array, outputs: Array, team: Array, VECTORS: int) -> None:
    """A strip of neighbouring rows at a time, one in each lane."""
    _run(problem, inputs + outputs, team, True, VECTORS)


def _staging_suits(meta: Meta) -> bool:
    problem, vectors, least = meta["problem"], meta["VECTORS"], meta["PART"]
    return (
        (least < 4096) == problem.columnar
        and (vectors <= 4 or problem.columnar)
        and _suits(problem, problem.columnar, vectors)
        and _parts(problem, vectors, least, len(meta["team"])) > 1
    )


@strategies.candidate
@autotune(configs=space(VECTORS=[4, 16, 1], PART=[32, 512, 8192]), when=_staging_suits)
def staged(
    problem: Problem, inputs: Array, outputs: Array, team: Array, VECTORS: int, PART: int
) -> None:
    """Parts of rows, and then their partial results.

    This shares a few long rows between threads, and keeps a sweep across columns to few pages.
    """
    parts = _parts(problem, VECTORS, PART, len(team))
    _run(problem, inputs + outputs, team, problem.columnar, VECTORS, parts=parts)
