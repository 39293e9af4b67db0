"""Schedulers, which choose the task that gets the next batch of trials."""

from __future__ import annotations

import itertools
import numbers
import random
from collections.abc import Sequence
from weakref import WeakKeyDictionary

from .task import Task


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
    """Gives the next batch to the task that is expected to cut the total latency most."""

    def __init__(self, alpha: float = 0.2, window_size: int = 3, seed: int = 0) -> None:
        if not isinstance(alpha, numbers.Real) or not 0 <= alpha <= 1:
            raise ValueError(f"alpha must be a number from 0 to 1, not {alpha!r}")
        if not isinstance(window_size, numbers.Integral) or window_size < 1:
            raise ValueError(f"window_size must be an integer of 1 or more, not {window_size!r}")
        self.alpha, self.window_size, self.seed = alpha, window_size, seed
        self._rng = random.Random(seed)
        self._started: WeakKeyDictionary[Task, bool] = WeakKeyDictionary()

    def next_task(self, tasks: Sequence[Task]) -> Task:
        for task in tasks:
            if not task.trials and task not in self._started:
                self._started[task] = True
                return task
        return max(tasks, key=lambda t: ((t.weighted_latency_ms or 0) / (t.trials or 1)))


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
