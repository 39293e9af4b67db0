"""What each name in a function's configs stands for, and the mistakes that can be made with one."""

from __future__ import annotations

import functools
import inspect
import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ._backends import Target
from ._call import dim3
from ._config import LAUNCH_OPTIONS, Config, Space, frozen
from ._errors import warn
from ._options import Function, Options, advice
from ._source.replacing import UNBOUND, Variable, mentions, variables

KERNEL_OPTIONS = (*LAUNCH_OPTIONS, "grid")
_P = inspect.Parameter
STARRED = (_P.VAR_POSITIONAL, _P.VAR_KEYWORD)


class TunedNames:
    """Each is a parameter, a launch option, an outer variable, or read by a function of `meta`.

    Raises `ValueError` for any other.

    Args:
        title: The function's name.
        ours: The names that nbtune has put into the configs itself, which are left out.
        is_open: Whether the function takes any keyword.

    Attributes:
        all: The names that configs and heuristics give values.
        parameters: Those of them that the function gets as arguments.
    """

    def __init__(
        self,
        title: str,
        target: Target,
        configs: Sequence[Config],
        options: Options,
        conditions: Sequence[Function],
        ours: Iterable[str],
        is_open: bool,
    ) -> None:
        self._title, self._target, self._heuristics = title, target, options.heuristics or {}
        self._readers = [options.grid, options.block, options.sharedmem, *conditions]
        self._values: dict[str, list[Any]] = {}
        if isinstance(configs, Space):
            self._values = {name: list(axis) for name, axis in configs.axes.items()}
        for name, value in () if self._values else (item for c in configs for item in c.items()):
            self._values.setdefault(name, []).append(value)
        for name in ours:
            self._values.pop(name, None)
        own = target.signature().parameters
        self._valid = [name for name, p in own.items() if p.kind not in STARRED]
        self.all = frozenset((*self._values, *self._heuristics))
        self.parameters = self.all if is_open else self.all.intersection(self._valid)
        launching = KERNEL_OPTIONS * target.is_kernel
        names = (*self._values, *self._heuristics)
        self._others = [name for name in names if name not in (*self.parameters, *launching)]
        self._check()
        required = [n for n in self._values if n in self._valid and own[n].default is _P.empty]
        for config in () if isinstance(configs, Space) else configs:
            for name in (name for name in required if name not in config):
                raise ValueError(
                    f"{config!r} lacks {name!r}, which other configs of {title} have; "
                    f"add it, or give the parameter a default"
                )

    @property
    def has_grid(self) -> bool:
        """Whether the grid of the launch is among them."""
        return self._target.is_kernel and "grid" in self.all - self.parameters

    @functools.cached_property
    def compiled_in(self) -> frozenset[str]:
        """The parameters and the outer variables. Ask once every helper has been defined."""
        read = {variable.name for variable in self._outer()} if self._others else set()
        self._refuse_unread(read)
        return self.parameters.union(read.intersection(self._others))

    def warn_of_hidden(self, constants: Mapping[str, Any]) -> None:
        """Point out, once, an outer variable that a helper reads in place of a parameter."""
        for name, value, reader in self._hidden:
            if name in constants and frozen(value, name) != constants[name]:
                self._hidden = [each for each in self._hidden if each.name != name]
                warn(
                    f"{self._title} has {name} as a parameter, which a config sets to "
                    f"{constants[name]!r}, but {reader.__name__} still reads the {name} outside "
                    f"it, which is {value!r}. Remove the parameter: the config then replaces both."
                )
                return self.warn_of_hidden(constants)

    @functools.cached_property
    def _hidden(self) -> list[Variable]:
        outer = self._outer() if self.parameters else []
        return [each for each in outer if each.name in self.parameters and _is_plain(each.value)]

    def _outer(self) -> list[Variable]:
        """The globals and captured variables of the function, and of all that it may call."""
        helpers = (value for values in self._values.values() for value in values if callable(value))
        return variables([self._target.function, *helpers]) if self._target.is_compiled else []

    def _source(self, name: str) -> str:
        return f"{'heuristics' if name in self._heuristics else 'a config'} has {name!r}"

    def _check(self) -> None:
        for name in self._values.keys() & self._heuristics.keys():
            raise ValueError(f"{name!r} is set by both a config and heuristics; keep one")
        for name in (name for name in self._others if name in LAUNCH_OPTIONS):
            raise ValueError(
                f"{self._source(name)}, a launch option, but {self._title} is not a @cuda.jit "
                f"kernel. Put @cuda.jit below @autotune, or give it a parameter {name!r}"
            )
        for grid in self._values.get("grid", ()) if self.has_grid else ():
            dim3("a config's grid", grid)
        outer = self._outer() if self._others else []
        if all(variable.value is not UNBOUND for variable in outer):  # Else a helper is to come.
            self._refuse_unread({variable.name for variable in outer})

    def _refuse_unread(self, read: set[str]) -> None:
        if not (unread := [name for name in self._others if name not in read]):
            return
        mentioned = mentions(filter(callable, [*self._readers, *self._heuristics.values()]))
        for name in (name for name in unread if name not in mentioned):
            raise ValueError(
                f"{self._source(name)}, which is not a parameter of {self._title}{self._fix(name)}"
                f". A config may also name a global that jitted code reads, or a value for the "
                f"decorator's grid=, when= or heuristics"
            )

    def _fix(self, name: str) -> str:
        target = self._target
        code = getattr(target.python, "__code__", None)
        if code and name in code.co_varnames + code.co_cellvars:
            return f" but a local variable; move `{name} = ...` out of the function"
        if code and name in code.co_names and not target.is_compiled:
            return f". It reads {name} as a global; add {name} to its parameters"
        outer = sorted({each.name for each in self._outer() if isinstance(each.value, int | float)})
        return advice(name, [*self._valid, *outer, *KERNEL_OPTIONS * target.is_kernel])


def _is_plain(value: object) -> bool:
    """Whether `value` is of a kind that a config is likely to have."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return isinstance(value, numbers.Number | str | type)
