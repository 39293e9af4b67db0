"""Operations on vectors. All but the ones that move lanes take scalars too."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from .staging import staged
from .values import (
    BOOL,
    I32,
    Number,
    Value,
    as_value,
    builder,
    lanewise,
    llvm_type,
    permute,
    reinterpret,
    spread,
    unify,
)


@staged
def broadcast(value: Number, lanes: int, dtype: DTypeLike | None = None) -> Value:
    """A vector with `value` in every lane."""
    return spread(as_value(value, dtype), lanes)


@staged
def constant(numbers: Sequence[float], dtype: DTypeLike) -> Value:
    """A vector of compile-time numbers."""
    lanes = np.array(numbers, dtype)
    return Value(ir.Constant(llvm_type(lanes.dtype, len(lanes)), lanes.tolist()), dtype, len(lanes))


@staged
def iota(lanes: int, dtype: DTypeLike = np.int32) -> Value:
    """The vector 0, 1, 2, ..."""
    return constant(range(lanes), dtype)


@staged
def cast(value: Number, dtype: DTypeLike) -> Value:
    """Convert each lane, as `astype` does."""
    return as_value(value, dtype)


@staged
def bitcast(value: Value, dtype: DTypeLike) -> Value:
    """Read each lane's bits as another dtype of the same size, as `view` does."""
    return reinterpret(value, dtype)


@staged
def fma(a: Number, b: Number, c: Number) -> Value:
    """`a * b + c`, in one instruction and one rounding where the processor has it."""
    a, b, c = unify(a, b, c)
    return lanewise("fmuladd", a, b, c) if a.dtype.kind == "f" else a * b + c


@staged
def where(condition: Number, yes: Number, no: Number) -> Value:
    """`yes` in the lanes where `condition` holds, else `no`."""
    condition = as_value(condition, BOOL)
    yes, no = (spread(side, condition.lanes or side.lanes) for side in unify(yes, no))
    return yes.like(builder().select(condition.ir, yes.ir, no.ir))


@staged
def minimum(a: Number, b: Number) -> Value:
    """The smaller; NaN if either is. `where(a < b, a, b)` is one instruction, and gives b then."""
    a, b = unify(a, b)
    return where(a != a, a, where(a < b, a, b))


@staged
def maximum(a: Number, b: Number) -> Value:
    """The larger; NaN if either is. `where(a > b, a, b)` is one instruction, and gives b then."""
    a, b = unify(a, b)
    return where(a != a, a, where(a > b, a, b))


@staged
def sqrt(value: Value) -> Value:
    """The square root of each lane."""
    return lanewise("sqrt", value)


@staged
def shuffle(first: Value, second: Value, order: Sequence[int]) -> Value:
    """Pick lanes, by their position in `first` followed by `second`."""
    return Value(permute(first.ir, second.ir, order), first.dtype, len(order))


def each_lane(function: Callable[..., Sequence[Value]], *operands: Value) -> Sequence[Value]:
    """Apply a function of scalars, which returns a list of them, to each lane of vectors."""
    lanes = next((operand.lanes for operand in operands if operand.lanes), None)
    if lanes is None:
        return function(*operands)
    results = [function(*(v[lane] if v.lanes else v for v in operands)) for lane in range(lanes)]
    return [pack(column) for column in zip(*results, strict=True)]


def pack(scalars: Sequence[Value]) -> Value:
    """A vector of the given lanes."""
    vector = ir.Constant(llvm_type(scalars[0].dtype, len(scalars)), ir.Undefined)
    for lane, scalar in enumerate(scalars):
        vector = builder().insert_element(vector, scalar.ir, I32(lane))
    return Value(vector, scalars[0].dtype, len(scalars))


def lanes_from(vector: Value, start: int, count: int) -> Value:
    """`count` neighbouring lanes of a vector."""
    if count == vector.lanes:
        return vector
    return Value(permute(vector.ir, vector.ir, range(start, start + count)), vector.dtype, count)


@staged
def pick(vector: Value, lanes: Value) -> Value:
    """`vector[lanes]`, for a vector of lane numbers that is only known at run time."""
    result = broadcast(0, lanes.lanes, vector.dtype)
    for i in range(result.lanes or 1):
        result = result.like(builder().insert_element(result.ir, vector[lanes[i]].ir, I32(i)))
    return result


@staged
def transpose(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square of n vectors of n lanes, where n is a power of two."""
    size = len(rows)
    if size & (size - 1) or any(row.lanes != size for row in rows):
        raise ValueError("transpose() needs n vectors of n lanes, where n is a power of two")
    result = list(rows)
    # Each round swaps the off-diagonal blocks of every square twice the block's size.
    for block in (1 << bit for bit in range(size.bit_length() - 1)):
        upper = [size + i - block if i & block else i for i in range(size)]
        lower = [size + i if i & block else i + block for i in range(size)]
        for i in range(size):
            if not i & block:
                a, b = result[i], result[i + block]
                result[i], result[i + block] = shuffle(a, b, upper), shuffle(a, b, lower)
    return result


@staged
def full_tile(
    value: Number, rows: int, columns: int, lanes: int, dtype: DTypeLike
) -> list[list[Value]]:
    """A register tile, `tile[row][column]`, of vectors that all hold `value`."""
    return [[broadcast(value, lanes, dtype)] * columns for _ in range(rows)]
