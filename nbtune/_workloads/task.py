"""One task's progress, as schedulers, callbacks and reports see it."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from .._config import Config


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
