"""Marks the functions whose calls a workload repeats."""

from __future__ import annotations

import contextvars
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Invocation(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


recordings: list[Any] = []  # Those under way, in any thread.
outermost: contextvars.ContextVar[Invocation | None] = contextvars.ContextVar("call", default=None)


def replayable(function: Callable[P, R]) -> Callable[P, R]:
    """Let workloads reach the kernels that `function` launches by calling it again.

    For a library's public functions, whose kernels take private objects that no file can hold.
    The function must be importable, and must work on arrays of any values.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if not recordings or outermost.get() is not None:
            return function(*args, **kwargs)
        previous = outermost.set(Invocation(wrapper, args, kwargs))
        try:
            return function(*args, **kwargs)
        finally:
            outermost.reset(previous)

    return wrapper
