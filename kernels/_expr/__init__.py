"""Elementwise programs: the one mechanism behind bias, activations, casts and fused code.

Build an `Expr` with operators and NumPy's ufuncs, freeze it into a `Program`, hand that to a kernel
as a `constexpr`, and `apply` it there, to scalars or to SIMD vectors, on the CPU or on CUDA.

    x, b = variable("float32"), variable("float32")
    program = Program.of([x, b], [np.maximum(x + b, 0)])

    out[i] = apply(PROGRAM, total, bias[i])      # in the kernel
"""

# ruff: noqa: F401
from .graph import (
    ARITY,
    COMBINERS,
    COMPARISONS,
    DTYPES,
    HALVES,
    OPERATOR,
    PRODUCT_PARTS,
    REDUCTIONS,
    Expr,
    complex_product,
    constant,
    dtype_of,
    erf,
    first_extreme,
    fma,
    is_float,
    name_of,
    operate,
    position,
    reduce,
    resolve,
    variable,
    where,
)
from .lowering import OPERATIONS, apply, boundary_dtype, emit, evaluate, register_dtype
from .program import ACTIVATION_REFERENCES, ACTIVATIONS, Program, activate, conversion, epilogue
