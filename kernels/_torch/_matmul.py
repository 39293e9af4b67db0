"""matmul on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import gemm
from . import _reductions
from ._activations import before_activation, kept_result
from ._operator import (
    Derivative,
    Operator,
    Tensor,
    are_absent,
    cast,
    numpy_dtype,
    tensors,
    torch_dtype,
)


def _run(
    a: Tensor,
    b: Tensor,
    bias: Tensor,
    number: float | None,
    activation: str | None,
    precision: str,
    device: str | None,
    out: Tensor,
) -> Tensor:
    bias = number if bias is None else bias
    return gemm.matmul(
        a, b, bias=bias, activation=activation, precision=precision, out=out, device=device
    )


def _empty(a: Tensor, b: Tensor, bias: Tensor, number: float | None, *_: Any) -> Tensor:
    if not (a.ndim and b.ndim) or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"a of shape {tuple(a.shape)} does not fit b of shape {tuple(b.shape)}")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = *batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())
    dtype = np.promote_types(numpy_dtype(a.dtype), numpy_dtype(b.dtype))
    if bias is not None:
        dtype = np.result_type(dtype, numpy_dtype(bias.dtype))
    elif number is not None:
        dtype = np.result_type(dtype, number)
    return a.new_empty(shape, dtype=torch_dtype(dtype))


def _setup(ctx: Any, inputs: Any, output: Tensor) -> None:
    a, b, bias, ctx.number, ctx.activation, ctx.precision, ctx.device = inputs
    ctx.save_for_backward(a, b, bias, kept_result(ctx.activation, output))


def _summed_to(gradient: Tensor, like: Tensor, device: str | None) -> Tensor:
    """The gradient of `like`, from that of its broadcast form."""
    extra = gradient.ndim - like.ndim
    sizes = enumerate(gradient.shape)
    axes = [axis for axis, size in sizes if axis < extra or like.shape[axis - extra] != size]
    if axes:
        gradient = _reductions.sum(gradient, axes, device=device).reshape(like.shape)
    return gradient if like.is_complex() else gradient.real


def _adjoint(matrices: Tensor) -> Tensor:
    return matrices.mH.resolve_conj()


def _backward(ctx: Any, dy: Tensor, a: Tensor, b: Tensor, bias: Tensor, y: Tensor) -> list[Tensor]:
    def product(a: Tensor, b: Tensor, bias: Tensor = None, number: float | None = None) -> Tensor:
        return _matmul(a, b, bias, number, None, ctx.precision, ctx.device)

    dy, needs = dy.resolve_conj(), ctx.needs_input_grad
    dz = before_activation(
        ctx.activation, dy, y, lambda: product(a, b, bias, ctx.number), ctx.device
    )
    dbias = _summed_to(dz, bias, ctx.device) if needs[2] else None
    right, dz = (b[:, None], dz[..., None]) if b.ndim == 1 else (b, dz)
    left, dz = (a[None], dz.unsqueeze(-2)) if a.ndim == 1 else (a, dz)
    da = db = None
    if needs[0]:
        da = _summed_to(product(dz, _adjoint(right)), left, ctx.device).reshape(a.shape)
    if needs[1]:
        if right.ndim == 2:  # One long product, in place of one for each of the batch and a sum.
            left, dz = left.flatten(0, -2), dz.flatten(0, -2)
        # A gradient that lies as its parameter does, such as `weight.T`, is kept without a copy.
        if right.stride(-1) > right.stride(-2):
            db = product(_adjoint(dz), left).mH.resolve_conj()
        else:
            db = product(_adjoint(left), dz)
        db = _summed_to(db, right, ctx.device).reshape(b.shape)
    return [da, db, dbias]


def _autocast(kind: str, *arguments: Any) -> Sequence[Any]:
    dtype = torch.get_autocast_dtype(kind)
    return *(cast(x, dtype) for x in arguments[:3]), *arguments[3:]


_matmul = Operator(
    "matmul(Tensor a, Tensor b, Tensor? bias, Scalar? number, str? activation, str precision, "
    "str? device) -> Tensor",
    _run,
    _empty,
    Derivative(_setup, _backward),
    _autocast,
)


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
    bias, number = (None, bias) if type(bias) in (bool, int, float) else (bias, None)
    if not ((arrays := tensors(a, b, bias)) and are_absent(arrays, out=out, stream=stream)):
        return NotImplemented
    return _matmul(*arrays, number, activation, precision, device)
