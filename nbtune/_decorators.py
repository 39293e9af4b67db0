"""The ways to make a tuned kernel: `autotune`, `OperationSet`, `heuristics` and `specialize`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any, TypeVar, overload

from ._candidates import Candidate, name_of
from ._config import KeyPart
from ._options import Function, Options
from ._search import strategy_class
from ._spec import check_names
from ._tuned import Tuned

F = TypeVar("F")

# A set's value for any of these holds for each candidate that has none of its own.
_INHERITED = (
    *("configs", "grid", "block", "sharedmem", "heuristics", "prune_configs_by"),
    *("reset_to_zero", "pre_hook", "post_hook", "fold"),
)
# These are about the whole race. A set that has none takes the first tuned candidate's.
_ADOPTED = ("reference", "check", "rtol", "atol", "strategy", "max_trials")


class TunedFunction(Tuned):
    """One function and its configs."""

    def __init__(self, function: Any, options: Options, name: str | None = None) -> None:
        candidate = Candidate(function, options)
        super().__init__(name_of(function), options)
        python = candidate.target.python
        if options.is_bare and not candidate.target.is_compiled:
            raise TypeError(
                f"autotune needs configs for {self.__name__}, which Numba does not compile: write "
                f"@autotune(configs=[Config(...), ...]), or put @cuda.jit or @njit below it"
            )
        if options.fold and not candidate.target.is_compiled:
            raise TypeError(f"fold= needs @cuda.jit or @njit below @autotune on {self.__name__}")
        for attribute in ("__module__", "__qualname__", "__doc__"):
            setattr(self, attribute, getattr(python, attribute, getattr(self, attribute)))
        self.__name__, self.__wrapped__ = name or self.__name__, function
        self._admit([candidate])
        check_names(options, candidate, self.__name__)

    def _recipe(self) -> tuple[Any, ...]:
        return type(self), (self.__wrapped__, self._options, self.__name__)


class Specialized(TunedFunction):
    """A function with compile-time parameters and nothing to race."""

    _races = False


def _unwrapped(function: Any, options: Options) -> tuple[Any, Options]:
    """The user's own function, with the options of all our decorators on it."""
    if not isinstance(function, TunedFunction):
        return function, options
    merged = {**(function._options.heuristics or {}), **(options.heuristics or {})}
    options = dataclasses.replace(options.over(function._options), heuristics=merged or None)
    return function.__wrapped__, options


@overload
def autotune(configs: Callable[..., Any], /) -> Tuned: ...
@overload
def autotune(
    configs: Iterable[Mapping[str, Any]] | None = None,
    key: Iterable[KeyPart] = (),
    *,
    name: str | None = None,
    **options: Any,
) -> Callable[[Any], Tuned]: ...
def autotune(
    configs: Any = None,
    key: Iterable[KeyPart] = (),
    *,
    name: str | None = None,
    **options: Any,
) -> Any:
    """Race `configs` at the first call for each `key`, and launch the winner from then on.

    Decorates a `@cuda.jit` kernel, an `@njit` function or a plain Python launcher. `meta` below
    maps the call's arguments, and the config's values where there is one, by name.

    Args:
        configs: `Config`s, dicts or a `space`. Without any, as in a bare `@autotune`, it races
            blocks under `forall`, and compiling in the arrays' short axes.
        key: Argument names, `bucket(name)` or functions of `meta`. The device and the arguments'
            dtypes, ranks and layouts always count.
        fold: What to compile in, in a form that races the plain one: "w" for an array's shape and
            strides, "x.shape[1]" for one axis, "n" for a number. It joins the key.
        name: What the kernel is called in the cache. The default is the function's name.
        grid, block, sharedmem: Values or functions of `meta`, for a `@cuda.jit` kernel.
        when: A function of `meta` that says whether a config is legal. Asked at every call.
        heuristics: Maps more compile-time parameters to functions of `meta`.
        outputs: The arguments that the function writes. Only they are copied and compared.
        reference: Does the kernel's job on host copies of the arguments, for the output check.
        check, rtol, atol: Switch the output check off, or set its tolerances.
        inputs: A function of `meta` that gives smaller arguments to tune on, by name.
        flops, nbytes: Functions of `meta`, for rates in reports.
        do_bench: Replaces the timer: takes a function that launches, and returns milliseconds.
        strategy, max_trials: Try at most so many configs, chosen by "exhaustive", "random",
            "model" or a `Strategy`.
        prune_configs_by, reset_to_zero, restore_value, pre_hook, post_hook: As in Triton.
    """
    if callable(configs) and not isinstance(configs, Iterable):
        return autotune(None, key, name=name, **options)(configs)
    checked = _checked({"configs": configs, "key": key, **options})
    checked = dataclasses.replace(checked, is_bare=configs is None or None)
    if name is not None:
        _check_name(name)

    def decorate(function: Any) -> Tuned:
        if isinstance(function, Tuned) and not isinstance(function, Specialized):
            raise TypeError(
                f"{function.__name__} is tuned already; put all its configs in one @autotune"
            )
        return TunedFunction(*_unwrapped(function, checked), name)

    return decorate


def _checked(given: dict[str, Any]) -> Options:
    options = Options.of(given)
    if options.strategy is not None:
        strategy_class(options.strategy)
    return options


def _check_name(name: Any) -> None:
    if not isinstance(name, str) or not name:
        raise TypeError(f"name must be a string that is not empty, not {name!r}")


def heuristics(values: Mapping[str, Function]) -> Callable[[Any], Tuned]:
    """Fill compile-time parameters from functions of `meta`. Goes above or below `@autotune`."""
    options = Options.of({"heuristics": values})

    def decorate(function: Any) -> Tuned:
        if isinstance(function, TunedFunction):
            return type(function)(*_unwrapped(function, options), function.__name__)
        return Specialized(function, options)

    return decorate


def specialize(function: Any) -> Tuned:
    """Compile a jitted function once for each value of its `constexpr` parameters, with no race."""
    return Specialized(function, Options())


class OperationSet(Tuned):
    """Competing algorithms under one key. Takes the options of `autotune`.

    Every candidate gets the arguments that the first one takes, by name or else by position.
    """

    def __init__(self, name: str, key: Iterable[KeyPart] = (), **options: Any) -> None:
        _check_name(name)
        super().__init__(name, _checked({"key": key, **options}))
        self.__module__ = self._homes[0]

    @overload
    def candidate(self, function: F, /, *, name: str | None = None, **options: Any) -> F: ...
    @overload
    def candidate(self, /, *, name: str | None = None, **options: Any) -> Callable[[F], F]: ...
    def candidate(self, function: Any = None, /, *, name: Any = None, **options: Any) -> Any:
        """Add a function, a kernel, a tuned kernel with its configs, or another set's candidates.

        Returns the function as it was. The options are `when` and those about launching, such as
        `configs` and `grid`.
        """
        for option in options.keys() - {"when", *_INHERITED}:
            raise TypeError(f"a candidate takes when= and {', '.join(_INHERITED)}; not {option!r}")
        own = Options.of(options)
        if name is not None:
            _check_name(name)
        if function is None:
            return functools.partial(self.candidate, name=name, **options)
        inherited = Options(**{k: getattr(self._options, k) for k in _INHERITED})
        outer = [*filter(None, (self._options.when, own.when))]
        own = dataclasses.replace(own, when=None)
        title, added = name or name_of(function), list(self._candidates)
        members = function._candidates if isinstance(function, Tuned) else [None]
        for member in members:
            label = f"{title}.{member.name}" if member and member.name else title
            source = member.target.function if member else function
            added = [c for c in added if c.name != label or not _redefines(source, c.target.python)]
            taken = [candidate.name for candidate in added]
            if name and label in taken:
                raise ValueError(f"{self.__name__} has a candidate {label!r}; use another name")
            count = sum((other or "").partition("#")[0] == label for other in taken)
            label += f"#{count + 1}" * bool(count)
            if member is None:
                added.append(Candidate(function, own.over(inherited), label, outer))
            else:
                merged = dataclasses.replace(own.over(member.options).over(inherited), when=None)
                conditions = [*outer, *member.conditions]
                added.append(Candidate(member.target.function, merged, label, conditions))
        if isinstance(function, Tuned):
            adopted = Options(**{name: getattr(function._options, name) for name in _ADOPTED})
            self._options = self._options.over(adopted)
        self._admit(added)
        return function

    def _recipe(self) -> tuple[Any, ...]:
        return _rebuilt_set, (self.__name__, self._options, self._candidates)


def _redefines(new: Any, old: Any) -> bool:
    """Whether a top-level `def` ran again, as in a notebook. A factory's twins are not that."""
    new = getattr(new, "py_func", new)
    if not isinstance(new, FunctionType) or not isinstance(old, FunctionType):
        return False
    is_top_level = new.__code__.co_qualname == old.__code__.co_qualname == new.__name__
    has_name = new.__name__.isidentifier() and new.__name__ != "_"
    same_place = new.__globals__ is old.__globals__
    return is_top_level and has_name and same_place and new.__code__ is not old.__code__


def _rebuilt_set(name: str, options: Options, candidates: tuple[Candidate, ...]) -> OperationSet:
    rebuilt = OperationSet(name)
    rebuilt._options = options
    if candidates:
        rebuilt._admit(candidates)
    return rebuilt
