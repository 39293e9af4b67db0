"""Addresses of elements, and the conversion between their stored and computed forms."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from .half import HALF, narrow, widen
from .values import BOOL, Value, as_value, builder, convert, llvm_type

BYTE_POINTER = ir.IntType(8).as_pointer()


class Pointer:
    """The address of an element. Offsets count elements, and are neither checked nor wrapped.

    `dtype` is what memory holds. `p + n` moves; `p[i]` reads and `p[i] = x` writes a scalar.
    """

    def __init__(self, address: ir.Value, dtype: DTypeLike) -> None:
        self.ir = builder().bitcast(address, BYTE_POINTER)
        self.dtype = np.dtype(np.float16 if np.dtype(dtype).names == HALF.names else dtype)
        self.bits = np.dtype({"float16": "u2", "bool": "u1"}.get(self.dtype.name, self.dtype))

    def typed(self, lanes: int | None = None) -> ir.Value:
        """The address as an LLVM pointer to one stored element, or to `lanes` of them."""
        return builder().bitcast(self.ir, llvm_type(self.bits, lanes).as_pointer())

    def decode(self, stored: ir.Value, lanes: int | None = None) -> Value:
        """What was read from memory, in its compute dtype: float32 for float16."""
        value = Value(stored, self.bits, lanes)
        return widen(value) if self.dtype == np.float16 else convert(value, self.dtype)

    def encode(self, value: Any) -> Value:
        """A number or a vector as memory holds it."""
        if self.dtype == np.float16:
            return narrow(as_value(value, np.float32))
        return as_value(as_value(value, BOOL) if self.dtype == BOOL else value, self.bits)

    def __add__(self, offset: Value | int) -> Pointer:
        return Pointer(builder().gep(self.typed(), [as_value(offset, np.int64).ir]), self.dtype)

    def __sub__(self, offset: Value | int) -> Pointer:
        return self + -as_value(offset, np.int64)

    def __getitem__(self, offset: Value | int) -> Value:
        return self.decode(builder().load((self + offset).typed(), align=1))

    def __setitem__(self, offset: Value | int, value: Any) -> None:
        builder().store(self.encode(value).ir, (self + offset).typed(), align=1)

    __iter__ = None  # __getitem__ would otherwise make iteration endless
