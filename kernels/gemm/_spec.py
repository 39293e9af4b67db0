"""What a kernel is compiled for. Sizes and strides are run-time arguments and no part of it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import numpy as np

from .._codegen import compile_time
from .._expr import Program


@dataclass(frozen=True)
class MatrixAccess:
    """How a kernel may read A or B."""

    dtype: np.dtype
    unit: str  # the axis with adjacent elements: "k", "mn" (A's m or B's n), or "none"
    aligned: bool  # on CUDA: whether every run along that axis is whole, aligned 16-byte vectors

    def __str__(self) -> str:
        return f"{self.dtype}:{self.unit}{':aligned' * self.aligned}"


@compile_time
@dataclass(frozen=True, eq=False)  # hashing by identity saves 2 us a call: make them with `spec_of`
class GemmSpec:
    a: MatrixAccess
    b: MatrixAccess
    accumulator: np.dtype
    epilogue: Program  # from the sum and the operands to the result; no 16-bit float at either end
    operand_steps: tuple[int | None, ...]  # each operand's stride along a row, if it is 0 or 1
    tensor_cores: bool  # whether the dtypes and the precision allow them
    is_smooth: bool = field(compare=False)  # whether the epilogue keeps rounding errors small

    def __str__(self) -> str:
        return f"{self.a}@{self.b}{'+epilogue' * bool(self.epilogue.steps)}"


spec_of = cache(GemmSpec)


def tolerance(meta: Mapping[str, Any]) -> float | None:
    """A race's `atol`. Configs add in different orders, which `floor` or `1 / x` would expose."""
    spec = meta["SPEC"]
    return None if spec.is_smooth or spec.accumulator.kind != "f" else math.inf
