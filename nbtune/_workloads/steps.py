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
from .._race.contest import TuningState
from .._race.heat import DeviceFault, Heat, challenge
from .._race.proposals import Proposals
from .._settings import override
from .._store.records import Record, Result
from . import worker
from .jobs import Job, contest_for

_MOST_CONTESTS = 4  # Each holds its arrays.
_contests: dict[str, TuningState] = {}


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
            return self.step(self._contest(), *self.arguments)

    def _contest(self) -> TuningState:
        contest = _contests.pop(self.job.id, None)
        if contest is None:
            while len(_contests) >= _MOST_CONTESTS:
                _contests.pop(next(iter(_contests)), None)
            if self.checksum:
                self.job.function._checksum = self.checksum
            contest = contest_for(self.job)
        _contests[self.job.id] = contest
        return contest


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(under-utilization|Host array used)")
        yield


def release() -> None:
    """Let go of the made-up arrays, where steps ran in the caller's own process."""
    _contests.clear()


def introduce(contest: TuningState) -> tuple[Record, str]:
    """An empty record for the job on this device, and which device that is."""
    return contest.merged(contest.current(None), [], contest.call), contest.device.identity


def resume(contest: TuningState, stored: Record) -> tuple[Record, Config | None]:
    """What still holds of a stored record, and its winner."""
    record = contest.current(stored)
    leader = contest.leader(record)
    return record, leader.config if leader else None


def propose(
    contest: TuningState,
    record: Record,
    pending: Sequence[Result],
    count: int,
    strategy: Any,
    seed: int,
) -> list[tuple[Result, Config]]:
    """The next configs to try. Those in `record` and `pending` have been."""
    proposals = Proposals(contest, record, strategy, seed, pending)
    return [(entry.result, entry.config) for entry in proposals.ask(count)]


def build(contest: TuningState, wanted: Sequence[Result]) -> list[Result]:
    """Compile into the cache on disk, for the measuring process. Returns the failures."""
    entries = _entries(contest, wanted)
    heat = Heat(contest.spec, contest.call_for(entries), contest.device, _watch, lenient=True)
    heat.build(entries)
    return heat.failures


def run(
    contest: TuningState, record: Record, wanted: Sequence[Result]
) -> tuple[list[Result], Record]:
    """One heat against the leader: its results, and an empty record with the work of one run."""
    try:
        results, call = challenge(contest, record, _entries(contest, wanted), _watch, lenient=True)
    except DeviceFault as fault:
        raise worker.Died(fault.result.error or "", fault.result.id) from None
    return results, contest.merged(Record(record.address), results, call)


def _entries(contest: TuningState, wanted: Sequence[Result]) -> list[Entry]:
    return [entry for result in wanted if (entry := contest.spec.find(result))]


def _watch(entry: Entry | None) -> None:
    worker.note(entry.result.id if entry else "")
