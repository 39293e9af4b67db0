"""What races say about a kernel's parameters and configs."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence

from .._config import spelled
from .._store.records import Record, Result

Slowdowns = dict[str, float]  # For each value of a parameter: its best time over the best value's.


def geometric_mean(values: Sequence[float]) -> float:
    return math.exp(math.fsum(map(math.log, values)) / len(values)) if values else 1.0


def ratio(slow: float | None, fast: float | None) -> float:
    """One relative time over another, kept finite whatever an edited file holds."""
    return min(max((slow or 1.0) / (fast or 1.0), 1e-9), 1e9)


def slowdowns(record: Record) -> dict[str, Slowdowns]:
    """What each value of each parameter costs, with the other parameters at their best for it.

    A candidate's parameters are compared within that candidate, and the choice of candidate counts
    as one more parameter. A parameter that was timed at one value only is left out.
    """
    best: dict[str, Slowdowns] = collections.defaultdict(dict)
    for result in record.timed:
        prefix = f"{result.candidate}: " if result.candidate else ""
        choices = {prefix + name: spelled({"": v})[1:] for name, v in result.config.items()}
        if result.candidate:
            choices["(candidate)"] = result.candidate
        for name, value in choices.items():
            best[name][value] = min(best[name].get(value, math.inf), result.relative or 1.0)
    found = {}
    for name, times in best.items():
        if len(times) > 1:
            least = min(times.values())
            found[name] = {value: ratio(time, least) for value, time in times.items()}
    return found


@dataclasses.dataclass(frozen=True)
class Parameter:
    """`effect` is what its worst value costs. Both fields are geometric means over the keys."""

    name: str
    effect: float
    values: Slowdowns


def parameters(races: Iterable[dict[str, Slowdowns]]) -> list[Parameter]:
    """The parameters of some races' `slowdowns`, the one that mattered most first."""
    by_name = collections.defaultdict(list)
    for race in races:
        for name, values in race.items():
            by_name[name].append(values)
    found = []
    for name, seen in by_name.items():
        costs = collections.defaultdict(list)
        for values in seen:
            for value, slowdown in values.items():
                costs[value].append(slowdown)
        means = sorted((geometric_mean(cost), value) for value, cost in costs.items())
        effect = geometric_mean([max(values.values()) for values in seen])
        found.append(Parameter(name, effect, {value: mean for mean, value in means}))
    return sorted(found, key=lambda parameter: -parameter.effect)


@dataclasses.dataclass
class Standing:
    """How one config did over many races. `closest` is its least time over a winner's."""

    wins: int = 0
    races: int = 0
    closest: float | None = None

    @property
    def never_wins(self) -> bool:
        """A config that `when` or pruning always ruled out has not lost: it serves other keys."""
        return self.races > 0 and not self.wins


def standings(records: Iterable[Record]) -> dict[str, Standing]:
    """By each config's id, over the races that have a winner."""
    found: dict[str, Standing] = collections.defaultdict(Standing)
    for record in records:
        if (winner := record.winner) is None:
            continue
        for result in filter(is_entrant, record.results):
            standing = found[result.id]
            standing.races += 1
            standing.wins += result is winner
            if result.time_ms is not None:
                behind = ratio(result.relative, winner.relative)
                standing.closest = min(standing.closest or math.inf, behind)
    return dict(found)


def is_entrant(result: Result) -> bool:
    return result.is_trial and not result.removed
