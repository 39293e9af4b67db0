"""Lets `kernels.fuse` see the library's own functions, as NumPy's protocols let it see NumPy's.

Each of them starts with `if TRACE.get(): return traced(function, locals())`. A decorator would add
a tenth to the time of a small call.
"""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# The trace that this thread is recording, if any.
TRACE: ContextVar[Any] = ContextVar("kernels.trace", default=None)


def traced(function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Hand a public function's call to the trace."""
    return TRACE.get().call_library(function, dict(arguments))
