"""The ways in which two configs can differ, for the cost model to weigh.

A number has three traits: its size, whether it is a power of two, and which value it is. So the
model can learn a smooth trend, an effect of alignment, or that one value stands apart. A tuple has
the traits of its items and of their product. Any other value is only equal or unequal to another.
"""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .pool import Codes

Floats = NDArray[np.floating[Any]]

# How much each kind of trait is taken to matter before anything is measured.
SIZE, CHOICE, DETAIL = 1.0, 0.45, 0.15
# What the weights of all parameters are scaled to, so that more of them do not mean more distance.
TOTAL = 7.0


class Traits:
    """The traits of the parameters whose possible values are `values`."""

    def __init__(self, values: Sequence[Sequence[Any]]) -> None:
        self._axes: list[tuple[int, slice, Floats]] = []
        weights: list[float] = []
        owners: list[int] = []
        for axis, choices in enumerate(values):
            if found := list(_traits(choices)):
                span = slice(len(weights), len(weights) + len(found))
                weights += [weight for weight, _ in found]
                owners += [axis] * len(found)
                self._axes.append((axis, span, np.array([row for _, row in found], np.float32)))
        self.expected_weights = np.array(weights) * TOTAL / max(len(self._axes), 1)
        # `[trait, family]`: the traits of one parameter are a family, as are those of one kind.
        self.families = np.concatenate(
            [np.equal.outer(labels, np.unique(labels)) for labels in (owners, weights)], axis=1
        )

    def scales(self, codes: Codes) -> Floats:
        """The traits that run from 0 to 1, unlike a choice among many: `[config, trait]`."""
        rows = [table[table.max(axis=1) <= 1][:, codes[:, axis]] for axis, _, table in self._axes]
        return np.concatenate(rows).T

    def differences(self, codes: Codes) -> Floats:
        """How far apart each pair of configs is in each trait: `[trait, config, config]`."""
        rows = np.concatenate([table[:, codes[:, axis]] for axis, _, table in self._axes])
        return _apart(rows, rows)

    def distances(self, these: Codes, those: Codes, weights: Floats) -> Floats:
        """The weighted sum of the differences of `these` (many) from `those` (few)."""
        total = np.zeros((len(these), len(those)), np.float32)
        for axis, span, table in self._axes:
            values, index = table, these[:, axis]
            if table.shape[1] > len(these):
                values, index = table[:, index], np.arange(len(these))
            apart = _apart(values, table[:, those[:, axis]])
            total += np.einsum("t,tij->ij", weights[span].astype(np.float32), apart)[index]
        return total


def _apart(these: Floats, those: Floats) -> Floats:
    """Sizes lie between 0 and 1 and choices are whole numbers, so one formula serves both."""
    return np.minimum(np.square(these[:, :, None] - those[:, None, :]), 1)


def _traits(values: Sequence[Any]) -> Iterator[tuple[float, Sequence[float]]]:
    """The weight of each trait of one parameter, and the trait of each of its values."""
    seen: dict[tuple[type, Any], int] = {}
    choices = [seen.setdefault((type(value), value), len(seen)) for value in values]
    if len(seen) == 1:
        return
    if len(seen) == 2:
        yield CHOICE, choices
    elif any(type(value) is tuple for value in values):
        tuples = [value if type(value) is tuple else (value,) for value in values]
        for place in range(max(map(len, tuples))):
            yield from _traits([items[place] if place < len(items) else 1 for items in tuples])
        products = [
            math.prod(items) if all(type(n) is int for n in items) else None for items in tuples
        ]
        if sizes := _sizes(products):
            yield CHOICE, sizes
        yield DETAIL, choices
    elif sizes := _sizes(values):
        yield SIZE, sizes
        yield DETAIL, choices
        aligned = [type(value) is not int or value & (value - 1) == 0 for value in values]
        if any(aligned) and not all(aligned):
            yield DETAIL, aligned
    else:
        yield CHOICE, choices


def _number(value: Any) -> float | None:
    if type(value) is int:
        return value
    return float(value) if isinstance(value, numbers.Real) and math.isfinite(value) else None


def _sizes(values: Sequence[Any]) -> list[float] | None:
    """Numbers on a scale from 0 to 1, logarithmic if all are positive; other values at 0.5."""
    found = list(map(_number, values))
    ordered = sorted({number for number in found if number is not None})
    if len(ordered) < 2:
        return None
    scale = [math.log(n) for n in ordered] if ordered[0] > 0 else range(len(ordered))
    low, span = scale[0], scale[-1] - scale[0] or 1
    size = {number: (at - low) / span for number, at in zip(ordered, scale, strict=True)}
    return [0.5 if number is None else size[number] for number in found]
