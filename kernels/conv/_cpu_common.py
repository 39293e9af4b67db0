"""What the CPU kernels share.

Each takes `x` and `out` as (batch, rows, columns, channels) and `w` as (rows, columns, channels),
with any strides, except that `out` is dense along the axis that vectors run on. `bias` is dense,
and empty if there is none. `padding` is (top, left).
"""

from __future__ import annotations

from typing import Any

from kernels import _cpu as simd
from kernels import _expr
from kernels._cpu import Pointer, Value, staged
from kernels.conv._form import Axis, Form

Array = Any

TASKS_PER_THREAD = 4  # so that a thread that was held up does not hold up the call
SMALLEST_TASK = 100_000  # multiply-adds: a few microseconds, which is what waking a thread takes

simd.compile_time(Axis)
simd.compile_time(Form)


@staged
def task_count(threads: Value, work: Value) -> Value:
    """How many tasks to cut `work` multiply-adds into."""
    most = simd.where(threads > 1, threads * TASKS_PER_THREAD, 1)
    return simd.maximum(1, simd.minimum(work // SMALLEST_TASK, most))


@staged
def elements(array: Pointer, strides: tuple[Value, ...]) -> list[Value]:
    """Strides in bytes as strides in elements."""
    return [stride // array.dtype.itemsize for stride in strides]


def activate(form: Form, sums: Value) -> Value:
    return _expr.evaluate(form.epilogue, [sums])[0]
