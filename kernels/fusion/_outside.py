"""Notices when something that a function reads, other than its arguments, is bound anew."""

from __future__ import annotations

import contextlib
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

from .._names import names_in

Reader = Callable[[], Any]

_ABSENT = object()


class Outside:
    """The globals and closure variables that some functions name, and the attributes that they
    name of those and of `self`. Plans hold the values as constants."""

    def __init__(self, functions: Iterable[Callable[..., Any]] = ()) -> None:
        distinct = {id(function): function for function in functions}.values()
        self._readers = [reader for each in distinct for reader in _readers(each, [], set())]
        self._seen = [read() for read in self._readers]

    def has_changed(self) -> bool:
        return not all(map(operator.is_, map(operator.call, self._readers), self._seen))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not bound yet
        return None


def _readers(function: Any, bound: list[Any], visited: set[Any]) -> Iterator[Reader]:
    """`bound` are the objects that the function gets with every call, such as `self`."""
    if isinstance(function, partial):
        given = [*bound, *function.args, *function.keywords.values()]
        yield from _readers(function.func, given, visited)
    elif isinstance(function, MethodType):
        yield from _readers(function.__func__, [*bound, function.__self__], visited)
    elif hasattr(function, "__wrapped__"):
        yield from _readers(function.__wrapped__, bound, visited)
    elif isinstance(call := type(function).__call__, FunctionType):
        yield from _readers(call, [*bound, function], visited)
    elif isinstance(function, FunctionType) and (key := (function, *map(id, bound))) not in visited:
        visited.add(key)
        names, scope = names_in(function.__code__), function.__globals__
        variables: list[Reader] = [partial(scope.get, name) for name in names if name in scope]
        variables += [partial(_contents, cell) for cell in function.__closure__ or ()]
        yield from variables
        for owner in [*bound, *(read() for read in variables)]:
            for name in names:
                yield from _attribute_readers(owner, name, visited)


def _attribute_readers(owner: Any, name: str, visited: set[Any]) -> Iterator[Reader]:
    """Those that give the same object for as long as the attribute is left alone."""
    found = inspect.getattr_static(owner, name, _ABSENT)
    if isinstance(found, property):
        yield from _readers(found.fget, [owner], visited)
    elif found is _ABSENT and isinstance(owner, ModuleType):
        return  # Asking a module for what it lacks may import or warn.
    elif isinstance(found, MemberDescriptorType) or not hasattr(type(found), "__get__"):
        if _is_served(owner, name):
            yield partial(getattr, owner, name, None)
    elif hasattr(owner, "__dict__"):  # A method, which the instance may replace.
        yield partial(vars(owner).get, name)


def _is_served(owner: Any, name: str) -> bool:
    """Whether `owner` keeps such an attribute, if only behind `__getattr__` as PyTorch does."""
    with contextlib.suppress(Exception):
        return getattr(owner, name) is getattr(owner, name)
    return False
