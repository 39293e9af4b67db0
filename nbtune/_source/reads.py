"""What a piece of code can read besides its arguments, and which C functions read nothing else."""

from __future__ import annotations

import functools
import re
from collections.abc import Hashable, Iterator
from types import BuiltinFunctionType, CodeType, ModuleType
from typing import NamedTuple

from .bytecode import Op, decode, targets

# A path is a chain such as `model.layers[0].w`, as pairs of a kind and a name or a key. It starts
# at a "global", a "cell", an "import", or an "attribute" of some object that the code got
# elsewhere. It goes on by "attribute" and "item", and ends in COUNT if it is only counted up.
Link = tuple[str, Hashable]
Path = tuple[Link, ...]
COUNT: Link = ("count", None)

# What reaches attributes by names that are not in the code.
REFLECTIVE = frozenset(
    {"getattr", "hasattr", "vars", "dir", "attrgetter", "methodcaller", "__dict__"}
    | {"__getattribute__", "__getstate__", "__reduce__", "__reduce_ex__"}
)
# Packages whose Python code is pure too, and is not read.
_TRUSTED = ("nbtune", "numpy", "numba")
# Modules whose C code depends on its arguments alone, but for the names in IMPURE. Generators of
# random numbers are among those arguments.
_PURE = frozenset(
    {"builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "struct"}
    | {"abc", "bisect", "heapq", "re", "sre", "warnings", "types", "typing", "json", "random"}
    | {"thread", "weakref", "string", "statistics", "scipy", "ml_dtypes", *_TRUSTED}
)
_PURE_IN_TORCH = ("torch", "torch._C._nn", "torch._C._linalg", "torch._C._special", "torch._C._fft")
IMPURE = frozenset(
    {"open", "input", "eval", "exec", "globals", "breakpoint", "__import__"}
    | {"start_new_thread", "start_joinable_thread", "get_ident", "get_native_id", "_local"}
    | {"load", "loadtxt", "genfromtxt", "fromfile", "from_file", "fromregex", "memmap"}
    | {"open_memmap", "datetime64", "geterr", "get_printoptions", "current_settings"}
)
_FIELD = re.compile(r"\{\w*\.\w")  # of a format, as in "{0.size}"
_IMMUTABLE_TYPE = 1 << 8  # Py_TPFLAGS_IMMUTABLETYPE
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR", "IMPORT_FROM")
_VARIABLES = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF", "LOAD_GLOBAL")


class Reads(NamedTuple):
    """What one code object reads, leaving out the functions that are defined inside it.

    Code that `probes` may go on when an attribute is missing. Code that `reflects` may read any.
    """

    paths: tuple[Path, ...]
    probes: bool
    reflects: bool


@functools.lru_cache(maxsize=4096)
def reads_of(code: CodeType) -> Reads:
    ops = _straightened(code)
    paths: list[Path] = []
    probes = bool(code.co_exceptiontable)
    at = 0
    while at < len(ops):
        start, op = at, ops[at]
        if op.name in ("LOAD_GLOBAL", "LOAD_NAME"):
            first: Link = "global", op.value
        elif op.name in _ATTRIBUTES:
            first = "attribute", op.value
        elif op.name == "IMPORT_NAME":
            first = "import", "." * ops[at - 2].value + op.value
        elif (
            op.name.startswith("LOAD_") and op.name != "LOAD_CONST" and op.value in code.co_freevars
        ):
            first = "cell", op.value
        else:
            at += 1
            continue
        rest, at = _links(ops, at + 1)
        path = first, *rest
        if spelled_out := _spelled_out(ops, start, at, path):
            paths += spelled_out
            probes = True
        else:
            paths.append(path)
    names = {key for path in paths for kind, key in path if kind == "attribute"}
    reflects = (
        any(op.name == "MATCH_CLASS" for op in ops)
        or bool(names & REFLECTIVE)
        or any(type(text) is str and _FIELD.search(text) for text in code.co_consts)
    )
    return Reads(tuple(dict.fromkeys(filter(None, paths))), probes, reflects)


def inner_code(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if type(constant) is CodeType]


def globals_in(code: CodeType) -> Iterator[str]:
    """The globals that `code`, or a function inside it, reads."""
    yield from (str(path[0][1]) for path in reads_of(code).paths if path[0][0] == "global")
    for inner in inner_code(code):
        yield from globals_in(inner)


def _straightened(code: CodeType) -> list[Op]:
    """The operations under the same names in every Python, with a "JOIN" where two ways meet."""
    decoded = decode(code)
    joins, ops = targets(decoded), []
    for op in decoded:
        if op in joins:
            ops.append(Op("JOIN"))
        if op.name not in ("PRECALL", "PUSH_NULL"):
            ops.append(Op("+=") if (op.name, op.value) == ("BINARY_OP", "+=") else op)
    return ops


def _are(ops: list[Op], at: int, *names: str) -> bool:
    return tuple(op.name for op in ops[at : at + len(names)]) == names


def _links(ops: list[Op], at: int) -> tuple[Path, int]:
    """The attributes and constant items that are taken from `at` on, and where they end."""
    links: list[Link] = []
    while True:
        if ops[at].name in ("LOAD_ATTR", "LOAD_METHOD"):
            links.append(("attribute", ops[at].value))
            at += 1
        elif _are(ops, at, "LOAD_CONST", "BINARY_SUBSCR") and type(ops[at].value) in (int, str):
            links.append(("item", ops[at].value))
            at += 2
        elif _are(ops, at, "LOAD_CONST", "COPY", "COPY", "BINARY_SUBSCR", "LOAD_CONST", "+="):
            return (*links, ("item", ops[at].value), COUNT), at
        else:
            return (*links, COUNT) if _are(ops, at, "LOAD_CONST", "+=") else tuple(links), at


def _spelled_out(ops: list[Op], start: int, end: int, path: Path) -> list[Path]:
    """The paths that stand for `path`, if it is reflection with a literal name.

    That is `getattr(x, "w")`, `hasattr(x, "w")`, `x.__dict__["w"]` or `"w" in x.__dict__`.
    """
    if path in ((("global", "getattr"),), (("global", "hasattr"),)):
        arguments: list[Op] = []
        while ops[end].name in (*_VARIABLES, "LOAD_CONST"):
            alone = ops[end].name == "LOAD_CONST" and not _links(ops, end + 1)[0]
            arguments.append(ops[end] if alone else Op("computed"))
            end = _links(ops, end + 1)[1]
        is_whole = ops[end].name == "CALL" and ops[end].arg == len(arguments) > 1
        if is_whole and arguments[1].name == "LOAD_CONST":
            return [(("attribute", arguments[1].value),)]
    elif ("attribute", "__dict__") in path:
        cut = path.index(("attribute", "__dict__"))
        if path[cut + 1 :] and path[cut + 1][0] == "item":
            return [path[:cut], (("attribute", path[cut + 1][1]), *path[cut + 2 :])]
        if len(path) == 1 and _are(ops, start - 2, "LOAD_CONST", "LOAD_FAST", "LOAD_ATTR"):
            is_test = ops[end].name == "CONTAINS_OP"
            return [(("attribute", ops[start - 2].value),)] if is_test else []
    return []


def package_of(module: object) -> str:
    return module.partition(".")[0] if isinstance(module, str) else ""


def is_trusted(module: object) -> bool:
    return package_of(module) in _TRUSTED


def is_native(kind: type) -> bool:
    """Whether a class is written in C, so that its instances may hold more than attributes."""
    own_new = isinstance(vars(kind).get("__new__"), BuiltinFunctionType)
    return own_new or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def native_base(kind: type) -> type:
    return next(base for base in kind.__mro__ if is_native(base))


def home_of(function: object) -> str:
    """The module of a C function, method or class."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, ModuleType):
        return owner.__name__
    if isinstance(module := getattr(function, "__module__", None), str):
        return module
    owner = getattr(function, "__objclass__", function) if owner is None else owner
    return native_base(owner if isinstance(owner, type) else type(owner)).__module__


def is_pure(function: object) -> bool:
    """Whether C code, or trusted code, reads no clock, file or other hidden state."""
    if getattr(function, "__name__", None) in IMPURE:
        return False
    home = home_of(function)
    is_of_array = hasattr(type(getattr(function, "__self__", None)), "__dlpack__")
    return package_of(home).lstrip("_") in _PURE or home in _PURE_IN_TORCH or is_of_array
