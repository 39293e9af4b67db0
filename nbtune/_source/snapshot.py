"""A record of all that functions read besides their arguments, and a quick check that it holds.

Python code that calls only pure C code depends on nothing but the objects that it can reach.
"""

from __future__ import annotations

import collections
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, TypeVar

import numpy as np

from .checksum import is_opaque
from .reach import (
    ABSENT,
    HELPERS,
    MAPPINGS,
    PLAIN,
    SCALARS,
    Fact,
    Reach,
    attributes,
    contents,
    field,
    is_ours,
    items,
    slots,
    state_of,
)
from .reads import globals_in, home_of, is_pure, is_trusted, native_base, package_of

T = TypeVar("T")


class Snapshot:
    """The globals, closures, attributes, items and arrays that some functions read, as of now.

    By default the functions are code for Numba: all that they could call counts, and snapshots
    are equal if they would compile to the same thing. With `compiled=False` they are plain
    Python, and what counts is the code that `run` sees them execute.
    """

    def __init__(self, *functions: object, compiled: bool = True) -> None:
        self._roots, self._reach = functions, Reach(functions, compiled)
        self._included: list[Fact] = []
        if compiled and self._reach.generators:
            self._reach.doubt = "draws random numbers"

    @functools.cached_property
    def has_changed(self) -> Callable[[], bool]:
        """A function of no arguments. False means that a call would now read the same values.

        It takes about 30 ns for each, plus the time to compare arrays' contents.
        """
        return self._generate(self._reach.arrays)

    @property
    def doubt(self) -> str | None:
        """Why `has_changed` always says yes, as in "draws random numbers"; else None."""
        return self._reach.doubt if self.has_changed is _always else None

    def run(self, call: Callable[[], T]) -> T:
        """Return `call()`, which calls the functions, and take in what they read meanwhile."""
        reach, is_heard = self._reach, False
        watched: set[FrameType | None] = set()

        def observe(frame: FrameType, event: str, argument: object) -> None:
            nonlocal is_heard
            if event == "call":
                is_heard = True
                is_theirs = frame.f_back in watched or reach.knows(frame.f_code)
                if is_theirs and not (reach.doubt or is_trusted(frame.f_globals.get("__name__"))):
                    watched.add(frame)
                    reach.enter(frame)
            elif frame not in watched:
                return
            elif event == "return":
                watched.remove(frame)
            elif event == "c_call" and not is_pure(argument):
                # PyTorch's layers ask for modes, such as that of autograd, which change no value.
                homes = frame.f_globals.get("__name__"), home_of(argument)
                if {*map(package_of, homes)} != {"torch"}:
                    reach.give_up("calls", argument)

        reach.generators += [(each, state_of(each)) for each in _default_generators()]
        profiler: Any = sys.getprofile()
        sys.setprofile(observe)
        try:
            _always()  # Python reports no calls at a debugger's prompt.
            result = call()
        finally:
            is_heard &= sys.getprofile() is observe
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):  # Before Python 3.12, cProfile hooks in this way.
                profiler.enable()
            watched.clear()
        for function in reach.jitted:
            self.include(function)
        if not is_heard:
            reach.doubt = "runs under a debugger or a profiler"
        elif any(state_of(generator) != state for generator, state in reach.generators):
            reach.doubt = "draws random numbers"
        elif self._generate(self._shared() & reach.arrays.keys())():
            reach.doubt = reach.doubt or "changes what it reads"
        return result

    def include(self, function: object) -> None:
        """Add what a function for Numba reads."""
        other = Snapshot(function)
        self._reach.doubt = self._reach.doubt or other.doubt
        self._included.append(Fact("not {0}()", other.has_changed))

    def copy(self, replace: Callable[[Any, Any], object]) -> tuple[Any, ...]:
        """The functions, with copies of what they read, so that calls leave the originals alone.

        `replace(original, copy)` gives what stands for a function, or for an array, which is its
        own copy. Classes and C objects are not copied, and nor is what is read through them.
        """
        copier = _Copier(self._reach.objects.keys() - self._shared(), self._reach, replace)
        return tuple(map(copier, self._roots))

    @property
    def replaceable(self) -> list[object]:
        """The arrays that the functions in a `copy` can get only from its `replace`."""
        keys = () if self._reach.doubt else self._reach.arrays.keys() - self._shared()
        return [self._reach.objects[key] for key in keys]

    def ignore_contents(self, arrays: Iterable[object]) -> None:
        """Check only the layout and the address of these. Call it before `has_changed`."""
        for array in arrays:
            del self._reach.arrays[id(array)]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Snapshot) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @functools.cached_property
    def _key(self) -> Hashable:
        """The objects and the links between them. A root counts by its code, as a lambda must."""
        objects, roots = self._reach.objects, {*map(id, self._roots)}
        numbers = {key: number for number, key in enumerate(objects)}
        links = [(numbers.get(owner), numbers[value]) for owner, value in self._reach.links]
        return *links, *(_token(value, key in roots) for key, value in objects.items())

    def _shared(self) -> set[int]:
        """The objects that a copy has in common with the original: all behind an uncopyable one."""
        reach, children = self._reach, collections.defaultdict(list)
        for owner, value in reach.links:
            children[owner].append(value)
        pending = [id(None)]  # the owner of imported modules, and of what unknown functions read
        pending += [key for key, value in reach.objects.items() if not self._is_copyable(value)]
        tensors = (key for key in reach.arrays if type(reach.objects[key]) is not np.ndarray)
        pending += [child for key in tensors for child in children[key]]  # their attributes
        shared: set[int] = set()
        while pending:
            if (key := pending.pop()) not in shared:
                shared.add(key)
                pending += children[key]
        return shared

    def _is_copyable(self, value: Any) -> bool:
        kind = type(value)
        if kind is FunctionType:
            return self._reach.has_read(value)
        if kind in (MethodType, functools.partial, CellType) or id(value) in self._reach.arrays:
            return True
        if isinstance(value, ModuleType):
            return not (is_opaque(value.__name__) or is_trusted(value.__name__))
        if is_ours(value):
            return "__wrapped__" in attributes(value)
        is_plain = kind is not object and native_base(kind) in PLAIN
        return is_plain and not is_trusted(kind.__module__) and not hasattr(kind, "__del__")

    def _generate(self, arrays: Iterable[int]) -> Callable[[], bool]:
        """The check as straight-line code. It compares the contents of `arrays` too."""
        reach = self._reach
        facts = reach.facts() + self._included
        for key in () if reach.doubt else arrays:
            if (held := contents(array := reach.objects[key])) is None:
                reach.doubt = "may compute with a captured array that is large or on a GPU"
            elif hash(held) != reach.arrays[key]:
                reach.doubt = "changes what it reads"
            text = "{0}.tobytes() == {2}" if type(array) is np.ndarray else "contents({0}) == {2}"
            facts.append(Fact(text, array, None, held))
        if reach.doubt:
            return _always
        values = {id(value): value for _, *fields in facts for value in fields}
        names = {key: f"v{number}" for number, key in enumerate(values)}
        tests = [text.format(*(names[id(value)] for value in fields)) for text, *fields in facts]
        scope: dict[str, Any] = {names[key]: value for key, value in values.items()} | HELPERS
        exec(_compiled(" and ".join(tests) or "True"), scope)
        return scope.pop("has_changed")


class _Copier:
    """Copies the objects whose ids are `copied`, and keeps the references between them."""

    def __init__(
        self, copied: set[int], reach: Reach, replace: Callable[[Any, Any], object]
    ) -> None:
        self._copied, self._arrays, self._replace = copied, reach.arrays, replace
        self._copies: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if id(value) in self._copied and id(value) not in self._copies:
            self._copies[id(value)] = self._copy(value)
        return self._copies.get(id(value), value)

    def _copy(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._arrays:
            return self._replace(value, value)
        if kind is FunctionType:
            return self._replace(value, self._function(value))
        if is_ours(value):
            return self(value.__wrapped__)
        if kind is MethodType:
            return MethodType(self(value.__func__), self(value.__self__))
        if kind is functools.partial:
            return kind(self(value.func), *self(value.args), **self(value.keywords))
        if kind is CellType:  # Its function fills it in, since it may lead back there.
            return CellType()
        base: Any = native_base(kind)
        given = [map(self, items(value, base))] if base is tuple else []
        new = self._copies[id(value)] = base.__new__(kind, *given)
        if base is list:
            list.extend(new, map(self, items(value, base)))
        for key, item in base.items(value) if base in MAPPINGS else ():
            base.__setitem__(new, self(key), self(item))
        for name, item in attributes(value).items():
            attributes(new)[name] = self(item)
        for slot in slots(kind):
            if (item := field(slot, value)) is not ABSENT:
                slot.__set__(new, self(item))
        return new

    def _function(self, old: FunctionType) -> FunctionType:
        cells = old.__closure__ or ()
        empty = [c for c in cells if id(c) in self._copied and id(c) not in self._copies]
        new = FunctionType(old.__code__, {}, old.__name__, None, tuple(map(self, cells)))
        self._copies[id(old)], new.__module__ = new, old.__module__
        for cell in empty:
            self(cell).cell_contents = self(cell.cell_contents)
        for name in {"__name__", "__package__", *globals_in(old.__code__)} & old.__globals__.keys():
            new.__globals__[name] = self(old.__globals__[name])
        new.__defaults__, new.__kwdefaults__ = self(old.__defaults__), self(old.__kwdefaults__)
        vars(new).update((name, self(item)) for name, item in vars(old).items())
        return new


def _default_generators() -> Iterator[object]:
    """The generators of random numbers that C code draws from without being given one."""
    if "numpy.random" in sys.modules:
        yield np.random.random.__self__  # type: ignore[attr-defined]
    if torch := sys.modules.get("torch"):
        yield from (torch.default_generator, *torch.cuda.default_generators)


def _token(value: Any, is_root: bool) -> object:
    """What tells an object from others for Numba, apart from what was read of it."""
    kind = type(value)
    if kind in SCALARS:
        return kind, repr(value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.strides, value.tobytes()
    if kind is CodeType or (is_root and kind is FunctionType):
        return getattr(value, "__code__", value)
    return kind if kind is CellType or isinstance(value, tuple) else id(value)


def _always() -> bool:
    return True


@functools.lru_cache(maxsize=64)
def _compiled(test: str) -> CodeType:
    source = f"def has_changed():\n try: return not ({test})\n except Exception: return True"
    return compile(source, "<snapshot>", "exec")
