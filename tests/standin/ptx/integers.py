"""Lowers moves and integer, bit and predicate instructions."""

from __future__ import annotations

from .builder import Builder, Op, elements, lowers, storage, unsigned
from .machine import Register
from .parser import Unsupported, bits

_MODULAR = {"add", "sub", "neg", "and", "or", "xor", "not", "shl"}


def numeric(type: str) -> str:
    """Untyped bits compute as unsigned."""
    return "u" + type[1:] if type[0] == "b" and type[1] != "f" else type


def clamped(b: Builder, value: Register, signed: bool, type: str) -> Register:
    """A 64-bit value limited to the range of an integer type."""
    magnitude = bits(type) - (type[0] == "s")
    if signed:
        lowest = -(1 << magnitude) if type[0] == "s" else 0
        value = b.compute("max_s64", "s64", value, b.constant(lowest, "s64"))
    if signed and magnitude == 64:
        return value
    highest = b.constant((1 << magnitude) - 1, "u64")
    return b.compute("min_s64" if signed else "min_u64", "u64", value, highest)


def arithmetic(b: Builder, op: Op, type: str) -> None:
    """The integer forms of the instructions that floats have too."""
    type = numeric(type)
    if op.name in ("mul", "mad", "madc"):
        return _multiply(b, op, type)
    sources = [b.read(each, type) for each in op.operands[1:]]
    if op.name in ("addc", "subc") or (op.name in ("add", "sub") and "cc" in op.modifiers):
        result = _with_carry(b, op, op.name[:3], type, *sources)
    elif op.name in ("add", "sub") and type == "s32" and op.take("sat"):
        wide = [b.compute("extend_s32", "s64", each) for each in sources]
        total = b.compute(f"{op.name}_u64", "s64", *wide)
        result = b.resized(clamped(b, total, True, type), type)
    else:
        handler = f"{op.name}_{unsigned(type) if op.name in _MODULAR else type}"
        result = b.compute(handler, type, *sources)
    b.write(op.operands[0], type, result)


def _multiply(b: Builder, op: Op, type: str) -> None:
    part = op.need("lo", "hi", "wide")
    factors = [b.read(each, type) for each in op.operands[1:3]]
    out = f"{type[0]}{2 * bits(type)}" if part == "wide" else type
    addend = [b.read(each, out) for each in op.operands[3:]]
    carries = op.name == "madc" or "cc" in op.modifiers
    if part == "lo" and not carries:
        result = b.compute(f"{op.name}_{unsigned(type)}", out, *factors, *addend)
    else:
        handler = f"mul_{unsigned(type)}" if part == "lo" else f"mul{part}_{type}"
        result = b.compute(handler, out, *factors)
        if carries:
            result = _with_carry(b, op, "add", out, result, *addend)
        elif addend:
            result = b.compute(f"add_{unsigned(out)}", out, result, *addend)
    b.write(op.operands[0], out, result)


def _with_carry(b: Builder, op: Op, name: str, type: str, x: Register, y: Register) -> Register:
    carry_in = b.carry if op.name.endswith("c") else b.constant(0)
    carry_out = b.carry if op.take("cc") else Register(32)
    return b.compute(f"{name}c_{unsigned(type)}", type, x, y, carry_in, carry_out)


@lowers("and or xor not rem addc subc madc brev sad")
def _integer_only(b: Builder, op: Op) -> None:
    arithmetic(b, op, op.type())


@lowers("shl shr bfe bfi")
def _shift_or_field(b: Builder, op: Op) -> None:
    type = numeric(op.type())
    first_count = 3 if op.name == "bfi" else 2
    values = [b.read(each, type) for each in op.operands[1:first_count]]
    counts = [b.read(each, "u32") for each in op.operands[first_count:]]
    handler = f"{op.name}_{unsigned(type) if op.name == 'shl' else type}"
    b.write(op.operands[0], type, b.compute(handler, type, *values, *counts))


@lowers("popc clz bfind")
def _count_bits(b: Builder, op: Op) -> None:
    type, as_shift = numeric(op.type()), op.name == "bfind" and bool(op.take("shiftamt"))
    result = b.compute(f"{op.name}_{type}", "u32", b.read(op.operands[1], type), mode=as_shift)
    b.write(op.operands[0], "u32", result)


@lowers("prmt lop3 shf")
def _combine_words(b: Builder, op: Op) -> None:
    op.need("b32")
    name, clamps = op.name, False
    if name == "shf":
        name, clamps = f"shf_{op.need('l', 'r')}", op.need("wrap", "clamp") == "clamp"
    sources = [b.read(each, "u32") for each in op.operands[1:]]
    b.write(op.operands[0], "u32", b.compute(f"{name}_u32", "u32", *sources, mode=clamps))


@lowers("bmsk szext")
def _mask_or_extend(b: Builder, op: Op) -> None:
    type, clamps = numeric(op.type()), op.need("wrap", "clamp") == "clamp"
    sources = [b.read(each, type) for each in op.operands[1:]]
    b.write(op.operands[0], type, b.compute(f"{op.name}_{type}", type, *sources, mode=clamps))


@lowers("mul24 mad24")
def _multiply_24_bits(b: Builder, op: Op) -> None:
    type, shift = op.type(), 16 if op.need("lo", "hi") == "hi" else 0
    sources = [b.read(each, type) for each in [*op.operands[1:], "0"][:3]]
    b.write(op.operands[0], type, b.compute(f"mad24_{type}", type, *sources, mode=shift))


@lowers("dp4a dp2a")
def _dot_product(b: Builder, op: Op) -> None:
    first_byte = 2 if op.name == "dp2a" and op.need("lo", "hi") == "hi" else 0
    left, right = (op.need("s32", "u32") == "s32" for _ in range(2))
    sources = [b.read(each, "u32") for each in op.operands[1:]]
    result = b.compute(f"{op.name}_u32", "u32", *sources, mode=left | right << 1 | first_byte << 2)
    b.write(op.operands[0], "u32", result)


@lowers("selp")
def _select(b: Builder, op: Op) -> None:
    type = op.type()
    result, yes, no, condition = op.operands
    sources = b.read(yes, type), b.read(no, type), b.read(condition, "pred")
    b.write(result, type, b.compute(f"select_{unsigned(type)}", type, *sources))


@lowers("mov")
def _move(b: Builder, op: Op) -> None:
    type = op.type()
    targets, sources = map(elements, op.operands)
    if len(targets) > 1 and len(sources) > 1:
        raise Unsupported("a move between vectors")
    if len(targets) == 1:
        return b.write(targets[0], type, _packed(b, sources, type))
    whole, size = b.read(sources[0], type), bits(type) // len(targets)
    for i, target in enumerate(targets):
        part = b.compute(f"shr_u{storage(type)}", type, whole, b.constant(i * size))
        b.write(target, f"b{size}", b.resized(part, f"b{size}"))


def _packed(b: Builder, parts: list[str], type: str) -> Register:
    if len(parts) == 1:
        return b.read(parts[0], type)
    middle, half = len(parts) // 2, f"b{bits(type) // 2}"
    low, high = _packed(b, parts[:middle], half), _packed(b, parts[middle:], half)
    if half == "b8":
        return b.compute("prmt_u32", type, low, high, b.constant(0x40))
    return b.compute("pack_halves_u32" if half == "b16" else "pack_words", type, low, high)
