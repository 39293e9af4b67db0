"""The CUDA kernel. A group shares a row: one thread, part of a warp, or several warps."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.core import types

import nbtune

from .._codegen import (
    Integer,
    PointerValue,
    Value,
    cast,
    each_lane,
    loop,
    minimum,
    pack,
    statement,
    when,
    where,
)
from .._codegen.internals import TargetContext
from .._codegen.values import as_value, builder, llvm_type
from ..primitives import shared, shuffle_xor
from ._problem import Stage
from ._schedule import RowSpec
from ._skeleton import Accumulator, Cursor, Skeleton, State, advance, divide, locate

WARP = 32
LARGEST_BLOCK = 512  # leaves each thread 128 registers
WIDEST_ACCESS = 16  # bytes
_LOADS_IN_FLIGHT = 4  # for a stage that only stores, so as to spare registers


class CudaTiling(NamedTuple):
    """A block is `block // (group * columns)` teams, of `group` threads for each of `columns`.

    Each thread loads `chunks` vectors of `lanes` before it uses any. If `resident`, that is all of
    the row, and later stages find it in registers. A `ragged` row ends in less than a vector.
    """

    lanes: int
    chunks: int
    group: int
    columns: int
    block: int
    resident: bool
    ragged: bool


class _Chunk(NamedTuple):
    at: Cursor
    position: Value
    lanes: int | None
    live: Value


def _only_if(condition: Value, compute: Callable[[], Value]) -> Value:
    """`compute()` where the condition holds, else zero. ptxas predicates a lone load."""
    emit, before = builder(), builder().block
    with when(condition):
        value, inside = compute(), emit.block
    merged = emit.phi(value.ir.type)
    merged.add_incoming(value.ir, inside)
    merged.add_incoming(value.ir.type(None), before)
    return value.like(merged)


def _words(at: PointerValue, lanes: int) -> tuple[ir.Value, np.dtype, int]:
    """A vector's address as LLVM should see it, its words' dtype, and their number.

    NVVM makes one instruction of up to four words, but not of sixteen bytes.
    """
    size = at.bits.itemsize * lanes
    word = at.bits if at.bits.itemsize >= 4 else np.dtype(f"u{min(size, 4)}")
    count = size // word.itemsize
    return builder().bitcast(at.ir, llvm_type(word, count).as_pointer()), word, count


def _load_vector(source: PointerValue, lanes: int, live: Value) -> Value:
    address, word, count = _words(source, lanes)
    align = min(word.itemsize * count, WIDEST_ACCESS)
    words = _only_if(live, lambda: Value(builder().load(address, align=align), word, count))
    if word != source.bits:
        shifts = range(0, 8 * word.itemsize, 8 * source.bits.itemsize)
        words = pack([cast(words[i] >> by, source.bits) for i in range(count) for by in shifts])
    return source.decode(words.ir, lanes)


def _store_vector(target: PointerValue, value: Value, lanes: int, live: Value) -> None:
    (address, word, count), stored = _words(target, lanes), target.encode(value)
    if word != target.bits:
        size, each = target.bits.itemsize, lanes // count
        fields = [
            cast(cast(stored[i], f"u{size}"), word) << 8 * size * (i % each) for i in range(lanes)
        ]
        stored = pack([sum(fields[i + 1 : i + each], fields[i]) for i in range(0, lanes, each)])
    with when(live):
        builder().store(stored.ir, address, align=min(word.itemsize * count, WIDEST_ACCESS))


def _read(source: PointerValue) -> Value:
    stored = builder().load(source.typed(), align=source.bits.itemsize)
    return source.decode(stored)


def _write(target: PointerValue, value: Value) -> None:
    builder().store(target.encode(value).ir, target.typed(), align=target.bits.itemsize)


class _CudaRows(Skeleton):
    """A row is a sequence of vectors, dealt to the group's threads in turn so that loads coalesce.

    When the lanes run across rows, a "vector" of the row is one element of each of several rows.
    """

    def block(self, block: Value, part: Value, thread: Value) -> None:
        self.tiling: CudaTiling = self.spec.tiling
        lanes, _, group, columns, size, *_ = self.tiling
        across, index = self.spec.across, self.span.dtype
        self.thread, self.lanes = thread, lanes if lanes > 1 else None
        self.member = cast(divide(thread, columns)[0] & (group - 1), index)
        team = cast(block, index) * (size // (group * columns)) + divide(thread, group * columns)[0]
        unit = team * columns + (thread & (columns - 1))

        *outer, fastest = self.kept
        count = units = divide(fastest.size, lanes)[0] if across else fastest.size
        for axis in outer:
            units = units * axis.size
        # Threads past the last row still meet the others at barriers and shuffles.
        self.active = unit < units
        row = advance(self.operands, self.parts, cast(part, index))
        if outer:
            above, unit = divide(unit, count)
            row = locate(row, outer, above)
        row = advance(row, fastest, unit * lanes if across else unit)

        self.per_run = vectors = divide(self.reduced[-1].size, 1 if across else lanes)[0]
        for axis in self.reduced[:-1]:
            vectors = vectors * axis.size
        self.first = cast(part, index) * self.span
        self.stop = where(self.active, minimum(vectors, self.first + self.span), 0)
        self.is_last = self.active & (cast(part, index) + 1 == self.parts.size)
        self.held: dict[tuple[int, int], Value] = {}
        self.run(row, self.lanes if across else None, self.active, self.active & (self.member == 0))

    def _tile(self, row: Cursor, first: Value) -> list[_Chunk]:
        """This thread's share of the group's next `chunks * group` vectors."""
        run, step = self.reduced[-1], 1 if self.spec.across else self.tiling.lanes
        first = first + self.member
        start, chunks = advance(row, run, first * step), []
        for offset in range(0, self.tiling.chunks * self.tiling.group, self.tiling.group):
            at = advance(start, run, offset * step)
            if len(self.reduced) > 1:
                outer, inner = divide(first + offset, self.per_run)
                at = advance(locate(row, self.reduced[:-1], outer), run, inner * step)
            position, live = (first + offset) * step, first + offset < self.stop
            chunks.append(_Chunk(at, position, self.lanes, live))
        return chunks

    def _ragged_end(self, row: Cursor) -> list[_Chunk]:
        run, chunks = self.reduced[-1], []
        for offset in range(0, (self.tiling.lanes - 1) * self.tiling.ragged, self.tiling.group):
            position = self.per_run * self.tiling.lanes + self.member + offset
            live = self.is_last & (position < run.size)
            chunks.append(_Chunk(advance(row, run, position), position, None, live))
        return chunks

    def _cover(self, stage: Stage, fixed: list[Value], chunks: list[_Chunk]) -> State:
        """Visit some chunks, with their loads issued together, and combine their terms."""
        plain, states = self.accumulator(stage), []
        held = self.held if self.tiling.resident else {}
        together = len(chunks) if stage.reductions else _LOADS_IN_FLIGHT
        for i, chunk in enumerate(chunks):
            for j in range(i, min(i + together, len(chunks))) if i % together == 0 else ():
                for number in stage.loads:
                    if (j, number) not in held:
                        at, _, lanes, live = chunks[j]
                        (held[j, number],) = self.fetch([number], at, lanes, live)
            terms = self.visit(stage, fixed, [held[i, number] for number in stage.loads], *chunk)
            if chunk.lanes and not self.spec.across:
                each = [[term[lane] for term in terms] for lane in range(chunk.lanes)]
                terms = plain.tree(each, ordered=True)
            states.append(terms)
        return plain.tree(states, ordered=True)

    def sweep(self, stage: Stage, fixed: list[Value], row: Cursor) -> State:
        totals, end = self.accumulator(stage, total=True), self._ragged_end(row)

        def add(total: State, chunks: list[_Chunk]) -> State:
            return totals.combine(total, totals.lift(self._cover(stage, fixed, chunks)), True)

        if self.tiling.resident:
            total = totals.lift(self._cover(stage, fixed, self._tile(row, self.first) + end))
        else:
            size = self.tiling.chunks * self.tiling.group
            total = loop(
                0,
                (self.stop - self.first + (size - 1)) // size,
                lambda i, t: add(t, self._tile(row, self.first + cast(i, self.span.dtype) * size)),
                totals.identity(self.lanes if self.spec.across else None),
            )
            total = add(total, end) if end else total
        return totals.settle(self._share(totals, total)) if stage.reductions else []

    def _share(self, totals: Accumulator, state: State) -> State:
        """Combine the group's states, and leave the result in every one of its threads."""
        group, columns = self.tiling.group, self.tiling.columns
        neighbours = min(group, WARP // columns)
        state = self._butterfly(totals, state, neighbours)
        if (warps := group // neighbours) == 1:
            return state
        warp, lane = divide(self.thread, WARP)
        member, column = divide(lane, columns)
        # Each stage has shared memory of its own, so that one barrier is enough.
        count = self.tiling.block // WARP * columns
        rooms = [[self._room(count, value) for _ in range(value.lanes or 1)] for value in state]
        with when(member == 0):
            for value, places in zip(state, rooms, strict=True):
                for i, place in enumerate(places):
                    _write(place + (warp * columns + column), value[i] if value.lanes else value)
        self.invoke(cuda.syncthreads)

        def of_warp(number: Value) -> State:
            index = ((warp & -warps) + number) * columns + column
            found = [[_read(place + index) for place in places] for places in rooms]
            return [pack(f) if v.lanes else f[0] for f, v in zip(found, state, strict=True)]

        readers = min(neighbours, warps)
        mine = [of_warp((member & (readers - 1)) + i) for i in range(0, warps, readers)]
        return self._butterfly(totals, totals.tree(mine), readers)

    def _room(self, count: int, like: Value) -> PointerValue:
        size = count * like.dtype.itemsize
        return PointerValue(self.invoke(shared, size, as_value(0, np.uint8)), like.dtype)

    def _butterfly(self, totals: Accumulator, state: State, members: int) -> State:
        for bit in range(members.bit_length() - 1):

            def swap(x: Value, distance: int = self.tiling.columns << bit) -> list[Value]:
                return [self.invoke(shuffle_xor, x, distance, dtype=x.dtype)]

            state = totals.combine(state, [each_lane(swap, value)[0] for value in state])
        return state

    def load(
        self, source: PointerValue, stride: Integer, lanes: int | None, live: Value | None
    ) -> Value:
        assert live is not None  # any thread may lie past the last row
        if lanes is None or (isinstance(stride, int) and not stride):
            return _only_if(live, lambda: _read(source))
        if isinstance(stride, int):
            return _load_vector(source, lanes, live)
        return _only_if(live, lambda: pack([_read(source + stride * i) for i in range(lanes)]))

    def store(
        self, target: PointerValue, stride: Integer, value: Value, live: Value | None
    ) -> None:
        assert live is not None  # any thread may lie past the last row
        if value.lanes and isinstance(stride, int):
            _store_vector(target, value, value.lanes, live)
            return
        with when(live):
            for i in range(value.lanes or 1):
                _write(target + stride * i, value[i] if value.lanes else value)


@statement
def _process(
    context: TargetContext, spec: RowSpec, operands: Cursor, numbers: Iterable[Value], *place: Value
) -> None:
    _CudaRows(context, spec, operands, numbers).block(*place)


@nbtune.specialize
@cuda.jit(launch_bounds=LARGEST_BLOCK)
def kernel(
    operands: tuple[types.Array, ...], numbers: tuple[int, ...], SPEC: nbtune.constexpr
) -> None:
    """Blocks are numbered by their rows in x, and by their part of those rows in y."""
    _process(SPEC, operands, numbers, cuda.blockIdx.x, cuda.blockIdx.y, cuda.threadIdx.x)
