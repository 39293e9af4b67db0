"""A real product with any epilogue, which `matmul`, its complex form and fused code all bind."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from nbtune.library import Layout

from .. import _expr
from .._operands import Bound, flat
from ._plan import problem_of


def bind_product(
    out: Layout,
    inputs: Sequence[Any],
    epilogue: _expr.Program,
    tf32: bool = False,
    is_smooth: bool = False,
    may_split: bool = True,
) -> Bound:
    """`out[...] = epilogue(a @ b, *operands)`, for the inputs a, b and the operands. Not checked.

    `out` has the product's shape and dense rows. Operands broadcast to it, or are scalars of more
    than 16 bits, and each is cast to the dtype of its input of the epilogue. The product of 16-bit
    floats is not rounded to them unless that input is. A race compares the configs' results only
    if the epilogue `is_smooth`, as a bias and an activation are. Unless it `may_split`, each of
    the CPU's threads takes all of k.
    """
    if not out.size:
        return Bound([out], inputs)
    a, b, *operands = inputs
    layouts = tuple(
        (each.shape, each.strides, each.dtype) if isinstance(each, Layout) else ((), (), each)
        for each in (a, b, out, *operands)
    )
    if on_gpu := out.device is not None:
        from ._cuda import prepare
    else:
        from ._cpu import prepare
    aligned = on_gpu and not a.misalignment, on_gpu and not b.misalignment
    problem = problem_of(layouts, aligned, epilogue, tf32 and on_gpu, is_smooth)
    tuned, completed = prepare(problem)

    def arguments(outputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        out, a, b, *rest = (
            x if isinstance(x, np.generic) else flat(x) for x in (*outputs, *inputs)
        )
        return completed(b, a, out, *rest) if problem.swapped else completed(a, b, out, *rest)

    whole = Bound([out], inputs, tuned, arguments)
    if on_gpu or not may_split:
        return whole
    from ._cpu_deep import DeepProduct, is_deep, race

    if not is_deep(problem):
        return whole
    deep = DeepProduct(problem, epilogue, whole, partial(bind_product, may_split=False))
    return Bound([out], inputs, race, lambda writes, reads: (deep, tuple(reads), tuple(writes)))
