"""What races say about a kernel's parameters and configs, as the data that the page draws."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from .._advice.sentences import advice_on
from .._config import spelled
from .._store.records import ChecksumHistory, Record, Result, in_reading_order
from .._tables import duration, printable, rate

_RESOURCES = ("registers", "local_bytes", "shared_bytes")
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
class ParameterEffect:
    """What a parameter's worst value costs, and what each does, as geometric means over keys."""

    name: str
    effect: float
    values: Slowdowns


def parameters(races: Iterable[dict[str, Slowdowns]]) -> list[ParameterEffect]:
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
        found.append(ParameterEffect(name, effect, {value: mean for mean, value in means}))
    return sorted(found, key=lambda parameter: -parameter.effect)


@dataclasses.dataclass
class ConfigSummary:
    """How one config did over many races. `closest` is its least time over a winner's."""

    wins: int = 0
    races: int = 0
    closest: float | None = None

    @property
    def never_wins(self) -> bool:
        """A config that `when` or pruning always ruled out has not lost: it serves other keys."""
        return self.races > 0 and not self.wins


def summarize(records: Iterable[Record]) -> dict[str, ConfigSummary]:
    """How each config did in the races that have a winner, by the config's id."""
    found: dict[str, ConfigSummary] = collections.defaultdict(ConfigSummary)
    for record in records:
        if (winner := record.winner) is None:
            continue
        for result in (r for r in record.results if r.is_trial and not r.removed):
            summary = found[result.id]
            summary.races += 1
            summary.wins += result is winner
            if result.time_ms is not None:
                behind = ratio(result.relative, winner.relative)
                summary.closest = min(summary.closest or math.inf, behind)
    return dict(found)


def page_data(records: Sequence[Record]) -> list[dict[str, Any]]:
    """One section for each version of each kernel on each device."""
    history, families = ChecksumHistory(records), collections.defaultdict(list)
    for record in records:
        families[_family(record)].append(record)
    # A config may be deleted only if no device and no other version of the kernel needs it.
    summaries = {family: summarize(members) for family, members in families.items()}
    sections = []
    for _, members in itertools.groupby(in_reading_order(records), key=_version):
        first = (races := list(members))[0]
        section = _section(races, summaries[_family(first)])
        sections.append(section | {"superseded": history.is_superseded(first)})
    return sections


def _family(record: Record) -> tuple[str, str]:
    return record.module, record.address.kernel


def _version(record: Record) -> tuple[str, ...]:
    return *_family(record), record.address.device, record.address.checksum


def _section(records: list[Record], summaries: dict[str, ConfigSummary]) -> dict[str, Any]:
    address = records[0].address
    labels: dict[str, int] = {}  # Each config's text is sent once, and its number in each race.
    costs = [slowdowns(record) for record in records]
    races = [_race(record, each, labels) for record, each in zip(records, costs, strict=True)]
    gains = [race["gain"] for race in races if race["gain"]]
    return {
        "name": printable(address.kernel),
        "module": printable(records[0].module),
        "device": printable(address.device),
        "checksum": printable(address.checksum[:12]),
        "gain": round(geometric_mean(gains), 3) if gains else None,
        "parameters": [
            [printable(p.name), p.effect, [[printable(v), cost] for v, cost in p.values.items()]]
            for p in parameters(costs)
        ],
        "losers": _losers(records, summaries),
        "configs": [*map(printable, labels)],
        "races": races,
    }


def _losers(records: list[Record], summaries: dict[str, ConfigSummary]) -> list[list[Any]]:
    """The configs that never win, the most hopeless first."""
    latest = {
        r.id: r for record in sorted(records, key=lambda r: r.tuned_at) for r in record.results
    }
    losers = [
        (printable(result.label), summary)
        for name, result in latest.items()
        if not result.removed and (summary := summaries.get(name)) and summary.never_wins
    ]
    losers.sort(key=lambda loser: -(loser[1].closest or float("inf")))
    return [[label, summary.races, summary.closest] for label, summary in losers]


def _race(record: Record, costs: dict[str, Slowdowns], labels: dict[str, int]) -> dict[str, Any]:
    winner = record.winner
    effects = sorted((max(values.values()), name) for name, values in costs.items())
    return {
        "key": printable(spelled(record.address.key)),
        "types": printable(spelled(record.address.types)),
        "tuned": record.tuned_at,
        "check": record.check,
        "winner": record.results.index(winner) if winner else None,
        "ms": winner.time_ms if winner else None,
        "gain": round(ratio(record.gain, 1), 3) if winner else None,
        "effects": [[printable(name), round(effect, 3)] for effect, name in reversed(effects)],
        "advice": advice_on(record),
        "results": [
            [labels.setdefault(result.label, len(labels)), *_result(record, result, winner)]
            for result in record.results
        ],
    }


def _result(record: Record, result: Result, winner: Result | None) -> list[Any]:
    """The fields that `unpack` in page.js names. A list is far smaller than an object."""
    resources = [result.resources.get(name) for name in _RESOURCES]
    if (ms := result.time_ms) is None:
        reason = "\n".join(map(printable, (result.error or "").strip().splitlines()))
        return [*resources, reason, printable(result.stage or "failed"), result.is_trial]
    relative = ratio(result.relative, (winner or result).relative)
    spread = round(min(result.spread_ms / ms, 1e9), 4) if ms and result.spread_ms else 0
    rates = rate(record.flops, ms), rate(record.nbytes, ms)
    note = "no longer a config" if result.removed else ""
    return [
        *resources,
        note,
        "",
        True,
        duration(ms),
        round(relative, 4),
        spread,
        result.samples,
        *rates,
    ]
