"""The CPU kernel: threads share out blocks of the result, and register tiles cover each block."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numba import njit

from nbtune import Config, autotune, constexpr

from .. import _simd as simd
from .._simd import REGISTERS, VECTOR_BYTES, PointerValue, Value, parallel_for, staged
from .._sizes import size_class
from ._cpu_blocks import FEW_ROWS, METHODS, Block, BlockGrid, Blocking
from ._cpu_tiles import cdiv, matrices
from ._spec import GemmSpec, tolerance

Array = np.ndarray
Meta = Mapping[str, Any]

RACE_WORK = 2**31  # multiply-adds: larger problems are tuned on a corner of this size
THIN = 8  # rows or columns up to which dot products can beat a packed copy

# A tile's sums, a row of B and one element of A must all fit the registers.
WIDE, TALL = REGISTERS // 8, REGISTERS // 4
_ROWS, _VECTORS = (6, WIDE) if REGISTERS == 32 else (TALL, 3)  # at least 96 bytes of B's rows
BLOCK_KB = 96 if VECTOR_BYTES < 64 else 192  # cores with wider vectors have more cache
CONFIGS = [
    Config(METHOD="turned", ROWS=3 * WIDE, VECTORS=2, DEPTH=2048, BLOCK_KB=2 * BLOCK_KB),
    Config(METHOD="packed", ROWS=TALL, VECTORS=3, DEPTH=192, BLOCK_KB=2 * BLOCK_KB),
    Config(METHOD="packed", ROWS=6, VECTORS=WIDE, DEPTH=384, BLOCK_KB=3 * BLOCK_KB),
    Config(METHOD="direct", ROWS=_ROWS, VECTORS=_VECTORS, DEPTH=96, BLOCK_KB=2 * BLOCK_KB),
    Config(METHOD="one_row", ROWS=1, VECTORS=2, DEPTH=3 * WIDE, BLOCK_KB=BLOCK_KB),
    Config(METHOD="one_row_ahead", ROWS=1, VECTORS=2, DEPTH=8, BLOCK_KB=BLOCK_KB),
    Config(METHOD="dots", ROWS=WIDE, VECTORS=1, DEPTH=4096, BLOCK_KB=BLOCK_KB),
]


# The upper ends of the classes of sizes. With few rows the methods differ most, and so it matters
# which cache holds B. With more, only two shapes of tile compete.
_BATCHES = (1, 4, 16)
_HEIGHTS = (1, 4, THIN, 16, 32, 64, FEW_ROWS, 512, 4096)
_SIDES = (THIN, 32, 64, 128, 512, 4096)
_SIDES_FOR_FEW_ROWS = (THIN, 32, 64, 128, 256, 512, 1024, 2048, 4096)


def size_classes(meta: Meta) -> str:
    sides = _SIDES_FOR_FEW_ROWS if meta["m"] <= FEW_ROWS else _SIDES
    limits = {"batch": _BATCHES, "m": _HEIGHTS, "n": sides, "k": sides}
    return " ".join(f"{name}={size_class(meta[name], ends)}" for name, ends in limits.items())


def _suits(meta: Meta) -> bool:
    """Every limit ends a class, so that all the sizes in one get the same answer."""
    a, b, method, m = meta["SPEC"].a, meta["SPEC"].b, meta["METHOD"], meta["m"]
    if method == "packed":  # nothing reuses B for one row, so pack only what no other can read
        return m > 1 or (b.unit == "none" and meta["ROWS"] == TALL)
    if method == "direct":
        return b.unit == "mn" and 1 < m <= FEW_ROWS
    if method.startswith("one_row"):
        is_large = min(meta["n"], meta["k"]) > 512
        return b.unit == "mn" and m == 1 and (is_large or method == "one_row")
    if method == "turned":
        return b.unit == "k" and m <= FEW_ROWS and (m > 4 or a.unit != "k")
    return a.unit == "k" and (meta["n"] <= THIN or (b.unit == "k" and m <= THIN))


def _corner(meta: Meta) -> dict[str, Any]:
    """Fewer batch elements, rows or columns of the same arrays, so that a race stays short."""
    sizes = {name: meta[name] for name in ("batch", "m", "n")}
    for name, least in (("batch", 2 * len(meta["team"])), ("m", 1024), ("n", 1024), ("m", 256)):
        others = sizes["batch"] * sizes["m"] * sizes["n"] // sizes[name] * max(meta["k"], 1)
        sizes[name] = min(sizes[name], max(least, RACE_WORK * len(meta["team"]) // 2 // others))
    return sizes


@staged
def _prepare(
    sizes: tuple[Value, ...],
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
def _run_block(
    index: Value, room: PointerValue, axes: PointerValue, count: Value, job: Any
) -> None:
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


@autotune(
    name="matmul_cpu",
    configs=CONFIGS,
    key=["team", size_classes],
    when=_suits,
    outputs=["out"],
    atol=tolerance,
    inputs=_corner,
    flops=lambda meta: 2 * meta["batch"] * meta["m"] * meta["n"] * meta["k"],
)
@njit(nogil=True, error_model="numpy")
def blocked(
    team: Array,
    a: Array,
    b: Array,
    out: Array,
    operands: tuple[Array | np.generic, ...],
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
