"""Configs as numbers for the cost model: rows of small integers, and the features of those."""

from __future__ import annotations

import itertools
import math
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._config import Config, Space

Codes = NDArray[np.intp]
Floats = NDArray[np.floating[Any]]

ABSENT = object()
"""The value of a name in a config that does not have it."""

FEW_VALUES = 32
WHOLE_SPACE = 4096
# A filter may keep few of the draws, so they are repeated until there is enough to choose among.
DRAWS, MOST_ROUNDS, ENOUGH = 256, 8, 512
MOST_DRAWN = 8192
NEIGHBOURS = 256
# How much each kind of feature is taken to matter before anything is measured.
SIZE, CHOICE, DETAIL = 1.0, 0.45, 0.15
# What the weights of all parameters are scaled to, so that more of them do not mean more distance.
TOTAL = 7.0


class ConfigPool:
    """Configs as codes: `codes[row, axis]` is the index of a value in `values[axis]`."""

    def __init__(self, axes: Mapping[str, Sequence[Any]], rng: np.random.Generator) -> None:
        self.names, self.values = list(axes), list(axes.values())
        self.sizes = np.array([len(values) for values in self.values], np.intp)
        self.codes: Codes = np.empty((0, len(axes)), np.intp)
        self._rng = rng
        self._unused = np.empty(0, bool)
        self._always: Codes = np.empty(0, np.intp)
        self._neighbours: dict[bytes, tuple[Codes, Codes]] = {}
        self._indices = [{(type(v), v): i for i, v in enumerate(axis)} for axis in self.values]

    def take(self, row: int) -> Config:
        """The config in a row, which no later shortlist will hold."""
        self._unused[row] = False
        return self._config(row)

    def encode(self, config: Mapping[str, Any]) -> list[int] | None:
        """The code of a config, or None if it has a name or a value that no config here has."""
        values = [config.get(name, ABSENT) for name in self.names]
        code = [at.get((type(v), v), -1) for at, v in zip(self._indices, values, strict=True)]
        return None if -1 in code or not config.keys() <= set(self.names) else code

    def shortlist(self, count: int, centres: Iterable[Codes] = ()) -> Codes:
        """Unused rows in random order: `count` from anywhere, and some near each centre."""
        self._grow()
        parts = [self._always]
        for centre in centres:
            parts += [self._some(rows, NEIGHBOURS) for rows in self._near(centre)]
        parts.append(self._some(np.arange(len(self.codes)), count))
        rows = np.unique(np.concatenate(parts))
        return self._rng.permutation(rows[self._unused[rows]])

    def _some(self, rows: Codes, count: int) -> Codes:
        rows = rows[self._unused[rows]]
        return rows if len(rows) <= count else self._rng.choice(rows, count, replace=False)

    def _near(self, centre: Codes) -> tuple[Codes, Codes]:
        """The rows that differ from `centre` in at most one value, and the next nearest."""
        if (key := centre.tobytes()) not in self._neighbours:
            self._grow_around(centre)
            changes = np.count_nonzero(self.codes != centre, axis=1)
            reach = np.searchsorted(np.bincount(changes).cumsum(), NEIGHBOURS // 2)
            further = (changes > 1) & (changes <= max(reach, 2))
            self._neighbours[key] = np.flatnonzero(changes <= 1), np.flatnonzero(further)
        return self._neighbours[key]

    def _append(self, codes: Codes) -> None:
        self.codes = np.concatenate([self.codes, codes])
        self._unused = np.concatenate([self._unused, np.ones(len(codes), bool)])

    def _config(self, row: int) -> Config:
        raise NotImplementedError

    def _grow(self) -> None:
        """Add rows from anywhere, if there are configs that have none yet."""

    def _grow_around(self, centre: Codes) -> None:
        """Add rows near `centre`, if there are configs that have none yet."""


class ListPool(ConfigPool):
    """Every config of a list. They need not have the same names."""

    def __init__(self, configs: Sequence[Config], rng: np.random.Generator) -> None:
        self._configs = configs
        # Plain dicts are read five times faster than a Config is.
        rows = [config._values for config in configs]
        names = dict.fromkeys(itertools.chain.from_iterable(rows))
        codes = np.empty((len(rows), len(names)), np.intp)
        axes = {}
        for axis, name in enumerate(names):
            column = [row.get(name, ABSENT) for row in rows]
            seen: dict[tuple[type, Any], int] = {}
            codes[:, axis] = [seen.setdefault((type(v), v), len(seen)) for v in column]
            axes[name] = [value for _, value in seen]
        super().__init__(axes, rng)
        self._append(codes)
        # One row for each value, or an algorithm with one config among thousands goes unseen.
        for column in codes.T[self.sizes <= FEW_VALUES]:
            order = rng.permutation(len(column))
            firsts = order[np.unique(column[order], return_index=True)[1]]
            self._always = np.concatenate([self._always, firsts])

    def _config(self, row: int) -> Config:
        return self._configs[row]


class SpacePool(ConfigPool):
    """A sample of a space, which grows at random and around the fastest configs."""

    def __init__(self, space: Space, rng: np.random.Generator) -> None:
        super().__init__(space.axes, rng)
        self._space = space
        self._drawn: set[tuple[int, ...]] = set()
        if space.product_size <= WHOLE_SPACE:
            self._admit(itertools.product(*map(range, self.sizes)))

    def _config(self, row: int) -> Config:
        return self._built(self.codes[row].tolist())

    def _built(self, code: Sequence[int]) -> Config:
        return self._space._make([axis[i] for axis, i in zip(self.values, code, strict=True)])

    def _admit(self, codes: Iterable[Sequence[int]]) -> None:
        new = [code for code in dict.fromkeys(map(tuple, codes)) if code not in self._drawn]
        self._drawn.update(new)
        allowed = [code for code in new if self._space._allows(self._built(code))]
        self._append(np.array(allowed, np.intp).reshape(-1, len(self.names)))

    def _anywhere(self, count: int) -> Codes:
        return self._rng.integers(self.sizes, size=(count, len(self.sizes)))

    def _grow(self) -> None:
        for _ in range(MOST_ROUNDS):
            if len(self.codes) >= MOST_DRAWN or len(self._drawn) == self._space.product_size:
                return
            self._admit(self._anywhere(DRAWS).tolist())
            if self._unused.sum() >= ENOUGH:
                return

    def _grow_around(self, centre: Codes) -> None:
        here = centre.tolist()
        self._admit(
            [*here[:axis], index, *here[axis + 1 :]]
            for axis, size in enumerate(self.sizes)
            for index in (range(size) if size <= FEW_VALUES else [here[axis]])
        )
        # Change up to three values at once: each by a step along its list, or to any other.
        shape = (2 * NEIGHBOURS, len(here))
        steps = (self.sizes ** self._rng.random(shape)).astype(np.intp)
        stepped = np.clip(centre + steps * self._rng.choice([-1, 1], shape), 0, self.sizes - 1)
        other = np.where(self._rng.random(shape) < 0.5, stepped, self._anywhere(shape[0]))
        turn = (self._rng.random(shape) + (self.sizes == 1)).argsort(axis=1).argsort(axis=1)
        changed = turn < self._rng.choice([1, 2, 2, 2, 3, 3], (shape[0], 1))
        self._admit(np.where(changed, other, centre).tolist())


def pool_of(configs: Sequence[Config], rng: np.random.Generator) -> ConfigPool:
    return SpacePool(configs, rng) if isinstance(configs, Space) else ListPool(configs, rng)


class Features:
    """The ways in which two configs can differ, given each parameter's possible `values`.

    A number has three features: its size, whether it is a power of two, and which value it is. So
    the model can learn a smooth trend, an effect of alignment, or that one value stands apart. A
    tuple has the features of its items and of their product. Any other value is only equal or
    unequal to another.
    """

    def __init__(self, values: Sequence[Sequence[Any]]) -> None:
        self._axes: list[tuple[int, slice, Floats]] = []
        weights: list[float] = []
        owners: list[int] = []
        for axis, choices in enumerate(values):
            if found := list(_features(choices)):
                span = slice(len(weights), len(weights) + len(found))
                weights += [weight for weight, _ in found]
                owners += [axis] * len(found)
                self._axes.append((axis, span, np.array([row for _, row in found], np.float32)))
        self.expected_weights = np.array(weights) * TOTAL / max(len(self._axes), 1)
        # `[feature, family]`: the features of one parameter are a family, as are those of one kind.
        self.families = np.concatenate(
            [np.equal.outer(labels, np.unique(labels)) for labels in (owners, weights)], axis=1
        )

    def scales(self, codes: Codes) -> Floats:
        """The features that run from 0 to 1, unlike a choice among many: `[config, feature]`."""
        rows = [table[table.max(axis=1) <= 1][:, codes[:, axis]] for axis, _, table in self._axes]
        return np.concatenate(rows).T

    def differences(self, codes: Codes) -> Floats:
        """How far apart each pair of configs is in each feature: `[feature, config, config]`."""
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


def _features(values: Sequence[Any]) -> Iterator[tuple[float, Sequence[float]]]:
    """The weight of each feature of one parameter, and the feature of each of its values."""
    seen: dict[tuple[type, Any], int] = {}
    choices = [seen.setdefault((type(value), value), len(seen)) for value in values]
    if len(seen) == 1:
        return
    if len(seen) == 2:
        yield CHOICE, choices
    elif any(type(value) is tuple for value in values):
        tuples = [value if type(value) is tuple else (value,) for value in values]
        for place in range(max(map(len, tuples))):
            yield from _features([items[place] if place < len(items) else 1 for items in tuples])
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
