"""Products whose result is too small to share among the CPU's threads, which share k instead."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbtune import OperationSet, cdiv
from nbtune.library import Layout

from .._expr import Program, conversion, reduce, variable
from .._operands import Bound, View, dense, element_strides, temporary, view
from .._simd import team
from ._cpu_kernel import size_classes
from ._plan import GemmProblem

LEAST_DEPTH = 8192
LEAST_READ = 1 << 18  # elements of A and B; for fewer, another launch costs more than it saves
TILE = 128  # rows and columns of the result that keep one thread busy


def is_deep(problem: GemmProblem) -> bool:
    """Whether splitting k could win."""
    *batch, m, n, k = problem.sizes
    if k < LEAST_DEPTH or (m + n) * k < LEAST_READ or problem.spec.accumulator.kind != "f":
        return False
    return math.prod(batch) * cdiv(m, TILE) * cdiv(n, TILE) < len(team())


@dataclass(frozen=True, eq=False)
class DeepProduct:
    """`whole` is the product in one launch. `bind` gives others, as `bind_product` does."""

    problem: GemmProblem
    epilogue: Program
    whole: Bound
    bind: Callable[[Layout, Sequence[Any], Program], Bound]


def _key(meta: Any) -> str:
    *batch, m, n, k = (problem := meta["product"].problem).sizes
    sizes = size_classes({"batch": math.prod(batch), "m": m, "n": n, "k": k})
    read = ((m + n) * k).bit_length() // 2  # It decides whether a second launch pays.
    return f"{problem.spec} {sizes} read=4**{read} threads={len(team())}"


# The kernels of each side are checked in their own races.
race = OperationSet("matmul_cpu_deep", key=[_key], outputs=["outputs"], check=False)


def _shares(x: View, axis: int, rank: int, start: int, depth: int, count: int) -> View:
    """`count` runs of `depth` along k, from `start`, as a new first axis before `rank` others."""
    shape, strides = [*x.shape], [*element_strides(x)]
    step = strides[axis if x.ndim > 1 else 0]
    if x.ndim == 1:
        shape, strides = [1, 1], [step, step]
    shape[axis], padding = depth, rank - len(shape)
    sizes, steps = (count, *[1] * padding, *shape), (depth * step, *[0] * padding, *strides)
    return view(x, sizes, steps, start * step)


@race.candidate
def split_k(product: DeepProduct, inputs: Any, outputs: Any) -> None:
    """Each thread takes a share of k. The shares are added in order, and then finished."""
    from ..reduction import bind_rows

    (a, b, *operands), (out,), dtype = inputs, outputs, product.problem.spec.accumulator
    threads, rank = len(team()), max(a.ndim, b.ndim, 2)
    depth, rest = divmod(a.shape[-1], threads)
    sums = temporary(dense((threads + bool(rest), *out.shape), dtype, None), 0)
    for first, count, length in [(0, threads, depth), (threads, 1, rest)][: 1 + bool(rest)]:
        left, right = (
            _shares(x, axis, rank, first * depth, length, count) for x, axis in ((a, -1), (b, -2))
        )
        batch = np.broadcast_shapes(left.shape[:-2], right.shape[:-2])
        target = np.reshape(sums[first : first + count], (*batch, left.shape[-2], right.shape[-1]))
        layouts = [*map(Layout.of, (left, right))]
        bound = product.bind(Layout.of(target), layouts, conversion(dtype, dtype))
        bound.launch([target], [left, right], 0)

    total, others = variable(dtype), list(map(variable, product.epilogue.inputs[1:]))
    [result] = product.epilogue(reduce(total, "add", 0).astype(product.epilogue.inputs[0]), *others)
    program = Program.of([total, *others], [result.astype(out.dtype)])
    reads = [Layout.of(sums), *product.whole.inputs[2:]]
    bind_rows(product.whole.outputs, reads, program, (0,)).launch([out], [sums, *operands], 0)


@race.candidate
def whole_k(product: DeepProduct, inputs: Any, outputs: Any) -> None:
    product.whole.launch(outputs, inputs, 0)
