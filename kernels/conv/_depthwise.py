"""The public function."""

from __future__ import annotations

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

from nbtune import replayable

from .. import _expr
from .._operands import Call
from ._problem import check_dtypes, describe, pair

Array = Any
Option = int | tuple[int, int] | list[int]


class Prepared(NamedTuple):
    """A checked call: `tuned(*arguments, **keywords)` fills what `call.finish()` returns.

    `tuned` is None if the result is empty.
    """

    call: Call
    tuned: Any
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


@cache
def back_end(cuda: bool) -> Any:
    """The module that has `tuned` and `launch_of`."""
    return import_module("._cuda" if cuda else "._cpu", __package__)


def prepare(
    x: Array,
    w: Array,
    stride: Option = 1,
    padding: Option | str = 0,
    dilation: Option = 1,
    bias: Array | None = None,
    *,
    layout: str = "NCHW",
    activation: str | _expr.Program | None = None,
    out: Array | None = None,
    stream: Any = None,
    device: str | None = None,
    quick: bool = False,
) -> Prepared:
    """Everything that `depthwise` does before it launches.

    `activation` may also be a program from one sum to one result of its dtype. With `quick`,
    `tuned` is a shortcut that can only be called.
    """
    if not isinstance(layout, str) or layout not in ("NCHW", "NHWC"):
        raise ValueError(f"layout must be 'NCHW' or 'NHWC', not {layout!r}")
    options = (
        pair("stride", stride, 1),
        padding if isinstance(padding, str) else pair("padding", padding, 0),
        pair("dilation", dilation, 1),
    )
    call = Call(out, stream, device, x=x, w=w, bias=bias)
    x, w, bias = call.inputs
    check_dtypes(x, w, bias, call.cuda)
    bias_shape = None if bias is None else bias.shape
    problem = describe(
        x.shape, x.strides, x.dtype, w.shape, bias_shape, *options, layout, activation
    )

    shape, order, inner = problem.result_shape, problem.order, problem.inner_axis
    result = call.output(shape, x.dtype, order, strided=True)
    if not problem.out_shape.images:
        return Prepared(call, None, (), {})
    if shape[inner] > 1 and result.strides[inner] != x.dtype.itemsize:
        result = call.output(shape, x.dtype, order)
    bias = None if bias is None else call.contiguous(bias)
    module = back_end(call.cuda)
    w = call.contiguous(w)
    shortcut, arguments = module.launch_of(call, problem, layout, x, w, bias, result)
    keywords = {"stream": call.stream} if call.cuda else {}
    return Prepared(call, shortcut if quick else module.tuned, arguments, keywords)


@replayable
def depthwise(
    x: Array,
    w: Array,
    stride: Option = 1,
    padding: Option | str = 0,
    dilation: Option = 1,
    bias: Array | None = None,
    *,
    layout: str = "NCHW",
    activation: str | None = None,
    out: Array | None = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """Convolve each channel with its own filters, as PyTorch's `conv2d(groups=C)` does.

    Args:
        x: Images, `(N, C, H, W)` or `(N, H, W, C)` by `layout`; `N` may be left out. float16,
            float32, float64 or, on CUDA, bfloat16. Sums are kept in at least float32.
        w: Filters of x's dtype, `m` for each channel. For NCHW `(C*m, 1, kh, kw)` or
            `(C*m, kh, kw)`; for NHWC `(kh, kw, C*m)` or `(kh, kw, C, m)`.
        stride: An integer, or a pair for (rows, columns).
        padding: Zeros on each side, as an integer or a pair; or "valid"; or "same", at stride 1.
        dilation: An integer or a pair.
        bias: `(C*m,)`, added before the activation.
        layout: "NCHW" or "NHWC". An NCHW `x` that is stored channels last gives such a result.
        activation: None, "relu", "relu6", "gelu", "silu" or "hardswish".
        out: Where to write the result. It must not overlap an input.
        stream: The CUDA stream to launch on.
        device: Where host arrays run: "auto", "cuda" or "cpu".

    Returns:
        `out`, or a new array of the same kind as `x`.
    """
    if activation is not None and not isinstance(activation, str):
        raise TypeError(
            f"activation must be None or one of {_expr.ACTIVATIONS}, not {activation!r}"
        )
    call, tuned, arguments, keywords = prepare(
        x,
        w,
        stride,
        padding,
        dilation,
        bias,
        layout=layout,
        activation=activation,
        out=out,
        stream=stream,
        device=device,
        quick=True,
    )
    if tuned is not None:
        tuned(*arguments, **keywords)
    return call.finish()
