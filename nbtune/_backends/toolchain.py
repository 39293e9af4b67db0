"""What this process compiles with and for, in words, to say why other code does not fit it.

Whether code fits is never decided here: its digest does that.
"""

from __future__ import annotations

import contextlib
import hashlib
from collections.abc import Mapping
from pathlib import Path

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
        from numba import njit as jit

    return toolchain_of(target_for(jit(lambda: None)), capability)


def changes(then: Mapping[str, str], now: Mapping[str, str], verb: str) -> list[str]:
    """A phrase for each tool that differs."""
    found = []
    for name in (name for name in {**now, **then} if then.get(name) != now.get(name)):
        old, new = then.get(name, "none"), now.get(name, "none")
        if name == Versions.THREADS:
            found.append(f"{verb} with {old} thread{'s' * (old != '1')}, now {new}")
        elif name.startswith("the "):
            found.append(f"{name} was {old}, now {new}")
        else:
            found.append(f"{verb} with {name} {old}, now {new}")
    return found


def file_of(target: Target) -> dict[str, str]:
    """The file that defines a function, as a path from `sys.path`, with a digest of its text."""
    path, module = Path(target.python.__code__.co_filename), target.python.__module__ or ""
    depth = module.removeprefix("nbtune.").count(".") + 1 + (path.stem == "__init__")
    digest = file_digest(path)
    return {"/".join(path.parts[-depth:]): digest} if digest else {}


def file_digest(path: Path) -> str | None:
    with contextlib.suppress(OSError):
        return _short(path.read_bytes())
    return None


def _short(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:8]
