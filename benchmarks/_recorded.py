"""Tuning spaces whose every config was timed on real hardware, read from CSV files."""

from __future__ import annotations

import csv
import gzip
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from nbtune import Config


@dataclass(frozen=True)
class Recorded:
    """The time of each config of one kernel on one device; None where the config failed."""

    name: str
    parameters: tuple[str, ...]
    times: dict[tuple[Any, ...], float | None]

    @cached_property
    def configs(self) -> list[Config]:
        return [Config(dict(zip(self.parameters, row, strict=True))) for row in self.times]

    @cached_property
    def best_ms(self) -> float:
        return min(ms for ms in self.times.values() if ms is not None)

    def time_of(self, config: Mapping[str, Any]) -> float | None:
        return self.times[tuple(config[name] for name in self.parameters)]

    def score(self, times: Iterable[float | None]) -> float:
        """The best speed among `times`, as a share of the best in the space."""
        return max((self.best_ms / ms for ms in times if ms is not None), default=0.0)


def load(folder: Path) -> list[Recorded]:
    """Read each `*.csv` and `*.csv.gz`: one column per parameter, then `time_ms`."""
    paths = sorted([*folder.glob("*.csv"), *folder.glob("*.csv.gz")])
    if not paths:
        raise SystemExit(f"{folder} holds no *.csv or *.csv.gz file")
    return [_read(path) for path in paths]


def _read(path: Path) -> Recorded:
    opener = gzip.open if path.suffix == ".gz" else open
    with opener(path, "rt", encoding="utf-8-sig", newline="") as file:
        table = [row for row in csv.reader(file) if row]
    if not table or table[0][-1] != "time_ms":
        raise SystemExit(f"{path}: the last column must be named time_ms")
    values = {cell: _value(cell) for cell in {cell for row in table[1:] for cell in row[:-1]}}
    times = {
        tuple(values[cell] for cell in row[:-1]): float(row[-1]) if row[-1] else None
        for row in table[1:]
    }
    if not any(times.values()):
        raise SystemExit(f"{path}: no config has a time")
    return Recorded(path.name.rpartition(".csv")[0], tuple(table[0][:-1]), times)


def _value(cell: str) -> Any:
    try:
        number = json.loads(cell)
    except ValueError:
        return cell
    return number if isinstance(number, int | float) else cell
