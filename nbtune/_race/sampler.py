"""Decides which config to time next, and which is fastest. It has no device and no clock.

The configs take turns in shuffled rounds, so that drift touches all alike. Each is compared with
the leader round by round, as a ratio, and leaves the race once it cannot be the faster. Ratios are
averaged over their middle half, which ignores outliers.
"""

from __future__ import annotations

import math
import random
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

BUDGET_MS = 18.0  # Device time for each config, pooled: what losers leave goes to the leaders.
WARM_UP_MS, WARM_UP_RUNS = 5.0, 20  # Untimed, before the first round: whichever ends first.
LEAST_ROUNDS, MOST_ROUNDS = 3, 400
_CONFIDENCE = 3.0  # Standard errors.
_INDIFFERENCE = 0.004  # A config that could at best be this much faster is not worth more time.
_HOPELESS, _LONG_MS = 2.0, 200.0
_SHORTEST_MS = 1e-6


class Standing(NamedTuple):
    time_ms: float  # The median.
    spread_ms: float  # The interquartile range.
    samples: int
    relative: float  # To the winner, over the rounds that both ran.


class Sampler:
    """Iterate to learn which contender to time; `add` each time before going on."""

    def __init__(
        self,
        count: int,
        most_rounds: int = MOST_ROUNDS,
        budget_ms: float = BUDGET_MS,
        seed: int = 0,
    ) -> None:
        self._times: list[list[float]] = [[] for _ in range(count)]
        self._logs: list[list[float]] = [[] for _ in range(count)]
        self._alive = list(range(count))
        self._budget_ms, self._spent_ms = budget_ms * count, 0.0
        self._most_rounds, self._random = most_rounds, random.Random(seed)

    def add(self, index: int, ms: float, cost_ms: float = 0.0) -> None:
        """Note one sample. `cost_ms` counts against the budget where it is more than the sample."""
        self._times[index].append(ms)
        self._logs[index].append(math.log(max(ms, _SHORTEST_MS)))
        self._spent_ms += max(ms, cost_ms)

    def drop(self, index: int) -> None:
        """Take out a contender that failed."""
        self._alive.remove(index)
        self._times[index], self._logs[index] = [], []

    @property
    def progress(self) -> float:
        return min(self._spent_ms / self._budget_ms, 1.0)

    def __iter__(self) -> Iterator[int]:
        next_review, order = 1, self._alive
        for rounds in range(1, self._most_rounds + 1):
            # Every other round goes backwards, which cancels steady drift within the pair.
            order = self._random.sample(order, len(order)) if rounds % 2 else order[::-1]
            yield from (order := [index for index in order if index in self._alive])
            if self._alive and rounds >= next_review:
                self._review(rounds)
                next_review = math.ceil(rounds * 1.2)
            alone = len(self._alive) <= 1
            # Runs that take seconds have little noise, and the caller is waiting.
            is_long = self._spent_ms > rounds * len(self._times) * _LONG_MS
            least = LEAST_ROUNDS if not is_long else 1 if alone else 2
            if (alone or self.progress >= 1) and rounds >= least:
                return

    def _ratios(self, index: int, other: int) -> list[float]:
        return [a - b for a, b in zip(self._logs[index], self._logs[other], strict=False)]

    def _ranked(self) -> list[int]:
        """Those still racing, by their time relative to the others' in the same round."""
        usual = [
            _middle(times) for times in zip(*(self._logs[i] for i in self._alive), strict=False)
        ]
        scores = {
            index: _middle([a - b for a, b in zip(self._logs[index], usual, strict=False)])
            for index in self._alive
        }
        return sorted(self._alive, key=scores.__getitem__)

    def _review(self, rounds: int) -> None:
        leader, *others = self._ranked()
        if rounds < LEAST_ROUNDS:
            # One sample may be an outlier, unless it is too long to have been one.
            limit = _HOPELESS * max(self._times[leader])
            limit = limit if rounds > 1 else max(limit, _LONG_MS)
            self._alive = [leader, *(i for i in others if min(self._times[i]) <= limit)]
            return
        ratios = {index: self._ratios(index, leader) for index in others}
        pooled = statistics.median([*map(_deviation, ratios.values())] or [0.0])
        kept = []
        for index in others:
            # A few samples understate their own scatter, so the field's counts too.
            error = max(_deviation(ratios[index]), pooled) / math.sqrt(rounds - 2)
            if _middle(ratios[index]) + _INDIFFERENCE < _CONFIDENCE * error:
                kept.append(index)
        # The field shrinks as the budget goes, so that the end of it separates the best two.
        room = math.ceil(len(self._times) * (1 - self.progress) ** 1.25)
        self._alive = [leader, *kept[: max(room - 1, 1)]]

    def standings(self) -> dict[int, Standing]:
        """Each contender that has a sample, the winner first."""
        timed = [index for index, times in enumerate(self._times) if times]
        if not timed:
            return {}
        self._alive = [index for index in self._alive if index in timed] or timed
        winner = self._ranked()[0]
        found = {}
        for index in timed:
            times = self._times[index]
            low, _, high = statistics.quantiles(times * (1 + (len(times) < 2)), method="inclusive")
            ratio = math.exp(_middle(self._ratios(index, winner)))
            relative = 1.0 if index == winner else max(ratio, 1 + 1e-6)
            found[index] = Standing(statistics.median(times), high - low, len(times), relative)
        return dict(sorted(found.items(), key=lambda item: item[1].relative))


def _middle(values: Sequence[float]) -> float:
    """The mean of the middle half."""
    cut = (len(values) + 1) // 4
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def _deviation(values: Sequence[float]) -> float:
    """The standard deviation that the middle half suggests."""
    low, _, high = statistics.quantiles(values)
    return (high - low) / 1.35
