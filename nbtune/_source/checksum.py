"""The checksum of a function: its bytecode and everything that the bytecode refers to.

Comments, docstrings, layout, line numbers, paths and decorators never reach the bytecode, so they
do not count.
"""

from __future__ import annotations

import collections
import dataclasses
import dis
import enum
import functools
import hashlib
import sys
from collections.abc import Iterator, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from .. import _numba, _numba_cuda
from .._errors import is_tuner
from .._replayable import as_checksummed
from .bytecode import Op, decode, parameters
from .folding import closure_of

# Code in these packages is named, not read: the versions of the compilers stand in for it.
_OPAQUE = frozenset(
    {*sys.stdlib_module_names, "numba", "numba_cuda", "numba_cuda_mlir", "llvmlite"}
    | {"numpy", "scipy", "cuda", "cupy", "torch", "triton", "jax", "ml_dtypes"}
)
# Stored checksums name each public function by a module, whichever file holds it.
_HOMES = {
    "as_array": "nbtune._arrays",
    "autotune": "nbtune._decorators",
    "bucket": "nbtune._keys",
    "cdiv": "nbtune._keys",
    "clear": "nbtune._cache.store",
    "cuda_extra": "nbtune._driver",
    "current_settings": "nbtune._settings",
    "heuristics": "nbtune._decorators",
    "record": "nbtune._workloads.workload",
    "replayable": "nbtune._workloads.replay",
    "search": "nbtune._search.driver",
    "settings": "nbtune._settings",
    "space": "nbtune._config",
    "specialize": "nbtune._decorators",
    "stream_of": "nbtune._arrays",
    "tune": "nbtune._workloads.tuning",
}
_NAMING = frozenset(
    ["KW_NAMES", *(dis.opname[n] for n in dis.hasconst + dis.hasname + dis.haslocal + dis.hasfree)]
)
_CLASS_LOADS = ("LOAD_CLASSDEREF", "LOAD_FROM_DICT_OR_DEREF")
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice, type(Ellipsis))


def checksum(value: Any, *, compiled: bool = True) -> str:
    """A digest of `value` that is the same in every process.

    In `compiled` code, arrays and upper-case tables are constants and count by content. In plain
    Python they are state (logs, workspaces, caches) and do not.
    """
    return _Checksum(value, compiled).digest


class Versions:
    """The tools that compile a function, by name. They count for a checksum, but not its `source`.

    Stored checksums hold the values as tuples, in this order and nesting, so neither may change.
    """

    THREADS = "threads"

    def __init__(self, named: Mapping[str, Any]) -> None:
        self._named = named

    def values(self) -> tuple[Any, ...]:
        return tuple(Versions(v).values() if type(v) is dict else v for v in self._named.values())

    def in_words(self) -> dict[str, str]:
        found: dict[str, str] = {}
        for name, value in self._named.items():
            if type(value) is dict:
                found |= Versions(value).in_words()
            elif value:
                found[name] = ".".join(map(str, value)) if type(value) is tuple else str(value)
        return found


class KernelChecksum(str):
    """A tuned kernel's checksum, with its two parts: that of its `source`, and its `tools`."""

    source: str
    tools: dict[str, str]

    @classmethod
    def of(cls, kernel: object) -> KernelChecksum:
        walk = _Checksum(kernel, compiled=False)
        found = cls(walk.digest[:32])
        found.source, found.tools = walk.source.hexdigest()[:32], walk.tools
        return found


class _Checksum:
    """Walks from one value through all that it refers to."""

    def __init__(self, value: Any, compiled: bool) -> None:
        self._hash, self.source = hashlib.sha256(), hashlib.sha256()
        self.tools: dict[str, str] = {}
        self._seen: dict[int, tuple[int, Any]] = {}
        registries = _numba.typing_registries()
        self._overloads = _overloads(
            tuple((r, len(r.functions), len(r.attributes)) for r in registries)
        )
        self._visit(value, compiled)
        self.digest = self._hash.hexdigest()

    def _add(self, *parts: Any) -> None:
        self._update(repr(parts).encode())

    def _update(self, content: bytes) -> None:
        self._hash.update(content)
        self.source.update(content)

    def _visit(self, value: Any, compiled: bool) -> None:
        value = as_checksummed(value)
        kind = type(value)
        if kind in _SCALARS:
            self._add(value)
        elif kind is Versions:
            source = self.source.copy()
            self._visit(value.values(), compiled)
            self.source, self.tools = source, self.tools | value.in_words()
        elif isinstance(value, enum.Enum):
            self._add(kind.__name__, value.name)
            self._visit(value.value, compiled)
        elif isinstance(value, tuple):
            self._add("tuple", len(value), getattr(value, "_fields", None))
            for item in value:
                self._visit(item, compiled)
        elif isinstance(value, frozenset):
            self._add(sorted(checksum(item, compiled=compiled) for item in value))
        elif isinstance(value, ModuleType):
            self._add("module", value.__name__ if is_opaque(value.__name__) else None)
        elif dataclasses.is_dataclass(value) and not isinstance(value, type):
            self._add(kind.__qualname__)
            if compiled or value.__dataclass_params__.frozen:  # type: ignore[attr-defined]
                fields = [f.name for f in dataclasses.fields(value) if f.compare]
                self._visit((kind, *(getattr(value, name) for name in fields)), compiled)
        elif not self._visit_numeric(value, compiled):
            if id(value) in self._seen:
                self._add("again", self._seen[id(value)][0])
            else:
                self._seen[id(value)] = len(self._seen), value
                self._visit_object(value, compiled)

    def _visit_numeric(self, value: Any, compiled: bool) -> bool:
        numpy = sys.modules.get("numpy")
        if numpy and isinstance(value, numpy.ndarray | numpy.generic):
            self._add(str(value.dtype), value.shape)
            if (compiled or isinstance(value, numpy.generic)) and not value.dtype.hasobject:
                self._update(value.tobytes())
        elif (numpy and isinstance(value, numpy.dtype)) or _is_numba_value(value):
            self._add(str(value))
        else:
            return False
        return True

    def _visit_object(self, value: Any, compiled: bool) -> None:
        kind = type(value)
        if hasattr(kind, "_checksummed"):  # A tuned kernel.
            self._visit(value._checksummed(), compiled=False)
        elif isinstance(value, FunctionType):
            self._visit_function(value, compiled)
        elif isinstance(value, type):
            self._visit_class(value, compiled)
        elif isinstance(value, MethodType):
            self._visit((value.__func__, value.__self__), compiled)
        elif isinstance(value, functools.partial):
            self._visit((value.func, value.args, tuple(sorted(value.keywords.items()))), compiled)
        elif isinstance(value, staticmethod | classmethod):
            self._visit(value.__func__, compiled)
        elif isinstance(value, property):
            self._visit(value.fget, compiled)
        elif isinstance(value, list | dict | set):
            items: Any = value.items() if isinstance(value, dict) else value
            if not compiled:  # Only a table of functions is more than state.
                items = filter(callable, value.values() if isinstance(value, dict) else value)
            self._visit((frozenset if kind is set else tuple)(items), compiled)
        elif kind.__module__.startswith("numba") and hasattr(value, "py_func"):
            self._visit_jitted(value)
        elif body := _numba.intrinsic_body(value):
            self._visit(body, compiled=True)
            self._visit(tuple(self._overloads.get(("module", body.__module__), ())), compiled=True)
        elif kind.__name__ == "StencilFunc":
            self._visit(_numba.stencil_parts(value), compiled=True)
        elif isinstance(wrapped := getattr(value, "__wrapped__", None), FunctionType):
            self._visit(wrapped, compiled)
        elif is_opaque(kind.__module__):
            name = getattr(value, "__name__", None)
            self._add(kind.__qualname__, name if isinstance(name, str) else None)
            self._visit(_content(value), compiled)
        else:
            self._visit(kind, compiled)
            if compiled:
                self._visit(tuple(sorted(getattr(value, "__dict__", {}).items())), compiled)

    def _visit_jitted(self, dispatcher: Any) -> None:
        self._visit(_jit_options(dispatcher), compiled=True)
        self._visit_body(dispatcher.py_func, compiled=True)

    def _visit_function(self, function: FunctionType, compiled: bool) -> None:
        self._visit_body(function, compiled)
        if compiled and not is_opaque(function.__module__):
            self._visit(tuple(self._overloads.get(function, ())), compiled)

    def _visit_body(self, function: FunctionType, compiled: bool) -> None:
        if is_opaque(function.__module__):
            self._add(_home(function), function.__qualname__)
            return
        self._add(read(function.__code__).digest)
        defaults = function.__defaults__, tuple(sorted((function.__kwdefaults__ or {}).items()))
        self._visit(defaults, compiled)
        for name, value in references(function).items():
            self._add(name)
            is_table = name.rpartition(".")[2].isupper()
            if is_table or not isinstance(value, list | dict | set):
                self._visit(value, compiled)
        if compiled:  # What users have taught Numba about its own types and NumPy's functions.
            for name in _names(function.__code__):
                for body in self._overloads.get(("name", name), ()):
                    self._visit(body, compiled)

    def _visit_class(self, kind: type, compiled: bool) -> None:
        self._add("class", kind.__qualname__)
        if is_opaque(kind.__module__):
            return
        self._visit(kind.__bases__, compiled)
        for name, member in sorted(vars(kind).items()):
            if isinstance(member, FunctionType):
                member = member if member.__code__.co_filename != "<string>" else None
            if not name.startswith("_") or isinstance(member, FunctionType):
                self._add(name)
                self._visit(member, compiled)


def _content(value: Any) -> Any:
    """What tells apart the values of a library's class, if they are values and not state."""
    kind = type(value)
    if isinstance(value, BuiltinFunctionType):
        return value.__module__, value.__self__ if type(
            value.__self__
        ).__name__ == "ufunc" else None
    if kind.__name__ == "ExternFunction":
        files = _numba_cuda.files_of_extern(value)
        return value.name, value.sig, frozenset(map(_linked_content, files))
    by_value = kind.__hash__ not in (None, object.__hash__) and not hasattr(value, "shape")
    if (by_value or kind.__name__ == "dtype") and " at 0x" not in (text := repr(value)):
        return text
    return None


def _jit_options(dispatcher: Any) -> tuple[Any, ...]:
    """The options of a `jit` decorator that decide the code."""
    options = _numba.declared_options(dispatcher)
    if options.get("link"):
        options["link"] = tuple(map(_linked_content, options["link"]))
    if isinstance(options.get("fastmath"), set):
        options["fastmath"] = frozenset(options["fastmath"])
    settled_later = ("chip", "abi_info", "_compile_output")  # By numba-cuda-mlir, as it compiles.
    return tuple(
        sorted((k, value) for k, value in options.items() if value and k not in settled_later)
    )


def _linked_content(item: Any) -> Any:
    if hasattr(item, "data"):
        return item.data
    with open(item, "rb") as file:
        return file.read()


def references(function: FunctionType) -> dict[str, Any]:
    """The globals, captured variables and module attributes that `function` reads, by name."""
    reading, captured, found = read(function.__code__), closure_of(function), {}
    for is_global, name, *attributes in reading.chains:
        scope = function.__globals__ if is_global else captured
        if name in reading.assigned or name not in scope:
            continue
        value = scope[name]
        for attribute in attributes:
            if not isinstance(value, ModuleType) or is_opaque(f"{value.__name__}.{attribute}"):
                break
            name, value = f"{name}.{attribute}", getattr(value, attribute, None)
        found[name] = value
        if isinstance(value, ModuleType) and not is_opaque(value.__name__):  # Under another name.
            named = (other for other in _names(function.__code__) if other in vars(value))
            found |= {f"{name}.{other}": getattr(value, other) for other in named}
    return found


def _names(code: CodeType) -> list[str]:
    """The globals and attributes that `code` mentions."""
    inner = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]


class Reading(NamedTuple):
    """What some code, with the functions inside it, does and refers to."""

    digest: str
    chains: list[tuple[Any, ...]]  # Whether a name is global, the name, and attributes read of it.
    class_chains: list[tuple[Any, ...]]  # The same, in the bodies of classes.
    assigned: set[str]  # Globals and captured variables.
    attributes: set[str]
    imports: set[str]


@functools.lru_cache(maxsize=4096)
def read(code: CodeType) -> Reading:
    ops = decode(code)
    position = {op: index for index, op in enumerate(ops)}
    lines: list[Any] = [parameters(code), code.co_argcount, code.co_kwonlyargcount]
    found, free = Reading("", [], [], set(), set(), set()), code.co_freevars
    for index, op in enumerate(ops):
        value = op.value
        if isinstance(value, CodeType):
            inner = read(value)
            value = inner.digest
            found.chains.extend(chain for chain in inner.chains if chain[0] or chain[1] in free)
            found.class_chains.extend(inner.class_chains)
            found.assigned.update(inner.assigned)
            found.attributes.update(inner.attributes)
            found.imports.update(inner.imports)
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        elif op.name == "LOAD_GLOBAL" or (op.name == "LOAD_DEREF" and value in free):
            found.chains.append((op.name == "LOAD_GLOBAL", value, *_attributes(ops, index + 1)))
        elif op.name == "STORE_GLOBAL" or (op.name == "STORE_DEREF" and value in free):
            found.assigned.add(value)
        elif op.name in ("LOAD_ATTR", "LOAD_METHOD"):
            found.attributes.add(value)
        elif op.name == "LOAD_NAME" or (op.name in _CLASS_LOADS and value in free):
            found.class_chains.append((op.name == "LOAD_NAME", value, *_attributes(ops, index + 1)))
        elif op.name == "IMPORT_NAME":  # Its level and the names wanted are loaded before it.
            module = "." * ops[index - 2].value + value
            found.imports.update(
                [f"{module}.{name}" for name in ops[index - 1].value or ()] or [module]
            )
        jumps = [position[to] for to in (op.target, op.handler and op.handler.target) if to]
        lines.append((op.name, value if op.name in _NAMING else op.arg, jumps))
    return found._replace(digest=hashlib.sha256(repr(lines).encode()).hexdigest())


def _attributes(ops: list[Op], start: int) -> Iterator[str]:
    while ops[start].name in ("LOAD_ATTR", "LOAD_METHOD"):
        yield ops[start].value
        start += 1


def _home(function: FunctionType) -> str:
    is_ours = function.__module__.startswith("nbtune.")
    return (is_ours and _HOMES.get(function.__qualname__)) or function.__module__


def is_opaque(module: str | None) -> bool:
    """Whether the code in `module` is named in checksums, and not read."""
    package = (module or "").partition(".")[0]
    if package in sys.stdlib_module_names:  # Unless a user's file goes by the same name.
        path = getattr(sys.modules.get(package), "__file__", None)
        return path is None or path.startswith((sys.base_prefix, sys.base_exec_prefix))
    return package in _OPAQUE or is_tuner(module or "")


def _is_numba_value(value: Any) -> bool:
    """Whether `value` is a Numba or LLVM type or a signature, which its text describes."""
    return not _numba.class_names(type(value)).isdisjoint(("Type", "Signature"))


@functools.lru_cache(maxsize=1)
def _overloads(registries: tuple[Any, ...]) -> dict[object, dict[FunctionType, None]]:
    """Users' `@overload` bodies: by function, by `("name", ...)` and by `("module", ...)`."""
    index: dict[object, dict[FunctionType, None]] = collections.defaultdict(dict)
    for registry, *_ in registries:
        for template in (*registry.functions, *registry.attributes):
            body, attribute = _numba.overload_parts(template) or (None, None)
            # Numba makes some of its own with `exec`, and those have no module.
            if body and body.__module__ and not is_opaque(body.__module__):
                target = template.key
                is_users = isinstance(target, FunctionType) and not is_opaque(target.__module__)
                name = attribute or getattr(target, "__name__", None)
                for key in (target if is_users else ("name", name), ("module", body.__module__)):
                    index[key][body] = None
    return index
