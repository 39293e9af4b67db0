"""The steps of tuning a job, as they run in a worker process beside the device."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from .._candidates import Entry
from .._config import Config
from .._race import DeviceFault, Proposals, TrialBatch, run_batch
from .._settings import override
from .._store.records import Record, Result
from .._tuning_state import TuningState, merge
from . import worker
from .jobs import Job, state_for

_MOST_STATES = 4  # Each holds its arrays.
_states: dict[str, TuningState] = {}


@dataclasses.dataclass(frozen=True)
class Request:
    """One step for one job. `checksum` is the recording process's, if that is on this machine."""

    step: Callable[..., Any]
    job: Job
    arguments: tuple[Any, ...]
    cache_dir: Path
    device: str
    checksum: str | None = None

    def __call__(self) -> Any:
        # Kernels that the job's own kernel calls must not start races outside the budget.
        settings: dict[str, Any] = {"mode": "cached", "device": self.device, "_recorder": None}
        if os.path.isdir(self.cache_dir):
            settings["cache_dir"] = self.cache_dir
        with override(**settings), _quiet():
            return self.step(self._state(), *self.arguments)

    def _state(self) -> TuningState:
        state = _states.pop(self.job.id, None)
        if state is None:
            while len(_states) >= _MOST_STATES:
                _states.pop(next(iter(_states)), None)
            if self.checksum:
                self.job.function._checksum = self.checksum
            state = state_for(self.job)
        _states[self.job.id] = state
        return state


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(under-utilization|Host array used)")
        yield


def release() -> None:
    """Let go of the made-up arrays, where steps ran in the caller's own process."""
    _states.clear()


def introduce(state: TuningState) -> tuple[Record, str]:
    """An empty record for the job on this device, and which device that is."""
    return merge(state.current(None), [], state.work(state.call)), state.device.identity


def resume(state: TuningState, stored: Record) -> tuple[Record, Config | None]:
    """What still holds of a stored record, and its winner."""
    record = state.current(stored)
    leader = state.prepare_leader(record)
    return record, leader.config if leader else None


def propose(
    state: TuningState,
    record: Record,
    pending: Sequence[Result],
    count: int,
    strategy: Any,
    seed: int,
) -> list[tuple[Result, Config]]:
    """The next configs to try. Those in `record` and `pending` have been."""
    proposals = Proposals(state, record, strategy, seed, pending)
    return [(entry.result, entry.config) for entry in proposals.ask(count)]


def build(state: TuningState, wanted: Sequence[Result]) -> list[Result]:
    """Compile into the cache on disk, for the measuring process. Returns the failures."""
    entries = _entries(state, wanted)
    batch = TrialBatch(state.spec, state.call_for(entries), state.device, _watch, lenient=True)
    batch.build(entries)
    return batch.failures


def run(
    state: TuningState, record: Record, wanted: Sequence[Result]
) -> tuple[list[Result], Record]:
    """One batch against the leader: its results, and an empty record with the work of one run."""
    try:
        results, work = run_batch(state, record, _entries(state, wanted), _watch, lenient=True)
    except DeviceFault as fault:
        raise worker.Died(fault.result.error or "", fault.result.id) from None
    return results, merge(Record(record.address), results, work)


def _entries(state: TuningState, wanted: Sequence[Result]) -> list[Entry]:
    return [entry for result in wanted if (entry := state.spec.find(result))]


def _watch(entry: Entry | None) -> None:
    worker.note(entry.result.id if entry else "")
