"""A kernel's statements with their types and lines, as Numba leaves them for `inspect_types`."""

from __future__ import annotations

import functools
import linecache
import operator
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

Node = Any  # A statement, an expression or a variable of Numba's IR.
_SIGNS = {operator.add: "+", operator.sub: "-", operator.mul: "*", operator.floordiv: "//"}
_NOT_THE_USERS = ("numba", "numba.cuda", "nbtune", "nbtune.kernels")


class Line(NamedTuple):
    file: str
    number: int


def is_a(value: object, *classes: str) -> bool:
    """`isinstance` by name, since Numba and numba-cuda each define these classes."""
    return not _class_names(type(value)).isdisjoint(classes)  # type: ignore[arg-type]


@functools.cache
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


def _is_users(file: str) -> bool:
    packages = filter(None, map(sys.modules.get, _NOT_THE_USERS))
    return not file.startswith(tuple(package.__path__[0] + os.sep for package in packages))


def line_of(statement: Node) -> Line | None:
    """A statement's line, unless it was inlined from code that the user cannot change."""
    place = statement.loc
    return Line(place.filename, place.line) if place.line and _is_users(place.filename) else None


class TypedFunction:
    """One function for one set of argument types. `known` has the others that its kernel calls."""

    def __init__(self, annotation: Any, known: dict[int, TypedFunction]) -> None:
        self._annotation, self._known = annotation, known
        known[id(annotation)] = self
        self.statements = [each for block in annotation.blocks.values() for each in block.body]

    def type(self, variable: Node) -> Any:
        return self._annotation.typemap.get(variable.name)

    def is_omitted(self, argument: Node) -> bool:
        """Whether the caller has left this parameter to its default."""
        return is_a(self._annotation.typemap.get(f"arg.{argument.name}"), "Omitted")

    def spelling(self, variable: Node) -> str | None:
        """A variable as the source has it, if that is as simple as `n`, `x.shape[0]` or `i + 1`."""
        if not variable.name.startswith("$"):
            return variable.name.partition(".")[0]
        value: Node = self._temporaries.get(variable.name)
        if is_a(value, "Const"):
            return repr(value.value)
        if is_a(value, "Global", "FreeVar"):
            return value.name
        if not is_a(value, "Expr"):
            return None
        if value.op == "binop" and value.fn in _SIGNS:
            parts: list[Any] = [
                self.spelling(value.lhs),
                _SIGNS[value.fn],
                self.spelling(value.rhs),
            ]
            return " ".join(parts) if all(part and " " not in part for part in parts) else None
        if value.op in ("getattr", "static_getitem") and (owner := self.spelling(value.value)):
            return owner + (f".{value.attr}" if value.op == "getattr" else f"[{value.index}]")
        return None

    @functools.cached_property
    def _temporaries(self) -> dict[str, Node]:
        return {each.target.name: each.value for each in self.statements if is_a(each, "Assign")}

    def signature(self, expression: Node) -> Any:
        """The types that an operation takes and gives, after Numba's conversions. May be None."""
        return self._annotation.calltypes.get(expression)

    def calls(self) -> Iterator[tuple[Node, Node]]:
        """Each statement that calls something, and its call."""
        for statement in self.statements:
            if getattr(value := getattr(statement, "value", None), "op", None) == "call":
                yield statement, value

    def callee(self, call: Node) -> Any:
        """The Python object that is called, where Numba has its own code for that."""
        kind = self.type(call.func)
        return kind.typing_key if is_a(kind, "BaseFunction") else None

    def helper(self, call: Node) -> TypedFunction | None:
        """The user's jitted function that is called, if it is one."""
        if not is_a(kind := self.type(call.func), "Dispatcher"):
            return None
        compiled = kind.dispatcher.overloads.get(self.signature(call).args)
        annotation = getattr(compiled, "type_annotation", None)
        if not hasattr(annotation, "blocks") or not _is_users(annotation.filename):  # type: ignore[union-attr]
            return None
        return self._known.get(id(annotation)) or TypedFunction(annotation, self._known)

    def in_order(self, call: Node) -> list[Node | None]:
        """The variables that a call of this function passes, by its parameters."""
        named = dict(call.kws)
        return [*call.args, *map(named.get, self._annotation.func_id.arg_names[len(call.args) :])]

    def reached(self) -> list[TypedFunction]:
        """This function, and all of the user's that it leads to."""
        found = [self]
        for function in found:
            for _, call in function.calls():
                if (helper := function.helper(call)) and helper not in found:
                    found.append(helper)
        return found

    def place(self, line: Line) -> dict[str, Any]:
        """A line as plain data: its `file`, `line` and `text`.

        Stored code outlives a kernel's move within its file or to another. So a line of that file
        also has an `offset` from the kernel's first.
        """
        place = {"file": line.file, "line": line.number, "text": linecache.getline(*line).strip()}
        own = self._annotation.func_id
        return (
            place | {"offset": line.number - own.firstlineno}
            if line.file == own.filename
            else place
        )
