"""`kernels.depthwise`."""

from __future__ import annotations

from typing import Any, NamedTuple

from nbtune import replayable

from .. import _expr
from .._operands import Array, Bound, Layouts, Operation, dense_unless
from .._tracing import TRACE, traced
from ._problem import check_dtypes, describe, pair

Option = int | tuple[int, int] | list[int]


class ConvOptions(NamedTuple):
    """As `depthwise` takes them. `activation` may also be a program from a sum to a result."""

    stride: Option = 1
    padding: Option | str = 0
    dilation: Option = 1
    layout: str = "NCHW"
    activation: str | _expr.Program | None = None


def bind(layouts: Layouts, options: tuple[Any, ...]) -> Bound:
    """The inputs are x, w and the bias or None, and the options are `ConvOptions`."""
    stride, padding, dilation, layout, activation = options
    if not isinstance(layout, str) or layout not in ("NCHW", "NHWC"):
        raise ValueError(f"layout must be 'NCHW' or 'NHWC', not {layout!r}")
    if not isinstance(activation, str | _expr.Program | None):
        names = _expr.ACTIVATIONS
        raise TypeError(f"activation must be None or one of {names}, not {activation!r}")
    stride, dilation = pair("stride", stride, 1), pair("dilation", dilation, 1)
    padding = padding if isinstance(padding, str) else pair("padding", padding, 0)
    (x, w, bias), on_gpu = layouts.inputs, layouts.device is not None
    check_dtypes(x, w, bias, on_gpu)
    shapes = w.shape, bias and bias.shape
    problem = describe(
        x.shape, x.strides, x.dtype, *shapes, stride, padding, dilation, layout, activation
    )

    shape, inner, itemsize = problem.result_shape, problem.inner_axis, x.dtype.itemsize
    out = layouts.output(
        shape,
        x.dtype,
        problem.order,
        lambda out: shape[inner] == 1 or out.strides[inner] == itemsize,
    )
    w, bias = dense_unless(False, w), bias and dense_unless(False, bias)
    if not out.size:
        return Bound([out], [x, w, bias])
    if on_gpu:
        from ._cuda import bind_problem
    else:
        from ._cpu import bind_problem
    return bind_problem(problem, layout == "NCHW", out, x, w, bias)


_call = Operation(bind, ["x", "w", "bias"], in_place=False).call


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
    if TRACE.get():
        return traced(depthwise, locals())
    return _call((stride, padding, dilation, layout, activation), out, stream, device, (x, w, bias))
