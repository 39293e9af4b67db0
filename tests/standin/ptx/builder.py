"""What the lowering of one PTX instruction works with: its modifiers, and a code builder."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass

from .machine import Register, Space, Step, Target
from .parser import NAME, TYPES, Statement, Unsupported, bits, literal


class Op:
    """An instruction whose modifiers are taken one by one. Any left over are unsupported."""

    def __init__(self, statement: Statement) -> None:
        self.name, *self.modifiers = statement.opcode.split(".")
        self.operands = statement.operands

    def take(self, *choices: str) -> str | None:
        for modifier in self.modifiers:
            if modifier in choices:
                self.modifiers.remove(modifier)
                return modifier
        return None

    def need(self, *choices: str) -> str:
        if found := self.take(*choices):
            return found
        raise Unsupported(f"{self.name} with none of .{' .'.join(choices)}")

    def skip(self, pattern: str) -> None:
        """Drop modifiers that cannot change a result here, such as cache hints."""
        self.modifiers = [each for each in self.modifiers if not re.fullmatch(pattern, each)]

    def type(self) -> str:
        if found := self.take(*TYPES):
            return found
        raise Unsupported("the type")


Lowering = Callable[["Builder", Op], None]
LOWERINGS: dict[str, Lowering] = {}


def lowers(names: str) -> Callable[[Lowering], Lowering]:
    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names.split(), lowering))
        return lowering

    return register


@dataclass
class Variable:
    """A named place in memory. `space` is None for a kernel's parameter."""

    space: Space | None
    address: Register


def storage(type: str) -> int:
    """The bits per lane of the register that holds a type."""
    return 1 if type == "pred" else max(bits(type), 32)


def unsigned(type: str) -> str:
    """The type of handler that moves a type's bits about."""
    return "pred" if type == "pred" else f"u{storage(type)}"


def elements(operand: str) -> list[str]:
    """The parts of `{a,b}` or `(a,b)`, or the operand alone."""
    return [part for part in operand.strip("{}()").split(",") if part]


_LANE_MASKS = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "ge": 6}
_PER_AXIS = {
    "tid": "thread_index",
    "ntid": "block_size",
    "ctaid": "block_index",
    "nctaid": "grid_size",
}
_SPECIAL_REGISTERS = {
    **{f"%{r}.{x}": (_PER_AXIS[r], "u32", i) for r in _PER_AXIS for i, x in enumerate("xyz")},
    **{f"%lanemask_{name}": ("lane_mask", "u32", mode) for name, mode in _LANE_MASKS.items()},
    "%laneid": ("lane_index", "u32", 0),
    "%warpid": ("warp_index", "u32", 0),
    "%dynamic_smem_size": ("dynamic_shared_size", "u32", 0),
    "%globaltimer": ("nanoseconds", "u64", 0),
    "%globaltimer_lo": ("nanoseconds", "u64", 0),
    "%clock": ("cycles", "u64", 0),
    "%clock64": ("cycles", "u64", 0),
}
_SUM = re.compile(rf"({NAME})(?:\+?(-?\w+))?")


class Builder:
    """Collects steps. `look_up` resolves a name in the scope of the current statement."""

    def __init__(self, look_up: Callable[[str], Register | Variable | Target | None]) -> None:
        self.look_up = look_up
        self.code: list[Step | Target] = []
        self.carry = Register(32)
        self._constants: dict[tuple[int, int], Register] = {}
        self._latest: Register | None = None
        self.begin("", "")

    def begin(
        self, text: str, opcode: str, guard: Register | None = None, negated: bool = False
    ) -> None:
        """Start a PTX instruction."""
        self._text, self._opcode, self.guard, self.negated = text, opcode, guard, negated

    def emit(self, handler: str, *operands: Register, **fields) -> None:
        self.code.append(
            Step(handler, [*operands], self._text, self._opcode, self.guard, self.negated, **fields)
        )
        self._opcode, self._latest = "", None

    def compute(self, handler: str, type: str, *sources: Register, mode: int = 0) -> Register:
        """Emit a step that puts a value of `type` in a new register."""
        result = Register(storage(type))
        self.emit(handler, result, *sources, mode=mode)
        self._latest = result
        return result

    def constant(self, value: int, type: str = "u32") -> Register:
        size = storage(type)
        key = size, (0xFFFFFFFF * bool(value) if size == 1 else value % (1 << size))
        return self._constants.setdefault(key, Register(*key))

    def read(self, operand: str, type: str) -> Register:
        if operand[0] == "!":
            return self.compute("not_pred", "pred", self.read(operand[1:], "pred"))
        if operand[0] in "-0123456789":
            return self.constant(literal(operand, type), type)
        found = self.look_up(operand)
        if isinstance(found, Register):
            return self.resized(found, type)
        if operand == "WARP_SZ":
            return self.constant(32, type)
        if operand in _SPECIAL_REGISTERS:
            handler, own_type, mode = _SPECIAL_REGISTERS[operand]
            return self.resized(self.compute(handler, own_type, mode=mode), type)
        base, offset, variable = self.address(operand)
        if not variable or variable.space is None:
            raise Unsupported(f"the operand {operand}")
        if storage(type) == 32 and variable.space in (Space.GLOBAL, Space.CONST):
            raise Unsupported(f"a 32-bit address of {operand}")
        if offset:
            base = self.compute("add_u64", "u64", base, self.constant(offset, "u64"))
        return self.resized(base, type)

    def resized(self, value: Register, type: str) -> Register:
        """`value` in a register of the size for `type`: truncated, or extended with zeros."""
        if value.bits == storage(type):
            return value
        if 1 in (value.bits, storage(type)):
            raise Unsupported("a predicate in place of a number, or the reverse")
        return self.compute("truncate_u32" if value.bits == 64 else "extend_u32", type, value)

    def destination(self, operand: str, type: str) -> Register:
        """The register that an operand names, or a spare one for `_`."""
        found = Register(storage(type)) if operand == "_" else self.look_up(operand)
        if not isinstance(found, Register):
            raise Unsupported(f"the destination {operand}")
        return found

    def write(self, operand: str, type: str, value: Register) -> None:
        """Make `value`, which may not be used again, the value of a PTX register."""
        register = self.destination(operand, type)
        if register.bits == 64 and value.bits == 32:
            self.emit("extend_s32" if type[0] == "s" else "extend_u32", register, value)
        elif register.bits != value.bits:
            raise Unsupported(f"a .{type} result in {operand}")
        elif value is self._latest:
            self.code[-1].operands[0], self._latest = register, None
        else:
            self.emit(f"mov_{unsigned(type)}", register, value)

    def address(self, operand: str) -> tuple[Register, int, Variable | None]:
        """The 64-bit base and the offset of `[base+offset]`, and the variable it names, if any."""
        match = _SUM.fullmatch(operand.strip("[]"))
        if not match:
            raise Unsupported(f"the operand {operand}")
        name, offset = match[1], int(match[2] or "0", 0)
        found = self.constant(int(name, 0), "u64") if name[0].isdigit() else self.look_up(name)
        if isinstance(found, Variable):
            return found.address, offset, found
        if not isinstance(found, Register):
            raise Unsupported(f"the operand {name}")
        return self.resized(found, "u64"), offset, None

    def halves(self, value: Register) -> list[Register]:
        """The low and high 16 bits. Bits above a 16-bit value are never looked at."""
        return [value, self.compute("shr_u32", "u32", value, self.constant(16))]
