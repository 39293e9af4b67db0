"""The Python objects among a launcher's arguments: what they hold, and putting that back."""

from __future__ import annotations

import collections
import contextlib
import operator
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from .._source.checksum import is_opaque

_CONTAINERS = (list, set, collections.deque)


def parts(value: Any) -> Iterator[tuple[str, Any]]:
    """What `value` holds, each after the text that reaches it: `[0]` or `.name`."""
    if isinstance(value, dict):
        yield from ((f"[{key!r}]", item) for key, item in list(value.items()))
    elif isinstance(value, tuple | list | collections.deque):
        yield from ((f"[{index}]", item) for index, item in enumerate(value))
    yield from ((f".{name}", item) for name, item in attributes(value).items())


def attributes(value: Any) -> dict[str, Any]:
    """The attributes of the user's own objects, but not those of loggers, files and the like."""
    kind = type(value)
    if fields := getattr(getattr(value, "_numba_type_", None), "struct", None):  # A jitclass.
        return {name: getattr(value, name) for name in fields}
    is_data = isinstance(value, SimpleNamespace | np.ma.MaskedArray)
    is_data |= kind.__module__.startswith("torch.nn.modules")
    if isinstance(value, type) or (is_opaque(kind.__module__) and not is_data):
        return {}
    found = dict(getattr(value, "__dict__", ()))
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if type(member).__name__ == "member_descriptor" and "__slots__" in vars(base):
                with contextlib.suppress(AttributeError):
                    found[name] = member.__get__(value)
    return found


def keeper(value: Any) -> Callable[[], None]:
    """A function that makes `value` hold the same objects again as it does now."""
    named = attributes(value)
    items: Any = None
    if isinstance(value, (dict, *_CONTAINERS)):
        items = _items(value)
    random: Any = value.bit_generator if isinstance(value, np.random.Generator) else None
    state = random and random.state

    def put_back() -> None:
        if random:
            random.state = state
        if items is not None and not _same(_items(value), items):
            value.clear()
            if isinstance(value, dict):
                for key, item in zip(items[::2], items[1::2], strict=True):
                    value[key] = item
            else:
                (value.update if isinstance(value, set) else value.extend)(items)
        now = attributes(value)
        for name in now.keys() - named.keys():
            object.__delattr__(value, name)
        for name, item in named.items():
            if now.get(name, put_back) is not item:
                object.__setattr__(value, name, item)

    return put_back


def _items(value: Any) -> list[Any]:
    return (
        [part for pair in value.items() for part in pair] if isinstance(value, dict) else [*value]
    )


def _same(a: list[Any], b: list[Any]) -> bool:
    return len(a) == len(b) and all(map(operator.is_, a, b))
