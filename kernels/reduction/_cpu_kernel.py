"""The CPU kernel. A thread takes whole rows, or strips of neighbouring rows, one after another."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numba import njit

import nbtune
from kernels._cpu import (
    Pointer,
    Value,
    first_lanes,
    gather,
    load,
    loop,
    minimum,
    parallel_for,
    store,
    when,
)
from kernels._cpu.memory import stack
from kernels.reduction._accumulators import State
from kernels.reduction._skeleton import Cursor, Skeleton, advance, divide, locate, statement
from kernels.reduction._stages import Stage

Array = Any


class Tiling(NamedTuple):
    """The main loop works on `vectors` registers of `lanes`, and takes `steps` to a batch."""

    lanes: int
    vectors: int
    steps: int

    def batch(self, across: bool) -> int:
        """How many of a row's elements are combined before they join the row's total."""
        return self.steps if across else self.steps * self.vectors * self.lanes


class _Cpu(Skeleton):
    """Rows are cut into batches, which never straddle two runs of the fastest reduced axis."""

    stashes = True

    def units(self, part: Value, first: Value, last: Value) -> None:
        """Process one part of each of a range of rows or strips."""
        self.tiling: Tiling = self.plan.tiling
        self.batch = self.tiling.batch(self.plan.across)
        self.per_run = count = (self.reduced[-1].size + (self.batch - 1)) // self.batch
        for axis in self.reduced[:-1]:
            count = count * axis.size
        self.batches = part * self.span, minimum(count, (part + 1) * self.span)
        origin = advance(self.operands, self.parts, part)
        process = self._strip if self.plan.across else self._row
        loop(first, last, lambda unit, _: process(origin, unit))

    def _row(self, origin: Cursor, row: Value) -> None:
        self.run(locate(origin, self.kept, row), None, None, None)

    def _strip(self, origin: Cursor, strip: Value) -> None:
        columns, narrow = self.kept[-1], self.tiling.lanes
        wide = narrow * self.tiling.vectors
        if len(self.kept) > 1:
            outer, strip = divide(strip, (columns.size + (wide - 1)) // wide)
            origin = locate(origin, self.kept[:-1], outer)
        at, left = advance(origin, columns, strip * wide), columns.size - strip * wide

        def process(at: Cursor, lanes: int, live: Value | None) -> None:
            self.lanes, self.live = lanes, live
            self.run(at, lanes, live, live)

        def ragged(number: Value, _: Any) -> None:
            done = number * narrow
            process(advance(at, columns, done), narrow, first_lanes(left - done, narrow))

        with when(left >= wide):
            process(at, wide, None)
        with when(left < wide):
            loop(0, (left + (narrow - 1)) // narrow, ragged)

    def sweep(self, stage: Stage, fixed: list[Value], row: Cursor) -> State:
        totals, run = self.accumulator(stage, total=True), self.reduced[-1]
        lanes = self.lanes if self.plan.across else self.tiling.lanes

        def add_batch(number: Value, total: State) -> State:
            at, before = row, 0 * number
            if len(self.reduced) > 1:
                outer, number = divide(number, self.per_run)
                at, before = locate(row, self.reduced[:-1], outer), outer * run.size
            start = number * self.batch
            count = minimum(run.size - start, self.batch)
            terms = self._batch(stage, fixed, advance(at, run, start), before + start, count)
            return totals.combine(total, totals.lift(terms), ordered=True)

        total = loop(*self.batches, add_batch, totals.identity(lanes))
        return totals.settle(total if self.plan.across else totals.fold(total, None))

    def _batch(
        self, stage: Stage, fixed: list[Value], start: Cursor, position: Value, count: Value
    ) -> State:
        plain = self.accumulator(stage)

        def add(state: State, offset: Value, lanes: int, live: Value | None) -> State:
            at = advance(start, self.reduced[-1], offset)
            loaded = self.fetch(stage.loads, at, lanes, live)
            terms = self.visit(stage, fixed, loaded, at, position + offset, lanes, live)
            return plain.combine(state, terms, ordered=True)

        if self.plan.across:
            lanes, live = self.lanes, self.live
            return loop(0, count, lambda i, s: add(s, i, lanes, live), plain.identity(lanes))
        narrow = self.tiling.lanes
        wide = narrow * self.tiling.vectors
        steps = divide(count, wide)[0]
        state = loop(0, steps, lambda i, s: add(s, i * wide, wide, None), plain.identity(wide))

        def add_ragged(i: Value, state: State) -> State:
            return add(state, i * narrow, narrow, first_lanes(count - i * narrow, narrow))

        last = divide(count + (narrow - 1), narrow)[0]
        return loop(steps * self.tiling.vectors, last, add_ragged, plain.fold(state, narrow))

    def load(self, source: Pointer, stride: Any, lanes: int | None, live: Any) -> Value:
        if lanes is None or (isinstance(stride, int) and not stride):
            return source[0]
        if isinstance(stride, int):
            return load(source, 0, lanes, live)
        return gather(source, 0, stride, lanes, live)

    def store(self, target: Pointer, stride: Any, value: Value, live: Any) -> None:
        if value.lanes is None:
            target[0] = value
        elif isinstance(stride, int):
            store(target, 0, value, live)
        else:
            _scatter(target, stride, value, live)


def _scatter(target: Pointer, stride: Value, value: Value, live: Value | None) -> None:
    lanes = value.lanes or 1
    held, wanted = stack(lanes, target.dtype), stack(lanes, np.bool_)
    store(held, 0, value)
    store(wanted, 0, first_lanes(lanes, lanes) if live is None else live)

    def write(lane: Value, _: Any) -> None:
        with when(wanted[lane]):
            target[lane * stride] = held[lane]

    loop(0, lanes, write)


@statement
def _process(context: Any, plan: Any, operands: Any, numbers: Any, *share: Value) -> None:
    _Cpu(context, plan, operands, numbers).units(*share)


@nbtune.specialize
@njit(nogil=True, error_model="numpy")
def kernel(
    team: Array,
    operands: tuple[Array, ...],
    numbers: tuple[int, ...],
    grid: tuple[int, int, int],
    PLAN: nbtune.constexpr,
) -> None:
    """`grid` is the number of rows or strips, of shares that they are dealt into, and of parts."""

    def task(index: int, thread: int, operands: Any, numbers: Any, units: int, shares: int) -> None:
        part, share = index // shares, index % shares
        first, last = units * share // shares, units * (share + 1) // shares
        _process(PLAN, operands, numbers, part, first, last)

    parallel_for(team, grid[1] * grid[2], task, (operands, numbers, grid[0], grid[1]))
