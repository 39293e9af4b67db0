"""Locks between threads and processes that a dead or stuck holder cannot keep.

A lock is a file under an operating-system lock, which ends with its process and is not inherited
by a fork. The holder writes into the file what it is running and deletes it when done, so a file
found with a note in it tells what its last holder died of.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import sys
import threading
import time
import weakref
from collections.abc import Iterator
from pathlib import Path

from . import LOCKS

_POLL_SECONDS = 0.01


class _ThreadLock:
    """The half of a lock that this process's threads share."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.steps = 0
        self.patience = math.inf  # The most that the holder wants this process's threads to wait.
        self.given_up_at = -1  # The step at which one of them last stopped waiting.


class _OwnLocks(threading.local):
    def __init__(self) -> None:
        self.held: dict[Path, Lock] = {}


_shared: weakref.WeakValueDictionary[Path, _ThreadLock] = weakref.WeakValueDictionary()
_registry = threading.Lock()
_thread = _OwnLocks()


def _reset_after_fork() -> None:
    global _registry
    _registry = threading.Lock()
    _shared.clear()
    _thread.held = {}


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_reset_after_fork)


def progress() -> None:
    """Tell those who wait for this thread's locks that it is still at work."""
    for lock in _thread.held.values():
        lock.touch()


@contextlib.contextmanager
def hold(root: Path, name: str, patience: float) -> Iterator[Lock]:
    """Hold the lock `name`, or go on without it if its holder stands still for `patience` seconds.

    Going on breaks any cycle of waits, such as a launcher that waits for a thread that tunes.
    """
    path = root / LOCKS / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.lock"
    if path in _thread.held:
        yield _thread.held[path]
        return
    lock = Lock(path)
    try:
        lock.acquire(patience)
        _thread.held[path] = lock
        yield lock
    finally:
        _thread.held.pop(path, None)
        lock.release()


class Lock:
    """One hold on a lock. `inherited` is the note of a holder that died or hangs."""

    def __init__(self, path: Path) -> None:
        self.inherited = ""
        self._path = path
        self._file: int | None = None
        self._locked = False
        with _registry:
            self._shared = _shared.setdefault(path, _ThreadLock())

    def acquire(self, patience: float) -> None:
        seen, since = None, time.monotonic()
        while not self.try_acquire():
            if (state := self._activity()) != seen:
                seen, since = state, time.monotonic()
            elif self._has_waited(time.monotonic() - since, patience):
                if self._locked:  # Only then is the holder another process, whose file we may open.
                    with contextlib.suppress(OSError, ValueError):
                        self.inherited = self._path.read_text().partition("\n")[0]
                return
            time.sleep(_POLL_SECONDS)

    def _has_waited(self, seconds: float, patience: float) -> bool:
        shared = self._shared
        if not self._locked and seconds > min(patience, shared.patience):
            shared.given_up_at = shared.steps
        return seconds > patience or (not self._locked and shared.given_up_at == shared.steps)

    def hurry_threads(self, patience: float) -> None:
        """Let this process's other threads go on sooner, for as long as this hold lasts."""
        if self._locked:
            self._shared.patience = patience

    def _activity(self) -> object:
        try:
            return self._shared.steps, self._path.stat().st_mtime_ns
        except OSError:
            return self._shared.steps

    def try_acquire(self) -> bool:
        self._locked = self._locked or self._shared.lock.acquire(blocking=False)
        if not self._locked:
            return False
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            file = os.open(self._path, os.O_RDWR | os.O_CREAT | getattr(os, "O_NOFOLLOW", 0), 0o666)
        except OSError:
            return True  # The store will warn about this folder. Threads still take turns.
        try:
            # The last holder may have deleted the file between our opening and locking it.
            if _lock_file(file) and os.path.samestat(os.fstat(file), self._path.stat()):
                self.inherited = os.read(file, 1 << 16).decode(errors="replace").partition("\n")[0]
                self._file = file
        except FileNotFoundError:
            pass
        except OSError:
            return True  # A file system without locks.
        finally:
            if self._file is None:
                os.close(file)
        return self._file is not None

    def touch(self) -> None:
        self._shared.steps += 1
        if self._file is not None:
            with contextlib.suppress(OSError):
                os.utime(self._path)

    def note(self, text: str) -> None:
        """Leave one line for the next holder, should this process die."""
        if self._file is not None:
            with contextlib.suppress(OSError):
                os.lseek(self._file, 0, os.SEEK_SET)
                os.write(self._file, text.encode() + b"\n")

    def release(self) -> None:
        try:
            if self._file is not None:
                self.note("")
                with contextlib.suppress(OSError):
                    self._path.unlink()
                os.close(self._file)
        finally:
            if self._locked:
                self._shared.patience, self._shared.given_up_at = math.inf, -1
                self._shared.lock.release()


def _lock_file(file: int) -> bool:
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(file, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except (BlockingIOError, PermissionError):
        return False
    return True
