"""The configs that the cost model chooses among, as rows of small integers."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._config import Config, Space

Codes = NDArray[np.intp]

ABSENT = object()
"""The value of a name in a config that does not have it."""

FEW_VALUES = 32
WHOLE_SPACE = 4096
# A filter may keep few of the draws, so they are repeated until there is enough to choose among.
DRAWS, MOST_ROUNDS, ENOUGH = 256, 8, 512
MOST_DRAWN = 8192
NEIGHBOURS = 256


class Pool:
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


class ListPool(Pool):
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


class SpacePool(Pool):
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


def pool_of(configs: Sequence[Config], rng: np.random.Generator) -> Pool:
    return SpacePool(configs, rng) if isinstance(configs, Space) else ListPool(configs, rng)
