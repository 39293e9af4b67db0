"""The one loop that spends a budget of trials. It asks a scheduler only which task comes next."""

from __future__ import annotations

import dataclasses
import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple, Protocol

from .._config import Config
from .schedulers import Scheduler
from .task import Task


class Budget(NamedTuple):
    trials: float = math.inf
    trials_per_task: float = math.inf
    trials_per_batch: int = 8
    deadline: float = math.inf  # On the clock of `time.monotonic`.


@dataclasses.dataclass
class Outcome:
    """What one batch did for its task."""

    trials: int
    errors: int = 0
    latency_ms: float | None = None  # The task's best, this batch included.
    best_config: Config | None = None
    exhausted: bool = False  # The task has no more configs to try.
    batch: object = None  # What callbacks are shown.


class Site(Protocol):
    """A place that builds and measures."""

    depth: int  # How many batches it holds at once.

    def accepts(self, task: Task) -> bool: ...

    def submit(self, task: Task, count: int) -> Future[Outcome]:
        """Start a batch of at most `count` trials."""


class _Flight(NamedTuple):
    site: Site
    task: Task
    trials: int


def spend(
    tasks: Sequence[Task],
    sites: Callable[[], Sequence[Site]],
    scheduler: Scheduler,
    budget: Budget,
    on_batch: Callable[[Task, Outcome], None],
) -> None:
    """Keep the sites busy until the budget or the configs run out, and update `tasks` on the way.

    Trials are taken from the budget when a batch starts, so that no limit can be passed.
    """
    flights: dict[Future[Outcome], _Flight] = {}
    left = budget.trials

    def room(task: Task) -> float:
        flying = sum(flight.trials for flight in flights.values() if flight.task is task)
        return 0 if task.done else budget.trials_per_task - task.trials - flying

    def start(site: Site) -> int:
        eligible = [task for task in tasks if room(task) > 0 and site.accepts(task)]
        if not eligible or left <= 0 or time.monotonic() >= budget.deadline:
            return 0
        task = scheduler.next_task(eligible)
        if not any(task is other for other in eligible):
            raise ValueError(f"next_task must return one of the tasks it is given, not {task!r}")
        # A small budget is shared out, so that every task gets a winner.
        begun = {flight.task for flight in flights.values()}
        waiting = sum(not t.trials and t not in begun and t is not task for t in eligible)
        count = int(min(budget.trials_per_batch, room(task), max(left / (waiting + 1), 1)))
        flights[site.submit(task, count)] = _Flight(site, task, count)
        return count

    for task in tasks:
        task.done |= task.trials >= budget.trials_per_task
    while True:
        available = sites()
        for depth in range(max((site.depth for site in available), default=0)):
            for site in available:
                if sum(flight.site is site for flight in flights.values()) <= depth < site.depth:
                    left -= start(site)
        if not flights:
            return
        finished = wait(flights, return_when=FIRST_COMPLETED).done
        future = next(future for future in flights if future in finished)
        (_, task, count), outcome = flights.pop(future), future.result()
        left += count - outcome.trials
        _account(task, outcome, budget)
        if outcome.trials:
            on_batch(task, outcome)


def _account(task: Task, outcome: Outcome, budget: Budget) -> None:
    task.trials += outcome.trials
    task.errors += outcome.errors
    task.done |= outcome.exhausted or task.trials >= budget.trials_per_task
    if outcome.trials:
        task.latency_ms, task.best_config = outcome.latency_ms, outcome.best_config
        task.history.append((task.trials, task.latency_ms))
