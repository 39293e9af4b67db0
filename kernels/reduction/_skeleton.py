"""What the CPU and CUDA kernels share: finding a row, running its stages, combining results.

This is staged code. It runs while a kernel compiles, and its `Value`s leave instructions behind.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numba.core import types

from .._codegen import (
    Integer,
    PointerValue,
    Value,
    bitcast,
    cast,
    each_lane,
    iota,
    lanes_from,
    on_cuda,
    where,
)
from .._codegen.internals import TargetContext, from_dtype
from .._codegen.staging import wrap
from .._codegen.values import as_value, builder, spread
from .._expr import OPERATIONS, OPERATOR, evaluate
from ._problem import COMPLEX_PRODUCT, EXTREMES, JointAxis, Reduction, Stage, stages_of
from ._schedule import RowSpec

State = list[Value]  # the partial results of one stage's reductions
Operator = Callable[[Value, Value], Value]


def _two_sum(a: State, b: State) -> State:
    """Add two (sum, error) pairs, keeping what the addition rounds away."""
    total = a[0] + b[0]
    taken = total - a[0]
    return [total, (a[1] + b[1]) + ((a[0] - (total - taken)) + (b[0] - taken))]


def _first_extreme(op: str, a: State, b: State, ordered: bool) -> State:
    """The better of two (value, index) pairs. A NaN beats any number, and ties go to the first."""
    no_better = b[0] <= a[0] if op == "argmax" else b[0] >= a[0]
    wins = ~no_better & (a[0] == a[0])
    if not ordered:
        ties = (a[0] == b[0]) | ((a[0] != a[0]) & (b[0] != b[0]))
        wins = wins | (ties & (b[1] < a[1]))
    return [where(wins, new, old) for new, old in zip(b, a, strict=True)]


def _extreme(op: str, a: Value, b: Value) -> Value:
    """The maximum or minimum of floats on the CPU, where any NaN will do for a NaN.

    A lane with all its bits set is a NaN. Setting them spares a blend, the slowest step.
    """
    better, bits = where(a > b if op == "maximum" else a < b, a, b), f"i{a.dtype.itemsize}"
    return bitcast(bitcast(better, bits) | -cast(a != a, bits), a.dtype)


class Accumulator:
    """Combines the states of all of one stage's reductions.

    If `compensated`, each float sum carries its rounding error as one more value. That error is
    rounded too, which shows in float32 after some 10**4 steps. A GPU's threads take far fewer, but
    the CPU's do not, so there such sums are kept in float64 instead.
    """

    def __init__(
        self, reductions: Sequence[Reduction], operator: Operator, compensated: bool = False
    ) -> None:
        self._reductions, self._operator = reductions, operator
        sums = [each.dtypes[0] if compensated and each.is_float_sum else "" for each in reductions]
        self._is_wide = [dtype == "float32" and not on_cuda() for dtype in sums]
        self._has_error = [bool(s) and not w for s, w in zip(sums, self._is_wide, strict=True)]

    def _split(self, state: State, errors: bool = True) -> Iterable[State]:
        values = iter(state)
        for reduction, has_error in zip(self._reductions, self._has_error, strict=True):
            yield [next(values) for _ in range(len(reduction.dtypes) + (errors and has_error))]

    def identity(self, lanes: int | None) -> State:
        starts = (zip(each.identity, each.dtypes, strict=True) for each in self._reductions)
        return self.lift([spread(as_value(*pair), lanes) for start in starts for pair in start])

    def lift(self, terms: State) -> State:
        """The state that stands for one uncompensated state."""
        state: State = []
        parts = self._split(terms, False)
        for part, has_error, is_wide in zip(parts, self._has_error, self._is_wide, strict=True):
            state += [cast(part[0], "float64")] if is_wide else part
            if has_error:  # Adding -0.0 changes nothing, so LLVM drops it.
                state.append(spread(as_value(-0.0, part[0].dtype), part[0].lanes))
        return state

    def settle(self, state: State) -> State:
        """The reverse of `lift`."""
        terms: State = []
        parts = self._split(state)
        for part, has_error, is_wide in zip(parts, self._has_error, self._is_wide, strict=True):
            if has_error:
                total, error = part  # The error of an infinite sum is NaN.
                part = [where(OPERATIONS["absolute"](error) < math.inf, total + error, total)]
            terms += [cast(part[0], "float32")] if is_wide else part
        return terms

    def combine(self, a: State, b: State, ordered: bool = False) -> State:
        """`ordered` promises that `a` comes earlier in the row, which makes argmax cheaper."""
        state: State = []
        for reduction, x, y in zip(self._reductions, self._split(a), self._split(b), strict=True):
            if reduction.op.startswith("arg"):
                state += _first_extreme(reduction.op, x, y, ordered)
            elif reduction.op == COMPLEX_PRODUCT:
                state += [x[0] * y[0] - x[1] * y[1], x[0] * y[1] + x[1] * y[0]]
            elif len(x) == 2:
                state += _two_sum(x, y)
            elif reduction.op in EXTREMES.values() and x[0].dtype.kind == "f" and not on_cuda():
                state.append(_extreme(reduction.op, x[0], y[0]))
            else:
                combine = self._operator if reduction.op == OPERATOR else OPERATIONS[reduction.op]
                state.append(combine(x[0], y[0]))
        return state

    def tree(self, states: Sequence[State], ordered: bool = False) -> State:
        """Combine neighbours pairwise."""
        if len(states) == 1:
            return states[0]
        left, right = states[: len(states) // 2], states[len(states) // 2 :]
        return self.combine(self.tree(left, ordered), self.tree(right, ordered), ordered)

    def fold(self, state: State, lanes: int | None) -> State:
        """Combine the halves of vectors until `lanes` remain; None gives scalars."""
        while state and (width := state[0].lanes or 1) > (lanes or 1):
            half = width // 2
            low, high = ([lanes_from(value, at, half) for value in state] for at in (0, half))
            state = self.combine(low, high)
        return [value[0] if value.lanes and not lanes else value for value in state]

    def masked(self, state: State, live: Value | None) -> State:
        """`state` where `live` holds, else the identity. None is live everywhere."""
        if live is None or not state:
            return state
        blank = self.identity(state[0].lanes)
        return [where(live, *pair) for pair in zip(state, blank, strict=True)]


# For each operand, a PointerValue to its current element, or the Value of a scalar.
Cursor = list[Any]


def divide(number: Value, divisor: Value | int) -> tuple[Value, Value]:
    """Quotient and remainder of non-negative integers, which is quicker than of signed ones."""
    unsigned = f"u{number.dtype.itemsize}"
    quotient = cast(cast(number, unsigned) // cast(divisor, unsigned), number.dtype)
    return quotient, number - quotient * divisor


def divide_up(number: Value, divisor: Value | int) -> Value:
    return divide(number + (divisor - 1), divisor)[0]


def advance(cursor: Cursor, axis: JointAxis, count: Integer) -> Cursor:
    """Move every operand `count` steps along an axis."""
    return [
        at if isinstance(stride, int) and not stride else at + stride * count
        for at, stride in zip(cursor, axis.strides, strict=True)
    ]


def locate(cursor: Cursor, axes: Sequence[JointAxis], index: Value) -> Cursor:
    """Move to the element that has a flat index among `axes`."""
    for axis in reversed(axes[1:]):
        index, rest = divide(index, axis.size)
        cursor = advance(cursor, axis, rest)
    return advance(cursor, axes[0], index) if axes else cursor


class Skeleton:
    """Emits the work on one row or, if the lanes run across rows, on one vector of rows.

    A back end says how memory is read and written, and how `sweep` covers a row.
    """

    stashes = False

    def __init__(
        self, context: TargetContext, spec: RowSpec, operands: Cursor, numbers: Iterable[Value]
    ):
        self.context, self.spec, self.operands = context, spec, list(operands)
        given = iter(numbers)
        self.parts, *axes = (
            JointAxis(next(given), tuple(next(given) if s is None else s for s in strides))
            for strides in spec.strides
        )
        self.span = next(given)
        self.kept, self.reduced = axes[: spec.kept], axes[spec.kept :]
        self.lane_strides = (self.kept if spec.across else self.reduced)[-1].strides
        reduced = zip(*spec.strides[1 + spec.kept :], strict=True)
        varying = tuple(any(stride != 0 for stride in strides) for strides in reduced)
        self.stages = stages_of(spec.program, varying, self.stashes)

    def load(self, source: PointerValue, stride: Integer, lanes: int, live: Value | None) -> Value:
        """`lanes` elements that are `stride` apart. Where `live` is false, memory is left alone."""
        raise NotImplementedError

    def store(
        self, target: PointerValue, stride: Integer, value: Value, live: Value | None
    ) -> None:
        raise NotImplementedError

    def sweep(self, stage: Stage, fixed: list[Value], row: Cursor) -> State:
        """`visit` every element of the row's part, and return the reductions' final terms."""
        raise NotImplementedError

    def run(self, row: Cursor, lanes: int | None, live: Value | None, writes: Value | None) -> None:
        """All the stages for the `lanes` rows at `row`. Results are stored where `writes` holds."""
        known = self.fetch(self.stages.reads, row, lanes, live)
        for stage in self.stages.passes:
            terms = self.sweep(stage, evaluate(stage.prepare, known), row)
            known += [terms[number] for number in stage.results]
        self.conclude(known, row, lanes, writes)

    def conclude(self, known: State, row: Cursor, lanes: int | None, writes: Value | None) -> None:
        """Store the outputs that have one element for each row."""
        results = evaluate(self.stages.conclude, known)
        for number, value in zip(self.stages.writes, results, strict=True):
            self.store(row[number], self.lane_strides[number], spread(value, lanes), writes)

    def fetch(
        self, numbers: Sequence[int], at: Cursor, lanes: int | None, live: Value | None
    ) -> State:
        """Some of the operands' elements at a cursor."""
        return [
            self.load(at[number], self.lane_strides[number], lanes, live)  # type: ignore[arg-type]
            if isinstance(at[number], PointerValue)
            else at[number]
            for number in numbers
        ]

    def visit(
        self,
        stage: Stage,
        fixed: list[Value],
        loaded: list[Value],
        at: Cursor,
        position: Value,
        lanes: int | None,
        live: Value | None,
    ) -> State:
        """Run a stage on the elements at a cursor: store its outputs, and return its terms."""
        positions = [cast(position, dtype) for dtype in stage.positions]
        if lanes and not self.spec.across:
            positions = [first + iota(lanes, first.dtype) for first in positions]
        values = [spread(v, lanes) for v in evaluate(stage.element, [*loaded, *positions, *fixed])]
        count = len(values) - len(stage.stores)
        for number, value in zip(stage.stores, values[count:], strict=True):
            self.store(at[number], self.lane_strides[number], value, live)
        return self.accumulator(stage).masked(values[:count], live)

    def accumulator(self, stage: Stage, total: bool = False) -> Accumulator:
        """What combines a stage's terms within a batch, or the batches into a `total`."""
        return Accumulator(stage.reductions, self._operate, total and self.spec.compensated)

    def _operate(self, a: Value, b: Value) -> Value:
        def scalar(x: Value, y: Value) -> list[Value]:
            return [self.invoke(self.spec.operator, x, y, dtype=x.dtype)]

        return each_lane(scalar, a, b)[0]

    def invoke(self, function: Any, *arguments: Any, dtype: np.dtype | None = None) -> Any:
        """Call a jitted function or an intrinsic. Integers arrive as literals.

        Returns the result as a Value of `dtype` if that is given, else as LLVM has it.
        """
        context, emit = self.context, builder()
        kinds, values = [], []
        for argument in arguments:
            kind, value = wrap(context, argument)
            kinds.append(types.literal(argument) if isinstance(argument, int) else kind)
            values.append(value)
        callee = context.typing_context.resolve_value_type(function)
        signature = context.typing_context.resolve_function_type(callee, tuple(kinds), {})
        values = [
            context.cast(emit, *each) for each in zip(values, kinds, signature.args, strict=False)
        ] + [context.get_dummy_value()] * (len(signature.args) - len(values))
        result = context.get_function(callee, signature)(emit, values)
        if dtype is None:
            return result
        return Value(context.cast(emit, result, signature.return_type, from_dtype(dtype)), dtype)
