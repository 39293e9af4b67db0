"""The depthwise convolutions on tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch

from .. import conv
from ._activations import before_activation, kept_result
from ._operator import Derivative, Operator, Tensor, are_absent, cast, tensors

_FUNCTIONS = {1: conv.depthwise1d, 2: conv.depthwise, 3: conv.depthwise3d}
_WINDOW = (
    "int[] stride, int[] padding, str? padding_name, int[] dilation, str layout, "
    "str padding_mode, str? device"
)


class _Window(NamedTuple):
    """The operators' options. `padding` is before and after each axis, unless it has a name."""

    stride: Sequence[int]
    padding: Sequence[int]
    padding_name: str | None
    dilation: Sequence[int]
    layout: str
    padding_mode: str
    device: str | None

    def options(self) -> dict[str, Any]:
        """As the library's functions take them."""
        pairs = tuple(zip(self.padding[::2], self.padding[1::2], strict=True))
        return {
            "stride": tuple(self.stride),
            "padding": pairs if self.padding_name is None else self.padding_name,
            "dilation": tuple(self.dilation),
            "layout": self.layout,
            "padding_mode": self.padding_mode,
            "device": self.device,
        }


def _empty(rank: int, x: Tensor, w: Tensor, window: _Window) -> Tensor:
    if len(window.layout) != rank + 2 or x.ndim - rank not in (1, 2) or w.ndim - rank not in (1, 2):
        raise ValueError(
            f"x of shape {tuple(x.shape)} and w of shape {tuple(w.shape)} do not fit a "
            f"convolution in {rank} dimensions with layout {window.layout!r}"
        )
    is_last = window.layout.endswith("C")
    batch = x.shape[: -rank - 1]
    image = x.shape[len(batch) + (not is_last) :][:rank]
    taps = w.shape[:rank] if is_last else w.shape[-rank:]
    channels = math.prod(w.shape[rank:]) if is_last else w.shape[0]
    sizes = []
    for axis, (size, count) in enumerate(zip(image, taps, strict=True)):
        if window.padding_name in (None, "valid"):
            size = size + sum(window.padding[2 * axis : 2 * axis + 2])
            size = size - (count - 1) * window.dilation[axis]
        sizes.append((size - 1) // window.stride[axis] + 1)
    if is_last:
        return x.new_empty((*batch, *sizes, channels))
    if x.stride(len(batch)) != 1 or x.is_contiguous():
        return x.new_empty((*batch, channels, *sizes))
    shape = (*batch, channels, *sizes)
    order = (*range(len(batch)), *range(len(batch) + 1, x.ndim), len(batch))
    return torch.empty_permuted(shape, order, dtype=x.dtype, device=x.device)


def _placed(gradients: Iterable[Tensor], needs: Sequence[bool]) -> list[Tensor]:
    """With None for each that is not needed."""
    remaining = iter(gradients)
    return [next(remaining) if is_needed else None for is_needed in needs]


def _run_backward(
    dy: Tensor, x: Tensor, w: Tensor, needs: Sequence[bool], *window: Any, out: Any
) -> list[Tensor]:
    options = _Window(*window).options()
    found = conv.depthwise_backward(
        dy, x, w, **options, needs=needs, out=out and _placed(out, needs)
    )
    return [*compress(found, needs)]


def _empty_gradients(
    dy: Tensor, x: Tensor, w: Tensor, needs: Sequence[bool], *window: Any
) -> list[Tensor]:
    layout = _Window(*window).layout
    channels = dy.shape[-1 if layout.endswith("C") else 1 - len(layout)]
    shapes = compress([w.shape, (channels,)], needs[1:])
    return [*([torch.empty_like(x)] if needs[0] else []), *map(w.new_empty, shapes)]


_backward = Operator(
    f"depthwise_backward(Tensor dy, Tensor x, Tensor w, bool[] needs, {_WINDOW}) -> Tensor[]",
    _run_backward,
    _empty_gradients,
)


def _autocast(kind: str, x: Tensor, w: Tensor, bias: Tensor, *options: Any) -> Sequence[Any]:
    """float32 weights serve 16-bit inputs as they are, which saves a cast each way."""
    x = cast(x, torch.get_autocast_dtype(kind))
    dtype = torch.float32 if w.dtype is torch.float32 else x.dtype
    return x, cast(w, dtype), cast(bias, dtype), *options


def _operator(rank: int) -> Operator:
    function = _FUNCTIONS[rank]

    def run(x: Tensor, w: Tensor, bias: Tensor, activation: Any, *window: Any, out: Any) -> Tensor:
        options = _Window(*window).options()
        return function(x, w, bias=bias, activation=activation, **options, out=out)

    def empty(x: Tensor, w: Tensor, bias: Tensor, activation: Any, *window: Any) -> Tensor:
        return _empty(rank, x, w, _Window(*window))

    def setup(ctx: Any, inputs: Any, output: Tensor) -> None:
        x, w, bias, ctx.activation, *ctx.window = inputs
        ctx.save_for_backward(x, w, bias, kept_result(ctx.activation, output))

    def backward(ctx: Any, dy: Tensor, x: Tensor, w: Tensor, bias: Tensor, y: Tensor) -> Any:
        def unactivated() -> Tensor:
            return operator(x, w, bias, None, *ctx.window)

        dz = before_activation(ctx.activation, dy, y, unactivated, ctx.window[-1])
        needs = ctx.needs_input_grad[:3]
        return _placed(_backward(dz, x, w, needs, *ctx.window), needs)

    schema = f"{function.__name__}(Tensor x, Tensor w, Tensor? bias, str? activation, {_WINDOW})"
    operator = Operator(f"{schema} -> Tensor", run, empty, Derivative(setup, backward), _autocast)
    return operator


def _each(rank: int, option: Any) -> tuple[Any, ...]:
    """An option for each axis. Whatever is wrong with it is left for the library to name."""
    option = option.tolist() if isinstance(option, (np.ndarray, torch.Tensor)) else option
    items = tuple(option) if isinstance(option, (tuple, list, range)) else (option,)
    return items * rank if len(items) == 1 else items


def _sides(rank: int, padding: Any) -> tuple[Any, ...]:
    items = _each(rank, padding)
    pairs = [items] if (rank, len(items)) == (1, 2) else [_each(2, item) for item in items]
    if any(len(pair) != 2 for pair in pairs):
        raise ValueError(f"padding must have one or two integers for each axis, not {padding!r}")
    return tuple(side for pair in pairs for side in pair)


def _function(rank: int, usual_layout: str) -> Any:
    operator = _operator(rank)

    def call(
        x: Any,
        w: Any,
        stride: Any = 1,
        padding: Any = 0,
        dilation: Any = 1,
        bias: Any = None,
        *,
        layout: str = usual_layout,
        padding_mode: str = "zeros",
        activation: str | None = None,
        device: str | None = None,
        **others: Any,
    ) -> Any:
        if not ((arrays := tensors(x, w, bias)) and are_absent(arrays, **others)):
            return NotImplemented
        sides, name = ((), padding) if isinstance(padding, str) else (_sides(rank, padding), None)
        window = _each(rank, stride), sides, name, _each(rank, dilation), layout, padding_mode
        return operator(*arrays, activation, *window, device)

    return call


depthwise1d, depthwise, depthwise3d = (
    _function(1, "NCL"),
    _function(2, "NCHW"),
    _function(3, "NCDHW"),
)
