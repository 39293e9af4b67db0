"""What a depthwise kernel is told: a `ConvSpec` when it compiles, sizes and steps when it runs.

Sizes are not compiled in, so that shapes share code.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from math import gcd
from typing import Any, NamedTuple

import numpy as np

from .._expr import Program

Integer = Any  # Python's, or one that a kernel knows only at run time
Meta = Mapping[str, Any]  # a call's arguments and a config's values, by name

LAYOUTS = {1: ("NCL", "NLC"), 2: ("NCHW", "NHWC"), 3: ("NCDHW", "NDHWC")}
PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
LONG_SIDE = 64  # images whose sides are over half of this waste little of any tile
ZEROS, REFLECT, REPLICATE, CIRCULAR = range(len(PADDING_MODES))


class Dims(NamedTuple):
    """An array's shape, or its strides in elements, by the kernels' names for the axes.

    A sequence is one row of an image, and a volume is an image with several layers.
    """

    images: Integer
    rows: Integer
    columns: Integer
    channels: Integer
    layers: Integer


class FilterSteps(NamedTuple):
    """The weights' strides in elements."""

    rows: Integer
    columns: Integer
    channels: Integer


class ConvSizes(NamedTuple):
    """One convolution's extents."""

    batch: Integer
    height: Integer
    width: Integer
    out_height: Integer
    out_width: Integer
    channels: Integer  # of the output
    top: Integer  # rows of padding above the image
    left: Integer  # columns of padding
    biased: Integer  # 1 if there is a bias, else 0
    depth: Integer
    out_depth: Integer
    front: Integer  # layers of padding

    @property
    def planes(self) -> int:
        """Of the output, for each channel."""
        return self.batch * self.out_depth

    @property
    def outputs(self) -> int:
        return self.planes * self.out_height * self.out_width * self.channels


@dataclass(frozen=True)
class FilterAxis:
    """The filter along the layers, the rows or the columns.

    Outputs that are `spacing` apart read from one lattice of inputs, `dilation` apart, on which the
    filter is dense. A tile of such outputs reuses its inputs as if there were no dilation. Kernels
    number the lattice points that a tile needs as consecutive *slots*: tap `k` of the tile's output
    `i` reads slot `i * step + k`.

    The inputs lie `spread` apart, with zeros between them. That gives the gradient of a stride.
    """

    size: int
    stride: int
    dilation: int
    spread: int = 1

    @property
    def spacing(self) -> int:
        return self.dilation // gcd(self.stride, self.dilation)

    @property
    def step(self) -> int:
        return min(self.stride // gcd(self.stride, self.dilation), self.size)

    @property
    def reach(self) -> int:
        """How many inputs one output's window spans."""
        return (self.size - 1) * self.dilation + 1

    @property
    def pitch(self) -> int:
        """How far apart the windows of a tile's neighbouring outputs start."""
        return self.spacing * self.stride

    def slots(self, outputs: Integer) -> Integer:
        return (outputs - 1) * self.step + self.size

    def offset(self, slot: Integer) -> Integer:
        """How far a slot's input lies from the tile's first."""
        if self.pitch == self.step * self.dilation:
            return slot * self.dilation
        return slot // self.step * self.pitch + slot % self.step * self.dilation


@dataclass(frozen=True)
class ConvSpec:
    """A family of convolutions that one compiled kernel serves.

    Vectors run along the channels if `channels_last`, else along the rows. They are written
    `vector` elements at a time, and read `source_vector` at a time.
    """

    rows: FilterAxis
    columns: FilterAxis
    multiplier: int
    epilogue: Program
    channels_last: bool
    vector: int = 1
    source_vector: int = 1
    phase: int = 0  # CUDA, channels first: how far into a vector the first window starts
    taps_last: bool = False  # CUDA: whether each channel's weights lie together
    wide: bool = False  # CUDA: whether indices need 64 bits
    rank: int = 2
    layers: FilterAxis = FilterAxis(1, 1, 1)
    border: int = ZEROS  # the padding mode's number

    def __hash__(self) -> int:
        return self._hash  # a launch looks the spec up several times

    def __str__(self) -> str:
        def spelled(name: str) -> str:
            return "x".join(str(getattr(axis, name)) for axis in self.axes)

        words = [spelled("size")]
        for name in ("stride", "dilation", "spread"):
            if any(getattr(axis, name) > 1 for axis in self.axes):
                words.append(f"{name} {spelled(name)}")
        words += [f"multiplier {self.multiplier}"] * (self.multiplier > 1)
        words += [PADDING_MODES[self.border]] * (self.border != ZEROS)
        words += ["activated"] * bool(self.epilogue.steps)
        return " ".join([*words, LAYOUTS[self.rank][self.channels_last]])

    @cached_property
    def _hash(self) -> int:
        """Of numbers only, so that it stays right in a copy that another process unpickles."""
        return hash((self.rows, self.columns, self.channels_last, self.vector, self.phase))

    @property
    def taps(self) -> int:
        return self.layers.size * self.layer_taps

    @property
    def layer_taps(self) -> int:
        return self.rows.size * self.columns.size

    @property
    def axes(self) -> tuple[FilterAxis, ...]:
        """The filter along each of the caller's axes."""
        return (self.layers, self.rows, self.columns)[-self.rank :]

    @property
    def deep(self) -> bool:
        return self.rank == 3

    @property
    def plain(self) -> bool:
        """Whether each position of a layer holds the input of that number, or else a zero."""
        return self.border == ZEROS and self.rows.spread == self.columns.spread == 1

    @property
    def run(self) -> int:
        """The fewest outputs along a row whose windows advance by whole source vectors."""
        return self.source_vector // gcd(self.source_vector, self.columns.stride)

    @property
    def dtype(self) -> np.dtype:
        """What sums are accumulated in."""
        return np.dtype(self.epilogue.inputs[0])


def size_class(meta: Meta, bounds: tuple[int, ...]) -> tuple[int, ...]:
    """What calls that share a race have in common, though their sizes differ.

    That is the channels, how many of `bounds` the output's bytes reach, and for a small image its
    sides, rounded up to powers of two.
    """
    sizes: ConvSizes = meta["sizes"]
    size = sum(sizes.outputs * meta["out"].dtype.itemsize >= bound for bound in bounds)
    sides = (sizes.out_height, sizes.out_width) if meta["SPEC"].rank > 1 else ()
    return sizes.channels, size, *(min(1 << (side - 1).bit_length(), LONG_SIDE) for side in sides)


def flops(meta: Meta) -> int:
    return 2 * meta["sizes"].outputs * meta["SPEC"].taps


def nbytes(meta: Meta) -> int:
    """The least memory traffic: each input read once, and each output written once."""
    sizes: ConvSizes = meta["sizes"]
    pixels = sizes.batch * sizes.depth * sizes.height * sizes.width
    inputs = pixels * sizes.channels // meta["SPEC"].multiplier
    return (inputs + sizes.outputs) * meta["x"].dtype.itemsize
