"""The closed table of operations and dtypes. Operations have the names of NumPy's ufuncs."""

from __future__ import annotations

from typing import Any

import numpy as np

HALVES = ("float16", "bfloat16")
FLOATS = (*HALVES, "float32", "float64")
DTYPES = ("bool", *(f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)), *FLOATS)

COMPARISONS = ("less", "less_equal", "greater", "greater_equal", "equal", "not_equal")
_UNARY = """
    negative positive absolute fabs sign signbit square reciprocal sqrt cbrt floor ceil trunc rint
    exp exp2 expm1 log log2 log10 log1p erf sin cos tan arcsin arccos arctan
    sinh cosh tanh arcsinh arccosh arctanh isnan isinf isfinite logical_not invert
"""
_BINARY = """
    add subtract multiply divide floor_divide remainder fmod power copysign arctan2 hypot
    maximum minimum fmax fmin logical_and logical_or logical_xor
    bitwise_and bitwise_or bitwise_xor left_shift right_shift
"""

# How many arguments each elementwise operation takes.
ARITY = {
    **dict.fromkeys([*_UNARY.split(), "cast"], 1),
    **dict.fromkeys([*_BINARY.split(), *COMPARISONS], 2),
    **dict.fromkeys(["where", "fma"], 3),
}

# Operations over a whole row, of two arguments each. Only kernels.reduction runs them.
REDUCTIONS = ("reduce", "argmax", "argmin")

# What "reduce" can combine with: the table's associative and commutative operations, and
# OPERATOR, a function that is supplied beside the program.
OPERATOR = "operator"
COMBINERS = (
    *("add", "multiply", "maximum", "minimum", "fmax", "fmin", "hypot", OPERATOR),
    *(f"{family}_{name}" for family in ("logical", "bitwise") for name in ("and", "or", "xor")),
)

# The ufunc whose dtype rules an operation follows, where NumPy has none of its name.
_TYPED_LIKE = {"erf": "exp"}


def name_of(dtype: Any) -> str:
    """The table's name for a dtype."""
    name = dtype if isinstance(dtype, str) and dtype in DTYPES else np.dtype(dtype).name
    if name not in DTYPES:
        raise TypeError(f"dtype {name} is not supported; convert to one of {', '.join(DTYPES)}")
    return name


def dtype_of(name: str) -> np.dtype:
    """The NumPy dtype of one of the table's names."""
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)


def is_float(name: str) -> bool:
    """Whether one of the table's names is a floating type. NumPy's kind for bfloat16 is not 'f'."""
    return name in FLOATS


def resolve(op: str, operands: list[Any]) -> list[str]:
    """The dtypes in which NumPy takes `op`'s arguments, followed by that of its result.

    An operand is a dtype name, or `int` or `float` for a Python number, which widens nothing.
    """
    ufunc = getattr(np, _TYPED_LIKE.get(op, op))
    if "bfloat16" in operands:
        operands = ["bfloat16" if operand in (int, float) else operand for operand in operands]
    given = [dtype_of(operand) if isinstance(operand, str) else operand for operand in operands]
    return [name_of(dtype) for dtype in ufunc.resolve_dtypes((*given, None))]
