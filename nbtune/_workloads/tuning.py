"""`nbtune.tune`: one budget, spent over a workload's tasks."""

from __future__ import annotations

import contextlib
import math
import numbers
import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

from .._errors import CheckWarning, TuningError, warn
from .._options import positive_integer
from .._processes.machines import DaskMachine, LocalMachine, addresses
from .._race.jobs import release
from .._search import Strategy, strategy_class
from .._settings import current_settings
from .._store.store import load_record, save_record
from .._tuned import forget_plans
from .._tuning_state import listed
from .batches import Batch, Builder, Runner
from .executors import MachineExecutor, TuningRun
from .schedulers import Budget, Outcome, Scheduler, scheduler_for, spend
from .tasks import Report, Task, live_table
from .workload import Workload

if TYPE_CHECKING:
    from distributed import Client


def tune(
    workload: Workload | str | os.PathLike[str],
    max_trials_global: int | None = None,
    max_trials_per_task: int | None = 64,
    num_trials_per_iter: int = 8,
    scheduler: str | Scheduler | type[Scheduler] = "gradient",
    strategy: str | type[Strategy] = "model",
    callbacks: Iterable[Callable[[Batch], Any]] = (),
    client: Client | None = None,
    *,
    max_seconds: float | None = None,
    trial_timeout: float = 60.0,
    seed: int = 0,
    builder: Builder | None = None,
    runner: Runner | None = None,
) -> Report:
    """Tune a workload's tasks under one budget, and store the winners.

    Args:
        workload: What `record` gave, or the file that it was saved in.
        max_trials_global: The most configs that this run tries. None is no limit.
        max_trials_per_task: The most for one task, those already in the cache included.
        num_trials_per_iter: The most in one batch.
        scheduler: "gradient", "round_robin" or a `Scheduler`: which task gets the next batch.
        strategy: "model", "random", "exhaustive" or a `Strategy`: which configs it tries.
        callbacks: Functions that are given each measured `Batch`.
        client: A Dask client, whose workers then build and measure.
        max_seconds: When to stop. A batch that is not finished by then is dropped.
        trial_timeout: The seconds that one compilation or one run may take.
        seed: For the strategy.
        builder, runner: Replace how batches are compiled and measured.
    """
    began = time.monotonic()
    if isinstance(workload, str | os.PathLike):
        workload = Workload.load(workload)
    if not isinstance(workload, Workload):
        raise TypeError(f"workload must come from nbtune.record() or be a path, not {workload!r}")
    budget = Budget(
        _limit("max_trials_global", max_trials_global),
        _limit("max_trials_per_task", max_trials_per_task),
        positive_integer("num_trials_per_iter", num_trials_per_iter),
        began + (math.inf if max_seconds is None else _seconds("max_seconds", max_seconds)),
    )
    policy, callbacks = scheduler_for(scheduler), _callbacks(callbacks)
    strategy_class(strategy)
    for name, part, method in (
        ("client", client, "submit"),
        ("builder", builder, "build"),
        ("runner", runner, "run"),
    ):
        if part is not None and (not hasattr(part, method) or isinstance(part, type)):
            kind = "a dask.distributed.Client" if name == "client" else f"an nbtune.{name.title()}"
            raise TypeError(f"{name} must be {kind}, not {part!r}")
    tuning = TuningRun(
        *(list(workload._recorded), current_settings(), strategy, seed),
        *(builder or Builder(), runner or Runner()),
        timeout=_seconds("trial_timeout", trial_timeout),
        deadline=budget.deadline,
    )
    report = Report(tuning.tasks)
    with _executors(tuning, client) as executors, live_table(report) as draw:

        def on_batch(task: Task, outcome: Outcome) -> None:
            report.trials += outcome.trials
            draw()
            if isinstance(outcome.batch, Batch):
                for callback in callbacks:
                    callback(outcome.batch)

        executors()
        draw()
        spend(tuning.tasks, executors, policy, budget, on_batch)
    _conclude(tuning)
    report.seconds = time.monotonic() - began
    return report


def _limit(name: str, value: int | None) -> float:
    return math.inf if value is None else positive_integer(name, value)


def _seconds(name: str, value: Any) -> float:
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")
    return float(value)


def _callbacks(given: Any) -> list[Callable[[Batch], Any]]:
    callbacks = list(given) if isinstance(given, Iterable) else [given]
    if not all(map(callable, callbacks := [c for c in callbacks if c is not None])):
        raise TypeError(f"callbacks must be a list of functions of a batch, not {given!r}")
    return callbacks


@contextlib.contextmanager
def _executors(
    tuning: TuningRun, client: Client | None
) -> Iterator[Callable[[], list[MachineExecutor]]]:
    """Gives a function that lists the executors, and takes on workers that have joined."""
    known: dict[str, MachineExecutor] = {}

    def executors() -> list[MachineExecutor]:
        places = ["here"] if client is None else addresses(client, tuning.deadline)
        if not places and not known:
            raise TuningError("the Dask client has no workers; start some, or leave out client=")
        for place in places:
            if place not in known:
                machine = LocalMachine() if client is None else DaskMachine(client, place)
                known[place] = MachineExecutor(tuning, machine)
                known[place].open()
        return [known[place] for place in places]

    with contextlib.suppress(OSError):  # Workers share compiled code through it.
        tuning.settings.cache_dir.mkdir(parents=True, exist_ok=True)
    try:
        yield executors
    finally:
        for executor in known.values():
            executor.close()
        release()
        forget_plans()


def _conclude(tuning: TuningRun) -> None:
    """Mark the tasks that the budget never reached, so that they start no race either."""
    for known in tuning.states.values():
        record, task = known.record, known.task
        if record != load_record(tuning.settings, record.address) and not task.failed:
            save_record(tuning.settings, record)
        if wrong := [result for result in record.results if result.stage == "check"]:
            message = (
                f"{known.recorded.title}: these configs gave a wrong output:\n{listed(wrong, 8)}"
            )
            warn(f"{message}\nIf the outputs may differ, set rtol= or check=False.", CheckWarning)
        if task.latency_ms is None and record.results and not task.failed:
            first, task.failed = record.results[0], task.done
            task.note = (
                f"no config worked ({first.label}: {first.error}). The arrays were made up; if the "
                f"kernel needs particular values, give it inputs="
            )
    untuned = [
        f"  {task.kernel} {task.key}: {task.note or 'the budget ran out first'}"
        for task in tuning.tasks
        if task.latency_ms is None
    ]
    if untuned:
        warn("these were not tuned:\n" + "\n".join(untuned))
