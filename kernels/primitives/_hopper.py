"""TMA copies and ``wgmma``, which only sm_90 has together.

Both work on tiles in shared memory whose rows are 128 bytes long, with 16-byte chunks permuted.
"""

from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba import TypingError
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from ._llvm import (
    F32,
    I8,
    I32,
    I64,
    Builder,
    Context,
    Type,
    Typed,
    Value,
    constant,
    itemsize,
    optional,
    ptx,
)
from ._memory import SHARED_SPACE, Pointer, read, require_pointer, shared_address, write

ROW_BYTES = 128
TILE_ALIGNMENT = 8 * ROW_BYTES  # the permutation repeats every eight rows
MAP_BYTES = 128
_STEP_BYTES = 32  # the depth of one wgmma
_SQUARE_BYTES = 64 * ROW_BYTES  # of 64 x 64 16-bit elements

# The names of a type in wgmma and in a tensor map.
_FORMATS = {types.float16: ("f16", 6), types.bfloat16: ("bf16", 10), types.float32: ("tf32", 11)}


def _format(p: Type, function: str) -> tuple[str, int]:
    require_pointer(p, function)
    if p.dtype not in _FORMATS:
        raise TypingError(f"{function}() takes float16, bfloat16 or float32, not {p.dtype}")
    return _FORMATS[p.dtype]


def _require_integers(kind: Type, lengths: range, what: str) -> None:
    is_tuple = isinstance(kind, types.BaseTuple) and len(kind) in lengths
    if not (is_tuple and all(isinstance(item, types.Integer) for item in kind)):
        counts = " to ".join(map(str, sorted({lengths[0], lengths[-1]})))
        raise TypingError(f"{what} must be a tuple of {counts} integers, not {kind}")


def _innermost_first(
    context: Context, builder: Builder, values: Value, kind: Type, to: Type
) -> list[Value]:
    pairs = zip(cgutils.unpack_tuple(builder, values), kind, strict=True)
    return [context.cast(builder, value, item, to) for value, item in pairs][::-1]


def _require_barrier(barrier: Type, function: str) -> None:
    if barrier != Pointer(types.uint64):
        raise TypingError(f"{function}() takes a barrier from shared(n, uint64), not {barrier}")


@intrinsic
def align_tiles(typingctx: Context, p: Type) -> Typed:
    """The first address from the shared pointer `p` that can hold tiles: a multiple of 1,024."""
    require_pointer(p, "align_tiles")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        skip = builder.and_(builder.neg(shared_address(builder, args[0])), I32(TILE_ALIGNMENT - 1))
        moved = builder.gep(builder.bitcast(args[0], I8.as_pointer()), [skip])
        return builder.bitcast(moved, args[0].type)

    return p(p), codegen


@intrinsic
def tensor_map(
    typingctx: Context, target: Type, source: Type, shape: Type, strides: Type, rows: Type
) -> Typed:
    """Describes an array to `load_tile`, in this block's own 128 aligned global bytes at `target`.

    One whole warp of a block whose threads lie along x calls it. Other warps need a barrier before
    they use the map. `shape` has 2 to 5 axes, of which the last is dense, and `strides` has the
    others' in elements. They and the pointer `source` must be multiples of 16 bytes. A tile is
    128 bytes of the last axis by `rows`, at most 256, of the one before. float32 becomes TF32.
    """
    require_pointer(target, "tensor_map")
    element = _format(source, "tensor_map")[1]
    _require_integers(shape, range(2, 6), "tensor_map()'s shape")
    _require_integers(strides, range(len(shape) - 1, len(shape)), "tensor_map()'s strides")
    size, height = itemsize(source.dtype), constant(rows, "tensor_map()'s rows")
    if not 1 <= height <= 256:
        raise TypingError(f"tensor_map()'s rows must be 1 to 256, not {height}")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        module, words = builder.module, ir.ArrayType(I32, MAP_BYTES // 4)
        name = f"{builder.function.name}_map{len(module.globals)}"
        variable = cgutils.add_global_variable(module, words, name, SHARED_SPACE)
        variable.align, variable.initializer = MAP_BYTES, words(ir.Undefined)
        draft = builder.trunc(builder.ptrtoint(variable, I64), I32)

        def replace(field: str, text: object = "$1", *value: Value) -> None:
            bits = 64 if field in ("global_address", "global_stride") else 32
            opcode = f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits}"
            ptx(builder, f"{opcode} [$0], {text};", [], [draft, *value], memory=True)

        [lane] = ptx(builder, "mov.u32 $0, %laneid;", [I32])
        word = builder.add(draft, builder.mul(lane, I32(4)))
        ptx(builder, "st.shared.b32 [$0], 0; bar.warp.sync -1;", [], [word], memory=True)
        with builder.if_then(cgutils.is_null(builder, lane)):
            replace("global_address", "$1", builder.ptrtoint(args[1], I64))
            replace("rank", len(shape) - 1)
            replace("elemtype", element)
            replace("swizzle_mode", 3)  # 128 bytes
            extents = _innermost_first(context, builder, args[2], shape, types.int32)
            for axis, extent in enumerate(extents):
                replace("global_dim", f"{axis}, $1", extent)
                replace("box_dim", f"{axis}, $1", I32((ROW_BYTES // size, height, 1, 1, 1)[axis]))
                replace("element_stride", f"{axis}, $1", I32(1))
            steps = _innermost_first(context, builder, args[3], strides, types.int64)
            for axis, step in enumerate(steps):
                replace("global_stride", f"{axis}, $1", builder.mul(step, I64(size)))
        # Triton follows the acquiring fence with the same empty group of bulk copies.
        text = f"""bar.warp.sync -1;
            tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned
                [$0], [$1], {MAP_BYTES};
            fence.proxy.tensormap::generic.acquire.gpu [$0], {MAP_BYTES};
            cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0; bar.warp.sync -1;"""
        ptx(builder, text, [], [builder.ptrtoint(args[0], I64), draft], memory=True)
        return context.get_dummy_value()

    return types.none(target, source, shape, strides, rows), codegen


def _on_barrier(text: str, function: str, barrier: Type, *numbers: Type) -> Typed:
    _require_barrier(barrier, function)

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        pairs = zip(args[1:], numbers, strict=True)
        values = [context.cast(builder, value, kind, types.int32) for value, kind in pairs]
        ptx(builder, text, [], [shared_address(builder, args[0]), *values], memory=True)
        return context.get_dummy_value()

    return types.none(barrier, *numbers), codegen


@intrinsic
def init_barrier(typingctx: Context, barrier: Type) -> Typed:
    """Makes a shared uint64 an ``mbarrier``. One thread calls it, before a ``syncthreads``."""
    text = "mbarrier.init.shared::cta.b64 [$0], 1; fence.proxy.async.shared::cta;"
    return _on_barrier(text, "init_barrier", barrier)


@intrinsic
def expect_bytes(typingctx: Context, barrier: Type, nbytes: Type) -> Typed:
    """Begins a phase that ends when `load_tile` has delivered `nbytes`. One thread calls it."""
    text = "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;"
    return _on_barrier(text, "expect_bytes", barrier, nbytes)


@intrinsic
def wait_barrier(typingctx: Context, barrier: Type, parity: Type) -> Typed:
    """Waits for the end of a phase. `parity` is 0 for the first, 1 for the second, and so on."""
    text = """{
        .reg .pred ended;
        again: mbarrier.try_wait.parity.shared::cta.b64 ended, [$0], $1;
        @!ended bra again;
    }"""
    return _on_barrier(text, "wait_barrier", barrier, parity)


@intrinsic
def load_tile(typingctx: Context, target: Type, tensor: Type, start: Type, barrier: Type) -> Typed:
    """Starts copying the tile whose first element has the indices `start` to shared `target`.

    One thread calls it. `tensor` points to a `tensor_map`, `target` is aligned as by `align_tiles`,
    and the last index is a multiple of 16 bytes. What lies outside the array arrives as zeros, and
    counts towards the barrier's bytes too.
    """
    require_pointer(target, "load_tile")
    require_pointer(tensor, "load_tile")
    _require_integers(start, range(2, 6), "load_tile()'s start")
    _require_barrier(barrier, "load_tile")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        indices = _innermost_first(context, builder, args[2], start, types.int32)
        text = f"cp.async.bulk.tensor.{len(start)}d.shared::cluster.global"
        text += f".mbarrier::complete_tx::bytes [$0], [$1, {_listed(3, len(start))}], [$2];"
        tile, signal = shared_address(builder, args[0]), shared_address(builder, args[3])
        ptx(
            builder, text, [], [tile, builder.ptrtoint(args[1], I64), signal, *indices], memory=True
        )
        return context.get_dummy_value()

    return types.none(target, tensor, start, barrier), codegen


def _listed(first: int, count: int) -> str:
    return "{" + ", ".join(f"${i}" for i in range(first, first + count)) + "}"


def _sum_count(c: Type, n: Type, function: str) -> int:
    if c != Pointer(types.float32, in_registers=True):
        raise TypingError(f"{function}() accumulates into registers(n // 2, float32), not {c}")
    if (columns := constant(n, f"{function}()'s n")) not in range(8, 257, 8):
        raise TypingError(f"{function}()'s n must be a multiple of 8 up to 256, not {columns}")
    return int(columns) // 2


def _update(
    context: Context,
    builder: Builder,
    text: str,
    c: Value,
    count: int,
    others: Sequence[Value] = (),
) -> None:
    """PTX that changes the `count` registers at `c` in place. Operands follow from 2 * `count`."""
    kind = Pointer(types.float32, in_registers=True)
    operands = [*read(context, builder, kind, c, count), *others]
    constraints = ["=f"] * count + [*map(str, range(count))]
    constraints += ["l" if value.type == I64 else "r" for value in others] + ["~{memory}"]
    function = ir.FunctionType(ir.LiteralStructType([F32] * count), [x.type for x in operands])
    sums = builder.asm(function, text, ",".join(constraints), operands, True)
    write(context, builder, kind, c, [builder.extract_value(sums, i) for i in range(count)])


def _descriptors(builder: Builder, tile: Value, is_transposed: bool) -> list[Value]:
    """How each of four wgmma finds its part of a tile. Addresses and distances count 16 bytes."""
    layout = 1 << 62 | TILE_ALIGNMENT // 16 << 32 | (_SQUARE_BYTES // 16 * is_transposed) << 16
    start = builder.lshr(builder.and_(shared_address(builder, tile), I32(0x3FFFF)), I32(4))
    step = (16 * ROW_BYTES if is_transposed else _STEP_BYTES) // 16
    starts = (builder.add(start, I32(i * step)) for i in range(ROW_BYTES // _STEP_BYTES))
    return [builder.or_(builder.zext(each, I64), I64(layout)) for each in starts]


@intrinsic
def multiply_tiles(
    typingctx: Context,
    c: Type,
    n: Type,
    a: Type,
    b: Type,
    add: Type,
    a_transposed: Type = None,
    b_transposed: Type = None,
) -> Typed:
    """Starts a 64-by-n product, 128 bytes deep, of tiles that `load_tile` brought.

    Four warps call it together, from a multiple of four. The product is added to the n / 2 float32
    `registers` at `c`, or replaces them unless `add`. `a` has 64 rows along k, and `b` has n. A
    transposed tile, of 16-bit floats only, has 64 rows across k instead: for `b`, one such tile
    after another for each 64 of n. Warp w holds rows 16w to 16w + 15, in four registers for each
    eight columns, as for `mma`. Touch neither them nor the tiles before `wait_products`.
    """
    count, name = _sum_count(c, n, "multiply_tiles"), _format(a, "multiply_tiles")[0]
    if a != b:
        raise TypingError(f"multiply_tiles() takes two tiles of one dtype, not {a} and {b}")
    given = a_transposed, b_transposed
    flips = [x is not None and bool(constant(x, "a tile's transposition")) for x in given]
    if any(flips) and name == "tf32":
        raise TypingError("multiply_tiles() cannot transpose float32: its rows must run along k")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        left, right = (_descriptors(builder, args[2 + i], flips[i]) for i in (0, 1))
        adds = builder.zext(context.is_true(builder, types.unliteral(add), args[4]), I32)
        shape, first = f"m64n{2 * count}k{_STEP_BYTES // itemsize(a.dtype)}", 2 * count
        last = "" if name == "tf32" else f", {flips[0]:d}, {flips[1]:d}"
        opcode = f"wgmma.mma_async.sync.aligned.{shape}.f32.{name}.{name}"
        lines = [
            f"{{ .reg .pred adds; setp.ne.b32 adds, ${first + 8}, 0;",
            "wgmma.fence.sync.aligned;",
        ]
        for i, scale in enumerate(["adds", 1, 1, 1]):
            tiles = f"${first + i}, ${first + 4 + i}"
            lines += [f"{opcode} {_listed(0, count)}, {tiles}, {scale}, 1, 1{last};"]
        lines += ["wgmma.commit_group.sync.aligned; }"]
        _update(context, builder, "\n".join(lines), args[0], count, [*left, *right, adds])
        return context.get_dummy_value()

    return types.none(c, n, a, b, add, *map(optional, given)), codegen


@intrinsic
def wait_products(typingctx: Context, c: Type, n: Type, pending: Type) -> Typed:
    """Waits until at most this warp's latest `pending` `multiply_tiles` into `c` are unfinished.

    The tiles of the others may be overwritten after a ``syncthreads``.
    """
    count, groups = _sum_count(c, n, "wait_products"), constant(pending, "wait_products()'s count")

    def codegen(context: Context, builder: Builder, signature: Any, args: list[Value]) -> Value:
        _update(context, builder, f"wgmma.wait_group.sync.aligned {groups};", args[0], count)
        return context.get_dummy_value()

    return types.none(c, n, pending), codegen
