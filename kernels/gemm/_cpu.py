"""The CPU operation set: the tiles and block sizes that compete, and when."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numba import njit

from kernels._cpu import REGISTERS, as_storage, team
from kernels.gemm._cpu_kernel import blocked
from kernels.gemm._plan import Plan
from nbtune import Config, autotune, bucket

Meta = Mapping[str, Any]

FEW_ROWS = 128  # above this, packing B always pays
RACE_WORK = 2**31  # multiply-adds: larger problems are tuned on a corner of this size

# Sums, a row of B and one element of A must all fit the registers.
VECTORS = REGISTERS // 8
CONFIGS = [
    Config(METHOD="packed", ROWS=6, VECTORS=VECTORS, DEPTH=512, BLOCK_KB=384),
    Config(METHOD="packed", ROWS=6, VECTORS=VECTORS, DEPTH=256, BLOCK_KB=192),
    Config(METHOD="packed", ROWS=12, VECTORS=VECTORS // 2, DEPTH=256, BLOCK_KB=384),
    Config(METHOD="direct", ROWS=6, VECTORS=VECTORS, DEPTH=32, BLOCK_KB=128),
    Config(METHOD="direct", ROWS=1, VECTORS=2 * VECTORS, DEPTH=8, BLOCK_KB=256),
    Config(METHOD="dots", ROWS=VECTORS, VECTORS=1, DEPTH=4096, BLOCK_KB=256),
]


def _suits(meta: Meta) -> bool:
    form, m = meta["FORM"], meta["m"]
    if meta["METHOD"] == "dots":
        return form.a.unit == form.b.unit == "k" and min(m, meta["n"]) <= FEW_ROWS
    if meta["METHOD"] == "direct":
        return form.b.unit == "mn" and m <= FEW_ROWS and (m == 1) == (meta["ROWS"] == 1)
    if m == 1:  # nothing reuses a packed B, so pack only what no other method can read
        readable = form.b.unit == "mn" or form.a.unit == form.b.unit == "k"
        return not readable and meta["DEPTH"] == CONFIGS[0]["DEPTH"]
    return True


def _corner(meta: Meta) -> dict[str, Any]:
    """Fewer batch elements, rows or columns of the same arrays, so that a race stays short."""
    sizes = {name: meta[name] for name in ("batch", "m", "n")}
    for name, least in (("batch", 2 * len(meta["team"])), ("m", 1024), ("n", 1024), ("m", 256)):
        others = sizes["batch"] * sizes["m"] * sizes["n"] // sizes[name] * max(meta["k"], 1)
        sizes[name] = min(sizes[name], max(least, RACE_WORK * len(meta["team"]) // 2 // others))
    return sizes


product = autotune(
    configs=CONFIGS,
    key=["team", bucket("batch"), bucket("m"), bucket("n"), bucket("k")],
    when=_suits,
    outputs=["out"],
    inputs=_corner,
    flops=lambda meta: 2 * meta["batch"] * meta["m"] * meta["n"] * meta["k"],
)(njit(nogil=True, error_model="numpy")(blocked))


def bind(arrays: list[Any], plan: Plan) -> tuple[Any, tuple[Any, ...]]:
    """The tuned kernel and its arguments, for flat A, B, output and operands."""
    a, b, out, *operands = [as_storage(x) if type(x) is np.ndarray else x for x in arrays]
    return product, (team(), a, b, out, tuple(operands), *plan.packed, plan.form)
