"""What the processor that Numba compiles for can do."""

from __future__ import annotations

import platform

import numpy as np
from numba.core import codegen, config
from numpy.typing import DTypeLike


def _features() -> frozenset[str]:
    # NUMBA_CPU_FEATURES and NUMBA_CPU_NAME=generic override the host, as they do in Numba.
    listed = config.CPU_FEATURES
    if listed is None:
        listed = codegen.get_host_cpu_features()
    return frozenset(name[1:] for name in listed.split(",") if name.startswith("+"))


FEATURES = _features()
X86 = platform.machine().lower() in ("x86_64", "amd64")
ARM = platform.machine().lower() in ("aarch64", "arm64")

VECTOR_BYTES = 64 if "avx512f" in FEATURES else 32 if "avx" in FEATURES else 16
REGISTERS = 32 if "avx512f" in FEATURES or ARM else 16
CONVERTS_HALF = ARM or {"f16c", "avx"} <= FEATURES


def lanes_of(dtype: DTypeLike) -> int:
    """How many values of a compute dtype fill one vector register."""
    return VECTOR_BYTES // np.dtype(dtype).itemsize
