"""`kernels.fuse`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import os
import sys
import threading
from collections.abc import Callable, Hashable, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np

from nbtune import Snapshot
from nbtune.library import hide_from_dynamo

from .._operands import is_tensor
from .._tracing import TRACE
from ._arguments import OPTIONS, Arguments, Form, Parameters, outline_of
from ._captured import trace
from ._graph import Graph, Node
from ._plan import Plan

_MOST_FORMS = 256
_MOST_VARIANTS = 16  # of one form, which differ in the values of numbers that the function looks at
_NO_OPTIONS = None, None, None


def fuse(function: Callable[..., Any]) -> Fused:
    """Run a function of ordinary NumPy or PyTorch code as a few tuned kernels.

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


_keeping = threading.RLock()  # Held while a function's plans are replaced.


def _renew_lock() -> None:
    """In a forked child, the thread that held it may be gone."""
    global _keeping
    _keeping = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


class _FlatCall(NamedTuple):
    """The plans for one outline, and where its arrays and numbers are among the arguments."""

    plans: list[Plan]
    names: tuple[str, ...]
    pick_arrays: Callable[[tuple[Any, ...]], tuple[Any, ...]]
    numbers: list[tuple[str, int]]


def _picker(positions: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _serving(plans: Sequence[Plan], numbers: dict[str, Any]) -> tuple[Plan, Any] | None:
    """The first plan that is up to date and holds for these numbers, with its scalars."""
    for plan in plans:
        if not plan._has_changed() and type(scalars := plan._calculate(numbers)) is not Node:
            return plan, scalars
    return None


def _staleness(snapshot: Snapshot, graph: Graph) -> Callable[[], bool]:
    """Whether a plan is out of date. What the trace computed from tensors follows PyTorch's modes.

    It would be cut from autograd's graph once that is being recorded, or a parameter is unfrozen.
    """
    has_changed = snapshot.has_changed
    reached = [*filter(is_tensor, snapshot.replaceable)]
    captured = (node.options["array"] for node in graph.nodes if node.kind == "constant")
    if not (reached or any(map(is_tensor, captured))):
        return has_changed
    torch: Any = sys.modules["torch"]

    def autocast() -> Any:
        kinds = filter(torch.is_autocast_enabled, ("cpu", "cuda"))
        return [(kind, torch.get_autocast_dtype(kind)) for kind in kinds]

    had_grad, is_mixed = torch.is_grad_enabled(), torch._C._is_any_autocast_enabled
    casts = is_mixed() and autocast()
    frozen = [each for each in reached if not getattr(each, "requires_grad", False)]

    def is_stale() -> bool:
        if torch.is_grad_enabled() and (not had_grad or torch._C._any_requires_grad(*frozen)):
            return True
        return (is_mixed() and autocast()) != casts or has_changed()

    return is_stale


class Fused:
    """A function and its plans."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._name = function, getattr(function, "__name__", "function")
        self._parameters = Parameters(_signature(function))
        self._plans: dict[Form, list[Plan]] = {}
        self._by_value = False  # whether kernels get the function's constants as arguments
        self._flat: dict[Hashable, _FlatCall] = {}  # By `outline_of` the arguments.

    @hide_from_dynamo
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if TRACE.get() is not None:  # One fused function calls another, and becomes part of it.
            return self._function(*args, **kwargs)
        out, stream, device = self._parameters.options(kwargs) if kwargs else _NO_OPTIONS
        outline = None if kwargs else outline_of(args)
        if (flat := self._flat.get(outline)) is not None:  # 2 us sooner than by `Arguments`.
            plans, names, pick, positions = flat
            numbers = {}
            for name, at in positions:
                numbers[name] = args[at]
            if found := _serving(plans, numbers):
                return found[0]._run(names, pick(args), found[1], out, stream, device)
        given = self._parameters.bind(args, kwargs)
        if (found := self._find(given)) is None:
            given, found = self._trace(args, kwargs)
        elif outline is not None:
            self._note_flat(outline, given)
        names, arrays = tuple(given.arrays), tuple(given.arrays.values())
        return found[0]._run(names, arrays, found[1], out, stream, device)

    def _note_flat(self, outline: Hashable, given: Arguments) -> None:
        """Keep a short way for calls that pass every parameter an array, a number or None."""
        positions = {name: at for at, name in enumerate(self._parameters.names)}
        is_plain = all(
            form[0] in ("array", "number") or form == ("value", None) for form in given.form
        )
        if is_plain and self._parameters.count == len(given.form) == len(outline):  # type: ignore[arg-type]
            arrays = [positions[name] for name in given.arrays]
            numbers = [(name, positions[name]) for name in given.numbers]
            with _keeping:
                plans = self._plans.get(given.form, [])
                self._flat[outline] = _FlatCall(
                    plans, tuple(given.arrays), _picker(arrays), numbers
                )

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """The plan that a call with these arguments runs. Nothing is compiled or launched."""
        self._parameters.options(kwargs)
        given = self._parameters.bind(args, kwargs)
        return (self._find(given) or self._trace(args, kwargs)[1])[0]

    def _find(self, given: Arguments) -> tuple[Plan, Any] | None:
        return _serving(self._plans.get(given.form, ()), given.numbers)

    def _trace(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Arguments, tuple[Plan, Any]]:
        """Run the function for a call that no plan serves. A plan with the same graph is kept."""
        self._parameters = parameters = Parameters(_signature(self._function))  # Defaults change.
        given = parameters.bind(args, kwargs)
        graph, snapshot = trace(self._function, parameters.signature, given, self._by_value)
        older = self._plans.get(given.form, ())
        # A global that changes once may change again, and should not compile every time.
        self._by_value |= any(p._has_changed() and graph.has_other_numbers(p._graph) for p in older)
        # So may a constant that follows the sizes, as in `x / len(x)`.
        latest = [plans[0] for plans in self._plans.values()][-1:]
        self._by_value |= any(graph.has_numbers_for_other_sizes(p._graph) for p in latest)
        alike = (each for each in older if each._graph.is_same(graph))
        plan = next(alike, None) or Plan(self._name, parameters.signature, given.form, graph)

        def is_kept(other: Plan) -> bool:
            """One that is out of date would keep alive the arrays that it captured."""
            may_serve = other._form != given.form if other._doubt else not other._has_changed()
            return may_serve and other is not plan

        with _keeping:
            kept = {form: [*filter(is_kept, plans)] for form, plans in self._plans.items()}
            plan._has_changed, plan._doubt = _staleness(snapshot, graph), snapshot.doubt
            kept[given.form] = [plan, *kept.pop(given.form, ())][:_MOST_VARIANTS]
            self._plans = dict([item for item in kept.items() if item[1]][-_MOST_FORMS:])
            self._flat = {}
        return given, (plan, plan._calculate(given.numbers))

    @hide_from_dynamo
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
