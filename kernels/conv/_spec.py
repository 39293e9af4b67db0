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


class Dims(NamedTuple):
    """An array's shape, or its strides in elements, in the kernels' order of axes."""

    images: Integer
    rows: Integer
    columns: Integer
    channels: Integer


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

    @property
    def outputs(self) -> int:
        return self.batch * self.out_height * self.out_width * self.channels


@dataclass(frozen=True)
class FilterAxis:
    """The filter along the rows or the columns.

    Outputs that are `spacing` apart read from one lattice of inputs, `dilation` apart, on which the
    filter is dense. A tile of such outputs reuses its inputs as if there were no dilation. Kernels
    number the lattice points that a tile needs as consecutive *slots*: tap `k` of the tile's output
    `i` reads slot `i * step + k`.
    """

    size: int
    stride: int
    dilation: int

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

    def __hash__(self) -> int:
        return self._hash  # a launch looks the spec up several times

    def __str__(self) -> str:
        words = [f"{self.rows.size}x{self.columns.size}"]
        for name in ("stride", "dilation"):
            if (pair := (getattr(self.rows, name), getattr(self.columns, name))) != (1, 1):
                words.append(f"{name} {pair[0]}x{pair[1]}")
        words += [f"multiplier {self.multiplier}"] * (self.multiplier > 1)
        words += ["activated"] * bool(self.epilogue.steps)
        return " ".join([*words, "NHWC" if self.channels_last else "NCHW"])

    @cached_property
    def _hash(self) -> int:
        """Of numbers only, so that it stays right in a copy that another process unpickles."""
        return hash((self.rows, self.columns, self.channels_last, self.vector, self.phase))

    @property
    def taps(self) -> int:
        return self.rows.size * self.columns.size

    @property
    def run(self) -> int:
        """The fewest outputs along a row whose windows advance by whole source vectors."""
        return self.source_vector // gcd(self.source_vector, self.columns.stride)

    @property
    def dtype(self) -> np.dtype:
        """What sums are accumulated in."""
        return np.dtype(self.epilogue.inputs[0])


def shapes(meta: Meta) -> tuple[int, ...]:
    """The sizes that the best config depends on: all but the padding and the bias."""
    return meta["sizes"][:6]


def flops(meta: Meta) -> int:
    return 2 * meta["sizes"].outputs * meta["SPEC"].taps


def nbytes(meta: Meta) -> int:
    """The least memory traffic: each input read once, and each output written once."""
    sizes: ConvSizes = meta["sizes"]
    inputs = sizes.batch * sizes.height * sizes.width * sizes.channels // meta["SPEC"].multiplier
    return (inputs + sizes.outputs) * meta["x"].dtype.itemsize
