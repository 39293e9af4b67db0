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

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import call
from typing import Any

import numpy as np

from .._expr import Program
from .._operands import alignment, bits
from .._operands.views import flattener
from .._simd import team
from ._problem import SCALAR, RowOperand, RowProblem, Shape, describe

Array = Any

_ALIGNED = 16  # bytes: all that CUDA's loads ask for. The CPU's ask for nothing.


def _layouts(program: Program, axes: Shape | None, operands: Sequence[Any]) -> list[RowOperand]:
    """Each operand's layout, with the outputs' missing axes put back."""
    names = tuple(dtype.name for dtype, *_ in operands)
    if names != (*program.inputs, *program.output_dtypes):
        raise TypeError(f"the program takes {program.inputs} to {program.output_dtypes}: {names}")
    count, layouts = len(program.inputs), []
    rank = max(len(operand[1]) for operand in operands if operand[1:])
    for number, (dtype, *layout) in enumerate(operands):
        if not layout:
            layouts.append(SCALAR)
            continue
        shape, steps = layout
        # An empty array's strides mean nothing, and are often zero.
        strides = tuple(step // dtype.itemsize if all(shape) else 1 for step in steps)
        if number >= count and len(shape) < rank:
            for axis in sorted(axes or ()):
                shape = (*shape[:axis], 1, *shape[axis:])
                strides = (*strides[:axis], 0, *strides[axis:])
        layouts.append(RowOperand(shape, strides, _ALIGNED))
    whole = np.broadcast_shapes(*(layout.shape for layout in layouts))
    single = tuple(1 if axis in (axes or ()) else size for axis, size in enumerate(whole))
    if any(layout.shape not in (whole, single) for layout in layouts[count:]):
        raise ValueError(f"each output must have the shape {whole} or {single}")
    return layouts


class Bound:
    """A row program, analysed once for operands of given dtypes, shapes and strides.

    Each operand is described by its dtype and, unless it is a scalar, its shape, its strides, and
    whether it is writable; that is None on the GPU.
    """

    def __init__(self, program: Program, operator: Any, axes: Shape | None, *operands: Any) -> None:
        self._cuda, self._count = operands[-1][3] is None, len(program.inputs)
        if self._cuda:
            from ._cuda import strategies
        else:
            from ._cpu import strategies
        self.strategies, self._shortcut = strategies, strategies.shortcut()
        layouts = _layouts(program, axes, [operand[:3] for operand in operands])
        self._is_empty = not any(all(layout.shape) for layout in layouts[self._count :])
        self._flatteners: list[Callable[[Array], Array]] = [
            flattener(self._cuda, *operand[:3]) if operand[1:] else bits for operand in operands
        ]

        @lru_cache(maxsize=64)
        def aligned_to(*alignments: int) -> RowProblem:
            pairs = zip(layouts, alignments, strict=True)
            return describe(
                program, operator, tuple(a._replace(alignment=b) for a, b in pairs), axes
            )

        self._aligned_to = aligned_to
        self._problem = aligned_to(*(layout.alignment for layout in layouts))

    def arguments(self, inputs: Sequence[Array], outputs: Sequence[Array]) -> tuple[Any, ...]:
        """What `strategies` is called with."""
        flat = tuple(map(call, self._flatteners, (*inputs, *outputs)))
        if not self._cuda:
            return self._problem, flat[: self._count], flat[self._count :], team()
        alignments = [0 if isinstance(a, np.generic) else min(alignment(a), _ALIGNED) for a in flat]
        return self._aligned_to(*alignments), flat[: self._count], flat[self._count :]

    def __call__(self, inputs: Sequence[Array], outputs: Sequence[Array], stream: Any = 0) -> None:
        if self._is_empty:
            return
        if self._cuda:
            self.strategies(*self.arguments(inputs, outputs), stream)
        else:
            self._shortcut(*self.arguments(inputs, outputs))


_bound = lru_cache(maxsize=4096)(Bound)


def bind(
    program: Program,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    axes: Shape | None,
    operator: Any = None,
) -> Bound:
    """What `run` calls. It serves any operands with these dtypes, shapes and strides."""
    operands = [
        (a.dtype, a.shape, a.strides, a.flags.writeable)
        if isinstance(a, np.ndarray)
        else (a.dtype,)
        if isinstance(a, np.generic)
        else (a.dtype, a.shape, a.strides, None)
        for a in (*inputs, *outputs)
    ]
    return _bound(program, operator, axes, *operands)


def prepare(
    program: Program,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    axes: Shape | None,
    operator: Any = None,
) -> tuple[Any, tuple[Any, ...]]:
    """The operation set that `run` would call, and its arguments."""
    bound = bind(program, inputs, outputs, axes, operator)
    return bound.strategies, bound.arguments(inputs, outputs)


def run(
    program: Program,
    inputs: Sequence[Array],
    outputs: Sequence[Array],
    axes: Shape | None,
    stream: Any = 0,
    operator: Any = None,
) -> Bound:
    """Run a row program, tuned, on arrays as `Call.inputs` gives them: all host or all device.

    `inputs` broadcast against each other. One that is a NumPy scalar is passed by value, so
    changing it compiles nothing. `axes` are the non-negative axes, of the broadcast shape, that
    make a row; None suits a purely elementwise program. An output has the broadcast shape, or one
    element for each row, with `axes` of size one or left out. Outputs may be strided, but must not
    overlap inputs or each other. `operator` is the jitted function that the combiner "operator"
    stands for. Returns what `bind` does.
    """
    bound = bind(program, inputs, outputs, axes, operator)
    bound(inputs, outputs, stream)
    return bound
