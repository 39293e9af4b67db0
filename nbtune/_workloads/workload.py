"""A workload: the tuned calls of one run of a program."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from .._config import spelled
from .._errors import warn
from .._pickling import import_path
from .._settings import override
from .._tables import as_html, as_text
from .._tuning_state import TuningState
from . import file
from .jobs import Job, Listener, job_for
from .replay import outermost
from .task import Task


class Workload:
    """Each tuned kernel and key that a program used, with the number of its calls."""

    def __init__(self) -> None:
        self._jobs: list[Job] = []

    @property
    def tasks(self) -> list[Task]:
        """One `Task` for each kernel and key, whose `weight` is the number of calls."""
        return [
            Task(j.kernel, spelled(j.key), j.calls, note=j.problem, failed=bool(j.problem))
            for j in self._jobs
        ]

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Task]:
        return iter(self.tasks)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the calls' shapes, dtypes and scalars as JSON. No array's values are written."""
        if problems := file.write(Path(path), self._jobs):
            warn(f"these cannot be tuned from {path}:\n" + "\n".join(f"  {p}" for p in problems))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Workload:
        """Read a saved workload. This imports the modules and scripts that define its kernels."""
        workload = cls()
        workload._jobs = file.read(Path(path))
        return workload

    def _table(self) -> tuple[list[str], list[dict[str, str]]]:
        rows = [{"kernel": t.kernel, "key": t.key, "calls": str(t.weight)} for t in self.tasks]
        return [f"A workload of {len(rows)} task{'s' * (len(rows) != 1)}"], rows

    def __repr__(self) -> str:
        return as_text(*self._table())

    def _repr_html_(self) -> str:
        return as_html(*self._table())


class _Recorder(Listener):
    def __init__(self, workload: Workload, outer: Any) -> None:
        self._workload, self._outer = workload, outer
        self._by_address: dict[str, Job] = {}
        self._lock = threading.Lock()
        self._thread = threading.local()
        self.kernels: set[Any] = set()

    def _position(self) -> int:
        """How many tuned calls the replayable call under way has made so far."""
        outer = outermost()
        if outer is None or getattr(self._thread, "kwargs", None) is not outer.kwargs:
            self._thread.kwargs, self._thread.position = outer and outer.kwargs, 0
        return self._thread.position

    def heard(self, state: TuningState) -> Callable[[], None]:
        self.kernels.add(state.kernel)
        if (address := state.address.text) not in self._by_address:
            new = job_for(state, outermost(), self._position())
            new.origin = _origin(new.function)
            with self._lock:
                if self._by_address.setdefault(address, new) is new:
                    self._workload._jobs.append(new)
        job, also = self._by_address[address], self._outer and self._outer.heard(state)

        def count() -> None:
            self._thread.position = self._position() + 1
            with self._lock:
                job.calls += 1
            if also:
                also()

        return count


def _origin(function: Any) -> dict[str, str] | None:
    if (path := import_path(function)) is None:
        return None
    source = getattr(sys.modules[path.partition(":")[0]], "__file__", None)
    return {"name": path, "file": os.path.abspath(source)} if source else None


@contextlib.contextmanager
def record() -> Iterator[Workload]:
    """Run a block untuned, and note each tuned kernel, key and call count in a `Workload`."""
    workload = Workload()
    with override() as settings:
        recorder = _Recorder(workload, settings._recorder)
    try:
        with override(_recorder=recorder):
            yield workload
    finally:
        for kernel in recorder.kernels:
            kernel._memory.forget()
