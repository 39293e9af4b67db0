"""What is tuned and for which calls: configs, spaces of them, and the parts of a key."""

from __future__ import annotations

import dataclasses
import itertools
import json
import math
import numbers
import random
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, overload

LAUNCH_OPTIONS = ("block", "sharedmem", "max_registers")


class Config(Mapping[str, Any]):
    """One immutable choice of kernel parameters and launch options.

    `Config(ITEMS=4, block=256)` and `Config({"ITEMS": 4}, block=256)` are the same. `block`,
    `grid`, `sharedmem` and `max_registers` are launch and compile options. Every other name is a
    parameter of the kernel, a global or captured variable, or read by a function of `meta`.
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


def frozen(value: Any, label: str) -> Any:
    """`value` as a compile-time constant: lists become tuples and signed integers become ints."""
    if type(value) in (list, tuple):
        return tuple(frozen(item, label) for item in value)
    numpy = sys.modules.get("numpy")
    if numpy and isinstance(value, numpy.signedinteger | numpy.bool_ | numpy.float64):
        return value.item()
    try:
        hash(value)
    except TypeError:
        raise TypeError(
            f"{label} must be hashable, like a number, string or tuple, "
            f"not a {type(value).__name__}"
        ) from None
    return value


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

    def with_axis(self, name: str, values: Iterable[Any]) -> Space:
        """This space with these values on an axis, which may be a new one."""
        return Space(self.axes | {name: values}, self._where)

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

    def get(self, values: Sequence[Any]) -> Config | None:
        """The config that has these values of the axes, unless `where` rules it out."""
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
        return value if value == value else math.nan  # In a tuple, one NaN equals itself.
    if isinstance(value, tuple | list):
        return tuple([item if type(item) is int else key_value(item) for item in value])
    if isinstance(value, dict):
        return tuple((name, key_value(item)) for name, item in sorted(value.items()))
    if isinstance(value, numbers.Number) and hasattr(value, "item"):
        return key_value(item) if type(item := value.item()) is float else item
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


def canonical(value: Any) -> str:
    """One spelling for each JSON value."""
    return json.dumps(value, sort_keys=True, separators=(",", ":"))


def spelled(values: dict[str, Any]) -> str:
    """A config or a key for people to read: `ITEMS=4 block=256`."""
    return " ".join(f"{name}={_spelled(value)}" for name, value in values.items())


def _spelled(value: Any) -> str:
    return f"({','.join(map(_spelled, value))})" if isinstance(value, list) else str(value)
