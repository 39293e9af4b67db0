"""`kernels.matmul`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from nbtune import replayable

from .. import _expr
from .._operands import Bound, Layouts, Operation
from .._tracing import TRACE, traced
from ._plan import Ints, computed_in, result_shape
from ._product import bind_product

PRECISIONS = ("ieee", "tf32")


@replayable
def matmul(
    a: Any,
    b: Any,
    *,
    bias: Any = None,
    activation: str | None = None,
    precision: str = "ieee",
    out: Any = None,
    stream: Any = None,
    device: str | None = None,
) -> Any:
    """`activation(a @ b + bias)` in one pass, with the shapes and dtypes of `np.matmul`.

    Args:
        a, b: Vectors, matrices, or batches that broadcast, with any strides. Floats, complex
            numbers, integers or booleans. 16-bit floats are summed in float32.
        bias: A number, or an array that broadcasts to the result. It takes part in promotion.
        activation: "relu", "relu6", "gelu", "silu" or "hardswish".
        precision: "tf32" lets tensor cores round float32 inputs to 10 bits of fraction, on sm_80
            and later. "ieee" never does.
        out: Receives the result, and must have its shape and dtype.
        stream: The CUDA stream to launch on. The default is that of the inputs' library.
        device: "cuda", "cpu" or "auto": where host arrays are multiplied.

    Returns:
        `out`, or a new array of the same kind as `a`.
    """
    if TRACE.get():
        return traced(matmul, locals())
    if bias is None or type(bias) not in (bool, int, float, complex):
        return _call((activation, precision, None), out, stream, device, (a, b, bias))
    return _call((activation, precision, bias), out, stream, device, (a, b, None))


def bind(layouts: Layouts, options: tuple[Any, ...]) -> Bound:
    """The inputs are a, b and the bias or None.

    The options are the activation, the precision, and a bias that is a Python number or None.
    """
    (a, b, bias), (activation, precision, number) = layouts.inputs, options
    if type(precision) is not str or precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
    if activation is not None and type(activation) is not str:
        _expr.epilogue(np.float32, activation=activation)  # raises, listing the names
    if b is None:
        raise TypeError("b must be an array, not None")
    if bias is not None:
        _check_bias(a.shape, b.shape, bias.shape)
    kind: Any = bias.dtype if bias else None if number is None else type(number)
    if "c" in (a.dtype.kind, b.dtype.kind):
        if activation is not None:
            raise TypeError(f"activation {activation!r} needs real numbers, but a @ b is complex")
        from ._complex import ComplexProduct  # It imports the reductions' kernels.

        dtype = _result_dtype(a.dtype, b.dtype, kind)
        return ComplexProduct(layouts, dtype, number, precision == "tf32")
    epilogue, dtype = epilogue_for(a.dtype, b.dtype, kind, activation)
    shape = result_shape(a.shape, b.shape)
    out = layouts.output(
        shape, dtype, None, lambda out: shape[-1] == 1 or out.strides[-1] == dtype.itemsize
    )
    scalars = [] if number is None else [dtype.type(number).astype(computed_in(dtype))]
    operands = [bias] if bias else [scalar.dtype for scalar in scalars]
    product = bind_product(out, [a, b, *operands], epilogue, precision == "tf32", is_smooth=True)

    def arguments(outputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        return product.arguments(outputs, inputs if bias else [*inputs[:2], *scalars])

    return Bound([out], [a, b, bias], product.tuned, arguments)


_call = Operation(bind, ["a", "b", "bias"]).call


def _check_bias(a: Ints, b: Ints, bias: Ints) -> None:
    shape = result_shape(a, b)
    sizes = zip(reversed(bias), reversed(shape), strict=False)
    if len(bias) > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"bias of shape {bias} does not broadcast to the result's shape {shape}")


@lru_cache(maxsize=None, typed=True)  # typed, because float == np.dtype("float64")
def epilogue_for(
    a: np.dtype, b: np.dtype, bias: np.dtype | type | None, activation: str | None
) -> tuple[_expr.Program, np.dtype]:
    """The epilogue and the result's dtype. A Python number, given by its type, does not widen."""
    if (result := _result_dtype(a, b, bias)).kind == "c":
        raise TypeError("bias is complex, but a and b are real; make one of them complex too")
    return _expr.epilogue(computed_in(result), bias is not None, activation), result


def _result_dtype(a: np.dtype, b: np.dtype, bias: np.dtype | type | None) -> np.dtype:
    for name, dtype in (("a", a), ("b", b), ("bias", bias)):
        if isinstance(dtype, np.dtype) and dtype.itemsize > (16 if dtype.kind == "c" else 8):
            raise TypeError(f"{name} must have at most double precision, but is {dtype}")
    try:
        result = np.promote_types(a, b)
        if bias is not None:
            result = np.result_type(result, bias if isinstance(bias, np.dtype) else bias())
    except TypeError:
        given = ", ".join(str(dtype) for dtype in (a, b, bias) if dtype is not None)
        raise TypeError(f"NumPy has no common dtype for {given}; cast them to one") from None
    return result
