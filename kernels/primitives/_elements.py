"""How elements are stored, what they are computed in, and how they pack into machine words."""

from llvmlite import ir
from numba.cuda import cgutils, types

from ._llvm import F32, F64, I16, I32, Builder, Context, Type, Value, from_ampere, ptx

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
