"""A row program over arrays of known layouts, with their axes sorted and merged."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from .._expr import Program, dtype_of
from ._stages import Stages, stages_of

Shape = tuple[int, ...]


class RowOperand(NamedTuple):
    """One operand. Strides count elements. `alignment` is in bytes, and 0 for a scalar."""

    shape: Shape
    strides: Shape
    alignment: int


SCALAR = RowOperand((), (), 0)


class JointAxis(NamedTuple):
    """A size, and each operand's stride."""

    size: Any
    strides: tuple[Any, ...]


@dataclass(frozen=True, eq=False)
class RowProblem:
    """The `kept` axes number the rows, and the `reduced` axes run along them.

    Each has at least one axis, the fastest last. Operands are the program's inputs, then its
    outputs; `lead` is the largest. If `merges`, the inputs are the partial results of longer rows.
    """

    program: Program
    operator: Any
    kept: tuple[JointAxis, ...]
    reduced: tuple[JointAxis, ...]
    alignments: tuple[int, ...]
    lead: int = 0
    merges: bool = False

    @cached_property
    def rows(self) -> int:
        return math.prod(axis.size for axis in self.kept)

    @cached_property
    def length(self) -> int:
        return math.prod(axis.size for axis in self.reduced)

    @cached_property
    def varying(self) -> tuple[bool, ...]:
        """Whether each operand changes along a row."""
        return tuple(map(any, zip(*(axis.strides for axis in self.reduced), strict=True)))

    @cached_property
    def stages(self) -> Stages:
        return stages_of(self.program, self.varying)

    @cached_property
    def itemsizes(self) -> tuple[int, ...]:
        names = (*self.program.inputs, *self.program.output_dtypes)
        return tuple(dtype_of(name).itemsize for name in names)

    @cached_property
    def columnar(self) -> bool:
        """Whether neighbouring rows are closer in memory than the elements of one row."""
        between, within = (axes[-1].strides[self.lead] for axes in (self.kept, self.reduced))
        return self.kept[-1].size > 1 and (self.length == 1 or 0 < between < within or not within)

    @cached_property
    def nbytes(self) -> int:
        """The least memory traffic that does the job."""
        axes = (*self.kept, *self.reduced)
        return sum(
            itemsize * math.prod(axis.size for axis in axes if axis.strides[i])
            for i, itemsize in enumerate(self.itemsizes)
        )

    @cached_property
    def key(self) -> str:
        """What the best config depends on. Sizes are rounded up to powers of two."""
        kept, reduced = (
            "x".join(str(power_of_two(axis.size)) for axis in axes)
            for axes in (self.kept, self.reduced)
        )
        lanes = (self.kept if self.columnar else self.reduced)[-1]
        access = "".join("01s"[min(stride, 2)] for stride in lanes.strides)
        names = [each.op for stage in self.stages.passes for each in stage.reductions]
        return (
            f"{'+'.join(names) or 'elementwise'}#{self.program.digest[:8]} {kept} "
            f"{'columns' if self.columnar else 'rows'} of {reduced} strides={access}"
        )


def power_of_two(size: int) -> int:
    """The least one that is no smaller than `size`."""
    return 1 << max(size - 1, 0).bit_length()


def _merged(axes: Sequence[JointAxis]) -> list[JointAxis]:
    """Join neighbouring axes wherever every operand steps evenly across both."""
    result: list[JointAxis] = []
    for size, strides in axes:
        if result and result[-1].strides == tuple(size * stride for stride in strides):
            size *= result.pop().size
        result.append(JointAxis(size, strides))
    return result


def describe(
    program: Program, operator: Any, layouts: tuple[RowOperand, ...], axes: Shape | None
) -> RowProblem:
    """The problem of reducing over `axes` of the operands' broadcast shape.

    For None, nothing is reduced, and the rows are whichever are best to run along.
    """
    rank = max(len(layout.shape) for layout in layouts)
    shapes = [(1,) * (rank - len(layout.shape)) + layout.shape for layout in layouts]
    steps = [(0,) * (rank - len(layout.shape)) + layout.strides for layout in layouts]
    every: list[JointAxis] = []
    for axis, sizes in enumerate(zip(*shapes, strict=True)):
        if len(set(sizes) - {1}) > 1:
            raise ValueError(f"shapes {[layout.shape for layout in layouts]} do not broadcast")
        strides = [0 if size == 1 else step[axis] for size, step in zip(sizes, steps, strict=True)]
        every.append(JointAxis(next((size for size in sizes if size != 1), 1), tuple(strides)))
    lead = max(range(len(layouts)), key=lambda i: math.prod(a.size for a in every if a.strides[i]))

    def arranged(numbers: Sequence[int], keep_order: bool = False) -> list[JointAxis]:
        chosen = [every[number] for number in numbers if every[number].size != 1]
        if not keep_order:
            chosen.sort(key=lambda axis: -(axis.strides[lead] or math.inf))
        return _merged(chosen)

    kept = arranged([axis for axis in range(rank) if axis not in (axes or ())])
    positional = any(step.op == "position" for step in program.steps)
    reduced = arranged(sorted(axes), positional) if axes is not None else kept[-1:]
    if axes is None:
        del kept[-1:]
    if not all(axis.size for axis in reduced):
        moves = map(any, zip(*(axis.strides for axis in reduced), strict=True))
        reduced = [JointAxis(0, tuple(map(int, moves)))]
    # An axis of one element stands in for none. Any stride suits it.
    point = JointAxis(1, tuple(int(layout != SCALAR) for layout in layouts))
    alignments = tuple(layout.alignment for layout in layouts)
    return RowProblem(
        program, operator, tuple(kept or [point]), tuple(reduced or [point]), alignments, lead
    )
