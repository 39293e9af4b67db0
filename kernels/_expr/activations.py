"""The programs that depthwise and matmul end with: bias, a named activation, a cast."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from .graph import Expr, erf, fma, operate, variable, where
from .program import Program
from .table import is_float


def _relu(x: Expr) -> Expr:
    # A NaN fails the comparison and passes through, in one instruction where maximum() takes two.
    return where(x < 0, 0, x)


def _relu6(x: Expr) -> Expr:
    x = _relu(x)
    return where(x > 6, 6, x)


def _gelu(x: Expr) -> Expr:
    return x * fma(erf(x * math.sqrt(0.5)), 0.5, 0.5)


_FUNCTIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": _relu,
    "relu6": _relu6,
    "gelu": _gelu,
    "silu": lambda x: x / (1 + operate("exp", -x)),
    "hardswish": lambda x: x * (_relu6(x + 3) * (1 / 6)),
}
ACTIVATIONS = tuple(_FUNCTIONS)

# Their definitions, on NumPy's float64 arrays.
ACTIVATION_REFERENCES: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "gelu": lambda x: x * 0.5 * (1 + np.vectorize(math.erf, [float])(x / math.sqrt(2))),
    "silu": lambda x: x / (1 + np.exp(-x)),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
}


def _check_name(name: Any) -> None:
    if name is not None and not (isinstance(name, str) and name in _FUNCTIONS):
        raise ValueError(f"activation must be None or one of {ACTIVATIONS}, not {name!r}")


def activate(name: str | None, x: Expr) -> Expr:
    """A named activation of `x`, as PyTorch defines it; `x` itself for None."""
    _check_name(name)
    if name is None:
        return x
    if not is_float(x.dtype) and name not in ("relu", "relu6"):
        raise TypeError(f"activation {name!r} needs floating-point inputs, not {x.dtype}")
    return _FUNCTIONS[name](x).astype(x.dtype)


def epilogue(
    dtype: Any, bias: Any = False, activation: str | None = None, result: Any = None
) -> Program:
    """The program `result(activation(total + bias))`, computed in `dtype`.

    Its inputs are the total and, unless `bias` is False, the bias: of that dtype, or of `dtype`
    for True.
    """
    _check_name(activation)
    return _epilogue(dtype, bias, activation, result)


@cache
def _epilogue(dtype: Any, bias: Any, activation: str | None, result: Any) -> Program:
    inputs = [total := variable(dtype)]
    if bias is not False and bias is not None:
        inputs.append(variable(dtype if bias is True else bias))
        total = total + inputs[1].astype(dtype)
    return Program.of(
        inputs, [activate(activation, total).astype(dtype if result is None else result)]
    )


def conversion(source: Any, target: Any) -> Program:
    """The program that casts its input."""
    return _epilogue(source, False, None, target)
