"""The arguments that the CPU kernel takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from operator import call
from typing import Any

import numpy as np

from .._operands import flat
from .._operands.views import flattener
from .._simd import as_storage, team
from ._cpu_kernel import blocked
from ._plan import ArrayLayout, GemmProblem, by_value

Array = Any


@lru_cache(maxsize=4096)
def _shortcut(*_kind_of_call: Any) -> Callable[..., None]:
    """One for all the sizes in a bucket, which `_suits` does not tell apart."""
    return blocked.shortcut()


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
        self.tuned = blocked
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
