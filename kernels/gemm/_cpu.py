"""The CPU operation set: the tiles and block sizes that compete, and when."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from operator import call
from typing import Any

import numpy as np
from numba import njit

from nbtune import Config, autotune, bucket

from .._operands import flat
from .._operands.views import flattener
from .._simd import REGISTERS, VECTOR_BYTES, as_storage, team
from ._cpu_kernel import blocked
from ._cpu_tiling import FEW_ROWS
from ._plan import ArrayLayout, GemmProblem, by_value
from ._spec import tolerance

Array = Any
Meta = Mapping[str, Any]

RACE_WORK = 2**31  # multiply-adds: larger problems are tuned on a corner of this size
THIN = 8  # rows or columns up to which dot products can beat a packed copy

# A tile's sums, a row of B and one element of A must all fit the registers.
WIDE, TALL = REGISTERS // 8, REGISTERS // 4
BLOCK_KB = 96 if VECTOR_BYTES < 64 else 192  # cores with wider vectors have more cache
CONFIGS = [
    Config(METHOD="turned", ROWS=3 * WIDE, VECTORS=2, DEPTH=2048, BLOCK_KB=2 * BLOCK_KB),
    Config(METHOD="packed", ROWS=TALL, VECTORS=3, DEPTH=192, BLOCK_KB=2 * BLOCK_KB),
    Config(METHOD="packed", ROWS=6, VECTORS=WIDE, DEPTH=384, BLOCK_KB=3 * BLOCK_KB),
    Config(METHOD="direct", ROWS=TALL, VECTORS=3, DEPTH=32, BLOCK_KB=BLOCK_KB),
    Config(METHOD="one_row", ROWS=1, VECTORS=2, DEPTH=6, BLOCK_KB=BLOCK_KB),
    Config(METHOD="dots", ROWS=WIDE, VECTORS=1, DEPTH=4096, BLOCK_KB=BLOCK_KB),
]


def _suits(meta: Meta) -> bool:
    """The limits are powers of two, so that every size in a bucket gets the same answer."""
    a, b, method, m = meta["SPEC"].a, meta["SPEC"].b, meta["METHOD"], meta["m"]
    if method == "packed":  # nothing reuses B for one row, so pack only what no other can read
        return m > 1 or (b.unit == "none" and meta["ROWS"] == TALL)
    if method == "direct":
        return b.unit == "mn" and 1 < m <= FEW_ROWS
    if method == "one_row":
        return b.unit == "mn" and m == 1
    if method == "turned":
        return b.unit == "k" and m <= FEW_ROWS and (m > 2 or a.unit != "k")
    return a.unit == b.unit == "k" and min(m, meta["n"]) <= THIN


def _corner(meta: Meta) -> dict[str, Any]:
    """Fewer batch elements, rows or columns of the same arrays, so that a race stays short."""
    sizes = {name: meta[name] for name in ("batch", "m", "n")}
    for name, least in (("batch", 2 * len(meta["team"])), ("m", 1024), ("n", 1024), ("m", 256)):
        others = sizes["batch"] * sizes["m"] * sizes["n"] // sizes[name] * max(meta["k"], 1)
        sizes[name] = min(sizes[name], max(least, RACE_WORK * len(meta["team"]) // 2 // others))
    return sizes


product = autotune(
    name="matmul_cpu",
    configs=CONFIGS,
    key=["team", bucket("batch"), bucket("m"), bucket("n"), bucket("k")],
    when=_suits,
    outputs=["out"],
    atol=tolerance,
    inputs=_corner,
    flops=lambda meta: 2 * meta["batch"] * meta["m"] * meta["n"] * meta["k"],
)(njit(nogil=True, error_model="numpy")(blocked))


@lru_cache(maxsize=4096)
def _shortcut(*_kind_of_call: Any) -> Callable[..., None]:
    """One for all the sizes in a bucket, which `_suits` does not tell apart."""
    return product.shortcut()


def _flattener(layout: ArrayLayout, writeable: bool | None) -> Callable[[Any], Any]:
    shape, strides, dtype = layout
    if writeable is None:
        return by_value
    if dtype == np.float16:
        return lambda array: as_storage(flat(array)[0])
    return flattener(cuda=False, dtype=dtype, shape=shape, strides=strides)


class Product:
    """Launches a problem on arrays of the given layouts. `writeable` is None for a scalar."""

    def __init__(
        self, problem: GemmProblem, layouts: tuple[ArrayLayout, ...], writeable: tuple[Any, ...]
    ) -> None:
        # A row for n, m and each batch axis: its size, then each array's stride. One array passes
        # to a kernel several microseconds sooner than tuples do.
        rows = list(zip(problem.sizes[:-1], *problem.strides, strict=True))[::-1]
        axes = np.array(rows[:2] + [row for row in rows[2:] if row[0] > 1], np.int64)
        sizes = math.prod(problem.sizes[:-3]), *problem.sizes[-3:]
        self._constants, self._swapped = (axes, *sizes, problem.spec), problem.swapped
        self._a, self._b, self._out, *self._operands = map(_flattener, layouts, writeable)
        buckets = tuple((size - 1).bit_length() if size else None for size in sizes)
        dtypes = tuple(dtype for _, _, dtype in layouts)
        self.tuned = product
        self.launch = _shortcut(
            problem.spec, problem.swapped, buckets, dtypes, writeable, len(team())
        )

    def arguments(self, a: Array, b: Array, out: Array, *operands: Any) -> tuple[Any, ...]:
        a, b = self._a(a), self._b(b)
        if self._swapped:
            a, b = b, a
        if operands:
            operands = tuple(map(call, self._operands, operands))
        return (team(), a, b, self._out(out), operands, *self._constants)

    def repeat(self, out: Array, a: Array, b: Array, bias: Array) -> None:
        if bias is None:
            self.launch(*self.arguments(a, b, out))
        else:
            self.launch(*self.arguments(a, b, out, bias))
