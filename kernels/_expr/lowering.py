"""Running a program inside a kernel: what each conversion and each operation emits.

Half-precision values are float32 in registers, and uint16 bits where they enter and leave.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import TypingError
from numba.core import types
from numba.extending import intrinsic

from .._codegen import Value, bitcast, cast, each_lane, fma, loop, maximum, minimum, on_cuda, where
from .._codegen.internals import Signature, TargetContext, Typed, TypingContext, cgutils, from_dtype
from .._codegen.staging import VectorType
from .._codegen.values import (
    as_value,
    builder,
    emitting,
    llvm_type,
    narrow,
    narrow_bfloat,
    spread,
    widen,
    widen_bfloat,
)
from .functions import function
from .graph import ARITY, COMPARISONS, HALVES, is_float
from .program import Instruction, Program, ProgramType


def register_dtype(name: str) -> np.dtype:
    """The dtype in which a value is computed."""
    return np.dtype(np.float32 if name in HALVES else name)


def boundary_dtype(name: str) -> np.dtype:
    """The dtype in which a value enters and leaves a program."""
    return np.dtype(np.uint16 if name in HALVES else name)


def _ptx_convert(instruction: str, constraints: str, value: Value, dtype: type) -> Value:
    def convert(lane: Value) -> list[Value]:
        signature = ir.FunctionType(llvm_type(np.dtype(dtype)), [lane.ir.type])
        result = builder().asm(signature, f"{instruction} $0, $1;", constraints, [lane.ir], False)
        return [Value(result, dtype)]

    return each_lane(convert, value)[0]


def decode(value: Value, name: str) -> Value:
    """From the boundary to a register."""
    if name == "bfloat16":
        return widen_bfloat(value)
    if name == "float16" and on_cuda():
        return _ptx_convert("cvt.f32.f16", "=f,h", value, np.float32)
    return widen(value) if name == "float16" else value


def encode(value: Value, name: str) -> Value:
    """From a register to the boundary, rounding to nearest even."""
    if name == "bfloat16":
        return narrow_bfloat(value)
    if name == "float16" and on_cuda():
        return _ptx_convert("cvt.rn.f16.f32", "=h,f", value, np.uint16)
    return narrow(value) if name == "float16" else value


def convert(value: Value, name: str) -> Value:
    """`astype`, short of the final rounding to a half-precision type."""
    if value.dtype == np.float64 and name == "float16":
        return _round_to_odd(value)
    if value.dtype.kind == "f" and not is_float(name) and name not in ("bool", "int32", "uint64"):
        # As in C, so that -1.0 wraps to 255 and does not saturate.
        value = cast(value, np.int32 if np.dtype(name).itemsize < 4 else np.int64)
    return cast(value, register_dtype(name))


def _round_to_odd(value: Value) -> Value:
    """The float32 that rounds to the same float16 as a float64 does: it never lands on a tie."""
    single = cast(value, np.float32)
    back = cast(single, np.float64)
    overshot = function("fabs", back) > function("fabs", value)
    word = bitcast(single, np.uint32) - cast(overshot, np.uint32)
    return bitcast(word | cast(back != value, np.uint32), np.float32)


def _negative(x: Value) -> Value:
    return -0.0 - x if x.dtype.kind == "f" else 0 - x  # NVVM has no fneg


def _absolute(x: Value) -> Value:
    if x.dtype.kind == "f":
        return function("fabs", x)
    return abs(x) if x.dtype.kind == "i" else x


def _sign(x: Value) -> Value:
    unit = cast(x > 0, x.dtype) - cast(x < 0, x.dtype)
    return where(x != x, x, unit)


def _compare(name: str, a: Value, b: Value) -> Value:
    names = dict(zip(COMPARISONS, ("lt", "le", "gt", "ge", "eq", "ne"), strict=True))
    compare = getattr(operator, names[name])
    if a.dtype == b.dtype:
        return compare(a, b)
    # int64 against uint64: a negative number is below all the others.
    negative, answer = (a < 0, compare(-1, 0)) if a.dtype.kind == "i" else (b < 0, compare(0, -1))
    unsigned = compare(cast(a, np.uint64), cast(b, np.uint64))
    return negative | unsigned if answer else ~negative & unsigned


def _truncated(a: Value, b: Value) -> tuple[Value, Value]:
    """C's quotient and remainder of integers, with NumPy's answers where C's would trap."""
    minus_one = (b == -1) if b.dtype.kind == "i" else (b != b)
    divisor = where((b == 0) | minus_one, 1, b)
    return where(b == 0, 0, where(minus_one, 0 - a, a // divisor)), a % divisor


def _fmod(a: Value, b: Value) -> Value:
    return function("fmod", a, b) if a.dtype.kind == "f" else _truncated(a, b)[1]


def _floored(a: Value, b: Value) -> tuple[Value, Value]:
    """`np.divmod`."""
    rest = _fmod(a, b)
    steps_down = (rest != 0) & ((rest < 0) ^ (b < 0))
    remainder = where(steps_down, rest + b, rest)
    if a.dtype.kind != "f":
        return _truncated(a, b)[0] - cast(steps_down, a.dtype), remainder
    near = (a - rest) / b - cast(steps_down, a.dtype)
    whole = function("floor", near)
    whole = where(near - whole > 0.5, whole + 1.0, whole)
    quotient = where(b == 0, a / b, where(near == 0, function("copysign", near, a / b), whole))
    return quotient, where(rest == 0, function("copysign", rest, b), remainder)


def _power(base: Value, exponent: Value) -> Value:
    if base.dtype.kind == "f":
        return function("pow", base, exponent)

    def square(_: Value, state: list[Value]) -> list[Value]:
        result, factor, bits = state
        return [where((bits & 1) != 0, result * factor, result), factor * factor, bits >> 1]

    return loop(0, 8 * base.dtype.itemsize, square, [base * 0 + 1, base, exponent])[0]


def _shift(shift: Callable[[Any, Any], Value], a: Value, count: Value) -> Value:
    """Shifting by the width or more, or by a negative count, moves every bit out."""
    width = 8 * a.dtype.itemsize
    within = cast(count, f"u{a.dtype.itemsize}") < width
    return where(within, shift(a, count & (width - 1)), shift(shift(a, width - 1), 1))


def _of_floats(name: str, otherwise: Callable[[Value], Value]) -> Callable[[Value], Value]:
    return lambda x: function(name, x) if x.dtype.kind == "f" else otherwise(x)


def _logical(combine: Callable[[Value, Value], Value]) -> Callable[[Value, Value], Value]:
    return lambda a, b: combine(cast(a, bool), cast(b, bool))


def _is_infinite(x: Value) -> Value:
    return _absolute(x) == math.inf if x.dtype.kind == "f" else x != x


def _c_name(name: str) -> str:
    return "a" + name.removeprefix("arc") if name.startswith("arc") else name


# What each operation emits. Its arguments have one dtype and one width.
OPERATIONS: dict[str, Callable[..., Value]] = {
    # What is not listed below is the C library's function.
    **{name: partial(function, _c_name(name)) for name in ARITY if name != "cast"},
    **{name: partial(_compare, name) for name in COMPARISONS},
    **{name: _of_floats(name, lambda x: x) for name in ("floor", "ceil", "trunc", "rint")},
    "add": lambda a, b: a | b if a.dtype == bool else a + b,
    "subtract": operator.sub,
    "multiply": lambda a, b: a & b if a.dtype == bool else a * b,
    "divide": operator.truediv,
    "floor_divide": lambda a, b: _floored(a, b)[0],
    "remainder": lambda a, b: _floored(a, b)[1],
    "fmod": _fmod,
    "power": _power,
    "fma": fma,
    "negative": _negative,
    "positive": lambda x: x,
    "absolute": _absolute,
    "sign": _sign,
    "signbit": lambda x: bitcast(x, f"i{x.dtype.itemsize}") < 0,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1.0 / x if x.dtype.kind == "f" else _truncated(x * 0 + 1, x)[0],
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: where(b != b, a, where(a > b, a, b)),
    "fmin": lambda a, b: where(b != b, a, where(a < b, a, b)),
    "isnan": lambda x: x != x,
    "isinf": _is_infinite,
    "isfinite": lambda x: _absolute(x) < math.inf if x.dtype.kind == "f" else x == x,
    "logical_not": lambda x: ~cast(x, bool),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "invert": operator.invert,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "left_shift": partial(_shift, operator.lshift),
    "right_shift": partial(_shift, operator.rshift),
    "where": where,
}


def _compute(step: Instruction, args: list[Value]) -> Value:
    if step.op == "constant":
        number = float(step.detail) if is_float(step.dtype) else int(step.detail)
        return as_value(number, register_dtype(step.dtype))
    if step.op not in ARITY:
        raise TypeError(f"{step.op} works on whole rows: run the program with kernels.reduction")
    lanes = next((arg.lanes for arg in args if arg.lanes), None)
    if step.op == "cast":
        return convert(args[0], step.dtype)
    return OPERATIONS[step.op](*(spread(arg, lanes) for arg in args))


def _run(program: Program, *inputs: Value) -> list[Value]:
    # Each value as later steps see it, and as it would leave the program. LLVM drops the unused.
    leaving = list(inputs)
    values = [decode(*pair) for pair in zip(inputs, program.inputs, strict=True)]
    for step in program.steps:
        result = _compute(step, [values[number] for number in step.args])
        leaving.append(encode(result, step.dtype))
        values.append(decode(leaving[-1], step.dtype))
    return [leaving[number] for number in program.outputs]


def evaluate(program: Program, inputs: Sequence[Value]) -> list[Value]:
    """In a staged function: the outputs of a program, as wide as its widest input.

    Half-precision values enter and leave as uint16 bits. Surplus inputs are ignored.
    """
    inputs = inputs[: len(program.inputs)]
    expected = [boundary_dtype(name) for name in program.inputs]
    if [value.dtype for value in inputs] != expected:
        raise TypeError(f"the program takes {program.inputs}, not {list(inputs)}")
    if on_cuda():
        # A GPU thread has no vector arithmetic, and LLVM shares what the lanes have in common.
        return list(each_lane(partial(_run, program), *inputs))
    lanes = next((value.lanes for value in inputs if value.lanes), None)
    return [spread(value, lanes) for value in _run(program, *inputs)]


def emit(
    context: TargetContext, builder: ir.IRBuilder, program: Program, inputs: Sequence[ir.Value]
) -> list[ir.Value]:
    """`evaluate`, for an intrinsic: LLVM scalars or vectors in and out. bool is i1."""
    with emitting(builder):
        values = [
            Value(value, boundary_dtype(name), getattr(value.type, "count", None))
            for value, name in zip(inputs, program.inputs, strict=False)
        ]
        return [value.ir for value in evaluate(program, values)]


def _leaves(kind: types.Type) -> Iterator[types.Type]:
    if isinstance(kind, types.BaseTuple):
        for member in kind:
            yield from _leaves(member)
    else:
        yield types.unliteral(kind)


def _unpacked(builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> Iterator[ir.Value]:
    if isinstance(kind, types.BaseTuple):
        for pair in zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True):
            yield from _unpacked(builder, *pair)
    else:
        yield value


def _holds(kind: types.Type, name: str) -> bool:
    given = kind.element.name if isinstance(kind, VectorType) else kind.name
    return given == name or (name in HALVES and given in ("uint16", f"__nv_{name}"))


@intrinsic
def apply(typing_context: TypingContext, program: types.Type, *arguments: types.Type) -> Typed:
    """In a CPU or CUDA kernel: a program's output, or the tuple of its outputs.

    Arguments are scalars or SIMD vectors, of the dtypes of `program.inputs`; scalars broadcast.
    Tuples are flattened, and surplus arguments are ignored. float16 and bfloat16 enter as uint16
    bits or as CUDA's own scalars, and leave as uint16 bits.
    """
    if not isinstance(program, ProgramType):
        raise TypingError(f"apply() takes a Program known at compile time, not {program}")
    code = program.program
    packed = types.StarArgTuple.from_types(arguments)
    given = list(_leaves(packed))[: len(code.inputs)]
    if len(given) < len(code.inputs) or not all(map(_holds, given, code.inputs)):
        raise TypingError(f"the program takes {code.inputs}, not {tuple(given)}")
    lanes = next((kind.lanes for kind in given if isinstance(kind, VectorType)), None)
    dtypes = map(boundary_dtype, code.output_dtypes)
    kinds = [VectorType(dtype, lanes) if lanes else from_dtype(dtype) for dtype in dtypes]
    result = kinds[0] if len(kinds) == 1 else types.Tuple(kinds)

    def lower(
        context: TargetContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        outputs = emit(context, builder, code, list(_unpacked(builder, packed, values[1])))
        return outputs[0] if len(outputs) == 1 else context.make_tuple(builder, result, outputs)

    return result(program, packed), lower
