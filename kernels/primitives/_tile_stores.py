"""TMA stores, from sm_90's tiles in shared memory to an array, while the threads go on."""

from typing import Any

from numba import TypingError
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from ._hopper import ROW_BYTES, _innermost_first, _listed, _require_integers, tensor_map
from ._llvm import I8, I32, I64, Builder, Context, Type, Typed, Value, constant, itemsize, ptx
from ._memory import Pointer, require_pointer, shared_address

CHUNK_BYTES = 16  # what the swizzle moves, and the least that TMA writes


def _halves(p: Type, function: str) -> int:
    """The 16-bit words in an element. Maps for stores count those, so no value is ever rounded."""
    require_pointer(p, function)
    if itemsize(p.dtype) < 2:
        raise TypingError(f"{function}() takes elements of 16 bits or more, not {p.dtype}")
    return itemsize(p.dtype) // 2


@intrinsic
def store_map(
    typingctx: Context, target: Type, array: Type, shape: Type, strides: Type, rows: Type
) -> Typed:
    """Describes an array to `store_tile`, as `tensor_map` does to `load_tile`.

    Its elements are of any type of 16 bits or more. The last axis must be a multiple of 16 bytes
    long too, since TMA writes no less.
    """
    halves = _halves(array, "store_map")
    _require_integers(shape, range(2, 6), "store_map()'s shape")
    _require_integers(strides, range(len(shape) - 1, len(shape)), "store_map()'s strides")
    kinds = [types.UniTuple(types.int64, len(each)) for each in (shape, strides)]
    inner, describe = tensor_map.__wrapped__(
        typingctx, target, Pointer(types.float16), *kinds, rows
    )

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        sizes = _innermost_first(context, builder, args[2], shape, types.int64)[::-1]
        steps = _innermost_first(context, builder, args[3], strides, types.int64)[::-1]
        sizes[-1] = builder.mul(sizes[-1], I64(halves))
        steps = [builder.mul(step, I64(halves)) for step in steps]
        tuples = [cgutils.pack_array(builder, each) for each in (sizes, steps)]
        return describe(context, builder, inner, [*args[:2], *tuples, args[4]])

    return types.none(target, array, shape, strides, rows), codegen


@intrinsic
def tile_element(typingctx: Context, tile: Type, row: Type, column: Type) -> Typed:
    """A pointer to an element of a tile. The rest of its 16 aligned bytes of the row follow it."""
    require_pointer(tile, "tile_element")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        down = context.cast(builder, args[1], row, types.int32)
        across = context.cast(builder, args[2], column, types.int32)
        swizzle = builder.mul(builder.and_(down, I32(7)), I32(CHUNK_BYTES))
        inside = builder.xor(builder.mul(across, I32(itemsize(tile.dtype))), swizzle)
        place = builder.add(builder.mul(down, I32(ROW_BYTES)), inside)
        moved = builder.gep(builder.bitcast(args[0], I8.as_pointer()), [place])
        return builder.bitcast(moved, args[0].type)

    return tile(tile, row, column), codegen


def _instruction(text: str) -> Any:
    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        ptx(builder, text, memory=True)
        return context.get_dummy_value()

    return codegen


@intrinsic
def fence_tiles(typingctx: Context) -> Typed:
    """Lets `store_tile` and `multiply_tiles` see what this thread has written to tiles.

    Every writer calls it, before the ``syncwarp`` or ``syncthreads`` that precedes them.
    """
    return types.none(), _instruction("fence.proxy.async.shared::cta;")


@intrinsic
def store_tile(typingctx: Context, tensor: Type, start: Type, source: Type) -> Typed:
    """Starts copying the tile at shared `source` to an array, from the indices `start` on.

    One thread calls it. `tensor` points to a `store_map` of an array of the tile's type, and
    `source` is aligned as by `align_tiles`. No index is negative, and the last is a multiple of
    16 bytes. What lies outside the array is left out.
    """
    require_pointer(tensor, "store_tile")
    _require_integers(start, range(2, 6), "store_tile()'s start")
    halves = _halves(source, "store_tile")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        indices = _innermost_first(context, builder, args[1], start, types.int32)
        indices[0] = builder.mul(indices[0], I32(halves))
        text = f"cp.async.bulk.tensor.{len(start)}d.global.shared::cta.bulk_group"
        text += f" [$0, {_listed(2, len(start))}], [$1]; cp.async.bulk.commit_group;"
        places = builder.ptrtoint(args[0], I64), shared_address(builder, args[2])
        ptx(builder, text, [], [*places, *indices], memory=True)
        return context.get_dummy_value()

    return types.none(tensor, start, source), codegen


@intrinsic
def wait_stores(typingctx: Context, pending: Type) -> Typed:
    """Waits until at most this thread's latest `pending` `store_tile` still read their tiles.

    Other threads may overwrite the rest after a barrier. None may be pending when the kernel ends.
    """
    groups = constant(pending, "wait_stores()'s count")
    return types.none(pending), _instruction(f"cp.async.bulk.wait_group.read {groups};")
