"""Shares compilations with worker processes, when there are enough of them and cores to spare."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import logging
import os
import queue
import statistics
import threading
import time
import weakref
from collections.abc import Callable, Collection

from .._backends import Compiled, Target
from .._backends.python import HostDevice
from .._pickling import dumps
from .._settings import current_settings
from .._store import CODE, code, locks
from .._threads import has_small_stack
from .capacity import Capacity, allowed_cores
from .compilations import Compilation, serve_compilation
from .worker import Died, Unportable, Worker, can_start_workers

log = logging.getLogger("nbtune")

_VARIABLE = "NBTUNE_COMPILE_WORKERS"
_SECONDS_PER_WORKER = 2.5  # Of compiling. A new one imports for 1 s, and warms up for another.
_BYTES_PER_WORKER = 600 << 20  # Twice what one takes.
_TYPICAL_SECONDS = 0.25  # Of one compilation, until some have been timed.
_IDLE_SECONDS = 10.0  # Then a worker ends. One race often follows another.
_TURN_PATIENCE_S = 10.0
_POLL_SECONDS = 0.5

_recent_seconds: collections.deque[float] = collections.deque(maxlen=4)
_unfit: weakref.WeakSet[Target] = weakref.WeakSet()  # Workers gave nothing useful for these.


def timed(build: Callable[[], Compiled]) -> Compiled:
    """Compile here, and learn how long that takes."""
    began = time.thread_time()
    compiled = build()
    _recent_seconds.append(max(time.thread_time() - began, 1e-3))
    return compiled


def _asked_for() -> int | None:
    if not (text := os.environ.get(_VARIABLE, "").strip().lower()) or text == "auto":
        return None
    if not text.isdecimal():
        raise ValueError(f"{_VARIABLE} is {text!r}; use a number of processes, 0 or more, or auto")
    return int(text)


def room_for(count: float, at_work: int = 0) -> int:
    """How many more workers to put to work on so many compilations."""
    settings, asked = current_settings(), _asked_for()
    folder = settings.cache_dir / CODE
    existing = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if not can_start_workers() or not code.is_saved(settings) or not os.access(existing, os.W_OK):
        return 0
    if has_small_stack():  # Pickling a function recurses deeply.
        return 0
    if asked is not None:
        return int(max(min(asked, count - 1) - at_work, 0))
    seconds = count * statistics.geometric_mean([_TYPICAL_SECONDS, *_recent_seconds])
    paid_for = max(seconds / _SECONDS_PER_WORKER, len(_idle))
    if (wanted := min(paid_for, count - 1, len(allowed_cores()) - 1) - at_work) < 1:
        return 0
    capacity = Capacity.recent()
    affordable = len(_idle) + capacity.spare_bytes() / 2 / _BYTES_PER_WORKER
    return int(min(wanted, affordable, capacity.spare_cores()))


def compile_together(compilations: Collection[Compilation], takes_part: bool = True) -> bool:
    """Compile all of these, here and in workers. Returns False at once if that would not pay.

    Errors are left for whoever needs the code to meet again. No worker is at work afterwards.
    A process that must not crash or hang in the compiler only waits, and never `takes_part`.
    """
    backlog = _Backlog(compilations)
    if not (count := backlog.room()):
        return False
    with apart_from_trials():
        backlog.finish(count, takes_part)
    return True


def apart_from_trials() -> contextlib.AbstractContextManager[object]:
    """Take turns with trials on the CPU, in this process and in any that shares its cache."""
    cpu = HostDevice(simulated=False, may_use_gpu=False).identity
    return locks.hold(current_settings().cache_dir, cpu, _TURN_PATIENCE_S)


class _Backlog:
    """Compilations that this thread takes from the front, and workers from the back."""

    def __init__(self, compilations: Collection[Compilation]) -> None:
        self._waiting: collections.deque[tuple[Compilation, bytes]] = collections.deque()
        self._crew: list[_Compiler] = []
        for each in compilations:
            try:
                if each.target not in _unfit:
                    self._waiting.append((each, each.request()))
            except Unportable as error:
                _give_up(each, error)

    def room(self) -> int:
        return room_for(len(self._waiting), len(self._crew))

    def finish(self, count: int, takes_part: bool) -> None:
        """Start with `count` workers, and take on more as that turns out to pay."""
        if not takes_part and _asked_for() is None:
            count += 1  # This thread's core.
        try:
            while self._waiting:
                self._crew += [_Compiler.hire(self) for _ in range(count)]
                if takes_part and not self._build_next():
                    return  # The rest would most likely fail in the same way.
                if not takes_part and all(each.done.wait(_POLL_SECONDS) for each in self._crew):
                    return
                locks.progress()
                count = self.room()
            for compiler in self._crew:
                while compiler.has_started and not compiler.done.wait(_POLL_SECONDS):
                    locks.progress()
        finally:
            self._waiting.clear()
            for compiler in self._crew:
                compiler.release()

    def _build_next(self) -> bool:
        try:
            timed(self._waiting.popleft()[0].build)
        except Exception:  # Or a worker has just taken the last.
            return not self._waiting
        return True

    def serve(self, compiler: _Compiler) -> None:
        """On a worker's thread."""
        with contextlib.suppress(IndexError):  # None is left.
            while True:
                # A new worker imports and compares first, so that nobody waits for it meanwhile.
                is_new = not compiler.has_started
                each, request = self._waiting[-1] if is_new else self._waiting.pop()
                if each.target in _unfit and not is_new:
                    self._waiting.appendleft((each, request))
                    return
                try:
                    if not compiler.call(functools.partial(serve_compilation, request, is_new)):
                        _give_up(each, "it depends on more than a worker sees, or is not stored")
                except (RuntimeError, Unportable) as error:
                    _give_up(each, error)
                except (Died, OSError) as error:
                    _give_up(each, error)
                    raise
                compiler.has_started = True


def _give_up(compilation: Compilation, reason: object) -> None:
    _unfit.add(compilation.target)
    log.debug("%s is compiled in this process: %s", compilation.target.python.__name__, reason)


class _Compiler:
    """A worker and the thread that waits on it. Linux kills the worker when that thread ends."""

    def __init__(self) -> None:
        self.has_started, self.done = False, threading.Event()
        self._worker, self._is_lost = Worker(is_quiet=True), False
        self._backlogs: queue.SimpleQueue[_Backlog | None] = queue.SimpleQueue()

    @classmethod
    def hire(cls, backlog: _Backlog) -> _Compiler:
        """An idle compiler or a new one, at work on `backlog`."""
        with _hiring:
            compiler = _idle.pop() if _idle else cls()
        compiler.done.clear()
        compiler._backlogs.put(backlog)
        try:
            if not compiler.has_started:
                threading.Thread(target=compiler._run, name="nbtune-compile", daemon=True).start()
        except RuntimeError:  # There are no more threads to be had.
            compiler.done.set()
        return compiler

    def call(self, function: Callable[[], bool]) -> bool:
        # It is given up if it takes far longer than compiling here would.
        seconds = max(60, 20 * max(_recent_seconds, default=0))
        return bool(self._worker.call(dumps(function), seconds, seconds))

    def _run(self) -> None:
        try:
            while backlog := self._next():
                backlog.serve(self)
                del backlog
                self.done.set()
        except Exception as error:
            log.debug("a compile worker was lost: %r", error)
        finally:
            self._is_lost = True
            self._worker.close()
            self.done.set()

    def _next(self) -> _Backlog | None:
        while True:
            with contextlib.suppress(queue.Empty):
                return self._backlogs.get(timeout=_IDLE_SECONDS)
            with _hiring:
                if self in _idle:
                    _idle.remove(self)
                    return None

    def release(self) -> None:
        """Keep it for the next backlog, unless it is still at work."""
        if self.has_started and self.done.is_set() and not self._is_lost:
            with _hiring:
                _idle.append(self)
        else:
            self.close()

    def close(self) -> None:
        self._backlogs.put(None)
        self._worker.close()


_idle: list[_Compiler] = []
_hiring = threading.Lock()


@atexit.register
def _close_idle() -> None:
    with _hiring:
        while _idle:
            _idle.pop().close()


def _forget_idle() -> None:
    """They are the parent's."""
    global _hiring
    _hiring = threading.Lock()
    _idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_idle)
