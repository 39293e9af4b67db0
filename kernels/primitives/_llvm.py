"""What the primitives share: inline PTX, typing rules, and how elements convert and pack.

Every part of numba-cuda's compiler that the library uses and `numba.cuda.extending` does not export
is imported here. Users' checksums cover the bytecode of all that a primitive reaches, with its
names and inner functions' annotations: changing any of it makes their kernels tune again.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import TypingError
from numba.cuda import cgutils, types
from numba.cuda.core.imputils import RefType as RefType
from numba.cuda.core.imputils import iternext_impl as iternext_impl
from numba.cuda.core.imputils import lower_builtin
from numba.cuda.typeconv import Conversion as Conversion
from numba.cuda.typing.templates import AbstractTemplate, infer_global

Type = Any  # a Numba type
Value = Any  # an LLVM value
Context = Any
Builder = Any
# What an intrinsic returns: its signature, and codegen(context, builder, signature, args).
Typed = tuple[Any, Callable[..., Value]]

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32, F64, VOID = ir.FloatType(), ir.DoubleType(), ir.VoidType()

_CONSTRAINTS = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}


def ptx(
    builder: Builder,
    text: str,
    results: Sequence[ir.Type] = (),
    operands: Sequence[Value] = (),
    *,
    volatile: bool = False,
    memory: bool = False,
) -> list[Value]:
    """Emits inline PTX, where ``$0``, ``$1``... are the results and then the operands."""
    constraints = ["=" + _CONSTRAINTS[kind] for kind in results]
    constraints += [_CONSTRAINTS[operand.type] for operand in operands]
    constraints += ["~{memory}"] * memory
    returned = ir.LiteralStructType(results) if len(results) > 1 else (*results, VOID)[0]
    signature = ir.FunctionType(returned, [operand.type for operand in operands])
    call = builder.asm(signature, text, ",".join(constraints), operands, volatile or memory)
    if len(results) > 1:
        return [builder.extract_value(call, i) for i in range(len(results))]
    return [call] * len(results)


@contextmanager
def from_ampere(builder: Builder) -> Iterator[Any]:
    """``builder.if_else`` on "compiling for sm_80 or later". NVVM keeps one branch."""
    module, name = builder.module, "arch_query"
    query = module.globals.get(name)
    if query is None:
        text = cgutils.make_bytearray(b"__CUDA_ARCH\0")
        query = cgutils.add_global_variable(module, text.type, name, 4)
        query.initializer, query.global_constant, query.linkage = text, True, "internal"
    signature = ir.FunctionType(I32, [I8.as_pointer()])
    reflect = cgutils.get_or_insert_function(module, signature, "__nvvm_reflect")
    arch = builder.call(reflect, [builder.addrspacecast(query, I8.as_pointer())])
    with builder.if_else(builder.icmp_unsigned(">=", arch, I32(800))) as branches:
        yield branches


def architecture(builder: Builder) -> Value:
    """What is being compiled for, as 900 for sm_90. NVVM folds branches on it."""
    module, name = builder.module, "arch_query"
    if name not in module.globals:
        text = cgutils.make_bytearray(b"__CUDA_ARCH\0")
        query = cgutils.add_global_variable(module, text.type, name, 4)
        query.initializer, query.global_constant, query.linkage = text, True, "internal"
    signature = ir.FunctionType(I32, [I8.as_pointer()])
    reflect = cgutils.get_or_insert_function(module, signature, "__nvvm_reflect")
    return builder.call(reflect, [builder.addrspacecast(module.globals[name], I8.as_pointer())])


def constant(value: Type, what: str) -> Any:
    """The value of an argument that must be known when compiling."""
    if not isinstance(value, types.Literal):
        raise TypingError(f"{what} must be a literal or a config value, not a run-time {value}")
    return value.literal_value


def optional(value: Type | None) -> Type:
    """The type of an argument that defaults to None."""
    return types.none if value is None else value


def define_operator(
    operator: Callable[..., Any], typer: Callable[..., Any], *operands: type
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Registers the decorated codegen for `operator`; `typer` gives a signature or None.

    Cheaper than ``@overload``, which compiles a function per signature, and tried before Numba's
    own rules because it names the CUDA target.
    """

    def generic(self: Any, args: Sequence[Type], kws: dict[str, Type]) -> Any:
        return typer(*args) if len(args) == len(operands) and not kws else None

    members = {"key": operator, "generic": generic, "metadata": {"target": "cuda"}}
    infer_global(operator, types.Function(type("Operator", (AbstractTemplate,), members)))
    return lower_builtin(operator, *operands)


HALVES = (types.float16, types.bfloat16)


def compute_type(stored: Type) -> Type:
    """float32 for the 16-bit floats, and every other type itself."""
    return types.float32 if stored in HALVES else stored


def itemsize(kind: Type) -> int:
    return 1 if kind == types.boolean else int(kind.bitwidth) // 8


def cast(context: Context, builder: Builder, value: Value, source: Type, target: Type) -> Value:
    """Numba's cast, but 16-bit floats take an instruction or two and link no library."""
    if source == target:
        return value
    if source == types.float16:
        [value], source = ptx(builder, "cvt.f32.f16 $0, $1;", [F32], [value]), types.float32
    elif source == types.bfloat16:
        value = builder.bitcast(builder.shl(builder.zext(value, I32), I32(16)), F32)
        source = types.float32
    if target == types.float16 and source == types.float64:
        return ptx(builder, "cvt.rn.f16.f64 $0, $1;", [I16], [value])[0]
    value = context.cast(builder, value, source, compute_type(target))
    if target == types.float16:
        return ptx(builder, "cvt.rn.f16.f32 $0, $1;", [I16], [value])[0]
    return _round_to_bfloat16(builder, value) if target == types.bfloat16 else value


def _round_to_bfloat16(builder: Builder, value: Value) -> Value:
    result = cgutils.alloca_once(builder, I16)
    with from_ampere(builder) as (ampere, turing):
        with ampere:
            builder.store(ptx(builder, "cvt.rn.bf16.f32 $0, $1;", [I16], [value])[0], result)
        with turing:
            bits = builder.bitcast(value, I32)
            odd = builder.and_(builder.lshr(bits, I32(16)), I32(1))
            nearest_even = builder.lshr(builder.add(builder.add(bits, I32(0x7FFF)), odd), I32(16))
            is_nan = builder.fcmp_unordered("uno", value, value)
            rounded = builder.select(is_nan, I16(0x7FFF), builder.trunc(nearest_even, I16))
            builder.store(rounded, result)
    return builder.load(result)


def word_type(kind: Type, nbytes: int) -> ir.Type:
    """The widest register that `nbytes` of `kind` elements divide into."""
    part = itemsize(kind) // 2 if isinstance(kind, types.Complex) else itemsize(kind)
    if part >= 4 and isinstance(kind, (types.Float, types.Complex)):
        return F32 if part == 4 else F64
    return ir.IntType(8 * max(part, min(4, nbytes & -nbytes)))


def pack(builder: Builder, values: list[Value], kind: Type, word: ir.Type) -> list[Value]:
    """The words that hold `values` in memory."""
    if isinstance(kind, types.Complex):
        return [builder.extract_value(value, part) for value in values for part in (0, 1)]
    if values[0].type == word:
        return values
    bits, words = 8 * itemsize(kind), []
    for first in range(0, len(values), word.width // bits):
        parts = values[first : first + word.width // bits]
        if word == I32 and bits == 16:  # spelt so, two conversions merge into one instruction
            words += ptx(builder, "mov.b32 $0, {$1, $2};", [I32], parts)
            continue
        packed = word(0)
        for i, part in enumerate(parts):
            packed = builder.or_(packed, builder.shl(builder.zext(part, word), word(i * bits)))
        words.append(packed)
    return words


def unpack(context: Context, builder: Builder, words: list[Value], kind: Type) -> list[Value]:
    """The inverse of `pack`."""
    element, word = context.get_value_type(kind), words[0].type
    if isinstance(kind, types.Complex):
        pairs = zip(words[::2], words[1::2], strict=True)
        return [cgutils.make_anonymous_struct(builder, pair, element) for pair in pairs]
    if element == word:
        return words
    shifts = range(0, word.width, 8 * itemsize(kind))
    return [builder.trunc(builder.lshr(w, word(s)), element) for w in words for s in shifts]
