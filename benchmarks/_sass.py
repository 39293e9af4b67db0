"""The machine code of a kernel: its resources, instructions and loops. Needs no GPU.

sass = compile_kernel(saxpy, (float32, float32[::1], float32[::1]), cc=(9, 0))
sass.registers, sass.spill_bytes, sass.main_loop().share("FFMA")
"""

from __future__ import annotations

import importlib.metadata
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import nbtune  # noqa: F401  (lets numba-cuda compile under NumPy 2.5)

_INSTRUCTION = re.compile(r'\s*/\*([0-9a-f]{4,})\*/\s+(?:@(\S+)\s+)?([\w.]+)(.*?)(\(\*".*)?;')
_LABEL = re.compile(r"(\S+):")
_BRANCH_TARGET = re.compile(r"`\((\S+)\)")
_RESERVED_SHARED_BYTES = 1024  # from sm_90, the system's share is part of the kernel's section


@dataclass(frozen=True)
class Instruction:
    address: int
    guard: str | None
    opcode: str  # with its modifiers, such as "LDG.E.128"
    operands: str
    is_spill: bool

    @property
    def name(self) -> str:
        return self.opcode.partition(".")[0]

    def matches(self, pattern: str) -> bool:
        """`LDG` matches every LDG but no LDGSTS, and `LDG.128` those with that modifier."""
        name, *modifiers = pattern.split(".")
        return name == self.name and set(modifiers) <= set(self.opcode.split("."))


@dataclass(frozen=True)
class Code:
    """A run of instructions. Counts are static: of the listing, not of an execution."""

    instructions: tuple[Instruction, ...] = field(repr=False)

    def __len__(self) -> int:
        return len(self.instructions)

    @property
    def opcodes(self) -> Counter[str]:
        """Counts by name, without modifiers."""
        return Counter(each.name for each in self.instructions)

    def count(self, *patterns: str) -> int:
        return sum(any(map(each.matches, patterns)) for each in self.instructions)

    def share(self, *patterns: str) -> float:
        return self.count(*patterns) / len(self)

    @property
    def float64_instructions(self) -> int:
        arithmetic = self.count("DADD", "DMUL", "DFMA", "DSETP", "DMNMX", "DMMA")
        return arithmetic + self.count("F2F.F64", "F2I.F64", "I2F.F64", "FRND.F64")


@dataclass(frozen=True)
class Loop(Code):
    """From a backward branch's target to the branch. `depth` is 0 for an outermost loop."""

    start: int
    end: int
    depth: int


@dataclass(frozen=True)
class Sass(Code):
    """`stack_bytes` is a thread's local memory: its local arrays and its spills."""

    name: str
    arch: str
    registers: int
    stack_bytes: int
    shared_bytes: int  # static only
    loops: tuple[Loop, ...]
    cubin: bytes = field(repr=False)
    ptx: str | None = field(default=None, repr=False)

    @property
    def spill_bytes(self) -> int:
        """The bytes that the spill stores and loads in the listing move."""
        spills = (
            each for each in self.instructions if each.is_spill and each.name in ("STL", "LDL")
        )
        return sum(map(_access_bytes, spills))

    @property
    def local_accesses(self) -> int:
        return self.count("LDL", "STL")

    def main_loop(self, *patterns: str) -> Loop:
        """The innermost loop with the most matching instructions; with no pattern, the longest."""

        def weight(loop: Loop) -> int:
            return loop.count(*patterns) if patterns else len(loop)

        candidates = [loop for loop in self.loops if weight(loop)]
        innermost = [
            outer
            for outer in candidates
            if not any(outer.start < inner.start and inner.end <= outer.end for inner in candidates)
        ]
        if not innermost:
            raise LookupError(f"the kernel has no loop{f' with {patterns}' if patterns else ''}")
        return max(innermost, key=weight)


def compile_kernel(
    function: Callable[..., Any],
    signature: Any,
    cc: tuple[Any, ...] = (9, 0),
    *,
    max_registers: int | None = None,
    lto: bool = True,
    **options: Any,
) -> Sass:
    """Compile a Python function, or a `@cuda.jit` kernel's, for a compute capability.

    `lto` is on as in `cuda.jit`, and changes the code. `options` go to `cuda.compile`.
    """
    from cuda.core import Linker, LinkerOptions, ObjectCode
    from numba import cuda

    function = getattr(function, "py_func", function)
    output = "ltoir" if lto else "ptx"
    code, _ = cuda.compile(
        function, signature, device=False, cc=cc, abi="numba", output=output, **options
    )
    source = ObjectCode.from_ltoir(code) if lto else ObjectCode.from_ptx(code.encode())

    def link(target: str) -> bytes:
        linker_options = LinkerOptions(
            arch="sm_" + "".join(map(str, cc)),
            max_register_count=max_registers,
            link_time_optimization=lto or None,
            ptx=target == "ptx" or None,
        )
        return bytes(Linker(source, options=linker_options).link(target).code)

    ptx = link("ptx").decode().rstrip("\0") if lto else code
    return replace(from_cubin(link("cubin")), ptx=ptx)


def from_cubin(cubin: bytes, name: str | None = None) -> Sass:
    """Disassemble a cubin. `name` chooses the kernel when it holds several."""
    listing = _disassemble(cubin)
    kernels = re.findall(r'\.other\s+(\S+),@"STO_CUDA_ENTRY', listing)
    if name is None and len(kernels) == 1:
        name = kernels[0]
    if name is None or name not in kernels:
        raise ValueError(f"name one of the cubin's kernels: {', '.join(kernels)}")

    sections = dict(re.findall(r"\.section\s+([^,\s]+)(.*?)(?=\n\s*\.section\s|\Z)", listing, re.S))
    arch = re.findall(r"sm_(\d+)([a-z]?)", listing, re.I)[0]
    shared = sum(map(int, re.findall(r"\.zero\s+(\d+)", sections.get(f".nv.shared.{name}", ""))))
    instructions, labels = _instructions(sections[f".text.{name}"])
    return Sass(
        instructions=instructions,
        name=name,
        arch=f"sm_{''.join(arch)}",
        registers=_attribute(sections[".nv.info"], "REGCOUNT", name),
        stack_bytes=_attribute(sections[".nv.info"], "MIN_STACK_SIZE", name),
        shared_bytes=max(shared - _RESERVED_SHARED_BYTES, 0) if int(arch[0]) >= 90 else shared,
        loops=_loops(instructions, labels),
        cubin=cubin,
    )


def _nvdisasm() -> str:
    """The wheel's, which matches the wheels that compile, before a toolkit's."""
    try:
        files = importlib.metadata.files("nvidia-cuda-nvdisasm") or []
    except importlib.metadata.PackageNotFoundError:
        files = []
    found = next((str(each.locate()) for each in files if each.stem == "nvdisasm"), None)
    if found := found or shutil.which("nvdisasm"):
        return found
    raise FileNotFoundError("nvdisasm is missing: pip install nvidia-cuda-nvdisasm")


def _disassemble(cubin: bytes) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        done = subprocess.run([_nvdisasm(), file.name], capture_output=True, text=True)
    if done.returncode:
        raise ValueError(f"cannot disassemble the cubin: {done.stderr.strip()}")
    return done.stdout


def _attribute(info: str, attribute: str, kernel: str) -> int:
    for entry in info.split("nvinfo : EIATTR_"):
        if entry.split()[0] == attribute and f"index@({kernel})" in entry:
            return int(re.findall(r"\.word\s+(0x\w+)", entry)[0], 16)
    raise ValueError(f"the cubin gives no {attribute} for {kernel}")


def _instructions(text: str) -> tuple[tuple[Instruction, ...], dict[str, int]]:
    """The instructions without the padding at their end, and each label's address."""
    instructions, labels, pending = [], {}, []
    for line in text.splitlines():
        if label := _LABEL.fullmatch(line):
            pending.append(label[1])
        elif match := _INSTRUCTION.match(line):
            address, is_spill = int(match[1], 16), "SpillRefill" in (match[5] or "")
            instructions.append(
                Instruction(address, match[2], match[3], match[4].strip(), is_spill)
            )
            labels.update(dict.fromkeys(pending, address))
            pending.clear()
    while (last := instructions[-1]).name == "NOP" or _target(last, labels) == last.address:
        instructions.pop()
    return tuple(instructions), labels


def _target(instruction: Instruction, labels: dict[str, int]) -> int | None:
    match = _BRANCH_TARGET.search(instruction.operands) if instruction.name == "BRA" else None
    return labels.get(match[1]) if match else None


def _loops(instructions: tuple[Instruction, ...], labels: dict[str, int]) -> tuple[Loop, ...]:
    """A backward branch from out-of-line code, past the end of the main path, is not a loop."""
    ends = {}
    for each in instructions:
        start = _target(each, labels)
        if (
            start is not None
            and start <= each.address
            and _reaches(instructions, labels, start, each)
        ):
            ends[start] = each.address
    return tuple(
        Loop(
            instructions=tuple(each for each in instructions if start <= each.address <= end),
            start=start,
            end=end,
            depth=sum(other < start and end <= ends[other] for other in ends),
        )
        for start, end in sorted(ends.items())
    )


def _reaches(
    instructions: tuple[Instruction, ...], labels: dict[str, int], start: int, branch: Instruction
) -> bool:
    """Whether control can flow forwards from `start` to `branch`."""
    reached, flows = {start}, False
    for each in instructions:
        if not (flows or each.address in reached):
            continue
        if each is branch:
            return True
        if (target := _target(each, labels)) is not None:
            reached.add(target)
        conditional = each.guard or "," in each.operands
        flows = each.name not in ("BRA", "EXIT", "RET") or bool(conditional)
    return False


def _access_bytes(instruction: Instruction) -> int:
    width = re.search(r"\.[US]?(8|16|64|128)\b", instruction.opcode)
    return int(width[1]) // 8 if width else 4
