"""`kernels.matmul`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np

from nbtune import replayable

from .. import _expr
from .._operands import Call, repeats
from ._plan import Ints, computed_in, result_shape
from ._product import Launch, bind_product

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
        a, b: Vectors, matrices, or batches that broadcast, with any strides. Floats, integers or
            booleans; bfloat16 needs CUDA. 16-bit floats are summed in float32.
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
    signature = repeats.signature(matmul, (activation, precision), stream, device, out, a, b, bias)
    if (result := repeats.run(signature, out, a, b, bias)) is not None:
        return result
    call, launch = prepare(a, b, bias, activation, precision, out, stream, device)
    launch.run(call.stream)
    if launch.product and not call.cuda:
        used = launch.result, *call.inputs
        repeats.remember(signature, (out, a, b, bias), used, launch.product.repeat)
    return call.finish()


def prepare(
    a: Any,
    b: Any,
    bias: Any = None,
    activation: str | None = None,
    precision: str = "ieee",
    out: Any = None,
    stream: Any = None,
    device: str | None = None,
) -> tuple[Call, Launch]:
    """Checks the arguments of `matmul`, and does everything short of launching."""
    if type(precision) is not str or precision not in PRECISIONS:
        raise ValueError(f"precision must be one of {PRECISIONS}, not {precision!r}")
    if activation is not None and type(activation) is not str:
        _expr.epilogue(np.float32, activation=activation)  # raises, listing the names
    if b is None:
        raise TypeError("b must be an array, not None")

    operands: tuple[Any, ...] = ()
    if bias is None or type(bias) in (bool, int, float):
        call = Call(out, stream, device, a=a, b=b)
        a, b = call.inputs
        kind: Any = None if bias is None else type(bias)
        epilogue, dtype = epilogue_for(call.cuda, a.dtype, b.dtype, kind, activation)
        if bias is not None:
            operands = (dtype.type(bias),)
    else:
        call = Call(out, stream, device, a=a, b=b, bias=bias)
        a, b, bias = call.inputs
        _check_bias(a.shape, b.shape, bias.shape)
        epilogue, dtype = epilogue_for(call.cuda, a.dtype, b.dtype, bias.dtype, activation)
        operands = (bias,)

    shape = result_shape(a.shape, b.shape)
    out = call.output(shape, dtype, strided=True, may_overlap=True)
    if out.size and shape and shape[-1] > 1 and out.strides[-1] != dtype.itemsize:
        out = call.output(shape, dtype, may_overlap=True)
    return call, bind_product(a, b, out, epilogue, operands, precision == "tf32", is_smooth=True)


@lru_cache(maxsize=1024)
def _check_bias(a: Ints, b: Ints, bias: Ints) -> None:
    shape = result_shape(a, b)
    sizes = zip(reversed(bias), reversed(shape), strict=False)
    if len(bias) > len(shape) or any(size not in (1, wanted) for size, wanted in sizes):
        raise ValueError(f"bias of shape {bias} does not broadcast to the result's shape {shape}")


@lru_cache(maxsize=None, typed=True)  # typed, because float == np.dtype("float64")
def epilogue_for(
    cuda: bool, a: np.dtype, b: np.dtype, bias: np.dtype | type | None, activation: str | None
) -> tuple[_expr.Program, np.dtype]:
    """The epilogue and the result's dtype. A Python number, given by its type, does not widen."""
    for name, dtype in (("a", a), ("b", b), ("bias", bias)):
        if isinstance(dtype, np.dtype):
            _check_dtype(name, dtype, cuda)
    try:
        result = np.promote_types(a, b)
        if bias is not None:
            result = np.result_type(result, bias if isinstance(bias, np.dtype) else bias())
    except TypeError:
        given = ", ".join(str(dtype) for dtype in (a, b, bias) if dtype is not None)
        raise TypeError(f"NumPy has no common dtype for {given}; cast them to one") from None
    return _expr.epilogue(computed_in(result), bias is not None, activation), result


def _check_dtype(name: str, dtype: np.dtype, cuda: bool) -> None:
    if dtype.name == "bfloat16":
        if not cuda:
            raise TypeError(f"{name} is bfloat16, which needs CUDA; on the CPU, cast it to float32")
    elif dtype.kind not in "biuf" or dtype.itemsize > 8:
        raise TypeError(f"{name} must be boolean, integer or real, up to 64 bits, not {dtype}")
