"""A process that runs functions for us, and that may crash or hang without taking us along."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import math
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Pipe
from typing import Any

from .._errors import TuningError
from .._pickling import dumps

if sys.platform == "win32":
    from multiprocessing.connection import PipeConnection as Connection
else:
    from multiprocessing.connection import Connection

_POLL_SECONDS = 0.05
_SILENCE_SECONDS = 600.0  # The limit while no config is at work, as when importing.
_OBJECTS_PER_COLLECTION = 50_000  # With Python's 700, a tenth of a start goes to collecting.
_START = f"import sys; sys.path[:0] = sys.argv[3:]; import {__name__} as w; w.serve(*sys.argv[1:3])"

_notes: Connection | None = None  # In a worker: where `note` writes.


class Died(Exception):
    """The worker crashed or hung. `note` is what it last said that it was running."""

    def __init__(self, reason: str, note: str) -> None:
        super().__init__(reason, note)
        self.reason, self.note = reason, note


class OutOfTime(Exception):
    """The time limit of the whole tuning run has passed."""


class Unportable(Exception):
    """A request cannot be carried to another process."""


class Worker:
    """Starts when it is first needed, and again after it dies. One call runs at a time.

    What it prints goes to standard error, or nowhere if it `is_quiet`.
    """

    def __init__(self, is_quiet: bool = False) -> None:
        self._is_quiet = is_quiet
        self._child: _Child | None = None
        self._lock = threading.Lock()
        self._closed = False

    def call(self, request: bytes, timeout: float, seconds: float = math.inf) -> Any:
        """Run a pickled function of no arguments. `timeout` is for each note that it writes."""
        with self._lock:
            if self._closed or seconds <= 0:
                raise OutOfTime
            try:
                if self._child is None or self._child.process.poll() is not None:
                    self._stop()
                    self._child = _Child(self._is_quiet)
                with contextlib.suppress(OSError):  # If it has died, waiting will say so.
                    self._child.calls.send_bytes(request)
                reply = self._wait(self._child, timeout, time.monotonic() + seconds)
                succeeded, value = pickle.loads(reply)
            except BaseException:
                self._stop()
                raise
            if isinstance(value, Died):
                self._stop()
            if not succeeded:
                raise value
            return value

    def _wait(self, child: _Child, timeout: float, deadline: float) -> bytes:
        note, since = "", time.monotonic()
        while True:
            reply = None
            try:
                if child.calls.poll(_POLL_SECONDS):
                    reply = child.calls.recv_bytes()
            except (EOFError, OSError):
                time.sleep(_POLL_SECONDS)  # It is on its way out.
            status = (
                child.process.poll()
            )  # Before the notes, so that none follows the last one read.
            with contextlib.suppress(EOFError, OSError):
                while child.notes.poll():
                    note, since = child.notes.recv_bytes().decode(), time.monotonic()
            if reply is not None:
                return reply
            now = time.monotonic()
            if self._closed or now > deadline:
                raise OutOfTime
            if status is not None:
                raise Died(f"crashed the process ({_ending(status)})", note)
            if now - since > (limit := timeout if note else max(timeout, _SILENCE_SECONDS)):
                raise Died(f"hung: no end after {limit:g} s", note)

    def _stop(self) -> None:
        if (child := self._child) is not None:
            self._child = None
            child.kill()

    def close(self) -> None:
        """End the process, and any call that another thread is waiting on."""
        self._closed = True
        with self._lock:
            self._stop()


class _Child:
    """A new interpreter that runs `serve`, and our ends of the two connections to it.

    It is no `multiprocessing.Process`, which would run the user's script again and which a Dask
    worker may not start. Notes have a connection of their own that nobody sleeps on, so that
    writing one wakes no thread while a config is timed.
    """

    def __init__(self, is_quiet: bool) -> None:
        (self.calls, calls), (self.notes, notes) = Pipe(), Pipe(duplex=False)
        with calls, notes:
            handles = [calls.fileno(), notes.fileno()]
            paths = map(os.path.abspath, sys.path)
            command = [sys.executable, "-c", _START, *map(str, handles), *paths]
            output = subprocess.DEVNULL if is_quiet else 2
            self.process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                **_inheriting(handles),
            )

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()
        self.calls.close()
        self.notes.close()


def _inheriting(handles: list[int]) -> dict[str, Any]:
    """The options of `Popen` that hand `handles`, and no others, to the child."""
    if sys.platform == "win32":
        for handle in handles:
            os.set_handle_inheritable(handle, True)
        return {"startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": handles})}
    return {"pass_fds": handles}


def _ending(status: int) -> str:
    return (signal.strsignal(-status) or "a signal") if status < 0 else f"exit status {status}"


def is_worker() -> bool:
    return _notes is not None


def can_start_workers() -> bool:
    """False where `sys.executable` is a program that only embeds Python."""
    is_python = os.path.basename(sys.executable or "").lower().startswith("python")
    return is_python and not getattr(sys, "frozen", False)


def note(text: str) -> None:
    """In a worker, say what is running now. Each note restarts the time limit."""
    if _notes is not None:
        _notes.send_bytes(text.encode())


def serve(calls_handle: str, notes_handle: str) -> None:
    """The worker's side: answer requests until the parent hangs up."""
    global _notes
    calls, _notes = Connection(int(calls_handle)), Connection(int(notes_handle))
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # PR_SET_PDEATHSIG: a hung worker must not outlive its parent.
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            reply = _answer(calls.recv_bytes())
            note("")
            sys.stdout.flush()
            calls.send_bytes(reply)


def _answer(request: bytes) -> bytes:
    try:
        try:
            function = pickle.loads(request)
        except Exception as error:
            raise Unportable(f"{type(error).__name__}: {error}") from None
        return dumps((True, function()))
    except (Died, Unportable) as error:
        return dumps((False, error))
    except Exception as error:  # Not every exception can be unpickled.
        return dumps((False, RuntimeError(describe(error))))


def describe(error: BaseException) -> str:
    """An error in words. Its type is named, unless the message was written to stand alone."""
    is_ours = type(error) in (RuntimeError, TuningError)
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
