"""What the CPU and CUDA kernels share: finding a row, and taking it through the stages.

This is staged code. It runs while a kernel compiles, and its `Value`s leave instructions behind.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from .._codegen import Pointer, Value, cast, iota
from .._codegen.internals import from_dtype
from .._codegen.staging import unwrap, wrap
from .._codegen.values import builder, emitting, spread
from .._expr import evaluate
from .._expr.functions import each_lane
from ._accumulators import Accumulator, State
from ._problem import JointAxis
from ._schedule import RowSpec
from ._stages import Stage, stages_of

# For each operand, a Pointer to its current element, or the Value of a scalar.
Cursor = list[Any]


def statement(function: Callable[..., None]) -> Any:
    """Like `staged`, for a function that returns nothing and takes Numba's context first.

    It is emitted once, where `staged` emits a draft to learn the result's type.
    """

    @intrinsic
    def call(typing_context: Any, *arguments: Any) -> Any:
        packed = types.StarArgTuple.from_types(arguments)

        def lower(context: Any, into: Any, signature: Any, values: Any) -> Any:
            with emitting(into):
                function(context, *unwrap(context, packed, values[0]))
            return context.get_dummy_value()

        return types.none(packed), lower

    return call


def divide(number: Value, divisor: Value | int) -> tuple[Value, Value]:
    """Quotient and remainder of non-negative integers, which is quicker than of signed ones."""
    unsigned = f"u{number.dtype.itemsize}"
    quotient = cast(cast(number, unsigned) // cast(divisor, unsigned), number.dtype)
    return quotient, number - quotient * divisor


def divide_up(number: Value, divisor: Value | int) -> Value:
    return divide(number + (divisor - 1), divisor)[0]


def advance(cursor: Cursor, axis: JointAxis, count: Any) -> Cursor:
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

    def __init__(self, context: Any, spec: RowSpec, operands: Cursor, numbers: Iterable[Value]):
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

    def load(self, source: Pointer, stride: Any, lanes: int, live: Any) -> Value:
        """`lanes` elements that are `stride` apart. Where `live` is false, memory is left alone."""
        raise NotImplementedError

    def store(self, target: Pointer, stride: Any, value: Value, live: Any) -> None:
        raise NotImplementedError

    def sweep(self, stage: Stage, fixed: list[Value], row: Cursor) -> State:
        """`visit` every element of the row's part, and return the reductions' final terms."""
        raise NotImplementedError

    def run(self, row: Cursor, lanes: int | None, live: Any, writes: Any) -> None:
        """All the stages for the `lanes` rows at `row`. Results are stored where `writes` holds."""
        known = self.fetch(self.stages.reads, row, lanes, live)
        for stage in self.stages.passes:
            terms = self.sweep(stage, evaluate(stage.prepare, known), row)
            known += [terms[number] for number in stage.results]
        self.conclude(known, row, lanes, writes)

    def conclude(self, known: State, row: Cursor, lanes: int | None, writes: Any) -> None:
        """Store the outputs that have one element for each row."""
        results = evaluate(self.stages.conclude, known)
        for number, value in zip(self.stages.writes, results, strict=True):
            self.store(row[number], self.lane_strides[number], spread(value, lanes), writes)

    def fetch(self, numbers: Sequence[int], at: Cursor, lanes: int | None, live: Any) -> State:
        """Some of the operands' elements at a cursor."""
        return [
            self.load(at[number], self.lane_strides[number], lanes, live)  # type: ignore[arg-type]
            if isinstance(at[number], Pointer)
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
        live: Any,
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
