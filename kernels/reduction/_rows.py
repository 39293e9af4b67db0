"""Runs any row program. The public functions come here, and so can fused code.

A row program is a `kernels._expr.Program` that may hold `reduce`, `first_extreme`,
`complex_product` and `position`. All its reductions run over the same axes, and their results
broadcast back over the row:

    x, mask = variable("float32"), variable("float32")
    shifted = x + mask - reduce(x + mask, "maximum", -np.inf)
    total = reduce(np.exp(shifted), "add", 0)
    program = Program.of([x, mask], [np.exp(shifted) / total, np.log(total)])

    bind_rows([probabilities, log_totals], [scores, masks], program, axes=(2,))

`_programs` builds the library's own operations as expressions, for use inside larger programs.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtune.library import Layout

from .._expr import Program, variable
from .._operands import Bound, alignment, bits, element_strides, flat
from .._simd import team
from ._problem import SCALAR, RowOperand, Shape, describe


def _operand(layout: Layout, rank: int, axes: Shape) -> RowOperand:
    """With `axes` put back, if it has fewer than `rank`."""
    # An empty array's strides mean nothing, and are often zero.
    shape, strides = layout.shape, element_strides(layout) if layout.size else (1,) * layout.ndim
    for axis in sorted(axes) if len(shape) < rank else ():
        shape, strides = (*shape[:axis], 1, *shape[axis:]), (*strides[:axis], 0, *strides[axis:])
    return RowOperand(shape, strides, alignment(layout))


def bind_rows(
    outputs: Sequence[Layout],
    inputs: Sequence[Layout | np.dtype],
    program: Program,
    axes: Shape | None,
    operator: Any = None,
) -> Bound:
    """A row program, for operands of these layouts.

    `inputs` broadcast against each other. A dtype stands for a scalar of more than 16 bits, which
    is cast to its input of the program. `axes` are the non-negative axes, of the broadcast shape,
    that make a row; None suits a purely elementwise program. An output has the broadcast shape, or
    one element for each row, with `axes` of size one or left out. `operator` is the jitted
    function that the combiner "operator" stands for.
    """
    arrays = [each for each in (*inputs, *outputs) if isinstance(each, Layout)]
    names = tuple(x.dtype.name if isinstance(x, Layout) else x.name for x in inputs)
    if names != program.inputs:
        given = list(map(variable, names))
        cast = (x.astype(dtype) for x, dtype in zip(given, program.inputs, strict=True))
        program = Program.of(given, program(*cast))
    if (written := tuple(out.dtype.name for out in outputs)) != program.output_dtypes:
        raise TypeError(f"the program gives {program.output_dtypes}, not {written}")
    rank = max(array.ndim for array in arrays)
    reads = [_operand(x, 0, ()) if isinstance(x, Layout) else SCALAR for x in inputs]
    writes = [_operand(out, rank, axes or ()) for out in outputs]
    whole = np.broadcast_shapes(*(each.shape for each in reads + writes))
    single = tuple(1 if axis in (axes or ()) else size for axis, size in enumerate(whole))
    if any(each.shape not in (whole, single) for each in writes):
        raise ValueError(f"each output must have the shape {whole} or {single}")
    if not any(out.size for out in outputs):
        return Bound(outputs, inputs)

    problem = describe(program, operator, (*reads, *writes), axes)
    if on_gpu := outputs[0].device is not None:
        from ._cuda import strategies
    else:
        from ._cpu import strategies

    def arguments(*sides: Sequence[Any]) -> tuple[Any, ...]:
        written, read = (
            tuple(x if isinstance(x, np.generic) else bits(flat(x)) for x in side) for side in sides
        )
        return (problem, read, written) if on_gpu else (problem, read, written, team())

    return Bound(outputs, inputs, strategies, arguments)
