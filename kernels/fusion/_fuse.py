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
from ._arguments import Arguments, Form, Parameters, functions_in
from ._graph import Node
from ._outside import Outside
from ._plan import Plan
from ._tracer import trace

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
        self._plans: dict[Form, tuple[Plan, ...]] = {}
        self._outside = Outside()
        self._lock = threading.Lock()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if TRACE.get() is not None:  # One fused function calls another, and becomes part of it.
            return self._function(*args, **kwargs)
        given, options = self._parameters.bind(args, kwargs)
        plan, scalars = self._find(given)
        return plan._run(given, scalars, *options)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan that a call with these arguments runs. Nothing is compiled or launched."""
        return self._find(self._parameters.bind(args, kwargs)[0])[0]

    def _find(self, given: Arguments) -> tuple[Plan, Any]:
        if self._outside.has_changed():
            with self._lock:
                self._plans = {}
        for plan in self._plans.get(given.form, ()):
            if not isinstance(scalars := plan._calculate(given.numbers), Node):
                return plan, scalars
        signature = self._parameters.signature
        plan = Plan(self._name, signature, given.form, trace(self._function, signature, given))
        with self._lock:
            older = self._plans.pop(given.form, ())
            self._plans[given.form] = plan, *older[: _MOST_VARIANTS - 1]
            if len(self._plans) > _MOST_FORMS:
                del self._plans[next(iter(self._plans))]
            # Seen after the trace, since what the function itself changed is no reason for another.
            passed = [each for form in self._plans for own in form for each in functions_in(own)]
            self._outside = Outside([self._function, *passed])
        return plan, plan._calculate(given.numbers)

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
    if not isinstance(function, np.ufunc):  # A ufunc refuses its own defaults.
        with contextlib.suppress(ValueError):  # Some built-in functions do not tell.
            return inspect.signature(function)
    return inspect.signature(lambda *args, **kwargs: None)
