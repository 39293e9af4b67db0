"""What the Numba back ends share: folding, and building each distinct code once."""

from __future__ import annotations

import abc
import functools
import importlib.metadata
import inspect
import linecache
import operator
import os
import re
import sys
import traceback
from collections.abc import Callable, Mapping
from types import CodeType
from typing import TYPE_CHECKING, Any

import numba

from .. import __version__
from .._errors import TuningError
from .._source.checksum import Fingerprint, jit_options
from .._source.folding import fold
from .base import Compiled, Target

if TYPE_CHECKING:
    from .._call import Meta

_PORTABLE_TYPES = (
    "Array",
    "Record",
    "Number",
    "Boolean",
    "NoneType",
    "UnicodeType",
    "_NPDatetimeBase",
)


class Jitted(Target):
    """A function under one of Numba's `jit` decorators."""

    is_compiled = True

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher, dispatcher.py_func)
        self._built: dict[tuple[str, Any], Compiled] = {}
        self._parameters = tuple(self.signature().parameters.values())

    def versions(self) -> tuple[Any, ...]:
        switches = ("OPT", "BOUNDSCHECK", "CPU_NAME", "CPU_FEATURES", "ENABLE_AVX")
        config = tuple(repr(getattr(numba.config, name, None)) for name in switches)
        return sys.version_info[:2], numba.__version__, installed_version("llvmlite"), config

    def compile(self, constants: Mapping[str, Any], operands: Meta) -> Compiled:
        function = fold(self.python, constants, keep=getattr(self.function, "locals", ()))
        runtime = [p for p in self._parameters if p.name not in constants]
        types = self.argument_types(runtime, operands)
        names = tuple(p.name for p in runtime)
        facts = jit_options(self.function), self.versions(), self.machine(operands), __version__
        fingerprint = Fingerprint((function, facts, tuple(map(_text, types))))
        if (fingerprint.digest, types) not in self._built:
            # The name of compiled code must differ between builds that different processes made.
            function.__qualname__ += f"_{fingerprint.digest[:12]}"
            portable = fingerprint.certain and all(map(_is_portable, types))
            try:
                build = self.build(
                    function, names, types, operands, portable and fingerprint.digest
                )
            except Exception as error:
                _locate(error, function.__code__)
                raise
            self._built.setdefault((fingerprint.digest, types), build)
        return self._built[fingerprint.digest, types]

    def argument_types(self, runtime: list[inspect.Parameter], operands: Meta) -> tuple[Any, ...]:
        """The arguments' Numba types, or the closest of the signatures that the user declared."""
        types = tuple(self.typeof(operands[p.name]) for p in runtime)
        if getattr(self.function, "_can_compile", True):
            return types
        declared = [
            self.declared(s, [p.name for p in runtime]) for s in self.function.nopython_signatures
        ]
        best = self.function.typingctx.resolve_overload(self.python, declared, types, {})
        if best is None:
            raise TypeError(
                f"{self.python.__name__} got ({', '.join(map(str, types))}), which matches none of "
                f"its signatures: {', '.join(map(str, declared))}"
            )
        return tuple(best.args)

    def declared(self, signature: Any, names: Any) -> Any:
        """A signature of the user's, less the parameters that are folded away."""
        pairs = zip(self._parameters, signature.args, strict=True)
        return signature.return_type(*(kind for p, kind in pairs if p.name in names))

    @abc.abstractmethod
    def typeof(self, operand: Any) -> Any:
        """The Numba type of one argument."""

    @abc.abstractmethod
    def build(
        self, function: Any, names: tuple[str, ...], types: Any, operands: Meta, digest: Any
    ) -> Compiled:
        """Compile `function`, or load it from disk under `digest` if that is not false."""


def _locate(error: Exception, code: CodeType) -> None:
    """Add the user's file and line to a compile error. numba-cuda leaves them out of most."""
    path = os.path.basename(code.co_filename)
    if isinstance(error, TuningError) or len(error.args) != 1 or f'{path}", line' in str(error):
        return
    places: list[Any] = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        places += [
            getattr(frame.f_locals.get(name), "loc", None) for name in ("constraint", "inst")
        ]
    places.append(getattr(error, "loc", None))
    lines = [place.line for place in places if getattr(place, "filename", "") == code.co_filename]
    line = lines[-1] if lines else code.co_firstlineno
    where = f'File "{code.co_filename}", line {line}, in {code.co_name}'
    text = f"{error}\n\n{where}\n    {linecache.getline(code.co_filename, line).strip()}"
    if re.search(r"(shared|local)\.array", text):
        text += "\nIts shape must be positive, and made of literals, config values and constexprs."
    error.args = (text,)


def _classes(kind: Any) -> set[str]:
    """The names of a type's classes, which Numba and numba-cuda each define."""
    return {base.__name__ for base in type(kind).__mro__}


def _text(kind: Any) -> str:
    """A type in words. Numba's own leave out a named tuple's module and the order of its fields."""
    if "BaseTuple" not in (classes := _classes(kind)):
        return str(kind)
    named = (kind.instance_class, kind.fields) if "BaseNamedTuple" in classes else ()
    return f"{kind}{named}{list(map(_text, kind))}"


def _is_portable(kind: Any) -> bool:
    """Whether a type's text means the same in another process."""
    classes = _classes(kind)
    if "BaseNamedTuple" in classes:
        # Stored code holds the class, and one that pickle cannot find by name comes back as a copy.
        named = kind.instance_class
        home = None if named.__module__ == "__main__" else sys.modules.get(named.__module__)
        if getattr(home, named.__qualname__, None) is not named:
            return False
    if "BaseTuple" in classes:
        return all(map(_is_portable, kind))
    return not classes.isdisjoint(_PORTABLE_TYPES)


@functools.cache
def installed_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def getter(names: tuple[str, ...]) -> Callable[[Meta], tuple[Any, ...]]:
    """A function that picks these values from a dict, as a tuple."""
    if len(names) > 1:
        return operator.itemgetter(*names)
    return lambda values: tuple([values[name] for name in names])
