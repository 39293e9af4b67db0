"""float16 on the CPU: stored as bits, computed as float32."""

from __future__ import annotations

import numpy as np

from .target import CONVERTS_HALF
from .values import Value, builder, convert, llvm_type, unify

# Numba cannot take a float16 array. This union is float16 to NumPy, so the tuner compares outputs
# as numbers, and a record of one uint16 to Numba.
HALF = np.dtype((np.float16, [("half_bits", np.uint16)]))


def as_storage(array: np.ndarray) -> np.ndarray:
    """The array as a kernel can take it: float16 is viewed as `HALF`, the rest is unchanged."""
    return array.view(HALF) if array.dtype.type is np.float16 else array


def reinterpret(value: Value, dtype: type | np.dtype) -> Value:
    """The same bits as another dtype of the same size."""
    kind = llvm_type(np.dtype(dtype), value.lanes)
    return Value(builder().bitcast(value.ir, kind), dtype, value.lanes)


def _select(condition: Value, *choices: Value | int) -> Value:
    yes, no = unify(*choices)
    return yes.like(builder().select(condition.ir, yes.ir, no.ir))


def widen(bits: Value) -> Value:
    """float32 from the uint16 bits of a float16."""
    if CONVERTS_HALF:
        return convert(reinterpret(bits, np.float16), np.float32)
    # Without F16C, LLVM would call a helper that Numba does not link.
    word = convert(bits, np.uint32)
    shifted = (word & 0x7FFF) << 13
    rebiased = reinterpret(reinterpret(shifted, np.float32) * 2.0**112, np.uint32)
    magnitude = _select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, rebiased)
    return reinterpret(magnitude | (word & 0x8000) << 16, np.float32)


def narrow(value: Value) -> Value:
    """The uint16 bits of the float16 nearest to a float32, ties to even."""
    if CONVERTS_HALF:
        return reinterpret(convert(value, np.float16), np.uint16)
    word = reinterpret(value, np.uint32)
    magnitude = word & 0x7FFFFFFF
    # Adding one half moves a subnormal's bits to the bottom of the word, rounded.
    subnormal = reinterpret(abs(value) + 0.5, np.uint32) - 0x3F000000
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    bits = _select(magnitude < 113 << 23, subnormal, normal)
    bits = _select(magnitude >= 143 << 23, 0x7C00, bits)
    bits = _select(magnitude > 0x7F800000, 0x7E00, bits)
    return convert(bits | word >> 16 & 0x8000, np.uint16)
