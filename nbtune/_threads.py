"""Keeps a first call safe on any thread: from forks, and from small stacks.

A forked child has only the thread that forked, so a lock that another thread held stays held for
good. During a first call those are Numba's compiler lock, the locks of modules that are being
imported, llvmlite's, and the one that `functools.cached_property` shares between all instances of a
class. So a fork waits for a moment when none is held.
"""

from __future__ import annotations

import _imp
import contextvars
import logging  # noqa: F401  Hooks run in reverse, and its own would hold up imports.
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, TypeVar

from . import _numba

if TYPE_CHECKING:
    from concurrent.futures import Future

T = TypeVar("T")

_PATIENCE_SECONDS = 120  # In case the other thread is waiting for this one.
_POLL_SECONDS = 0.002
_SMALL_STACK, _LARGE_STACK = 1 << 20, 16 << 20  # LLVM overruns 64 KiB on the library's kernels.


class _Taken(threading.local):
    def __init__(self) -> None:
        self.releases: list[Callable[[], None]] = []


class _Stack(threading.local):
    is_small: bool | None = None  # For the main thread, asking reads all of /proc/self/maps.


_taken, _stack = _Taken(), _Stack()
no_fork = threading.RLock()  # A fork waits for whoever holds this, who must not compile meanwhile.
_starting = threading.Lock()  # The size of new stacks is one setting for the whole process.


def _before_fork() -> None:
    """Take the locks that can be taken and stop new imports, at a moment when no other is held."""
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while (left := deadline - time.monotonic()) > 0:
        compiler = _numba.compiler_lock()
        for lock in filter(None, (compiler, no_fork)):
            if not lock.acquire(timeout=left):
                return
            _taken.releases.append(lock.release)
        _imp.acquire_lock()
        _taken.releases.append(_imp.release_lock)
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        if compiler is _numba.compiler_lock() and not any(map(_holds_a_lock, frames.values())):
            return
        _release()
        time.sleep(_POLL_SECONDS)


def _release() -> None:
    while _taken.releases:
        _taken.releases.pop()()


def _holds_a_lock(innermost: FrameType) -> bool:
    """Whether a thread is in one of those places, and got there through nbtune."""
    is_locked = False
    for frame, _ in traceback.walk_stack(innermost):
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if is_locked and package == "nbtune":
            return True
        is_locked |= package in ("importlib", "_frozen_importlib", "llvmlite")
        is_locked |= frame.f_code.co_qualname in ("cached_property.__get__", "on_large_stack")
    return False


def guard_forks() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_before_fork, after_in_parent=_release, after_in_child=_release)


def on_large_stack(function: Callable[[], T]) -> Future[T]:
    """Start `function` on a thread with room for a compiler, under this thread's settings."""
    from concurrent.futures import Future

    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    thread = threading.Thread(target=contextvars.copy_context().run, args=[run], name="nbtune")
    with _starting:
        before = threading.stack_size(_LARGE_STACK)
        try:
            thread.start()
        finally:
            threading.stack_size(before)
    return future


def has_small_stack() -> bool:
    """Whether a compiler might overrun this thread's stack. Only Linux tells."""
    if _stack.is_small is None:
        _stack.is_small = _is_stack_small()
    return _stack.is_small


def _is_stack_small() -> bool:
    if sys.platform != "linux":
        return False
    import ctypes

    libc, attributes, size = ctypes.CDLL(None), (ctypes.c_uint64 * 16)(), ctypes.c_size_t()
    if libc.pthread_getattr_np(ctypes.c_ulong(threading.get_ident()), attributes):
        return False
    libc.pthread_attr_getstacksize(attributes, ctypes.byref(size))
    libc.pthread_attr_destroy(attributes)
    return size.value < _SMALL_STACK
