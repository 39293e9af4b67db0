"""A process that runs functions for us, and that may crash or hang without taking us along."""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from typing import IO, Any

from .._pickling import dumps

_POLL_SECONDS = 0.05
_SILENCE_SECONDS = 600.0  # The limit while no config is at work, as when importing.
_START = "import sys; sys.path[:0] = sys.argv[2:]; import {0} as w; w.serve(sys.argv[1])"

_notes: IO[bytes] | None = None
_count = itertools.count()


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
    """Starts when it is first needed, and again after it dies. One call runs at a time."""

    def __init__(self) -> None:
        self._process: Any = None
        self._lock = threading.Lock()
        self._closed = False

    def _start(self) -> None:
        handle, self._notes = tempfile.mkstemp(prefix="nbtune-worker-")
        os.close(handle)
        paths = [os.path.abspath(path) for path in sys.path]
        command = [sys.executable, "-c", _START.format(__name__), self._notes, *paths]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._replies: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._reader = threading.Thread(
            target=_listen, args=(self._process.stdout, self._replies), daemon=True
        )
        self._reader.start()

    def call(self, request: bytes, timeout: float, seconds: float = math.inf) -> Any:
        """Run a pickled function of no arguments. `timeout` is for each note that it writes."""
        with self._lock:
            if self._closed or seconds <= 0:
                raise OutOfTime
            try:
                if self._process is None or self._process.poll() is not None:
                    self._stop()
                    self._start()
                with contextlib.suppress(OSError):  # If it has died, waiting will say so.
                    pickle.dump(request, self._process.stdin)
                    self._process.stdin.flush()
                succeeded, value = pickle.loads(self._wait(timeout, time.monotonic() + seconds))
            except BaseException:
                self._stop()
                raise
            if isinstance(value, Died):
                self._stop()
            if not succeeded:
                raise value
            return value

    def _wait(self, timeout: float, deadline: float) -> bytes:
        seen, since = "", time.monotonic()
        while True:
            try:
                if (reply := self._replies.get(timeout=_POLL_SECONDS)) is not None:
                    return reply
            except queue.Empty:
                reply = b""
            with open(self._notes, errors="replace") as file:
                line = file.readline().strip()
            note, now = line.partition(" ")[2], time.monotonic()
            if self._closed or now > deadline:
                raise OutOfTime
            if reply is None:
                raise Died(f"crashed the process ({_ending(self._process.wait())})", note)
            if line != seen:
                seen, since = line, now
            elif now - since > (limit := timeout if note else max(timeout, _SILENCE_SECONDS)):
                raise Died(f"hung: no end after {limit:g} s", note)

    def _stop(self) -> None:
        if (process := self._process) is not None:
            self._process = None
            process.kill()
            process.wait()
            with contextlib.suppress(OSError):
                process.stdin.close()
            with contextlib.suppress(OSError):
                os.unlink(self._notes)

    def close(self) -> None:
        """End the process, and any call that another thread is waiting on."""
        self._closed = True
        with self._lock:
            self._stop()


def _listen(stream: IO[bytes], replies: queue.SimpleQueue[Any]) -> None:
    with stream, contextlib.suppress(EOFError, OSError, pickle.UnpicklingError):
        while True:
            replies.put(pickle.load(stream))
    replies.put(None)


def _ending(status: int) -> str:
    return (signal.strsignal(-status) or "a signal") if status < 0 else f"exit status {status}"


def note(text: str) -> None:
    """In a worker, say what is running now. Each note restarts the time limit."""
    if _notes is not None:
        _notes.seek(0)
        _notes.write(f"{next(_count)} {text}\n".encode())


def serve(notes: str) -> None:
    """The worker's side. What the functions print goes to standard error."""
    global _notes
    requests, replies = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # PR_SET_PDEATHSIG: a hung worker must not outlive its parent.
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)
    with open(notes, "wb", buffering=0) as _notes, contextlib.suppress(EOFError):
        while True:
            reply = _answer(pickle.load(requests))
            note("")
            sys.stdout.flush()
            pickle.dump(reply, replies)
            replies.flush()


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
    is_ours = isinstance(error, RuntimeError) and type(error).__name__ in (
        "RuntimeError",
        "TuningError",
    )
    return str(error) if is_ours else f"{type(error).__name__}: {error}"
