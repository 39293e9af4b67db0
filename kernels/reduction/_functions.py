"""The public functions: reductions as in NumPy, and softmax and the norms as in PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from nbtune import replayable

from .._expr import dtype_of
from .._operands import Call, repeats
from .._operands.caller import warn
from .._operands.views import components
from . import _rows
from ._operators import program_for
from ._rules import RULES, Axes, dtype_name, rows_of

Array = Any


def _run(
    name: str, inputs: tuple[Array, ...], out: Array, stream: Any, device: Any, **options: Any
) -> Array:
    """`inputs` are x and, for a norm, its weight and bias."""
    signature = repeats.signature(name, tuple(options.values()), stream, device, out, *inputs)
    if (result := repeats.run(signature, out, *inputs)) is not None:
        return result
    call = Call(out, stream, device, **dict(zip(("x", "weight", "bias"), inputs, strict=False)))
    recipe, (x, *parameters) = RULES[name](*call.inputs, **options), call.inputs
    if recipe.warning:
        warn(recipe.warning, RuntimeWarning)
    dtypes = [None if array is None else array.dtype for array in parameters]
    rows, (program, dtype, scalars) = recipe.rows, recipe.program(x.dtype, *dtypes)

    def after_x(*parameters: Array) -> list[Any]:
        return [*scalars, *[array for array in parameters if array is not None]]

    def repeat(y: Array, x: Array, *parameters: Array) -> None:
        bound([x, *after_x(*parameters)], (y,))

    y = call.output(rows.shape, dtype, rows.order, strided=True, may_overlap=True)
    operands = components(x) + after_x(*parameters)
    bound = _rows.run(program, operands, components(y), rows.axes, call.stream)
    if x.dtype.kind != "c" and not recipe.warning:
        repeats.remember(signature, (out, *inputs), (y, *call.inputs), repeat, rows.order)
    return call.finish()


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
    return _run("sum", (x,), out, stream, device, axis=axis, keepdims=keepdims)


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
    return _run("prod", (x,), out, stream, device, axis=axis, keepdims=keepdims)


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
    return _run("mean", (x,), out, stream, device, axis=axis, keepdims=keepdims)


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
    return _run("var", (x,), out, stream, device, axis=axis, keepdims=keepdims, ddof=ddof)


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
    return _run("max", (x,), out, stream, device, axis=axis, keepdims=keepdims)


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
    return _run("min", (x,), out, stream, device, axis=axis, keepdims=keepdims)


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
    return _run("argmax", (x,), out, stream, device, axis=axis, keepdims=keepdims)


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
    return _run("argmin", (x,), out, stream, device, axis=axis, keepdims=keepdims)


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
    call = Call(out, stream, device, x=x)
    rows = rows_of(call.inputs[0], axis, "kept" if keepdims else "dropped")
    program, operator = program_for(op, identity, dtype_name("x", call.inputs[0].dtype))
    y = call.output(
        rows.shape, dtype_of(program.output_dtypes[0]), rows.order, strided=True, may_overlap=True
    )
    _rows.run(program, call.inputs, [y], rows.axes, call.stream, operator)
    return call.finish()


@replayable
def softmax(
    x: Array, axis: Axes = -1, *, out: Array = None, stream: Any = None, device: str | None = None
) -> Array:
    """`exp(x) / sum(exp(x))` over an axis or a tuple of axes, without overflow.

    Elements masked with -inf give 0, and a row of nothing else gives NaN. Integers give float64.
    """
    return _run("softmax", (x,), out, stream, device, axis=axis)


@replayable
def log_softmax(
    x: Array, axis: Axes = -1, *, out: Array = None, stream: Any = None, device: str | None = None
) -> Array:
    """`x - log(sum(exp(x)))` over an axis or a tuple of axes, without overflow."""
    return _run("log_softmax", (x,), out, stream, device, axis=axis)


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
    return _run("layer_norm", (x, weight, bias), out, stream, device, eps=eps)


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
    return _run("rms_norm", (x, weight), out, stream, device, eps=eps)
