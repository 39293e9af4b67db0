"""The arguments that the CPU kernel takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtune import Tuned

from .._simd import as_storage, team
from ._cpu_kernel import blocked
from ._plan import GemmProblem


def prepare(problem: GemmProblem) -> tuple[Tuned, Callable[..., tuple[Any, ...]]]:
    """The kernel, and what gives its arguments from flat A, B, output and operands."""
    # A row for n, m and each batch axis: its size, then each array's stride.
    rows = list(zip(problem.sizes[:-1], *problem.strides, strict=True))[::-1]
    axes = np.array(rows[:2] + [row for row in rows[2:] if row[0] > 1], np.int64)
    axes.flags.writeable = False
    constants = axes, math.prod(problem.sizes[:-3]), *problem.sizes[-3:], problem.spec

    def completed(*arrays: Any) -> tuple[Any, ...]:
        a, b, out, *operands = map(as_storage, arrays)
        return team(), a, b, out, tuple(operands), *constants

    return blocked, completed
