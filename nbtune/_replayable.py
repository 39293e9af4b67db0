"""Marks the functions whose calls a workload repeats, and finds such a call on the stack."""

from __future__ import annotations

import dis
import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Collection
from types import CodeType, FrameType, FunctionType
from typing import Any, NamedTuple, ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")

_SUSPENDS = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_STARRED = inspect.CO_VARARGS | inspect.CO_VARKEYWORDS

# The replayable functions whose frames hold their arguments by name, unchanged. Each is here under
# the id of its code, which no other function shares.
_exact: weakref.WeakValueDictionary[int, FunctionType] = weakref.WeakValueDictionary()


def replayable(function: Callable[P, R]) -> Callable[P, R]:
    """Let workloads reach the kernels that `function` launches by calling it again.

    For a library's public functions, whose kernels take private objects that no file can hold.
    The function must be importable, and must work on arrays of any values. Calls cost nothing
    extra, unless it assigns to a parameter or has a starred one.
    """
    if type(function) is not FunctionType or function.__code__.co_flags & _STARRED:
        return _wrapped(function)
    code, scope, closure = function.__code__.replace(), function.__globals__, function.__closure__
    if code.co_flags & _SUSPENDS or _assigns(code, _parameters(code)):
        code, scope, closure = (
            _forwarder(code),
            {"__name__": __name__, "nb_target_": function},
            None,
        )
    marked = _exact[id(code)] = FunctionType(code, scope, None, function.__defaults__, closure)
    marked.__kwdefaults__ = function.__kwdefaults__
    return cast("Callable[P, R]", functools.update_wrapper(marked, function))


def _parameters(code: CodeType) -> tuple[str, ...]:
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _forwarder(code: CodeType) -> CodeType:
    """Code with the same parameters that passes them on, which is quicker than stars are."""
    names = _parameters(code)
    positional, keywords = names[: code.co_argcount], names[code.co_argcount :]
    declared = [*positional, *["*"] * bool(keywords), *keywords]
    if code.co_posonlyargcount:
        declared.insert(code.co_posonlyargcount, "/")
    passed = [*positional, *(f"{name}={name}" for name in keywords)]
    source = f"lambda {', '.join(declared)}: nb_target_({', '.join(passed)})"
    forwarder: CodeType = eval(compile(source, "<nbtune replayable>", "eval")).__code__
    return forwarder.replace(co_name=code.co_name)


def _wrapped(function: Callable[P, R]) -> Callable[P, R]:
    """The general way, for any callable. Stored checksums hold the wrapper's bytecode."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        wrapper  # noqa: B018  Puts it in this frame, where `invocation` finds it.
        return function(*args, **kwargs)

    return wrapper


_WRAPPER = _wrapped(print).__code__


def _assigns(code: CodeType, names: Collection[str]) -> bool:
    """Whether `code` may change one of these variables."""
    for op in dis.get_instructions(code):
        if op.opname.startswith(("STORE_FAST", "STORE_DEREF", "DELETE_FAST", "DELETE_DEREF")):
            targets = op.argval if isinstance(op.argval, tuple) else [op.argval]
            # One instruction may name two variables, and only load the second.
            if any(name in names for name in targets[: 1 if "LOAD" in op.opname else 2]):
                return True
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return any(_assigns(each, {*names} & {*each.co_freevars}) for each in inner)


def _is_ours(code: object) -> bool:
    return code is _WRAPPER or id(code) in _exact


def is_replayable(function: Any) -> bool:
    """Whether `function` is replayable, itself or under other decorators."""

    def is_marked(function: Any) -> bool:
        return _is_ours(getattr(function, "__code__", None))

    return is_marked(inspect.unwrap(function, stop=is_marked))


def as_checksummed(value: Any) -> Any:
    """`value`, or for a replayable function its general wrapper, which is what checksums read."""
    if type(value) is not FunctionType or id(value.__code__) not in _exact:
        return value
    return _wrappers.setdefault(value, _wrapped(vars(value)["__wrapped__"]))


_wrappers: weakref.WeakKeyDictionary[FunctionType, Callable[..., Any]] = weakref.WeakKeyDictionary()


def outermost() -> FrameType | None:
    """The frame of the first call of a replayable function on this thread's stack."""
    found = None
    frame: FrameType | None = sys._getframe()
    while frame:
        if _is_ours(frame.f_code):
            found = frame
        frame = frame.f_back
    return found


class Invocation(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def invocation(frame: FrameType) -> Invocation:
    """The call that a frame from `outermost` serves. Defaults are left out where they can be."""
    code, values = frame.f_code, frame.f_locals
    if code is _WRAPPER:
        return Invocation(values["wrapper"], values["args"], values["kwargs"])
    function = _exact[id(code)]
    positional = code.co_varnames[: code.co_argcount]
    defaults = dict(zip(positional[::-1], (function.__defaults__ or ())[::-1], strict=False))
    count = max(code.co_posonlyargcount, len(positional) - len(defaults))
    defaults |= function.__kwdefaults__ or {}
    kwargs = {
        name: values[name]
        for name in _parameters(code)[count:]
        if name not in defaults or values[name] is not defaults[name]
    }
    return Invocation(function, tuple(values[name] for name in positional[:count]), kwargs)
