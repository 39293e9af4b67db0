"""Everything that goes into one compilation, so that code on disk is used only if none changed.

The checksum may overlook something, at the price of an old winner. This may not. It describes in
full each value that the function can reach, and each extension of Numba that could apply. On
meeting anything else, such as a file or the environment, it gives a reason in place of a digest.
"""

from __future__ import annotations

import builtins
import copyreg
import dataclasses
import enum
import functools
import hashlib
import sys
import time
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _numba
from .._numba import Built, Registration
from .._version import IMPORTED_AT
from .checksum import is_opaque, read
from .extensions import LIBRARY, Extensions, Origin, home, origin
from .folding import closure_of

if TYPE_CHECKING:
    from numba.core.dispatcher import Dispatcher

_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis)})
# Python that runs during a compilation may call these packages, whose answers depend on their
# arguments alone, except for the parts in _IMPURE.
_PURE = frozenset(
    "abc bisect builtins cmath collections contextlib copy copyreg dataclasses decimal enum "  # noqa: SIM905
    "fractions functools hashlib heapq inspect itertools json llvmlite math ml_dtypes numba "
    "numba_cuda numbers numpy operator re scipy statistics string struct textwrap types typing "
    "warnings".split()
)
_IMPURE = (
    *(f"builtins.{name}." for name in ("eval", "exec", "globals", "id", "input", "__import__")),
    *(f"inspect.{name}" for name in ("currentframe", "get", "stack")),
    *(f"numpy.{name}" for name in ("ctypeslib", "fromfile", "genfromtxt", "get", "load", "memmap")),
    *(
        "numpy.random",
        "numpy.lib.format",
        "numpy.lib.npyio",
        "scipy.io",
        "scipy.stats",
        "llvmlite.binding",
    ),
    "numba.core.extending.get_cython_function_address",
)
_RANDOM = ("numpy.random", "random.")  # Compiled code draws its numbers when it runs.
_ESCAPES = frozenset({"ctypes", "__array_interface__", "__globals__", "__subclasses__"})
_COMPILES_INSIDE = frozenset({"compile_internal", "compile_subroutine"})
_CLASS_NOTES = _numba.MEMOS | frozenset(
    "__abstractmethods__ __annotations__ __dataclass_fields__ __dataclass_params__ __doc__ "  # noqa: SIM905
    "__firstlineno__ __module__ __orig_bases__ __parameters__ __slotnames__ __static_attributes__ "
    "_abc_impl _value2member_map_".split()
)

# For each helper: how much it had compiled after our last compilation, and its digest then.
_watched: dict[int, tuple[weakref.ref[Any], int, str]] = {}


class _Unknown(Exception):
    """Something goes into the code that cannot be described."""


@dataclasses.dataclass(eq=False)
class _Dependency:
    """A function, a class or a registration, and the others that it refers to."""

    value: Any
    jitted: bool  # Numba compiles it, as opposed to running it while it compiles.
    name: str
    trusted: bool = False  # It is part of the kernel library.
    text: str = ""
    children: list[_Dependency] = dataclasses.field(default_factory=list)
    seen: dict[int, tuple[int, Any]] = dataclasses.field(default_factory=dict)
    variable: str | None = None  # Something it reads that may have had another value earlier.
    built: int | Built | None = None


class Inputs:
    """What compiling `function` with the options of `dispatcher` would read.

    Either `digest` covers it all, or it is None and `reason` says what it cannot cover. `facts`
    are the compiler, the machine and the arguments' types. Given a `reason`, nothing is read.
    Hold Numba's compiler lock from here until `compiled` has been called.
    """

    def __init__(
        self, function: FunctionType, dispatcher: Dispatcher, facts: object, reason: str | None
    ) -> None:
        self.digest: str | None = None
        self.reason = reason
        self._nodes: dict[int, _Dependency] = {}
        self._queue: list[_Dependency] = []
        self._loops: list[tuple[str, ...]] = []
        self._helpers: list[tuple[Any, str]] = []
        self._uses_library = False
        try:
            self.digest = None if reason else self._walk(function, dispatcher, facts)
        except _Unknown as unknown:
            self.reason = str(unknown)

    def compiled(self) -> None:
        """Note that whatever the helpers have compiled by now was made from what they read now."""
        for helper, digest in self._helpers:
            if isinstance(count := _builds(helper), int):
                forget = functools.partial(_watched.pop, id(helper))
                _watched[id(helper)] = weakref.ref(helper, forget), count, digest

    def _walk(self, function: FunctionType, dispatcher: Dispatcher, facts: object) -> str:
        self._extensions = Extensions(dispatcher)
        root = _Dependency(None, jitted=True, name=function.__name__)
        own = _numba.definition(dispatcher)
        assert own is not None
        self._refer(function, root, jitted=True)
        root.text = repr(self._describe((own.settings, facts), root))
        general = [self._node(each, jitted=False) for each in self._extensions.general]
        for node in self._queue:  # It grows meanwhile.
            try:
                node.text = repr(self._expand(node))
            except RecursionError:
                raise _Unknown(f"{node.name} reads a value that is nested too deeply") from None
            node.seen.clear()
        for node in self._queue:
            if node.built is not None and not node.trusted:
                self._check_helper(node, general)
        library = self._uses_library and _library_digest()
        return _digest([root, *general], self._loops, library, np.__version__, _numba.switches())

    def _check_helper(self, node: _Dependency, general: list[_Dependency]) -> None:
        """Numba keeps a helper's code after its globals change, as they do in a notebook."""
        digest = _digest([node, *general])
        _, count, earlier = _watched.get(id(node.value), (None, 0, digest))
        if count and earlier != digest:
            raise _Unknown(f"what {node.name} reads has changed since Numba compiled it")
        if node.built != count:
            for each in _reached([node, *general]):
                if each.variable:
                    raise _Unknown(
                        f"Numba may have compiled {node.name} earlier, "
                        f"when {each.variable} had another value"
                    )
        self._helpers.append((node.value, digest))

    def _node(self, value: Any, jitted: bool) -> _Dependency:
        if (node := self._nodes.get(id(value))) is None:
            node = self._nodes[id(value)] = _Dependency(value, jitted, _name(value))
            self._queue.append(node)
        return node

    def _refer(self, value: Any, node: _Dependency, jitted: bool = False) -> str:
        node.children.append(self._node(value, jitted))
        return "child"

    def _expand(self, node: _Dependency) -> object:
        value = node.value
        if type(value) is Registration:
            return self._describe(tuple(value), node)
        node.trusted = origin(value) is Origin.LIBRARY
        self._uses_library |= node.trusted
        node.built = _builds(value)
        if type(value) is FunctionType:
            return self._function(value, node)
        if isinstance(value, type):
            if node.trusted and _is_importable(value):
                return value.__module__, value.__qualname__
            members = {k: v for k, v in vars(value).items() if k not in _CLASS_NOTES}
            return value.__qualname__, self._describe((type(value), value.__bases__, members), node)
        if (found := _numba.definition(value)) is None:  # `functools.cache`
            return self._describe(value.__wrapped__, node)
        self._loops.append(found.loops)
        self._refer(found.jitted, node, jitted=True)
        return self._describe(found.settings, node)

    def _function(self, function: FunctionType, node: _Dependency) -> object:
        attributes = {k: v for k, v in vars(function).items() if k != "__wrapped__"}
        parts = function.__defaults__, function.__kwdefaults__, attributes
        if origin(function) is Origin.PACKAGE or (node.trusted and _is_as_written(function)):
            # A version or the library's digest stands for its code, but not for what it captures.
            named = home(function), function.__code__.co_qualname, function.__code__.co_firstlineno
            return named, self._describe((*parts, closure_of(function)), node)
        reading = read(function.__code__)
        found = dict(_reads(function))
        if not node.trusted:
            self._check_code(function, node)
            changing = (
                name for name, value in found.items() if not _is_fixed(name, value, function)
            )
            node.variable = next(changing, None) or next(iter(attributes), None)
        described = [(name, self._read(name, value, node)) for name, value in found.items()]
        return function.__qualname__, reading.digest, self._describe(parts, node), described

    def _check_code(self, function: FunctionType, node: _Dependency) -> None:
        reading = read(function.__code__)
        for module in reading.imports:
            if not (is_opaque(module) and _is_pure(f"{module}.")):
                raise _Unknown(f"{node.name} imports {module} as it runs")
        if not node.jitted and (escapes := reading.attributes & _ESCAPES):
            raise _Unknown(f"{node.name} uses .{min(escapes)}, which differs between processes")
        if reading.attributes & _COMPILES_INSIDE:
            node.built = Built.UNTOLD

    def _read(self, name: str, value: object, node: _Dependency) -> object:
        if node.jitted and type(value) is FunctionType and origin(value) is not Origin.PACKAGE:
            self._node(value, jitted=True)  # Compiled code cannot run it.
        try:
            return self._describe(value, node)
        except _Unknown as unknown:
            raise _Unknown(f"{node.name} reads {name}: {unknown}") from None

    def _describe(self, value: Any, node: _Dependency) -> object:
        """`value` as nested scalars. Functions and classes in it become children of `node`."""
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind is tuple:
            return tuple([self._describe(item, node) for item in value])
        if isinstance(value, np.dtype) and value.fields is value.metadata is None:
            return ["dtype", str(value)]  # One that was unpickled is not the same object.
        if id(value) in node.seen:
            return ["again", node.seen[id(value)][0]]
        node.seen[id(value)] = len(node.seen), value
        for each in self._extensions.about(value):
            self._refer(each, node)
        if kind is FunctionType or isinstance(value, type):
            return self._definition(value, node)
        if (content := _content(value)) is not None:
            return [self._describe((kind, content, _attributes(value)), node)]
        if isinstance(value, ModuleType):
            return self._module(value, node)
        if kind is _CACHED and origin(value) is not Origin.PACKAGE:
            return self._refer(value, node)
        if found := _numba.definition(value):
            if found.jitted:
                return self._refer(value, node)
            return [self._describe(found.settings, node)]
        return self._instance(value, node)

    def _definition(self, value: FunctionType | type, node: _Dependency) -> object:
        if origin(value) is not Origin.PACKAGE:
            return self._refer(value, node)
        if type(value).__name__ == "JitClassType":
            raise _Unknown(f"{value.__name__} is a jitclass, whose code cannot be stored")
        public = value.__module__ if is_opaque(value.__module__) else home(value)
        modules = dict.fromkeys((home(value), public))
        named = [self._named(f"{module}.{value.__qualname__}", node) for module in modules]
        return [named] if _is_importable(value) else [named, self._refer(value, node)]

    def _module(self, module: ModuleType, node: _Dependency) -> object:
        source = origin(module)
        self._uses_library |= source is Origin.LIBRARY
        if source is Origin.USER:
            raise _Unknown(
                f"the module {module.__name__} is used whole; read its attributes instead"
            )
        return [module.__name__ if source is Origin.LIBRARY else self._named(module.__name__, node)]

    def _named(self, name: str, node: _Dependency) -> object:
        """Part of an installed package, for which the package's version stands."""
        name = name.lstrip("_")
        if not (_is_pure(f"{name}.") or (node.jitted and name.startswith(_RANDOM))):
            raise _Unknown(f"{name} may give another answer in another process")
        return name, _version(name.partition(".")[0])

    def _instance(self, value: Any, node: _Dependency) -> object:
        kind = type(value)
        if kind is BuiltinFunctionType or kind.__name__ == "cython_function_or_method":
            owner = getattr(value, "__self__", None)
            if owner is None or isinstance(owner, ModuleType):
                return [self._named(f"{value.__module__}.{value.__qualname__}", node)]
            return [value.__name__, self._describe(owner, node)]
        base: Any = next(each for each in kind.__mro__ if origin(each) is Origin.PACKAGE)
        described, module = self._describe(kind, node), str(base.__module__)
        if base is object or module == "abc" or "Type" in _numba.class_names(base):
            if kind is not base or base is object:
                return [described, self._describe(_attributes(value), node)]
        elif f"{module}.".startswith(_RANDOM):
            return [self._named(f"{module}.{base.__qualname__}", node)]
        if _is_pure(f"{module.lstrip('_')}.") and not module.startswith(("numba", "llvmlite")):
            try:  # What a pickle would hold is all that there is to it.
                reducer = copyreg.dispatch_table.get(kind)
                state = reducer(value) if reducer else base.__reduce_ex__(value, 4)
            except Exception:
                state = None
            if isinstance(state, str):
                return [
                    described,
                    self._named(f"{getattr(value, '__module__', module)}.{state}", node),
                ]
            if state:
                parts = [list(part) if isinstance(part, Iterator) else part for part in state]
                return [described, self._describe((*parts, _attributes(value)), node)]
        raise _Unknown(f"the state of a {kind.__name__} cannot be read")


_CACHED = type(functools.cache(int))


def _content(value: Any) -> object:
    """What a container, an array or one of Python's wrappers holds. None for other values."""
    if isinstance(value, enum.Enum):
        return value._name_, value._value_
    if isinstance(value, tuple | list):
        return tuple(value)
    if isinstance(value, dict | MappingProxyType):
        return tuple(value.items()), getattr(value, "default_factory", None)
    if isinstance(value, set | frozenset):
        return tuple(sorted(value, key=repr))
    if isinstance(value, np.ndarray | np.generic):
        data = value.tolist() if value.dtype.hasobject else hashlib.sha256(value.tobytes()).digest()
        flags = value.flags
        return value.dtype, value.shape, flags.c_contiguous, flags.f_contiguous, flags.aligned, data
    if isinstance(value, np.dtype):
        return repr(value)
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod):
        return (value.__func__,)
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, MemberDescriptorType | GetSetDescriptorType):
        return value.__name__
    if isinstance(value, weakref.ref):
        return (value(),)
    return None


def _attributes(value: object) -> object:
    """The attributes that a user's class has given `value`, less those that are worked out."""
    kind = type(value)
    if origin(kind) is Origin.PACKAGE or isinstance(value, enum.Enum):
        return None
    found = dict(getattr(value, "__dict__", ()))
    for base in kind.__mro__:
        for name, member in vars(base).items():
            if type(member) is MemberDescriptorType and hasattr(value, name):
                found[name] = member.__get__(value)
            elif isinstance(member, functools.cached_property) or name in _numba.MEMOS:
                found.pop(name, None)
    return tuple(sorted(item for item in found.items() if item[0] not in _numba.MEMOS))


def _reads(function: FunctionType) -> Iterator[tuple[str, object]]:
    """Each outside value that `function` reads, through any modules, under its dotted name."""
    captured, reading = closure_of(function), read(function.__code__)
    for is_global, name, *attributes in (*reading.chains, *reading.class_chains):
        scopes = (function.__globals__, vars(builtins)) if is_global else (captured,)
        value = next((scope[name] for scope in scopes if name in scope), "unbound")
        for attribute in attributes:
            if not isinstance(value, ModuleType):
                break
            name, value = f"{name}.{attribute}", getattr(value, attribute, "unbound")
        yield name, value


def _is_fixed(name: str, value: object, reader: FunctionType) -> bool:
    """Whether `name` can be taken to have meant `value` ever since `reader` was defined."""
    first, _, rest = name.partition(".")
    start = reader.__globals__.get(first)
    if rest and isinstance(start, ModuleType) and origin(start) is not Origin.USER:
        return True
    if not callable(value) or getattr(value, "__name__", str(value)) != name:
        return False
    if origin(value) is not Origin.USER:
        return True
    # A script or a notebook may define a function twice. An imported module does not.
    is_imported = reader.__globals__.get("__spec__") is not None
    is_own = home(value) == home(reader) and getattr(value, "__qualname__", None) == name
    return is_imported and is_own and not isinstance(value, type)


def _builds(value: Any) -> int | Built | None:
    """How many results of earlier compilations `value` keeps, if it is of a kind that does."""
    if type(value) is _CACHED:
        return value.cache_info().misses
    if isinstance(value, type):
        return _numba.template_builds(value)
    found = _numba.definition(value)
    return found and found.built


def _name(value: Any) -> str:
    if type(value) is Registration:
        return f"an extension of Numba ({', '.join(map(_name, value.about)) or value.table})"
    if isinstance(value, type) and _numba.template_builds(value) is not None:
        return _name(value.key)  # type: ignore[attr-defined]
    return getattr(value, "__name__", None) or type(value).__name__


def _is_pure(name: str) -> bool:
    is_cdiv = name.startswith("nbtune.") and name.endswith(".cdiv.")
    return is_cdiv or (name.partition(".")[0] in _PURE and not name.startswith(_IMPURE))


def _is_as_written(function: FunctionType) -> bool:
    """Whether `function` is one in its module's file, and is not generated or folded."""
    scope = vars(sys.modules[function.__globals__["__name__"]])
    return function.__globals__ is scope and function.__code__.co_filename == scope["__file__"]


def _is_importable(value: FunctionType | type) -> bool:
    """Whether its name says all about it, as opposed to its having been made by a call."""
    if isinstance(value, type) and not value.__flags__ & 1 << 9:  # Written in C.
        return True
    if isinstance(value, FunctionType) and not value.__closure__:
        return True
    found: object = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value and (isinstance(value, type) or is_opaque(value.__module__))


@functools.cache
def _version(package: str) -> object:
    module = None if package in sys.stdlib_module_names else sys.modules.get(package)
    return getattr(module, "__version__", None)


@functools.cache
def _library_digest() -> str:
    """Stands for the kernel library, whose constants depend only on the processor."""
    files = sorted(Path(sys.modules[LIBRARY].__path__[0]).rglob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()
    if any(IMPORTED_AT < path.stat().st_mtime <= time.time() for path in files):
        raise _Unknown("the kernel library's files have changed since they were imported")
    return digest


def _reached(roots: Iterable[_Dependency]) -> dict[_Dependency, int]:
    """The nodes that `roots` lead to, numbered."""
    order = list(dict.fromkeys(roots))
    numbers = {node: number for number, node in enumerate(order)}
    for node in order:
        for child in node.children:
            if child not in numbers:
                numbers[child] = len(order)
                order.append(child)
    return numbers


def _digest(roots: Iterable[_Dependency], *extras: object) -> str:
    numbers = _reached(roots)
    lines = [f"{node.text}{[numbers[child] for child in node.children]}" for node in numbers]
    return hashlib.sha256("\n".join([*lines, repr(extras)]).encode()).hexdigest()
