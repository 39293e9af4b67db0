"""Products whose result is too small to share among the CPU's threads, which share k instead."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from nbtune import OperationSet, cdiv
from nbtune.library import Layout

from .._expr import Program, conversion, reduce, variable
from .._operands import Bound, Shape, dense, element_strides, temporary, view
from .._simd import team
from ._cpu_kernel import size_classes
from ._plan import GemmProblem, result_shape

LEAST_DEPTH = 8192
LEAST_READ = 1 << 18  # elements of A and B; for fewer, another launch costs more than it saves
TILE = 128  # rows and columns of the result that keep one thread busy


def is_deep(problem: GemmProblem) -> bool:
    """Whether splitting k could win."""
    *batch, m, n, k = problem.sizes
    if k < LEAST_DEPTH or (m + n) * k < LEAST_READ or problem.spec.accumulator.kind != "f":
        return False
    return math.prod(batch) * cdiv(m, TILE) * cdiv(n, TILE) < len(team())


def _shares(x: Layout, axis: int, rank: int, depth: int, count: int) -> tuple[Layout, int]:
    """`count` runs of `depth` along k, as a new first axis before `rank` others; and k's stride."""
    shape, strides = ([*x.shape], x.strides) if x.ndim > 1 else ([1, 1], x.strides * 2)
    shape[axis], step, padding = depth, strides[axis], rank - len(shape)
    sizes, steps = (count, *[1] * padding, *shape), (depth * step, *[0] * padding, *strides)
    return Layout(sizes, steps, x.dtype), step // x.dtype.itemsize


@dataclass(frozen=True, eq=False)
class DeepProduct:
    """`whole` is the product in one launch. `bind` gives others, as `bind_product` does."""

    problem: GemmProblem
    epilogue: Program
    whole: Bound
    bind: Callable[[Layout, Sequence[Any], Program], Bound]

    @cached_property
    def split(self) -> tuple[list[tuple[Bound, Shape]], Layout, Bound]:
        """The products of the shares, the layout of their sums, and what finishes those.

        Each product comes with where it starts in the sums, A and B. A second takes the rest of k.
        """
        from ..reduction import bind_rows

        given: Any = self.whole.inputs
        (a, b, *operands), (out,) = given, self.whole.outputs
        dtype, threads, rank = self.problem.spec.accumulator, len(team()), max(a.ndim, b.ndim, 2)
        depth, rest = divmod(a.shape[-1], threads)
        shares: list[tuple[Bound, Shape]] = []
        for first, count, length in [(0, threads, depth), (threads, 1, rest)][: 1 + bool(rest)]:
            left, a_step = _shares(a, -1, rank, length, count)
            right, b_step = _shares(b, -2, rank, length, count)
            target = dense(result_shape(left.shape, right.shape), dtype, None)
            starts = first * out.size, first * depth * a_step, first * depth * b_step
            shares.append((self.bind(target, [left, right], conversion(dtype, dtype)), starts))

        total, others = variable(dtype), list(map(variable, self.epilogue.inputs[1:]))
        [result] = self.epilogue(reduce(total, "add", 0).astype(self.epilogue.inputs[0]), *others)
        program = Program.of([total, *others], [result.astype(out.dtype)])
        sums = dense((threads + bool(rest), *out.shape), dtype, None)
        return shares, sums, bind_rows([out], [sums, *operands], program, (0,))


def _key(meta: Any) -> str:
    *batch, m, n, k = (problem := meta["product"].problem).sizes
    sizes = size_classes({"batch": math.prod(batch), "m": m, "n": n, "k": k})
    read = ((m + n) * k).bit_length() // 2  # It decides whether a second launch pays.
    work = f"{problem.spec} #{problem.spec.epilogue.digest[:8]}"
    return f"{work} {sizes} read=4**{read} threads={len(team())}"


# The kernels of each side are checked in their own races.
race = OperationSet("matmul_cpu_deep", key=[_key], outputs=["outputs"], check=False)


@race.candidate
def split_k(product: DeepProduct, inputs: Any, outputs: Any) -> None:
    """Each thread takes a share of k. The shares are added in order, and then finished."""
    (a, b, *operands), (shares, layout, finish) = inputs, product.split
    sums = temporary(layout, 0)
    for bound, starts in shares:
        layouts: Any = (*bound.outputs, *bound.inputs)
        places = zip((sums, a, b), layouts, starts, strict=True)
        target, left, right = (view(x, n.shape, element_strides(n), at) for x, n, at in places)
        bound.launch([target], [left, right], 0)
    finish.launch(outputs, [sums, *operands], 0)


@race.candidate
def whole_k(product: DeepProduct, inputs: Any, outputs: Any) -> None:
    product.whole.launch(outputs, inputs, 0)
