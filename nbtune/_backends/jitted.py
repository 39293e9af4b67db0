"""What the Numba back ends share: folding, and building each distinct code once."""

from __future__ import annotations

import abc
import contextlib
import functools
import gc
import importlib.metadata
import inspect
import linecache
import operator
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from types import CodeType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

import numba

from .. import _numba
from .._config import constant_key
from .._errors import Refused, TuningError
from .._gpu import current_device, on_device
from .._source.checksum import Versions
from .._source.inputs import Inputs
from .._source.replacing import refuse_passed_readers, with_constants
from .._store import code
from .._threads import has_small_stack, on_large_stack
from .._version import __version__
from . import scouting
from .base import MAX_REGISTERS, PREMISES, Compiled, Target

if TYPE_CHECKING:
    from .._call import Meta
    from .._premises import Premises

_PORTABLE_TYPES = (
    "Array",
    "Record",
    "Number",
    "Boolean",
    "NoneType",
    "UnicodeType",
    "_NPDatetimeBase",
)


class _Order(NamedTuple):
    """What to compile a function for. It holds no argument."""

    constants: Mapping[str, Any]
    names: tuple[str, ...]  # Of the other parameters.
    types: tuple[Any, ...]
    options: Meta


class Jitted(Target):
    """A function under one of Numba's `jit` decorators."""

    is_compiled = True
    never_stored: str | None = None  # Why no code of this back end is kept on disk.

    def __init__(self, dispatcher: Any) -> None:
        super().__init__(dispatcher, dispatcher.py_func)
        self._built: dict[tuple[object, ...], Compiled] = {}
        self._sources: dict[tuple[object, ...], FunctionType] = {}
        self._parameters = tuple(self.signature().parameters.values())

    def versions(self) -> dict[str, Any]:
        switches = ("OPT", "BOUNDSCHECK", "CPU_NAME", "CPU_FEATURES", "ENABLE_AVX")
        return {
            "Python": sys.version_info[:2],
            "Numba": numba.__version__,
            "llvmlite": installed_version("llvmlite"),
            "switches": {f"NUMBA_{name}": repr(getattr(numba.config, name)) for name in switches},
        }

    @scouting.reported
    def compile(self, constants: Mapping[str, Any], operands: Meta) -> Compiled:
        if not has_small_stack() or _numba.is_compiling():
            return self._compile(constants, operands)
        device = current_device() if self.needs_gpu else None

        def elsewhere() -> Compiled:
            with contextlib.nullcontext() if device is None else on_device(device):
                return self._compile(constants, operands)

        return on_large_stack(elsewhere).result()

    def _compile(self, constants: Mapping[str, Any], operands: Meta) -> Compiled:
        runtime = [p for p in self._parameters if p.name not in constants]
        types = self.argument_types(runtime, operands)
        refuse_passed_readers(self.function, constants, {p.name: operands[p.name] for p in runtime})
        options = {MAX_REGISTERS: operands.get(MAX_REGISTERS)}
        order = _Order(constants, tuple(p.name for p in runtime), types, options)
        with _numba.compiler_lock(), _collector_paused():
            return self._code(order, operands.get(PREMISES))

    def _code(self, order: _Order, premises: Premises | None) -> Compiled:
        """From memory, else from disk, else compiled."""
        constants, names, types, options = order
        # Numba reads globals once for each signature, so forms that come later must see the same.
        kind = constant_key(tuple(constants.items())), types
        source = self._sources.get(kind) or with_constants(self.function, constants)
        function = FunctionType(source.__code__, source.__globals__, closure=source.__closure__)
        function.__qualname__, function.__module__ = source.__qualname__, source.__module__
        machine, extras = self.machine(options), tuple(premises or ())
        # Parallel code asks for the count of threads when it runs.
        versions = Versions(self.versions() | {Versions.THREADS: None}).values()
        inputs = Inputs(
            function,
            self.function,
            facts=(versions, machine, __version__, types, *extras),
            reason=self.never_stored or _unportable(names, types),
        )
        key = inputs.digest or (kind, machine, extras), types
        if key not in self._built:
            scouting.check(inputs.digest)
            # Its name must differ from those of the code that other processes stored.
            function.__qualname__ += f"_{(inputs.digest or 'unstored')[:12]}"
            make = functools.partial(self._build, function, order, premises)
            try:
                build = make(inputs.digest)
            finally:
                inputs.compiled()
            build.digest, build.afresh = inputs.digest, functools.cache(lambda: make(None))
            build.not_stored = inputs.reason or build.not_stored
            self._built[key] = build
        self._sources[kind] = source
        return self._built[key]

    def _build(
        self, function: FunctionType, order: _Order, premises: Premises | None, digest: str | None
    ) -> Compiled:
        _, names, types, options = order
        # `noalias` would let a load move past a barrier, or past a store to a global array.
        is_new = not (premises and digest and code.load(digest))
        if premises and is_new and not self._code(order, None).keeps_to_arguments():
            premises = premises._replace(apart=())
        try:
            if premises and is_new:
                function = self.assuming(function, premises, names, types)
            return self.build(function, names, types, options, digest)
        except Exception as error:
            _locate(error, function.__code__)
            if premises:  # The plain form runs instead.
                raise Refused(f"its folded form does not compile: {error}") from error
            raise

    def argument_types(self, runtime: list[inspect.Parameter], operands: Meta) -> tuple[Any, ...]:
        """The arguments' Numba types, or the closest of the signatures that the user declared."""
        pointers = self.pointer_types()
        types = tuple(pointers.get(p.name) or self.typeof(operands[p.name]) for p in runtime)
        if _numba.compiles_on_demand(self.function):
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

    def pointer_types(self) -> dict[str, Any]:
        """The parameters that are declared as `CPointer`s, with those types."""
        return {}

    def assuming(
        self, function: FunctionType, premises: Premises, names: tuple[str, ...], types: Any
    ) -> FunctionType:
        """A copy of `function` that takes `premises` for granted, if this back end `can_fold`."""
        raise NotImplementedError

    def declared(self, signature: Any, names: Any) -> Any:
        """A signature of the user's, less the parameters that are folded away."""
        pairs = zip(self._parameters, signature.args, strict=True)
        return signature.return_type(*(kind for p, kind in pairs if p.name in names))

    @abc.abstractmethod
    def typeof(self, operand: Any) -> Any:
        """The Numba type of one argument."""

    @abc.abstractmethod
    def build(
        self,
        function: FunctionType,
        names: tuple[str, ...],
        types: tuple[Any, ...],
        operands: Meta,
        digest: str | None,
    ) -> Compiled:
        """Compile `function`, or load it from disk under `digest` if there is one."""


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Looking for garbage among a compiler's objects, all still in use, is a tenth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def saver(digest: str) -> Callable[[Callable[[], bytes]], str | None]:
    """A function that stores `pickle()` by this thread's settings, or returns why it cannot."""
    save = code.saver(digest)

    def try_to_save(pickle: Callable[[], bytes]) -> str | None:
        try:
            payload = pickle()
        except Exception as error:
            return f"Numba cannot save it: {error}"
        if _numba.copies_a_class(payload):  # The next process would not know the copy.
            return "it raises or returns a class that cannot be imported; define that in a module"
        save(lambda: payload)
        return None

    return try_to_save


def _locate(error: Exception, source: CodeType) -> None:
    """Add the user's file and line to a compile error. numba-cuda leaves them out of most."""
    path = os.path.basename(source.co_filename)
    if isinstance(error, TuningError) or len(error.args) != 1 or f'{path}", line' in str(error):
        return
    places: list[Any] = []
    for frame, _ in traceback.walk_tb(error.__traceback__):
        places += [
            getattr(frame.f_locals.get(name), "loc", None) for name in ("constraint", "inst")
        ]
    places.append(getattr(error, "loc", None))
    lines = [place.line for place in places if getattr(place, "filename", "") == source.co_filename]
    line = lines[-1] if lines else source.co_firstlineno
    where = f'File "{source.co_filename}", line {line}, in {source.co_name}'
    text = f"{error}\n\n{where}\n    {linecache.getline(source.co_filename, line).strip()}"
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


def _unportable(names: tuple[str, ...], types: tuple[Any, ...]) -> str | None:
    for name, kind in zip(names, types, strict=True):
        if not _is_portable(kind):
            return f"the type of {name}, {kind}, means something only in this process"
    return None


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
