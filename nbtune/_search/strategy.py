"""What every strategy does, and the two that learn nothing."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any

from .._config import Config, Space

History = Sequence[Sequence[tuple[Mapping[str, Any], float | None]]]


def identity(config: Mapping[str, Any]) -> Hashable:
    """Tells configs apart where `==` does not: `1`, `1.0` and `True` compile differently."""
    return frozenset((name, type(value), value) for name, value in config.items())


class Strategy:
    """Chooses the configs to measure. A subclass overrides `candidates`.

    `legal` rules a config out at no cost in trials. `history` holds what other keys and devices
    measured, nearest first: for each record, pairs of a config as JSON and its time or None.
    """

    def __init__(
        self,
        configs: Sequence[Config],
        *,
        seed: int = 0,
        legal: Callable[[Config], bool] | None = None,
        history: History = (),
    ) -> None:
        self.configs = configs
        self.seed = seed
        self.history = history
        self.results: list[tuple[Config, float | None]] = []
        self._legal = legal
        self._closed: set[Hashable] = set()
        self._pending: dict[Hashable, Config] = {}
        self._stream: Iterator[Config] | None = None

    def candidates(self) -> Iterator[Config]:
        """Yield configs in the order to try them; the search ends when this does.

        A config is drawn only when it is needed, so `self.results` is up to date after each
        `yield`. Repeats and illegal configs are skipped.
        """
        raise NotImplementedError(f"{type(self).__name__} must define candidates(self)")

    @property
    def pending(self) -> list[Config]:
        """The configs that are being measured and have no result yet."""
        return list(self._pending.values())

    def ask(self, count: int) -> list[Config]:
        """Return `count` configs neither asked for nor told before; fewer if no more are left."""
        if self._stream is None:
            self._stream = iter(self.candidates())
        batch: list[Config] = []
        while len(batch) < count and (config := next(self._stream, None)) is not None:
            config = config if isinstance(config, Config) else Config(config)
            if (key := identity(config)) not in self._closed:
                self._closed.add(key)
                if self._legal is None or self._legal(config):
                    self.expect(config)
                    batch.append(config)
        return batch

    def expect(self, config: Config) -> None:
        """Note that a config is being measured, as if it had been asked for."""
        self._closed.add(key := identity(config))
        self._pending[key] = config

    def tell(self, config: Config, ms: float | None) -> None:
        """Note a config's time, or None for a failure. It need not have been asked for."""
        self._closed.add(key := identity(config))
        self._pending.pop(key, None)
        self.results.append((config, ms if ms is not None and math.isfinite(ms) else None))


class Exhaustive(Strategy):
    """Every config, in the order given."""

    def candidates(self) -> Iterator[Config]:
        return iter(self.configs)


class Random(Strategy):
    """Every config, in an order that depends only on the seed."""

    def candidates(self) -> Iterator[Config]:
        return shuffled(self.configs, self.seed)


def shuffled(configs: Sequence[Config], seed: int) -> Iterator[Config]:
    rng = random.Random(seed)
    if isinstance(configs, Space):
        yield from configs.shuffled(rng)
    else:
        yield from rng.sample(list(configs), len(configs))
