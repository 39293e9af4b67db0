"""What this process compiles with and for, in words, to say why other code does not fit it.

Whether code fits is never decided here: its digest does that.
"""

from __future__ import annotations

import hashlib

import numpy as np

from .. import _numba
from .._source.checksum import Versions
from .._version import __version__
from . import target_for
from .base import Target

GPU = "the GPU's architecture"


def toolchain_of(target: Target, capability: tuple[int, int] | None = None) -> dict[str, str]:
    """For the code of `target`. A GPU's `capability` is that of the current one by default."""
    found = Versions(target.versions()).in_words()
    found.pop(Versions.THREADS, None)
    found |= {"NumPy": np.__version__, "nbtune": __version__}
    found["the digest of Numba's settings"] = _short(_numba.switches())
    if target.needs_gpu:
        return found | {GPU: "sm_{}{}".format(*capability or target.machine({})[0])}
    _, name, features = target.machine({})
    return found | {"the processor": f"{name} with features {_short(features)}"}


def toolchain_here(on_gpu: bool, capability: tuple[int, int] | None = None) -> dict[str, str]:
    """For any `@cuda.jit` kernel, or any `@njit` function."""
    if on_gpu:
        from numba.cuda import jit
    else:
        from numba import njit as jit  # type: ignore[no-redef]

    return toolchain_of(target_for(jit(lambda: None)), capability)


def _short(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
