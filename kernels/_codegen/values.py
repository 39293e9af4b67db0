"""Scalars, vectors and pointers as a staged function sees them: operators emit LLVM IR."""

from __future__ import annotations

import copyreg
import platform
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numpy.typing import DTypeLike

from .internals import CPU_FEATURES, cgutils

BOOL = np.dtype(bool)
I32 = ir.IntType(32)
BYTE_POINTER = ir.IntType(8).as_pointer()

X86 = platform.machine().lower() in ("x86_64", "amd64")
ARM = platform.machine().lower() in ("aarch64", "arm64")
CONVERTS_HALF = ARM or {"f16c", "avx"} <= CPU_FEATURES

Operator = Callable[..., Any]  # of Values, NotImplemented for what is no number

# Numba compiles under one global lock, so one stack serves every thread.
_builders: list[ir.IRBuilder] = []


@contextmanager
def emitting(into: ir.IRBuilder) -> Iterator[None]:
    """Direct the instructions of the operations inside to `into`."""
    _builders.append(into)
    try:
        yield
    finally:
        _builders.pop()


def builder() -> ir.IRBuilder:
    """The LLVM builder of the function being compiled."""
    if not _builders:
        raise RuntimeError("a staged function can only be called from code that Numba compiles")
    return _builders[-1]


def on_cuda() -> bool:
    """Whether the function being compiled is for a GPU."""
    return builder().module.triple.startswith("nvptx")


def llvm_type(dtype: np.dtype, lanes: int | None = None) -> ir.Type:
    """The LLVM type of a scalar, or of a vector of `lanes`."""
    if dtype.kind == "f":
        element = {2: ir.HalfType, 4: ir.FloatType, 8: ir.DoubleType}[dtype.itemsize]()
    else:
        element = ir.IntType(1 if dtype == BOOL else 8 * dtype.itemsize)
    return element if lanes is None else ir.VectorType(element, lanes)


def suffix(kind: ir.Type) -> str:
    """How LLVM spells a type in the name of an overloaded intrinsic."""
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{suffix(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else kind.intrinsic_name


def call(name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    """Call an LLVM intrinsic or a C function by name."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    function = cgutils.get_or_insert_function(builder().module, signature, name)
    return builder().call(function, operands)


def _arithmetic(floats: str | None, signed: str, unsigned: str | None = None) -> Operator:
    def operate(left: Any, right: Any) -> Any:
        if not all(isinstance(side, Value | int | float | np.generic) for side in (left, right)):
            return NotImplemented
        a, b = unify(left, right)
        name = {"f": floats, "i": signed}.get(a.dtype.kind, unsigned or signed)
        if name is None:
            raise TypeError(f"this operator needs integers, not {a.dtype}")
        return a.like(getattr(builder(), name)(a.ir, b.ir))

    return operate


def _reflected(operate: Operator) -> Operator:
    return lambda right, left: operate(left, right)


def _comparison(symbol: str) -> Operator:
    def compare(left: Any, right: Any) -> Value:
        a, b = unify(left, right)
        if a.dtype.kind == "f":
            emit = builder().fcmp_unordered if symbol == "!=" else builder().fcmp_ordered
        else:
            emit = builder().icmp_signed if a.dtype.kind == "i" else builder().icmp_unsigned
        return Value(emit(symbol, a.ir, b.ir), BOOL, a.lanes)

    return compare


def _divide(left: Any, right: Any) -> Value:
    a, b = unify(left, right)
    if a.dtype.kind != "f":
        a, b = convert(a, np.float64), convert(b, np.float64)
    return a.like(builder().fdiv(a.ir, b.ir))


class Value:
    """A scalar (`lanes` is None) or a vector that exists only when the kernel runs.

    Operators follow NumPy, except that a scalar never widens a vector of its own kind, and that
    `//` and `%` are for integers and round towards zero.
    """

    __array_ufunc__ = None  # so that np.float32(2) * value reaches __rmul__

    def __init__(self, value: ir.Value, dtype: DTypeLike, lanes: int | None = None) -> None:
        self.ir = value
        self.dtype = np.dtype(dtype)
        self.lanes = lanes

    def like(self, value: ir.Value) -> Value:
        """Another value of this dtype and width."""
        return Value(value, self.dtype, self.lanes)

    __add__ = _arithmetic("fadd", "add")
    __sub__ = _arithmetic("fsub", "sub")
    __mul__ = _arithmetic("fmul", "mul")
    __floordiv__ = _arithmetic(None, "sdiv", "udiv")
    __mod__ = _arithmetic(None, "srem", "urem")
    __and__ = _arithmetic(None, "and_")
    __or__ = _arithmetic(None, "or_")
    __xor__ = _arithmetic(None, "xor")
    __lshift__ = _arithmetic(None, "shl")
    __rshift__ = _arithmetic(None, "ashr", "lshr")
    __truediv__ = _divide
    __radd__, __rsub__, __rmul__ = map(_reflected, (__add__, __sub__, __mul__))
    __rand__, __ror__, __rxor__ = map(_reflected, (__and__, __or__, __xor__))
    __rlshift__, __rrshift__ = map(_reflected, (__lshift__, __rshift__))
    __rfloordiv__, __rmod__, __rtruediv__ = map(_reflected, (__floordiv__, __mod__, _divide))
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    __eq__, __ne__ = map(_comparison, ("==", "!="))

    def __neg__(self) -> Value:
        return self.like(builder().fneg(self.ir)) if self.dtype.kind == "f" else 0 - self

    def __invert__(self) -> Value:
        return self ^ as_value(np.invert(self.dtype.type(0)))

    def __abs__(self) -> Value:
        if self.dtype.kind == "f":
            return lanewise("fabs", self)
        return self.like(builder().select((self < 0).ir, (-self).ir, self.ir))

    def __getitem__(self, lane: Integer) -> Value:
        if self.lanes is None or (isinstance(lane, int) and not 0 <= lane < self.lanes):
            raise IndexError(f"{self!r} has no lane {lane}")
        return Value(builder().extract_element(self.ir, as_value(lane).ir), self.dtype)

    def __bool__(self) -> bool:
        raise TypeError("this value is only known at run time: use where(), when() or loop()")

    def __repr__(self) -> str:
        return f"run-time {self.dtype}" + (f" x {self.lanes}" if self.lanes else "")


# Each is known either while the kernel compiles, or only when it runs.
Integer = Value | int
Number = Value | int | float | np.generic


def as_value(number: Number, dtype: DTypeLike | None = None) -> Value:
    """A scalar or vector as a Value, in `dtype` if one is given."""
    if isinstance(number, Value):
        return number if dtype is None else convert(number, dtype)
    with np.errstate(over="ignore"):
        constant = np.array(number) if dtype is None else np.array(number).astype(dtype)
    return Value(ir.Constant(llvm_type(constant.dtype), constant.item()), constant.dtype)


def convert(value: Value, dtype: DTypeLike) -> Value:
    """Convert as `astype` does. Floats out of an integer's range give an unspecified integer."""
    source, target = value.dtype, np.dtype(dtype)
    if source == target:
        return value
    if target == BOOL:
        return value != 0
    grows = source == BOOL or target.itemsize > source.itemsize
    if source.kind == target.kind == "f":
        name = "fpext" if grows else "fptrunc"
    elif target.kind == "f":
        name = "sitofp" if source.kind == "i" else "uitofp"
    elif source.kind == "f":
        name = "fptosi" if target.kind == "i" else "fptoui"
    elif grows:
        name = "sext" if source.kind == "i" else "zext"
    else:
        name = "trunc" if target.itemsize < source.itemsize else "bitcast"
    converted = getattr(builder(), name)(value.ir, llvm_type(target, value.lanes))
    return Value(converted, target, value.lanes)


def permute(first: ir.Value, second: ir.Value, order: Sequence[int]) -> ir.Value:
    """LLVM's shufflevector."""
    indices = ir.Constant(ir.VectorType(I32, len(order)), list(order))
    return builder().shuffle_vector(first, second, indices)


def spread(value: Value, lanes: int | None) -> Value:
    """A scalar repeated over `lanes`; a vector of that width as it is."""
    if value.lanes == lanes:
        return value
    if value.lanes is not None or lanes is None:
        raise TypeError(f"cannot combine vectors of {value.lanes} and {lanes} lanes")
    kind = llvm_type(value.dtype, lanes)
    one = builder().insert_element(ir.Constant(kind, ir.Undefined), value.ir, I32(0))
    return Value(permute(one, one, [0] * lanes), value.dtype, lanes)


def unify(*operands: Number) -> list[Value]:
    """Bring operands to one dtype and one width."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    leaders = [value for value in values if value.lanes] or values or map(as_value, operands)
    dtype = np.result_type(*(value.dtype for value in leaders))
    for operand in operands:
        other = as_value(operand).dtype
        if (other.kind == "f" and dtype.kind != "f") or dtype == BOOL:
            dtype = np.result_type(dtype, other)
    lanes = next((value.lanes for value in values if value.lanes), None)
    return [spread(as_value(operand, dtype), lanes) for operand in operands]


def lanewise(name: str, *operands: Number) -> Value:
    """Apply `llvm.<name>` (sqrt, floor, rint, copysign, ...) to operands of one type."""
    values = unify(*operands)
    kind = values[0].ir.type
    return values[0].like(call(f"llvm.{name}.{suffix(kind)}", kind, *(v.ir for v in values)))


# Numba cannot take a float16 array. This union is float16 to NumPy, so the tuner compares outputs
# as numbers, and a record of one uint16 to Numba.
HALF = np.dtype((np.float16, [("half_bits", np.uint16)]))
_BFLOAT_BITS = "bfloat_bits"
_STORED_AS = {HALF.names: "float16", (_BFLOAT_BITS,): "bfloat16"}
_BITS = {"float16": "u2", "bfloat16": "u2", "bool": "u1"}


@cache
def _bfloat_union(scalar: type) -> np.dtype:
    """Like `HALF`, for ml_dtypes' bfloat16."""

    def recipe(dtype: np.dtype) -> Any:
        # Unpickled in NumPy's own way, the union would give its field to every bfloat16 array.
        return (np.dtype, ((scalar, dtype.descr),)) if dtype.names else dtype.__reduce__()

    copyreg.pickle(type(np.dtype(scalar)), recipe)
    return np.dtype((scalar, [(_BFLOAT_BITS, np.uint16)]))


def as_storage(array: np.ndarray) -> np.ndarray:
    """The array as a kernel can take it: 16-bit floats are viewed as unions, such as `HALF`."""
    scalar: Any = array.dtype.type
    if scalar.__name__ == "bfloat16":
        return array.view(_bfloat_union(scalar))
    return array.view(HALF) if scalar is np.float16 else array


def reinterpret(value: Value, dtype: DTypeLike) -> Value:
    """The same bits as another dtype of the same size."""
    kind = llvm_type(np.dtype(dtype), value.lanes)
    return Value(builder().bitcast(value.ir, kind), dtype, value.lanes)


def _select(condition: Value, *choices: Integer) -> Value:
    yes, no = unify(*choices)
    return yes.like(builder().select(condition.ir, yes.ir, no.ir))


def widen(bits: Value) -> Value:
    """float32 from the uint16 bits of a float16."""
    if CONVERTS_HALF:
        return convert(reinterpret(bits, np.float16), np.float32)
    # Without F16C, LLVM would call a helper that Numba does not link.
    word = convert(bits, np.uint32)
    shifted = (word & 0x7FFF) << 13
    rebiased = reinterpret(reinterpret(shifted, np.float32) * 2.0**112, np.uint32)
    magnitude = _select(shifted >= 0x7C00 << 13, shifted | 0x7F800000, rebiased)
    return reinterpret(magnitude | (word & 0x8000) << 16, np.float32)


def narrow(value: Value) -> Value:
    """The uint16 bits of the float16 nearest to a float32, ties to even."""
    if CONVERTS_HALF:
        return reinterpret(convert(value, np.float16), np.uint16)
    word = reinterpret(value, np.uint32)
    magnitude = word & 0x7FFFFFFF
    # Adding one half moves a subnormal's bits to the bottom of the word, rounded.
    subnormal = reinterpret(abs(value) + 0.5, np.uint32) - 0x3F000000
    normal = (magnitude - (112 << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13
    bits = _select(magnitude < 113 << 23, subnormal, normal)
    bits = _select(magnitude >= 143 << 23, 0x7C00, bits)
    bits = _select(magnitude > 0x7F800000, 0x7E00, bits)
    return convert(bits | word >> 16 & 0x8000, np.uint16)


def widen_bfloat(bits: Value) -> Value:
    """float32 from the uint16 bits of a bfloat16."""
    return reinterpret(convert(bits, np.uint32) << 16, np.float32)


def narrow_bfloat(value: Value) -> Value:
    """The uint16 bits of the bfloat16 nearest to a float32, ties to even."""
    word = reinterpret(value, np.uint32)
    rounded = (word + 0x7FFF + (word >> 16 & 1)) >> 16
    return convert(_select(value != value, 0x7FC0, rounded), np.uint16)


class PointerValue:
    """The address of an element. Offsets count elements, and are neither checked nor wrapped.

    `dtype` is what memory holds. `p + n` moves; `p[i]` reads and `p[i] = x` writes a scalar.
    """

    def __init__(self, address: ir.Value, dtype: DTypeLike) -> None:
        self.ir = builder().bitcast(address, BYTE_POINTER)
        self.dtype = np.dtype(_STORED_AS.get(np.dtype(dtype).names, dtype))
        self.bits = np.dtype(_BITS.get(self.dtype.name, self.dtype))

    def typed(self, lanes: int | None = None) -> ir.Value:
        """The address as an LLVM pointer to one stored element, or to `lanes` of them."""
        return builder().bitcast(self.ir, llvm_type(self.bits, lanes).as_pointer())

    def decode(self, stored: ir.Value, lanes: int | None = None) -> Value:
        """What was read from memory, in its compute dtype: float32 for 16-bit floats."""
        value = Value(stored, self.bits, lanes)
        if self.dtype.kind == "V":
            return widen_bfloat(value)
        return widen(value) if self.dtype == np.float16 else convert(value, self.dtype)

    def encode(self, value: Number) -> Value:
        """A number or a vector as memory holds it."""
        if self.dtype.kind == "V":
            return narrow_bfloat(as_value(value, np.float32))
        if self.dtype == np.float16:
            return narrow(as_value(value, np.float32))
        return as_value(as_value(value, BOOL) if self.dtype == BOOL else value, self.bits)

    def __add__(self, offset: Integer) -> PointerValue:
        return PointerValue(
            builder().gep(self.typed(), [as_value(offset, np.int64).ir]), self.dtype
        )

    def __sub__(self, offset: Integer) -> PointerValue:
        return self + -as_value(offset, np.int64)

    def __getitem__(self, offset: Integer) -> Value:
        return self.decode(builder().load((self + offset).typed(), align=1))

    def __setitem__(self, offset: Integer, value: Number) -> None:
        builder().store(self.encode(value).ir, (self + offset).typed(), align=1)

    __iter__ = None  # __getitem__ would otherwise make iteration endless
