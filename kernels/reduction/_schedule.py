"""From a problem to the launches that solve it.

When there are too few rows to keep the machine busy, each row is cut into parts. Every stage then
becomes two problems for the same kernel: one reduces each part, and one merges the parts in order.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from .._codegen.staging import ConstantType
from .._expr import PRODUCT_PARTS, Expr, Program, complex_product, dtype_of, reduce, variable
from ._problem import EXTREMES, JointAxis, RowGraph, RowProblem, worst

SCRATCH_ALIGNMENT = 16
_PLAIN_BATCHES = 4  # A thread adds up to this many batches without tracking the rounding error.


@dataclass(frozen=True, eq=False)
class RowSpec:
    """Everything that a kernel is compiled for. Sizes are left out, so that shapes share code.

    `strides` has a row for the parts, for each of `kept` axes, and for each reduced axis: 0 or 1
    where an operand's stride is compiled in, else None. The SIMD lanes run `across` neighbouring
    rows, or else along one.
    """

    program: Program
    operator: Any
    strides: tuple[tuple[int | None, ...], ...]
    kept: int
    across: bool
    compensated: bool
    tiling: Any

    @property
    def _numba_type_(self) -> ConstantType:
        return ConstantType(self)


# Equal specs are one object, which a warm call hashes by its identity.
_spec_of = cache(RowSpec)


class Subproblem(NamedTuple):
    """A problem over some of the operands, which are followed by the scratch arrays.

    `parts` says into how many each row is cut, and how far apart the operands' parts lie.
    """

    problem: RowProblem
    operands: tuple[int, ...]
    parts: JointAxis


class RowLaunch(NamedTuple):
    """`numbers` are each axis's size and run-time strides, then the batches in one part."""

    spec: RowSpec
    operands: tuple[int, ...]
    numbers: Any
    grid: tuple[int, ...] = ()


ScratchSizes = tuple[tuple[int, np.dtype], ...]


def spec_for(
    task: Subproblem,
    tiling: Any,
    across: bool,
    batches: int,
    unaligned: frozenset[int] = frozenset(),
) -> tuple[RowSpec, list[int]]:
    """The spec and the sizes and strides to run it with. A thread adds up `batches` in a row.

    The operands in `unaligned` are read one element at a time.
    """
    problem = task.problem
    axes = (task.parts, *problem.kept, *problem.reduced)
    lane_axis = len(problem.kept) if across else len(axes) - 1
    strides, numbers = [], []
    for number, axis in enumerate(axes):
        row: list[int | None] = []
        for operand, stride in enumerate(axis.strides):
            outer = 0 < number <= len(problem.kept) and number != lane_axis
            is_zero = not stride and not (outer and problem.alignments[operand])
            is_unit = stride == 1 and number == lane_axis and operand not in unaligned
            row.append(0 if is_zero else 1 if is_unit else None)
        strides.append(tuple(row))
        numbers += [axis.size, *(s for s, f in zip(axis.strides, row, strict=True) if f is None)]
    is_long = batches > _PLAIN_BATCHES or task.parts.size > 1 or problem.merges
    compensated = is_long and has_float_sum(problem)
    spec = _spec_of(
        problem.program,
        problem.operator,
        tuple(strides),
        len(problem.kept),
        across,
        compensated,
        tiling,
    )
    return spec, numbers


def has_float_sum(problem: RowProblem) -> bool:
    return any(each.is_float_sum for stage in problem.stages.passes for each in stage.reductions)


def split(problem: RowProblem, parts: int, across: bool) -> tuple[list[Subproblem], ScratchSizes]:
    """The tasks that solve `problem` with each row in `parts`, and the scratch that they need."""
    count = len(problem.alignments)
    if parts == 1 or not any(stage.reductions for stage in problem.stages.passes):
        return [Subproblem(problem, tuple(range(count)), JointAxis(parts, (0,) * count))], ()
    splitter = _Splitter(problem, parts, across)
    return splitter.tasks(), tuple(splitter.scratch)


class _Input(NamedTuple):
    number: int
    value: Expr
    kept: tuple[int, ...]
    reduced: tuple[int, ...]
    part: int
    alignment: int


class _Splitter:
    def __init__(self, problem: RowProblem, parts: int, across: bool) -> None:
        self.problem, self.parts, self.across = problem, parts, across
        self.scratch: list[tuple[int, np.dtype]] = []

    def tasks(self) -> list[Subproblem]:
        graph = RowGraph(self.problem.program, self.problem.varying)
        inputs = [self._given(*pair) for pair in enumerate(graph.inputs)]
        outputs = [self._given(*pair) for pair in graph.outputs.items()]
        tasks = []
        for nodes in graph.rounds:
            partials, received, merged = [], [], []
            for node in nodes:
                terms = self._terms(node)
                slots = [variable(term.dtype) for term in terms]
                for term, slot in zip(terms, slots, strict=True):
                    partials.append(self._fresh(term, self.parts))
                    received.append(partials[-1]._replace(value=slot))
                args = [slots[0], node.args[1]] if node.op == "reduce" else slots
                merged.append(Expr(node.op, tuple(args), node.dtype, node.detail))
            tasks.append(self._task(inputs, partials))
            if nodes is graph.rounds[-1] and not graph.full:
                # The last merge does the rest of the program too.
                known = [operand for operand in inputs if not any(operand.reduced)]
                values = [operand.value for operand in known]
                rest = Program.of([*values, *nodes], [operand.value for operand in outputs])
                results = zip(outputs, rest(*values, *merged), strict=True)
                final = [operand._replace(value=value) for operand, value in results]
                return [*tasks, self._task([*received, *known], final, merges=True)]
            stored = [self._fresh(value, 1) for value in merged]
            tasks.append(self._task(received, stored, merges=True))
            inputs += [each._replace(value=node) for each, node in zip(stored, nodes, strict=True)]
        return [*tasks, self._task(inputs, outputs)]

    @staticmethod
    def _terms(node: Expr) -> list[Expr]:
        """What a part hands on: the reduction itself, with any other value that merging needs."""
        if node.op in PRODUCT_PARTS:
            return complex_product(*node.args)
        if node.op not in EXTREMES:
            return [node]
        x, combiner = node.args[0], EXTREMES[node.op]
        return [reduce(x, combiner, worst(combiner, x.dtype)), node]

    def _given(self, number: int, value: Expr) -> _Input:
        kept, reduced = (
            tuple(axis.strides[number] for axis in axes)
            for axes in (self.problem.kept, self.problem.reduced)
        )
        return _Input(number, value, kept, reduced, 0, self.problem.alignments[number])

    def _fresh(self, value: Expr, parts: int) -> _Input:
        """A scratch array with `parts` values for each row, in the order that the lanes run."""
        rows, sizes = self.problem.rows, [axis.size for axis in self.problem.kept]
        step, part = (1, rows) if self.across else (parts, 1)
        kept = tuple(step * math.prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
        number = len(self.problem.alignments) + len(self.scratch)
        self.scratch.append((rows * parts, dtype_of(value.dtype)))
        nowhere = (0,) * len(self.problem.reduced)
        return _Input(number, value, kept, nowhere, part if parts > 1 else 0, SCRATCH_ALIGNMENT)

    def _task(
        self, inputs: list[_Input], outputs: list[_Input], merges: bool = False
    ) -> Subproblem:
        program = Program.of([each.value for each in inputs], [each.value for each in outputs])
        numbers, _, kept, reduced, part, alignments = zip(*inputs, *outputs, strict=True)

        def axes(
            like: tuple[JointAxis, ...], strides: tuple[tuple[int, ...], ...]
        ) -> tuple[JointAxis, ...]:
            return tuple(map(JointAxis, (axis.size for axis in like), zip(*strides, strict=True)))

        whole, parts = self.problem, JointAxis(self.parts, part)
        along = (parts,) if merges else axes(whole.reduced, reduced)
        lead = numbers.index(whole.lead) if whole.lead in numbers and not merges else 0
        problem = RowProblem(
            program, whole.operator, axes(whole.kept, kept), along, alignments, lead, merges
        )
        return Subproblem(problem, numbers, JointAxis(1, (0,) * len(numbers)) if merges else parts)
