"""What a tuning key is made of."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from ._source.naming import frozen

if TYPE_CHECKING:
    constexpr = Any
else:

    class constexpr:
        """Annotates a parameter that the caller passes and that is compiled in as a constant.

        Each distinct value compiles and tunes on its own.
        """


def is_constexpr(annotation: Any) -> bool:
    """Whether `annotation` is `constexpr`, itself or in a string."""
    if isinstance(annotation, str):
        return annotation.strip("'\"").rpartition(".")[2] == "constexpr"
    return annotation is constexpr or constexpr in getattr(annotation, "__metadata__", ())


def cdiv(numerator: int, denominator: int) -> int:
    """Divide and round up: the number of blocks of `denominator` that cover `numerator`."""
    return (numerator + denominator - 1) // denominator


@dataclasses.dataclass(frozen=True)
class Bucket:
    """A key part that rounds an argument up to a power of two."""

    name: str

    def __repr__(self) -> str:
        return f"bucket({self.name!r})"


KeyPart = str | Bucket | Callable[[Mapping[str, Any]], Any]


def bucket(name: str) -> Bucket:
    """A key part: the argument `name`, or each size of an array, rounded up to a power of two."""
    if not isinstance(name, str):
        raise TypeError(f'bucket takes the name of an argument, as in bucket("n"), not {name!r}')
    return Bucket(name)


_PLAIN = frozenset({type(None), bool, int, float, str})


def key_value(value: Any) -> Any:
    """What `value` adds to a key: a scalar its value, an array its shape."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, tuple | list):
        return tuple([item if type(item) is int else key_value(item) for item in value])
    if isinstance(value, dict):
        return tuple((name, key_value(item)) for name, item in sorted(value.items()))
    if isinstance(value, numbers.Number) and hasattr(value, "item"):
        return value.item()
    shape = getattr(value, "shape", None)
    if not isinstance(shape, tuple) or isinstance(value, str):
        return value
    return bool(value) if type(value).__name__ in ("bool", "bool_") else tuple(shape)


def constant_key(value: Any) -> Any:
    """A hashable stand-in that tells apart constants that compile differently: 1, 1.0, True."""
    kind = type(value)
    if kind is int or kind is str:
        return value
    if kind is tuple or kind is list:
        return tuple([item if type(item) is int else constant_key(item) for item in value])
    if isinstance(value, tuple):
        return kind, constant_key(tuple(value))
    if isinstance(value, float) or kind.__hash__ is None:  # -0.0 equals 0.0, and NaN nothing.
        return kind, repr(frozen(value, "a constexpr argument"))
    return kind, value


def bucketed(value: Any, name: str) -> Any:
    """`value`, a number or a shape, with each magnitude rounded up to a power of two."""
    if type(value) is int and value > 0:
        return 1 << (value - 1).bit_length()
    if type(value) is tuple:
        return tuple([bucketed(item, name) for item in value])
    if not isinstance(value, int | float):
        raise TypeError(f"bucket({name!r}) needs a number or an array, but {name} is {value!r}")
    if not value or not math.isfinite(value):
        return value
    return bucketed(math.ceil(abs(value)), name) * (1 if value > 0 else -1)
