"""Lets `kernels.fuse` see the library's own functions, as NumPy's protocols let it see NumPy's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

# The trace that this thread is recording, if any.
TRACE: ContextVar[Any] = ContextVar("kernels.trace", default=None)


def traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    """A public function as `kernels` exports it: while tracing, its calls go to the trace."""

    @functools.wraps(function)
    def dispatch(*args: Any, **kwargs: Any) -> Any:
        if (trace := TRACE.get()) is None:
            return function(*args, **kwargs)
        return trace.call_library(function, args, kwargs)

    dispatch.__module__ = "nbtune.kernels"  # where pickle will find it
    return dispatch
