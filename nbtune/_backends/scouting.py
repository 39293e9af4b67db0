"""Lets a caller hear of code that is neither in memory nor stored, before it is compiled."""

from __future__ import annotations

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

from .._call import Meta
from .._settings import current_settings
from .._store import bundle, code
from .base import Compiled, Target

T = TypeVar("T", bound=Target)
Compile = Callable[[T, Mapping[str, Any], Meta], Compiled]


class Unbuilt(NamedTuple):
    """A compilation that is still to be done. Code with no `digest` cannot be stored."""

    target: Target
    constants: Mapping[str, Any]
    operands: Meta
    digest: str | None

    def build(self) -> Compiled:
        with handled_by(None):
            return self.target.compile(self.constants, self.operands)


class _Missing(Exception):
    """Carries a digest out of the compiler's lock."""


Handler = Callable[[Unbuilt], Compiled]
handler: contextvars.ContextVar[Handler | None] = contextvars.ContextVar("handler", default=None)


@contextlib.contextmanager
def handled_by(function: Handler | None) -> Iterator[None]:
    """Leave each compilation in the block to `function`, which builds it or raises."""
    outer = handler.set(function)
    try:
        yield
    finally:
        handler.reset(outer)


def check(digest: str | None) -> None:
    """For a `reported` method to call once it knows that the code is not in memory."""
    if handler.get() and not (digest and _is_stored(digest)):
        raise _Missing(digest)


def _is_stored(digest: str) -> bool:
    settings = current_settings()
    shipped = bundle.named(settings.bundle)
    return bool((shipped and shipped.code(digest)) or code.cached(settings.cache_dir, digest))


def reported(compile: Compile[T]) -> Compile[T]:
    """Decorates `Target.compile`, whose two arguments must be all that another process needs."""

    @functools.wraps(compile)
    def wrapper(target: T, constants: Mapping[str, Any], operands: Meta) -> Compiled:
        try:
            return compile(target, constants, operands)
        except _Missing as missing:
            unbuilt = Unbuilt(target, constants, operands, missing.args[0])
        return (handler.get() or Unbuilt.build)(unbuilt)

    return wrapper
