"""How a tuning run stands: each task's progress, the live table, and the report."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from .._config import Config
from .._source.naming import stored_form
from .._tables import Row, as_html, as_text, duration, rate, rich_table


@dataclass(eq=False)
class Task:
    """One kernel at one key. Two tasks are equal only if they are the same object.

    `weight` is the number of calls and `flops` the work of one. `latency_ms` and `best_config`
    are the best so far, and `median_ms` is the median time of the configs that worked. `note` says
    why the task has no winner, and `failed` that more budget would not help. `history` holds the
    number of trials so far and the best latency after each batch.
    """

    kernel: str
    key: str
    weight: int = 1
    flops: float | None = None
    trials: int = 0
    errors: int = 0
    done: bool = False
    latency_ms: float | None = None
    best_config: Config | None = None
    note: str = ""
    median_ms: float | None = None
    history: list[tuple[int, float | None]] = field(default_factory=list, repr=False)
    device: str = ""
    failed: bool = False

    @property
    def status(self) -> Literal["tuned", "failed", "pending"]:
        """Whether it has a winner, cannot get one, or still waits for trials."""
        if self.latency_ms is not None:
            return "tuned"
        return "failed" if self.failed else "pending"

    @property
    def weighted_latency_ms(self) -> float | None:
        """The time of all the task's calls with the best config so far."""
        return None if self.latency_ms is None else self.weight * self.latency_ms

    @property
    def gflops(self) -> float | None:
        """The speed of the best config so far, in GFLOP/s."""
        if self.flops is None or not self.latency_ms:
            return None
        return self.flops / self.latency_ms / 1e6


@dataclass(repr=False)
class Report:
    """What `tune` returns. Prints as a table, also in a notebook.

    `trials` counts this run's; a task's own count includes those that it resumed from the cache.
    """

    tasks: list[Task]
    trials: int = 0
    seconds: float = 0.0

    @property
    def errors(self) -> int:
        return sum(task.errors for task in self.tasks)

    @property
    def total_latency_ms(self) -> float:
        """The time of all the workload's calls that have a winner."""
        return sum(task.weighted_latency_ms or 0.0 for task in self.tasks)

    def to_json(self) -> dict[str, Any]:
        names = ["kernel", "key", "device", "weight", "flops", "gflops", "latency_ms"]
        names += ["weighted_latency_ms", "trials", "errors", "done", "status", "note"]
        tasks = [
            {name: getattr(task, name) for name in names}
            | {"config": None if task.best_config is None else stored_form(task.best_config)}
            for task in self.tasks
        ]
        totals = {
            name: getattr(self, name)
            for name in ("total_latency_ms", "trials", "errors", "seconds")
        }
        return {"tasks": tasks, **totals}

    def _rows(self) -> list[Row]:
        rows = [_row(task) for task in self.tasks]
        total = {"kernel": "total", "weighted latency": duration(self.total_latency_ms)}
        total |= {"trials": str(sum(t.trials for t in self.tasks)), "errors": str(self.errors)}
        rows.append(dict.fromkeys(_row(Task("", "")), "") | total)
        hidden = ["device"] * (len({task.device for task in self.tasks} - {""}) < 2)
        hidden += ["note"] * (not any(task.note for task in self.tasks))
        return [{name: cell for name, cell in row.items() if name not in hidden} for row in rows]

    def _lines(self) -> list[str]:
        return [f"{self.trials} trial{'s' * (self.trials != 1)} in {self.seconds:.1f} s"]

    def __repr__(self) -> str:
        return as_text(self._lines(), self._rows())

    def _repr_html_(self) -> str:
        return as_html(self._lines(), self._rows())


def _row(task: Task) -> Row:
    times = (task.latency_ms, task.weighted_latency_ms)
    latency, weighted = ("" if ms is None else duration(ms) for ms in times)
    return {
        "kernel": task.kernel,
        "key": task.key,
        "device": task.device,
        "weight": str(task.weight),
        "FLOP": f"{task.flops:.3g}" if task.flops else "",
        "GFLOP/s": rate(task.flops, task.latency_ms),
        "latency": latency,
        "weighted latency": weighted,
        "trials": str(task.trials),
        "errors": str(task.errors),
        "done": "yes" if task.done else "no",
        "note": " ".join(task.note.split()),
    }


@contextlib.contextmanager
def live_table(report: Report) -> Iterator[Callable[[], None]]:
    """Gives a function that draws the report again, on a terminal. Elsewhere it does nothing."""
    if not getattr(sys.stderr, "isatty", bool)():
        yield lambda: None
        return
    from rich.console import Console
    from rich.live import Live

    with Live(
        console=Console(stderr=True), auto_refresh=False, transient=True, redirect_stdout=False
    ) as live:
        yield lambda: live.update(rich_table(report._rows()), refresh=True)
