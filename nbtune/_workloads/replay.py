"""Marks the functions whose calls a workload repeats."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Invocation(NamedTuple):
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def replayable(function: Callable[P, R]) -> Callable[P, R]:
    """Let workloads reach the kernels that `function` launches by calling it again.

    For a library's public functions, whose kernels take private objects that no file can hold.
    The function must be importable, and must work on arrays of any values.
    """

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        wrapper  # noqa: B018  Puts it in this frame, where `outermost` finds it.
        return function(*args, **kwargs)

    return wrapper


_CODE = replayable(print).__code__


def is_replayable(function: Any) -> bool:
    """Whether `function` is replayable, itself or under other decorators."""

    def is_ours(function: Any) -> bool:
        return getattr(function, "__code__", None) is _CODE

    return is_ours(inspect.unwrap(function, stop=is_ours))


def outermost() -> Invocation | None:
    """The first call of a replayable function on this thread's stack."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_code is _CODE:
            found = Invocation(*(frame.f_locals[name] for name in ("wrapper", "args", "kwargs")))
        frame = frame.f_back
    return found
