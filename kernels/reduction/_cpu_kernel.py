"""The CPU kernel. A thread takes whole rows, or strips of neighbouring rows, one after another."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numba import njit

import nbtune

from .._codegen import Integer, statement
from .._codegen.internals import TargetContext
from .._codegen.values import spread
from .._expr import boundary_dtype, evaluate
from .._simd import (
    CACHE_LINE,
    PointerValue,
    Value,
    first_lanes,
    gather,
    load,
    loop,
    minimum,
    parallel_for,
    prefetch,
    scratch,
    store,
    when,
)
from ._problem import Stage
from ._schedule import RowSpec
from ._skeleton import Cursor, Skeleton, State, advance, divide, divide_up, locate

Array = np.ndarray


class CpuTiling(NamedTuple):
    """The main loop works on `vectors` registers of `lanes`, and takes `steps` to a batch.

    If the lanes run across rows, a strip holds at most `strip` rows.
    """

    lanes: int
    vectors: int
    steps: int
    strip: int = 0

    @property
    def batch(self) -> int:
        """How many of a row's elements are combined before they join the row's total."""
        return self.steps if self.strip else self.steps * self.vectors * self.lanes


class _CpuRows(Skeleton):
    """Rows are cut into batches, which never straddle two runs of the fastest reduced axis."""

    stashes = True

    def share(self, part: Value, first: Value, last: Value, width: Value) -> None:
        """Process one part of each of a range of rows, or of strips of `width` rows."""
        self.tiling: CpuTiling = self.spec.tiling
        self.per_run = count = divide_up(self.reduced[-1].size, self.tiling.batch)
        for axis in self.reduced[:-1]:
            count = count * axis.size
        self.batches = part * self.span, minimum(count, (part + 1) * self.span)
        origin = advance(self.operands, self.parts, part)
        loop(first, last, lambda number, _: self.unit(origin, number, width), unroll=False)

    def unit(self, origin: Cursor, number: Value, width: Value) -> None:
        raise NotImplementedError

    def batch(self, row: Cursor, number: Value) -> tuple[Cursor, Value, Value]:
        """Where a batch starts, its first element's position in the row, and its length."""
        run, before = self.reduced[-1], 0 * number
        if len(self.reduced) > 1:
            outer, number = divide(number, self.per_run)
            row, before = locate(row, self.reduced[:-1], outer), outer * run.size
        start = number * self.tiling.batch
        count = minimum(run.size - start, self.tiling.batch)
        return advance(row, run, start), before + start, count

    def cover(
        self, count: Value, body: Callable[..., Any], state: Any = (), narrow: Any = None
    ) -> Any:
        """`state = body(state, offset, lanes, live)` over `count` elements, widest vectors first.

        `narrow` turns the state of the wide vectors into that of the single ones at the end.
        """
        lanes, vectors = self.tiling.lanes, self.tiling.vectors
        steps, wide = divide(count, lanes * vectors)[0], lanes * vectors
        state = loop(0, steps, lambda i, s: body(s, i * wide, wide, None), state, unroll=False)

        def ragged(i: Value, state: Any) -> Any:
            self.is_whole = count - i * lanes >= lanes
            return body(state, i * lanes, lanes, first_lanes(count - i * lanes, lanes))

        last = divide_up(count, lanes)
        return loop(steps * vectors, last, ragged, narrow(state) if narrow else state, unroll=False)

    def load(
        self, source: PointerValue, stride: Integer, lanes: int | None, live: Value | None
    ) -> Value:
        if lanes is None or (isinstance(stride, int) and not stride):
            return source[0]
        if isinstance(stride, int):
            return load(source, 0, lanes, live)
        return gather(source, 0, stride, lanes, live)

    def store(
        self, target: PointerValue, stride: Integer, value: Value, live: Value | None
    ) -> None:
        if value.lanes is None:
            target[0] = value
        elif not isinstance(stride, int):
            _scatter(target, stride, value, live)
        elif live is None:
            store(target, 0, value)
        else:  # A masked store takes a dozen cycles on AMD's processors.
            with when(self.is_whole):
                store(target, 0, value)
            with when(~self.is_whole):
                store(target, 0, value, live)


class _Along(_CpuRows):
    """The lanes run along a row, and its state stays in registers."""

    def unit(self, origin: Cursor, number: Value, width: Value) -> None:
        self.run(locate(origin, self.kept, number), None, None, None)

    def sweep(self, stage: Stage, fixed: list[Value], row: Cursor) -> State:
        totals, plain = self.accumulator(stage, total=True), self.accumulator(stage)
        narrow = self.tiling.lanes

        def add_batch(number: Value, total: State) -> State:
            start, position, count = self.batch(row, number)

            def add(state: State, offset: Value, lanes: int, live: Value | None) -> State:
                at = advance(start, self.reduced[-1], offset)
                if live is None:
                    self._prefetch(stage, at, lanes)
                loaded = self.fetch(stage.loads, at, lanes, live)
                terms = self.visit(stage, fixed, loaded, at, position + offset, lanes, live)
                return plain.combine(state, terms, ordered=True)

            blank = plain.identity(narrow * self.tiling.vectors)
            terms = self.cover(count, add, blank, lambda state: plain.fold(state, narrow))
            return totals.combine(total, totals.lift(terms), ordered=True)

        total = loop(*self.batches, add_batch, totals.identity(narrow), unroll=False)
        return totals.settle(totals.fold(total, None))

    def _prefetch(self, stage: Stage, at: Cursor, lanes: int) -> None:
        """Later stages work from the cache, and would leave the memory bus idle.

        The first that writes asks for the next row's inputs, and the one before it for this row's
        outputs. Both in one stage would wait for each other, which costs a layer norm up to 30%.
        """
        first, *later = self.stages.passes
        writer = next((n for n, each in enumerate(later) if each.stores), len(later) - 1)
        if later and stage is later[writer]:
            at, numbers = advance(at, self.kept[-1], 1), first.loads
        elif writer > 0 and stage is later[writer - 1]:
            numbers = later[writer].stores
        else:
            return
        for number in numbers:
            if isinstance(self.lane_strides[number], int) and self.lane_strides[number]:
                for offset in range(0, lanes, CACHE_LINE // at[number].bits.itemsize):
                    prefetch(at[number], offset)


class _Across(_CpuRows):
    """The lanes run across the rows of a strip, whose states wait in scratch memory.

    Each batch crosses the whole strip before the next begins, so memory is read in a few long
    streams. Following one vector of rows to their ends would touch a new page at every step.
    """

    def unit(self, origin: Cursor, number: Value, width: Value) -> None:
        *outer, columns = self.kept
        if outer:
            above, number = divide(number, divide_up(columns.size, width))
            origin = locate(origin, outer, above)
        self.strip = advance(origin, columns, number * width)
        self.width = minimum(columns.size - number * width, width)
        self.results: list[PointerValue] = []
        for stage in self.stages.passes:
            self._stage(stage)
        if self.stages.writes:
            self.cover(self.width, self._conclude)

    def _known(self, offset: Value, lanes: int, live: Value | None) -> State:
        at = advance(self.strip, self.kept[-1], offset)
        return self.fetch(self.stages.reads, at, lanes, live) + _read(self.results, offset, lanes)

    def _conclude(self, _: object, offset: Value, lanes: int, live: Value | None) -> None:
        at = advance(self.strip, self.kept[-1], offset)
        self.conclude(self._known(offset, lanes, live), at, lanes, live)

    def _stage(self, stage: Stage) -> None:
        totals, plain = self.accumulator(stage, total=True), self.accumulator(stage)
        size, narrow = self.tiling.strip, self.tiling.lanes
        prepared = [scratch(size, boundary_dtype(name)) for name in stage.prepare.output_dtypes]
        states = [scratch(size, value.dtype) for value in totals.identity(None)]

        def begin(i: Value, _: object) -> None:
            offset = i * narrow
            known = self._known(offset, narrow, first_lanes(self.width - offset, narrow))
            fixed = [spread(value, narrow) for value in evaluate(stage.prepare, known)]
            _write([*prepared, *states], offset, [*fixed, *totals.identity(narrow)])

        def add_batch(number: Value, _: object) -> None:
            start, position, count = self.batch(self.strip, number)

            def add_vector(_: object, offset: Value, lanes: int, live: Value | None) -> None:
                fixed, top = _read(prepared, offset, lanes), advance(start, self.kept[-1], offset)

                def add(i: Value, state: State) -> State:
                    at = advance(top, self.reduced[-1], i)
                    loaded = self.fetch(stage.loads, at, lanes, live)
                    terms = self.visit(stage, fixed, loaded, at, position + i, lanes, live)
                    return plain.combine(state, terms, ordered=True)

                terms = totals.lift(loop(0, count, add, plain.identity(lanes), unroll=False))
                total = totals.combine(_read(states, offset, lanes), terms, ordered=True)
                _write(states, offset, total)

            self.cover(self.width, add_vector)

        def end(i: Value, _: object) -> None:
            terms = totals.settle(_read(states, i * narrow, narrow))
            _write(results, i * narrow, [terms[number] for number in stage.results])

        vectors, blank = divide_up(self.width, narrow), plain.identity(None)
        results = [scratch(size, blank[number].dtype) for number in stage.results]
        loop(0, vectors, begin, unroll=False)
        loop(*self.batches, add_batch, unroll=False)
        loop(0, vectors, end, unroll=False)
        self.results += results


def _read(rooms: Sequence[PointerValue], offset: Value, lanes: int) -> State:
    return [load(room, offset, lanes) for room in rooms]


def _write(rooms: Sequence[PointerValue], offset: Value, values: State) -> None:
    for room, value in zip(rooms, values, strict=True):
        store(room, offset, value)


def _scatter(target: PointerValue, stride: Value, value: Value, live: Value | None) -> None:
    lanes = value.lanes or 1
    held, wanted = scratch(lanes, target.dtype), scratch(lanes, np.bool_)
    store(held, 0, value)
    store(wanted, 0, first_lanes(lanes, lanes) if live is None else live)

    def write(lane: Value, _: object) -> None:
        with when(wanted[lane]):
            target[lane * stride] = held[lane]

    loop(0, lanes, write)


@statement
def _process(
    context: TargetContext, spec: RowSpec, operands: Cursor, numbers: PointerValue, index: Value
) -> None:
    given = map(numbers.__getitem__, itertools.count())
    units, shares, _, width = itertools.islice(given, 4)
    part, share = divide(index, shares)
    first, last = (divide(units * number, shares)[0] for number in (share, share + 1))
    (_Across if spec.across else _Along)(context, spec, operands, given).share(
        part, first, last, width
    )


@nbtune.specialize
@njit(nogil=True, error_model="numpy")
def kernel(
    team: Array, operands: tuple[Array, ...], numbers: Array, SPEC: nbtune.constexpr
) -> None:
    """Run a spec on the team's threads.

    `numbers` holds how many rows or strips there are, into how many shares they are dealt, into how
    many parts each is cut, and a strip's width. The spec's own numbers follow.
    """

    def task(index: int, thread: int, operands: tuple[Array, ...], numbers: Array) -> None:
        _process(SPEC, operands, numbers, index)

    parallel_for(team, numbers[1] * numbers[2], task, (operands, numbers))
