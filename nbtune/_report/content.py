"""Records as the data that the page's script draws."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Sequence
from typing import Any

from .._config import spelled
from .._store.records import ChecksumHistory, Record, Result, in_reading_order
from .._tables import duration, printable, rate
from . import analysis

_RESOURCES = ("registers", "local_bytes", "shared_bytes")


def content(records: Sequence[Record]) -> list[dict[str, Any]]:
    """One section for each version of each kernel on each device."""
    history, families = ChecksumHistory(records), collections.defaultdict(list)
    for record in records:
        families[_family(record)].append(record)
    # A config may be deleted only if no device and no twin of the kernel needs it.
    standings = {family: analysis.standings(members) for family, members in families.items()}
    sections = []
    for _, members in itertools.groupby(in_reading_order(records), key=_version):
        first = (races := list(members))[0]
        section = _section(races, standings[_family(first)])
        sections.append(section | {"superseded": history.is_superseded(first)})
    return sections


def _family(record: Record) -> tuple[str, str]:
    return record.module, record.address.kernel


def _version(record: Record) -> tuple[str, ...]:
    return *_family(record), record.address.device, record.address.checksum


def _section(records: list[Record], standings: dict[str, analysis.Standing]) -> dict[str, Any]:
    address = records[0].address
    labels: dict[str, int] = {}  # Each config's text is sent once, and its number in each race.
    slowdowns = [analysis.slowdowns(record) for record in records]
    races = [_race(record, each, labels) for record, each in zip(records, slowdowns, strict=True)]
    gains = [race["gain"] for race in races if race["gain"]]
    return {
        "name": printable(address.kernel),
        "module": printable(records[0].module),
        "device": printable(address.device),
        "checksum": printable(address.checksum[:12]),
        "gain": round(analysis.geometric_mean(gains), 3) if gains else None,
        "parameters": [
            [printable(p.name), p.effect, [[printable(v), cost] for v, cost in p.values.items()]]
            for p in analysis.parameters(slowdowns)
        ],
        "losers": _losers(records, standings),
        "configs": [*map(printable, labels)],
        "races": races,
    }


def _losers(records: list[Record], standings: dict[str, analysis.Standing]) -> list[list[Any]]:
    """The configs that never win, the most hopeless first."""
    latest = {
        r.id: r for record in sorted(records, key=lambda r: r.tuned_at) for r in record.results
    }
    losers = [
        (printable(result.label), standing)
        for name, result in latest.items()
        if not result.removed and (standing := standings.get(name)) and standing.never_wins
    ]
    losers.sort(key=lambda loser: -(loser[1].closest or float("inf")))
    return [[label, standing.races, standing.closest] for label, standing in losers]


def _race(
    record: Record, slowdowns: dict[str, analysis.Slowdowns], labels: dict[str, int]
) -> dict[str, Any]:
    winner = record.winner
    effects = sorted((max(values.values()), name) for name, values in slowdowns.items())
    return {
        "key": printable(spelled(record.address.key)),
        "types": printable(spelled(record.address.types)),
        "tuned": record.tuned_at,
        "check": record.check,
        "winner": record.results.index(winner) if winner else None,
        "ms": winner.time_ms if winner else None,
        "gain": round(analysis.ratio(record.gain, 1), 3) if winner else None,
        "effects": [[printable(name), round(effect, 3)] for effect, name in reversed(effects)],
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
    relative = analysis.ratio(result.relative, (winner or result).relative)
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
