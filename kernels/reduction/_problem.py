"""A row program, cut into stages and laid over arrays whose axes are sorted and merged.

A row program is an elementwise program that also reduces. A reduction's result is the same all
along the row, and may be used by later elementwise work. A stage is one pass over the row, which
uses the results of those before: a sum has one, and a softmax three.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from .._expr import PRODUCT_PARTS, REDUCTIONS, Expr, Program, constant, dtype_of, is_float, variable
from .._sizes import powers_of_four, size_class

EXTREMES = {"argmax": "maximum", "argmin": "minimum"}
COMPLEX_PRODUCT = "complex_multiply"

# Operations that cost more than storing their result and loading it again.
COSTLY = frozenset({"exp", "log", "tanh", "erf", "power", "sin", "cos", "expm1", "log1p"})

# The upper ends of the classes of sizes. Rows matter only until there are enough to fill a device.
_LENGTHS = (*powers_of_four(4, 1 << 16), 1 << 20)
_ROWS = powers_of_four(1, 1024)
_GROUPS_OF_COLUMNS = (1, 4, 32)


class Reduction(NamedTuple):
    """`op` is a combiner, or works on two values.

    "argmax" and "argmin" keep a value and its index, and `COMPLEX_PRODUCT` a number's two parts.
    """

    op: str
    dtypes: tuple[str, ...]
    identity: tuple[float, ...]

    @property
    def is_float_sum(self) -> bool:
        return self.op == "add" and self.dtypes[0].startswith("float")


class Stage(NamedTuple):
    """One pass. "Known" values are the inputs that are constant along the row, then the results.

    `prepare` runs once a row, from the known values. `element` takes the operands in `loads`, the
    element's position in each dtype of `positions`, and what `prepare` gave. It gives the terms of
    the `reductions`, then the values for the operands in `stores`. `results` picks from the
    reductions' final terms those that become known.
    """

    prepare: Program
    element: Program
    loads: tuple[int, ...]
    positions: tuple[str, ...]
    reductions: tuple[Reduction, ...]
    stores: tuple[int, ...]
    results: tuple[int, ...]


class Stages(NamedTuple):
    """Operands are numbered inputs first. `conclude` gives `writes` from the known values."""

    reads: tuple[int, ...]
    passes: tuple[Stage, ...]
    conclude: Program
    writes: tuple[int, ...]


def worst(combiner: str, dtype: str) -> float:
    """The identity of "maximum" or "minimum"."""
    if is_float(dtype):
        return -math.inf if combiner == "maximum" else math.inf
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return low if combiner == "maximum" else high


class RowGraph:
    """A row program as expressions, given which of its operands vary along the row."""

    def __init__(self, program: Program, varying: tuple[bool, ...]) -> None:
        self.inputs = [variable(dtype) for dtype in program.inputs]
        self.values = program.values(*self.inputs)
        self.outputs = {
            len(self.inputs) + i: self.values[number] for i, number in enumerate(program.outputs)
        }
        self._varies = {id(x) for x, varies in zip(self.inputs, varying, strict=False) if varies}
        depth: dict[int, int] = {}
        self.rounds: list[list[Expr]] = []  # the reductions of each stage
        for value in self.values:
            depth[id(value)] = max((depth[id(arg)] for arg in value.args), default=0)
            if value.op in REDUCTIONS:
                if depth[id(value)] == len(self.rounds):
                    self.rounds.append([])
                self.rounds[depth[id(value)]].append(value)
                depth[id(value)] += 1
            elif value.op == "position" or any(map(self.varies, value.args)):
                self._varies.add(id(value))
        self.full = {i: value for i, value in self.outputs.items() if varying[i]}
        self.single = {i: value for i, value in self.outputs.items() if not varying[i]}
        if any(map(self.varies, self.single.values())):
            raise ValueError("an output with one element per row must be reduced over the row")

    def varies(self, value: Expr) -> bool:
        return id(value) in self._varies

    def cone(self, roots: Iterable[Expr], stops: Iterable[Expr] = ()) -> list[Expr]:
        """The values that computing `roots` touches for each element, in the program's order."""
        needed, ends = set(map(id, roots)), set(map(id, stops))
        for value in reversed(self.values):
            if id(value) in needed and id(value) not in ends and self.varies(value):
                needed.update(map(id, value.args))
        return [value for value in self.values if id(value) in needed]


def _reductions(nodes: list[Expr]) -> tuple[list[Reduction], list[Expr], list[int]]:
    """A stage's reductions, their terms, and which final term each node's result is."""
    reductions: list[Reduction] = []
    terms: list[Expr] = []
    found: dict[object, int] = {}
    for node in sorted(nodes, key=lambda node: node.op == "reduce"):
        x, second = node.args
        if node.op in PRODUCT_PARTS:
            first = found.setdefault((COMPLEX_PRODUCT, id(x), id(second)), len(terms))
            if first == len(terms):
                reductions.append(Reduction(COMPLEX_PRODUCT, (x.dtype, x.dtype), (1.0, 0.0)))
                terms += [x, second]
            found[id(node)] = first + PRODUCT_PARTS.index(node.op)
            continue
        if node.op in EXTREMES:
            start = worst(EXTREMES[node.op], x.dtype)
            reductions.append(Reduction(node.op, (x.dtype, node.dtype), (start, 0)))
            # The extreme itself comes with its index.
            found[EXTREMES[node.op], id(x), constant(start, x.dtype).detail] = len(terms)
            terms += [x, second]
        elif second.op != "constant":
            raise ValueError("the identity of a reduction must be a constant")
        elif (twin := found.get((node.detail, id(x), second.detail))) is not None:
            found[id(node)] = twin
            continue
        else:
            start = float(second.detail) if is_float(x.dtype) else int(second.detail)
            reductions.append(Reduction(node.detail, (x.dtype,), (start,)))
            terms.append(x)
        found[id(node)] = len(terms) - 1
    return reductions, terms, [found[id(node)] for node in nodes]


def _stashes(graph: RowGraph) -> dict[int, Expr]:
    """Costly values of the last reductions that the outputs need again, by an output to wait in."""
    if not graph.rounds:
        return {}
    earlier = {id(value) for value in graph.cone(node.args[0] for node in graph.rounds[-1])}
    stashes: dict[int, Expr] = {}
    for value in reversed(graph.values):
        if value.op in COSTLY and graph.varies(value) and id(value) in earlier:
            needed = any(v is value for v in graph.cone(graph.full.values(), stashes.values()))
            free = [i for i, v in graph.full.items() if v.dtype == value.dtype and i not in stashes]
            if needed and free:
                stashes[free[0]] = value
    return stashes


@lru_cache(maxsize=1024)
def stages_of(program: Program, varying: tuple[bool, ...], stash: bool = False) -> Stages:
    """With `stash`, the outputs' memory saves computing an exponential twice."""
    graph = RowGraph(program, varying)
    reads = [i for i, value in enumerate(graph.inputs) if not graph.varies(value)]
    known = [graph.inputs[i] for i in reads]
    sources = {i: value for i, value in enumerate(graph.inputs) if graph.varies(value)}
    stashes = _stashes(graph) if stash else {}
    passes = []
    for count, nodes in enumerate([*graph.rounds, []] if graph.full else graph.rounds, 1):
        stores = graph.full if not nodes else stashes if count == len(graph.rounds) else {}
        reductions, terms, results = _reductions(nodes)
        wanted = [*terms, *stores.values()]
        touched = graph.cone(wanted, sources.values())
        loads = [i for i, source in sources.items() if any(v is source for v in touched)]
        positions = [value for value in touched if value.op == "position"]
        fixed = [v for v in touched if not graph.varies(v) and v.op != "constant"]
        stage = Stage(
            Program.of(known, fixed),
            Program.of([*(sources[i] for i in loads), *positions, *fixed], wanted),
            tuple(loads),
            tuple(value.dtype for value in positions),
            tuple(reductions),
            tuple(stores),
            tuple(results),
        )
        passes.append(stage)
        known += nodes
        sources |= stores
    conclude = Program.of(known, list(graph.single.values()))
    return Stages(tuple(reads), tuple(passes), conclude, tuple(graph.single))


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
        """What the best config depends on, with each size as its class."""
        rows = f"{size_class(self.rows, _ROWS)} rows"
        if self.columnar:
            columns = self.kept[-1].size
            groups = size_class(self.rows // columns, _GROUPS_OF_COLUMNS)
            rows = f"{groups} times {size_class(columns, _LENGTHS)} columns"
        lanes = (self.kept if self.columnar else self.reduced)[-1]
        access = "".join("01s"[min(stride, 2)] for stride in lanes.strides)
        names = [each.op for stage in self.stages.passes for each in stage.reductions]
        return (
            f"{'+'.join(names) or 'elementwise'}#{self.program.digest[:8]} {rows} "
            f"of {size_class(self.length, _LENGTHS)} strides={access}"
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
