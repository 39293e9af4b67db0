"""Lowers floating-point arithmetic, comparisons and conversions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from . import integers
from .builder import Builder, Op, lowers
from .machine import Register
from .parser import Unsupported, bits, literal

_ROUNDINGS = {"rn": 0, "rz": 1, "rm": 2, "rp": 3, "rna": 4}
_SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126, "f32": 2.0**-126, "f64": 2.0**-1022}
_LARGEST = {"f16": 65504.0, "bf16": 255 * 2.0**120, "tf32": 2047 * 2.0**117}
_ONE = {"f32": 0x3F800000, "f16": 0x3C00, "bf16": 0x3F80}

# The bits are: less, equal, greater, unordered.
_ORDERED = {"lt": 1, "eq": 2, "le": 3, "gt": 4, "ne": 5, "ge": 6}
_OUTCOMES = _ORDERED | {f"{name}u": mode | 8 for name, mode in _ORDERED.items()}
_OUTCOMES |= {"lo": 1, "ls": 3, "hi": 4, "hs": 6, "num": 7, "nan": 8}
# The bits are: NaN, infinite, subnormal, normal or zero.
_CLASSES = {"notanumber": 1, "infinite": 2, "subnormal": 4, "normal": 8, "finite": 12, "number": 14}


def _is_float(type: str) -> bool:
    return "f" in type


def _is_narrow(type: str) -> bool:
    return "f16" in type


def _number(b: Builder, value: float, type: str) -> Register:
    return b.constant(literal(repr(value), type), type)


def _flushed(b: Builder, value: Register, type: str) -> Register:
    """Zero for what is subnormal in `type`."""
    held_as = f"f{value.bits}"
    limit = _number(b, _SMALLEST_NORMAL[type.removesuffix("x2")], held_as)
    return b.compute(f"flush_{held_as}", held_as, value, limit)


def _values(b: Builder, operand: str, type: str, ftz: bool) -> list[Register]:
    """An operand's one or two values, with 16-bit floats widened to f64."""
    values = [b.read(operand, type)]
    if type.endswith("x2"):
        values = b.halves(values[0])
    if _is_narrow(type):
        values = [b.compute(f"f64_from_{type.removesuffix('x2')}", "f64", each) for each in values]
    return [_flushed(b, each, type) for each in values] if ftz else values


def _joined(b: Builder, parts: list[Register]) -> Register:
    return b.compute("pack_halves_u32", "u32", *parts) if len(parts) == 2 else parts[0]


@contextmanager
def _rounding(b: Builder, mode: int) -> Iterator[None]:
    if mode:
        b.emit("set_rounding", mode=mode)
    yield
    if mode:
        b.emit("set_rounding", mode=0)


def _limited(b: Builder, value: Register, limit: str | None) -> Register:
    held_as = f"f{value.bits}"
    if not limit:
        return value
    return b.compute(f"{'saturate' if limit == 'sat' else limit}_{held_as}", held_as, value)


@lowers("add sub mul mad div min max abs neg")
def _arithmetic(b: Builder, op: Op) -> None:
    type = op.type()
    (_float_arithmetic if _is_float(type) else integers.arithmetic)(b, op, type)


@lowers("fma rcp sqrt rsqrt ex2 lg2 sin cos tanh copysign")
def _float_only(b: Builder, op: Op) -> None:
    _float_arithmetic(b, op, op.type())


def _float_arithmetic(b: Builder, op: Op, type: str) -> None:
    ftz, limit = bool(op.take("ftz")), op.take("sat", "relu")
    narrow, extreme = _is_narrow(type), op.name in ("min", "max")
    held_as = "f64" if narrow else type
    rounding = _ROUNDINGS[(op.take("rn") if narrow else op.take("rn", "rz", "rm", "rp")) or "rn"]
    keeps_nan = extreme and bool(op.take("NaN"))
    name = "fma" if op.name == "mad" else op.name
    if (accuracy := op.take("approx", "full")) and type == "f32":
        name = f"{name}_{accuracy}"
    elif accuracy and ftz and type == "f64":
        name = f"{name}_coarse"
    if narrow and name == "fma":
        name = "fma_narrow"

    results = []
    for sources in zip(*(_values(b, each, type, ftz) for each in op.operands[1:]), strict=True):
        with _rounding(b, rounding):
            value = b.compute(f"{name}_{held_as}", held_as, *sources, mode=keeps_nan)
        if extreme and len(sources) == 3:
            value = b.compute(f"{name}_{held_as}", held_as, value, sources[2], mode=keeps_nan)
        value = _limited(b, _flushed(b, value, type) if ftz else value, limit)
        if narrow:
            value = b.compute(f"{type.removesuffix('x2')}_from_f64", "u32", value)
        results.append(value)
    b.write(op.operands[0], type, _joined(b, results))


@lowers("testp")
def _classify(b: Builder, op: Op) -> None:
    mode, type = _CLASSES[op.need(*_CLASSES)], op.type()
    result = b.compute(f"classify_{type}", "pred", b.read(op.operands[1], type), mode=mode)
    b.write(op.operands[0], "pred", result)


def _compare(b: Builder, op: Op, type: str, with_opposite: bool) -> list[Register]:
    mode, ftz = _OUTCOMES[op.need(*_OUTCOMES)], bool(op.take("ftz"))
    handler = f"compare_{'f64' if _is_narrow(type) else integers.numeric(type)}"
    pairs = zip(*(_values(b, each, type, ftz) for each in op.operands[1:3]), strict=True)
    outcomes = [b.compute(handler, "pred", *pair, mode=mode) for pair in pairs]
    if with_opposite and len(outcomes) == 1:
        outcomes.append(b.compute("not_pred", "pred", outcomes[0]))
    if combine := op.take("and", "or", "xor"):
        other = b.read(op.operands[3], "pred")
        outcomes = [b.compute(f"{combine}_pred", "pred", each, other) for each in outcomes]
    return outcomes


@lowers("setp")
def _set_predicate(b: Builder, op: Op) -> None:
    targets = op.operands[0].split("|")
    outcomes = _compare(b, op, op.type(), with_opposite=len(targets) == 2)
    for target, outcome in zip(targets, outcomes, strict=True):
        b.write(target, "pred", outcome)


@lowers("set")
def _set_value(b: Builder, op: Op) -> None:
    out, type = op.type(), op.type()
    true, false = b.constant(_ONE.get(out.removesuffix("x2"), -1)), b.constant(0)
    outcomes = _compare(b, op, type, with_opposite=False)
    values = [b.compute("select_u32", "u32", true, false, each) for each in outcomes]
    b.write(op.operands[0], out, _joined(b, values))


@lowers("cvt")
def _convert(b: Builder, op: Op) -> None:
    out, type = op.type(), op.type()
    if _is_float(type):
        convert = _float_to_float if _is_float(out) else _float_to_integer
    else:
        convert = _integer_to_float if _is_float(out) else _integer_to_integer
    b.write(op.operands[0], out, convert(b, op, integers.numeric(out), integers.numeric(type)))


def _extended(b: Builder, operand: str, type: str) -> Register:
    value = b.read(operand, type)
    return value if bits(type) == 64 else b.compute(f"extend_{type}", "s64", value)


def _truncated(b: Builder, value: Register, type: str) -> Register:
    return value if bits(type) == 64 else b.compute(f"truncate_{type}", type, value)


def _integer_to_integer(b: Builder, op: Op, out: str, type: str) -> Register:
    value = _extended(b, op.operands[1], type)
    if op.take("sat"):
        value = integers.clamped(b, value, type[0] == "s", out)
    return _truncated(b, value, out)


def _integer_to_float(b: Builder, op: Op, out: str, type: str) -> Register:
    value, mode = _extended(b, op.operands[1], type), _ROUNDINGS[op.need("rn", "rz", "rm", "rp")]
    if _is_narrow(out):
        value = b.compute(f"odd_f64_from_{type[0]}64", "f64", value)
        return b.compute(f"{out}_from_f64", "u32", value, mode=mode)
    with _rounding(b, mode):
        return b.compute(f"{out}_from_{type[0]}64", out, value)


def _as_f64(b: Builder, op: Op, type: str, ftz: bool) -> list[Register]:
    """The sources, low half first, rounded to whole numbers if the instruction says so."""
    values = [_values(b, each, type, ftz and type == "f32") for each in reversed(op.operands[1:])]
    if any(len(each) > 1 for each in values):
        raise Unsupported(f"conversion from .{type}")
    wide = [b.compute("f64_from_f32", "f64", x) if type == "f32" else x for (x,) in values]
    if whole := op.take("rni", "rzi", "rmi", "rpi"):
        mode = _ROUNDINGS[whole[:2]]
        wide = [b.compute("integral_f64", "f64", each, mode=mode) for each in wide]
    return wide


def _float_to_integer(b: Builder, op: Op, out: str, type: str) -> Register:
    op.take("sat")  # these always saturate
    (value,) = _as_f64(b, op, type, bool(op.take("ftz")))
    for_nan = 1 << (bits(out) - 1) if type == "f64" or bits(out) == 64 else 0
    for_nan = b.constant(-for_nan if out[0] == "s" else for_nan, "u64")
    value = b.compute(f"{out[0]}64_from_f64", "s64", value, for_nan)
    if bits(out) < 64:
        value = integers.clamped(b, value, out[0] == "s", out)
    return _truncated(b, value, out)


def _float_to_float(b: Builder, op: Op, out: str, type: str) -> Register:
    ftz, limit, finite = bool(op.take("ftz")), op.take("sat", "relu"), op.take("satfinite")
    mode, scalar = _ROUNDINGS[op.take(*_ROUNDINGS) or "rn"], out.removesuffix("x2")
    results = []
    for value in _as_f64(b, op, type, ftz):
        value = _limited(b, value, limit)
        if finite:
            bounds = [_number(b, sign * _LARGEST[scalar], "f64") for sign in (-1, 1)]
            value = b.compute("clamp_f64", "f64", value, *bounds)
        if scalar == "f32":
            with _rounding(b, mode):
                value = b.compute("f32_from_f64", "f32", value)
            value = _flushed(b, value, "f32") if ftz else value
        elif scalar != "f64":
            value = b.compute(f"{scalar}_from_f64", "u32", value, mode=mode)
        results.append(value)
    return _joined(b, results)
