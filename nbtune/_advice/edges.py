"""Finds the parameters whose best value may lie beyond those that were tried."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._store.records import Record, Result
from .occupancy import MOST_REGISTERS, MOST_THREADS, WARP

_LEAST_VALUES = 3  # Of two, the winner is at an edge in any case.
_LEAST_GAIN = 1.03
_BOUNDS = {"block": (WARP, MOST_THREADS), "max_registers": (24, MOST_REGISTERS)}
_MOST_STATIC_BYTES, _BLOCKS_REGISTERS = 48 << 10, 1 << 16  # The same on every GPU.


class Edge(NamedTuple):
    """The winner has the largest or smallest values of some parameters that change together."""

    is_largest: bool
    beyond: dict[str, Any]  # The next value of each.
    gain: float  # Over the best config with the value before.


def edges_of(record: Record, winner: Result) -> Iterator[Edge]:
    listed = [r for r in record.results if r.candidate == winner.candidate and not r.removed]
    for names in _tied(winner, listed):
        if "block" in names and winner.facts.get("chosen_block"):  # There is no list to add to.
            continue
        for sign in (1, -1):
            if edge := _edge(names, sign, winner, listed):
                yield edge


def _size(value: Any) -> int:
    """A whole number, or the product of several. 0 for anything that is no size."""
    parts = value if isinstance(value, list) else [value]
    return math.prod(parts) if parts and all(type(n) is int and n > 0 for n in parts) else 0


def _tied(winner: Result, listed: list[Result]) -> list[list[str]]:
    """The sizes in the configs, with those that rise and fall together in one list."""
    groups: dict[tuple[int, ...], list[str]] = {}
    for name in winner.config:
        sizes = [_size(result.config.get(name)) for result in listed]
        if all(sizes):  # A list that starts at 0 numbers some variants, or has a way to say "none".
            ranks = {size: rank for rank, size in enumerate(sorted({*sizes}))}
            groups.setdefault(tuple(map(ranks.__getitem__, sizes)), []).append(name)
    return list(groups.values())


def _edge(names: list[str], sign: int, winner: Result, listed: list[Result]) -> Edge | None:
    def place(result: Result) -> int:
        return sign * _size(result.config[names[0]])

    # What failed or was ruled out counts: there is no point in going where that is.
    if any(place(result) > place(winner) for result in listed):
        return None
    timed = sorted((r for r in listed if r.relative), key=_relative, reverse=True)
    best = {place(result): result for result in timed}
    if len(best) < _LEAST_VALUES or place(winner) not in best:
        return None
    third, second = (best[each] for each in sorted(best)[-3:-1])
    gain = _relative(second) / _relative(winner)
    noise = sum((r.spread_ms or 0) / (r.time_ms or math.inf) for r in (winner, second)) / 2
    if gain < max(_LEAST_GAIN, 1 + noise) or _relative(third) < _relative(second):
        return None
    beyond = {n: _next(n, *(r.config[n] for r in (third, second, winner))) for n in names}
    if None in beyond.values() or _outgrows(second, winner):
        return None
    return Edge(sign > 0, beyond, gain)


def _relative(result: Result) -> float:
    return result.relative or math.inf


def _next(name: str, third: Any, second: Any, last: Any) -> Any:
    """The value after these three, or None if no such value can work."""
    a, b, c = map(_size, (third, second, last))
    least, most = _BOUNDS.get(name, (1, math.inf))
    value: Any
    if isinstance(last, list):
        value = _resized(last, second, c > b)
    else:
        value = 2 * c - b if c - b == b - a else c * c // b if c * a == b * b else 0
        value = min(value or (2 * c if c > b else c // 2), most)
    return value if least <= _size(value) <= most and value != last else None


def _resized(last: list[int], before: Any, grows: bool) -> list[int]:
    """The shape after `last`, with the axes that have just changed doubled or halved."""
    before = before if isinstance(before, list) and len(before) == len(last) else [0] * len(last)
    pairs = zip(last, before, strict=True)
    return [n if n == m else 2 * n if grows else n // 2 for n, m in pairs]


def _outgrows(second: Result, winner: Result) -> bool:
    """Whether one more such step would pass a limit of the device, or the size of the problem."""
    before, now = second.resources, winner.resources
    if now.get("blocks") == 1 < before.get("blocks", 0):
        return True
    threads, shared = (
        now.get(name, 0) ** 2 / (before.get(name) or math.inf)
        for name in ("threads", "shared_bytes")
    )
    registers = threads * now.get("registers", 0)
    return threads > MOST_THREADS or shared > _MOST_STATIC_BYTES or registers > _BLOCKS_REGISTERS
