"""Recorded spaces as the tasks of a workload, tuned by the loop that `nbtune.tune` runs."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from concurrent.futures import Future

from nbtune import Scheduler, Task
from nbtune._search import strategy_class
from nbtune._workloads.schedulers import Budget, Outcome, spend

from ._recorded import Recorded


class _Replay:
    """An executor that looks times up. Like a real one, it chooses a batch while the last runs."""

    depth = 2

    def __init__(self, spaces: dict[Task, Recorded], strategy: str, seed: int) -> None:
        make = strategy_class(strategy)
        self._spaces = spaces
        self._strategies = {task: make(space.configs, seed=seed) for task, space in spaces.items()}
        self._best = dict.fromkeys(spaces, math.inf)
        self.totals: list[float] = []

    def accepts(self, task: Task) -> bool:
        return True

    def submit(self, task: Task, count: int) -> Future[Outcome]:
        configs = self._strategies[task].ask(count)
        times = [ms for ms in map(self._spaces[task].time_of, configs) if ms is not None]
        best = self._best[task] = min([self._best[task], *times])
        future: Future[Outcome] = Future()
        future.set_result(
            Outcome(
                trials=len(configs),
                errors=len(configs) - len(times),
                latency_ms=best if best < math.inf else None,
                exhausted=len(configs) < count,
                batch=configs,
            )
        )
        return future

    def finish(self, task: Task, outcome: Outcome) -> None:
        assert isinstance(outcome.batch, list)
        for config in outcome.batch:
            self._strategies[task].tell(config, self._spaces[task].time_of(config))
        if times := [ms for _, ms in self._strategies[task].results if ms is not None]:
            task.median_ms = statistics.median(times)
        # A batch's gain counts only once all its trials are spent.
        self.totals += (self.totals[-1:] or [math.inf]) * (outcome.trials - 1)
        self.totals.append(sum(each.weighted_latency_ms or math.inf for each in self._spaces))


def total_latencies(
    spaces: Sequence[Recorded],
    weights: Sequence[int],
    scheduler: Scheduler,
    strategy: str,
    trials: int,
    seed: int,
) -> list[float]:
    """The workload's total latency after each trial; infinite until every task has a time."""
    tasks = {Task(s.name, "", weight): s for s, weight in zip(spaces, weights, strict=True)}
    executor = _Replay(tasks, strategy, seed)
    spend(list(tasks), lambda: [executor], scheduler, Budget(trials), executor.finish)
    return executor.totals
