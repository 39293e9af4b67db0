"""The public functions: reductions as in NumPy, and softmax and the norms as in PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from nbtune import replayable
from nbtune.library import Layout

from .._expr import dtype_of
from .._operands import Array, Bound, Layouts, Operation, components
from .._tracing import TRACE, traced
from ._operators import frozen_operator, program_for
from ._rows import bind_rows
from ._rules import RULES, Axes, dtype_name, rows_of

_OPTIONS = {
    **dict.fromkeys(RULES, ("axis", "keepdims")),
    **dict.fromkeys(("var", "std"), ("axis", "keepdims", "ddof")),
    **dict.fromkeys(("softmax", "log_softmax"), ("axis",)),
    **dict.fromkeys(("layer_norm", "rms_norm"), ("eps",)),
}


def _parts(layout: Layout) -> list[Layout]:
    """The layouts of an array's `components`."""
    if layout.dtype.kind != "c":
        return [layout]
    part, on_gpu = np.finfo(layout.dtype).dtype, layout.device is not None
    starts = [(layout.misalignment + at) % 16 * on_gpu for at in (0, part.itemsize)]
    return [Layout(layout.shape, layout.strides, part, layout.device, False, at) for at in starts]


def bind(name: str, layouts: Layouts, options: tuple[Any, ...]) -> Bound:
    """One of `RULES`. The inputs are x and, for a norm, its weight and bias or None."""
    x, *parameters = layouts.inputs
    recipe = RULES[name](x, *parameters, **dict(zip(_OPTIONS[name], options, strict=True)))
    program, dtype, scalars = recipe.program(x.dtype, *(each and each.dtype for each in parameters))
    out = layouts.output(recipe.rows.shape, dtype, recipe.rows.order)
    reads: list[Any] = [*_parts(x), *(each.dtype for each in scalars), *filter(None, parameters)]
    rows = bind_rows(_parts(out), reads, program, recipe.rows.axes)

    def arguments(outputs: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
        given = [array for array in inputs[1:] if array is not None]
        return rows.arguments(components(*outputs), [*components(inputs[0]), *scalars, *given])

    return Bound([out], layouts.inputs, rows.tuned, arguments, recipe.warning)


def bind_reduce(op: Callable[..., Any], layouts: Layouts, options: tuple[Any, ...]) -> Bound:
    """`op` is a `frozen_operator`. The options are the identity, the axis and `keepdims`."""
    (x,), (identity, axis, keepdims) = layouts.inputs, options
    rows = rows_of(x, axis, "kept" if keepdims else "dropped")
    program, operator = program_for(op, identity, dtype_name("x", x.dtype))
    out = layouts.output(rows.shape, dtype_of(program.output_dtypes[0]), rows.order)
    return bind_rows([out], [x], program, rows.axes, operator)


_ARRAYS = {"layer_norm": ["x", "weight", "bias"], "rms_norm": ["x", "weight"]}
_CALLS = {name: Operation(partial(bind, name), _ARRAYS.get(name, ["x"])).call for name in RULES}


@lru_cache(maxsize=256)
def _reduce_call(op: Callable[..., Any]) -> Callable[..., Array]:
    return Operation(partial(bind_reduce, op), ["x"]).call


@replayable
def sum(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The sum over an axis, a tuple of axes or, by default, all of them, as `np.sum`.

    Integers and booleans are added in 64 bits, and half precision in float32. The rounding error
    does not grow with the number of elements.
    """
    if TRACE.get():
        return traced(sum, locals())
    return _CALLS["sum"]((axis, keepdims), out, stream, device, (x,))


@replayable
def prod(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The product over the given axes, as `np.prod`."""
    if TRACE.get():
        return traced(prod, locals())
    return _CALLS["prod"]((axis, keepdims), out, stream, device, (x,))


@replayable
def mean(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The mean over the given axes, as `np.mean`. That of integers is float64."""
    if TRACE.get():
        return traced(mean, locals())
    return _CALLS["mean"]((axis, keepdims), out, stream, device, (x,))


@replayable
def var(
    x: Array,
    axis: Axes = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The sum of squared deviations from the mean, divided by `count - ddof`, as `np.var`."""
    if TRACE.get():
        return traced(var, locals())
    return _CALLS["var"]((axis, keepdims, ddof), out, stream, device, (x,))


@replayable
def std(
    x: Array,
    axis: Axes = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The square root of `var`, as `np.std`."""
    if TRACE.get():
        return traced(std, locals())
    return _CALLS["std"]((axis, keepdims, ddof), out, stream, device, (x,))


@replayable
def max(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The largest value over the given axes, as `np.max`: NaN if there is one."""
    if TRACE.get():
        return traced(max, locals())
    return _CALLS["max"]((axis, keepdims), out, stream, device, (x,))


@replayable
def min(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The smallest value over the given axes, as `np.min`: NaN if there is one."""
    if TRACE.get():
        return traced(min, locals())
    return _CALLS["min"]((axis, keepdims), out, stream, device, (x,))


@replayable
def argmax(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The index of the first largest value, or of the first NaN, as `np.argmax`.

    Over several axes it is the index among them, flattened in C order.
    """
    if TRACE.get():
        return traced(argmax, locals())
    return _CALLS["argmax"]((axis, keepdims), out, stream, device, (x,))


@replayable
def argmin(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The index of the first smallest value, or of the first NaN. See `argmax`."""
    if TRACE.get():
        return traced(argmin, locals())
    return _CALLS["argmin"]((axis, keepdims), out, stream, device, (x,))


@replayable
def any(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """Whether any element over the given axes is not zero, as `np.any`. NaN is not zero."""
    if TRACE.get():
        return traced(any, locals())
    return _CALLS["any"]((axis, keepdims), out, stream, device, (x,))


@replayable
def all(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """Whether no element over the given axes is zero, as `np.all`."""
    if TRACE.get():
        return traced(all, locals())
    return _CALLS["all"]((axis, keepdims), out, stream, device, (x,))


@replayable
def logsumexp(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """`log(sum(exp(x)))` over the given axes, without overflow. No elements give -inf."""
    if TRACE.get():
        return traced(logsumexp, locals())
    return _CALLS["logsumexp"]((axis, keepdims), out, stream, device, (x,))


@replayable
def nansum(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The `sum` of the elements that are not NaN, as `np.nansum`."""
    if TRACE.get():
        return traced(nansum, locals())
    return _CALLS["nansum"]((axis, keepdims), out, stream, device, (x,))


@replayable
def nanmean(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The `mean` of the elements that are not NaN, as `np.nanmean`: NaN if there are none."""
    if TRACE.get():
        return traced(nanmean, locals())
    return _CALLS["nanmean"]((axis, keepdims), out, stream, device, (x,))


@replayable
def nanmax(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The largest value that is not NaN, as `np.nanmax`: NaN if there is none."""
    if TRACE.get():
        return traced(nanmax, locals())
    return _CALLS["nanmax"]((axis, keepdims), out, stream, device, (x,))


@replayable
def nanmin(
    x: Array,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """The smallest value that is not NaN, as `np.nanmin`: NaN if there is none."""
    if TRACE.get():
        return traced(nanmin, locals())
    return _CALLS["nanmin"]((axis, keepdims), out, stream, device, (x,))


@replayable
def reduce(
    x: Array,
    op: Callable[[Any, Any], Any],
    identity: float,
    axis: Axes = None,
    *,
    keepdims: bool = False,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """Combine the values over the given axes with `op`, in no particular order.

    `op` is a ufunc, or a function of two scalars that Numba can compile; it must be associative and
    commutative. `identity` is the value that `op` ignores, and the result for no elements. The
    result has the dtype of `x`, or for a ufunc that of its own `reduce`.
    """
    if TRACE.get():
        return traced(reduce, locals())
    return _reduce_call(frozen_operator(op))((identity, axis, keepdims), out, stream, device, (x,))


@replayable
def softmax(
    x: Array, axis: Axes = -1, *, out: Array = None, stream: Any = None, device: str | None = None
) -> Array:
    """`exp(x) / sum(exp(x))` over an axis or a tuple of axes, without overflow.

    Elements masked with -inf give 0, and a row of nothing else gives NaN. Integers give float64.
    """
    if TRACE.get():
        return traced(softmax, locals())
    return _CALLS["softmax"]((axis,), out, stream, device, (x,))


@replayable
def log_softmax(
    x: Array, axis: Axes = -1, *, out: Array = None, stream: Any = None, device: str | None = None
) -> Array:
    """`x - log(sum(exp(x)))` over an axis or a tuple of axes, without overflow."""
    if TRACE.get():
        return traced(log_softmax, locals())
    return _CALLS["log_softmax"]((axis,), out, stream, device, (x,))


@replayable
def layer_norm(
    x: Array,
    weight: Array = None,
    bias: Array = None,
    eps: float = 1e-5,
    *,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis.

    If `weight` or `bias` has several axes, over that many. The result has the dtype of `x`.
    """
    if TRACE.get():
        return traced(layer_norm, locals())
    return _CALLS["layer_norm"]((eps,), out, stream, device, (x, weight, bias))


@replayable
def rms_norm(
    x: Array,
    weight: Array = None,
    eps: float = 1e-6,
    *,
    out: Array = None,
    stream: Any = None,
    device: str | None = None,
) -> Array:
    """`x / sqrt(mean(x**2) + eps) * weight`, over the last axis or as many as `weight` has."""
    if TRACE.get():
        return traced(rms_norm, locals())
    return _CALLS["rms_norm"]((eps,), out, stream, device, (x, weight))
