"""Translates a kernel: resolves names, inlines calls and lowers each instruction."""

from __future__ import annotations

import math
import re
from collections.abc import Callable

from . import floats, integers, memory, warps  # noqa: F401  (they register the lowerings)
from .builder import LOWERINGS, Builder, Op, Variable, elements, storage
from .hopper import watched
from .layout import lay_out
from .machine import GRID_BARRIER, Flow, Kernel, Register, Space, Target
from .parser import Declaration, Function, Label, Module, Statement, Unsupported

# Arrays lie this far apart, so that running off one does not land in the next. Being a multiple
# of 128 bytes, the gap changes neither banks nor alignment.
_GAPS = {Space.SHARED: 1024, Space.LOCAL: 128}
_HINTS = {"minnctapersm", "maxnreg", "maxnctapersm"}  # for ptxas, so already in the cubin
_NUMBERED = re.compile(r"(.*?)(\d+)")


def round_up(n: int, unit: int) -> int:
    return -(-n // unit) * unit


def translate(
    function: Function,
    module: Module,
    linked: list[Module],
    address_of: Callable[[Module, str], int],
) -> Kernel:
    """`address_of` gives the address of a module's global or constant variable."""
    return _Translator(module, linked, address_of).kernel_from(function)


class _Scope:
    def __init__(self, outer: _Scope | None = None) -> None:
        self.outer = outer
        self.names: dict[str, Register | Variable | Target] = {}
        self.numbered: dict[str, Declaration] = {}  # registers declared as %r<8>, made on first use

    def find(self, name: str) -> Register | Variable | Target | None:
        if found := self.names.get(name):
            return found
        match = _NUMBERED.fullmatch(name) if self.numbered else None
        family = self.numbered.get(match[1]) if match else None
        if family and int(match[2]) < family.count:
            self.names[name] = Register(storage(family.type))
            return self.names[name]
        return self.outer.find(name) if self.outer else None


class _Translator:
    def __init__(self, module, linked, address_of) -> None:
        self.module, self.linked, self.address_of = module, linked, address_of
        self.scope = _Scope()
        self.b = Builder(self.look_up)
        self.calls: list[tuple[Function, Target]] = []  # being inlined, with where each returns to
        self.module_variables: dict[tuple[int, str], Variable] = {}
        self.dynamic_shared = Variable(Space.SHARED, Register(64, value=0))

    def kernel_from(self, function: Function) -> Kernel:
        self.kernel = kernel = Kernel(function.name)
        for name, numbers in function.directives.items():
            if name == "maxntid":
                kernel.max_threads = min(math.prod(numbers), 1024)
            elif name == "reqntid":
                kernel.required_block = (*numbers, 1, 1)[:3]
            elif name not in _HINTS:
                raise Unsupported(f"the PTX directive .{name}")
        end = 0
        for parameter in function.parameters:
            start = round_up(end, parameter.align)
            end = start + parameter.bytes
            kernel.parameters.append((start, parameter.bytes))
            self.scope.names[parameter.name] = Variable(None, self.b.constant(start, "u64"))

        self.block(function.body)
        self.b.begin("", "")
        self.b.emit("nothing", flow=Flow.EXIT)
        static_end = sum(kernel.shared[-1]) if kernel.shared else 0
        kernel.dynamic_shared_start = round_up(static_end, 16) + _GAPS[Space.SHARED]
        self.dynamic_shared.address.value = kernel.dynamic_shared_start
        lay_out(kernel, watched(self.b.code))
        return kernel

    def look_up(self, name: str) -> Register | Variable | Target | None:
        if found := self.scope.find(name):
            return found
        declaration, key = self.module.variables.get(name), (id(self.module), name)
        if declaration and key not in self.module_variables:
            if declaration.space == "shared":
                variable = self.allocate(declaration)
            else:
                address = self.b.constant(self.address_of(self.module, name), "u64")
                variable = Variable(Space[declaration.space.upper()], address)
            self.module_variables[key] = variable
        return self.module_variables.get(key)

    def allocate(self, declaration: Declaration) -> Variable:
        """The arguments of calls live in local memory, but are not counted as its traffic."""
        if declaration.space in ("global", "const"):
            raise Unsupported(f"a .{declaration.space} variable inside a function")
        if declaration.extern:
            return self.dynamic_shared
        is_shared = declaration.space == "shared"
        spans = self.kernel.shared if is_shared else self.kernel.local
        gap = _GAPS[Space.SHARED if is_shared else Space.LOCAL] * (declaration.space != "param")
        start = round_up(sum(spans[-1]) if spans else 0, declaration.align) + gap
        spans.append((start, declaration.bytes))
        return Variable(Space[declaration.space.upper()], self.b.constant(start, "u64"))

    def block(self, items: list) -> None:
        self.scope = scope = _Scope(self.scope)
        scope.names |= {item.name: Target() for item in items if isinstance(item, Label)}
        for item in items:
            if isinstance(item, Statement):
                self.statement(item)
            elif isinstance(item, list):
                self.block(item)
            elif isinstance(item, Label):
                self.b.code.append(scope.names[item.name])
            elif item.space != "reg":
                scope.names[item.name] = self.allocate(item)
            elif item.numbered:
                scope.numbered[item.name] = item
            else:
                scope.names[item.name] = Register(storage(item.type))
        self.scope = scope.outer

    def statement(self, statement: Statement) -> None:
        op, guard = Op(statement), None
        negated = (statement.guard or "").startswith("!")
        try:
            if statement.guard:
                guard = self.guard(statement.guard.lstrip("!"), op)
            self.b.begin(statement.text, statement.opcode, guard, negated)
            if op.name in ("bra", "ret", "exit", "trap", "call"):
                op.take("uni")
                self.control(op)
            elif op.name in LOWERINGS:
                LOWERINGS[op.name](self.b, op)
            else:
                raise Unsupported(f"the instruction {op.name}")
            if op.modifiers:
                raise Unsupported(f"the modifier .{op.modifiers[0]}")
        except Unsupported as error:
            raise Unsupported(f"{error}, in PTX `{statement.text}`") from None

    def guard(self, name: str, op: Op) -> Register:
        """A copy, if the instruction changes its own guard before its last step."""
        guard = self.b.destination(name, "pred")
        if op.operands and name in op.operands[0].split("|"):
            self.b.begin("", "")
            return self.b.compute("mov_pred", "pred", guard)
        return guard

    def control(self, op: Op) -> None:
        if op.name == "call":
            self.call(op)
        elif op.name == "bra":
            self.b.emit("nothing", flow=Flow.BRANCH, target=self.scope.find(op.operands[0]))
        elif op.name == "trap":
            self.b.emit("trap")
        elif op.name == "ret" and self.calls:
            self.b.emit("nothing", flow=Flow.BRANCH, target=self.calls[-1][1])
        else:
            self.b.emit("nothing", flow=Flow.EXIT)

    def call(self, op: Op) -> None:
        operands = op.operands if op.operands[0][0] == "(" else ["()", *op.operands]
        name = operands[1]
        results, arguments = elements(operands[0]), elements("".join(operands[2:3]))
        if not all(isinstance(self.look_up(each), Variable) for each in results + arguments):
            raise Unsupported("a call that passes registers")
        for module in (self.module, *self.linked):
            if name in module.functions:
                return self.inline(module, module.functions[name], results + arguments)
        self.system_call(name, results, arguments)

    def inline(self, module: Module, function: Function, passed: list[str]) -> None:
        if any(function is caller for caller, _ in self.calls):
            raise Unsupported("recursion")
        b, end, scope = self.b, Target(), _Scope()
        if b.guard:
            b.negated = not b.negated
            b.emit("nothing", flow=Flow.BRANCH, target=end)
        else:
            b.emit("nothing")
        for formal, actual in zip(function.results + function.parameters, passed, strict=True):
            scope.names[formal.name] = self.look_up(actual)

        outside = self.scope, self.module
        self.scope, self.module = scope, module
        self.calls.append((function, end))
        self.block(function.body)
        self.calls.pop()
        self.scope, self.module = outside
        b.code.append(end)

    def grid_group_call(self, synchronizes: bool, results: list[str]) -> None:
        """The grid's handle, which nothing here reads, or its barrier. Both give 0."""
        b, size = self.b, 4 if synchronizes else 8
        if synchronizes:
            b.emit("nothing", flow=Flow.BARRIER, offset=GRID_BARRIER)
        for result in results:
            place, zero = self.look_up(result).address, b.constant(0, f"u{8 * size}")
            b.emit("store", place, zero, element_bytes=size, space=Space.PARAM, elements=1)

    def system_call(self, name: str, results: list[str], arguments: list[str]) -> None:
        if name in ("cudaCGGetIntrinsicHandle", "cudaCGSynchronize"):
            return self.grid_group_call(name == "cudaCGSynchronize", results)
        if name not in ("vprintf", "__assertfail"):
            raise Unsupported(f"a call to {name}")
        b, pointers = self.b, [Register(64), Register(64)]
        one = {"space": Space.PARAM, "elements": 1}
        for pointer, argument in zip(pointers, arguments, strict=False):
            b.emit("load", self.look_up(argument).address, pointer, element_bytes=8, **one)
        if name == "__assertfail":
            return b.emit("assertion_failed", pointers[0])
        printed = b.compute("print", "u32", *pointers)
        for result in results:
            b.emit("store", self.look_up(result).address, printed, element_bytes=4, **one)
