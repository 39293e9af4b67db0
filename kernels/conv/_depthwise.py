"""The public convolutions, and their gradients."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

from nbtune import replayable

from .._operands import Array, Bound, Layouts, Operation
from .._tracing import TRACE, traced
from ._backward import bind_backward
from ._forward import bind
from ._problem import Option, Padding
from ._stateful import bind_stateful

_FOR_SEQUENCES = "if x is a batch of sequences, (N, C, L), call kernels.depthwise1d"


def _bind_images(layouts: Layouts, options: tuple[Any, ...]) -> Bound:
    """`bind`, with a word for those who pass `conv1d`'s shapes, which also fit one image."""
    x, w, _ = layouts.inputs
    is_like_1d = False
    if w is not None and x.ndim == w.ndim == 3 and w.shape[1] == 1 and options[3] == "NCHW":
        filters, (batch, channels, _) = w.shape[0], x.shape
        is_multiple = channels > 1 and not filters % channels and filters != batch
        is_like_1d = filters == channels > 1 or is_multiple
    try:
        bound = bind(layouts, options, [2])
    except ValueError as error:
        if is_like_1d:
            raise ValueError(f"{error}; {_FOR_SEQUENCES}") from None
        raise
    if is_like_1d:
        bound.warning = (
            f"depthwise reads x of shape {x.shape} as one image, (C, H, W); {_FOR_SEQUENCES}. "
            "To keep this meaning with no warning, pass w as (C*m, 1, kh, kw)"
        )
    return bound


_NAMES = "x", "w", "bias"
_images = Operation(_bind_images, _NAMES, in_place=False).call
_sequences = Operation(partial(bind, ranks=[1]), _NAMES, in_place=False).call
_volumes = Operation(partial(bind, ranks=[3]), _NAMES, in_place=False).call
_chunks = Operation(bind_stateful, [*_NAMES, "state"], results=("out", "state")).call


@cache
def _gradients(needs: tuple[bool, ...]) -> Operation:
    outs = [f"out[{number}]" for number, needed in enumerate(needs) if needed]
    return Operation(partial(bind_backward, needs=needs), ["dy", "x", "w"], outs, in_place=False)


@replayable
def depthwise(
    x: Array,
    w: Array,
    stride: Option = 1,
    padding: Padding = 0,
    dilation: Option = 1,
    bias: Array | None = None,
    *,
    layout: str = "NCHW",
    activation: str | None = None,
    padding_mode: str = "zeros",
    out: Array | None = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """Convolve each channel with its own filters, as PyTorch's `conv2d(groups=C)` does.

    Args:
        x: Images, `(N, C, H, W)` or `(N, H, W, C)` by `layout`; `N` may be left out. float16,
            bfloat16, float32 or float64. Sums are kept in at least float32.
        w: Filters, `m` for each channel. For NCHW `(C*m, 1, kh, kw)` or `(C*m, kh, kw)`; for NHWC
            `(kh, kw, C*m)` or `(kh, kw, C, m)`. In x's dtype, or float32 if that has 16 bits.
        stride: An integer, or a pair for (rows, columns).
        padding: An integer or a pair, for both sides; `((top, bottom), (left, right))`; "valid"; or
            "same", which gives `ceil(size / stride)` outputs.
        dilation: An integer or a pair.
        bias: `(C*m,)`, added before the activation.
        layout: "NCHW" or "NHWC". An NCHW `x` that is stored channels last gives such a result.
        activation: None, "relu", "relu6", "gelu", "silu" or "hardswish".
        padding_mode: What the padding holds: "zeros", "reflect", "replicate" or "circular".
        out: Where to write the result. It must not overlap an input.
        stream: The CUDA stream to launch on.
        device: Where host arrays run: "auto", "cuda" or "cpu".

    Returns:
        `out`, or a new array of the same kind as `x`.
    """
    if TRACE.get():
        return traced(depthwise, locals())
    options = stride, padding, dilation, layout, activation, padding_mode
    return _images(options, out, stream, device, (x, w, bias))


@replayable
def depthwise1d(
    x: Array,
    w: Array,
    stride: Option = 1,
    padding: Padding = 0,
    dilation: Option = 1,
    bias: Array | None = None,
    *,
    layout: str = "NCL",
    activation: str | None = None,
    state: Array | None = None,
    padding_mode: str = "zeros",
    out: Array | None = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """`depthwise` for sequences, as PyTorch's `conv1d(groups=C)`.

    Args:
        x: `(N, C, L)`, or `(N, L, C)` for the layout "NLC"; `N` may be left out.
        w: Filters of up to 256 taps. For NCL `(C*m, 1, k)` or `(C*m, k)`; for NLC `(k, C*m)` or
            `(k, C, m)`.
        padding: An integer, `(before, after)`, "valid", "same", or "causal", with which an output
            sees no later input.
        state: For "causal": the `(k - 1) * dilation` inputs that came before x, in x's layout and
            dtype. It is read in place of the padding, and then updated to end with x.
    """
    if TRACE.get():
        return traced(depthwise1d, locals())
    options = stride, padding, dilation, layout, activation, padding_mode
    if state is None:
        return _sequences(options, out, stream, device, (x, w, bias))
    return _chunks(options, (out, state), stream, device, (x, w, bias, state))[0]


@replayable
def depthwise3d(
    x: Array,
    w: Array,
    stride: Option = 1,
    padding: Padding = 0,
    dilation: Option = 1,
    bias: Array | None = None,
    *,
    layout: str = "NCDHW",
    activation: str | None = None,
    padding_mode: str = "zeros",
    out: Array | None = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """`depthwise` for volumes, as PyTorch's `conv3d(groups=C)`. Options come in threes.

    Args:
        x: `(N, C, D, H, W)`, or `(N, D, H, W, C)` for the layout "NDHWC"; `N` may be left out.
        w: For NCDHW `(C*m, 1, kd, kh, kw)` or `(C*m, kd, kh, kw)`; for NDHWC `(kd, kh, kw, C*m)`
            or `(kd, kh, kw, C, m)`.
    """
    if TRACE.get():
        return traced(depthwise3d, locals())
    options = stride, padding, dilation, layout, activation, padding_mode
    return _volumes(options, out, stream, device, (x, w, bias))


@replayable
def depthwise_backward(
    dy: Array,
    x: Array,
    w: Array,
    stride: Option = 1,
    padding: Padding = 0,
    dilation: Option = 1,
    *,
    layout: str = "NCHW",
    padding_mode: str = "zeros",
    needs: Sequence[bool] = (True, True, True),
    out: Sequence[Array | None] | None = None,
    stream: Any = None,
    device: str | None = None,
) -> tuple[Array, Array, Array]:
    """The gradients of a convolution with no activation, whose rank the layout gives.

    dw and dbias are summed in at least float32, in a fixed order, so they repeat bit for bit.

    Args:
        dy: The gradient of the convolution's result, in x's dtype.
        needs: Which of the three to compute. The others are None.
        out: Where to write the three; each may be None.

    Returns:
        dx, with x's shape and dtype; and dw and dbias, with w's dtype.
    """
    if TRACE.get():
        return traced(depthwise_backward, locals())
    wanted = tuple(map(bool, _three("needs", needs, "booleans")))
    outs = (None,) * 3 if out is None else _three("out", out, "arrays or None")
    if any(each is not None and not needed for each, needed in zip(outs, wanted, strict=True)):
        raise ValueError("out has an array for a gradient that needs leaves out; pass None there")
    kept = tuple([each for each, needed in zip(outs, wanted, strict=True) if needed])
    if not kept:
        return None, None, None
    options, call = (stride, padding, dilation, layout, None, padding_mode), _gradients(wanted).call
    if len(kept) == 1:
        results = [call(options, kept[0], stream, device, (dy, x, w))]
    else:
        results = [*call(options, kept, stream, device, (dy, x, w))]
    dx, dw, dbias = [results.pop(0) if needed else None for needed in wanted]
    return dx, dw, dbias


def _three(name: str, value: Any, kind: str) -> Sequence[Any]:
    if not isinstance(value, tuple | list) or len(value) != 3:
        raise TypeError(f"{name} must be a tuple of three {kind}, for (dx, dw, dbias)")
    return value
