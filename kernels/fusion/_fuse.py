"""`kernels.fuse`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import threading
from collections.abc import Callable
from types import MethodType
from typing import Any

import numpy as np

from .._tracing import TRACE
from ._arguments import OPTIONS, Arguments, Form, Parameters
from ._captured import trace
from ._graph import Node
from ._plan import Plan

_MOST_FORMS = 256
_MOST_VARIANTS = 16  # of one form, which differ in the values of numbers that the function looks at


def fuse(function: Callable[..., Any]) -> Fused:
    """Run a function of ordinary NumPy code as a few tuned kernels.

    It is traced once for each set of shapes and dtypes. It may use operators, ufuncs, `np.where`,
    `np.clip`, casts, views, reductions, `@` and the functions of `kernels`. Numbers are passed to
    the kernels by value, so changing one compiles nothing.

    The fused function also takes `out=`, `stream=` and `device=`, unless it has parameters of
    those names. Its `plan(*args)` gives the `Plan` for some arguments, without running it.

    Raises:
        TypeError: At a call, if the function does what cannot be traced, such as branching on an
            array's data. The message names the line.
    """
    if not callable(function):
        raise TypeError(f"fuse takes a function, as in @kernels.fuse, not {function!r}")
    return function if isinstance(function, Fused) else Fused(function)


class Fused:
    """A function and its plans."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, getattr(function, "__name__", "function")
        self._parameters = Parameters(_signature(function))
        self._plans: dict[Form, list[Plan]] = {}
        self._by_value = False  # whether kernels get the function's constants as arguments
        self._lock = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if TRACE.get() is not None:  # One fused function calls another, and becomes part of it.
            return self._function(*args, **kwargs)
        given, options = self._parameters.bind(args, kwargs)
        if (found := self._find(given)) is None:
            given, found = self._trace(args, kwargs)
        return found[0]._run(given, found[1], *options)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan that a call with these arguments runs. Nothing is compiled or launched."""
        given, _ = self._parameters.bind(args, kwargs)
        return (self._find(given) or self._trace(args, kwargs)[1])[0]

    def _find(self, given: Arguments) -> tuple[Plan, Any] | None:
        for plan in self._plans.get(given.form, ()):
            if plan._has_changed():
                continue
            if not isinstance(scalars := plan._calculate(given.numbers), Node):
                return plan, scalars
        return None

    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Arguments, tuple[Plan, Any]]:
        """Run the function for a call that no plan serves. A plan with the same graph is kept."""
        self._parameters = parameters = Parameters(_signature(self._function))  # Defaults change.
        given, _ = parameters.bind(args, kwargs)
        graph, snapshot = trace(self._function, parameters.signature, given, self._by_value)
        older = self._plans.get(given.form, ())
        # A global that changes once may change again, and should not compile every time.
        self._by_value |= any(p._has_changed() and graph.has_other_numbers(p._graph) for p in older)
        alike = (each for each in older if each._graph.is_same(graph))
        plan = next(alike, None) or Plan(self._name, parameters.signature, given.form, graph)
        with self._lock:
            # A plan that is out of date would keep alive the arrays that it captured.
            kept = {
                form: current
                for form, plans in self._plans.items()
                if (
                    current := [
                        p
                        for p in plans
                        if p is not plan
                        and (not p._has_changed() or (p._doubt and form != given.form))
                    ]
                )
            }
            plan._has_changed, plan._doubt = snapshot.has_changed, snapshot.doubt
            kept[given.form] = [plan, *kept.pop(given.form, ())][:_MOST_VARIANTS]
            self._plans = dict(list(kept.items())[-_MOST_FORMS:])
        return given, (plan, plan._calculate(given.numbers))

    def __get__(self, instance: Any, owner: Any = None) -> Fused:
        """As a method, each instance has plans of its own."""
        if instance is None:
            return self
        try:
            known = vars(instance).setdefault("_fused_methods", _Methods())
        except TypeError:
            raise TypeError(f"fused method {self._name} needs instances with a __dict__") from None
        if known.owner != id(instance):  # It came with a copy of the instance.
            known = vars(instance)["_fused_methods"] = _Methods(id(instance))
        if self not in known:
            known[self] = Fused(MethodType(self._function, instance))
        return known[self]

    def __reduce__(self) -> Any:
        name = getattr(self, "__qualname__", "")
        with contextlib.suppress(KeyError, AttributeError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return Fused, (self._function,)

    def __repr__(self) -> str:
        return f"<fused function {self._name}>"


class _Methods(dict[Fused, Fused]):
    """An instance's fused methods. Copies and pickles of it start empty."""

    def __init__(self, owner: int = 0) -> None:
        self.owner = owner

    def __reduce__(self) -> Any:
        return _Methods, ()


def _signature(function: Callable[..., Any]) -> inspect.Signature:
    """A decorator's own signature counts, since it may pass on other arguments than it gets.

    But one that takes anything must not lose an `out` that is meant for the function inside.
    """
    anything = inspect.signature(lambda *args, **kwargs: None)
    if isinstance(function, np.ufunc):  # It refuses its own defaults.
        return anything
    signature = anything
    with contextlib.suppress(ValueError):  # Some built-in functions do not tell.
        signature = inspect.signature(function)
        own = inspect.signature(function, follow_wrapped=False)
        is_open = any(p.kind is p.VAR_KEYWORD for p in own.parameters.values())
        return signature if is_open and signature.parameters.keys() & set(OPTIONS) else own
    return signature
