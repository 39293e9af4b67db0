"""Tells a listener of code that is neither in memory nor stored, before it is compiled."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import functools
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from .._call import Meta
from .._store import code
from .base import Compiled, Target

T = TypeVar("T", bound=Target)
Compile = Callable[[T, Mapping[str, Any], Meta], Compiled]


class Unbuilt(NamedTuple):
    """A compilation that is still to be done. Code with no `digest` cannot be stored."""

    target: Target
    constants: Mapping[str, Any]
    operands: Meta
    digest: str | None


class _Missing(Exception):
    """Carries a digest out of the compiler's lock."""


Hearer = Callable[[Unbuilt], None]

hearer: contextvars.ContextVar[Hearer | None] = contextvars.ContextVar("hearer", default=None)
recent_seconds: collections.deque[float] = collections.deque(maxlen=4)  # Of those it heard of.


@contextlib.contextmanager
def heard_by(function: Hearer | None) -> Iterator[None]:
    """Call `function` before each compilation in the block. It may raise, to prevent that."""
    outer = hearer.set(function)
    try:
        yield
    finally:
        hearer.reset(outer)


def check(digest: str | None) -> None:
    """For a `reported` method to call once it knows that the code is not in memory."""
    if hearer.get() and not (digest and code.load(digest)):
        raise _Missing(digest)


def reported(compile: Compile[T]) -> Compile[T]:
    """Decorates `Target.compile`."""

    @functools.wraps(compile)
    def wrapper(target: T, constants: Mapping[str, Any], operands: Meta) -> Compiled:
        try:
            return compile(target, constants, operands)
        except _Missing as missing:
            unbuilt = Unbuilt(target, constants, operands, missing.args[0])
        if hear := hearer.get():
            hear(unbuilt)
        with heard_by(None):
            began = time.thread_time()
            compiled = compile(target, constants, operands)
            recent_seconds.append(time.thread_time() - began)
        return compiled

    return wrapper
