"""Runs any row program. The public functions come here, and so can fused code.

A row program is a `kernels._expr.Program` that may hold `reduce`, `first_extreme` and `position`.
All its reductions run over the same axes, and their results broadcast back over the row:

    x, mask = variable("float32"), variable("float32")
    shifted = x + mask - reduce(x + mask, "maximum", -np.inf)
    total = reduce(np.exp(shifted), "add", 0)
    program = Program.of([x, mask], [np.exp(shifted) / total, np.log(total)])

    run(program, [scores, masks], [probabilities, log_totals], axes=(2,))

`_programs` builds the library's own operations as expressions, for use inside larger programs.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from kernels._cpu import team
from kernels._expr import Program
from kernels._operands import alignment, flat
from kernels.reduction._problem import SCALAR, Layout, Problem, Shape, describe

Array = Any

_ALIGNED = 16  # bytes: all that CUDA's loads ask for. The CPU's ask for nothing.


@cache
def _strategies(on_cuda: bool) -> Any:
    if on_cuda:
        from kernels.reduction._cuda import strategies
    else:
        from kernels.reduction._cpu import strategies
    return strategies


@lru_cache(maxsize=4096)
def _problem(program: Program, operator: Any, axes: Shape | None, *operands: Any) -> Problem:
    names = tuple(dtype.name for dtype, *_ in operands)
    if names != (*program.inputs, *program.output_dtypes):
        raise TypeError(f"the program takes {program.inputs} to {program.output_dtypes}: {names}")
    layouts = [Layout(*layout) if layout else SCALAR for _, *layout in operands]
    count = len(program.inputs)
    rank = max(len(layout.shape) for layout in layouts)
    for number, (shape, strides, aligned) in enumerate(layouts):
        if not all(shape):  # An empty array's strides mean nothing, and are often zero.
            strides = (1,) * len(shape)
        if number >= count and len(shape) < rank:
            for axis in sorted(axes or ()):
                shape = (*shape[:axis], 1, *shape[axis:])
                strides = (*strides[:axis], 0, *strides[axis:])
        layouts[number] = Layout(shape, strides, aligned)
    whole = np.broadcast_shapes(*(layout.shape for layout in layouts))
    single = tuple(1 if axis in (axes or ()) else size for axis, size in enumerate(whole))
    if any(layout.shape not in (whole, single) for layout in layouts[count:]):
        raise ValueError(f"each output must have the shape {whole} or {single}")
    return describe(program, operator, tuple(layouts), axes)


def prepare(
    program: Program,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    axes: Shape | None,
    operator: Any = None,
) -> tuple[Any, tuple[Any, ...]]:
    """The operation set that `run` would call, and its arguments."""
    on_cuda = not isinstance(outputs[0], np.ndarray)
    buffers, layouts = [], []
    for operand in (*inputs, *outputs):
        if isinstance(operand, np.generic):
            buffers.append(operand)
            layouts.append((operand.dtype,))
        else:
            buffer, strides = flat(operand)
            aligned = min(alignment(operand), _ALIGNED) if on_cuda else _ALIGNED
            buffers.append(buffer)
            layouts.append((operand.dtype, operand.shape, strides, aligned))  # type: ignore[arg-type]
    count = len(inputs)
    problem = _problem(program, operator, axes, *layouts)
    args = problem, tuple(buffers[:count]), tuple(buffers[count:])
    return _strategies(on_cuda), args if on_cuda else (*args, team())


def run(
    program: Program,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    axes: Shape | None,
    stream: Any = 0,
    operator: Any = None,
) -> None:
    """Run a row program, tuned, on arrays as `Call.inputs` gives them: all host or all device.

    `inputs` broadcast against each other. One that is a NumPy scalar is passed by value, so
    changing it compiles nothing. `axes` are the non-negative axes, of the broadcast shape, that
    make a row; None suits a purely elementwise program. An output has the broadcast shape, or one
    element for each row, with `axes` of size one or left out. Outputs may be strided, but must not
    overlap inputs or each other. `operator` is the jitted function that the combiner "operator"
    stands for.
    """
    if any(output.size for output in outputs):
        tuned, args = prepare(program, inputs, outputs, axes, operator)
        if stream:
            tuned(*args, stream=stream)
        else:
            tuned(*args)
