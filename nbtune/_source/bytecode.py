"""A function's bytecode as a list of operations that can be edited and assembled again.

Bytecode, unlike source, exists for every function that Numba accepts (those made by `exec` or
typed at a prompt too) and cannot go stale when a file is edited under a running program.
"""

from __future__ import annotations

import dataclasses
import dis
import inspect
import itertools
import opcode
from collections.abc import Iterator, Sequence
from types import CodeType
from typing import Any, NamedTuple

_JUMPS = frozenset(dis.hasjrel)
_VARIABLES = frozenset(dis.haslocal) | frozenset(dis.hasfree)
# Python 3.13 and 3.14 fuse neighbours on one line and have shorter spellings of some operations.
_PARTS = {
    "LOAD_FAST_LOAD_FAST": ("LOAD_FAST", "LOAD_FAST"),
    "LOAD_FAST_BORROW_LOAD_FAST_BORROW": ("LOAD_FAST", "LOAD_FAST"),
    "STORE_FAST_LOAD_FAST": ("STORE_FAST", "LOAD_FAST"),
    "STORE_FAST_STORE_FAST": ("STORE_FAST", "STORE_FAST"),
}
_SYNONYMS = {"LOAD_FAST_BORROW": "LOAD_FAST", "LOAD_SMALL_INT": "LOAD_CONST"}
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
    ops: list[Op] = []
    offsets: list[int] = []
    for instruction in dis.get_instructions(code):
        name = _SYNONYMS.get(instruction.opname, instruction.opname)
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
    entries = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    for op, offset in zip(ops, offsets, strict=True):
        if dis.opmap[op.name] in _JUMPS:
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


def assemble(ops: list[Op], like: CodeType, without: Sequence[str] = ()) -> CodeType:
    """A code object for `ops`, whose parameters are those of `like` less `without`."""
    kept = [name for name in parameters(like) if name not in without]
    varnames = (*kept, *(n for n in like.co_varnames if n not in (*kept, *without)))
    varnames += tuple(name for name in without if name not in like.co_cellvars)
    slots = [*varnames, *(n for n in like.co_cellvars if n not in varnames), *like.co_freevars]
    names, constants = list(like.co_names), [None]
    args: dict[Op, int] = {}
    for op in ops:
        number = dis.opmap[op.name]
        if number in dis.hasconst:
            args[op] = len(constants)
            constants.append(op.value)
        elif number in _VARIABLES:
            free = "DEREF" in op.name and op.value in like.co_freevars
            args[op] = slots.index(op.value, -len(like.co_freevars) if free else 0)
        elif op.name == "LOAD_GLOBAL":
            names += [op.value] * (op.value not in names)
            args[op] = names.index(op.value) << 1 | op.arg & 1
        else:
            args[op] = op.arg
    starts, sizes = _lay_out(ops, args)

    def remaining(first: int, count: int) -> int:
        return sum(name not in without for name in like.co_varnames[first : first + count])

    return like.replace(
        co_code=b"".join(_encode(op, args[op], sizes[op]) for op in ops),
        co_consts=tuple(constants),
        co_names=tuple(names),
        co_varnames=varnames,
        co_nlocals=len(varnames),
        co_argcount=remaining(0, like.co_argcount),
        co_posonlyargcount=remaining(0, like.co_posonlyargcount),
        co_kwonlyargcount=remaining(like.co_argcount, like.co_kwonlyargcount),
        co_stacksize=like.co_stacksize + 2,
        co_linetable=bytes(_line_table(ops, sizes, like.co_firstlineno)),
        co_exceptiontable=bytes(_exception_table(ops, starts, sizes)),
    )


def _cache_words(name: str) -> int:
    table = opcode._inline_cache_entries  # type: ignore[attr-defined]
    return table.get(name, 0) if isinstance(table, dict) else table[dis.opmap[name]]


def _lay_out(ops: list[Op], args: dict[Op, int]) -> tuple[dict[Op, int], dict[Op, int]]:
    """Each operation's start and size in words. Fills in jumps, which lengthen as they grow."""
    sizes = dict.fromkeys(ops, 0)
    while True:
        starts, position, settled = {}, 0, True
        for op in ops:
            size = max(1, (args[op].bit_length() + 7) // 8) + _cache_words(op.name)
            if size > sizes[op]:
                sizes[op], settled = size, False
            starts[op], position = position, position + sizes[op]
        if settled:
            return starts, sizes
        for op in ops:
            if op.target:
                args[op] = abs(starts[op.target] - starts[op] - sizes[op])


def _encode(op: Op, arg: int, size: int) -> bytes:
    caches = _cache_words(op.name)
    *high, low = arg.to_bytes(size - caches, "big")
    prefix = [byte for part in high for byte in (dis.EXTENDED_ARG, part)]
    return bytes([*prefix, dis.opmap[op.name], low, *[0, 0] * caches])


def _line_table(ops: list[Op], sizes: dict[Op, int], line: int) -> Iterator[int]:
    """CPython's location table, in its form without columns."""
    for op in ops:
        for start in range(0, sizes[op], 8):
            delta = 0 if op.line is None else op.line - line
            line += delta
            yield 0x80 | 13 << 3 | min(8, sizes[op] - start) - 1
            number = abs(delta) << 1 | (delta < 0)
            while number >= 64:
                yield 64 | number & 63
                number >>= 6
            yield number


def _exception_table(ops: list[Op], starts: dict[Op, int], sizes: dict[Op, int]) -> Iterator[int]:
    """CPython's exception table: start, size, target and depth of each protected run."""
    for handler, group in itertools.groupby(ops, key=lambda op: op.handler):
        if handler:
            run = list(group)
            size = sum(sizes[op] for op in run)
            depth = handler.depth << 1 | handler.lasti
            for field, number in enumerate((starts[run[0]], size, starts[handler.target], depth)):
                shifts = range(max(number.bit_length() - 1, 0) // 6 * 6, -1, -6)
                for shift in shifts:
                    first = field == 0 and shift == shifts[0]
                    yield first << 7 | (shift > 0) << 6 | number >> shift & 63
