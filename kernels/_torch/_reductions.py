"""sum, mean, softmax, log_softmax and the norms on tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from .. import reduction
from .._operands import dense
from . import _gradients
from ._activations import chain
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


def _in_float32(kind: str, *arguments: Any) -> Sequence[Any]:
    """PyTorch's autocast widens these operations on CUDA, and leaves them alone on the CPU."""
    if kind != "cuda":
        return arguments
    return [cast(x, torch.float32) if isinstance(x, torch.Tensor) else x for x in arguments]


def _checked(name: str, x: Tensor, **options: Any) -> tuple[Sequence[int], Any]:
    """The axes of a row and the result's dtype, which do not depend on x's sizes."""
    like = dense((1,) * x.ndim, numpy_dtype(x.dtype), None)
    recipe = reduction.RULES[name](like, **options)
    absent = [None] * {"layer_norm": 2, "rms_norm": 1}.get(name, 0)
    return recipe.rows.axes, torch_dtype(recipe.program(like.dtype, *absent)[1])


def _axes(x: Tensor, axis: Any) -> tuple[Any, ...]:
    if axis is None or (not x.ndim and axis in (0, -1)):
        return tuple(range(x.ndim))
    return tuple(axis) if isinstance(axis, (tuple, list)) else (axis,)


_share = Operator(
    "mean_backward(Tensor dy, SymInt count, str? device) -> Tensor",
    _gradients.share,
    lambda dy, count, device: dy.new_empty(dy.shape),
)


def _total(name: str) -> Any:
    """sum or mean."""
    function = getattr(reduction, name)

    def run(x: Tensor, axes: Any, keepdims: bool, device: str | None, out: Tensor) -> Tensor:
        return function(x, axes, keepdims=keepdims, out=out, device=device)

    def empty(x: Tensor, axes: Any, keepdims: bool, device: str | None) -> Tensor:
        axes, dtype = _checked(name, x, axis=axes)
        left = [axis for axis in range(x.ndim) if keepdims or axis not in axes]
        return x.new_empty([1 if axis in axes else x.shape[axis] for axis in left], dtype=dtype)

    def setup(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, axes, _, ctx.device = inputs
        ctx.shape, ctx.axes = x.shape, [axis % x.ndim for axis in axes]

    def backward(ctx: Any, dy: Tensor) -> list[Tensor]:
        if name == "mean":
            count = math.prod(ctx.shape[axis] for axis in ctx.axes)
            parts = torch.view_as_real(dy.resolve_conj()) if dy.is_complex() else dy
            parts = _share(parts, count, ctx.device)
            dy = torch.view_as_complex(parts) if dy.is_complex() else parts
        kept = [1 if axis in ctx.axes else size for axis, size in enumerate(ctx.shape)]
        return [dy.reshape(kept).expand(ctx.shape)]

    schema = f"{name}(Tensor x, int[] axes, bool keepdims, str? device) -> Tensor"
    autocast = _in_float32 if name == "sum" else None
    operator = Operator(schema, run, empty, Derivative(setup, backward), autocast)

    def call(
        x: Any,
        axis: Any = None,
        *,
        keepdims: bool = False,
        out: Any = None,
        stream: Any = None,
        device: str | None = None,
    ) -> Any:
        if not (tensors(x) and are_absent([x], out=out, stream=stream)):
            return NotImplemented
        return operator(x, _axes(x, axis), bool(keepdims), device)

    return call


def _exponential(name: str) -> Any:
    """softmax or log_softmax."""
    function = getattr(reduction, name)

    def run(x: Tensor, axes: Any, device: str | None, out: Tensor) -> Tensor:
        return function(x, axes, out=out, device=device)

    def empty(x: Tensor, axes: Any, device: str | None) -> Tensor:
        return torch.empty_like(x, dtype=_checked(name, x, axis=axes)[1])

    def setup(ctx: Any, inputs: Any, output: Tensor) -> None:
        _, ctx.axes, ctx.device = inputs
        ctx.save_for_backward(output)

    def backward(ctx: Any, dy: Tensor, y: Tensor) -> list[Tensor]:
        return [chain(y, dy, name, tuple(ctx.axes), ctx.device)]

    schema = f"{name}(Tensor x, int[] axes, str? device) -> Tensor"
    operator = Operator(schema, run, empty, Derivative(setup, backward), _in_float32)

    def call(
        x: Any, axis: Any = -1, *, out: Any = None, stream: Any = None, device: str | None = None
    ) -> Any:
        if not (tensors(x) and are_absent([x], out=out, stream=stream)):
            return NotImplemented
        return operator(x, _axes(x, axis), device)

    return call


sum, mean = _total("sum"), _total("mean")
softmax, log_softmax = _exponential("softmax"), _exponential("log_softmax")


def _empty_gradients(x: Tensor, dy: Tensor, weight: Tensor, bias: Tensor, *_: Any) -> list[Tensor]:
    return [torch.empty_like(x), *(p.new_empty(p.shape) for p in (weight, bias) if p is not None)]


_norm_backward = Operator(
    "norm_backward(Tensor x, Tensor dy, Tensor? weight, Tensor? bias, float eps, bool is_centred, "
    "str? device) -> Tensor[]",
    _gradients.norm_backward,
    _empty_gradients,
)


def _norm(name: str, parameters: str) -> Operator:
    function = getattr(reduction, name)

    def run(*arguments: Any, out: Tensor) -> Tensor:
        return function(*arguments[:-1], out=out, device=arguments[-1])

    def empty(x: Tensor, *arguments: Any) -> Tensor:
        return torch.empty_like(x, dtype=_checked(name, x, eps=arguments[-2])[1])

    def setup(ctx: Any, inputs: Any, output: Tensor) -> None:
        *arrays, ctx.eps, ctx.device = inputs
        ctx.save_for_backward(*arrays)

    schema = f"{name}(Tensor x, {parameters}, float eps, str? device) -> Tensor"
    derivative = Derivative(setup, partial(_norm_gradients, name == "layer_norm"))
    return Operator(schema, run, empty, derivative, _in_float32)


def _norm_gradients(
    is_centred: bool, ctx: Any, dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor = None
) -> list[Tensor]:
    found = iter(_norm_backward(x, dy, weight, bias, ctx.eps, is_centred, ctx.device))
    return [None if array is None else next(found) for array in (x, weight, bias)]


_layer_norm = _norm("layer_norm", "Tensor? weight, Tensor? bias")
_rms_norm = _norm("rms_norm", "Tensor? weight")


def layer_norm(
    x: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
    *,
    out: Any = None,
    stream: Any = None,
    device: str | None = None,
) -> Any:
    if not ((arrays := tensors(x, weight, bias)) and are_absent(arrays, out=out, stream=stream)):
        return NotImplemented
    return _layer_norm(*arrays, eps, device)


def rms_norm(
    x: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    out: Any = None,
    stream: Any = None,
    device: str | None = None,
) -> Any:
    if not ((arrays := tensors(x, weight)) and are_absent(arrays, out=out, stream=stream)):
        return NotImplemented
    return _rms_norm(*arrays, eps, device)
