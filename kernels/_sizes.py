"""Classes of sizes. The sizes in one class behave alike, and so share a race."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence


def powers_of_four(first: int, last: int) -> tuple[int, ...]:
    """`first`, four times that, and so on up to `last`."""
    return (first, *powers_of_four(4 * first, last)) if first <= last else ()


def size_class(size: int, limits: Sequence[int]) -> str:
    """The range that holds `size`, as in "17..64". `limits` are the ranges' rising upper ends."""
    number = bisect_left(limits, size)
    low = limits[number - 1] + 1 if number else 1
    if number == len(limits):
        return f"{low}.."
    return str(low) if low == limits[number] else f"{low}..{limits[number]}"
