"""Running a program inside a kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from llvmlite import ir
from numba import TypingError, types
from numba.extending import intrinsic

from .._codegen import Value
from .._codegen.internals import cgutils, from_dtype
from .._codegen.staging import VectorType
from .._codegen.values import as_value, emitting, spread
from . import casts
from .functions import each_lane, on_cuda
from .operations import OPERATIONS
from .program import Instruction, Program, ProgramType
from .table import ARITY, HALVES, is_float


def _compute(step: Instruction, args: list[Value]) -> Value:
    if step.op == "constant":
        number = float(step.detail) if is_float(step.dtype) else int(step.detail)
        return as_value(number, casts.register_dtype(step.dtype))
    if step.op not in ARITY:
        raise TypeError(f"{step.op} works on whole rows: run the program with kernels.reduction")
    lanes = next((arg.lanes for arg in args if arg.lanes), None)
    if step.op == "cast":
        return casts.convert(args[0], step.dtype)
    return OPERATIONS[step.op](*(spread(arg, lanes) for arg in args))


def _run(program: Program, *inputs: Value) -> list[Value]:
    # Each value as later steps see it, and as it would leave the program. LLVM drops the unused.
    leaving = list(inputs)
    values = [casts.decode(*pair) for pair in zip(inputs, program.inputs, strict=True)]
    for step in program.steps:
        result = _compute(step, [values[number] for number in step.args])
        leaving.append(casts.encode(result, step.dtype))
        values.append(casts.decode(leaving[-1], step.dtype))
    return [leaving[number] for number in program.outputs]


def evaluate(program: Program, inputs: Sequence[Value]) -> list[Value]:
    """In a staged function: the outputs of a program, as wide as its widest input.

    Half-precision values enter and leave as uint16 bits. Surplus inputs are ignored.
    """
    inputs = inputs[: len(program.inputs)]
    expected = [casts.boundary_dtype(name) for name in program.inputs]
    if [value.dtype for value in inputs] != expected:
        raise TypeError(f"the program takes {program.inputs}, not {list(inputs)}")
    if on_cuda():
        # A GPU thread has no vector arithmetic, and LLVM shares what the lanes have in common.
        return list(each_lane(partial(_run, program), *inputs))
    lanes = next((value.lanes for value in inputs if value.lanes), None)
    return [spread(value, lanes) for value in _run(program, *inputs)]


def emit(
    context: Any, builder: ir.IRBuilder, program: Program, inputs: Sequence[ir.Value]
) -> list[ir.Value]:
    """`evaluate`, for an intrinsic: LLVM scalars or vectors in and out. bool is i1."""
    with emitting(builder):
        values = [
            Value(value, casts.boundary_dtype(name), getattr(value.type, "count", None))
            for value, name in zip(inputs, program.inputs, strict=False)
        ]
        return [value.ir for value in evaluate(program, values)]


def _leaves(kind: Any) -> Iterator[Any]:
    if isinstance(kind, types.BaseTuple):
        for member in kind:
            yield from _leaves(member)
    else:
        yield types.unliteral(kind)


def _unpacked(builder: ir.IRBuilder, kind: Any, value: ir.Value) -> Iterator[ir.Value]:
    if isinstance(kind, types.BaseTuple):
        for pair in zip(kind, cgutils.unpack_tuple(builder, value, len(kind)), strict=True):
            yield from _unpacked(builder, *pair)
    else:
        yield value


def _holds(kind: Any, name: str) -> bool:
    given = kind.element.name if isinstance(kind, VectorType) else kind.name
    return given == name or (name in HALVES and given in ("uint16", f"__nv_{name}"))


@intrinsic
def apply(typing_context: Any, program: Any, *arguments: Any) -> Any:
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
    dtypes = map(casts.boundary_dtype, code.output_dtypes)
    kinds = [VectorType(dtype, lanes) if lanes else from_dtype(dtype) for dtype in dtypes]
    result = kinds[0] if len(kinds) == 1 else types.Tuple(kinds)

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        outputs = emit(context, builder, code, list(_unpacked(builder, packed, values[1])))
        return outputs[0] if len(outputs) == 1 else context.make_tuple(builder, result, outputs)

    return result(program, packed), lower
