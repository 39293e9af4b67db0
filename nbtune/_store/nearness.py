"""Which stored keys are most like a new one."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

from .records import Address, Record

_UNLIKE = 100.0  # More than any two sizes differ by.


def nearest_first(records: Iterable[Record], address: Address) -> list[Record]:
    """Those of the same source and device first, then by the doublings between the keys."""

    def distance(record: Record) -> tuple[Any, ...]:
        other = record.address
        apart = _distance(other.key, address.key) + _UNLIKE * (other.types != address.types)
        return other.checksum != address.checksum, other.device != address.device, apart, other.text

    return sorted(records, key=distance)


def _distance(a: Any, b: Any) -> float:
    if isinstance(a, dict) and isinstance(b, dict):
        return sum(_distance(a.get(name), b.get(name)) for name in a.keys() | b.keys())
    if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
        return sum(map(_distance, a, b))
    if type(a) in (int, float) and type(b) in (int, float):
        return min(abs(_doublings(a) - _doublings(b)), _UNLIKE)
    return 0.0 if a == b else _UNLIKE


def _doublings(number: float) -> float:
    return math.log2(1 + abs(number)) * (1 if number >= 0 else -1)
