"""Which records a later version of their kernel has left behind.

Only checksums and dates are stored, so this is a judgement: kernels that one factory makes share a
name, and look like versions of each other.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from .records import Record


class History:
    """When each checksum of each kernel was last tuned on each device."""

    def __init__(self, records: Iterable[Record]) -> None:
        self._by_checksum: dict[tuple[str, ...], float] = collections.defaultdict(float)
        self._by_kernel: dict[tuple[str, ...], float] = collections.defaultdict(float)
        for record in records:
            kernel, checksum = _identities(record)
            self._by_kernel[kernel] = max(self._by_kernel[kernel], record.tuned_at)
            self._by_checksum[checksum] = max(self._by_checksum[checksum], record.tuned_at)

    def is_superseded(self, record: Record) -> bool:
        """Whether another checksum of its kernel was tuned after the last tuning of its own."""
        kernel, checksum = _identities(record)
        return self._by_kernel[kernel] > max(self._by_checksum[checksum], record.tuned_at)

    def is_stale(self, newcomer: Record) -> bool:
        """Whether the kernel was tuned here after `newcomer`, but only under other checksums."""
        kernel, checksum = _identities(newcomer)
        return self._by_kernel[kernel] > newcomer.tuned_at >= self._by_checksum[checksum]


def latest(records: Iterable[Record]) -> dict[str, Record]:
    """The most recently tuned record for each address."""
    return {r.address.text: r for r in sorted(records, key=lambda record: record.tuned_at)}


def in_reading_order(records: Iterable[Record]) -> list[Record]:
    """By kernel and device, and then by key, with `n=64` before `n=128`."""

    def order(record: Record) -> tuple[Any, ...]:
        kernel, checksum, device, types, key = record.address
        return kernel, record.module, device, checksum, _order(key), _order(types)

    return sorted(records, key=order)


def _order(value: Any) -> tuple[int, Any]:
    if isinstance(value, dict | list):
        return 2, [_order(item) for item in (value.values() if isinstance(value, dict) else value)]
    return (0, value) if isinstance(value, int | float) else (1, str(value))


def _identities(record: Record) -> tuple[tuple[str, ...], tuple[str, ...]]:
    kernel = record.module, record.address.kernel, record.address.device
    return kernel, (*kernel, record.address.checksum)
