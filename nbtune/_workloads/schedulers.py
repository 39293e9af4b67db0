"""Schedulers, which choose the task that gets the next batch of trials."""

from __future__ import annotations

import itertools
import numbers
import random
import statistics
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from .task import Task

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
