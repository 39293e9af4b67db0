"""The CPU kernel: threads share out blocks of the result, and register tiles cover each block."""

from __future__ import annotations

from typing import Any

import numpy as np

from nbtune import constexpr

from .. import _simd as simd
from .._simd import Pointer, Value, parallel_for, staged
from ._cpu_methods import METHODS, Block
from ._cpu_packing import cdiv, matrices
from ._cpu_tiling import BlockGrid, Blocking
from ._spec import GemmSpec

Array = Any


@staged
def _prepare(
    sizes: Any,
    threads: Value,
    spec: GemmSpec,
    method: str,
    rows: int,
    vectors: int,
    depth: int,
    block_kb: int,
) -> tuple[Blocking, BlockGrid]:
    blocking = Blocking(spec, method, rows, vectors, depth, block_kb)
    return blocking, blocking.cut(sizes, threads)


def _share(number: Value, shares: Value, size: Value, unit: int) -> tuple[Value, Value]:
    """The start and the length of one of nearly equal shares, which are whole units."""
    first, last = (cdiv(size, unit) * each // shares * unit for each in (number, number + 1))
    return first, simd.minimum(last, size) - first


@staged
def _run_block(index: Value, room: Pointer, axes: Pointer, count: Value, job: Any) -> None:
    arrays, (_, m, n, k), blocking, cut = job
    a, b, *targets = matrices(arrays, axes, count, index // (cut.down * cut.across))
    a = {"k": a._replace(across=1), "mn": a._replace(down=1), "none": a}[blocking.spec.a.unit]
    b = {"k": b._replace(down=1), "mn": b._replace(across=1), "none": b}[blocking.spec.b.unit]
    top, height = _share(index // cut.across % cut.down, cut.down, m, blocking.unit[0])
    left, width = _share(index % cut.across, cut.across, n, blocking.unit[1])
    room += (-simd.address(room) & simd.CACHE_LINE - 1) // room.dtype.itemsize
    corner = a.at(top, 0), b.at(0, left), [target.at(top, left) for target in targets]
    rooms = room, room + cut.b_room, room + cut.sums_room
    METHODS[blocking.method](Block(blocking, *corner, height, width, k, cut.depth, *rooms))


def blocked(
    team: Array,
    a: Array,
    b: Array,
    out: Array,
    operands: Any,
    axes: Array,
    batch: int,
    m: int,
    n: int,
    k: int,
    SPEC: constexpr,
    METHOD: str,
    ROWS: int,
    VECTORS: int,
    DEPTH: int,
    BLOCK_KB: int,
) -> None:
    def task(index: int, thread: int, scratch: Array, axes: Array, job: Any) -> None:
        _run_block(index, simd.pointer(scratch) + thread * scratch.shape[1], axes, len(axes), job)

    sizes = batch, m, n, k
    blocking, cut = _prepare(sizes, len(team), SPEC, METHOD, ROWS, VECTORS, DEPTH, BLOCK_KB)
    scratch = np.empty((cut.threads, cut.room), SPEC.accumulator)
    job = (a, b, out) + operands, sizes, blocking, cut  # noqa: RUF005
    parallel_for(team[: cut.threads], batch * cut.down * cut.across, task, (scratch, axes, job))
