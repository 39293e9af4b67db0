"""A machine at work on a workload: batches go through its builder, its runner and the store."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._config import Config, spelled
from .._errors import warn
from .._pickling import dumps
from .._processes.machines import Lost, Machine
from .._processes.worker import Died, OutOfTime, Unportable, describe
from .._race import Proposals
from .._race.jobs import Packed, Replay, StepRequest
from .._search import Strategy
from .._settings import Settings
from .._store.records import Record, Result
from .._store.store import load_record, save_record
from .._tuning_state import TuningState, merge
from .batches import Batch, Builder, Runner
from .file import RecordedTask
from .schedulers import Outcome
from .tasks import Task


@dataclasses.dataclass
class TaskState:
    """What is known of one task on one model of device."""

    recorded: RecordedTask
    task: Task
    record: Record
    configs: dict[str, Config]
    pending: list[Result] = dataclasses.field(default_factory=list)
    proposing: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    merging: threading.Lock = dataclasses.field(default_factory=threading.Lock)


@dataclasses.dataclass
class TuningRun:
    """What the executors of one run share."""

    recorded: list[RecordedTask]
    settings: Settings
    strategy: str | type[Strategy]
    seed: int
    builder: Builder
    runner: Runner
    timeout: float
    deadline: float
    tasks: list[Task] = dataclasses.field(default_factory=list)
    states: dict[str, TaskState] = dataclasses.field(default_factory=dict)  # By address.
    unportable: set[RecordedTask] = dataclasses.field(default_factory=set)
    packed: dict[Replay, Packed] = dataclasses.field(default_factory=dict)
    here: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    devices: dict[str, threading.Lock] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(threading.Lock)
    )


class MachineExecutor:
    depth = 2  # One batch compiles while one is measured.

    def __init__(self, tuning: TuningRun, machine: Machine) -> None:
        self._tuning, self._machine = tuning, machine
        self._lanes = {lane: ThreadPoolExecutor(1, f"nbtune-{lane}") for lane in ("build", "run")}
        self._states: dict[Task, tuple[TaskState, str]] = {}
        self.lost = False

    def open(self) -> None:
        """Learn each task's address on this machine's devices, and resume from the store."""
        tuning, weights = self._tuning, collections.Counter[str]()
        if type(tuning.runner) is Runner:
            self._lanes["run"].submit(self._start_measuring_process)
        for recorded in tuning.recorded:
            try:
                blank, device = self._call(recorded, "build", _introduce)
                if (address := blank.address.text) not in tuning.states:
                    tuning.states[address] = self._resume(recorded, blank)
                    tuning.tasks.append(tuning.states[address].task)
            except Lost:
                self.lost = True
                return
            except Exception as error:
                task = Task(
                    recorded.kernel,
                    spelled(recorded.key),
                    recorded.calls,
                    note="the time ran out first",
                )
                if not isinstance(error, OutOfTime):
                    task.done, task.failed, task.note = True, True, _reason(error)
                if all(vars(task) != vars(other) for other in tuning.tasks):
                    tuning.tasks.append(task)
            else:
                known = tuning.states[address]
                weights[address] += recorded.calls
                known.task.weight = weights[address]
                self._states[known.task] = known, device

    def _resume(self, recorded: RecordedTask, blank: Record) -> TaskState:
        record, best = blank, None
        if recorded.device == blank.address.device and recorded.checksum != blank.address.checksum:
            warn(
                f"{recorded.title} is not what was recorded: it or its compiler has changed since, "
                f"or it reads globals that the program sets while it runs. In that case the "
                f"program will not find these results; pass such values as constexpr arguments."
            )
        if stored := load_record(self._tuning.settings, blank.address):
            record, best = self._call(recorded, "build", _resume, stored)
        address, winner = record.address, record.winner
        tried = [result for result in record.results if result.is_trial and not result.removed]
        task = Task(
            address.kernel, spelled(address.key), recorded.calls, record.flops or blank.flops
        )
        task.device, task.trials = address.device, len(tried)
        task.errors = sum(bool(result.error) for result in tried)
        if winner and best is not None:
            task.latency_ms, task.best_config = winner.time_ms, best
            task.median_ms = (winner.time_ms or 0) * record.gain
            task.history.append((task.trials, task.latency_ms))
        record = dataclasses.replace(
            record, budgeted=True, options=blank.options, module=blank.module
        )
        return TaskState(
            recorded, task, record, {winner.id: best} if winner and best is not None else {}
        )

    def _request(self, recorded: RecordedTask, step: Callable[..., Any], *args: Any) -> StepRequest:
        if (job := recorded.job) is None:
            raise RuntimeError(recorded.problem)
        # A worker that imports a kernel may not see the globals that this process has set.
        is_ours = self._machine.is_local and job.replay.geometry is not None
        checksum = job.replay.function()[1] if is_ours else None
        settings = self._tuning.settings
        return StepRequest(step, job, args, settings.cache_dir, settings.device, checksum)

    def _pickled(self, request: StepRequest) -> bytes:
        packed, replay = self._tuning.packed, request.job.replay
        try:
            sent: Any = packed.get(replay) or packed.setdefault(replay, Packed(replay))
            job = dataclasses.replace(request.job, replay=sent)
            return dumps(dataclasses.replace(request, job=job))
        except Exception as error:
            raise Unportable(describe(error)) from None

    def _start_measuring_process(self) -> None:
        """Importing and loading take seconds, which can pass while the other process does so."""
        tuning = self._tuning
        with contextlib.suppress(Exception):  # The same request in `open` reports any error.
            request = self._pickled(self._request(tuning.recorded[0], _introduce))
            self._machine.call("run", request, tuning.timeout, tuning.deadline - time.monotonic())

    def _call(
        self, recorded: RecordedTask, lane: str, step: Callable[..., Any], *arguments: Any
    ) -> Any:
        tuning, request = self._tuning, self._request(recorded, step, *arguments)
        seconds = tuning.deadline - time.monotonic()
        if recorded not in tuning.unportable:
            try:
                return self._machine.call(lane, self._pickled(request), tuning.timeout, seconds)
            except Unportable as error:
                if not self._machine.is_local:
                    raise
                tuning.unportable.add(recorded)
                warn(
                    f"{recorded.title} cannot be sent to a worker process ({error}), so it is "
                    f"tuned in this one, where a config that crashes or hangs ends the run."
                )
        if seconds <= 0:
            raise OutOfTime
        with tuning.here:
            return request()

    def accepts(self, task: Task) -> bool:
        return task in self._states and not self.lost

    def submit(self, task: Task, count: int) -> Future[Outcome]:
        known, device = self._states[task]
        built = self._lanes["build"].submit(
            contextvars.copy_context().run, self._build, known, count
        )
        return self._lanes["run"].submit(
            contextvars.copy_context().run, self._run, known, device, count, built
        )

    def _build(self, known: TaskState, count: int) -> Batch:
        tuning = self._tuning
        call = functools.partial(self._call, known.recorded)
        with known.proposing:
            with known.merging:
                tried = known.record, list(known.pending)
            proposed = call("build", _propose, *tried, count, tuning.strategy, tuning.seed)
            with known.merging:
                known.pending += [result for result, _ in proposed]
        batch = Batch(known.task, proposed, call, lambda: known.record)
        with self._giving_back(known, batch), _failing(batch, "build"):
            tuning.builder.build(batch)
        return batch

    def _run(self, known: TaskState, device: str, count: int, built: Future[Batch]) -> Outcome:
        task, batch = known.task, None
        try:
            batch = built.result()
            with (
                self._giving_back(known, batch),
                self._tuning.devices[device],
                _failing(batch, "run"),
            ):
                if batch.open:
                    self._tuning.runner.run(batch)
        except OutOfTime:
            return Outcome(0)
        except Lost:
            self.lost, lost = True, len(batch.results) if batch and not self.lost else 0
            return Outcome(lost, lost, task.latency_ms, task.best_config)
        except Exception as error:
            task.failed, task.note = True, _reason(error)
            return Outcome(0, exhausted=True)
        for index in batch.open:
            batch.fail(index, "the runner gave it no time")
        winner = self._merge(known, batch).winner
        errors = sum(result.error is not None for result in batch.results)
        best = (winner.time_ms, known.configs.get(winner.id)) if winner else (None, None)
        return Outcome(len(batch.results), errors, *best, len(batch.results) < count, batch)

    @contextlib.contextmanager
    def _giving_back(self, known: TaskState, batch: Batch) -> Iterator[None]:
        """Let the configs of a batch that is abandoned be proposed again."""
        try:
            yield
        except BaseException:
            with known.merging:
                _settle(known, batch)
            raise

    def _merge(self, known: TaskState, batch: Batch) -> Record:
        with known.merging:
            record, results = known.record, [*batch._others, *batch.results]
            if batch._work is None and record.winner:  # A user's runner gives plain times.
                results.append(dataclasses.replace(record.winner, relative=record.winner.time_ms))
            has_times = any(result.time_ms is not None for result in results)
            known.record = record = merge(record, results, batch._work if has_times else None)
            known.task.flops = record.flops or known.task.flops
            if record.winner:
                known.task.median_ms = (record.winner.time_ms or 0) * record.gain
            known.configs |= {r.id: c for r, c in zip(batch.results, batch.configs, strict=True)}
            _settle(known, batch)
            if batch.results:
                save_record(self._tuning.settings, record)
            return record

    def close(self) -> None:
        self._machine.close()
        for lane in self._lanes.values():
            lane.shutdown(cancel_futures=True)


def _settle(known: TaskState, batch: Batch) -> None:
    ids = {result.id for result in batch.results}
    known.pending = [result for result in known.pending if result.id not in ids]


@contextlib.contextmanager
def _failing(batch: Batch, stage: str) -> Iterator[None]:
    """An error of a builder or runner is the batch's, and ends nothing else."""
    try:
        yield
    except (Lost, OutOfTime):
        raise
    except Exception as error:
        for index in batch.open:
            batch.fail(index, _reason(error), stage)


def _reason(error: Exception) -> str:
    return f"the worker {error.reason}" if isinstance(error, Died) else describe(error)


# Steps, which run in a worker process beside the device.


def _introduce(state: TuningState) -> tuple[Record, str]:
    """An empty record for the task on this device, and which device that is."""
    return merge(state.current(None), [], state.work(state.call)), state.device.identity


def _resume(state: TuningState, stored: Record) -> tuple[Record, Config | None]:
    """What still holds of a stored record, and its winner."""
    record = state.current(stored)
    leader = state.prepare_leader(record)
    return record, leader.config if leader else None


def _propose(
    state: TuningState,
    record: Record,
    pending: Sequence[Result],
    count: int,
    strategy: str | type[Strategy],
    seed: int,
) -> list[tuple[Result, Config]]:
    """The next configs to try. Those in `record` and `pending` have been."""
    proposals = Proposals(state, record, strategy, seed, pending)
    return [(entry.result, entry.config) for entry in proposals.ask(count)]
