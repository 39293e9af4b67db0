"""Elementwise programs: the one mechanism behind bias, activations, casts and fused code.

Build an `Expr` with operators and NumPy's ufuncs, freeze it into a `Program`, hand that to a kernel
as a `constexpr`, and `apply` it there, to scalars or to SIMD vectors, on the CPU or on CUDA.

    x, b = variable("float32"), variable("float32")
    program = Program.of([x, b], [np.maximum(x + b, 0)])

    out[i] = apply(PROGRAM, total, bias[i])      # in the kernel
"""

from .activations import ACTIVATION_REFERENCES, ACTIVATIONS, activate, conversion, epilogue
from .graph import (
    Expr,
    constant,
    erf,
    first_extreme,
    fma,
    operate,
    position,
    reduce,
    variable,
    where,
)
from .lowering import apply, emit, evaluate
from .program import Program
from .table import ARITY, HALVES, REDUCTIONS, dtype_of, is_float

__all__ = [
    "ACTIVATIONS",
    "ACTIVATION_REFERENCES",
    "ARITY",
    "HALVES",
    "REDUCTIONS",
    "Expr",
    "Program",
    "activate",
    "apply",
    "constant",
    "conversion",
    "dtype_of",
    "emit",
    "epilogue",
    "erf",
    "evaluate",
    "first_extreme",
    "fma",
    "is_float",
    "operate",
    "position",
    "reduce",
    "variable",
    "where",
]
