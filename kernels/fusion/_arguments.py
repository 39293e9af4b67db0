"""A call's arguments, sorted into arrays, numbers, and the form that a plan is made for.

Arguments and results may be trees: tuples, lists and dicts, nested to any depth.
"""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from .._operands import has_memory, take
from ._graph import is_number

Form = tuple[Any, ...]

OPTIONS = ("out", "stream", "device")
CONTAINERS = ("tuple", "list", "dict")
_PYTORCHS_VALUES = ("torch.dtype", "torch.Size")
_HARMLESS = ("__dict__", "__weakref__", "__new__", "__init__", "__repr__", "__str__")


@dataclass(frozen=True)
class ObjectName:
    """What a state keeps of an argument that is not data, such as a function."""

    text: str

    @classmethod
    def of(cls, value: Any) -> ObjectName:
        if isinstance(value, ObjectName):
            return value
        if isinstance(value, enum.Enum):
            return cls(f"{type(value).__name__}.{value.name}")
        name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
        return cls(name or str(value))


class _Keys(tuple[Any, ...]):
    """A dict's keys or a named tuple's fields, with the types that `==` would overlook.

    A state keeps no types, so a plain tuple matches any.
    """

    kinds: Any
    __hash__ = tuple.__hash__

    def __eq__(self, other: object) -> bool:
        return tuple.__eq__(self, other) is True and self.kinds == getattr(
            other, "kinds", self.kinds
        )


def _keys(keys: Iterable[Any], kinds: Any) -> _Keys:
    result = _Keys(keys)
    result.kinds = kinds
    return result


def is_array(value: Any) -> bool:
    return not isinstance(value, np.generic | type) and has_memory(value)


def check_meaning(name: str, array: object) -> None:
    """Refuse a subclass of `ndarray` that may compute otherwise, as `np.matrix` does for `*`."""
    if isinstance(array, np.ndarray) and _adds_behaviour(type(array).__mro__):
        take(name, array)  # It has a better hint for some.
        raise TypeError(
            f"{name} is a {type(array).__name__}, whose operations may differ from those of a "
            f"plain array; pass it through np.asarray first"
        )


@cache
def _adds_behaviour(bases: tuple[type, ...]) -> bool:
    own = [base for base in bases if base not in np.memmap.__mro__]
    return any(
        hasattr(type(member), "__get__") and name not in _HARMLESS
        for base in own
        for name, member in vars(base).items()
    )


def _is_passed_by_value(value: Any) -> bool:
    return is_number(value) and not isinstance(value, bool | np.bool_ | enum.Enum)


@cache
def _type_name(kind: type) -> str:
    if issubclass(kind, np.generic):
        return np.dtype(kind).name
    return "int" if issubclass(kind, int) else "float"


class Arguments:
    """`arrays` and `numbers` go by names such as "layers[0]". `form` is hashable.

    Calls of one form differ only in the contents and strides of arrays, and the values of numbers.
    """

    __slots__ = ("arrays", "form", "numbers", "values")

    def __init__(self, names: Iterable[str], values: Iterable[Any]) -> None:
        self.arrays: dict[str, Any] = {}
        self.numbers: dict[str, Any] = {}
        self.values = values
        self.form: Form = tuple(map(self._take, names, values))

    def _take(self, name: str, value: Any) -> Form:
        kind: Any = type(value)
        if kind is np.ndarray:
            self.arrays[name] = value
            return "array", value.shape, value.dtype
        if kind is float or _is_passed_by_value(value):
            self.numbers[name] = value
            return "number", _type_name(kind)
        if value is None or kind is bool or kind is str:
            return "value", value
        if kind is dict:
            items = [self._take(f"{name}[{key!r}]", item) for key, item in value.items()]
            return "dict", _keys(value, [*map(type, value)]), *items
        if kind is tuple or kind is list or is_named_tuple(value):
            items = [self._take(f"{name}[{i}]", item) for i, item in enumerate(value)]
            fields = () if kind is tuple or kind is list else _keys(value._fields, kind)
            return "list" if kind is list else "tuple", fields, *items
        if is_array(value):
            check_meaning(name, value)
            self.arrays[name] = value
            array = take(name, value)
            return "array", array.shape, array.dtype
        is_function = callable(value) and isinstance(value, Hashable)
        is_constant = isinstance(value, np.bool_ | np.dtype | enum.Enum | ObjectName)
        if is_function or is_constant or f"{kind.__module__}.{kind.__name__}" in _PYTORCHS_VALUES:
            return "object", value, kind  # Members of two enums of integers may be equal.
        raise TypeError(
            f"{name} has type {kind.__name__}, but a fused function takes arrays, real numbers, "
            f"strings, None, dtypes, enums, functions, and tuples, lists and dicts of them"
        )

    def objects(self) -> list[object]:
        """The functions, enums, keys and classes in the call, from which more can be read."""
        found: list[object] = []
        pending = list(self.form)
        while pending:
            tag, first, *rest = pending.pop()
            if tag == "object":
                found.append(first)
            elif tag in CONTAINERS:
                found += first if tag == "dict" else [first.kinds] if type(first) is _Keys else []
                pending += rest
        return found

    def replaced(
        self, signature: inspect.Signature, arrays: Iterable[Any], numbers: Iterable[Any]
    ) -> inspect.BoundArguments:
        """The same call with other arrays and numbers, which are given in order."""
        arrays, numbers = iter(arrays), iter(numbers)

        def replace(leaf: Any) -> Any:
            if _is_passed_by_value(leaf):
                return next(numbers)
            return next(arrays) if is_array(leaf) else leaf

        values = zip(signature.parameters, mapped(list(self.values), replace), strict=True)
        return inspect.BoundArguments(signature, dict(values))


class Parameters:
    """A function's signature, and `out=`, `stream=` and `device=` unless it has such names."""

    def __init__(self, signature: inspect.Signature) -> None:
        self.signature = signature
        self.names = tuple(signature.parameters)
        kinds = [parameter.kind for parameter in signature.parameters.values()]
        is_plain = all(kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD for kind in kinds)
        self.count = len(kinds) if is_plain else None  # of arguments, if all go by position
        self._has_options = not set(OPTIONS).isdisjoint(self.names)

    def options(self, kwargs: dict[str, Any]) -> Sequence[Any]:
        """Take the OPTIONS out of a call's keywords."""
        if self._has_options:
            return [None if name in self.names else kwargs.pop(name, None) for name in OPTIONS]
        return kwargs.pop("out", None), kwargs.pop("stream", None), kwargs.pop("device", None)

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        if kwargs or len(args) != self.count:  # Binding takes 3 us.
            bound = self.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args = tuple(bound.arguments.values())
        return Arguments(self.names, args)


def outline_of(args: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A quick key that decides the form of arrays, numbers and None. None for other arguments."""
    try:
        return tuple(
            [(type(x), x.shape, x.dtype) if type(x) not in _BARE else type(x) for x in args]
        )
    except AttributeError:
        return None


_BARE = frozenset({int, float, type(None)})


def portable(form: Form) -> Form:
    """One argument's form, as it is in every process."""
    tag, *rest = form
    if tag == "array":
        return tag, rest[0], rest[1] if isinstance(rest[1], str) else rest[1].name
    if tag == "object":
        return tag, ObjectName.of(rest[0])
    if tag in CONTAINERS:
        return tag, tuple(rest[0]), *map(portable, rest[1:])
    return form


def serves(ours: Form, theirs: Form) -> bool:
    """Whether a plan for one argument's form can take another's."""
    if ours[0] in CONTAINERS:
        is_alike = ours[:2] == theirs[:2] and len(ours) == len(theirs)
        return is_alike and all(map(serves, ours[2:], theirs[2:]))
    if ours[0] == "object" and not isinstance(ours[1], ObjectName):
        return ours == theirs
    return portable(ours) == portable(theirs)


def spelled(form: Form) -> str:
    """One argument's form, for people."""
    tag, first, *rest = portable(form)
    if tag == "array":
        return f"{rest[0]}{list(first)}"
    if tag in CONTAINERS:
        keys = [f"{key!r}: " for key in first] or [""] * len(rest)
        items = ", ".join(key + spelled(item) for key, item in zip(keys, rest, strict=True))
        return f"[{items}]" if tag == "list" else f"({items})" if tag == "tuple" else f"{{{items}}}"
    return first if tag == "number" else first.text if tag == "object" else repr(first)


def is_named_tuple(value: Any) -> bool:
    return issubclass(type(value), tuple) and hasattr(value, "_make")


def mapped(tree: Any, function: Callable[[Any], Any]) -> Any:
    """A copy of the containers, with `function` applied to everything else."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return kind([mapped(item, function) for item in tree])
    if kind is dict:
        return {key: mapped(item, function) for key, item in tree.items()}
    if is_named_tuple(tree):
        return tree._make([mapped(item, function) for item in tree])
    return function(tree)


def leaves(tree: Any) -> list[Any]:
    """What `mapped` visits, in its order."""
    found: list[Any] = []
    mapped(tree, found.append)
    return found
