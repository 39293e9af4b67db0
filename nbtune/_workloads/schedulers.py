"""Sharing a budget of trials between tasks.

One loop spends the budget, and asks a scheduler only which task comes next.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import numbers
import random
import statistics
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

from .._config import Config
from .tasks import Task

# How far below its median a task's best time is taken to be, while the median is unknown.
HEADROOM = 0.3
# After this many trials with no gain beyond the noise, a quarter of a task's hope is left.
PATIENCE, NOISE = 16, 0.01


class Scheduler:
    """Shares a budget of trials between tasks. A subclass overrides `next_task`."""

    def next_task(self, tasks: Sequence[Task]) -> Task:
        """Return the one of `tasks` that gets the next batch.

        `tasks` are those that can take more trials; there is at least one. The next batch
        compiles while the last is measured, so the last one's result may not be in yet.
        """
        raise NotImplementedError(f"{type(self).__name__} must define next_task(self, tasks)")


class RoundRobin(Scheduler):
    """Gives each task a batch in turn."""

    def __init__(self) -> None:
        self._turns = itertools.count()
        self._last_turn: WeakKeyDictionary[Task, int] = WeakKeyDictionary()

    def next_task(self, tasks: Sequence[Task]) -> Task:
        task = min(tasks, key=lambda task: self._last_turn.get(task, -1))
        self._last_turn[task] = next(self._turns)
        return task


class Gradient(Scheduler):
    """Gives the next batch to the task that is expected to cut the total latency most.

    Every task gets one batch first. After that, a task's expected gain per trial is its weight
    times a mix: `alpha` parts of what its last `window_size` batches gained, and `1 - alpha` parts
    of what it may yet gain. That grows with its latency and with how much its configs differ, and
    shrinks with its trials, fastest while they find nothing. `seed` breaks ties.
    """

    def __init__(self, alpha: float = 0.2, window_size: int = 3, seed: int = 0) -> None:
        if not isinstance(alpha, float | int | numbers.Real) or not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be a number from 0 to 1, not {alpha!r}")
        if not isinstance(window_size, int | numbers.Integral) or window_size < 1:
            raise ValueError(f"window_size must be an integer of 1 or more, not {window_size!r}")
        if not isinstance(seed, int | numbers.Integral):
            raise ValueError(f"seed must be an integer, not {seed!r}")
        self.alpha, self.window_size, self.seed = alpha, window_size, seed
        self._rng = random.Random(int(seed))
        self._given: WeakKeyDictionary[Task, int] = WeakKeyDictionary()

    def next_task(self, tasks: Sequence[Task]) -> Task:
        task = self._choose(tasks)
        self._given[task] = self._batches(task) + 1
        return task

    def _batches(self, task: Task) -> int:
        """How many batches the task has had, those still in flight included."""
        return max(self._given.get(task, 0), len(task.history))

    def _choose(self, tasks: Sequence[Task]) -> Task:
        if untried := [task for task in tasks if not task.trials and not self._batches(task)]:
            return max(untried, key=lambda task: task.weight)
        gains = {t: self._gain(t, t.latency_ms) for t in tasks if t.latency_ms is not None}
        # A task with no working config yet may never have one: it gets an equal share, no more.
        if unknown := [task for task in tasks if task not in gains]:
            task = min(unknown, key=self._batches)
            if not gains or self._batches(task) < statistics.fmean(map(self._batches, gains)):
                return task
        most = max(gains.values())
        return self._rng.choice([task for task, gain in gains.items() if gain == most])

    def _gain(self, task: Task, latency: float) -> float:
        """The milliseconds that one more trial is expected to take off the total."""
        curve = [(n, ms) for n, ms in task.history if ms is not None] or [(task.trials, latency)]
        # Batches in flight count as finding nothing, or one task would fill the whole pipeline.
        batch = task.trials / max(len(task.history), 1)
        trials = max(task.trials + batch * (self._batches(task) - len(task.history)), 1)

        then, latency_then = curve[max(len(curve) - 1 - self.window_size, 0)]
        recent = (latency_then - latency) / max(trials - then, 1)
        found_at = next((n for n, ms in curve if ms <= latency * (1 + NOISE)), task.trials)
        fruitless = max(trials - found_at, 0)
        # Where the best config is barely faster than the median one, little is left to find.
        headroom = max(1 - latency / task.median_ms, 0) if task.median_ms else HEADROOM
        headroom += 1 / max(task.trials - task.errors, 1) ** 2  # A time or two say nothing of that.
        hoped = headroom * latency / trials / (1 + fruitless / PATIENCE) ** 2
        return task.weight * (self.alpha * recent + (1 - self.alpha) * hoped)


def scheduler_for(scheduler: str | Scheduler | type[Scheduler]) -> Scheduler:
    """The scheduler that a `scheduler=` argument stands for."""
    if isinstance(scheduler, Scheduler):
        return scheduler
    if isinstance(scheduler, type) and issubclass(scheduler, Scheduler):
        return scheduler()
    if scheduler == "round_robin":
        return RoundRobin()
    if scheduler == "gradient":
        return Gradient()
    error = ValueError if isinstance(scheduler, str) else TypeError
    raise error(f"scheduler must be 'round_robin', 'gradient' or a Scheduler, not {scheduler!r}")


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


class Executor(Protocol):
    """Builds and measures batches of trials."""

    depth: int  # How many batches it holds at once.

    def accepts(self, task: Task) -> bool: ...

    def submit(self, task: Task, count: int) -> Future[Outcome]:
        """Start a batch of at most `count` trials."""


class _Flight(NamedTuple):
    executor: Executor
    task: Task
    trials: int


def spend(
    tasks: Sequence[Task],
    executors: Callable[[], Sequence[Executor]],
    scheduler: Scheduler,
    budget: Budget,
    on_batch: Callable[[Task, Outcome], None],
) -> None:
    """Keep the executors busy until the budget or the configs run out, and update `tasks`.

    Trials are taken from the budget when a batch starts, so that no limit can be passed.
    """
    flights: dict[Future[Outcome], _Flight] = {}
    left = budget.trials

    def room(task: Task) -> float:
        flying = sum(flight.trials for flight in flights.values() if flight.task is task)
        return 0 if task.done else budget.trials_per_task - task.trials - flying

    def start(executor: Executor) -> int:
        eligible = [task for task in tasks if room(task) > 0 and executor.accepts(task)]
        if not eligible or left <= 0 or time.monotonic() >= budget.deadline:
            return 0
        task = scheduler.next_task(eligible)
        if not any(task is other for other in eligible):
            raise ValueError(f"next_task must return one of the tasks it is given, not {task!r}")
        # A small budget is shared out, so that every task gets a winner.
        begun = {flight.task for flight in flights.values()}
        waiting = sum(not t.trials and t not in begun and t is not task for t in eligible)
        count = int(min(budget.trials_per_batch, room(task), max(left / (waiting + 1), 1)))
        flights[executor.submit(task, count)] = _Flight(executor, task, count)
        return count

    for task in tasks:
        task.done |= task.trials >= budget.trials_per_task
    while True:
        available = executors()
        for depth in range(max((executor.depth for executor in available), default=0)):
            for executor in available:
                busy = sum(flight.executor is executor for flight in flights.values())
                if busy <= depth < executor.depth:
                    left -= start(executor)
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
