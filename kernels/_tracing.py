"""Lets the layers above the operations take over a call of one of the library's functions.

For `kernels.fuse`, each function starts with `if TRACE.get(): return traced(function, locals())`.
A decorator would add a tenth to the time of a small call. For PyTorch they need no line at all:
`torch.compile` is given a substitute, and `Operation.call` finds the caller on the stack.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import FrameType
from typing import Any

from nbtune.library import hide_from_dynamo

Function = Callable[..., Any]

# The trace that this thread is recording, if any.
TRACE: ContextVar[Any] = ContextVar("kernels.trace", default=None)

_MOST_FRAMES = 4  # between a public function and `as_operator`

_operators: dict[int, Function] = {}  # By the id of a public function's code.


def traced(function: Function, arguments: dict[str, Any]) -> Any:
    """Hand a public function's call to the trace."""
    return TRACE.get().call_library(function, dict(arguments))


def show_to_pytorch(function: Function, operator: Function | None) -> None:
    """Say what PyTorch is to make of a public function. With no `operator`, it is a graph break.

    `operator` takes the function's arguments, and gives NotImplemented for a call that it leaves.
    """

    def substitute(*args: Any, **kwargs: Any) -> Any:
        result = operator(*args, **kwargs)  # type: ignore[misc]
        return _plainly(function, args, kwargs) if result is NotImplemented else result

    if operator is None:
        hide_from_dynamo(function)
    elif _operators.setdefault(id(function.__code__), operator) is operator:
        hide_from_dynamo(function, substitute)


@hide_from_dynamo
def _plainly(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return function(*args, **kwargs)


def as_operator() -> Any:
    """The result of the public call under way, from its PyTorch operator; or NotImplemented."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_MOST_FRAMES):
        if frame is None:
            break
        if operator := _operators.get(id(code := frame.f_code)):
            values, count = frame.f_locals, code.co_argcount + code.co_kwonlyargcount
            return operator(**{name: values[name] for name in code.co_varnames[:count]})
        frame = frame.f_back
    return NotImplemented
