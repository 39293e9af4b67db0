"""A workload: the tuned calls of one run of a program."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FrameType

from .._candidates import Entry
from .._config import spelled
from .._errors import warn
from .._race.jobs import Job, Listener, Replay
from .._replayable import outermost
from .._settings import current_settings
from .._tables import as_html, as_text
from .._tuned import Tuned
from .._tuning_state import TuningState
from . import file
from .file import ImportPath, RecordedTask
from .tasks import Task


class Workload:
    """Each tuned kernel and key that a program used, with the number of its calls."""

    def __init__(self) -> None:
        self._recorded: list[RecordedTask] = []

    @property
    def tasks(self) -> list[Task]:
        """One `Task` for each kernel and key, whose `weight` is the number of calls."""
        return [
            Task(t.kernel, spelled(t.key), t.calls, note=t.problem, failed=bool(t.problem))
            for t in self._recorded
        ]

    def __len__(self) -> int:
        return len(self._recorded)

    def __iter__(self) -> Iterator[Task]:
        return iter(self.tasks)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the calls' shapes, dtypes and scalars as JSON. No array's values are written."""
        if problems := file.write(Path(path), self._recorded):
            warn(f"these cannot be tuned from {path}:\n" + "\n".join(f"  {p}" for p in problems))

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Workload:
        """Read a saved workload. This imports the modules and scripts that define its kernels."""
        workload = cls()
        workload._recorded = file.read(Path(path))
        return workload

    def _table(self) -> tuple[list[str], list[dict[str, str]]]:
        rows = [{"kernel": t.kernel, "key": t.key, "calls": str(t.weight)} for t in self.tasks]
        return [f"A workload of {len(rows)} task{'s' * (len(rows) != 1)}"], rows

    def __repr__(self) -> str:
        return as_text(*self._table())

    def _repr_html_(self) -> str:
        return as_html(*self._table())


class _ReplayableCall(threading.local):
    """The call of a replayable function that a thread is in, if it is in one."""

    frame: FrameType | None = None
    replay: Replay | None = None  # Its tasks share one.
    position = 0  # How many tuned calls it has made.

    def follow(self) -> None:
        if (frame := outermost()) is None or frame is not self.frame:
            self.frame, self.replay, self.position = frame, None, 0


class _Recorder(Listener):
    def __init__(self, workload: Workload, outer: Listener | None) -> None:
        super().__init__()
        self._workload, self._outer = workload, outer
        self._by_address: dict[str, RecordedTask] = {}
        self._lock = threading.Lock()
        self._call = _ReplayableCall()

    def heard(self, kernel: object, state: TuningState, entry: Entry) -> Callable[[], None]:
        if (address := state.address.text) not in self._by_address:
            assert isinstance(kernel, Tuned)
            new = self._new_task(kernel, state, entry)
            with self._lock:
                if self._by_address.setdefault(address, new) is new:
                    self._workload._recorded.append(new)
        task = self._by_address[address]
        also = self._outer and self._outer.heard(kernel, state, entry)

        def count() -> None:
            self._call.follow()
            self._call.position += 1
            with self._lock:
                task.calls += 1
            if also:
                also()

        return count

    def _new_task(self, kernel: Tuned, state: TuningState, entry: Entry) -> RecordedTask:
        call, at = self._call, state.address
        call.follow()
        if call.frame:
            replay = call.replay = call.replay or Replay.of_function(call.frame)
        else:
            replay = Replay.of_kernel(kernel._describe, state, entry)
        job = Job.of(state, replay, call.position)
        origin = ImportPath.of(replay.function if call.frame else kernel)
        return RecordedTask(at.kernel, at.key, at.types, 0, at.device, at.checksum, job, origin)


@contextlib.contextmanager
def record() -> Iterator[Workload]:
    """Run a block untuned, and note each tuned kernel, key and call count in a `Workload`."""
    workload = Workload()
    recorder = _Recorder(workload, current_settings()._recorder)
    try:
        with recorder.listening():
            yield workload
    finally:
        recorder._call = _ReplayableCall()  # The last frame holds real arrays.
