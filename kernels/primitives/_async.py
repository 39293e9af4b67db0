"""Copies from global to shared memory that run while the thread computes (``cp.async``)."""

from typing import Any

from numba.core.errors import TypingError
from numba.cuda import cgutils, types
from numba.cuda.extending import intrinsic

from ._elements import itemsize
from ._llvm import (
    I32,
    I64,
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
from ._memory import read, require_pointer, shared_address, write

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
