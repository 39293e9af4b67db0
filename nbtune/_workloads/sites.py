"""A machine at work on a workload: batches go through its builder, its runner and the store."""

from __future__ import annotations

import collections
import contextlib
import contextvars
import dataclasses
import functools
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from .._config import Config, spelled
from .._errors import warn
from .._pickling import dumps
from .._settings import Settings
from .._store.records import Record, Result
from .._store.store import load_record, save_record
from .._tuned import Tuned
from . import steps
from .batches import Batch, Builder, Runner
from .jobs import Job
from .loop import Outcome
from .machines import Lost, Machine
from .task import Task
from .worker import Died, OutOfTime, Unportable, describe


@dataclasses.dataclass
class Standing:
    """What is known of one task on one model of device."""

    job: Job
    task: Task
    record: Record
    configs: dict[str, Config]
    pending: list[Result] = dataclasses.field(default_factory=list)
    proposing: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    merging: threading.Lock = dataclasses.field(default_factory=threading.Lock)


@dataclasses.dataclass
class Campaign:
    """What the sites of one run share."""

    jobs: list[Job]
    settings: Settings
    strategy: Any
    seed: int
    builder: Builder
    runner: Runner
    timeout: float
    deadline: float
    tasks: list[Task] = dataclasses.field(default_factory=list)
    standings: dict[str, Standing] = dataclasses.field(default_factory=dict)  # By address.
    unportable: set[str] = dataclasses.field(default_factory=set)
    here: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    devices: dict[str, threading.Lock] = dataclasses.field(
        default_factory=lambda: collections.defaultdict(threading.Lock)
    )


class MachineSite:
    depth = 2  # One batch compiles while one is measured.

    def __init__(self, campaign: Campaign, machine: Machine) -> None:
        self._campaign, self._machine = campaign, machine
        self._lanes = {lane: ThreadPoolExecutor(1, f"nbtune-{lane}") for lane in ("build", "run")}
        self._standings: dict[Task, tuple[Standing, str]] = {}
        self.lost = False

    def open(self) -> None:
        """Learn each job's address on this machine's devices, and resume from the store."""
        campaign, weights = self._campaign, collections.Counter[str]()
        for job in campaign.jobs:
            try:
                if job.problem:
                    raise RuntimeError(job.problem)
                blank, device = self._call(job, "build", steps.introduce)
                if (address := blank.address.text) not in campaign.standings:
                    campaign.standings[address] = self._resume(job, blank)
                    campaign.tasks.append(campaign.standings[address].task)
            except Lost:
                self.lost = True
                return
            except Exception as error:
                task = Task(job.kernel, spelled(job.key), job.calls, note="the time ran out first")
                if not isinstance(error, OutOfTime):
                    task.done, task.failed, task.note = True, True, _reason(error)
                if all(vars(task) != vars(other) for other in campaign.tasks):
                    campaign.tasks.append(task)
            else:
                standing = campaign.standings[address]
                weights[address] += job.calls
                standing.task.weight = weights[address]
                self._standings[standing.task] = standing, device

    def _resume(self, job: Job, blank: Record) -> Standing:
        record, best = blank, None
        if job.device == blank.address.device and job.checksum != blank.address.checksum:
            warn(
                f"{job.title} is not what was recorded: it or its compiler has changed since, or "
                f"it reads globals that the program sets while it runs. In that case the program "
                f"will not find these results; pass such values as constexpr arguments."
            )
        if stored := load_record(self._campaign.settings, blank.address):
            record, best = self._call(job, "build", steps.resume, stored)
        address, winner = record.address, record.winner
        tried = [result for result in record.results if result.is_trial and not result.removed]
        task = Task(address.kernel, spelled(address.key), job.calls, record.flops or blank.flops)
        task.device, task.trials, task.errors = (
            address.device,
            len(tried),
            sum(bool(r.error) for r in tried),
        )
        if winner and best is not None:
            task.latency_ms, task.best_config = winner.time_ms, best
            task.median_ms = (winner.time_ms or 0) * record.gain
            task.history.append((task.trials, task.latency_ms))
        record = dataclasses.replace(
            record, budgeted=True, options=blank.options, module=blank.module
        )
        return Standing(job, task, record, {winner.id: best} if winner and best is not None else {})

    def _call(self, job: Job, lane: str, step: Any, *arguments: Any) -> Any:
        campaign, settings = self._campaign, self._campaign.settings
        ours = self._machine.is_local and isinstance(job.function, Tuned)
        checksum = job.function._checksum if ours else None
        request = steps.Request(step, job, arguments, settings.cache_dir, settings.device, checksum)
        seconds = campaign.deadline - time.monotonic()
        if job.id not in campaign.unportable:
            try:
                return self._machine.call(lane, _pickled(request), campaign.timeout, seconds)
            except Unportable as error:
                if not self._machine.is_local:
                    raise
                campaign.unportable.add(job.id)
                warn(
                    f"{job.title} cannot be sent to a worker process ({error}), so it is tuned in "
                    f"this one, where a config that crashes or hangs ends the run."
                )
        if seconds <= 0:
            raise OutOfTime
        with campaign.here:
            return request()

    def accepts(self, task: Task) -> bool:
        return task in self._standings and not self.lost

    def submit(self, task: Task, count: int) -> Future[Outcome]:
        standing, device = self._standings[task]
        built = self._lanes["build"].submit(
            contextvars.copy_context().run, self._build, standing, count
        )
        return self._lanes["run"].submit(
            contextvars.copy_context().run, self._run, standing, device, count, built
        )

    def _build(self, standing: Standing, count: int) -> Batch:
        campaign = self._campaign
        call = functools.partial(self._call, standing.job)
        with standing.proposing:
            with standing.merging:
                known = standing.record, list(standing.pending)
            proposed = call("build", steps.propose, *known, count, campaign.strategy, campaign.seed)
            with standing.merging:
                standing.pending += [result for result, _ in proposed]
        batch = Batch(standing.task, proposed, call, lambda: standing.record)
        with self._giving_back(standing, batch), _failing(batch, "build"):
            campaign.builder.build(batch)
        return batch

    def _run(self, standing: Standing, device: str, count: int, built: Future[Batch]) -> Outcome:
        task, batch = standing.task, None
        try:
            batch = built.result()
            with (
                self._giving_back(standing, batch),
                self._campaign.devices[device],
                _failing(batch, "run"),
            ):
                if batch.open:
                    self._campaign.runner.run(batch)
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
        winner = self._merge(standing, batch).winner
        errors = sum(result.error is not None for result in batch.results)
        best = (winner.time_ms, standing.configs.get(winner.id)) if winner else (None, None)
        return Outcome(len(batch.results), errors, *best, len(batch.results) < count, batch)

    @contextlib.contextmanager
    def _giving_back(self, standing: Standing, batch: Batch) -> Any:
        """Let the configs of a batch that is abandoned be proposed again."""
        try:
            yield
        except BaseException:
            with standing.merging:
                _settle(standing, batch)
            raise

    def _merge(self, standing: Standing, batch: Batch) -> Record:
        with standing.merging:
            record, results = standing.record, [*batch._others, *batch.results]
            if batch._work is None and record.winner:  # A user's runner gives plain times.
                results.append(dataclasses.replace(record.winner, relative=record.winner.time_ms))
            record = dataclasses.replace(record.with_batch(results), tuned_at=time.time())
            if batch._work and batch._work.timed:
                record = dataclasses.replace(
                    record, flops=batch._work.flops, nbytes=batch._work.nbytes
                )
                standing.task.flops = record.flops
            standing.record = record
            if record.winner:
                standing.task.median_ms = (record.winner.time_ms or 0) * record.gain
            standing.configs |= {r.id: c for r, c in zip(batch.results, batch.configs, strict=True)}
            _settle(standing, batch)
            if batch.results:
                save_record(self._campaign.settings, record)
            return record

    def close(self) -> None:
        self._machine.close()
        for lane in self._lanes.values():
            lane.shutdown(cancel_futures=True)


def _settle(standing: Standing, batch: Batch) -> None:
    ids = {result.id for result in batch.results}
    standing.pending = [result for result in standing.pending if result.id not in ids]


@contextlib.contextmanager
def _failing(batch: Batch, stage: str) -> Any:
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


def _pickled(request: steps.Request) -> bytes:
    try:
        return dumps(request)
    except Exception as error:
        raise Unportable(describe(error)) from None
