"""The threads that CPU kernels run on, and `parallel_for`, which hands them a kernel's tasks.

Numba's own threading layers do not suit a library: OpenMP's kills a forked child, and the work
queue aborts when two threads call it. Here the caller works too, and waits only for workers that
have joined its job, so a team that is busy, asleep or lost in a fork costs speed and nothing else.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import TypingError, config, njit
from numba.core import types
from numba.extending import intrinsic

from nbtune import specialize

from .._codegen import Integer
from .._codegen.internals import (
    Signature,
    TargetContext,
    Typed,
    TypingContext,
    cgutils,
    compile_into_kernel,
)
from .._codegen.staging import PointerType, staged
from .._codegen.values import (
    ARM,
    BYTE_POINTER,
    I32,
    X86,
    PointerValue,
    Value,
    as_value,
    builder,
    call,
    emitting,
)
from .memory import address, aligned_empty, pointer

WORD = ir.IntType(64)
# void task(index, thread, arguments)
TASK = ir.FunctionType(ir.VoidType(), [WORD, WORD, WORD])


def _word(number: Integer) -> ir.Value:
    return as_value(number, np.int64).ir


@staged
def read(words: PointerValue, index: Integer) -> Value:
    return Value(builder().load_atomic((words + index).typed(), "seq_cst", 8), np.int64)


@staged
def exchange(words: PointerValue, index: Integer, new: Integer) -> Value:
    old = builder().atomic_rmw("xchg", (words + index).typed(), _word(new), "seq_cst")
    return Value(old, np.int64)


@staged
def fetch_add(words: PointerValue, index: Integer, amount: Integer) -> Value:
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
def acquire(lock: Value, microseconds: Integer) -> None:
    """Wait for one of CPython's native locks, which need no GIL; for ever if the time is -1."""
    handle = builder().inttoptr(lock.ir, BYTE_POINTER)
    call("PyThread_acquire_lock_timed", I32, handle, _word(microseconds), I32(0))


@staged
def release(lock: Value) -> None:
    call("PyThread_release_lock", ir.VoidType(), builder().inttoptr(lock.ir, BYTE_POINTER))


@staged
def run_task(function: Value, index: Integer, thread: Integer, arguments: Value) -> None:
    """Call the `TASK` at an address."""
    target = builder().inttoptr(function.ir, TASK.as_pointer())
    builder().call(target, [_word(index), _word(thread), arguments.ir])


# A team is a row of words per thread. Words that different threads write are a cache line apart.
ROW = 40
NEXT, END = 0, 1  # the thread's share of the tasks
ASLEEP, LOCK = 8, 9  # the lock a worker sleeps on
# The rest is used in the first row only.
EPOCH, FUNCTION, ARGUMENTS, MEMBERS, STOP, HOME = range(16, 22)  # an odd epoch is an open job
JOINED = 24
BUSY = 32

SPINS = 8192  # about 0.2 ms: longer than Python takes between two calls, far less than OpenMP spins
NAP_MICROSECONDS = 20

_internal = njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, error_model="numpy")


@_internal
def _work(state: PointerValue, thread: int) -> None:
    """Run this thread's share of the open job, then help with the others'.

    Shares are contiguous and the same on every call, which keeps a thread's data in its own cache
    and keeps two threads from faulting in the same fresh page.
    """
    members: Any = state[MEMBERS]  # an integer, in compiled code
    for turn in range(members):
        share = state + (thread + turn) % members * ROW
        while read(share, NEXT) < share[END]:
            index = fetch_add(share, NEXT, 1)
            if index < share[END]:
                run_task(state[FUNCTION], index, thread, state[ARGUMENTS])


@_internal
def _wake(state: PointerValue, members: int) -> None:
    for thread in range(1, members):
        row = state + thread * ROW
        if read(row, ASLEEP) and exchange(row, ASLEEP, 0):
            release(row[LOCK])


@_internal
def dispatch(state: PointerValue, threads: int, count: int, function: int, arguments: int) -> None:
    """Run `count` tasks, and return when all are done."""
    members = min(threads, count)
    # A copy of a team has no workers, and its locks may belong to another process.
    if members < 2 or state[HOME] != address(state) or exchange(state, BUSY, 1):
        for index in range(count):
            run_task(function, index, 0, arguments)
        return
    state[FUNCTION], state[ARGUMENTS], state[MEMBERS] = function, arguments, members
    for thread in range(members):
        state[thread * ROW + NEXT] = count * thread // members
        state[thread * ROW + END] = count * (thread + 1) // members
    fetch_add(state, EPOCH, 1)
    _wake(state, members)
    _work(state, np.int64(0))
    fetch_add(state, EPOCH, 1)
    spins = 0
    while read(state, JOINED):
        spins += 1
        if spins < SPINS:
            pause()
        else:
            acquire(state[LOCK], NAP_MICROSECONDS)  # never released: this gives up the core
    exchange(state, BUSY, 0)


@specialize  # which keeps its code on disk: compiling takes 0.6 s
@njit(nogil=True, error_model="numpy")
def _serve(team: np.ndarray, thread: int) -> None:
    """A worker's life: join each job, spin for a while after it, then sleep until woken.

    Once STOP is set, it wakes the rest of the team and returns.
    """
    state = pointer(team)
    row = state + thread * ROW
    seen = spins = 0
    while not read(state, STOP):
        epoch = read(state, EPOCH)
        if epoch != seen:
            seen = epoch
            if epoch & 1:
                fetch_add(state, JOINED, 1)
                if read(state, EPOCH) == epoch and thread < state[MEMBERS]:
                    _work(state, thread)
                    spins = 0
                fetch_add(state, JOINED, -1)
        elif spins < SPINS:
            spins += 1
            pause()
        else:
            exchange(row, ASLEEP, 1)
            missed = read(state, EPOCH) != seen or read(state, STOP) != 0
            # Whoever clears ASLEEP for us also releases the lock, which we must then take.
            if not (missed and exchange(row, ASLEEP, 0)):
                acquire(row[LOCK], -1)
            spins = 0
    _wake(state, len(team))


def _held_lock() -> int:
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    take = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    lock = allocate()
    take(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 1)
    return lock


class _ThreadPool:
    def __init__(self, threads: int) -> None:
        self.state = aligned_empty((threads, ROW), np.int64)
        self.state[:] = 0
        self.state[:, LOCK] = [_held_lock() for _ in range(threads)]
        self.state[0, HOME] = self.state.ctypes.data
        self.team = self.state.view()
        self.team.flags.writeable = False
        self.workers = [
            threading.Thread(target=_serve, args=(self.team, i), name=f"kernels-{i}", daemon=True)
            for i in range(1, threads)
        ]
        if self.workers:
            # Compile here, so that no worker holds Numba's compiler lock at a fork or at exit.
            self.state[0, STOP] = 1
            _serve(self.team, 0)
            self.state[0, STOP] = 0
        for worker in self.workers:
            worker.start()

    def stop(self) -> None:
        """End the workers, before the interpreter frees the code that they are running."""
        self.state[0, STOP] = 1
        for worker in self.workers:
            _serve(self.team, 0)
            worker.join()


_pools: dict[int, _ThreadPool] = {}
_starting = threading.Lock()


def team(threads: int | None = None) -> np.ndarray:
    """The pool of `threads` threads (default: `NUMBA_NUM_THREADS`), the caller's included.

    Pass it to a kernel as an argument on every call. `len(team)` is the thread count, so naming
    the argument in the tuning key puts the count there.
    """
    threads = threads or config.NUMBA_NUM_THREADS
    if threads not in _pools:
        with _starting:
            if threads not in _pools:
                _pools[threads] = _ThreadPool(threads)
    return _pools[threads].team


@atexit.register
def _stop_pools() -> None:
    for pool in list(_pools.values()):
        pool.stop()


def _forget_pools() -> None:
    """A forked child has none of the workers: old teams run serially, and `team` starts anew."""
    global _starting
    _starting = threading.Lock()
    for pool in _pools.values():
        pool.state[0, HOME] = 0
    _pools.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_pools)


def _entry_point(
    context: TargetContext, module: ir.Module, task: Any, job_type: ir.Type
) -> ir.Function:
    """A C function that unpacks a job, (failed, arguments), and runs one of its tasks."""
    entry = ir.Function(module, TASK, module.get_unique_name("task_entry"))
    entry.linkage = "internal"
    builder = ir.IRBuilder(entry.append_basic_block())
    index, thread, address = entry.args
    job = builder.inttoptr(address, job_type.as_pointer())
    arguments = cgutils.unpack_tuple(builder, builder.load(cgutils.gep(builder, job, 0, 1)))
    status, _ = context.call_internal_no_propagate(
        builder, task.fndesc, task.signature, [index, thread, *arguments]
    )
    with builder.if_then(status.is_error, likely=False):
        builder.store(WORD(1), cgutils.gep(builder, job, 0, 0))
    builder.ret_void()
    return entry


@intrinsic
def parallel_for(
    typing_context: TypingContext,
    team: types.Type,
    count: types.Type,
    task: types.Type,
    arguments: types.Type,
) -> Typed:
    """Call `task(index, thread, *arguments)` for each index below `count`, and wait for them all.

    `task` is an inner function of the kernel, or an `@njit` function. It returns nothing, and may
    capture constants only: pass everything else in the tuple `arguments`. `thread` is below
    `min(len(team), count)`, and no two tasks of one call run at once with the same `thread`, so it
    can index scratch memory. Each thread starts on its own contiguous share of the indices and
    then takes from the others. If the team is busy, the caller runs every task itself.
    """
    if not isinstance(task, types.Dispatcher) or not isinstance(arguments, types.BaseTuple):
        raise TypingError("parallel_for takes a team, a count, a function and a tuple")

    def lower(
        context: TargetContext,
        builder: ir.IRBuilder,
        signature: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        kinds = (types.int64, types.int64, *arguments)
        compiled = compile_into_kernel(context, task.dispatcher.py_func, kinds)
        job_type = ir.LiteralStructType([WORD, values[3].type])
        job = cgutils.alloca_once_value(
            builder, cgutils.make_anonymous_struct(builder, [WORD(0), values[3]])
        )
        entry = _entry_point(context, builder.module, compiled, job_type)

        rows = context.make_array(team)(context, builder, values[0])
        with emitting(builder):
            state = PointerValue(rows.data, "int64")
        words = [builder.extract_value(rows.shape, 0), values[1]]
        words += [builder.ptrtoint(place, WORD) for place in (entry, job)]
        callee = types.Dispatcher(dispatch)
        kinds = (PointerType(state.dtype), *[types.int64] * len(words))
        call = callee.get_call_type(typing_context, kinds, {})
        context.get_function(callee, call)(builder, [state.ir, *words])

        failed = builder.load(cgutils.gep(builder, job, 0, 0))
        with builder.if_then(cgutils.is_not_null(builder, failed), likely=False):
            message = f"{task.dispatcher.py_func.__qualname__} raised an exception in parallel_for"
            context.call_conv.return_user_exc(builder, RuntimeError, (message,))
        return context.get_dummy_value()

    return types.none(team, types.int64, task, arguments), lower
