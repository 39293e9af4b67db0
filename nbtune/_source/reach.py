"""Walks from some functions to every object that their code can reach, and notes what it finds.

The walk follows the paths in the bytecode. An object at the end of a path may go anywhere, so from
then on all its items count, and every attribute that any of the code names.
"""

from __future__ import annotations

import collections
import ctypes
import functools
import gc
import importlib.util
import keyword
import operator
import pickle
import sys
import weakref
from collections.abc import Callable, Hashable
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
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._arrays import as_array
from .checksum import is_opaque
from .folding import closure_of
from .reads import (
    COUNT,
    IMPURE,
    REFLECTIVE,
    Path,
    home_of,
    inner_code,
    is_native,
    is_pure,
    is_trusted,
    native_base,
    package_of,
    reads_of,
)

T = TypeVar("T")

# Beyond these, running the function again is about as quick as comparing, and keeps no copy.
_MOST_BYTES = 16 << 20
_MOST_ITEMS = 10_000

ABSENT: Any = object()
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(...)})
MAPPINGS = (dict, collections.OrderedDict, collections.defaultdict, MappingProxyType)
# Instances of these, and of subclasses written in Python, hold only attributes and items.
PLAIN = {object, tuple, list, dict, collections.OrderedDict, SimpleNamespace, ModuleType}
_COLLECTIONS = (*MAPPINGS, list, set, collections.deque, tuple, frozenset)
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
    {*_FIELDS, "getset_descriptor", "NotImplementedType", "_lru_list_elem", "lock", "RLock"}
    | {"dtype", "layout", "memory_format", "finfo", "iinfo"}
)


class Fact(NamedTuple):
    """Something that is true now. `text` is an expression of the other three, as {0}, {1}, {2}."""

    text: str
    subject: object
    key: Hashable = None
    value: object = None


class Reach:
    """What some functions can reach. Only code that has been `entered` counts, unless `compiled`.

    Attributes:
        doubt: Why the facts do not tell all, as in "calls time"; else None.
        objects: All that was reached, by id. `links` pair an owner's id with what was read of it.
        arrays: The hash of each array's contents when it was reached, by id.
        generators: Those of random numbers, with their states when they were reached.
    """

    def __init__(self, roots: tuple[object, ...], compiled: bool) -> None:
        self.doubt: str | None = None
        self.objects: dict[int, Any] = {}
        self.links: list[tuple[int, int]] = []
        self.arrays: dict[int, int] = {}
        self.generators: list[tuple[object, bytes]] = []
        self.jitted: list[FunctionType] = []  # what Numba compiles for plain Python to call
        self.entered: dict[int, CodeType] = {}

        self._compiled = compiled
        self._facts: dict[tuple[int, str, Hashable], Fact] = {}
        self._unread: set[tuple[int, str, Hashable]] = set()  # of counters and logs
        self._missing: dict[int, set[str]] = collections.defaultdict(set)
        self._done: set[Hashable] = set()
        self._pending: list[object] = []
        self._namespaces: list[object] = []  # objects of which any code may read attributes
        self._named: dict[Path, None] = {}  # the paths that apply to all of those
        self._probes = self._reflects = False
        # By the id of a piece of code: its functions, the special methods that it is, and the
        # code that defines it.
        self._functions: dict[int, list[FunctionType]] = {}
        self._special: dict[int, list[tuple[type, str]]] = {}
        self._outer: dict[int, CodeType] = {}
        for root in roots:
            self._follow(roots, root)
        self._drain()

    def facts(self) -> list[Fact]:
        """All that the code depends on, but for the contents of arrays."""
        facts = [fact for place, fact in self._facts.items() if place not in self._unread]
        for key, names in self._missing.items() if self._probes else ():
            facts.append(Fact("{2}.isdisjoint({0}.__dict__)", self.objects[key], None, names))
        return facts

    def knows(self, code: CodeType) -> bool:
        """Whether `code` belongs to a function that has been reached, or made by one."""
        return id(code) in self._functions or id(code) in self._outer or id(code) in self._special

    def has_read(self, function: FunctionType) -> bool:
        return (id(function), id(function.__code__)) in self._done

    def enter(self, frame: FrameType) -> None:
        """Take in the code of a frame that is about to run."""
        if id(frame.f_code) not in self.entered:
            self._attempt(self._enter, frame)

    def give_up(self, verb: str, value: object) -> None:
        name = getattr(value, "__qualname__", None) or f"a {type(value).__name__}"
        self.doubt = self.doubt or f"{verb} {name}"

    def _attempt(self, work: Callable[[T], None], value: T) -> None:
        try:
            work(value)
        except Exception as error:  # An object of any class may be met, and fail in any way.
            self.doubt = self.doubt or f"reads what cannot be examined ({error})"

    def _drain(self) -> None:
        while self._pending and (self._compiled or not self.doubt):
            self._attempt(self._visit, self._pending.pop())

    def _is_new(self, *key: Hashable) -> bool:
        is_new = key not in self._done
        self._done.add(key)
        return is_new

    def _note(self, fact: Fact, is_read: bool = True) -> None:
        """The first fact about a place is kept, since the code could not have changed it yet."""
        place = id(fact.subject), fact.text, fact.key
        if is_read:
            self._unread.discard(place)
        elif place not in self._facts:
            self._unread.add(place)
        self._facts.setdefault(place, fact)

    # Code

    def _enter(self, frame: FrameType) -> None:
        code = self.entered[id(frame.f_code)] = frame.f_code
        self._outer.update((id(inner), code) for inner in inner_code(code))
        for kind, name in self._special.get(id(code), ()):
            self._read_special(kind, name)
        self._drain()
        owners: list[FunctionType] = []
        outer: CodeType | None = code
        while outer:
            owners += self._functions.get(id(outer), ())
            outer = self._outer.get(id(outer))
        for function in owners:
            self._read_function(function)
        if not owners:
            if set(code.co_freevars) - {"__class__"} and id(code) not in self._outer:
                self.doubt = self.doubt or f"calls {code.co_qualname} through C code"
            self._read_code(None, code, frame.f_globals, frame.f_builtins)
        self._drain()

    def _read_function(self, function: FunctionType) -> None:
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            if (value := getattr(function, name)) and self._is_new(id(function), name):
                self._read(function, Fact(f"{{0}}.{name} is {{2}}", function, None, value))
        builtins = function.__builtins__  # type: ignore[attr-defined, unused-ignore]
        pending = [function.__code__]
        while pending:
            if id(code := pending.pop()) in self.entered or self._compiled:
                pending += inner_code(code)
                if self._is_new(id(function), id(code)):
                    self._read_code(function, code, function.__globals__, builtins)

    def _read_code(
        self,
        function: FunctionType | None,
        code: CodeType,
        scope: dict[str, Any],
        builtins: dict[str, Any],
    ) -> None:
        paths, probes, reflects = reads_of(code)
        self._probes |= probes
        if reflects:
            self._reflect()
        cells: dict[str, CellType] = {}
        if function and function.__closure__ and code is function.__code__:
            pairs, filled = (
                zip(code.co_freevars, function.__closure__, strict=True),
                closure_of(function),
            )
            cells = {name: cell for name, cell in pairs if name in filled}
        in_library = is_opaque(scope.get("__name__"))
        for path in paths:
            kind, name, rest = path[0][0], str(path[0][1]), path[1:]
            if kind == "global":
                if name not in scope:
                    self._note(Fact("{1} not in {0}", scope, name))
                if name in (holder := scope if name in scope else builtins):
                    self._read(function, _item(holder, name), rest, in_library)
            elif kind == "cell" and (cell := cells.get(name)):
                self._link(function, cell)
                self._read(
                    cell, Fact("{0}.cell_contents is {2}", cell, None, cell.cell_contents), rest
                )
            else:
                if kind == "import":
                    whole = importlib.util.resolve_name(name, scope.get("__package__"))
                    for module in {whole, package_of(whole)} & sys.modules.keys():
                        self._read(None, _item(sys.modules, module))
                self._name(path)

    # Paths

    def _link(self, owner: object, value: object) -> None:
        self.objects[id(value)] = value
        self.links.append((id(owner), id(value)))

    def _read(self, owner: object, fact: Fact, rest: Path = (), in_library: bool = False) -> None:
        """Note where a value is, and follow the rest of its path."""
        self._note(fact, is_read=rest != (COUNT,) or type(fact.value) is not int)
        self._follow(owner, fact.value, rest, in_library)

    def _follow(self, owner: object, value: Any, path: Path = (), in_library: bool = False) -> None:
        """Go along `path` from `value`, for as long as no code would run on the way."""
        self._link(owner, value)
        kind, key = path[0] if path else COUNT
        if kind == "item" and _has_item(value, key):
            self._read(value, _item(value, key), path[1:])
        elif path == (("attribute", "append"),) and type(value) is list:
            self._note(Fact("len({0}) == {2}", value, None, len(value)), is_read=False)
        elif not (kind == "attribute" and self._read_stored(value, path, in_library)):
            self._name(path)
            # A library mentions C code that it does not call, and its calls are seen as it runs.
            is_mention = in_library and _is_c_code(value) and not is_pure(value)
            if type(value) not in SCALARS and not is_mention and self._is_new(id(value)):
                self._pending.append(value)

    def _read_stored(self, owner: object, path: Path, in_library: bool = False) -> bool:
        """Follow `path` if its first attribute is merely stored in `owner`, and say whether so."""
        name, kind = str(path[0][1]), type(owner)
        is_plain = native_base(kind) in PLAIN and not is_ours(owner)
        is_plain = is_plain and type(_member(kind, "__getattribute__")) is not FunctionType
        if not is_plain or not name.isidentifier() or keyword.iskeyword(name):
            return False
        if _is_trusted_module(owner):
            getattr(owner, name, None)  # It may be imported on first use.
        if type(member := _member(kind, name)).__name__ in _FIELDS:
            value = field(member, owner)
        else:
            value = ABSENT if hasattr(member, "__get__") else attributes(owner).get(name, ABSENT)
        if value is not ABSENT:
            self._read(
                owner, Fact(f"{{0}}.{name} is {{2}}", owner, None, value), path[1:], in_library
            )
        return value is not ABSENT

    # Attributes of objects that are not known

    def _name(self, path: Path) -> None:
        """Apply each attribute in `path` to every object that may have gone anywhere."""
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

    def _add_namespace(self, owner: object) -> None:
        self._namespaces.append(owner)
        for path in list(self._named):
            self._read_named(owner, path)
        # Code that is not read may use any attribute, as a namespace's `==` does.
        has_unread_code = is_trusted(type(owner).__module__) or type(owner) is SimpleNamespace
        if self._reflects or (has_unread_code and not self._compiled):
            self._read_all(owner)

    def _read_all(self, owner: Any) -> None:
        is_librarys = isinstance(owner, type) and is_opaque(owner.__module__)
        is_memory = id(owner) in self.arrays and not hasattr(owner, "mask")
        if is_librarys or is_memory or _is_trusted_module(owner):
            return
        names = [*attributes(owner)]
        if hasattr(owner, "__dict__"):
            self._note(Fact("[*{0}.__dict__] == {2}", owner, None, names.copy()))
        for name in (*names, *(slot.__name__ for slot in slots(type(owner)))):
            if not _is_special(name):
                self._read_named(owner, (("attribute", name),))

    def _read_named(self, owner: Any, path: Path) -> None:
        """Read what `owner` itself has under a name. Its classes have their own turn."""
        name, own, is_class = str(path[0][1]), attributes(owner), isinstance(owner, type)
        kind = owner if is_class else type(owner)
        member = _member(kind, name)
        is_field = type(member).__name__ in _FIELDS
        if name in own:
            if is_class and type(member).__name__ in (*_FIELDS, "getset_descriptor"):
                return
            if is_class or not self._read_stored(owner, path):
                rest = path[1:] if is_class and not hasattr(member, "__get__") else ()
                self._read(owner, Fact("{0}.__dict__[{1}] is {2}", owner, name, own[name]), rest)
        elif not is_class and (is_field or (id(owner) in self.arrays and _leads_on(owner, name))):
            if not _is_special(name) and not self._read_stored(owner, path):
                self._read(
                    owner, Fact("field({1}, {0}) is {2}", owner, member, field(member, owner))
                )
        elif own is not _NO_ATTRIBUTES and not _is_trusted_module(owner):
            can_hide = member is not ABSENT and not is_native(kind) and id(owner) not in self.arrays
            if can_hide and not _is_special(name):
                self._note(Fact("{1} not in {0}.__dict__", owner, name))
            elif not (is_class and is_opaque(kind.__module__)):
                self._missing[id(owner)].add(name)

    def _read_special(self, kind: type, name: str) -> None:
        self._probes |= name == "__getattr__"
        self._read_named(kind, (("attribute", name),))

    # Objects that may go anywhere

    def _visit(self, value: Any) -> None:
        kind = type(value)
        base = native_base(kind)
        if isinstance(value, type):
            self._visit_class(value)
        elif kind is FunctionType:
            self._visit_function(value)
        elif is_ours(value):  # A wrapper of ours does what it wraps.
            self._follow(value, attributes(value).get("__wrapped__"))
        elif package_of(kind.__module__) == "numba" and hasattr(value, "py_func"):
            if self._compiled:
                self._follow(value, value.py_func)
            else:
                self.jitted.append(value.py_func)
        elif _is_generator(base):
            self.generators.append((value, state_of(value)))
        else:
            self._visit_instance(value, kind, base)

    def _visit_function(self, function: FunctionType) -> None:
        module = function.__globals__.get("__name__")
        if is_trusted(module) or (self._compiled and is_opaque(module)):
            if function.__name__ in IMPURE:
                self.give_up("calls", function)
            self._follow(function, vars(function).get("__wrapped__"))
            return
        self._functions.setdefault(id(function.__code__), []).append(function)
        if self._compiled or id(function.__code__) in self.entered:
            self._read_function(function)
        self._add_namespace(function)

    def _visit_class(self, kind: type) -> None:
        if is_native(kind) or is_trusted(kind.__module__):
            self._visit_c_object(kind)
            return
        for other in (*kind.__bases__, type(kind)):
            if not is_native(other):
                self._follow(kind, other)
        self._add_namespace(kind)
        # Python calls special methods without the code naming them, and may find new ones.
        if not is_opaque(kind.__module__):
            self._note(Fact("len({0}.__dict__) == {2}", kind, None, len(vars(kind))))
        for name in () if self._compiled else [*filter(_is_special, vars(kind))]:
            member = vars(kind)[name]
            function = member.__func__ if type(member) in (staticmethod, classmethod) else member
            if type(function) is FunctionType and id(function.__code__) not in self.entered:
                self._special.setdefault(id(function.__code__), []).append((kind, name))
            elif type(member) is property or callable(function):
                self._read_special(kind, name)

    def _visit_instance(self, value: Any, kind: type, base: type) -> None:
        for name in _PARTS.get(base, ()):
            self._follow(value, getattr(value, name))
        if is_array := hasattr(kind, "__dlpack__") or hasattr(kind, "__cuda_array_interface__"):
            self._visit_array(value)
        elif base in _COLLECTIONS:
            self._visit_items(value, base)
        elif base not in PLAIN and base not in _PARTS:
            self._visit_c_object(value)
        if kind is not base and not (is_array and is_opaque(kind.__module__)):
            self._follow(value, kind)
            if base is not tuple:
                self._note(Fact("type({0}) is {2}", value, None, kind))
        if kind is not base or base in (SimpleNamespace, ModuleType) or is_array:
            self._add_namespace(value)

    def _visit_items(self, value: Any, base: type) -> None:
        found = items(value, base)
        if len(found) > _MOST_ITEMS and not self._compiled:
            self.give_up(f"reads the {len(value)} items of", value)
            return
        self._unread -= {place for place in self._unread if place[0] == id(value)}
        if not found and type(value) is base:
            self._note(Fact("not {0}", value))
        elif type(value) is list and len(value) <= 32:
            self._note(Fact("len({0}) == {2}", value, None, len(value)))
            for number in range(len(value)):
                self._note(_item(value, number))
        elif type(value) is dict and len(value) <= 32:
            self._note(Fact("[*{0}] == {2}", value, None, [*value]))
            for key in value:
                self._note(_item(value, key))
        elif base not in (tuple, frozenset):
            self._note(Fact("same(items({0}, {1}), {2})", value, base, found))
        for item in found:
            self._follow(value, item)

    def _visit_array(self, array: Any) -> None:
        layout = ["shape"]
        if isinstance(array, np.ndarray):
            # The first field of an array is its address, which `array.ctypes` takes 1 us to tell.
            address = ctypes.c_void_p.from_address(id(array) + object.__basicsize__)
            self._note(Fact("{0}.value == {2}", address, None, address.value))
            layout.append("strides")
            if array.dtype.hasobject:
                self.doubt = self.doubt or "reads an array of objects"
        for name in layout + ["requires_grad"] * hasattr(array, "requires_grad"):
            self._note(Fact(f"{{0}}.{name} == {{2}}", array, None, getattr(array, name)))
        for name in ("data_ptr", "stride") if hasattr(array, "data_ptr") else ():
            self._note(Fact(f"{{0}}.{name}() == {{2}}", array, None, getattr(array, name)()))
        test = "is" if array.dtype is array.dtype else "=="
        self._note(Fact(f"{{0}}.dtype {test} {{2}}", array, None, array.dtype))
        self.arrays[id(array)] = hash(contents(array))

    def _visit_c_object(self, value: Any) -> None:
        kind = native_base(type(value))
        if kind is weakref.ref:
            self._read(value, Fact("{0}() is {2}", value, None, value()))
        elif kind.__name__ == "_lru_cache_wrapper":
            self._note(
                Fact("{2} == {{*map(id, held({0}))}}", value, None, {*map(id, _held(value))})
            )
            for each in _held(value):
                self._follow(value, each)
        elif callable(value):
            if not is_pure(value):
                self.give_up("calls", value)
            if home_of(value) == "torch":  # Its functions make tensors of a dtype that can be set.
                default = sys.modules["torch"].get_default_dtype
                self._note(Fact("{0}() is {2}", default, None, default()))
            if getattr(value, "__name__", kind.__name__) in REFLECTIVE:
                self._reflect()
            if not isinstance(owner := getattr(value, "__self__", None), ModuleType):
                self._follow(value, owner)
        elif isinstance(value, np.void):  # It may be a view of an array.
            self._note(Fact("{0}.tobytes() == {2}", value, None, value.tobytes()))
        elif kind.__name__ not in _INERT and not _is_immutable(value, kind):
            self.give_up("uses", value)


_NO_ATTRIBUTES: Any = MappingProxyType({})


def attributes(value: object) -> dict[str, Any]:
    """An object's `__dict__`, got without running any of its code."""
    try:
        getter = type if isinstance(value, type) else object
        return getter.__getattribute__(value, "__dict__")
    except AttributeError:
        return _NO_ATTRIBUTES


def slots(kind: type) -> list[MemberDescriptorType]:
    members = (
        member for base in kind.__mro__ if not is_native(base) for member in vars(base).values()
    )
    return [member for member in members if type(member) is MemberDescriptorType]


def field(descriptor: Any, owner: object) -> object:
    try:
        return descriptor.__get__(owner)
    except AttributeError:
        return ABSENT


def items(value: Any, base: Any) -> tuple[object, ...]:
    """A collection's items, or a mapping's keys and values, whatever a subclass overrides."""
    return (
        (*base.keys(value), *base.values(value)) if base in MAPPINGS else (*base.__iter__(value),)
    )


def contents(array: Any) -> bytes | None:
    """An array's bytes, unless they are too many or on a GPU."""
    if not isinstance(array, np.ndarray):
        array = array.detach() if hasattr(array, "detach") else array
        if hasattr(array, "__cuda_array_interface__"):
            return None
        array = as_array(array)
    is_at_hand = isinstance(array, np.ndarray) and array.nbytes <= _MOST_BYTES
    return np.ndarray.tobytes(array) if is_at_hand else None


def state_of(generator: Any) -> bytes:
    if package_of(type(generator).__module__) == "torch":
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator)


def is_ours(value: object) -> bool:
    return package_of(type(value).__module__) == "nbtune"


def _held(cached: object) -> list[object]:
    """The function, keys and results in an `lru_cache`, which has no other way to tell them."""
    held = gc.get_referents(cached)
    return [each for each in held if each is not vars(cached) and not isinstance(each, type)]


def _item(holder: Any, key: Hashable) -> Fact:
    return Fact("{0}[{1}] is {2}", holder, key, holder[key])


def _has_item(value: Any, key: Hashable) -> bool:
    if type(value) in (list, tuple):
        return type(key) is int and 0 <= key < len(value)
    return type(value) is dict and key in value


def _member(kind: type, name: str) -> Any:
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)


def _leads_on(array: Any, name: str) -> bool:
    """Whether an array's C attribute of this name holds more than its layout and contents."""
    if name == "base":
        return isinstance(getattr(array, name, None), np.ndarray)
    return name in ("grad", "requires_grad") and hasattr(type(array), name)


def _is_special(name: object) -> bool:
    return not isinstance(name, str) or name[:2] == name[-2:] == "__"


def _is_trusted_module(value: object) -> bool:
    return isinstance(value, ModuleType) and is_trusted(value.__name__)


def _is_immutable(value: object, base: type) -> bool:
    """By Python's convention, an object that is hashed by its value cannot change."""
    try:
        hash(value)
    except (TypeError, ValueError):
        return False
    return _member(base, "__eq__") is not object.__eq__ and base is not memoryview


def _is_c_code(value: object) -> bool:
    return is_native(value) if isinstance(value, type) else isinstance(value, BuiltinFunctionType)


def _is_generator(base: type) -> bool:
    """Whether a C class makes random numbers: Python's, NumPy's or PyTorch's."""
    is_torchs = package_of(base.__module__) == "torch" and base.__name__ == "Generator"
    return is_torchs or base.__module__.startswith(("_random", "numpy.random"))


# The functions that a fact's text may call.
HELPERS = {
    "contents": contents,
    "field": field,
    "held": _held,
    "items": items,
    "same": lambda these, those: len(these) == len(those) and all(map(operator.is_, these, those)),
}
