"""Tensor cores: fragments from shared memory (``ldmatrix``) and their product (``mma.sync``)."""

from typing import Any

from numba.core.errors import TypingError
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from ._llvm import (
    F32,
    I32,
    Builder,
    Context,
    Type,
    Typed,
    Value,
    constant,
    from_ampere,
    optional,
    ptx,
)
from ._memory import Pointer, element_type, read, require_pointer, shared_address, write

_INSTRUCTIONS = {
    types.float16: ("m16n8k16", "f16"),
    types.bfloat16: ("m16n8k16", "bf16"),
    types.float32: ("m16n8k8", "tf32"),
}


def _operands(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


@intrinsic
def load_matrices(typingctx: Context, row: Type, count: Type, transpose: Type = None) -> Typed:
    """Loads 1, 2 or 4 matrices of 8 rows by 16 bytes from shared memory, as a tuple of uint32.

    The whole warp calls it. Lane ``8 * i + r`` passes the 16-byte-aligned address of row `r` of
    matrix `i`. Lane ``4 * r + c`` receives word `c` of row `r` of each matrix. `transpose` first
    transposes each as 8 by 8 16-bit elements.
    """
    require_pointer(row, "load_matrices")
    matrices = constant(count, "load_matrices()'s count")
    if matrices not in (1, 2, 4):
        raise TypingError(f"load_matrices() loads 1, 2 or 4 matrices, not {matrices}")
    flip = ".trans" if transpose is not None and constant(transpose, "transpose") else ""
    result = types.UniTuple(types.uint32, matrices)

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        text = f"ldmatrix.sync.aligned.m8n8.x{matrices}{flip}.shared.b16"
        text += f" {_operands(0, matrices)}, [${matrices}];"
        words = ptx(
            builder, text, [I32] * matrices, [shared_address(builder, args[0])], memory=True
        )
        return context.make_tuple(builder, result, words)

    return result(row, count, optional(transpose)), codegen


@intrinsic
def round_to_tf32(typingctx: Context, value: Type) -> Typed:
    """A float32, or a uint32 holding its bits, rounded to TF32 as a uint32 for `mma` (sm_80).

    Without this the tensor cores truncate, which biases long sums towards zero.
    """
    if value not in (types.float32, types.uint32):
        raise TypingError(f"round_to_tf32() takes a float32 or a uint32, not {value}")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        return ptx(builder, "cvt.rna.tf32.f32 $0, $1;", [I32], [builder.bitcast(args[0], F32)])[0]

    return types.uint32(value), codegen


def _multiply(
    builder: Builder, shape: str, kind: str, a: list[Value], b: list[Value], c: list[Value]
) -> list[Value]:
    groups = [(0, 4), (4, len(a)), (4 + len(a), len(b)), (4 + len(a) + len(b), 4)]
    text = f"mma.sync.aligned.{shape}.row.col.f32.{kind}.{kind}.f32 "
    text += ", ".join(_operands(*group) for group in groups) + ";"
    return ptx(builder, text, [F32] * 4, [*a, *b, *c], volatile=True)


@intrinsic
def mma(typingctx: Context, c: Type, a: Type, b: Type, dtype: Type) -> Typed:
    """Adds the product of a 16-by-k and a k-by-8 fragment to the four float32 `registers` at `c`.

    The whole warp calls it. `a` and `b` are tuples of 4 and 2 uint32. `dtype` (or an array or
    pointer of it) says what they hold: float16 or bfloat16 with k = 16, or float32, read as TF32,
    with k = 8. Only float16 runs before sm_80. With ``r = lane // 4`` and ``w = lane % 4``,
    counting k in 32-bit words:

    - `a` holds (row r, word w), (r + 8, w), (r, w + 4), (r + 8, w + 4);
    - `b` holds words w and w + 4 of column r;
    - `c` holds (r, 2w), (r, 2w + 1), (r + 8, 2w), (r + 8, 2w + 1).
    """
    element = element_type(dtype)
    if element not in _INSTRUCTIONS:
        raise TypingError(f"mma() multiplies float16, bfloat16 or float32, not {element}")
    if c != Pointer(types.float32, in_registers=True):
        raise TypingError(f"mma() accumulates into registers(n, float32), not {c}")
    if (a, b) != (types.UniTuple(types.uint32, 4), types.UniTuple(types.uint32, 2)):
        raise TypingError(f"mma() takes tuples of 4 and 2 uint32, not {a} and {b}")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        left, right = (cgutils.unpack_tuple(builder, fragment) for fragment in args[1:3])

        def accumulate(shape: str, kind: str, x: list[Value], y: list[Value]) -> None:
            sums = _multiply(builder, shape, kind, x, y, read(context, builder, c, args[0], 4))
            write(context, builder, c, args[0], sums)

        if element != types.float16:
            accumulate(*_INSTRUCTIONS[element], left, right)
            return context.get_dummy_value()
        with from_ampere(builder) as (ampere, turing):
            with ampere:
                accumulate(*_INSTRUCTIONS[element], left, right)
            with turing:
                accumulate("m16n8k8", "f16", left[:2], right[:1])
                accumulate("m16n8k8", "f16", left[2:], right[1:])
        return context.get_dummy_value()

    return types.none(c, a, b, dtype), codegen
