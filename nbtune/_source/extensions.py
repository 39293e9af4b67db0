"""What users have taught Numba: overloads, lowerings, types and rewrites.

A function need not name these to be compiled with them. One that is about a user's own function or
class counts wherever that is met. Any other, such as an overload of `np.sum`, counts everywhere.
"""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Iterable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from .. import _numba
from .._numba import Registration
from .checksum import is_opaque
from .folding import closure_of

if TYPE_CHECKING:
    from numba.core.dispatcher import Dispatcher

LIBRARY = "nbtune.kernels"


class Origin(enum.Enum):
    """Whose code something is."""

    PACKAGE = enum.auto()  # Python, Numba, NumPy and the like: a name and a version describe it.
    LIBRARY = enum.auto()  # The kernel library, which extends Numba for its own types alone.
    USER = enum.auto()


def home(value: object) -> str | None:
    """The module in which `value` was written."""
    if type(value) is FunctionType:  # `functools.wraps` overwrites `__module__`.
        return value.__globals__.get("__name__")
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return name if isinstance(name, str) else type(value).__module__


def origin(value: object) -> Origin:
    return _origin(home(value))


@functools.cache
def _origin(module: str | None) -> Origin:
    if f"{module}.".startswith(f"{LIBRARY}."):
        return Origin.LIBRARY
    return Origin.PACKAGE if is_opaque(module) else Origin.USER


# For each of Numba's tables: the table, how much of it has been read, and the users' part of that.
_read: dict[int, tuple[list[Any], int, list[Registration]]] = {}


class Extensions:
    """The users' registrations as they stand now."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        _numba.load_plugins()
        self.general: list[Registration] = []
        self._about: dict[int, list[Registration]] = collections.defaultdict(list)
        for each in _registrations(dispatcher):
            subjects = list(_subjects(each.about))
            for subject in subjects:
                self._about[id(subject)].append(each)
            if not subjects:
                self.general.append(each)

    def about(self, value: object) -> Sequence[Registration]:
        return self._about.get(id(value), ())


def _registrations(dispatcher: Dispatcher) -> Iterator[Registration]:
    for registry in _numba.registries(dispatcher):
        for name, table in _numba.tables(registry):
            _, start, kept = _read.get(id(table), (table, 0, []))
            if new := table[start:]:
                found = (_numba.registration(name, item) for item in new)
                kept = kept + [each for each in found if each and _is_users(each)]
                _read[id(table)] = table, start + len(new), kept
            yield from kept
    for name, key, content in _numba.class_registrations():
        if _has_users_code(key, 0) or _has_users_code(content, 2):
            yield Registration(name, () if key is None else (key,), content)


def _subjects(about: Sequence[object]) -> Iterator[object]:
    """Those of the things that a registration is about that are a user's own."""
    for each in about:
        if type(each) is tuple:
            yield from _subjects(each)
        elif origin(each) is Origin.USER:
            is_type = "Type" in _numba.class_names(type(each))
            yield type(each) if is_type else each


def _is_users(registration: Registration) -> bool:
    return _has_users_code(registration.content, 3) or _has_users_code(registration.about, 0)


def _has_users_code(value: Any, depth: int) -> bool:
    """Whether `value` is a user's, or one of Numba's wrappers around something that is.

    This sees each of Numba's thousands of registrations, so the common cases come first.
    """
    kind = type(value)
    inside: Iterable[object]
    if kind is FunctionType:
        source = _origin(value.__globals__.get("__name__"))
        if source is not Origin.PACKAGE or not value.__closure__ or not depth:
            return source is Origin.USER
        # Each ufunc registers methods that serve it alone, and so are part of what it is.
        captured = closure_of(value).values()
        inside = [each for each in captured if "UfuncBase" not in _numba.class_names(type(each))]
    elif kind is tuple:
        return any(_has_users_code(each, depth) for each in value)
    elif kind is str or value is None:
        return False
    elif (source := origin(value)) is not Origin.PACKAGE or not depth:
        return source is Origin.USER
    elif isinstance(value, type):
        return _has_users_methods(value)
    elif kind is functools.partial:
        inside = value.func, *value.args
    else:
        inside = _numba.templates_of(value)
    return any(_has_users_code(each, depth - 1) for each in inside)


@functools.cache
def _has_users_methods(kind: type) -> bool:
    """Whether a class that Numba made, such as a template, was made from a user's code."""
    members = vars(kind).values()
    methods: list[object] = [member for member in members if type(member) is FunctionType]
    methods += [member.__func__ for member in members if type(member) is staticmethod]
    return _has_users_code((*methods, *kind.__bases__), 1)
