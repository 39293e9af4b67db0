"""Configs, and spaces of them."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any, overload

from ._source.naming import canonical, frozen, plain

LAUNCH_OPTIONS = ("block", "sharedmem", "max_registers")


class Config(Mapping[str, Any]):
    """One immutable choice of kernel parameters and launch options.

    `Config(ITEMS=4, block=256)` and `Config({"ITEMS": 4}, block=256)` are the same. `block`,
    `sharedmem` and `max_registers` are launch and compile options; every other name is a
    parameter of the kernel.
    """

    __slots__ = ("_values",)
    _values: dict[str, Any]

    def __init__(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        if values is not None and not isinstance(values, Mapping):
            raise TypeError(f"a config is a Config or a dict of names and values, not {values!r}")
        if twice := sorted(named.keys() & (values or {}).keys()):
            raise TypeError(f"Config got {twice[0]!r} twice; give it in the dict or by keyword")
        merged = {**(values or {}), **named}
        object.__setattr__(self, "_values", {k: _checked(k, v) for k, v in merged.items()})

    @property
    def kwargs(self) -> Mapping[str, Any]:
        """The kernel's parameters, without the launch options."""
        return MappingProxyType({k: v for k, v in self.items() if k not in LAUNCH_OPTIONS})

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __hash__(self) -> int:
        return hash(frozenset(self._values.items()))

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("a Config is immutable; make another: Config({**config, ...})")

    def __reduce__(self) -> tuple[Any, ...]:
        return Config, (self._values,)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{k}={v!r}' for k, v in self.items())})"


def _checked(name: str, value: Any) -> Any:
    if not isinstance(name, str):
        raise TypeError(f"config names must be strings, not {name!r}")
    value = frozen(value, f"config value {name!r}")
    if name in LAUNCH_OPTIONS and hasattr(value, "__index__") and type(value) is not bool:
        value = int(value)
    if name == "block":
        sizes = value if isinstance(value, tuple) else (value,)
        if not 1 <= len(sizes) <= 3 or not all(type(n) is int and n > 0 for n in sizes):
            raise ValueError(f"block must be a positive integer or up to three, not {value!r}")
    elif name in LAUNCH_OPTIONS and not (type(value) is int and value >= 0):
        raise ValueError(f"{name} must be an integer of 0 or more, not {value!r}")
    return value


def stored_form(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as it stands in a record."""
    return {name: plain(value) for name, value in config.items()}


class Space(Sequence[Config]):
    """The filtered product of lists of values. Configs are built when they are asked for."""

    def __init__(
        self, axes: Mapping[str, Iterable[Any]], where: Callable[[Config], bool] | None
    ) -> None:
        if where is not None and not callable(where):
            raise TypeError(f"where must be a function of a config, not {where!r}")
        self.axes = {name: _axis(name, values) for name, values in axes.items()}
        self.product_size = math.prod(map(len, self.axes.values()))
        self._where = where
        self._kept: Sequence[int] | None = range(self.product_size) if where is None else None

    def _make(self, values: Iterable[Any]) -> Config:
        config = Config.__new__(Config)  # The axes were checked once; this is 10 times faster.
        object.__setattr__(config, "_values", dict(zip(self.axes, values, strict=True)))
        return config

    def _at(self, position: int) -> Config:
        values = []
        for axis in reversed(self.axes.values()):
            position, index = divmod(position, len(axis))
            values.append(axis[index])
        return self._make(reversed(values))

    def _allows(self, config: Config) -> bool:
        return self._where is None or bool(self._where(config))

    def _product(self) -> Iterator[Config]:
        return map(self._make, itertools.product(*self.axes.values()))

    def _positions(self) -> Sequence[int]:
        if self._kept is None:
            from array import array

            allowed = map(self._allows, self._product())
            self._kept = array("q", itertools.compress(itertools.count(), allowed))
        return self._kept

    def __iter__(self) -> Iterator[Config]:
        return filter(self._allows, self._product())

    def __bool__(self) -> bool:
        return any(True for _ in self)

    def __len__(self) -> int:
        return len(self._positions())

    @overload
    def __getitem__(self, index: int) -> Config: ...
    @overload
    def __getitem__(self, index: slice) -> list[Config]: ...
    def __getitem__(self, index: int | slice) -> Config | list[Config]:
        if isinstance(index, slice):
            return [self._at(position) for position in self._positions()[index]]
        return self._at(self._positions()[index])

    def __add__(self, other: Iterable[Any]) -> list[Any]:
        return [*self, *other]

    def __radd__(self, other: Iterable[Any]) -> list[Any]:
        return [*other, *self]

    def __repr__(self) -> str:
        axes = [f"{name}={list(values)}" for name, values in self.axes.items()]
        return f"space({', '.join(axes + ['where=...'] * (self._where is not None))})"

    def shuffled(self, rng: random.Random) -> Iterator[Config]:
        """Every config once, in random order, with memory only for those drawn so far."""
        moved: dict[int, int] = {}
        for last in range(self.product_size - 1, -1, -1):
            pick = rng.randint(0, last)
            position, moved[pick] = moved.get(pick, pick), moved.get(last, last)
            if self._allows(config := self._at(position)):
                yield config

    def find(self, stored: Mapping[str, Any]) -> Config | None:
        """The config of this space that has the given stored form."""
        if stored.keys() != self.axes.keys():
            return None
        values = []
        for name, axis in self.axes.items():
            wanted = canonical(stored[name])
            values += [value for value in axis if canonical(plain(value)) == wanted]
        if len(values) != len(self.axes):
            return None
        config = self._make(values)
        return config if self._allows(config) else None


def _axis(name: str, values: Iterable[Any]) -> tuple[Any, ...]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"space needs a list of values for {name}: write {name}=[{values!r}]")
    axis = tuple(_checked(name, value) for value in values)
    if not axis:
        raise ValueError(f"space got no values for {name}; give it at least one")
    if len({(type(value), value) for value in axis}) < len(axis):
        raise ValueError(f"space got a duplicate value for {name}: {list(axis)}; remove it")
    return axis


def space(*, where: Callable[[Config], bool] | None = None, **axes: Iterable[Any]) -> Space:
    """Return every combination of the given values for which `where(config)` holds.

    The result is a sequence of configs that builds none until it is asked for them.
    """
    if not axes:
        raise ValueError("space needs at least one list of values, such as block=[128, 256]")
    return Space(axes, where)
