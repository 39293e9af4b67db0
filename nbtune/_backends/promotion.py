"""Finds what makes a float32 kernel compute in float64.

Values of 64 bits that flow into each other form a group. A group is reported if it does arithmetic
on float32 data, unless the user has asked for float64 somewhere in it, as in `float64(x[i])`.
"""

from __future__ import annotations

import dataclasses
import math
import operator
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .typed_ir import Line, Node, TypedFunction, is_a, line_of

_WIDE = re.compile(r"float64|complex128")
_NARROW = re.compile(r"float(32|16)|complex64")
_MATHEMATICS = ("math", "cmath", "builtins", "numpy", "_operator")
_TAKE_AN_EXPONENT = (operator.pow, pow, math.pow, math.ldexp, round)
_NARROWED = {  # The compiler does one of these in float32 if that changes no result.
    getattr(operator, name)
    for name in ("add", "sub", "mul", "truediv", "neg", "lt", "le", "gt", "ge", "eq", "ne")
}
_OPERATORS = ("binop", "inplace_binop", "unary")


class Promoter(NamedTuple):
    """Something that has to be converted to `narrow_type` to keep float64 out."""

    line: Line
    name: str
    narrow_type: str = "float32"


@dataclasses.dataclass(eq=False)
class _WideGroup:
    promoters: list[Promoter] = dataclasses.field(default_factory=list)
    members: list[tuple[TypedFunction, str]] = dataclasses.field(default_factory=list)
    operations: int = 0
    marks: set[str] = dataclasses.field(default_factory=set)

    @property
    def is_slow(self) -> bool:
        """One operator on a constant that float32 holds exactly is compiled in float32 anyway."""
        if "wanted" in self.marks or not {"data", "varies"} <= self.marks:
            return False
        return self.operations > (0 if "stays" in self.marks else 1)


def is_float32_kernel(types: Iterable[Any]) -> bool:
    """Whether its arrays hold narrow floats, and none holds wide ones."""
    arrays = " ".join(map(str, _arrays(types)))
    return bool(_NARROW.search(arrays)) and not _WIDE.search(arrays)


def _arrays(types: Iterable[Any]) -> Iterable[Any]:
    for kind in types:
        if is_a(kind, "BaseTuple"):
            yield from _arrays(kind)
        elif is_a(kind, "Array", "CPointer", "Record"):
            yield kind


def promotions(kernel: TypedFunction) -> list[Promoter]:
    """What brings float64 into a kernel and its helpers, in the order of their lines."""
    flow = _WideFlow(kernel)
    found = {each for group in {*flow.groups.values()} if group.is_slow for each in group.promoters}
    return sorted(found)


def _holds(kind: Any, floats: re.Pattern[str]) -> bool:
    return not is_a(kind, "Callable", "DTypeSpec", "Module") and bool(floats.search(str(kind)))


class _WideFlow:
    """Sorts variables into groups, which get these marks:

    data    It takes float32 operands, or is stored as float32.
    varies  It is more than constants.
    stays   The compiler cannot narrow even one operation of it.
    wanted  The user has asked for float64.
    """

    def __init__(self, kernel: TypedFunction) -> None:
        self.groups: dict[tuple[TypedFunction, str], _WideGroup] = {}
        self._kernel = kernel
        self._arguments: set[str] = set()  # The kernel's wide ones.
        for self._function in kernel.reached():
            self._constants: dict[str, object] = {}
            self._assigned: set[str] = set()
            for statement in self._function.statements:
                if is_a(statement, "Assign"):
                    self._assign(statement, statement.value)
                elif is_a(statement, "SetItem", "StaticSetItem"):
                    self._connect(statement, statement.value, [statement.target])
                elif is_a(statement, "Return") and self._is_wide(statement.value):
                    self._join(self._group(statement.value.name), self._group("return"))

    def _is_wide(self, variable: Node) -> bool:
        return _holds(self._function.type(variable), _WIDE)

    def _group(self, name: str, function: TypedFunction | None = None) -> _WideGroup:
        if (key := (function or self._function, name)) not in self.groups:
            self.groups[key] = _WideGroup(members=[key])
        return self.groups[key]

    def _join(self, *pair: _WideGroup) -> None:
        small, large = sorted(pair, key=lambda group: len(group.members))
        if small is not large:
            large.promoters += small.promoters
            large.members += small.members
            large.operations += small.operations
            large.marks |= small.marks
            self.groups |= dict.fromkeys(small.members, large)

    def _mark(self, variable: Node, *marks: str) -> None:
        self._group(variable.name).marks.update(marks)

    def _blame(self, statement: Node, variable: Node, name: str, kind: Any = None) -> None:
        if line := line_of(statement):
            narrow_type = "complex64" if "complex" in str(kind) else "float32"
            self._group(variable.name).promoters.append(Promoter(line, name, narrow_type))

    def _connect(self, statement: Node, variable: Node, others: Sequence[Node]) -> None:
        """Note that `variable` is computed from `others`, or stored in them."""
        if is_a(statement, "Assign") or self._is_wide(variable):
            for other in others:
                if self._is_wide(other):
                    self._join(self._group(variable.name), self._group(other.name))
                    self._blame_argument(statement, other)
                elif _holds(self._function.type(other), _NARROW):
                    self._mark(variable, "data")
                    if is_a(statement, "Assign"):
                        self._mark(variable, "varies")

    def _blame_argument(self, statement: Node, variable: Node) -> None:
        if self._function is self._kernel and variable.name in self._arguments:
            kind = self._function.type(variable)
            name = f"the argument {variable.name}"
            self._blame(
                statement, variable, name if is_a(kind, "Number") else f"items of {name}", kind
            )
            self._mark(variable, "varies", "stays")

    def _assign(self, statement: Node, value: Node) -> None:
        target = statement.target
        if is_a(value, "Const", "Global", "FreeVar"):
            self._constants[target.name] = getattr(value, "name", value.value)
        if is_a(value, "Expr") and value.op == "call":
            self._call(statement, value)
        elif is_a(value, "Expr") and value.op in _OPERATORS:
            operands = [value.value] if value.op == "unary" else [value.lhs, value.rhs]
            function = value.immutable_fn if value.op == "inplace_binop" else value.fn
            self._compute(statement, function, operands)
        elif self._is_wide(target):
            self._move(statement, value)

    def _move(self, statement: Node, value: Node) -> None:
        """A wide variable is given a value, with no arithmetic."""
        target, kind = statement.target, self._function.type(statement.target)
        if target.name in self._assigned:  # In a loop or a branch.
            self._mark(target, "stays")
        self._assigned.add(target.name)
        if is_a(value, "Arg"):
            self._join(self._group(target.name), self._group(f"argument {value.index}"))
            if self._function is self._kernel:
                self._arguments.add(target.name)
            elif self._function.is_omitted(value):
                self._blame(statement, target, f"each use of the default of {value.name}", kind)
                self._mark(target, "stays")
        elif is_a(value, "Const", "Global", "FreeVar"):
            name = getattr(value, "name", None) or repr(value.value)
            self._blame(
                statement, target, name if is_a(kind, "Number") else f"items of {name}", kind
            )
            if not _is_exact(value.value):
                self._mark(target, "stays", *["varies"] * (not is_a(kind, "Number")))
        elif is_a(value, "Var"):
            self._connect(statement, target, [value])
            self._blame_integer(statement, value)
        elif value.op == "getattr" and is_a(self._function.type(value.value), "Module"):
            self._blame(statement, target, self._function.spelling(target) or value.attr, kind)
            self._mark(target, "stays")
        else:
            self._connect(statement, target, [*filter(self._is_wide, value.list_vars())])

    def _blame_integer(self, statement: Node, variable: Node) -> None:
        """float32 with an integer of 32 bits or more gives float64, as two integers may."""
        kind = self._function.type(variable)
        if not is_a(kind, "Integer") or kind.bitwidth < 32:
            return
        if (name := self._constants.get(variable.name)) is None:
            name = self._function.spelling(variable) or "operand"
            self._mark(statement.target, "varies", "stays")
        self._blame(statement, statement.target, f"the integer {name}")

    def _compute(self, statement: Node, function: Any, operands: Sequence[Node]) -> None:
        """Note an operation, if it is wide."""
        signature = self._function.signature(statement.value)
        taken: Sequence[Any] = signature.args if signature else ()
        if not self._is_wide(statement.target) and not any(_holds(kind, _WIDE) for kind in taken):
            return
        if function not in _NARROWED:
            self._mark(statement.target, "stays")
        self._connect(statement, statement.target, operands)
        self._group(statement.target.name).operations += 1
        has_exponent = function in _TAKE_AN_EXPONENT and is_a(taken[-1], "Integer")
        for operand in operands[:1] if has_exponent else operands:
            self._blame_integer(statement, operand)

    def _call(self, statement: Node, call: Node) -> None:
        function, target = self._function, statement.target
        operands = [*call.args, *dict(call.kws).values()]
        callee = function.callee(call)
        home = "numpy" if isinstance(callee, np.ufunc) else getattr(callee, "__module__", None)
        if helper := function.helper(call):
            for index, operand in enumerate(helper.in_order(call)):
                if operand is not None and self._is_wide(operand):
                    self._blame_argument(statement, operand)
                    self._join(self._group(operand.name), self._group(f"argument {index}", helper))
            if self._is_wide(target):
                self._join(self._group(target.name), self._group("return", helper))
        elif is_a(function.type(call.func), "NumberClass"):
            if self._is_wide(target):
                self._mark(target, "wanted")
        elif is_a(function.type(target), "NoneType"):  # Such as `print`.
            return
        elif home in _MATHEMATICS:
            self._compute(statement, callee, operands)
        elif any(map(self._is_wide, operands)):  # Such as `cuda.fma` or an atomic.
            self._connect(statement, target, operands)
            if self._is_wide(target):
                self._compute(statement, callee, [])
        elif self._is_wide(target) and home and not home.startswith(("numba", "nbtune")):
            self._compute(statement, callee, [])  # An overload, whose code cannot be seen.
            self._connect(statement, target, operands)
            self._blame(statement, target, f"the constants inside {callee.__name__}")
        elif self._is_wide(target):  # Such as a shared array or a random number of that type.
            self._mark(target, "wanted")


def _is_exact(value: object) -> bool:
    with np.errstate(over="ignore"):
        return isinstance(value, int | float) and float(np.float32(value)) == value
