"""What the machine executes. The numbers here mirror `native/machine.h`."""

from __future__ import annotations

import struct
from dataclasses import dataclass, field
from enum import IntEnum

Flow = IntEnum("Flow", "PLAIN BRANCH EXIT BARRIER COLLECTIVE WHOLE_WARP", start=0)
Space = IntEnum("Space", "GENERIC GLOBAL SHARED LOCAL CONST PARAM", start=0)
WINDOWS = {"shared": 0x7E << 56, "local": 0x7F << 56, "global": 0, "const": 0}

GRID_BARRIER = -1  # as the number of a barrier
OPERANDS = 14
INSTRUCTION = struct.Struct(f"PqIIIH6B{OPERANDS}I4x")


@dataclass(eq=False, slots=True)
class Register:
    """A register of 1, 32 or 64 bits per lane, or a constant, which has a `value`."""

    bits: int
    value: int | None = None
    slot: int | None = None


MEMBERS = Register(32, slot=0)
STAGE_A = {32: Register(32, slot=128), 64: Register(64, slot=128)}
STAGE_B = Register(32, slot=384)
STAGE_C = Register(32, slot=512)
STAGE_RESULT = Register(32, slot=640)
STAGE_FLAG = Register(1, slot=768)
FIRST_FREE_SLOT = 896


@dataclass(eq=False, slots=True)
class Target:
    """A place that a branch can go to."""


@dataclass(slots=True)
class Step:
    """One machine instruction. A PTX instruction becomes one or more."""

    handler: str  # names the C function op_<handler>
    operands: list[Register]
    text: str = ""
    opcode: str = ""  # set on the first step of each PTX instruction, for the counters
    guard: Register | None = None
    negated: bool = False
    flow: Flow = Flow.PLAIN
    target: Target | None = None
    mode: int = 0
    offset: int = 0
    space: Space = Space.GENERIC
    element_bytes: int = 0
    elements: int = 0
    signed: bool = False
    volatile: bool = False


@dataclass
class Kernel:
    """A translated kernel. Parameters and arrays are (start, size) pairs."""

    name: str
    steps: list[Step] = field(default_factory=list)
    constants: list[Register] = field(default_factory=list)
    register_bytes: int = 0
    parameters: list[tuple[int, int]] = field(default_factory=list)
    shared: list[tuple[int, int]] = field(default_factory=list)
    local: list[tuple[int, int]] = field(default_factory=list)
    dynamic_shared_start: int = 0
    max_threads: int = 1024
    required_block: tuple[int, ...] = (0, 0, 0)
