"""PyTorch's functions and tensor methods on nodes, with PyTorch's meanings and dtypes.

They are known by name, so that PyTorch is never imported. Their parameters have its names too.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from .._expr import COMPARISONS, HALVES, Expr, activate, dtype_of, erf, name_of, operate, where
from ..reduction import RULES, rows_of, working_type
from . import _library, _numpy
from ._building import (
    Given,
    array,
    cast,
    concrete,
    elementwise,
    is_scalar,
    kind_of,
    operand,
    scalar,
    untraceable,
)
from ._graph import Node, make

Dims = int | Sequence[int] | None
Builder = Callable[..., Any]

# Keywords that NumPy's methods lack.
KEYWORDS = frozenset(
    {"dim", "keepdim", "unbiased", "correction", "dim0", "dim1", "start_dim", "end_dim"}
)
SYNONYMS = {"axis": "dim", "keepdims": "keepdim", "mat2": "other"}
_INTEGER, _FLOAT = 1, 2
_CATEGORIES = {"b": 0, "i": _INTEGER, "u": _INTEGER, "f": _FLOAT, "V": _FLOAT}
_INT64, _FLOAT32 = np.dtype(np.int64), np.dtype(np.float32)


class Extreme(NamedTuple):
    """What `max` and `min` give along an axis."""

    values: Any
    indices: Any


def from_pytorch(value: Any) -> Any:
    """NumPy's dtype for one of PyTorch's. Anything else is unchanged."""
    if type(value) is not getattr(sys.modules.get("torch"), "dtype", None):
        return value
    return dtype_of(name_of(str(value).removeprefix("torch.")))


def to_pytorch(dtype: np.dtype) -> Any:
    """PyTorch's dtype of the same name, if PyTorch is in use."""
    return getattr(sys.modules.get("torch"), dtype.name, dtype)


def is_member(name: str) -> bool:
    """Whether PyTorch is in use, and its tensors have this attribute."""
    return hasattr(getattr(sys.modules.get("torch"), "Tensor", None), name)


def _is_float(dtype: np.dtype) -> bool:
    return _CATEGORIES[dtype.kind] == _FLOAT


def _as_float(dtype: np.dtype) -> np.dtype:
    if _is_float(dtype):
        return dtype
    torch = sys.modules.get("torch")
    return from_pytorch(torch.get_default_dtype()) if torch else _FLOAT32


def _widened(dtype: np.dtype) -> np.dtype:
    return _FLOAT32 if dtype.name in HALVES else dtype


def _wider(a: np.dtype, b: np.dtype) -> np.dtype:
    if _CATEGORIES[a.kind] != _CATEGORIES[b.kind] or a == b:
        return max(a, b, key=lambda dtype: _CATEGORIES[dtype.kind])
    return np.promote_types(_widened(a), _widened(b))


def _number_dtype(number: Any) -> np.dtype:
    kind = kind_of(number)
    category = _CATEGORIES[(dtype_of(kind) if isinstance(kind, str) else np.dtype(kind)).kind]
    return (np.dtype(bool), _INT64, _as_float(_INT64))[category]


def _common(operands: Sequence[Any]) -> np.dtype:
    """Arrays without axes, and after them numbers, count only if they are of a higher category."""
    nodes = [x for x in operands if isinstance(x, Node)]
    ranks = [[x.dtype for x in nodes if bool(x.ndim) is has_axes] for has_axes in (True, False)]
    ranks.append([_number_dtype(x) for x in operands if is_scalar(x)])
    widest = [reduce(_wider, dtypes) for dtypes in ranks if dtypes]
    return max(widest, key=lambda dtype: _CATEGORIES[dtype.kind])


def _to(x: Any, dtype: np.dtype | None) -> Any:
    """An operand that NumPy's rules leave in `dtype`."""
    if isinstance(x, Node):
        return x if dtype is None or x.dtype == dtype else cast(x, dtype)
    return x if kind_of(x) in (int, float) or dtype is None else scalar(x, dtype)


def _promoted(*given: Given | None) -> list[Any]:
    operands = [x if x is None else operand(x) for x in given]
    dtype = _common([x for x in operands if x is not None])
    if all(x is None or is_scalar(x) for x in operands):
        return [x if x is None else scalar(x, dtype) for x in operands]
    return [x if x is None else _to(x, dtype) for x in operands]


def call(ufunc: np.ufunc, inputs: Sequence[Any]) -> Any:
    """`ufunc(*inputs)`, under PyTorch's promotion."""
    operands = list(map(operand, inputs))
    dtype = _common(operands)
    if _is_float(ufunc.resolve_dtypes((*[_INT64] * ufunc.nin, *[None] * ufunc.nout))[-1]):
        dtype = _as_float(dtype)
    operands = [_to(x, dtype) if isinstance(x, Node) else x for x in operands]
    # A number is not rounded to 16 bits, except to be compared.
    is_exact = any(map(is_scalar, operands)) and ufunc.__name__ not in COMPARISONS
    working = _widened(dtype) if is_exact and ufunc.nout == 1 else dtype
    result = _numpy.call(ufunc, [_to(x, working) for x in operands])
    return _to(result, dtype) if working != dtype and result.dtype == working else result


def _ufunc(ufunc: np.ufunc) -> Builder:
    if ufunc.nin == 1:
        return lambda input: call(ufunc, [input])
    return lambda input, other: call(ufunc, [input, other])


def _scaled(ufunc: np.ufunc) -> Builder:
    def run(input: Given, other: Given, *, alpha: Any = None) -> Node:
        if alpha is not None:
            other = other * alpha if is_scalar(other) else call(np.multiply, [other, alpha])
        return call(ufunc, [input, other])

    return run


def _divide(input: Given, other: Given, *, rounding_mode: str | None = None) -> Node:
    if rounding_mode not in (None, "floor"):
        raise untraceable(f"rounding_mode={rounding_mode!r}", "divide, and then round")
    return call(np.floor_divide if rounding_mode else np.divide, [input, other])


def _whole(ufunc: np.ufunc) -> Builder:
    return lambda input: call(ufunc if _is_float(input.dtype) else np.positive, [input])


def _pointwise(name: str, build: Callable[[Expr], Expr], x: Node, floats: bool = True) -> Node:
    """`build(x)` in at least single precision. With `floats`, integers become floats."""
    dtype = _as_float(x.dtype) if floats else x.dtype
    return elementwise(name, lambda value: build(value.astype(_widened(dtype))).astype(dtype), [x])


def _formula(name: str, build: Callable[[Expr], Expr], floats: bool = True) -> Builder:
    return lambda input: _pointwise(name, build, input, floats)


def _tanh_gelu(x: Expr) -> Expr:
    return 0.5 * x * (1 + operate("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def _gelu(input: Node, approximate: str = "none") -> Node:
    if approximate not in ("none", "tanh"):
        raise ValueError(f"approximate must be 'none' or 'tanh', not {approximate!r}")
    build = _tanh_gelu if approximate == "tanh" else partial(activate, "gelu")
    return _pointwise("gelu", build, input)


def _leaky_relu(input: Node, negative_slope: float = 0.01) -> Node:
    slope = concrete(negative_slope)
    return _pointwise("leaky_relu", lambda x: where(x > 0, x, x * slope), input)


def _softplus(input: Node, beta: float = 1, threshold: float = 20) -> Node:
    beta, threshold = concrete((beta, threshold))

    def build(x: Expr) -> Expr:
        return where(x * beta > threshold, x, operate("log1p", operate("exp", x * beta)) / beta)

    return _pointwise("softplus", build, input)


def _clamp(input: Given, min: Given | None = None, max: Given | None = None) -> Node:
    return _numpy.clip(*_promoted(input, min, max))


def _where(condition: Given, input: Given | None = None, other: Given | None = None) -> Node:
    if input is None or other is None:
        return _numpy.choose(condition)  # It refuses.
    return _numpy.choose(condition, *_promoted(input, other))


def _masked_fill(input: Given, mask: Given, value: Given) -> Node:
    x = array(input)
    filling = scalar(value, x.dtype) if is_scalar(value) else _to(array(value), x.dtype)
    return _numpy.choose(mask, filling, x)


def _dropout(input: Node, p: float = 0.5, training: bool = True) -> Node:
    if training and p:
        raise untraceable("dropout while training", "call eval() first, or pass training=False")
    return input


def _axes(dim: Dims, empty: Dims = None) -> Any:
    """`dim` as NumPy's `axis`. An empty one mostly means all the axes."""
    dim = concrete(dim)
    if not isinstance(dim, Sequence):
        return dim
    return empty if not dim else dim[0] if len(dim) == 1 else tuple(dim)


def _total(function: Any, of_integers: Any = None) -> Builder:
    def run(input: Node, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Node:
        is_float = _is_float(input.dtype)
        if not (is_float or dtype is not None or of_integers):
            raise TypeError(f"{function.__name__} needs floats, not {input.dtype}; pass dtype=")
        dtype = dtype if is_float or dtype is not None else _INT64
        own = _library.FUNCTIONS[function if is_float else of_integers or function]
        return own(input, _axes(dim), dtype, keepdims=keepdim)

    return run


def _reduction(name: str) -> Builder:
    def run(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
        x = _to(input, _as_float(input.dtype)) if name == "logsumexp" else input
        return _library.LIBRARY[name](x, _axes(dim), keepdims=keepdim)

    return run


def _logical(name: str) -> Builder:
    def run(input: Node, dim: Dims = None, keepdim: bool = False) -> Node:
        result = _library.LIBRARY[name](input, _axes(dim, ()), keepdims=keepdim)
        return _to(result, input.dtype if input.dtype == np.uint8 else None)

    return run


def _extreme(name: str, ufunc: np.ufunc) -> Builder:
    def run(input: Given, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
        if other is not None or not (dim is None or is_scalar(dim)):
            return call(ufunc, [input, dim if other is None else other])
        values = _reduction(name)(input, dim, keepdim)
        if dim is None:
            return values
        return Extreme(values, _reduction(f"arg{name}")(input, dim, keepdim))

    return run


def _spread(name: str) -> Builder:
    def run(
        input: Node,
        dim: Dims = None,
        unbiased: bool = True,
        keepdim: bool = False,
        *,
        correction: float | None = None,
    ) -> Node:
        dim, unbiased = (None, dim) if isinstance(dim, bool) else (dim, unbiased)
        ddof = int(unbiased) if correction is None else correction
        return _library.LIBRARY[name](input, _axes(dim), ddof=ddof, keepdims=keepdim)

    return run


def _vector_norm(
    x: Node, ord: Any = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Node:
    dtype = x.dtype if dtype is None else dtype
    if not _is_float(dtype):
        raise TypeError(f"norm needs floats, not {dtype}; pass dtype=")
    ord = 2 if (ord := concrete(ord)) in (None, "fro") else ord
    return _to(_library.vector_norm(_to(x, _widened(dtype)), ord, _axes(dim), keepdim), dtype)


def _norm(
    input: Node, p: Any = "fro", dim: Dims = None, keepdim: bool = False, dtype: Any = None
) -> Node:
    return _vector_norm(input, p, dim, keepdim, dtype=dtype)


def _normalize(input: Node, p: float = 2, dim: Dims = 1, eps: float = 1e-12) -> Node:
    return call(np.divide, [input, _clamp(_vector_norm(input, p, dim, True), eps)])


def _exponential(name: str) -> Builder:
    def run(input: Node, dim: int | None, dtype: Any = None) -> Node:
        if dim is None:
            raise untraceable(f"{name} without dim=", "name the axis")
        return _library.LIBRARY[name](_to(input, dtype), dim)

    return run


def _normalised(name: str, x: Node, shape: Any, eps: float, *given: Given | None) -> Node:
    shape = tuple(concrete(shape if isinstance(shape, Sequence) else [shape]))
    parameters = [None if each is None else array(each) for each in given]
    shapes = [x.shape[-len(shape) :], *(each.shape for each in parameters if each)]
    if any(each != shape for each in shapes):
        raise ValueError(
            f"normalized_shape is {shape}, so the input's last axes and any weight and bias must "
            f"have that shape, not {' and '.join(map(str, shapes))}"
        )
    rows = rows_of(x, tuple(range(-len(shape), 0)), "whole")
    recipe = RULES[name](x, *parameters, eps=eps)._replace(rows=rows, numbers=(rows.length, eps))
    return _library.node_for(name, recipe, x, *parameters)


def _layer_norm(
    input: Given,
    normalized_shape: Any,
    weight: Given | None = None,
    bias: Given | None = None,
    eps: float = 1e-5,
) -> Node:
    return _normalised("layer_norm", array(input), normalized_shape, eps, weight, bias)


def _rms_norm(
    input: Given, normalized_shape: Any, weight: Given | None = None, eps: float | None = None
) -> Node:
    x = array(input)
    eps = float(np.finfo(working_type(x.dtype)).eps) if eps is None else eps
    return _normalised("rms_norm", x, normalized_shape, eps, weight)


def _linear(input: Given, weight: Given, bias: Given | None = None) -> Node:
    return _library.matmul(input, _t(array(weight)), bias=bias)


def _convolution(
    layout: str,
    input: Given,
    weight: Given,
    bias: Given | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    x = array(input)
    if x.ndim != len(layout) or groups != x.shape[1]:
        raise untraceable(
            f"conv{len(layout) - 2}d, except on a batch with a group for each channel",
            "call it outside the fused function",
        )
    return _library.depthwise(
        x, weight, stride, padding, dilation, bias, layout=layout, rank=x.ndim - 2
    )


def _listed(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    """Sizes or axes, which come one by one or in a sequence."""
    return tuple(concrete(sizes[0] if sizes and isinstance(sizes[0], Sequence) else sizes))


def _axis(x: Node, dim: int) -> int:
    return rows_of(x, concrete(dim), "kept").axes[0]


def _t(input: Node) -> Node:
    return make("transpose", input, axes=tuple(range(input.ndim))[::-1])


def _transpose(input: Node, dim0: int, dim1: int) -> Node:
    return _numpy.FUNCTIONS[np.swapaxes](input, dim0, dim1) if input.ndim else input


def _reshape(input: Node, *sizes: Any, shape: Any = None) -> Node:
    if sizes and isinstance(sizes[0], np.dtype | type | str):
        raise untraceable("a view as another dtype", "do that outside the fused function")
    return _numpy.reshape(input, _listed(sizes if shape is None else (shape,)))


def _permute(input: Node, *axes: Any, dims: Any = None) -> Node:
    return _numpy.FUNCTIONS[np.transpose](input, _listed(axes if dims is None else (dims,)))


def _expand(input: Node, *sizes: Any) -> Node:
    wanted = _listed(sizes)
    ends = range(-len(wanted), 0)
    return _numpy.broadcast_to(
        input, [input.shape[at] if wanted[at] == -1 else wanted[at] for at in ends]
    )


def _flatten(input: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    x = input if input.ndim else _numpy.ravel(input)
    first, last = _axis(x, start_dim), _axis(x, end_dim) + 1
    if first >= last:
        raise ValueError(f"start_dim {start_dim} comes after end_dim {end_dim}")
    return _numpy.reshaped(x, (*x.shape[:first], math.prod(x.shape[first:last]), *x.shape[last:]))


def _squeeze(input: Node, dim: Dims = None) -> Node:
    axes = rows_of(input, _axes(dim, ()), "kept").axes
    sizes = (size for axis, size in enumerate(input.shape) if size != 1 or axis not in axes)
    return _numpy.reshaped(input, tuple(sizes))


def _split(tensor: Node, split_size_or_sections: Any, dim: int = 0) -> tuple[Node, ...]:
    sizes, length = concrete(split_size_or_sections), tensor.shape[_axis(tensor, dim)]
    if isinstance(sizes, Sequence) and sum(sizes) != length:
        raise ValueError(f"the sections {sizes} must add up to the axis's length, {length}")
    cuts = np.cumsum(sizes[:-1]) if isinstance(sizes, Sequence) else range(sizes, length, sizes)
    return tuple(_numpy.FUNCTIONS[np.split](tensor, list(cuts), dim))


def _chunk(input: Node, chunks: int, dim: int = 0) -> tuple[Node, ...]:
    length, chunks = input.shape[_axis(input, dim)], concrete(chunks)
    return _split(input, -(-length // chunks) or [0] * chunks, dim)


def _convert(input: Node, dtype: Any) -> Node:
    if not isinstance(dtype, np.dtype | Node):
        raise untraceable(f"Tensor.to({dtype!r})", "pass a dtype; move arrays outside the function")
    return _to(input, dtype.dtype if isinstance(dtype, Node) else dtype)


def _converting(name: str) -> Builder:
    return lambda input: _to(input, dtype_of(name))


_SAME_UFUNCS = """
    abs absolute negative exp exp2 expm1 log log2 log10 log1p sqrt sin cos tan sinh cosh tanh
    arcsin arccos arctan arctan2 hypot isnan isinf isfinite multiply true_divide floor_divide
    remainder fmod maximum minimum fmax fmin logaddexp copysign logical_not logical_and logical_or
    logical_xor bitwise_not bitwise_and bitwise_or bitwise_xor
"""
_UFUNCS = {
    **{name: getattr(np, name) for name in _SAME_UFUNCS.split()},
    **{"neg": np.negative, "mul": np.multiply, "atan2": np.arctan2},
    **{"asin": np.arcsin, "acos": np.arccos, "atan": np.arctan},
    **{"lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal},
    **{"eq": np.equal, "ne": np.not_equal},
}
_CASTS = {"float": "float32", "double": "float64", "half": "float16", "bfloat16": "bfloat16"}
_CASTS |= {"long": "int64", "int": "int32", "bool": "bool"}

FUNCTIONS: dict[str, Builder] = {
    **{name: _ufunc(ufunc) for name, ufunc in _UFUNCS.items()},
    **{name: _whole(getattr(np, name)) for name in ("floor", "ceil", "trunc")},
    **{name: _formula(name, partial(activate, name)) for name in ("silu", "hardswish")},
    **{name: _formula(name, partial(activate, name), False) for name in ("relu", "relu6")},
    "add": _scaled(np.add),
    "sub": _scaled(np.subtract),
    "div": _divide,
    "pow": lambda input, exponent: call(np.power, [input, exponent]),
    "square": lambda input: call(np.power, [input, 2]),
    "round": lambda input, *, decimals=0: _numpy.round_(input, decimals),
    "reciprocal": _formula("reciprocal", lambda x: 1 / x),
    "rsqrt": _formula("rsqrt", lambda x: 1 / operate("sqrt", x)),
    "erf": _formula("erf", erf),
    "sigmoid": _formula("sigmoid", lambda x: 1 / (1 + operate("exp", -x))),
    "gelu": _gelu,
    "leaky_relu": _leaky_relu,
    "softplus": _softplus,
    "hardtanh": lambda input, min_val=-1, max_val=1: _clamp(input, min_val, max_val),
    "dropout": _dropout,
    **dict.fromkeys(("clamp", "clip"), _clamp),
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "where": _where,
    "masked_fill": _masked_fill,
    "zeros_like": lambda input, *, dtype=None: _numpy.full_like(input, 0, dtype),
    "ones_like": lambda input, *, dtype=None: _numpy.full_like(input, 1, dtype),
    "full_like": lambda input, fill_value, *, dtype=None: _numpy.full_like(
        input, fill_value, dtype
    ),
    "sum": _total(np.sum, np.sum),
    "nansum": _total(np.nansum, np.sum),
    "prod": _total(np.prod, np.prod),
    "mean": _total(np.mean),
    "nanmean": _total(np.nanmean),
    **{name: _spread(name) for name in ("var", "std")},
    **{name: _logical(name) for name in ("any", "all")},
    **{name: _reduction(name) for name in ("argmax", "argmin", "logsumexp")},
    **{f"a{name}": _reduction(name) for name in ("max", "min")},
    "max": _extreme("max", np.maximum),
    "min": _extreme("min", np.minimum),
    "count_nonzero": lambda input, dim=None: FUNCTIONS["sum"](cast(input, bool), dim),
    "linalg_vector_norm": _vector_norm,
    "norm": _norm,
    "normalize": _normalize,
    **{name: _exponential(name) for name in ("softmax", "log_softmax")},
    "layer_norm": _layer_norm,
    "rms_norm": _rms_norm,
    **dict.fromkeys(("matmul", "mm", "bmm"), lambda input, other: _library.product(input, other)),
    "outer": lambda input, vec2: _library.outer(input, vec2),
    "linear": _linear,
    **{f"conv{len(each) - 2}d": partial(_convolution, each) for each in ("NCL", "NCHW", "NCDHW")},
    "t": _t,
    "transpose": _transpose,
    "permute": _permute,
    **dict.fromkeys(("reshape", "view"), _reshape),
    "expand": _expand,
    "flatten": _flatten,
    "squeeze": _squeeze,
    "unsqueeze": lambda input, dim: _numpy.FUNCTIONS[np.expand_dims](input, dim),
    "split": _split,
    "chunk": _chunk,
    "clone": lambda input: _numpy.copy(input),
    **dict.fromkeys(("contiguous", "detach"), lambda input: input),
    "to": _convert,
    "type_as": lambda input, other: _convert(input, array(other)),
    **{method: _converting(name) for method, name in _CASTS.items()},
    "size": lambda input, dim=None: input.shape if dim is None else input.shape[dim],
    "dim": lambda input: input.ndim,
    "numel": lambda input: input.size,
}
