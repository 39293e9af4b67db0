"""A record of all that a function reads besides its arguments, and a quick check that it holds.

A function that calls only pure C code depends on nothing but the objects that it can reach. The
walk follows the paths in its bytecode. An object at the end of a path may go anywhere, so from then
on all its items count, and every attribute that any of the code names.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import importlib.util
import operator
import pickle
import sys
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator
from keyword import iskeyword
from types import (
    BuiltinFunctionType,
    CellType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, TypeVar

import numpy as np

from .._arrays import as_array
from .checksum import is_opaque
from .folding import closure_of
from .reads import (
    COUNT,
    REFLECTIVE,
    Path,
    home_of,
    is_native,
    is_pure,
    native_base,
    package_of,
    reads_of,
)

T = TypeVar("T")
Check = tuple[Any, ...]  # An expression with a field for each of the values that follow it.

# Beyond these, running the function again is about as quick as comparing, and keeps no copy.
_MOST_BYTES = 16 << 20
_MOST_ITEMS = 10_000

_ABSENT: Any = object()
_TRUSTED = ("nbtune", "numpy")  # Their Python code is pure, and is not read.
_SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
_MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, MappingProxyType)
_COLLECTIONS = (*_MAPPINGS, list, set, collections.deque, tuple, frozenset)
# Instances of these and of their subclasses hold only attributes and items, and can be copied.
_PLAIN = (object, tuple, list, dict, collections.OrderedDict, SimpleNamespace, ModuleType)
_PARTS: dict[type, tuple[str, ...]] = {
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset"),
    slice: ("start", "stop", "step"),
    collections.defaultdict: ("default_factory",),
}
_FIELDS = ("member_descriptor", "_tuplegetter")  # of classes with slots, and of named tuples
# C classes that are neither hashed by value nor callable, and still hold nothing that matters.
_INERT = frozenset(
    {*_FIELDS, "getset_descriptor", "_lru_list_elem", "lock", "RLock", "NotImplementedType"}
    | {"dtype", "layout", "memory_format", "finfo", "iinfo"}
)


class Snapshot:
    """The globals, closures, attributes, items and arrays that some functions read, as of now.

    By default the functions are code for Numba: all that they could call counts, and snapshots
    are equal if they would compile to the same thing. With `compiled=False` they are plain
    Python, and what counts is the code that `run` sees them execute.

    Attributes:
        has_changed: A function of no arguments. False means that a call would now read the same
            values. It takes about 30 ns for each, plus the time to compare arrays' contents.
    """

    def __init__(self, *functions: object, compiled: bool = True) -> None:
        self._roots, self._compiled = functions, compiled
        self._doubt: str | None = None
        self._checks: dict[tuple[int, Hashable], Check] = {}  # by owner, and place in it
        self._counters: set[tuple[int, Hashable]] = set()  # places that are only written so far
        self._absent: dict[int, tuple[Check, set[str]]] = {}
        self._arrays: dict[int, int | None] = {}  # the hash of each one's contents when first seen
        self._generators: list[tuple[object, bytes]] = []

        self._objects: dict[int, Any] = {}
        self._links: list[tuple[int, int]] = []  # from an owner to what was read of it
        self._done: set[Hashable] = set()
        self._pending: list[object] = []
        self._namespaces: list[object] = []  # objects of which any code may read attributes
        self._named: dict[Path, None] = {}  # the paths that apply to all of those
        self._probes = self._reflects = False

        self._functions: dict[int, list[FunctionType]] = {}  # these four by their code's id
        self._special: dict[int, list[tuple[type, str]]] = {}
        self._ran: dict[int, CodeType] = {}
        self._parents: dict[int, CodeType] = {}

        for function in functions:
            self._follow(functions, function)
        self._drain()

    def run(self, call: Callable[[], T]) -> T:
        """Return `call()`, which calls the functions, and take in what they read meanwhile."""
        watched: set[FrameType | None] = set()

        def observe(frame: FrameType, event: str, argument: object) -> None:
            if event == "call":
                key, package = id(frame.f_code), package_of(frame.f_globals.get("__name__"))
                if package in _TRUSTED:
                    self._done.add("observed")
                elif not self._doubt and (
                    frame.f_back in watched
                    or key in self._functions
                    or key in self._parents
                    or key in self._special
                ):
                    watched.add(frame)
                    if key not in self._ran:
                        self._attempt(self._enter, frame)
            elif event == "return":
                watched.discard(frame)
            elif event == "c_call" and frame in watched and not is_pure(argument):
                # PyTorch's layers ask for modes, such as that of autograd, which change no value.
                homes = frame.f_globals.get("__name__"), home_of(argument)
                if {*map(package_of, homes)} != {"torch"}:
                    self._give_up("calls", argument)

        self._generators += [(each, _state_of(each)) for each in _default_generators()]
        profiler: Any = sys.getprofile()
        sys.setprofile(observe)
        try:
            _nothing()
            result = call()
        finally:
            is_whole = sys.getprofile() is observe and "observed" in self._done
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # Before Python 3.12, cProfile hooks in this way.
                profiler.enable()
            watched.clear()
        if not is_whole:
            self._doubt = "runs under a debugger or a profiler"
        if any(_state_of(generator) != state for generator, state in self._generators):
            self._doubt = "draws random numbers"
        if not self._doubt and self._generate(self._shared() & self._arrays.keys())():
            self._doubt = self._doubt or "changes what it reads"
        return result

    def include(self, function: object) -> None:
        """Add what a function for Numba reads."""
        other = Snapshot(function)
        self._doubt = self._doubt or other.doubt
        self._checks[id(function), "compiled"] = "not {}()", other.has_changed

    @property
    def doubt(self) -> str | None:
        """Why `has_changed` always says yes, as in "draws random numbers"; else None."""
        self.has_changed  # noqa: B018  Generating it may raise one.
        return self._doubt

    @functools.cached_property
    def has_changed(self) -> Callable[[], bool]:
        return self._generate(self._arrays)

    @property
    def replaceable(self) -> list[object]:
        """The arrays that the functions in a `copy` can get only from its `replace`."""
        shared = self._arrays.keys() if self._doubt else self._shared()
        return [self._objects[key] for key in self._arrays if key not in shared]

    def ignore_contents(self, arrays: Iterable[object]) -> None:
        """Check only the layout and the address of these. Call it before `has_changed`."""
        for array in arrays:
            del self._arrays[id(array)]

    def copy(self, replace: Callable[[Any, Any], object]) -> tuple[Any, ...]:
        """The functions, with copies of what they read, so that calls leave the originals alone.

        `replace(original, copy)` gives what stands for a function, or for an array, which is its
        own copy. Classes and C objects are not copied, and nor is what is read through them.
        """
        copied = self._objects.keys() - self._shared()
        return _Copier(copied, self._arrays.keys(), replace)(self._roots, is_root=True)

    @functools.cached_property
    def _key(self) -> Hashable:
        numbers = {key: number for number, key in enumerate(self._objects)}
        links = tuple((numbers.get(owner), numbers[value]) for owner, value in self._links)
        return links, *map(_token, self._objects.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    # The walk

    def _give_up(self, verb: str, value: object) -> None:
        name = getattr(value, "__qualname__", None) or f"a {type(value).__name__}"
        self._doubt = self._doubt or f"{verb} {name}"

    def _attempt(self, work: Callable[[T], None], value: T) -> None:
        try:
            work(value)
        except Exception as error:  # An object of any class may be met, and fail in any way.
            self._doubt = self._doubt or f"reads what cannot be examined ({error})"

    def _is_new(self, *key: Hashable) -> bool:
        count = len(self._done)
        self._done.add(key)
        return len(self._done) > count

    def _check(self, owner: object, place: Hashable, *check: Any, is_read: bool = True) -> None:
        """The first check of a place is kept, since it was made before the code could change it."""
        key = id(owner), place
        if is_read:
            self._counters.discard(key)
        elif key not in self._checks:
            self._counters.add(key)
        self._checks.setdefault(key, check)

    def _drain(self) -> None:
        while self._pending and (self._compiled or not self._doubt):
            self._attempt(self._visit, self._pending.pop())

    def _enter(self, frame: FrameType) -> None:
        """Take in a piece of code that is about to run for the first time."""
        code = self._ran[id(frame.f_code)] = frame.f_code
        self._parents.update((id(inner), code) for inner in _inner(code))
        for kind, name in self._special.get(id(code), ()):
            self._read_special(kind, name)
        self._drain()
        outer: CodeType | None = code
        owners: list[FunctionType] = []
        while outer:
            owners += self._functions.get(id(outer), ())
            outer = self._parents.get(id(outer))
        for function in owners:
            self._read_function(function)
        if not owners:
            if set(code.co_freevars) - {"__class__"} and id(code) not in self._parents:
                self._doubt = self._doubt or f"calls {code.co_qualname} in a way that hides it"
            self._read_code(None, code, frame.f_globals, frame.f_builtins, {})
        self._drain()

    def _read_function(self, function: FunctionType) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        pending = [(code, dict(zip(code.co_freevars, cells, strict=True)))]
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if (value := getattr(function, name)) and self._is_new(id(function), name):
                self._read(function, name, f"{{}}.{name}", [function], value)
        while pending:
            code, own = pending.pop()
            if self._compiled or id(code) in self._ran:
                if self._is_new(id(function), id(code)):
                    builtins = function.__builtins__  # type: ignore[attr-defined]
                    self._read_code(function, code, function.__globals__, builtins, own)
                pending += [(inner, {}) for inner in _inner(code)]

    def _read_code(
        self,
        function: FunctionType | None,
        code: CodeType,
        scope: dict[str, Any],
        builtins: dict[str, Any],
        cells: dict[str, CellType],
    ) -> None:
        paths, probes, reflects = reads_of(code)
        self._probes |= probes
        if reflects:
            self._reflect()
        is_library = is_opaque(scope.get("__name__"))
        for path in paths:
            (kind, name), rest = path[0], path[1:]
            assert isinstance(name, str) or kind == "attribute"
            if kind == "global":
                if name not in scope:
                    self._check(scope, ("no", name), "{} not in {}", name, scope)
                holder = scope if name in scope else builtins
                if name in holder:
                    self._read_item(function, holder, name, rest, is_library)
            elif kind == "cell" and function and name in closure_of(function) and name in cells:
                cell = cells[name]
                self._link(function, cell)
                self._read(cell, "cell", "{}.cell_contents", [cell], cell.cell_contents, rest)
            elif kind == "import":
                whole = importlib.util.resolve_name(str(name), scope.get("__package__"))
                for module in {whole, package_of(whole)} & sys.modules.keys():
                    self._read_item(None, sys.modules, module)
                self._name(rest)
            else:
                self._name(path)

    def _read(
        self, owner: object, place: Hashable, text: str, fields: list[Any], value: object, *way: Any
    ) -> None:
        """Note that the expression `text` gives `value`, and follow that the rest of the `way`."""
        is_counter = way[:1] == ((COUNT,),) and type(value) is int
        self._check(owner, place, f"{text} is {{}}", *fields, value, is_read=not is_counter)
        self._follow(owner, value, *way)

    def _read_item(self, owner: object, holder: Any, key: Hashable, *way: Any) -> None:
        value = holder[key]
        is_counter = way[:1] == ((COUNT,),) and type(value) is int
        check = "{}[{}] is {}", holder, key, value
        self._check(holder, ("item", key), *check, is_read=not is_counter)
        self._follow(owner, value, *way)

    def _link(self, owner: object, value: object) -> None:
        self._objects[id(value)] = value
        self._links.append((id(owner), id(value)))

    def _follow(self, owner: object, value: Any, path: Path = (), is_library: bool = False) -> None:
        """Go along `path` from `value` for as long as no code runs on the way."""
        self._link(owner, value)
        kind, key = path[0] if path else COUNT
        if kind == "item" and _has_item(value, key):
            self._read_item(value, value, key, path[1:])
        elif path == (("attribute", "append"),) and type(value) is list:
            self._check(value, "length", "len({}) == {}", value, len(value), is_read=False)
        elif not (kind == "attribute" and self._read_attribute(value, path, is_library)):
            self._name(path)
            # A library mentions much that it does not call, and `run` sees what it does call.
            is_mention = is_library and _is_native_callable(value) and not is_pure(value)
            if type(value) not in _SCALARS and not is_mention and self._is_new(id(value)):
                self._pending.append(value)

    def _name(self, path: Path) -> None:
        """Apply each attribute in `path` to every object whose attributes may be read."""
        for start, (kind, name) in enumerate(path):
            if kind == "attribute" and type(name) is str and path[start:] not in self._named:
                self._named[path[start:]] = None
                for owner in self._namespaces:
                    self._read_named(owner, path[start:])

    def _reflect(self) -> None:
        if not self._reflects:
            self._reflects = True
            for owner in self._namespaces:
                self._read_all(owner)

    def _read_all(self, owner: Any) -> None:
        """Read every attribute, for code that works out their names."""
        is_class = isinstance(owner, type)
        if _is_trusted_module(owner) or (is_class and is_opaque(owner.__module__)):
            return
        names = [*_attributes(owner)]
        if hasattr(owner, "__dict__"):
            self._check(owner, "names", "[*{}.__dict__] == {}", owner, names.copy())
        for base in type(owner).__mro__:
            names += [n for n, member in vars(base).items() if type(member) is MemberDescriptorType]
        for name in names:
            if not _is_special(name):
                self._read_named(owner, (("attribute", name),))

    def _read_attribute(self, owner: Any, path: Path, is_library: bool = False) -> bool:
        """Follow `path` if its first attribute is merely stored in `owner`, and say whether so."""
        name, kind = str(path[0][1]), type(owner)
        base, member = native_base(kind), _member(kind, name)
        if base not in _PLAIN or not name.isidentifier() or iskeyword(name) or _is_ours(owner):
            return False
        if isinstance(_member(kind, "__getattribute__"), FunctionType):
            return False
        if _is_trusted_module(owner):
            getattr(owner, name, None)  # Loads it, if it is loaded on first use.
        if type(member).__name__ in _FIELDS:
            value = _field(member, owner)
        else:
            value = _ABSENT if hasattr(member, "__get__") else _attributes(owner).get(name, _ABSENT)
        if value is _ABSENT:
            return False
        self._read(owner, name, f"{{}}.{name}", [owner], value, path[1:], is_library)
        return True

    def _read_named(self, owner: Any, path: Path) -> None:
        name = str(path[0][1])
        if isinstance(owner, type):
            return self._read_member(owner, name, path[1:])
        own, member = _attributes(owner), _member(type(owner), name)
        is_field = type(member).__name__ in _FIELDS and _field(member, owner) is not _ABSENT
        if (name in own or is_field) and self._read_attribute(owner, path):
            return None
        if name in own:
            self._read(owner, name, "{}.__dict__[{}]", [owner, name], own[name])
        elif type(member).__name__ in _FIELDS or (
            id(owner) in self._arrays and name in ("grad", "requires_grad")
        ):
            if member is not _ABSENT and not _is_special(name):
                self._read(owner, name, "field({}, {})", [member, owner], _field(member, owner))
        elif hasattr(type(owner), "__dict__") and own is not _NO_ATTRIBUTES:
            if member is not _ABSENT and not hasattr(member, "__set__"):
                if type(owner) is not native_base(type(owner)) and id(owner) not in self._arrays:
                    self._check(owner, name, "{} not in {}.__dict__", name, owner)
            elif not _is_trusted_module(owner):
                self._note_absent(owner, name)
        return None

    def _note_absent(self, owner: object, name: str) -> None:
        names: set[str] = set()
        check = "{}.isdisjoint({}.__dict__)", names, owner
        self._absent.setdefault(id(owner), (check, names))[1].add(name)

    def _read_member(self, kind: type, name: str, rest: Path = ()) -> None:
        """Read what one class, not counting its bases, has under a name."""
        members = vars(kind)
        if name not in members:
            if _member(kind, name) is not _ABSENT and not _is_special(name):
                self._check(kind, name, "{} not in {}", name, members)
            elif not is_opaque(kind.__module__):
                self._note_absent(kind, name)
        elif type(members[name]).__name__ not in (*_FIELDS, "getset_descriptor"):
            way = () if hasattr(members[name], "__get__") else rest
            self._read(kind, name, "{}[{}]", [members, name], members[name], way)

    def _read_special(self, kind: type, name: str) -> None:
        self._probes |= name == "__getattr__"
        self._read_member(kind, name)

    def _visit(self, value: Any) -> None:
        """Take in an object that has reached the code, which may do anything with it."""
        kind = type(value)
        base = native_base(kind)
        if isinstance(value, type):
            return self._visit_class(value)
        if _is_ours(value):  # A wrapper of ours does what it wraps.
            return self._follow(value, _attributes(value).get("__wrapped__"))
        if kind is FunctionType:
            return self._visit_function(value)
        if base.__name__ == "Dispatcher" and hasattr(value, "py_func"):
            py_func = value.py_func
            return self._follow(value, py_func) if self._compiled else self.include(py_func)
        if _is_generator(value):
            if self._compiled:
                self._doubt = "draws random numbers"
            return self._generators.append((value, _state_of(value)))
        for name in _PARTS.get(base, ()):
            self._follow(value, getattr(value, name))
        if _is_array(value):
            self._visit_array(value)
        elif base in _COLLECTIONS:
            self._visit_items(value, base)
        elif base not in _PLAIN and base not in _PARTS:
            self._visit_native(value)
        if kind is not base and base is not tuple:
            self._check(value, "type", "type({}) is {}", value, kind)
        if kind is not base and not (_is_array(value) and is_opaque(kind.__module__)):
            self._follow(value, kind)
        if kind is not base or base in (SimpleNamespace, ModuleType) or _is_array(value):
            self._add_namespace(value)
        return None

    def _add_namespace(self, owner: object) -> None:
        self._namespaces.append(owner)
        for path in list(self._named):
            self._read_named(owner, path)
        if self._reflects or package_of(type(owner).__module__) in _TRUSTED:
            self._read_all(owner)

    def _visit_function(self, function: FunctionType) -> None:
        module = function.__globals__.get("__name__")
        if package_of(module) in _TRUSTED or (self._compiled and is_opaque(module)):
            if not is_pure(function) and package_of(module) != "nbtune":
                self._give_up("calls", function)
            return self._follow(function, vars(function).get("__wrapped__"))
        self._functions.setdefault(id(function.__code__), []).append(function)
        if self._compiled or id(function.__code__) in self._ran:
            self._read_function(function)
        self._add_namespace(function)
        return None

    def _visit_class(self, kind: type) -> None:
        if is_native(kind) or package_of(kind.__module__) in _TRUSTED:
            return self._visit_native(kind) if package_of(kind.__module__) != "nbtune" else None
        for other in (*kind.__bases__, type(kind)):
            if not is_native(other):
                self._follow(kind, other)
        self._add_namespace(kind)
        # Python calls special methods without the code naming them, and may find new ones.
        if not is_opaque(kind.__module__):
            self._check(kind, "size", "len({}) == {}", vars(kind), len(vars(kind)))
        for name, member in list(vars(kind).items()):
            function = member.__func__ if type(member) in (staticmethod, classmethod) else member
            if not _is_special(name) or self._compiled:
                continue
            if type(function) is FunctionType and id(function.__code__) not in self._ran:
                self._special.setdefault(id(function.__code__), []).append((kind, name))
            elif type(member) is property or (callable(function) and name != "__class__"):
                self._read_special(kind, name)
        return None

    def _visit_items(self, value: Any, base: type) -> None:
        items = _items(value, base)
        if len(items) > _MOST_ITEMS and not self._compiled:
            return self._give_up(f"reads the {len(value)} items of", value)
        self._counters -= {key for key in self._counters if key[0] == id(value)}
        if base in (tuple, frozenset):
            pass
        elif not items and type(value) is base:
            self._check(value, "empty", "not {}", value)
        elif type(value) is list and len(items) <= 32:
            self._check(value, "length", "len({}) == {}", value, len(value))
            for number, item in enumerate(value):
                self._check(value, ("item", number), "{}[{}] is {}", value, number, item)
        elif type(value) is dict and len(items) <= 64:
            self._check(value, "keys", "[*{}] == {}", value, [*value])
            for key, item in value.items():
                self._check(value, ("item", key), "{}[{}] is {}", value, key, item)
        else:
            self._check(value, "items", "same(items({}, {}), {})", value, base, items)
        for item in items:
            self._follow(value, item)
        return None

    def _visit_array(self, array: Any) -> None:
        checks: list[Check] = [("{}.shape == {}", array, array.shape)]
        if isinstance(array, np.ndarray):
            # The first field of an array is its address, which `array.ctypes` takes 1 us to tell.
            address = ctypes.c_void_p.from_address(id(array) + object.__basicsize__)
            checks += [("{}.value == {}", address, address.value)]
            checks += [("{}.strides == {}", array, array.strides)]
            if array.dtype.hasobject:
                self._doubt = self._doubt or "reads an array of objects"
        elif hasattr(array, "data_ptr"):
            checks += [("{}.data_ptr() == {}", array, array.data_ptr())]
            checks += [("{}.stride() == {}", array, array.stride())]
        test = "is" if array.dtype is array.dtype else "=="
        for check in (*checks, (f"{{}}.dtype {test} {{}}", array, array.dtype)):
            self._check(array, check[0], *check)
        contents = _contents(array)
        self._arrays[id(array)] = None if contents is None else hash(contents)

    def _visit_native(self, value: Any) -> None:
        """Take in a C function, class or object, which has no attributes to walk."""
        kind = native_base(type(value))
        if kind is weakref.ref:
            self._read(value, "referent", "{}()", [value], value())
        elif kind.__name__ == "_lru_cache_wrapper":
            held = [each for each in gc.get_referents(value) if each is not vars(value)]
            held = [each for each in held if not isinstance(each, type)]
            check = "{}.cache_info().currsize == {}", value, value.cache_info().currsize
            self._check(value, "size", *check)
            self._check(value, "held", "{} <= {{*map(id, referents({}))}}", {*map(id, held)}, value)
            for each in held:
                self._follow(value, each)
        elif callable(value):
            if not is_pure(value):
                self._give_up("calls", value)
            if getattr(value, "__name__", kind.__name__) in REFLECTIVE:
                self._reflect()
            if not isinstance(owner := getattr(value, "__self__", None), ModuleType):
                self._follow(value, owner)
        elif isinstance(value, np.void):  # It may be a view of an array.
            self._check(value, "contents", "{}.tobytes() == {}", value, value.tobytes())
        elif kind.__name__ not in _INERT and (
            kind.__hash__ in (None, object.__hash__) or kind is memoryview
        ):
            self._give_up("uses", value)

    # The check

    def _shared(self) -> set[int]:
        """The objects that a copy has in common with the original: all behind an uncopyable one."""
        children = collections.defaultdict(list)
        for owner, value in self._links:
            children[owner].append(value)
        pending = [id(None)]  # the owner of imported modules, and of what unknown functions read
        pending += [key for key, value in self._objects.items() if not self._is_copyable(value)]
        pending += [child for key in self._arrays for child in children[key]]
        shared: set[int] = set()
        while pending:
            if (key := pending.pop()) not in shared:
                shared.add(key)
                pending += children[key]
        return shared

    def _is_copyable(self, value: Any) -> bool:
        kind = type(value)
        if kind is FunctionType:
            return (id(value), "__code__") in self._done
        if kind in (MethodType, functools.partial, CellType) or id(value) in self._arrays:
            return True
        if isinstance(value, type | ModuleType):
            name = value.__name__
            return kind is ModuleType and not is_opaque(name) and package_of(name) not in _TRUSTED
        if _is_ours(value):
            return "__wrapped__" in _attributes(value)
        return kind is not object and native_base(kind) in _PLAIN and not hasattr(kind, "__del__")

    def _generate(self, arrays: Iterable[int]) -> Callable[[], bool]:
        """`has_changed` as straight-line code, which compares the contents of `arrays` too."""
        checks = [check for key, check in self._checks.items() if key not in self._counters]
        if self._probes:
            checks += [check for check, _ in self._absent.values()]
        for key in () if self._doubt else arrays:
            array = self._objects[key]
            if (contents := _contents(array)) is None:
                self._doubt = "computes with a captured array that is large or on the GPU"
            elif hash(contents) != self._arrays[key]:
                self._doubt = "changes what it reads"
            text = "{}.tobytes()" if type(array) is np.ndarray else "contents({})"
            checks.append((f"{text} == {{}}", array, contents))
        if self._doubt:
            return lambda: True
        values = {f"v{id(value)}": value for _, *fields in checks for value in fields}
        names = {long: f"v{number}" for number, long in enumerate(values)}
        tests = [text.format(*(names[f"v{id(v)}"] for v in fields)) for text, *fields in checks]
        scope = {names[long]: value for long, value in values.items()} | _HELPERS
        exec(_compiled(" and ".join(tests) or "True"), scope)
        return scope.pop("has_changed")


class _Copier:
    """Copies the objects whose ids are `copied`, keeping the references between them."""

    def __init__(
        self, copied: set[int], arrays: Iterable[int], replace: Callable[[Any, Any], object]
    ) -> None:
        self._copied, self._arrays, self._replace = copied, set(arrays), replace
        self._copies: dict[int, Any] = {}

    def __call__(self, value: Any, is_root: bool = False) -> Any:
        if id(value) not in self._copied and not is_root:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._copy(value)
        return self._copies[id(value)]

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        base: Any = native_base(kind)
        if id(value) in self._arrays:
            return self._replace(value, value)
        if _is_ours(value):
            return self(value.__wrapped__)
        if kind is MethodType:
            return MethodType(self(value.__func__), self(value.__self__))
        if kind is functools.partial:
            return kind(self(value.func), *self(value.args), **self(value.keywords))
        if kind is CellType:  # Filled in by its function, which it may lead back to.
            return CellType()
        if kind is FunctionType:
            return self._replace(value, self._function(value))
        new = base.__new__(kind, map(self, _items(value, base))) if base is tuple else None
        new = self._copies[id(value)] = base.__new__(kind) if new is None else new
        if base is list:
            list.extend(new, map(self, list.__iter__(value)))
        elif base in _MAPPINGS:
            for key, item in base.items(value):
                base.__setitem__(new, self(key), self(item))
        for name, item in _attributes(value).items():
            _attributes(new)[name] = self(item)
        for member in (m for c in kind.__mro__ if not is_native(c) for m in vars(c).values()):
            if type(member) is MemberDescriptorType and _field(member, value) is not _ABSENT:
                member.__set__(new, self(_field(member, value)))
        return new

    def _function(self, function: FunctionType) -> FunctionType:
        code, old, cells = function.__code__, function.__globals__, function.__closure__ or ()
        empty = [cell for cell in cells if id(cell) in self._copied - self._copies.keys()]
        scope = {name: old[name] for name in ("__name__", "__package__") if name in old}
        new = FunctionType(code, scope, function.__name__, None, tuple(map(self, cells)))
        self._copies[id(function)] = new
        for cell in empty:
            self(cell).cell_contents = self(cell.cell_contents)
        scope.update((name, self(old[name])) for name in _globals_in(code) if name in old)
        new.__defaults__ = self(function.__defaults__)
        new.__kwdefaults__ = self(function.__kwdefaults__)
        vars(new).update((name, self(item)) for name, item in vars(function).items())
        return new


_NO_ATTRIBUTES: Any = MappingProxyType({})


def _attributes(value: object) -> dict[str, Any]:
    try:
        if isinstance(value, type):
            return vars(value)  # type: ignore[return-value]
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return _NO_ATTRIBUTES


def _member(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return _ABSENT


def _field(member: Any, owner: object) -> object:
    try:
        return member.__get__(owner)
    except AttributeError:
        return _ABSENT


def _items(value: Any, base: Any) -> tuple[object, ...]:
    """A collection's items, or a mapping's keys and values, whatever a subclass overrides."""
    if base in _MAPPINGS:
        return *base.keys(value), *base.values(value)
    return tuple(base.__iter__(value))


def _has_item(value: Any, key: Any) -> bool:
    if type(value) in (list, tuple):
        return type(key) is int and -len(value) <= key < len(value)
    return type(value) is dict and key in value


def _inner(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if type(constant) is CodeType]


def _globals_in(code: CodeType) -> Iterator[Any]:
    yield from (path[0][1] for path in reads_of(code).paths if path[0][0] == "global")
    for inner in _inner(code):
        yield from _globals_in(inner)


def _is_special(name: object) -> bool:
    return not isinstance(name, str) or name[:2] == name[-2:] == "__"


def _is_ours(value: object) -> bool:
    return package_of(type(value).__module__) == "nbtune"


def _is_trusted_module(value: object) -> bool:
    return isinstance(value, ModuleType) and package_of(value.__name__) in _TRUSTED


def _is_native_callable(value: object) -> bool:
    return is_native(value) if isinstance(value, type) else isinstance(value, BuiltinFunctionType)


def _is_array(value: object) -> bool:
    return hasattr(type(value), "__dlpack__") or hasattr(type(value), "__cuda_array_interface__")


def _contents(array: Any) -> bytes | None:
    """An array's bytes, unless they are too many or on a GPU."""
    if not isinstance(array, np.ndarray):
        array = array.detach() if hasattr(array, "detach") else array
        if hasattr(array, "__cuda_array_interface__"):
            return None
        array = as_array(array)
    is_at_hand = isinstance(array, np.ndarray) and array.nbytes <= _MOST_BYTES
    return np.ndarray.tobytes(array) if is_at_hand else None


def _is_generator(value: object) -> bool:
    """Whether it is a generator of random numbers: Python's, NumPy's or PyTorch's."""
    base = native_base(type(value))
    is_torchs = package_of(base.__module__) == "torch" and base.__name__ == "Generator"
    return is_torchs or base.__module__.startswith(("_random", "numpy.random"))


def _default_generators() -> Iterator[object]:
    """Those that C code draws from without being given one."""
    if "numpy.random" in sys.modules:
        yield np.random.random.__self__  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        yield from (torch.default_generator, *torch.cuda.default_generators)


def _state_of(generator: Any) -> bytes:
    if package_of(type(generator).__module__) == "torch":
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator)


def _token(value: Any) -> Hashable:
    """What tells an object from others for Numba, apart from what the walk read of it."""
    kind = type(value)
    if kind in _SCALARS:
        return kind, repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.strides, value.tobytes()
    if kind is FunctionType and not is_opaque(value.__module__) and not vars(value):
        return value.__code__
    return kind if kind is CellType or isinstance(value, tuple) else id(value)


def _same(these: tuple[object, ...], those: tuple[object, ...]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _nothing() -> None:
    """A call that shows whether calls are being observed."""


@functools.lru_cache(maxsize=64)
def _compiled(test: str) -> CodeType:
    source = f"def has_changed():\n try: return not ({test})\n except Exception: return True"
    return compile(source, "<snapshot>", "exec")


_HELPERS = {
    "contents": _contents,
    "field": _field,
    "items": _items,
    "referents": gc.get_referents,
    "same": _same,
}
