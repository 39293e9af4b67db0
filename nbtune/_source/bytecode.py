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
from collections.abc import Callable, Collection, Sequence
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
_STOPS = frozenset(_FLOW_ENDS + _ALWAYS_JUMPS)
_WITH_ARGUMENT = frozenset(
    dis.opname[number] for number in getattr(dis, "hasarg", range(dis.HAVE_ARGUMENT, 256))
)
_NAME_SHIFTS = {
    "LOAD_GLOBAL": 1,
    "LOAD_ATTR": int(sys.version_info >= (3, 12)),
    "LOAD_SUPER_ATTR": 2,
}
_COMPARE_SHIFT = {11: 0, 12: 4}.get(sys.version_info[1], 5)

_Lookup = Callable[[CodeType, int], Any]
_variable: _Lookup = CodeType._varname_from_oparg  # type: ignore[attr-defined]


def _name_lookup(shift: int) -> _Lookup:
    return lambda code, arg: code.co_names[arg >> shift]


# For the operations whose argument stands for something, what looks that up.
_VALUES: dict[str, _Lookup] = {
    **{dis.opname[n]: lambda code, arg: code.co_consts[arg] for n in dis.hasconst},
    **{dis.opname[n]: _name_lookup(_NAME_SHIFTS.get(dis.opname[n], 0)) for n in dis.hasname},
    **{dis.opname[n]: _variable for n in dis.haslocal + dis.hasfree if dis.opname[n] not in _PARTS},
    "COMPARE_OP": lambda code, arg: dis.cmp_op[arg >> _COMPARE_SHIFT],
    "BINARY_OP": lambda code, arg: dis._nb_ops[arg][1],  # type: ignore[attr-defined]
}


class Handler(NamedTuple):
    """Where an exception raised by an operation goes."""

    target: Op
    depth: int
    lasti: bool


@dataclasses.dataclass(eq=False, slots=True)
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
    # `dis.get_instructions` would take three times as long, and a start reads 50,000 of them.
    raw, positions = code.co_code, list(code.co_positions())
    numbers = raw[::2]
    starts = [unit for unit, number in enumerate(numbers) if number]  # The rest are caches.
    ops: list[Op] = []
    at: dict[int, Op] = {}
    jumps: list[tuple[Op, int]] = []
    extension = 0
    for unit, following in zip(starts, [*starts[1:], len(numbers)], strict=True):
        name, line = dis.opname[numbers[unit]], positions[unit][0]
        arg, extension = raw[2 * unit + 1] | extension, 0
        if name in _VALUES:
            op = Op(name, _VALUES[name](code, arg), 0 if name == "KW_NAMES" else arg, line)
        elif name in _JUMPS:
            op = Op(name, line=line)
            jumps.append((op, following - arg if "JUMP_BACKWARD" in name else following + arg))
        elif name in _PARTS:
            op = at[unit] = Op(_PARTS[name][0], _variable(code, arg >> 4), line=line)
            ops += op, Op(_PARTS[name][1], _variable(code, arg & 15), line=line)
            continue
        elif name == "EXTENDED_ARG":
            op, extension = Op("NOP", arg, arg, line), arg << 8
        else:
            op = Op(name, arg, arg, line) if name in _WITH_ARGUMENT else Op(name, None, 0, line)
        at[unit] = op
        ops.append(op)
    for op, unit in jumps:
        op.target = at[unit]
    if code.co_exceptiontable:
        index = {op: number for number, op in enumerate(ops)}
        for entry in dis.Bytecode(code).exception_entries:  # type: ignore[attr-defined]
            handler = Handler(at[entry.target // 2], entry.depth, entry.lasti)
            end = index[at[entry.end // 2]] if entry.end < len(raw) else len(ops)
            for op in ops[index[at[entry.start // 2]] : end]:
                op.handler = handler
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
        for op in itertools.islice(ops, position[pending.pop()], None):
            if op in reached:
                break
            reached.add(op)
            if op.target:
                pending.append(op.target)
            if op.handler:
                pending.append(op.handler.target)
            if op.name in _STOPS:
                break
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
