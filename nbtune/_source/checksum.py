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
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .._errors import is_tuner
from .bytecode import Op, decode, parameters
from .folding import closure_of
from .staleness import is_current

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
_SCALARS = (type(None), bool, int, float, complex, str, bytes, range, slice, type(Ellipsis))


def checksum(value: Any, *, compiled: bool = True) -> str:
    """A digest of `value` that is the same in every process."""
    return Fingerprint(value, compiled=compiled).digest


class Fingerprint:
    """Walks from one value through all that it refers to.

    In `compiled` code, arrays and upper-case tables are constants and count by content. In plain
    Python they are state (logs, workspaces, caches) and do not.
    """

    def __init__(self, value: Any, *, compiled: bool = True) -> None:
        # False if the code that Numba builds may depend on more than the digest covers.
        self.certain = True
        self._hash = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}
        self._visit(value, compiled)
        self.digest = self._hash.hexdigest()

    def _add(self, *parts: Any) -> None:
        self._hash.update(repr(parts).encode())

    def _visit(self, value: Any, compiled: bool) -> None:
        kind = type(value)
        if kind in _SCALARS:
            self._add(value)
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
                self._hash.update(value.tobytes())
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
        elif kind.__module__.startswith("numba") and hasattr(value, "_defn"):  # An intrinsic.
            self._visit(value._defn, compiled=True)
            self._visit(_overloads(("module", value._defn.__module__)), compiled=True)
        elif kind.__name__ == "StencilFunc":
            self._visit((value.kernel_ir.func_id.func, value.mode, value.options), compiled=True)
        elif isinstance(wrapped := getattr(value, "__wrapped__", None), FunctionType):
            self._visit(wrapped, compiled)
        elif is_opaque(kind.__module__):
            self.certain &= not (kind.__module__.startswith("numba") and callable(value))
            name = getattr(value, "__name__", None)
            self._add(kind.__qualname__, name if isinstance(name, str) else None)
            self._visit(_content(value), compiled)
        else:
            self._visit(kind, compiled)
            if compiled:
                self._visit(tuple(sorted(getattr(value, "__dict__", {}).items())), compiled)

    def _visit_jitted(self, dispatcher: Any) -> None:
        function = dispatcher.py_func
        self._visit(jit_options(dispatcher), compiled=True)
        if is_opaque(function.__module__):
            self._add(_home(function), function.__qualname__)
            return
        found = references(function)
        self.certain &= is_current(function, found, bool(getattr(dispatcher, "overloads", None)))
        self._visit_body(function, found, compiled=True)

    def _visit_function(self, function: FunctionType, compiled: bool) -> None:
        if is_opaque(function.__module__):
            self._add(_home(function), function.__qualname__)
            return
        found = references(function)
        if compiled and (templates := _registered().get(("templates", function))):
            is_compiled = any(getattr(template, "_impl_cache", None) for template in templates)
            self.certain &= is_current(function, found, is_compiled)
        self._visit_body(function, found, compiled)
        if compiled:
            self._visit(_overloads(function), compiled)

    def _visit_body(self, function: FunctionType, found: dict[str, Any], compiled: bool) -> None:
        self._add(_read(function.__code__)[0])
        defaults = function.__defaults__, tuple(sorted((function.__kwdefaults__ or {}).items()))
        self._visit(defaults, compiled)
        for name, value in found.items():
            self._add(name)
            is_table = name.rpartition(".")[2].isupper()
            if is_table or not isinstance(value, list | dict | set):
                self._visit(value, compiled)
        if compiled:  # What users have taught Numba about its own types and NumPy's functions.
            for name in _names(function.__code__):
                for body in _overloads(("name", name)):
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
        from numba.cuda.descriptor import cuda_target

        [(_, lowering)] = cuda_target.target_context._defns[value].versions
        files = (file for library in lowering.libs for file in library._linking_files)
        return value.name, value.sig, frozenset(map(_linked_content, files))
    by_value = kind.__hash__ not in (None, object.__hash__) and not hasattr(value, "shape")
    if (by_value or kind.__name__ == "dtype") and " at 0x" not in (text := repr(value)):
        return text
    return None


def jit_options(dispatcher: Any) -> tuple[Any, ...]:
    """The options of a `jit` decorator that decide the code."""
    options = {**getattr(dispatcher, "targetoptions", {}), **getattr(dispatcher, "locals", {})}
    if options.get("link"):
        options["link"] = tuple(map(_linked_content, options["link"]))
    if not getattr(dispatcher, "_can_compile", True):
        options["signatures"] = tuple(map(str, dispatcher.nopython_signatures))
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
    _, chains, assigned = _read(function.__code__)
    captured, found = closure_of(function), {}
    for is_global, name, *attributes in chains:
        scope = function.__globals__ if is_global else captured
        if name in assigned or name not in scope:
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


@functools.lru_cache(maxsize=4096)
def _read(code: CodeType) -> tuple[str, list[tuple[Any, ...]], frozenset[str]]:
    """The digest of `code`, its dotted references to the outside, and outer names it assigns."""
    ops = decode(code)
    position = {op: index for index, op in enumerate(ops)}
    lines: list[Any] = [parameters(code), code.co_argcount, code.co_kwonlyargcount]
    chains: list[tuple[Any, ...]] = []
    assigned: set[str] = set()
    for index, op in enumerate(ops):
        value = op.value
        if isinstance(value, CodeType):
            value, inner_chains, inner_assigned = _read(value)
            chains += [chain for chain in inner_chains if chain[0] or chain[1] in code.co_freevars]
            assigned |= inner_assigned
        elif isinstance(value, frozenset):
            value = sorted(map(repr, value))
        elif op.name == "LOAD_GLOBAL" or (op.name == "LOAD_DEREF" and value in code.co_freevars):
            chains.append((op.name == "LOAD_GLOBAL", value, *_attributes(ops, index + 1)))
        elif op.name == "STORE_GLOBAL" or (op.name == "STORE_DEREF" and value in code.co_freevars):
            assigned.add(value)
        named = dis.opmap[op.name] in (*dis.hasconst, *dis.hasname, *dis.haslocal, *dis.hasfree)
        jumps = [position[to] for to in (op.target, op.handler and op.handler.target) if to]
        lines.append((op.name, value if named or op.name == "KW_NAMES" else op.arg, jumps))
    return hashlib.sha256(repr(lines).encode()).hexdigest(), chains, frozenset(assigned)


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
    """Whether `value` is a Numba or LLVM type or a signature, which its text describes in full."""
    return any(
        base.__name__ in ("Type", "Signature") and base.__module__.startswith(("numba", "llvmlite"))
        for base in type(value).__mro__
    )


def _overloads(key: Any) -> tuple[Any, ...]:
    """Users' `@overload` bodies: of a function, by `("name", ...)` or by `("module", ...)`."""
    return tuple(_registered().get(key, ()))


def _registered() -> dict[Any, dict[Any, None]]:
    modules = ("numba.core.typing.templates", "numba.cuda.typing.templates")
    registries = [getattr(sys.modules.get(name), "builtin_registry", None) for name in modules]
    return _index(tuple((r, len(r.functions), len(r.attributes)) for r in registries if r))


@functools.lru_cache(maxsize=1)
def _index(registries: tuple[Any, ...]) -> dict[Any, dict[Any, None]]:
    index: dict[Any, dict[Any, None]] = collections.defaultdict(dict)
    for registry, *_ in registries:
        for template in (*registry.functions, *registry.attributes):
            if (body := getattr(template, "_overload_func", None)) is None:
                continue
            target = template.key
            is_users = isinstance(target, FunctionType) and not is_opaque(target.__module__)
            if is_users:
                index["templates", target][template] = None
            # Numba makes some of its own with `exec`, and those have no module.
            if body.__module__ and not is_opaque(body.__module__):
                name = getattr(template, "_attr", None) or getattr(target, "__name__", None)
                index["templates", body][template] = None
                for key in (target if is_users else ("name", name), ("module", body.__module__)):
                    index[key][body] = None
    return index
