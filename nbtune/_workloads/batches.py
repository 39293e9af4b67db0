"""A batch of trials, and the two replaceable parts that work on it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from .._config import Config
from .._processes.compilers import apart_from_trials, compile_together
from .._processes.worker import Died
from .._race import TrialBatch
from .._race.ahead import missing_code
from .._race.apart import entries_of, run_trials, watch
from .._store.records import Record, Result
from .._tuning_state import TuningState, Work
from .tasks import Task


class Batch:
    """Some configs of one task. `results` has one item for each, with `time_ms` or `error`."""

    def __init__(
        self,
        task: Task,
        proposed: list[tuple[Result, Config]],
        call: Callable[..., Any],
        record: Callable[[], Record],
    ) -> None:
        self.task = task
        self.configs = [config for _, config in proposed]
        self.results = [result for result, _ in proposed]
        self._call, self._record = call, record
        self._others: list[Result] = []  # The leader's, which ran beside them.
        self._work: Work | None = None  # Known once a worker has run it.

    @property
    def open(self) -> list[int]:
        """The indices of the configs that have neither a time nor an error yet."""
        return [i for i, r in enumerate(self.results) if r.time_ms is None and r.error is None]

    def succeed(self, index: int, ms: float) -> None:
        """Give a config its time."""
        if not 0 < ms < math.inf:
            raise ValueError(f"ms must be a positive number, not {ms!r}; for a failure, call fail")
        timed: Any = {"time_ms": float(ms), "relative": float(ms), "samples": 1}
        self.results[index] = dataclasses.replace(self.results[index], **timed)

    def fail(self, index: int, error: object, stage: str = "run") -> None:
        """Give a config its reason for having no time."""
        self.results[index] = self.results[index].failed(stage, str(error))

    def _take(self, results: Iterable[Result]) -> None:
        places = {result.id: index for index, result in enumerate(self.results)}
        for result in results:
            if result.id in places:
                self.results[places[result.id]] = result
            else:
                self._others.append(result)

    def _survive(self, step: Callable[[list[Result]], None]) -> None:
        """Do `step` for the open configs. One that kills the worker costs only its own trial."""
        while self.open:
            try:
                return step([self.results[index] for index in self.open])
            except Died as death:
                known = (*(self.results[i] for i in self.open), *self._record().timed)
                blamed = {r.id for r in self._others}
                culprit = next(
                    (r for r in known if r.id == death.note and r.id not in blamed), None
                )
                if culprit is None:
                    raise RuntimeError(f"the worker {death.reason}") from None
                self._take([culprit.failed("crash", death.reason, crashes=2)])


class Builder:
    """Compiles a batch in a worker process, while a GPU measures the one before.

    A subclass overrides `build`, and calls `batch.fail` for each config that does not compile.
    """

    def build(self, batch: Batch) -> None:
        batch._survive(lambda wanted: batch._take(batch._call("build", _build, wanted)))


class Runner:
    """Checks and times a batch against the task's leader, in a worker process.

    A subclass overrides `run`, and calls `batch.succeed` or `batch.fail` for each of `batch.open`.
    """

    def run(self, batch: Batch) -> None:
        def step(wanted: list[Result]) -> None:
            record = batch._record().with_results(batch._others)
            results, batch._work = batch._call("run", run_trials, record, wanted)
            batch._take(results)

        batch._survive(step)


def _build(state: TuningState, wanted: Sequence[Result]) -> list[Result]:
    """Compile into the cache on disk, for the measuring process. Returns the failures."""
    entries = entries_of(state, wanted)
    call = state.call_for(entries)
    trials = TrialBatch(state.spec, call, state.device, watch, lenient=True)
    is_missing, compilations = missing_code(entries, call)
    with apart_from_trials() if is_missing and not call.on_gpu else contextlib.nullcontext():
        compile_together(compilations, takes_part=False)
        trials.build(entries)
    return trials.failures
