"""Gives globals and captured variables other values, in a function and in all that it calls.

Whatever reads one of them, directly or through a helper, is copied. The modules, closures and
dispatchers of the user stay as they were.
"""

from __future__ import annotations

import builtins
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from .. import _numba
from .._call import rebuilt
from .._errors import is_tuner
from .bytecode import parameters
from .checksum import read
from .extensions import Origin, origin
from .folding import closure_of, fold, scope_of

UNBOUND: Any = object()
_FIXED = (
    "under @overload, @intrinsic, @vectorize, @stencil, @cfunc or @jitclass. Pass it as an "
    "argument, or use @njit, @cuda.jit(device=True) or @register_jitable"
)


class Variable(NamedTuple):
    """A global, a captured variable or a module's attribute, as one function reads it."""

    name: str
    value: Any
    reader: FunctionType


def variables(roots: Iterable[object]) -> list[Variable]:
    """What `roots` read from outside, and the user's functions that they reach."""
    found: list[Variable] = []
    pending, seen = list(roots), set()
    for value in pending:  # It grows meanwhile.
        if id(value) not in seen:
            seen.add(id(value))
            pending += value if isinstance(value, tuple) else ()
            for function in _bodies(value):
                found += (own := list(_variables_of(function)))
                pending += (variable.value for variable in own)
                pending += [*(function.__defaults__ or ()), *_methods(function)]
    return found


def _bodies(value: Any) -> list[FunctionType]:
    """The user's functions that make up what Numba compiles for a call of `value`."""
    bodies: list[Any]
    if type(value) is FunctionType:
        bodies = [value, *(body for body, _ in _numba.overloads_of(value))]
    elif _numba.is_dispatcher(value):
        bodies = [value.py_func]
    elif _is_tuned(value):
        bodies = [value.__wrapped__.py_func]
    elif _numba.class_names(type(value)):
        definition = _numba.definition(value)
        bodies = [_numba.intrinsic_body(value) or (definition and definition.jitted)]
        bodies += _numba.fixed_bodies(value)
    else:
        return []
    return [body for body in bodies if type(body) is FunctionType and origin(body) is Origin.USER]


def _methods(function: FunctionType) -> list[FunctionType]:
    """The user's overloads of the methods and attributes that `function` names."""
    bodies = _numba.attribute_overloads(read(function.__code__).attributes)
    return [body for body in bodies if origin(body) is Origin.USER]


def _reads(value: object, names: Collection[str]) -> bool:
    return any(variable.name in names for variable in variables([value]))


def _refusal(value: object, names: Collection[str], reason: str = _FIXED) -> ValueError:
    name, _, reader = next(each for each in variables([value]) if each.name in names)
    return ValueError(
        f"a config has {name!r}, which {reader.__name__} reads where it cannot be "
        f"replaced: {reason}"
    )


def refuse_passed_readers(
    dispatcher: Any, constants: Mapping[str, Any], arguments: Mapping[str, Any]
) -> None:
    """Raise if an argument brings code that would keep the old value of an outer variable."""
    if outer := constants.keys() - parameters(dispatcher.py_func.__code__):
        for name, value in arguments.items():
            reason = (
                f"it comes with the argument {name}. If that is a jitted function, annotate it "
                f"with constexpr; else pass the value as an argument"
            )
            if _reads(value, outer):
                raise _refusal(value, outer, reason)


def _is_tuned(value: Any) -> bool:
    """Whether `value` is one of our wrappers, in place of which Numba calls a dispatcher."""
    return is_tuner(type(value).__module__) and _numba.is_dispatcher(
        getattr(value, "__wrapped__", None)
    )


def _paths(function: FunctionType) -> Iterator[tuple[bool, tuple[str, ...]]]:
    """Whether a name that `function` reads is global, and it with the attributes that follow."""
    reading = read(function.__code__)
    for is_global, name, *attributes in reading.chains:
        if not is_global or name in function.__globals__ or name not in vars(builtins):
            yield is_global, (name, *attributes)
            if not attributes:  # If it is a module, it may be read under another name.
                yield from ((is_global, (name, other)) for other in sorted(reading.attributes))


def _has_variable(owner: object, name: str) -> bool:
    return isinstance(owner, ModuleType) and origin(owner) is Origin.USER and hasattr(owner, name)


def _variables_of(function: FunctionType) -> Iterator[Variable]:
    captured = closure_of(function)
    for is_global, (name, *attributes) in dict.fromkeys(_paths(function)):
        value = (function.__globals__ if is_global else captured).get(name, UNBOUND)
        yield Variable(name, value, function)
        for attribute in attributes:
            if not _has_variable(value, attribute):
                break
            yield Variable(attribute, value := getattr(value, attribute), function)


def with_constants(dispatcher: Any, constants: Mapping[str, Any]) -> FunctionType:
    """A dispatcher's function with `constants` for some of its parameters and outer variables."""
    function = dispatcher.py_func
    own = parameters(function.__code__)
    values = {name: value for name, value in constants.items() if name in own}
    if outer := {name: value for name, value in constants.items() if name not in own}:
        rewriter = _Rewriter(outer)
        function = rewriter.function(function)
        values = {name: rewriter.value(value) for name, value in values.items()}
    return fold(function, values, keep=_numba.typed_locals(dispatcher))


def with_inlined_helpers(function: FunctionType) -> FunctionType:
    """A copy of `function` whose `@njit` helpers are optimised as a part of it."""
    return _InliningRewriter({}).function(function)


class _Rewriter:
    """Makes copies of functions in which the variables named in `values` have those values."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self._values = values
        self._copies: dict[int, tuple[object, object]] = {}  # By the original's id.

    def function(self, original: FunctionType) -> FunctionType:
        """The copy of a kernel's own function."""
        self._fill(copy := _blank(original), original)
        return copy

    def value(self, value: Any) -> Any:
        """`value`, or its copy if it is a helper that needs one."""
        value = value.__wrapped__ if _is_tuned(value) else value
        if id(value) in self._copies:
            return self._copies[id(value)][1]
        if not self._needs_copy(value):
            return value
        if isinstance(value, tuple):
            return rebuilt(value, [self.value(item) for item in value])
        original = value.py_func if _numba.is_dispatcher(value) else value
        function = _blank(original) if type(original) is FunctionType else None
        if function:
            function.__defaults__ = self.value(function.__defaults__)
        if function is None or (copy := self._helper_like(value, function)) is None:
            raise _refusal(value, self._values)
        self._copies |= dict.fromkeys((id(value), id(copy)), (value, copy))  # It may call itself.
        self._fill(function, original)
        if self._values:  # They may size its shared arrays.
            folded = fold(function, {}, keep=_numba.typed_locals(value))
            function.__globals__.update(folded.__globals__)
            function.__code__ = folded.__code__
        return copy

    def _needs_copy(self, value: object) -> bool:
        return _reads(value, self._values)

    def _helper_like(self, original: Any, function: FunctionType) -> object:
        if type(original) is FunctionType:
            return _numba.jitable_like(original, function)
        return _numba.helper_like(original, function)

    def _fill(self, copy: FunctionType, original: FunctionType) -> None:
        if self._values and _reads(methods := tuple(_methods(original)), self._values):
            raise _refusal(methods, self._values)
        scope, captured = copy.__globals__, closure_of(original)
        for is_global, path in _paths(original):
            holder = scope if is_global else captured
            if (new := self._along(holder.get(path[0], UNBOUND), *path)) is not UNBOUND:
                holder[path[0]] = new
        for name, cell in zip(copy.__code__.co_freevars, copy.__closure__ or (), strict=True):
            if name in captured:
                cell.cell_contents = captured[name]

    def _along(self, value: Any, name: str, *attributes: str) -> Any:
        """What to put in place of a variable, of which these attributes are read in turn."""
        if name in self._values:
            return self.value(self._values[name])
        if not attributes or not _has_variable(value, attributes[0]):
            return self.value(value)
        old = getattr(value, attributes[0])
        if (new := self._along(old, *attributes)) is old:
            return value
        module = ModuleType(value.__name__)
        vars(module).update(vars(value), **{attributes[0]: new})
        return module


class _InliningRewriter(_Rewriter):
    def _needs_copy(self, value: object) -> bool:
        return _numba.can_inline(value) and bool(_bodies(value))

    def _helper_like(self, original: Any, function: FunctionType) -> object:
        return _numba.helper_like(original, function, inlined=True)


def _blank(original: FunctionType) -> FunctionType:
    """A copy with globals of its own, and empty cells."""
    code = original.__code__
    cells = tuple(CellType() for _ in code.co_freevars)
    copy = FunctionType(code, scope_of(original), original.__name__, original.__defaults__, cells)
    copy.__qualname__, copy.__module__ = original.__qualname__, original.__module__
    copy.__kwdefaults__ = original.__kwdefaults__
    return copy


def mentions(functions: Iterable[object]) -> set[str]:
    """The strings and names in some functions of `meta`, among which are the keys they read."""
    found: set[str] = set()
    pending, seen = list(functions), {}
    for value in pending:  # It grows meanwhile.
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, str):
            found.add(value)
        elif isinstance(value, tuple | list | frozenset):
            pending += value
        elif type(value) is FunctionType and origin(value) is not Origin.PACKAGE:
            pending += [
                value.__code__,
                value.__defaults__,
                *(v.value for v in _variables_of(value)),
            ]
        elif isinstance(value, CodeType):
            pending += [*value.co_consts, *value.co_varnames]
        elif callable(value) and not isinstance(value, type | FunctionType):
            # A partial function, a method, an item getter, or an object that can be called.
            parts = ("func", "args", "__func__", "__self__")
            pending += [type(value).__call__, *(getattr(value, part, None) for part in parts)]
            pending += [
                *getattr(value, "keywords", {}).values(),
                *getattr(value, "__dict__", {}).values(),
            ]
            pending += value.__reduce__()[1] if type(value).__name__ == "itemgetter" else ()
    return found
