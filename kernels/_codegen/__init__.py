"""Code generation for the CPU and CUDA: Python that emits LLVM IR while Numba compiles a kernel.

A `@staged` function gets a kernel's run-time numbers as `Value`s, whose operators emit
instructions, and branches and loops on them with `where`, `when` and `loop`.
"""

# ruff: noqa: F401
from .staging import ConstantType, compile_time, loop, staged, statement, when
from .values import (
    Integer,
    Number,
    PointerValue,
    Value,
    as_value,
    builder,
    lanewise,
    llvm_type,
    on_cuda,
    spread,
)
from .vectors import bitcast, cast, each_lane, fma, iota, lanes_from, maximum, minimum, pack, where
