"""A progress bar for long races, on a terminal and nowhere else."""

from __future__ import annotations

import sys
import threading
import time
from typing import Any

from .._tables import printable

DELAY_S = 1.0
_terminal = threading.Lock()  # One bar at a time, however races nest or overlap.


class Progress:
    def __init__(self, name: str) -> None:
        self._name, self._began = printable(name), time.monotonic()
        self._bar: Any = None
        self._drawn = 0.0
        self._wanted = bool(getattr(sys.stderr, "isatty", bool)())

    def show(self, phase: str, share: float) -> None:
        if self._bar is None:
            if not self._wanted or time.monotonic() - self._began < DELAY_S:
                return
            if not _terminal.acquire(blocking=False):
                return
            self._start()
        self._bar.update(self._task, completed=share, description=f"Tuning {self._name}: {phase}")
        if time.monotonic() - self._drawn > 0.1:
            self._bar.refresh()
            self._drawn = time.monotonic()

    def _start(self) -> None:
        from rich import console, progress

        # Drawn only between samples: a thread that redraws would disturb them.
        self._bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._bar.add_task("", total=1)
        self._bar.start()

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exception: Any) -> None:
        if self._bar is not None:
            _terminal.release()
            self._bar.stop()
