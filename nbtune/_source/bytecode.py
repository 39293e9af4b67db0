"""A function's bytecode as a list of operations that can be edited and assembled again.

Bytecode, unlike source, exists for every function that Numba accepts (those made by `exec` or
typed at a prompt too) and cannot go stale when a file is edited under a running program.
"""

from __future__ import annotations

import dataclasses
import dis
import inspect
import itertools
import sys
from collections.abc import Collection, Sequence
from types import CodeType
from typing import Any, NamedTuple

_PYTHONS = ((3, 11), (3, 12), (3, 13))
_JUMPS = frozenset(dis.opname[number] for number in dis.hasjrel)
# Python 3.13 fuses neighbours on one line.
_PARTS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_FLOW_ENDS = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE")
_ALWAYS_JUMPS = ("JUMP_FORWARD", "JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT")


class Handler(NamedTuple):
    """Where an exception raised by an operation goes."""

    target: Op
    depth: int
    lasti: bool


@dataclasses.dataclass(eq=False)
class Op:
    """One operation. `value` is the constant or the name that it refers to."""

    name: str
    value: Any = None
    arg: int = 0
    line: int | None = None
    target: Op | None = None
    handler: Handler | None = None

    def become(self, name: str, value: Any = None, arg: int = 0) -> None:
        """Turn into another operation, staying the target of any jump to this one."""
        self.name, self.value, self.arg, self.target = name, value, arg, None

    def beside(self, name: str, value: Any = None) -> Op:
        """A new operation on the same line."""
        return Op(name, value, line=self.line, handler=self.handler)


def decode(code: CodeType) -> list[Op]:
    """The operations of `code`, with jumps pointing at operations instead of offsets."""
    if sys.version_info[:2] not in _PYTHONS:
        raise RuntimeError(
            f"nbtune edits bytecode, and does not know that of Python {sys.version_info[0]}."
            f"{sys.version_info[1]}; use Python 3.11, 3.12 or 3.13, or a later release of nbtune"
        )
    ops: list[Op] = []
    offsets: list[int] = []
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        line = instruction.positions.lineno if instruction.positions else None
        if name in _PARTS:
            parts = zip(_PARTS[name], instruction.argval, strict=True)
            ops += [Op(part, variable, line=line) for part, variable in parts]
        elif name == "KW_NAMES":  # Python 3.11's `dis` does not look this constant up.
            ops.append(Op(name, code.co_consts[instruction.arg or 0], line=line))
        else:
            value = instruction.argval
            if name == "BINARY_OP":
                value = instruction.argrepr
            name = "NOP" if name == "EXTENDED_ARG" else name
            ops.append(Op(name, value, instruction.arg or 0, line))
        offsets += [instruction.offset] * (len(ops) - len(offsets))
    at = dict(zip(reversed(offsets), reversed(ops), strict=True))
    entries = dis.Bytecode(code).exception_entries if code.co_exceptiontable else ()  # type: ignore[attr-defined]
    for op, offset in zip(ops, offsets, strict=True):
        if op.name in _JUMPS:
            op.target, op.value, op.arg = at[op.value], None, 0
        for entry in entries:
            if entry.start <= offset < entry.end:
                op.handler = Handler(at[entry.target], entry.depth, entry.lasti)
    return tidy(ops)


def targets(ops: Sequence[Op]) -> set[Op]:
    """The operations that are reached other than from the one before."""
    jumps = {op.target for op in ops if op.target}
    return jumps | {op.handler.target for op in ops if op.handler}


def tidy(ops: list[Op]) -> list[Op]:
    """`ops` without those that do nothing or are never reached."""
    position = {op: index for index, op in enumerate(ops)}
    reached: set[Op] = set()
    pending = [ops[0]]
    while pending:
        if (op := pending.pop()) not in reached:
            reached.add(op)
            pending += filter(None, (op.target, op.handler and op.handler.target))
            if op.name not in _FLOW_ENDS + _ALWAYS_JUMPS:
                pending += ops[position[op] + 1 : position[op] + 2]
    kept: list[Op] = []
    successor: dict[Op, Op] = {}
    for op in filter(reached.__contains__, reversed(ops)):
        idle_jump = op.name == "JUMP_FORWARD" and op.target and successor[op.target] is kept[-1]
        if op.name != "NOP" and not idle_jump:
            kept.append(op)
        successor[op] = kept[-1]
    for op in kept:
        op.target = op.target and successor[op.target]
        op.handler = op.handler and op.handler._replace(target=successor[op.handler.target])
    return kept[::-1]


def parameters(code: CodeType) -> tuple[str, ...]:
    """The names of the parameters, in the order in which the frame holds them."""
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(
        code.co_flags & inspect.CO_VARKEYWORDS
    )
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


def assemble(ops: list[Op], like: CodeType, without: Collection[str] = ()) -> CodeType:
    """A code object for `ops`, whose parameters are those of `like` less `without`."""
    from bytecode import Bytecode, Instr, Label, TryBegin, TryEnd  # 9 ms, and launchers need none.

    def remaining(first: int, count: int) -> int:
        return sum(name not in without for name in like.co_varnames[first : first + count])

    labels = {op: Label() for op in targets(ops)}
    result = Bytecode()
    for handler, run in itertools.groupby(ops, key=lambda op: op.handler):
        if handler:
            result.append(begin := TryBegin(labels[handler.target], handler.lasti, handler.depth))
        for op in run:
            if op in labels:
                result.append(labels[op])
            argument = labels[op.target] if op.target else _argument(op, like, without)
            result.append(Instr(op.name, argument, lineno=op.line or None))
        if handler:
            result.append(TryEnd(begin))
    result.argnames = [name for name in parameters(like) if name not in without]
    result.argcount = remaining(0, like.co_argcount)
    result.posonlyargcount = remaining(0, like.co_posonlyargcount)
    result.kwonlyargcount = remaining(like.co_argcount, like.co_kwonlyargcount)
    result.cellvars, result.freevars = list(like.co_cellvars), list(like.co_freevars)
    result.name, result.qualname, result.filename = like.co_name, like.co_qualname, like.co_filename
    result.first_lineno, result.docstring = like.co_firstlineno, None
    code = result.to_code(stacksize=like.co_stacksize + 2, compute_exception_stack_depths=False)
    return code.replace(co_flags=like.co_flags)


def _argument(op: Op, like: CodeType, without: Collection[str]) -> Any:
    """The argument of `op` as the `bytecode` package spells it."""
    from bytecode import instr

    number, name = dis.opmap[op.name], op.value
    if number in dis.hasconst:
        return op.value
    if number in dis.hasfree:
        is_free = name in like.co_freevars and op.name != "MAKE_CELL"
        return instr.FreeVar(name) if is_free else instr.CellVar(name)
    if number in dis.haslocal:  # From Python 3.13, these also fetch cells for closures.
        if sys.version_info < (3, 13) or (name in like.co_varnames and name not in without):
            return name
        if name in like.co_cellvars:
            return instr.CellVar(name)
        return instr.FreeVar(name) if name in like.co_freevars else name
    if op.name == "LOAD_GLOBAL" or (op.name == "LOAD_ATTR" and sys.version_info >= (3, 12)):
        return bool(op.arg & 1), name
    if op.name == "LOAD_SUPER_ATTR":
        return bool(op.arg & 1), bool(op.arg & 2), name
    if number in dis.hasname:
        return name
    if op.name == "COMPARE_OP":
        to_bool = op.arg & 16 if sys.version_info >= (3, 13) else 0
        return instr.Compare(dis.cmp_op.index(op.value) | to_bool)
    if op.name.startswith("CALL_INTRINSIC"):
        return (instr.Intrinsic1Op if op.name[-1] == "1" else instr.Intrinsic2Op)(op.arg)
    return op.arg if instr.opcode_has_argument(number) else instr.UNSET
