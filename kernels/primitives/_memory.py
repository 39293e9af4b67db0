"""Pointers into global memory, shared memory and registers: loads, stores and ``cp.async``."""

import operator
from contextlib import nullcontext
from typing import Any

from llvmlite import ir
from numba import TypingError
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic, models, register_model

from ._llvm import (
    I8,
    I32,
    I64,
    Builder,
    Context,
    Type,
    Typed,
    Value,
    cast,
    compute_type,
    constant,
    define_operator,
    from_ampere,
    itemsize,
    optional,
    pack,
    ptx,
    unpack,
    word_type,
)

SHARED_SPACE = 3
WIDEST_ACCESS = 16  # bytes


class Pointer(types.Type):
    """The address of an element. NVVM works out which memory it lies in."""

    def __init__(self, dtype: Type, in_registers: bool = False) -> None:
        self.dtype, self.in_registers = dtype, in_registers
        super().__init__(f"{'registers' if in_registers else 'pointer'}({dtype})")


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Pointer) -> None:
        super().__init__(manager, kind, manager.lookup(kind.dtype).get_data_type().as_pointer())


def element_type(like: Type) -> Type:
    """The element type that a dtype, a scalar type, a scalar, an array or a pointer stands for."""
    kind = types.unliteral(getattr(like, "dtype", like))
    if not isinstance(kind, (types.Number, types.Boolean)):
        raise TypingError(f"expected a numeric dtype, scalar, array or pointer, not {like}")
    return kind


def require_pointer(kind: Type, function: str) -> None:
    if not isinstance(kind, Pointer):
        raise TypingError(f"{function}() takes a pointer, not {kind}: pass pointer(array)")


def shared_address(builder: Builder, address: Value) -> Value:
    """The 32-bit form of a shared-memory address, which PTX instructions take."""
    in_shared = builder.addrspacecast(address, address.type.pointee.as_pointer(SHARED_SPACE))
    return builder.trunc(builder.ptrtoint(in_shared, I64), I32)


@intrinsic
def pointer(typingctx: Context, array: Type) -> Typed:
    """The address of the first element of a global, shared or local array.

    ``p + i`` moves by `i` elements. ``p[i]`` reads one, as float32 if it is a float16 or bfloat16,
    and ``p[i] = x`` converts and writes one. Strides, bounds and negative indices get no special
    treatment.
    """
    if not isinstance(array, types.Array):
        raise TypingError(f"pointer() takes an array, not {array}")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        return context.make_array(array)(context, builder, args[0]).data

    return Pointer(element_type(array))(array), codegen


@intrinsic
def shared(typingctx: Context, count: Type, dtype: Type) -> Typed:
    """A pointer to `count` uninitialised elements of shared memory, aligned to 128 bytes.

    A `count` of 0 gives the launch's dynamic shared memory. `dtype` may be an array or a pointer,
    whose element type is then used.
    """
    length, kind = constant(count, "shared()'s count"), Pointer(element_type(dtype))

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        module = builder.module
        name = (
            f"{builder.function.name}_shared{len(module.globals)}" if length else "dynamic_shared"
        )
        variable = module.globals.get(name)
        if variable is None:
            storage = ir.ArrayType(context.get_data_type(kind.dtype) if length else I8, length)
            variable = cgutils.add_global_variable(module, storage, name, SHARED_SPACE)
            variable.align = 128
            if length:
                variable.initializer = storage(ir.Undefined)
            else:
                variable.linkage = "external"
        return builder.addrspacecast(variable, context.get_value_type(kind))

    return kind(count, dtype), codegen


@intrinsic
def registers(typingctx: Context, count: Type, dtype: Type) -> Typed:
    """A pointer to a tile of `count` zeros that lives in registers.

    Every index must be constant once `unroll` loops are unrolled, or the tile moves to local
    memory. `dtype` may be a scalar, an array or a pointer; 16-bit floats are held as float32.
    """
    length = constant(count, "registers()'s count")
    kind = Pointer(compute_type(element_type(dtype)), in_registers=True)

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        element = context.get_data_type(kind.dtype)
        with builder.goto_entry_block():
            tile = builder.alloca(ir.ArrayType(element, length))
        builder.store(tile.type.pointee(None), tile)
        return builder.gep(tile, [I32(0), I32(0)], inbounds=True)

    return kind(count, dtype), codegen


def _offset(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
    return builder.gep(args[0], [context.cast(builder, args[1], signature.args[1], types.int64)])


def _is_indexing(p: Type, i: Type) -> bool:
    return isinstance(p, Pointer) and isinstance(i, types.Integer)


def _type_offset(p: Type, i: Type) -> Any:
    return p(p, i) if _is_indexing(p, i) else None


def _type_read(p: Type, i: Type) -> Any:
    return compute_type(p.dtype)(p, i) if _is_indexing(p, i) else None


def _type_write(p: Type, i: Type, value: Type) -> Any:
    is_scalar = isinstance(value, (types.Number, types.Boolean))
    return types.none(p, i, value) if _is_indexing(p, i) and is_scalar else None


define_operator(operator.add, _type_offset, Pointer, types.Integer)(_offset)
define_operator(operator.iadd, _type_offset, Pointer, types.Integer)(_offset)


@define_operator(operator.getitem, _type_read, Pointer, types.Integer)
def _getitem(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
    stored = signature.args[0].dtype
    value = context.unpack_value(builder, stored, _offset(context, builder, signature, args))
    return cast(context, builder, value, stored, signature.return_type)


@define_operator(operator.setitem, _type_write, Pointer, types.Integer, types.Any)
def _setitem(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
    stored = signature.args[0].dtype
    value = cast(context, builder, args[2], signature.args[2], stored)
    context.pack_value(builder, stored, value, _offset(context, builder, signature, args))
    return context.get_dummy_value()


def _accesses(builder: Builder, address: Value, stored: Type, count: int) -> list[Value]:
    """Vector pointers that cover `count` elements, each as wide as their total size allows."""
    nbytes = count * itemsize(stored)
    width, word = min(WIDEST_ACCESS, nbytes & -nbytes), word_type(stored, nbytes)
    word_bytes = word.width // 8 if isinstance(word, ir.IntType) else 4 << (str(word) == "double")
    first = builder.bitcast(address, ir.VectorType(word, width // word_bytes).as_pointer())
    return [builder.gep(first, [I32(i)]) for i in range(nbytes // width)]


def read(context: Context, builder: Builder, p: Pointer, address: Value, count: int) -> list[Value]:
    """Loads `count` elements as they are stored."""
    if p.in_registers or count == 1:
        cells = [builder.gep(address, [I32(i)]) for i in range(count)]
        return [context.unpack_value(builder, p.dtype, cell) for cell in cells]
    accesses, words = _accesses(builder, address, p.dtype, count), []
    for access in accesses:
        vector = builder.load(access, align=count * itemsize(p.dtype) // len(accesses))
        words += [builder.extract_element(vector, I32(i)) for i in range(vector.type.count)]
    return unpack(context, builder, words, p.dtype)


def write(
    context: Context, builder: Builder, p: Pointer, address: Value, values: list[Value]
) -> None:
    """Stores elements that already have the pointer's type."""
    if p.in_registers or len(values) == 1:
        for i, value in enumerate(values):
            context.pack_value(builder, p.dtype, value, builder.gep(address, [I32(i)]))
        return
    accesses = _accesses(builder, address, p.dtype, len(values))
    vector_type = accesses[0].type.pointee
    words = iter(pack(builder, values, p.dtype, vector_type.element))
    for access in accesses:
        vector = vector_type(ir.Undefined)
        for i in range(vector_type.count):
            vector = builder.insert_element(vector, next(words), I32(i))
        builder.store(vector, access, align=len(values) * itemsize(p.dtype) // len(accesses))


def _only_if(context: Context, builder: Builder, kind: Type | None, condition: Value) -> Any:
    if optional(kind) == types.none:
        return nullcontext()
    return builder.if_then(context.is_true(builder, types.unliteral(kind), condition))


@intrinsic
def load(
    typingctx: Context, source: Type, count: Type, valid: Type = None, fill: Type = None
) -> Typed:
    """A tuple of `count` consecutive elements, read in vectors of up to 128 bits.

    float16 and bfloat16 arrive as float32. Unless it points to `registers`, `source` must be
    aligned to the largest power of two that divides the size in bytes, up to 16. If `valid` is
    false, nothing is read and every element is `fill` (default 0).
    """
    require_pointer(source, "load")
    length, stored = constant(count, "load()'s count"), source.dtype
    result = types.UniTuple(compute_type(stored), length)

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        blank = context.get_constant_null(stored)
        if optional(fill) != types.none:
            blank = cast(context, builder, args[3], fill, stored)
        cells = [cgutils.alloca_once_value(builder, blank) for _ in range(length)]
        with _only_if(context, builder, valid, args[2]):
            values = read(context, builder, source, args[0], length)
            for value, cell in zip(values, cells, strict=True):
                builder.store(value, cell)
        # Converting outside the branch leaves a lone load in it, which ptxas predicates.
        values = [cast(context, builder, builder.load(c), stored, result.dtype) for c in cells]
        return context.make_tuple(builder, result, values)

    return result(source, count, optional(valid), optional(fill)), codegen


@intrinsic
def store(typingctx: Context, target: Type, values: Type, valid: Type = None) -> Typed:
    """Converts a tuple of `values` and writes them consecutively, unless `valid` is false.

    `target` must be aligned as for `load`. ``store(p, load(tile, 4))`` writes from `registers`.
    """
    require_pointer(target, "store")
    if not isinstance(values, types.BaseTuple):
        raise TypingError(f"store() takes a tuple, not {values}: write one element as p[0] = x")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        given = zip(cgutils.unpack_tuple(builder, args[1]), values, strict=True)
        converted = [cast(context, builder, value, kind, target.dtype) for value, kind in given]
        with _only_if(context, builder, valid, args[2]):
            write(context, builder, target, args[0], converted)
        return context.get_dummy_value()

    return types.none(target, values, optional(valid)), codegen


@intrinsic
def is_aligned(typingctx: Context, p: Type, count: Type) -> Typed:
    """Whether `p` is aligned for a `load` or `store` of `count` elements."""
    require_pointer(p, "is_aligned")
    nbytes = constant(count, "is_aligned()'s count") * itemsize(p.dtype)

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        mask = I64(min(WIDEST_ACCESS, nbytes & -nbytes) - 1)
        return cgutils.is_null(builder, builder.and_(builder.ptrtoint(args[0], I64), mask))

    return types.boolean(p, count), codegen


GLOBAL_SPACE = 1


@intrinsic
def copy_async(
    typingctx: Context, target: Type, source: Type, count: Type, valid: Type = None
) -> Typed:
    """Starts copying `count` elements from global `source` to shared `target`.

    Both must be aligned to the size of the copy, at most 16 bytes. If `valid` is false, nothing is
    read and zeros are written. The data is there after `commit_copies` and `wait_copies`; other
    threads also need a barrier. Before sm_80, and below 4 bytes, the copy is made at once.
    """
    require_pointer(target, "copy_async")
    require_pointer(source, "copy_async")
    length = constant(count, "copy_async()'s count")
    nbytes = length * itemsize(source.dtype)
    if target.dtype != source.dtype:
        raise TypingError(f"copy_async() cannot convert {source.dtype} to {target.dtype}")
    if nbytes not in (1, 2, 4, 8, 16):
        raise TypingError(f"copy_async() moves 1, 2, 4, 8 or 16 bytes, not {nbytes}")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        wanted = cgutils.true_bit
        if optional(valid) != types.none:
            wanted = context.is_true(builder, types.unliteral(valid), args[3])

        def copy_now() -> None:
            zero = context.get_constant_null(source.dtype)
            cells = [cgutils.alloca_once_value(builder, zero) for _ in range(length)]
            with builder.if_then(wanted):
                values = read(context, builder, source, args[1], length)
                for value, cell in zip(values, cells, strict=True):
                    builder.store(value, cell)
            write(context, builder, target, args[0], [builder.load(cell) for cell in cells])

        if nbytes < 4:
            copy_now()
            return context.get_dummy_value()
        with from_ampere(builder) as (ampere, turing):
            with ampere:
                _start_copy(builder, args[0], args[1], nbytes, wanted)
            with turing:
                copy_now()
        return context.get_dummy_value()

    return types.none(target, source, count, optional(valid)), codegen


def _start_copy(builder: Builder, target: Value, source: Value, nbytes: int, valid: Value) -> None:
    in_global = builder.addrspacecast(source, source.type.pointee.as_pointer(GLOBAL_SPACE))
    operands = [
        shared_address(builder, target),
        builder.ptrtoint(in_global, I64),
        builder.select(valid, I32(nbytes), I32(0)),
    ]
    cache = "cg" if nbytes == 16 else "ca"  # only 16-byte copies can bypass L1
    text = f"cp.async.{cache}.shared.global [$0], [$1], {nbytes}, $2;"
    ptx(builder, text, [], operands, memory=True)


def _on_ampere(text: str) -> Any:
    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        with from_ampere(builder) as (ampere, turing):
            with ampere:
                ptx(builder, text, memory=True)
            with turing:
                pass  # the copies were made at once
        return context.get_dummy_value()

    return codegen


@intrinsic
def commit_copies(typingctx: Context) -> Typed:
    """Closes the group of this thread's `copy_async` calls since the last commit."""
    return types.none(), _on_ampere("cp.async.commit_group;")


@intrinsic
def wait_copies(typingctx: Context, pending: Type) -> Typed:
    """Waits until at most the latest `pending` of this thread's groups are unfinished."""
    groups = constant(pending, "wait_copies()'s count")
    return types.none(pending), _on_ampere(f"cp.async.wait_group {groups};")
