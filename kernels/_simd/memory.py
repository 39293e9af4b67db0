"""The CPU's vector registers, and moving vectors between them and memory.

Every `source` and `target` is a pointer or an array (its first element), at any alignment.
A `mask` is a boolean vector, or a count of leading lanes, which may be negative or too large.
Memory under the lanes that are off is not touched.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from .._codegen import Integer, Number
from .._codegen.internals import CPU_FEATURES, cgutils, raise_in_kernel
from .._codegen.staging import staged, when
from .._codegen.values import (
    ARM,
    BYTE_POINTER,
    I32,
    X86,
    PointerValue,
    Value,
    as_value,
    builder,
    call,
    emitting,
    llvm_type,
    spread,
    suffix,
)
from .._codegen.vectors import iota, maximum, minimum, shuffle, where

Pinned = TypeVar("Pinned", PointerValue, Value)

CACHE_LINE = 64
_STACK_BYTES = 8 << 10
VECTOR_BYTES = 64 if "avx512f" in CPU_FEATURES else 32 if "avx" in CPU_FEATURES else 16
REGISTERS = 32 if "avx512f" in CPU_FEATURES or ARM else 16


def lanes_of(dtype: DTypeLike) -> int:
    """How many values of a compute dtype fill one vector register."""
    return VECTOR_BYTES // np.dtype(dtype).itemsize


@staged
def pointer(array: PointerValue) -> PointerValue:
    """The address of an array's first element. It does not keep the array alive.

    An array that the kernel allocated is freed after its last use: pass the array itself to
    `parallel_for`, and take the pointer in the task.
    """
    return array


@staged
def address(source: PointerValue) -> Value:
    """A pointer as a number, to test its alignment."""
    return Value(builder().ptrtoint(source.ir, ir.IntType(64)), np.int64)


@staged
def at_address(number: Value, dtype: DTypeLike) -> PointerValue:
    """The pointer that `address` gave as a number."""
    return PointerValue(builder().inttoptr(number.ir, BYTE_POINTER), dtype)


@staged
def reload() -> None:
    """Make later loads read memory again, where LLVM would keep too many values in registers."""
    builder().asm(ir.FunctionType(ir.VoidType(), []), "", "~{memory}", [], side_effect=True)


@staged
def pinned(place: Pinned) -> Pinned:
    """The same pointer or integer, computed here once.

    LLVM would otherwise fold it into each later address, or work those out before every loop.
    """
    kind = place.ir.type
    same = builder().asm(ir.FunctionType(kind, [kind]), "", "=r,0", [place.ir], side_effect=True)
    return type(place)(same, place.dtype)


def walk(start: PointerValue, step: Value, count: int) -> Iterator[PointerValue]:
    """`count` pointers, at an addition each."""
    for _ in range(count):
        yield (start := pinned(start))
        start += step


class _FunctionScratch:
    """The scratch memory of one function. What is on the heap is freed wherever it returns."""

    def __init__(self, emit: ir.IRBuilder) -> None:
        self.stack_bytes = 0
        self._slots: list[ir.Value] = []  # Each holds an address from `malloc`, or null.
        self._return, emit.ret = emit.ret, self._free_and_return
        self._emit = emit

    def _free(self, slots: list[ir.Value]) -> None:
        with emitting(self._emit):
            for slot in slots:
                call("free", ir.VoidType(), self._emit.load(slot))

    def _free_and_return(self, status: ir.Value) -> ir.Instruction:
        self._free(self._slots)
        return self._return(status)

    def on_heap(self, size: int) -> ir.Value:
        emit = self._emit
        with emit.goto_entry_block():
            self._slots.append(slot := emit.alloca(BYTE_POINTER))
            emit.store(BYTE_POINTER(None), slot)
        for block in emit.function.blocks:
            if block.is_terminated and block.terminator.opname == "ret":
                with emit.goto_block(block):
                    self._free([slot])
        with emit.if_then(cgutils.is_null(emit, emit.load(slot))):  # Once, if this is in a loop.
            emit.store(call("malloc", BYTE_POINTER, ir.IntType(64)(size + CACHE_LINE)), slot)
        with emit.if_then(cgutils.is_null(emit, start := emit.load(slot)), likely=False):
            raise_in_kernel(emit, MemoryError, "no room for a kernel's scratch memory")
        misaligned = emit.ptrtoint(start, ir.IntType(64))
        return emit.gep(start, [emit.and_(emit.neg(misaligned), misaligned.type(CACHE_LINE - 1))])


@staged
def scratch(size: int, dtype: DTypeLike) -> PointerValue:
    """Uninitialised room for `size` elements, aligned to a cache line.

    It lasts until the calling function returns. Only the first few kilobytes are on the stack,
    since a kernel runs on whichever thread calls it, and that may have as little as 32 KiB.
    """
    emit, size = builder(), size * np.dtype(dtype).itemsize
    if (owned := vars(emit).get("scratch")) is None:
        owned = emit.scratch = _FunctionScratch(emit)
    is_draft = emit.function.ftype.return_type == ir.VoidType()
    if owned.stack_bytes + size > _STACK_BYTES and not is_draft:
        return PointerValue(owned.on_heap(size), dtype)
    owned.stack_bytes += size
    with emit.goto_entry_block():
        room = emit.alloca(ir.ArrayType(ir.IntType(8), size))
    room.align = CACHE_LINE
    return PointerValue(room, dtype)


@staged
def first_lanes(count: Integer, lanes: int) -> Value:
    """The mask of the first `count` lanes."""
    clamped = minimum(maximum(as_value(count, np.int64), 0), lanes)
    return iota(lanes) < clamped


def _as_mask(mask: Integer, lanes: int) -> ir.Value:
    return (mask if isinstance(mask, Value) and mask.lanes else first_lanes(mask, lanes)).ir


@staged
def load(
    source: PointerValue,
    offset: Integer,
    lanes: int,
    mask: Integer | None = None,
    fill: Number | None = None,
) -> Value:
    """The `lanes` elements from `source[offset]`; 16-bit floats arrive as float32.

    Lanes that `mask` turns off hold `fill`, or zero.
    """
    at = (source + offset).typed(lanes)
    if mask is None:
        return source.decode(builder().load(at, align=1), lanes)
    kind, on = llvm_type(source.bits, lanes), _as_mask(mask, lanes)
    stored = call(f"llvm.masked.load.{suffix(kind)}.p0", kind, at, I32(1), on, kind(None))
    value = source.decode(stored, lanes)
    return value if fill is None else where(Value(on, bool, lanes), value, fill)


@staged
def gather(
    source: PointerValue, offset: Integer, step: Integer, lanes: int, mask: Integer | None = None
) -> Value:
    """Like `load`, for elements that are `step` apart. Several times slower."""
    emit = builder()
    kind = llvm_type(source.bits, lanes)
    numbers = iota(lanes, np.int64) * (step * source.bits.itemsize) + address(source + offset)
    places = emit.inttoptr(numbers.ir, ir.VectorType(kind.element.as_pointer(), lanes))
    on = _as_mask(lanes if mask is None else mask, lanes)
    name = f"llvm.masked.gather.{suffix(kind)}.v{lanes}p0"
    return source.decode(call(name, kind, places, I32(1), on, kind(None)), lanes)


@staged
def store(target: PointerValue, offset: Integer, value: Value, mask: Integer | None = None) -> None:
    """Write a vector from `target[offset]` on, converted to the target's dtype."""
    lanes = value.lanes or 1
    at, stored = (target + offset).typed(lanes), spread(target.encode(value), lanes).ir
    if mask is None:
        builder().store(stored, at, align=1)
    else:
        name = f"llvm.masked.store.{suffix(stored.type)}.p0"
        call(name, ir.VoidType(), stored, at, I32(1), _as_mask(mask, lanes))


@staged
def store_first(target: PointerValue, offset: Integer, value: Value, count: Value) -> None:
    """Write the first `count` lanes, from none to all but one, in pieces that halve.

    Before AVX-512, a masked `store` takes several times as long on AMD's processors.
    """
    if VECTOR_BYTES == 64:
        return store(target, offset, value, count)
    size = value.lanes or 1
    while size := size // 2:
        low, high = (shuffle(value, value, range(at, at + size)) for at in (0, size))
        with when(count & size):
            store(target, offset + (count & -2 * size), low)
        value = where(count & size, high, low)


@staged
def store_streaming(target: PointerValue, offset: Integer, value: Value) -> None:
    """Like `store`, past the caches, so that the old contents are not read first.

    The address must be a multiple of the bytes written, or the process crashes. Write whole cache
    lines, and call `fence` before the task ends.
    """
    emit = builder()
    at, stored = (target + offset).typed(value.lanes), target.encode(value).ir
    written = emit.store(stored, at, align=(value.lanes or 1) * target.bits.itemsize)
    written.set_metadata("nontemporal", emit.module.add_metadata([I32(1)]))


@staged
def fence() -> None:
    """Make this thread's streaming stores visible to the others."""
    if X86:
        call("llvm.x86.sse.sfence", ir.VoidType())
    else:
        builder().fence("seq_cst")


@staged
def prefetch(source: PointerValue, offset: Integer, level: int = 1, write: bool = False) -> None:
    """Ask for the cache line of `source[offset]` in cache `level` (1 to 3). Never faults."""
    at = (source + offset).ir
    call("llvm.prefetch.p0", ir.VoidType(), at, I32(int(write)), I32(4 - level), I32(1))


def aligned_empty(shape: int | tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """`np.empty` starting on a cache line, for use outside kernels. NumPy promises 16 bytes."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    room = np.empty(size + CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % CACHE_LINE)
