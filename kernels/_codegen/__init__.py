"""Code generation for the CPU and CUDA: Python that emits LLVM IR while Numba compiles a kernel.

A `@staged` function gets a kernel's run-time numbers as `Value`s, whose operators emit
instructions, and branches and loops on them with `where`, `when` and `loop`.
"""

from .staging import ConstantType, compile_time, loop, staged, when
from .values import Pointer, Value, as_value, builder, lanewise, llvm_type, spread
from .vectors import bitcast, cast, fma, iota, maximum, minimum, where

__all__ = [
    "ConstantType",
    "Pointer",
    "Value",
    "as_value",
    "bitcast",
    "builder",
    "cast",
    "compile_time",
    "fma",
    "iota",
    "lanewise",
    "llvm_type",
    "loop",
    "maximum",
    "minimum",
    "spread",
    "staged",
    "when",
    "where",
]
