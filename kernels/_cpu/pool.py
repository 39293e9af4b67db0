"""The threads that CPU kernels run on.

Numba's own threading layers do not suit a library: OpenMP's kills a forked child, and the work
queue aborts when two threads call it. Here the caller works too, and waits only for workers that
have joined its job, so a team that is busy, asleep or lost in a fork costs speed and nothing else.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
from typing import Any

import numpy as np
from numba import config, njit

from nbtune import specialize

from .atomics import acquire, exchange, fetch_add, pause, read, release, run_task
from .memory import address, aligned_empty, pointer

Words = Any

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
def _work(state: Words, thread: int) -> None:
    """Run this thread's share of the open job, then help with the others'.

    Shares are contiguous and the same on every call, which keeps a thread's data in its own cache
    and keeps two threads from faulting in the same fresh page.
    """
    members = state[MEMBERS]
    for turn in range(members):
        share = state + (thread + turn) % members * ROW
        while read(share, NEXT) < share[END]:
            index = fetch_add(share, NEXT, 1)
            if index < share[END]:
                run_task(state[FUNCTION], index, thread, state[ARGUMENTS])


@_internal
def _wake(state: Words, members: int) -> None:
    for thread in range(1, members):
        row = state + thread * ROW
        if read(row, ASLEEP) and exchange(row, ASLEEP, 0):
            release(row[LOCK])


@_internal
def dispatch(state: Words, threads: int, count: int, function: int, arguments: int) -> None:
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


class _Pool:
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


_pools: dict[int, _Pool] = {}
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
                _pools[threads] = _Pool(threads)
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
