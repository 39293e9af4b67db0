"""The layers that `accelerate` swaps in. Pickled models name this module and its classes."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

import nbtune

from .._operands import is_recorded
from ..conv import LARGEST_FILTER
from ._forms import ON_KERNELS, Options, border
from ._operator import Tensor
from ._race import KERNELS, PYTORCH, host_device, winner

_PLAIN = (torch.Tensor, nn.Parameter)
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_NEVER = "", None
_MOST_LOST = 256


class _Accelerated(nn.Module):
    """Goes before a PyTorch layer among a class's bases.

    Attributes:
        races: Whether PyTorch's operator competes.
        winners: Who ran the last eager call without gradients, under "forward", and the last one
            with them, under "forward and backward".
    """

    races: bool
    winners: dict[str, str]
    _kind: str
    _lost: dict[tuple[Any, ...], tuple[str, Any]]  # Calls that PyTorch won: passes and settings.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        """For code that makes another layer of the same type."""
        super().__init__(*args, **kwargs)
        swap(self, races=True)

    def _options(self) -> Options:
        raise NotImplementedError

    def _arrays(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x, self.weight, self.bias

    def _fits(self, x: Tensor) -> bool:
        """Whether x has the layer's own sizes. If not, PyTorch says what is wrong."""
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            name = self._choose_for_compiler(self._arrays(input))
        elif type(input) not in _PLAIN or input.is_nested or input.layout is not torch.strided:
            name = PYTORCH
        else:
            name = self._choose(input)
        if name == PYTORCH:
            return super().forward(input)
        device = host_device() if input.is_cpu else None
        return ON_KERNELS[self._kind](*self._arrays(input), self._options(), device)

    def _choose(self, x: Tensor) -> str:
        # PyTorch's operator is right for any call, so a glance will do where it has won before.
        has_grad, is_mixed = torch.is_grad_enabled(), torch._C._is_any_autocast_enabled()
        glance = x.shape, x.stride(), x.dtype, x.is_cpu, x.requires_grad, has_grad, is_mixed
        passes, settings = self._lost.get(glance, _NEVER)
        if settings is nbtune.current_settings():
            self.winners[passes] = PYTORCH
            return PYTORCH

        arrays = self._arrays(x)
        if any(each is not None and type(each) not in _PLAIN for each in arrays):
            return PYTORCH
        if _is_transformed() or (self.races and is_recorded(torch, x)) or not self._suits(x):
            return PYTORCH
        is_training = has_grad and torch._C._any_requires_grad(*arrays)
        passes, name = "forward and backward" if is_training else "forward", KERNELS
        if self.races:
            described = tuple(
                None if a is None else (a.shape, a.stride(), a.dtype, has_grad and a.requires_grad)
                for a in arrays
            )
            found = winner(self._kind, self._options(), described, x.device, _autocast(x))
            name = found or PYTORCH
            if found == PYTORCH:
                if len(self._lost) >= _MOST_LOST:
                    self._lost.clear()
                self._lost[glance] = passes, nbtune.current_settings()
        self.winners[passes] = name
        return name

    def _choose_for_compiler(self, arrays: tuple[Tensor, ...]) -> str:
        """A compiler fuses norms with their neighbours, and an export may run on any machine."""
        if not self._suits(x := arrays[0]):
            return PYTORCH
        if not self.races:
            return KERNELS
        if self._kind != "conv" or torch.compiler.is_exporting():
            return PYTORCH
        if not torch.compiler.is_dynamo_compiling():
            return PYTORCH
        from torch.fx.experimental.symbolic_shapes import optimization_hint

        def describe(each: Tensor) -> tuple[Any, ...]:
            shape = tuple([optimization_hint(size) for size in each.shape])
            strides = tuple([optimization_hint(step) for step in each.stride()])
            return shape, strides, each.dtype, torch.is_grad_enabled() and each.requires_grad

        described = tuple([None if each is None else describe(each) for each in arrays])
        return winner(self._kind, self._options(), described, x.device, _autocast(x)) or PYTORCH

    def _suits(self, x: Tensor) -> bool:
        return x.dtype in _FLOATS and (x.is_cpu or x.is_cuda) and self._fits(x)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_lost": {}}

    def extra_repr(self) -> str:
        winners = (f"{passes}: {name}" for passes, name in sorted(self.winners.items()))
        return "; ".join([super().extra_repr(), *winners])


def _is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work. Only PyTorch serves them."""
    is_dual = torch.autograd.forward_ad._current_level >= 0
    return is_dual or torch._C._are_functorch_transforms_active()


def _autocast(x: Tensor) -> Any:
    kind = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


class _AcceleratedConv(_Accelerated):
    _kind = "conv"

    def _options(self) -> Options:
        return self.stride, self.padding, self.dilation, self.groups, self.padding_mode

    def _fits(self, x: Tensor) -> bool:
        rank = len(self.kernel_size)
        # Programs edit layers. What its constructor would not have left is for PyTorch to read.
        padding = self.stride if isinstance(self.padding, str) else self.padding
        for option in (self.stride, padding, self.dilation):
            if not isinstance(option, tuple) or len(option) != rank:
                return False
        if "_conv_forward" in self.__dict__:
            return False
        if not self.races and max(self.kernel_size) > LARGEST_FILTER[rank]:  # A race finds out.
            return False
        if self.padding_mode != "zeros":
            sides = border(self.padding, self.dilation, self.weight.shape[2:])
            if sides != list(self._reversed_padding_repeated_twice):
                return False
        return x.ndim - rank in (1, 2) and x.shape[-rank - 1] == self.groups


class _AcceleratedNorm(_Accelerated):
    def _options(self) -> Options:
        return self.normalized_shape, self.eps

    def _fits(self, x: Tensor) -> bool:
        return x.shape[-len(self.normalized_shape) :] == self.normalized_shape


class AcceleratedConv1d(_AcceleratedConv, nn.Conv1d):
    pass


class AcceleratedConv2d(_AcceleratedConv, nn.Conv2d):
    pass


class AcceleratedConv3d(_AcceleratedConv, nn.Conv3d):
    pass


class AcceleratedLayerNorm(_AcceleratedNorm, nn.LayerNorm):
    _kind = "layer_norm"


class AcceleratedRMSNorm(_AcceleratedNorm, nn.RMSNorm):
    _kind = "rms_norm"

    def forward(self, x: Tensor) -> Tensor:  # PyTorch gives this one's argument another name.
        return super().forward(x)

    def _arrays(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x, self.weight, None


_SWAPS = {
    nn.Conv1d: AcceleratedConv1d,
    nn.Conv2d: AcceleratedConv2d,
    nn.Conv3d: AcceleratedConv3d,
    nn.LayerNorm: AcceleratedLayerNorm,
    nn.RMSNorm: AcceleratedRMSNorm,
}


def swap(module: Any, races: bool) -> None:
    """Change a layer's class, if it is one of PyTorch's own: a subclass may compute anything."""
    kind = _SWAPS.get(type(module))
    if kind and (kind._kind != "conv" or module.groups == module.in_channels > 1):
        module.__class__ = kind
    if isinstance(module, _Accelerated):
        module.races, module.winners, module._lost = races, {}, {}
