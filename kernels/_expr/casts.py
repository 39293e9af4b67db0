"""Conversions between dtypes. Half-precision values are float32 in registers, bits in memory."""

from __future__ import annotations

import numpy as np
from llvmlite import ir

from .._codegen import Value, bitcast, cast, where
from .._codegen.values import builder, llvm_type, narrow, widen
from .functions import each_lane, function, on_cuda
from .table import HALVES, is_float


def register_dtype(name: str) -> np.dtype:
    """The dtype in which a value is computed."""
    return np.dtype(np.float32 if name in HALVES else name)


def boundary_dtype(name: str) -> np.dtype:
    """The dtype in which a value enters and leaves a program."""
    return np.dtype(np.uint16 if name in HALVES else name)


def _ptx_convert(instruction: str, constraints: str, value: Value, dtype: type) -> Value:
    def convert(lane: Value) -> list[Value]:
        signature = ir.FunctionType(llvm_type(np.dtype(dtype)), [lane.ir.type])
        result = builder().asm(signature, f"{instruction} $0, $1;", constraints, [lane.ir], False)
        return [Value(result, dtype)]

    return each_lane(convert, value)[0]


def decode(value: Value, name: str) -> Value:
    """From the boundary to a register."""
    if name == "bfloat16":
        return bitcast(cast(value, np.uint32) << 16, np.float32)
    if name == "float16" and on_cuda():
        return _ptx_convert("cvt.f32.f16", "=f,h", value, np.float32)
    return widen(value) if name == "float16" else value


def encode(value: Value, name: str) -> Value:
    """From a register to the boundary, rounding to nearest even."""
    if name == "bfloat16":
        word = bitcast(value, np.uint32)
        rounded = (word + 0x7FFF + (word >> 16 & 1)) >> 16
        return cast(where(value != value, 0x7FC0, rounded), np.uint16)
    if name == "float16" and on_cuda():
        return _ptx_convert("cvt.rn.f16.f32", "=h,f", value, np.uint16)
    return narrow(value) if name == "float16" else value


def convert(value: Value, name: str) -> Value:
    """`astype`, short of the final rounding to a half-precision type."""
    if value.dtype == np.float64 and name == "float16":
        return _round_to_odd(value)
    if value.dtype.kind == "f" and not is_float(name) and name not in ("bool", "int32", "uint64"):
        # As in C, so that -1.0 wraps to 255 and does not saturate.
        value = cast(value, np.int32 if np.dtype(name).itemsize < 4 else np.int64)
    return cast(value, register_dtype(name))


def _round_to_odd(value: Value) -> Value:
    """The float32 that rounds to the same float16 as a float64 does: it never lands on a tie."""
    single = cast(value, np.float32)
    back = cast(single, np.float64)
    overshot = function("fabs", back) > function("fabs", value)
    word = bitcast(single, np.uint32) - cast(overshot, np.uint32)
    return bitcast(word | cast(back != value, np.uint32), np.float32)
