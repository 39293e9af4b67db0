"""Turns parameters into compile-time constants.

Numba needs literal shapes for shared and local arrays and does not evaluate `TM * TN` to get
one. So the values are put into the bytecode, expressions of constants are evaluated, and the
branches that they rule out are removed. File names and line numbers stay the user's own.
"""

from __future__ import annotations

import collections
import dataclasses
import enum
import functools
import math
import operator
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from .._config import cdiv
from .bytecode import Op, assemble, decode, parameters, targets, tidy

_OPERATORS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
}
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}
_PURE = (abs, bool, cdiv, float, int, len, max, min, math.ceil, math.floor)
LOADS = ("LOAD_FAST", "LOAD_FAST_CHECK", "LOAD_DEREF")
STORES = ("STORE_FAST", "STORE_DEREF")
WRITES = (*STORES, "DELETE_FAST", "DELETE_DEREF", "LOAD_FAST_AND_CLEAR")
_MODULE = ("__name__", "__package__", "__builtins__")
PROLOGUE = ("MAKE_CELL", "COPY_FREE_VARS", "RETURN_GENERATOR", "POP_TOP", "RESUME")


class _NotConstant(Exception):
    """The operation is left for Numba to compile."""


@dataclasses.dataclass
class _Known:
    """A value on the stack, and the operations that put it there."""

    value: Any
    ops: list[Op]
    callee: bool = False  # The call protocol's extra stack slot came with it.


def fold(function: FunctionType, values: Mapping[str, Any], keep: Collection[str] = ()) -> Any:
    """A copy of `function` without the parameters in `values`, which are constants inside it.

    Local variables named in `keep` stay variables.
    """
    code, scope = function.__code__, scope_of(function)
    captured = {k: v for k, v in closure_of(function).items() if _is_immutable(v)}
    folder = _Folder(code, scope, keep)
    folder.assign(values)
    folded = FunctionType(folder.run(captured, list(values)), scope, closure=function.__closure__)
    folded.__qualname__, folded.__module__ = function.__qualname__, function.__module__
    return folded


def scope_of(function: FunctionType) -> dict[str, Any]:
    """The globals that `function` needs. A copy of all would keep device arrays alive."""
    outside, names = function.__globals__, (*_MODULE, *_globals(function.__code__))
    return {name: outside[name] for name in names if name in outside}


def closure_of(function: FunctionType) -> dict[str, Any]:
    """The variables that `function` captures, less those that have no value yet."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            found[name] = cell.cell_contents
        except ValueError:
            continue
    return found


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return all(map(_is_literal, value))
    return value is None or type(value) in (bool, int, float, complex, str, bytes)


def _is_int64(value: Any) -> bool:
    return type(value).__name__ == "int64" and type(value).__module__ == "numpy"


def _is_immutable(value: Any) -> bool:
    """Whether a global or captured value may take part in folding."""
    return (
        _is_literal(value)
        or _is_int64(value)
        or isinstance(value, ModuleType | type | enum.Enum)
        or any(value is function for function in _PURE)
    )


def _is_compilers(module: ModuleType) -> bool:
    """In Numba's modules, a name such as `cuda.laneid` holds a placeholder for the real value."""
    return module.__name__.partition(".")[0] in ("numba", "numba_cuda", "numba_cuda_mlir")


@functools.lru_cache(maxsize=256)
def _globals(code: CodeType) -> frozenset[str]:
    """The globals that `code`, or a function or class inside it, reads."""
    names = {op.value for op in decode(code) if op.name in ("LOAD_GLOBAL", "LOAD_NAME")}
    inner = (_globals(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(names.union(*inner))


def _written(code: CodeType) -> Iterator[str]:
    """The captured variables that `code`, or a function inside it, assigns to."""
    for op in decode(code):
        if op.name in WRITES and op.value in code.co_freevars:
            yield op.value
        elif isinstance(op.value, CodeType):
            yield from _written(op.value)


class _Folder:
    """Folds one code object, and those inside it."""

    def __init__(self, code: CodeType, scope: dict[str, Any], keep: Collection[str]) -> None:
        self.code, self.scope, self.keep = code, scope, keep
        self.ops = decode(code)
        self.constants: dict[str, Any] = {}
        self.changed = False

    def assign(self, values: Mapping[str, Any]) -> None:
        """Start the function with `name = value`, which makes each parameter a plain local."""
        start = next(i for i, op in enumerate(self.ops) if op.name not in PROLOGUE)
        first = self.ops[start]
        for name, value in values.items():
            store = "STORE_DEREF" if name in self.code.co_cellvars else "STORE_FAST"
            line = first.line
            self.ops[start:start] = Op("LOAD_CONST", value, line=line), Op(store, name, line=line)

    def run(self, captured: Mapping[str, Any], without: Collection[str] = ()) -> CodeType:
        inner = [op.value for op in self.ops if isinstance(op.value, CodeType)]
        variable = {*self.keep, *parameters(self.code)} - {*without}
        variable.update(name for code in inner for name in _written(code))
        self.constants = {k: v for k, v in captured.items() if k in self.code.co_freevars}
        self.changed = True
        while self.changed:
            self.changed = False
            writes = collections.Counter(op.value for op in self.ops if op.name in WRITES)
            once = {name for name, count in writes.items() if count == 1}
            self._sweep(once - variable - {*self.code.co_freevars})
        for op in self.ops:
            if op.name == "LOAD_CONST" and isinstance(op.value, CodeType):
                op.value = _Folder(op.value, self.scope, ()).run(self.constants)
            elif op.name == "LOAD_CONST" and not _is_literal(op.value):
                self._move_to_globals(op)
        return assemble(self.ops, self.code, without)

    def _move_to_globals(self, op: Op) -> None:
        """Numba types functions, dtypes and the like as it does any global."""
        if not isinstance(op.value, frozenset | slice):  # The compiler's own constants.
            name = f"constant_{len(self.scope)}_"
            self.scope[name] = op.value
            op.become("LOAD_GLOBAL", name)

    def _sweep(self, assigned_once: set[str]) -> None:
        """One pass over the function, following the constants on top of the stack."""
        joins = targets(self.ops)
        result: list[Op] = []
        stack: list[_Known] = []
        recent: dict[str, int] = {}  # Other variables, from where they are set to the next join.
        for op in self.ops:
            result.append(op)
            if op in joins:
                stack.clear()
                recent.clear()
            self._follow(op, stack, recent)
            try:
                if op.name in STORES and op.value in assigned_once:
                    result += self._store(op, stack)
                elif op.target:
                    result += self._branch(op, stack)
                    stack.clear()
                elif not self._load(op, stack):
                    result += self._compute(op, stack)
            except _NotConstant:
                stack.clear()
        self.ops = tidy(result)

    def _follow(self, op: Op, stack: list[_Known], recent: dict[str, int]) -> None:
        """Fold integers that are built in steps: `width = TILE`, then `width += 2`."""
        if op.name in WRITES:
            recent.pop(op.value, None)
            is_known = stack and type(stack[-1].value) is int
            if op.name == "STORE_FAST" and is_known and op.value not in self.keep:
                recent[op.value] = stack[-1].value
        elif op.name == "LOAD_FAST" and op.value in recent:
            op.become("LOAD_CONST", recent[op.value])
            self.changed = True

    def _load(self, op: Op, stack: list[_Known]) -> bool:
        """Follow an operation that only fetches a value."""
        # From Python 3.13, LOAD_FAST of a captured variable fetches its cell, for a closure.
        cell = op.name == "LOAD_FAST" and op.value in self.code.co_cellvars + self.code.co_freevars
        if op.name in LOADS and op.value in self.constants and not cell:
            value = self.constants[op.value]
            if op.value not in self.code.co_freevars or not isinstance(value, ModuleType):
                op.become("LOAD_CONST", value)
                self.changed = True
            stack.append(_Known(value, [op]))
        elif op.name == "LOAD_CONST" and not isinstance(op.value, CodeType):
            stack.append(_Known(op.value, [op]))
        elif op.name == "LOAD_GLOBAL":
            value = self.scope.get(op.value, vars(sys.modules["builtins"]).get(op.value, op))
            if not _is_immutable(value):
                raise _NotConstant
            stack.append(_Known(value, [op], callee=bool(op.arg & 1)))
        elif op.name in ("LOAD_ATTR", "LOAD_METHOD") and stack:
            if not isinstance(stack[-1].value, ModuleType):
                return False
            top, value = stack[-1], vars(stack[-1].value).get(op.value, op)
            if not _is_immutable(value) or _is_compilers(top.value):
                raise _NotConstant
            stack[-1] = _Known(value, [*top.ops, op], top.callee or _fetches_method(op))
        elif op.name == "PUSH_NULL" and stack and sys.version_info >= (3, 13):
            stack[-1] = _Known(stack[-1].value, [*stack[-1].ops, op], callee=True)
        elif op.name == "PRECALL" and stack:
            stack[-1].ops.append(op)
        else:
            return False
        return True

    def _erase(self, stack: list[_Known], count: int) -> None:
        for _ in range(count):
            for op in stack.pop().ops:
                op.become("NOP")
        self.changed = True

    def _store(self, op: Op, stack: list[_Known]) -> list[Op]:
        (value,) = _operands(stack, 1)
        if op.value in self.constants or isinstance(value, ModuleType):
            raise _NotConstant
        self.constants[op.value] = value
        self._erase(stack, 1)
        if op.name == "STORE_FAST":
            op.become("NOP")
            return []
        store = op.beside(op.name, op.value)  # Closures are still built from the cell.
        op.become("LOAD_CONST", None)
        return [store]

    def _branch(self, op: Op, stack: list[_Known]) -> list[Op]:
        if "JUMP" not in op.name or "_IF_" not in op.name:
            raise _NotConstant
        (value,) = _operands(stack, 1)
        if op.name.endswith("NONE"):
            taken = (value is None) != ("NOT_NONE" in op.name)
        else:
            taken = bool(value) == ("TRUE" in op.name)
        if not (taken and op.name.endswith("OR_POP")):
            self._erase(stack, 1)
        self.changed = True
        if taken:
            op.name = "JUMP_BACKWARD" if "BACKWARD" in op.name else "JUMP_FORWARD"
        else:
            op.become("NOP")
        return []

    def _compute(self, op: Op, stack: list[_Known]) -> list[Op]:
        try:
            count, results = _evaluate(op, stack)
        except Exception:  # Such as a division by zero, which Numba reports if it is reached.
            raise _NotConstant from None
        self._erase(stack, count)
        loads = [op.beside("LOAD_CONST", value) for value in results]
        stack += [_Known(load.value, [load]) for load in loads]
        op.become("NOP")
        return loads


def _fetches_method(op: Op) -> bool:
    return op.name == "LOAD_METHOD" or (sys.version_info >= (3, 12) and bool(op.arg & 1))


def _operands(stack: list[_Known], count: int) -> list[Any]:
    top = stack[len(stack) - count :]
    if count > len(stack) or any(known.callee for known in top):
        raise _NotConstant
    return [known.value for known in top]


def _evaluate(op: Op, stack: list[_Known]) -> tuple[int, list[Any]]:
    """How many values `op` takes from the stack, and those it leaves in their place."""
    match op.name:
        case "BINARY_SUBSCR":
            items, index = _operands(stack, 2)
            if isinstance(items, tuple) and type(index) is int:
                return 2, [items[index]]
        case "BINARY_OP":
            return 2, [_arithmetic(_OPERATORS[op.value.rstrip("=")], _operands(stack, 2))]
        case "UNARY_NEGATIVE":
            return 1, [_arithmetic(operator.neg, _operands(stack, 1))]
        case "UNARY_NOT" | "TO_BOOL":
            return 1, [bool(*_operands(stack, 1)) == (op.name == "TO_BOOL")]
        case "COMPARE_OP":
            if type(answer := _COMPARISONS[op.value](*_operands(stack, 2))) is bool:
                return 2, [answer]
        case "IS_OP":
            return 2, [operator.is_(*_operands(stack, 2)) != bool(op.arg)]
        case "CONTAINS_OP":
            item, items = _operands(stack, 2)
            return 2, [(item in items) != bool(op.arg)]
        case "BUILD_TUPLE":
            return op.arg, [tuple(_operands(stack, op.arg))]
        case "UNPACK_SEQUENCE":
            (items,) = _operands(stack, 1)
            if isinstance(items, tuple) and len(items) == op.arg:
                return 1, list(reversed(items))
        case "COPY":
            values = _operands(stack, op.arg)
            return op.arg, [*values, values[0]]
        case "SWAP":
            first, *middle, last = _operands(stack, op.arg)
            return op.arg, [last, *middle, first]
        case "POP_TOP":
            return len(_operands(stack, 1)), []
        case "LOAD_ATTR" if not _fetches_method(op):
            (owner,) = _operands(stack, 1)
            value = getattr(owner, op.value)
            # Attributes of classes, such as `cuda.threadIdx.x`, may mean something else to Numba.
            plain_owner = not isinstance(owner, type) or isinstance(value, enum.Enum)
            if plain_owner and not isinstance(value, MethodType) and hash(value) is not None:
                return 1, [value]
        case "CALL":
            callee, arguments = stack[-op.arg - 1], _operands(stack, op.arg)
            if callee.callee and any(callee.value is function for function in _PURE):
                return op.arg + 1, [_arithmetic(callee.value, arguments)]
    raise _NotConstant


def _arithmetic(function: Callable[..., Any], operands: list[Any]) -> Any:
    """`function(*operands)`, where Python's answer is sure to be Numba's."""
    operands = [int(value) if _is_int64(value) else value for value in operands]
    kinds = set(map(type, operands))
    if not kinds <= {bool, int, float, tuple}:
        raise _NotConstant
    if function in (operator.pow, operator.lshift) and not 0 <= operands[1] < 64:
        raise _NotConstant
    if function in (min, max) and kinds not in ({int}, {float}):
        raise _NotConstant
    result = function(*operands)
    if type(result) is complex or (type(result) is int and not -(2**63) <= result < 2**63):
        raise _NotConstant
    return result
