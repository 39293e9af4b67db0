"""Notices helpers whose compiled code no longer matches what they refer to.

Numba freezes a function's globals when it first compiles it, and keeps that code after they change,
as happens in a notebook. Code built on such a helper must not be saved under today's checksum.
"""

from __future__ import annotations

import hashlib
import sys
import weakref
from types import FunctionType, ModuleType
from typing import Any

_when_uncompiled: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def is_current(function: FunctionType, references: dict[str, Any], is_compiled: bool) -> bool:
    """Whether any code that Numba holds for `function` was built from these `references`."""
    state = {name: _snapshot(value) for name, value in references.items()}
    known = _when_uncompiled.get(function)
    if known is None and is_compiled:
        # Plain Numba got there first. The functions of an imported module are not redefined.
        imported = getattr(sys.modules.get(function.__module__), "__spec__", None) is not None
        return all(
            isinstance(value, ModuleType) or (callable(value) and imported)
            for value in references.values()
        )
    if known is None:
        _when_uncompiled[function] = state
    elif known != state:
        # Other dispatchers of the same function may hold code, so this is for good.
        _when_uncompiled[function] = "changed"
        return False
    return True


def _snapshot(value: Any) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_snapshot, value))
    if hasattr(type(value), "tobytes") and hasattr(value, "dtype"):
        return str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).digest()
    if value is None or isinstance(value, int | float | complex | str | bytes):
        return repr(value)
    try:
        return id(value), weakref.ref(value)
    except TypeError:
        return id(value)
