"""The grid, block and shared memory of a launch, from the call, the config and the decorator."""

from __future__ import annotations

import operator
from typing import TYPE_CHECKING, Any

from .._config import cdiv

if TYPE_CHECKING:
    from .._call import Geometry, Meta
    from .._candidates import Entry

Dim3 = tuple[int, int, int]
FORALL_BLOCK = 256


def resolve(name: str, meta: Meta, asked: Geometry, entry: Entry) -> tuple[Dim3, Dim3, int]:
    """What the caller wrote comes first, then the config, then the decorator."""
    block = _first(meta, asked.block, entry.option("block", meta))
    if block is None:
        if asked.tasks is None:
            raise TypeError(
                f"{name} has no block size: put block= in its configs or on @autotune, "
                f"or launch it as {name}[grid, block](...)"
            )
        block = FORALL_BLOCK
    if "block" not in entry.candidate.signature.parameters:  # An argument of the caller's.
        meta["block"] = block
    threads = dim3("block", block)
    if asked.tasks is not None:
        grid = cdiv(_first(meta, asked.tasks, None), threads[0] * threads[1] * threads[2])
    elif (grid := _first(meta, asked.grid, entry.option("grid", meta))) is None:
        raise TypeError(
            f"{name} has no grid: pass grid= to @autotune, or launch it as {name}[grid](...) "
            f"or {name}.forall(n)(...)"
        )
    return (
        dim3("grid", grid),
        threads,
        operator.index(_first(meta, asked.sharedmem, entry.option("sharedmem", meta)) or 0),
    )


def _first(meta: Meta, asked: Any, fallback: Any) -> Any:
    value = fallback if asked is None else asked
    return value(meta) if callable(value) else value


def dim3(label: str, value: Any) -> Dim3:
    if type(value) is int and value >= 0:
        return value, 1, 1
    try:
        sizes = [*map(operator.index, value if isinstance(value, tuple | list) else [value])]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3 or min(sizes) < 0:
        raise ValueError(
            f"{label} must be an integer of 0 or more, or up to three, not {value!r}; "
            f"to divide and round up, use nbtune.cdiv"
        )
    x, y, z, *_ = *sizes, 1, 1
    return x, y, z


def nothing() -> None:
    """The launch of an empty grid."""
