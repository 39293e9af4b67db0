"""The few machine operations that the thread pool is made of. Words are int64."""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir

from .pointers import BYTE_POINTER, Pointer
from .staging import staged
from .target import ARM, X86
from .values import I32, Value, as_value, builder, call

WORD = ir.IntType(64)
# void task(index, thread, arguments)
TASK = ir.FunctionType(ir.VoidType(), [WORD, WORD, WORD])


def _word(number: Any) -> ir.Value:
    return as_value(number, np.int64).ir


@staged
def read(words: Pointer, index: Any) -> Value:
    return Value(builder().load_atomic((words + index).typed(), "seq_cst", 8), np.int64)


@staged
def exchange(words: Pointer, index: Any, new: Any) -> Value:
    old = builder().atomic_rmw("xchg", (words + index).typed(), _word(new), "seq_cst")
    return Value(old, np.int64)


@staged
def fetch_add(words: Pointer, index: Any, amount: Any) -> Value:
    old = builder().atomic_rmw("add", (words + index).typed(), _word(amount), "seq_cst")
    return Value(old, np.int64)


@staged
def pause() -> None:
    """Tell the core that this is a spin loop."""
    if X86:
        call("llvm.x86.sse2.pause", ir.VoidType())
    elif ARM:
        call("llvm.aarch64.isb", ir.VoidType(), I32(15))


@staged
def acquire(lock: Value, microseconds: Any) -> None:
    """Wait for one of CPython's native locks, which need no GIL; for ever if the time is -1."""
    handle = builder().inttoptr(lock.ir, BYTE_POINTER)
    call("PyThread_acquire_lock_timed", I32, handle, _word(microseconds), I32(0))


@staged
def release(lock: Value) -> None:
    call("PyThread_release_lock", ir.VoidType(), builder().inttoptr(lock.ir, BYTE_POINTER))


@staged
def run_task(function: Value, index: Any, thread: Any, arguments: Value) -> None:
    """Call the `TASK` at an address."""
    target = builder().inttoptr(function.ir, TASK.as_pointer())
    builder().call(target, [_word(index), _word(thread), arguments.ir])
