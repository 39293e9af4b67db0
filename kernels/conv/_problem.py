"""Checks a call's shapes and options against PyTorch's rules, and works out its geometry."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from .. import _expr
from ._spec import LAYOUTS, PADDING_MODES, ZEROS, ConvSizes, ConvSpec, Dims, FilterAxis

Shape = tuple[int, ...]
Pair = tuple[int, int]
Option = int | Sequence[int]
Padding = int | str | Sequence[int | Sequence[int]]

LARGEST_FILTER = {1: 256, 2: 63, 3: 63}
LARGEST_OPTION = 2**31 - 1
_ACCUMULATORS = {
    "float16": "float32",
    "bfloat16": "float32",
    "float32": "float32",
    "float64": "float64",
}
_SEVERAL = {1: "an integer", 2: "an integer or a pair of them", 3: "an integer or three of them"}
_FILTERS = {1: "k", 2: "kh, kw", 3: "kd, kh, kw"}


class ConvOptions(NamedTuple):
    """As the public functions take them. `activation` may be a program from a sum to a result."""

    stride: Option = 1
    padding: Padding = 0
    dilation: Option = 1
    layout: str = "NCHW"
    activation: str | _expr.Program | None = None
    padding_mode: str = "zeros"


@dataclass(frozen=True, eq=False)
class ConvProblem:
    """One convolution, of any rank. Kernels see every array as `Dims`."""

    spec: ConvSpec
    x_shape: Dims
    out_shape: Dims
    padding: tuple[Pair, ...]  # before and after the layers, the rows and the columns
    axes: Shape  # of the caller's x and out: the batch if there is one, the image's, the channels
    result_shape: Shape  # in the caller's order
    taps_last: bool  # whether each channel's weights lie together

    def sizes(self, biased: bool = False) -> ConvSizes:
        x, out, (front, top, left) = self.x_shape, self.out_shape, (p[0] for p in self.padding)
        return ConvSizes(*x[:3], *out[1:4], top, left, int(biased), x.layers, out.layers, front)

    def dims(self, values: Sequence[int], missing: int) -> Dims:
        """A shape or strides of the caller's, with `missing` for the axes that it lacks."""
        return _dims([values[axis] for axis in self.axes], self.spec.rank, missing)

    @cached_property
    def inner_axis(self) -> int:
        """The caller's axis that vectors run along."""
        return self.axes[-1 if self.spec.channels_last else -2]

    @cached_property
    def order(self) -> Shape:
        """The caller's axes from slowest to fastest in a new result."""
        *others, channels = self.axes
        if not self.spec.channels_last:
            others.insert(len(others) - self.spec.rank, channels)
        return self.axes if self.spec.channels_last else tuple(others)

    @property
    def copied(self) -> tuple[Pair, ...]:
        """The padding that holds copies of inputs."""
        return ((0, 0),) * 3 if self.spec.border == ZEROS else self.padding

    def is_dense(self, layout: Any) -> bool:
        """Whether an array's elements are neighbours along the axis that vectors run along."""
        axis = self.inner_axis
        return layout.shape[axis] == 1 or layout.strides[axis] == layout.dtype.itemsize


def _dims(values: Sequence[int], rank: int, missing: int) -> Dims:
    layers, rows, columns = (missing, missing, *values[-rank - 1 : -1])[-3:]
    return Dims(values[0] if len(values) > rank + 1 else missing, rows, columns, values[-1], layers)


def _items(value: Any) -> list[Any]:
    return list(value) if isinstance(value, tuple | list) or np.ndim(value) else [value]


def per_axis(name: str, value: Any, least: int, rank: int) -> Shape:
    """An option for each of `rank` axes, from an integer or a sequence of one or of `rank`."""
    if len(items := _items(value)) not in (1, rank):
        raise ValueError(f"{name} must be {_SEVERAL[rank]}, not {value!r}")
    if not all(map(_is_index, items)):
        raise TypeError(f"{name} must be {_SEVERAL[rank]}, not {value!r}")
    numbers = tuple(map(operator.index, items))
    if not least <= min(numbers) <= max(numbers) <= LARGEST_OPTION:
        raise ValueError(f"{name} must be at least {least} and below 2**31, not {value!r}")
    return numbers * (rank // len(numbers))


def _is_index(item: Any) -> bool:
    return hasattr(item, "__index__") and not isinstance(item, bool) and not np.ndim(item)


def pair(name: str, value: Any, least: int) -> Shape:
    """An option for (rows, columns), from an integer or a sequence of one or two."""
    return per_axis(name, value, least, 2)


def _padding(value: Any, rank: int) -> str | tuple[int | Shape, ...]:
    """A name, or for each axis an integer or the pair (before, after)."""
    if isinstance(value, str):
        return value
    items = _items(value)
    if rank == 1 and len(items) == 2:
        items = [items]
    if not any(isinstance(item, tuple | list) or np.ndim(item) for item in items):
        return per_axis("padding", value, 0, rank)
    if len(items) != rank:
        raise ValueError(
            f"padding must have one (before, after) for each of {rank} axes, not {value!r}"
        )
    return tuple(pair("each axis's padding", item, 0) for item in items)


def rank_of(layout: Any, ranks: Sequence[int] = tuple(LAYOUTS)) -> int:
    """How many axes a filter has in a layout, which must be of one of these `ranks`."""
    for rank in ranks:
        if isinstance(layout, str) and layout in LAYOUTS[rank]:
            return rank
    names = " or ".join(repr(name) for rank in ranks for name in LAYOUTS[rank])
    raise ValueError(f"layout must be {names}, not {layout!r}")


def checked(options: Sequence[Any], ranks: Sequence[int] = tuple(LAYOUTS)) -> ConvOptions:
    """`ConvOptions` in one spelling, with a tuple for each of the first three."""
    stride, padding, dilation, layout, activation, mode = options
    rank = rank_of(layout, ranks)
    if not isinstance(activation, str | _expr.Program | None):
        names = _expr.ACTIVATIONS
        raise TypeError(f"activation must be None or one of {names}, not {activation!r}")
    if not isinstance(mode, str) or mode not in PADDING_MODES:
        raise ValueError(f"padding_mode must be one of {PADDING_MODES}, not {mode!r}")
    stride, dilation = per_axis("stride", stride, 1, rank), per_axis("dilation", dilation, 1, rank)
    return ConvOptions(stride, _padding(padding, rank), dilation, layout, activation, mode)


def check_dtypes(x: Any, w: Any, bias: Any) -> None:
    name = _name(x.dtype)
    if name not in _ACCUMULATORS:
        raise TypeError(f"x must be float16, float32, float64 or bfloat16, not {name}")
    if w is None:
        raise TypeError("w must be an array, not None")
    for label, array in (("w", w), ("bias", bias)):
        if array is not None and _name(array.dtype) not in (name, _ACCUMULATORS[name]):
            wider = " or float32" * (x.dtype.itemsize == 2)
            raise TypeError(
                f"{label} must have x's dtype {name}{wider}, not {array.dtype}; cast one"
            )


@lru_cache(maxsize=64)
def _name(dtype: np.dtype) -> str:
    return dtype.name  # NumPy takes 2 us to spell it


def _by(sizes: Sequence[int]) -> str:
    return " x ".join(map(str, sizes))


def _filter(w: Shape, channels: int, layout: str, rank: int) -> tuple[Shape, int]:
    """The filter's sizes, and the multiplier."""
    names = _FILTERS[rank]
    if layout[1] == "C":
        expected = f"(C*m, 1, {names}) or (C*m, {names})"
        valid = len(w) == rank + 1 or (len(w) == rank + 2 and w[1] == 1)
        sizes, outputs = w[-rank:], math.prod(w[:1])
    else:
        expected = f"({names}, C*m) or ({names}, C, m)"
        valid = len(w) == rank + 1 or (len(w) == rank + 2 and w[rank] == channels)
        sizes, outputs = w[:rank], math.prod(w[rank:])
    if not valid or not outputs or outputs % channels:
        raise ValueError(
            f"w must have shape {expected} for layout {layout!r}, "
            f"where x has C = {channels} channels, not {w}"
        )
    if not 1 <= min(sizes) <= max(sizes) <= LARGEST_FILTER[rank]:
        limit = f"{LARGEST_FILTER[rank]} {'on each side' if rank > 1 else 'taps'}"
        raise ValueError(f"w's filter must be 1 to {limit}, not {_by(sizes)}")
    return sizes, outputs // channels


def _sides(padding: Any, image: Sequence[int], filters: Sequence[FilterAxis]) -> list[Pair]:
    """The padding before and after each axis."""
    if not isinstance(padding, str):
        return [(each, each) if isinstance(each, int) else each for each in padding]
    if padding == "valid":
        return [(0, 0)] * len(image)
    if padding == "causal" and len(image) == 1:
        return [(filters[0].reach - 1, 0)]
    if padding != "same":
        others = {1: "a pair, 'causal', ", 2: "a pair, ", 3: "three of them, "}[len(image)]
        raise ValueError(f"padding must be an integer, {others}'same' or 'valid', not {padding!r}")
    pairs = zip(image, filters, strict=True)
    extras = [max(axis.reach - 1 - (size - 1) % axis.stride, 0) for size, axis in pairs]
    return [(extra // 2, extra - extra // 2) for extra in extras]


def _check_border(mode: str, image: Sequence[int], sides: Sequence[Pair]) -> None:
    for size, each in zip(image, sides, strict=True):
        if max(each) > (most := {"reflect": size - 1, "circular": size}.get(mode, math.inf)):
            raise ValueError(
                f"padding_mode={mode!r} can pad x's axis of {size} by at most {most}, "
                f"not {max(each)}; use less padding or another mode"
            )


@lru_cache(maxsize=1024)
def describe(
    x: Shape,
    x_strides: Shape,
    dtype: np.dtype,
    w: Shape,
    bias: Shape | None,
    stride: Shape,
    padding: Padding,
    dilation: Shape,
    layout: str,
    activation: str | _expr.Program | None,
    padding_mode: str = "zeros",
) -> ConvProblem:
    """The problem that these shapes and `checked` options pose, or an error that says why not."""
    rank = len(layout) - 2
    if len(x) - rank not in (1, 2):
        shape = ", ".join(layout)
        raise ValueError(f"x must have shape ({shape}) or ({shape[3:]}), not {x}")
    names = layout[-len(x) :]
    axes = tuple(names.index(name) for name in "NDHWLC" if name in names)
    *rest, channels = ordered = [x[axis] for axis in axes]
    batch, image = rest[:-rank], rest[-rank:]
    if not math.prod(image) * channels:
        raise ValueError(f"x may have an empty batch, but no other empty axis; its shape is {x}")
    sizes, multiplier = _filter(w, channels, layout, rank)
    if bias is not None and bias != (channels * multiplier,):
        raise ValueError(f"bias must have shape {(channels * multiplier,)}, not {bias}")

    filters = [
        FilterAxis(size, step, gap if size > 1 else 1)
        for size, step, gap in zip(sizes, stride, dilation, strict=True)
    ]
    sides = _sides(padding, image, filters)
    _check_border(padding_mode, image, sides)
    padded = [size + sum(each) for size, each in zip(image, sides, strict=True)]
    if any(axis.reach > size for axis, size in zip(filters, padded, strict=True)):
        raise ValueError(
            f"w's filter spans {_by([axis.reach for axis in filters])} with its dilation, which "
            f"must fit in x's padded {('length', 'image', 'volume')[rank - 1]} of {_by(padded)}"
        )
    counts = [(n - axis.reach) // axis.stride + 1 for axis, n in zip(filters, padded, strict=True)]
    out_shape = (*batch, *counts, channels * multiplier)

    if layout[-1] == "C":
        channels_last = channels * multiplier > 1
    else:
        channels_last = (
            min(channels, math.prod(image)) > 1 and x_strides[axes[-1]] == dtype.itemsize
        )
    if not isinstance(activation, _expr.Program):
        activation = _expr.epilogue(_ACCUMULATORS[dtype.name], activation=activation)
    layers, rows, columns = (*[FilterAxis(1, 1, 1)] * 2, *filters)[-3:]
    border = PADDING_MODES.index(padding_mode if any(map(any, sides)) else "zeros")
    return ConvProblem(
        ConvSpec(
            rows,
            columns,
            multiplier,
            activation,
            channels_last,
            rank=rank,
            layers=layers,
            border=border,
        ),
        _dims(ordered, rank, 1),
        _dims(out_shape, rank, 1),
        ((0, 0), (0, 0), *sides)[-3:],
        axes,
        tuple(out_shape[axes.index(axis)] for axis in range(len(x))),
        layout[1] == "C",
    )
