"""Plain Python launchers: config values arrive as keyword arguments."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from .base import Compiled, Launch, Target

if TYPE_CHECKING:
    from .._call import Call, Meta
    from .._candidates import Entry

_P = inspect.Parameter


class Launcher(Target):
    def __init__(self, function: Any) -> None:
        super().__init__(function, function)

    def signature(self) -> inspect.Signature:
        try:
            return super().signature()
        except ValueError:  # A built-in function that does not tell.
            return inspect.Signature([_P("args", _P.VAR_POSITIONAL)])

    def compile(self, constants: Mapping[str, Any], operands: Meta) -> Compiled:
        return _Configured(self.function, self.signature(), constants)


class _Configured(Compiled):
    def __init__(
        self, function: Any, signature: inspect.Signature, constants: Mapping[str, Any]
    ) -> None:
        self._function, self._constants = function, dict(constants)
        self._parameters = signature.parameters
        self._kinds = [(p.name, p.kind) for p in signature.parameters.values()]
        self._extra = {k: v for k, v in constants.items() if k not in signature.parameters}

    def prepare(self, meta: Meta, operands: Meta, call: Call, entry: Entry) -> Launch:
        args, kwargs = [], dict(self._extra)
        for name, kind in self._kinds:
            if kind <= _P.POSITIONAL_OR_KEYWORD:
                args.append(meta[name])
            elif kind == _P.VAR_POSITIONAL:
                args += meta[name]
            else:
                kwargs.update(meta[name] if kind == _P.VAR_KEYWORD else {name: meta[name]})
        return functools.partial(self._function, *args, **kwargs)

    def direct(self, names: tuple[str, ...]) -> Callable[..., Any] | None:
        leading, rest = self._kinds[: len(names)], self._kinds[len(names) :]
        if tuple(name for name, kind in leading if kind <= _P.POSITIONAL_OR_KEYWORD) != names:
            return None
        if any(name not in self._constants or kind == _P.POSITIONAL_ONLY for name, kind in rest):
            return None
        return functools.partial(self._function, **self._constants)
