"""`Operator`: one of the library's functions, as autograd, autocast and the compiler see it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from .._expr import dtype_of
from .._operands import has_memory, is_recorded

Tensor = Any
Function = Callable[..., Any]

_library = torch.library.Library("nbtune", "DEF")


class Derivative(NamedTuple):
    """`setup(ctx, inputs, output)` and `backward(ctx, dy)`, as `torch.autograd.Function` has them.

    `backward` gives the gradients of the leading inputs, which are the tensors.
    """

    setup: Function
    backward: Function


class Operator:
    """Registers `torch.ops.nbtune.<name>`. A call goes through that only while it is being traced.

    PyTorch's dispatcher and its wrapper for autograd would add 25 us to an eager call.

    Args:
        schema: As `torch.library.define` takes it. The first argument is a tensor.
        run: Computes the result from the arguments and `out=`, which may be None.
        empty: From the arguments, an uninitialised result. It must work on symbolic sizes.
        derivative: None if it has none.
        autocast: From the first tensor's device type and the arguments, the cast arguments.
    """

    def __init__(
        self,
        schema: str,
        run: Function,
        empty: Function,
        derivative: Derivative | None = None,
        autocast: Function | None = None,
    ) -> None:
        self.name = name = _library.define(schema, tags=[torch.Tag.pt2_compliant_tag])
        self.op = getattr(torch.ops.nbtune, name).default
        self._run, self._empty, self._autocast = run, empty, autocast
        self._derivative = derivative
        setup = derivative.setup if derivative else lambda ctx, inputs, output: None

        def forward(ctx: Any, *arguments: Any) -> Any:
            setup(ctx, arguments, result := run(*arguments, out=None))
            return result

        methods = {"forward": staticmethod(forward), "backward": staticmethod(self._backward)}
        self._recorded: Any = type(f"nbtune_{name}_", (torch.autograd.Function,), methods)
        _library.impl(name, self._into_empty, "CompositeExplicitAutograd")
        torch.library.register_fake(self.op, empty, lib=_library)
        torch.library.register_autograd(self.op, self._backward, setup_context=setup, lib=_library)
        for key in ("AutocastCPU", "AutocastCUDA") if autocast else ():
            _library.impl(name, functools.partial(self._cast_and, self.op), key)

    def __call__(self, *arguments: Any) -> Any:
        if torch.compiler.is_compiling() or is_recorded(torch, arguments[0]):
            return self.op(*arguments)
        if torch._C._is_any_autocast_enabled():
            return self._cast_and(self, *arguments)
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*arguments):
            return self._recorded.apply(*arguments)
        return self._run(*arguments, out=None)

    def _into_empty(self, *arguments: Any) -> Any:
        """Compiled code counts on the very strides that `empty` gave while it was traced."""
        arguments = tuple(tuple(x) if type(x) is list else x for x in arguments)
        self._run(*arguments, out=(out := self._empty(*arguments)))
        return out

    def _cast_and(self, call: Function, *arguments: Any) -> Any:
        if self._autocast and torch.is_autocast_enabled(kind := arguments[0].device.type):
            arguments = self._autocast(kind, *arguments)
        with torch._C._DisableAutocast():
            return call(*arguments)

    def _backward(self, ctx: Any, *dys: Tensor) -> tuple[Tensor, ...]:
        if self._derivative is None:
            raise _no_second_derivative(self.name)
        dys = tuple([dy.to_dense() if dy.is_sparse else dy.resolve_neg() for dy in dys])
        saved = ctx.saved_tensors  # Under checkpointing they can be read only once.
        if torch.is_grad_enabled() or torch._C._is_any_autocast_enabled():
            with torch.no_grad(), torch._C._DisableAutocast():
                gradients = self._derivative.backward(ctx, *dys, *saved)
            gradients = [
                g if g is None else _Final.apply(self.name, g, *dys, *saved) for g in gradients
            ]
        else:
            gradients = self._derivative.backward(ctx, *dys, *saved)
        return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


def _no_second_derivative(name: str) -> RuntimeError:
    return RuntimeError(
        f"kernels.{name} has no second derivative; use PyTorch's own operator where a gradient "
        f"is differentiated again"
    )


class _Final(torch.autograd.Function):
    """Ties a gradient to all that it came from, so that differentiating it raises.

    `once_differentiable` looks at the incoming gradient alone, and else cuts the graph.
    """

    @staticmethod
    def forward(ctx: Any, name: str, gradient: Tensor, *sources: Tensor) -> Tensor:
        ctx.operator = name
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        raise _no_second_derivative(ctx.operator)


def tensors(first: Any, *others: Any) -> Sequence[Tensor] | None:
    """A call's arrays as tensors or None, if the first is a tensor."""
    if not isinstance(first, torch.Tensor):
        return None
    return first, *[
        x if x is None or isinstance(x, torch.Tensor) else _as(first, x) for x in others
    ]


def _as(first: Tensor, value: Any) -> Tensor:
    """A copy: autograd would not notice a change to the array before the backward pass."""
    if isinstance(value, np.ndarray) or not has_memory(value):
        return torch.as_tensor(np.array(value), device=first.device)
    return torch.as_tensor(value, device=first.device).clone()


def are_absent(arrays: Sequence[Tensor], **options: Any) -> bool:
    """Whether a call leaves out these options, which no operator has. Raises if it has to."""
    for name, value in options.items():
        if value is None:
            continue
        if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in arrays):
            raise TypeError(
                f"an input requires grad, but a call with {name}= has no gradient; leave {name}= "
                f"out, or make the call under torch.no_grad()"
            )
        return False
    return True


def cast(tensor: Tensor, dtype: Any) -> Tensor:
    """As autocast does it, which leaves float64 and integers alone."""
    is_eligible = tensor is not None and tensor.is_floating_point()
    return tensor.to(dtype) if is_eligible and tensor.dtype is not torch.float64 else tensor


def numpy_dtype(dtype: Any) -> np.dtype:
    return dtype_of(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: np.dtype) -> Any:
    return getattr(torch, dtype.name)
