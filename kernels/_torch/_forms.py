"""Each kind of layer as two functions of `(x, weight, bias, options)`: PyTorch's, and ours.

Ours lays its result out as PyTorch does, since a model may go on to `view` it.
"""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from . import _conv, _reductions
from ._operator import Tensor

Options = tuple[Any, ...]


def border(padding: Any, dilation: Any, taps: Any) -> list[int]:
    """A layer's padding as `functional.pad` takes it."""
    if padding == "valid":
        return [0, 0] * len(taps)
    reaches = [gap * (size - 1) for gap, size in zip(dilation, taps, strict=True)]
    totals = reaches if padding == "same" else [2 * side for side in padding]
    return [side for total in totals[::-1] for side in (total // 2, total - total // 2)]


def _conv_on_pytorch(x: Tensor, weight: Tensor, bias: Tensor, options: Options) -> Tensor:
    stride, padding, dilation, groups, mode = options
    if mode != "zeros" and padding != "valid":
        x, padding = functional.pad(x, border(padding, dilation, weight.shape[2:]), mode), 0
    convolve = (torch.conv1d, torch.conv2d, torch.conv3d)[len(stride) - 1]
    return convolve(x, weight, bias, stride, padding, dilation, groups)


def _conv_on_kernels(
    x: Tensor, weight: Tensor, bias: Tensor, options: Options, device: str | None
) -> Tensor:
    stride, padding, dilation, _, mode = options
    convolve = (_conv.depthwise1d, _conv.depthwise, _conv.depthwise3d)[len(stride) - 1]
    x = x.contiguous(memory_format=memory_format(x, weight))
    return convolve(x, weight, stride, padding, dilation, bias, padding_mode=mode, device=device)


def memory_format(x: Tensor, weight: Tensor) -> Any:
    """That of a convolution's result, by the rule that most of PyTorch's back ends follow."""
    if x.ndim == weight.ndim > 3 and (_is_channels_last(x) or _is_channels_last(weight)):
        return torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    return torch.contiguous_format


def _is_channels_last(tensor: Tensor) -> bool:
    return tensor.stride(1) == 1 and (tensor.stride(2) > 1 or tensor.stride(-1) > 1)


def _layer_norm_on_pytorch(x: Tensor, weight: Tensor, bias: Tensor, options: Options) -> Tensor:
    return functional.layer_norm(x, options[0], weight, bias, options[1])


def _layer_norm_on_kernels(
    x: Tensor, weight: Tensor, bias: Tensor, options: Options, device: str | None
) -> Tensor:
    shape, eps = options
    if weight is None and bias is None and len(shape) > 1:
        rows = x.flatten(-len(shape)).contiguous()
        return _reductions.layer_norm(rows, eps=eps, device=device).view(x.shape)
    return _reductions.layer_norm(x.contiguous(), weight, bias, eps, device=device)


def _rms_norm_on_pytorch(x: Tensor, weight: Tensor, bias: None, options: Options) -> Tensor:
    return functional.rms_norm(x, options[0], weight, options[1])


def _rms_norm_on_kernels(
    x: Tensor, weight: Tensor, bias: None, options: Options, device: str | None
) -> Tensor:
    shape, eps = options
    if eps is None:
        eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps
    if weight is None and len(shape) > 1:
        rows = x.flatten(-len(shape)).contiguous()
        return _reductions.rms_norm(rows, eps=eps, device=device).view(x.shape)
    return _reductions.rms_norm(x.contiguous(), weight, eps, device=device)


ON_PYTORCH = {
    "conv": _conv_on_pytorch,
    "layer_norm": _layer_norm_on_pytorch,
    "rms_norm": _rms_norm_on_pytorch,
}
ON_KERNELS = {
    "conv": _conv_on_kernels,
    "layer_norm": _layer_norm_on_kernels,
    "rms_norm": _rms_norm_on_kernels,
}
