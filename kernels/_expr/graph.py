"""Building expressions from a closed table of operations, with NumPy's rules for dtypes.

Operations have the names of NumPy's ufuncs.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike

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
PRODUCT_PARTS = ("product_real", "product_imaginary")  # of complex numbers, given their parts
REDUCTIONS = ("reduce", "argmax", "argmin", *PRODUCT_PARTS)

# What "reduce" can combine with: the table's associative and commutative operations, and
# OPERATOR, a function that is supplied beside the program.
OPERATOR = "operator"
COMBINERS = (
    *("add", "multiply", "maximum", "minimum", "fmax", "fmin", "hypot", OPERATOR),
    *(f"{family}_{name}" for family in ("logical", "bitwise") for name in ("and", "or", "xor")),
)

# The ufunc whose dtype rules an operation follows, where NumPy has none of its name.
_TYPED_LIKE = {"erf": "exp"}


def name_of(dtype: DTypeLike) -> str:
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


class Expr(NDArrayOperatorsMixin):
    """One element's value. Operators and NumPy's ufuncs on it give further expressions.

    Every conversion is an explicit "cast" among `args`. `dtype` is a name from the table, and
    `detail` is a constant's value or the combiner of a "reduce".
    """

    __slots__ = ("args", "detail", "dtype", "op")

    def __init__(self, op: str, args: tuple[Expr, ...], dtype: str, detail: str = "") -> None:
        self.op, self.args, self.dtype, self.detail = op, args, dtype, detail

    def astype(self, dtype: DTypeLike) -> Expr:
        """Convert as NumPy does. Floats outside an integer's range give an unspecified integer."""
        name = name_of(dtype)
        return self if name == self.dtype else Expr("cast", (self,), name)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            raise TypeError(f"only plain calls of {ufunc.__name__}, without options, are supported")
        return operate(ufunc.__name__, *inputs)

    def __bool__(self) -> bool:
        raise TypeError("an expression has no truth value until it runs; use where()")

    def __repr__(self) -> str:
        return f"<{self.dtype} {self.op}>"


Real = float | np.number | np.bool_
Term = Expr | Real  # a number becomes a constant


def variable(dtype: DTypeLike) -> Expr:
    """An input of a program."""
    return Expr("input", (), name_of(dtype))


def constant(number: Real, dtype: DTypeLike) -> Expr:
    """A number, rounded to `dtype`."""
    name = name_of(dtype)
    with np.errstate(over="ignore"):
        value = dtype_of(name).type(number)
    return Expr("constant", (), name, repr(float(value)) if is_float(name) else str(int(value)))


def _kind(operand: Term) -> Any:
    """A dtype name, or the type of a Python number."""
    if isinstance(operand, Expr):
        return operand.dtype
    if isinstance(operand, bool | np.generic) or (
        isinstance(operand, np.ndarray) and not operand.ndim
    ):
        return name_of(np.asarray(operand).dtype)
    if isinstance(operand, int | float):
        return float if isinstance(operand, float) else int
    raise TypeError(f"expected an expression or a real number, not {type(operand).__name__}")


def _typed(operand: Term, dtype: str) -> Expr:
    return operand.astype(dtype) if isinstance(operand, Expr) else constant(operand, dtype)


def _common(*operands: Term) -> list[Expr]:
    kind = _kind(operands[0])
    for operand in operands[1:]:
        kind = resolve("add", [kind, _kind(operand)])[-1]
    return [_typed(operand, kind) for operand in operands]


def operate(op: str, *operands: Term) -> Expr:
    """Apply an operation of the table, by name, to expressions and numbers."""
    if op not in ARITY or op == "cast":
        raise TypeError(f"{op!r} is not a supported elementwise operation")
    if len(operands) != ARITY[op]:
        raise TypeError(f"{op} takes {ARITY[op]} arguments, not {len(operands)}")
    if op in ("where", "fma"):
        return (where if op == "where" else fma)(*operands)
    kinds = [_kind(operand) for operand in operands]
    if op in COMPARISONS and int in kinds:
        # NumPy compares integers by value, so 300 may meet a uint8.
        kinds = [_holding(*each) for each in zip(operands, kinds, kinds[::-1], strict=True)]
    *wanted, result = resolve(op, kinds)
    args = tuple(_typed(*pair) for pair in zip(operands, wanted, strict=True))
    if op == "power" and args[1].op == "constant":
        return _constant_power(*args)
    return Expr(op, args, result)


def _holding(operand: Any, kind: Any, other: Any) -> Any:
    if kind is not int or not isinstance(other, str) or "int" not in other:
        return kind
    for name in (other, "int64", "uint64"):
        if np.iinfo(name).min <= operand <= np.iinfo(name).max:
            return name
    return "float64"


def _constant_power(base: Expr, exponent: Expr) -> Expr:
    """Small powers are a few multiplications; `pow` is a call for each lane."""
    number = float(exponent.detail)
    if number < 0 and not is_float(base.dtype):
        raise ValueError("integers to negative integer powers are not allowed")
    x = base.astype("float32") if base.dtype in HALVES else base
    shortcuts = {
        -1.0: lambda: 1 / x,
        0.5: lambda: operate("sqrt", x),
        1.0: lambda: x,
        2.0: lambda: x * x,
        3.0: lambda: x * x * x,
        4.0: lambda: operate("square", x * x),
    }
    if number in shortcuts:
        return shortcuts[number]().astype(base.dtype)
    return Expr("power", (base, exponent), base.dtype)


def where(condition: Term, yes: Term, no: Term) -> Expr:
    """`np.where`."""
    choices = _common(yes, no)
    return Expr("where", (_typed(condition, "bool"), *choices), choices[0].dtype)


def fma(a: Term, b: Term, c: Term) -> Expr:
    """`a * b + c`, rounded once where the processor can."""
    x, y, z = _common(a, b, c)
    return Expr("fma", (x, y, z), x.dtype) if is_float(x.dtype) else x * y + z


def erf(x: Expr) -> Expr:
    """The error function."""
    return operate("erf", x)


def position(dtype: DTypeLike = "int64") -> Expr:
    """An element's index in its row. Only kernels.reduction runs this."""
    return Expr("position", (), name_of(dtype))


def reduce(x: Expr, combiner: str, identity: Real) -> Expr:
    """`x` combined over its row, in at least single precision. Only kernels.reduction runs it."""
    if x.dtype in HALVES:
        return reduce(x.astype("float32"), combiner, identity).astype(x.dtype)
    return Expr("reduce", (x, constant(identity, x.dtype)), x.dtype, combiner)


def complex_product(real: Expr, imaginary: Expr) -> list[Expr]:
    """The parts of a row's product, from those of its elements. Only kernels.reduction runs it."""
    return [Expr(op, (real, imaginary), real.dtype) for op in PRODUCT_PARTS]


def first_extreme(op: str, x: Expr, index: Expr) -> Expr:
    """`index` where `x` first reaches its row's "argmax" or "argmin". `index` grows along rows."""
    return Expr(op, (x.astype("float32") if x.dtype in HALVES else x, index), index.dtype)
