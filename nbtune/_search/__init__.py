"""Choosing the configs to measure, when there are too many to race them all."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._config import Config, Space
from .._errors import TuningError
from .strategy import Exhaustive, Random, Strategy

_FAILURES_SHOWN = 20


class Trial(NamedTuple):
    """One measurement: a time in milliseconds, or None and the reason."""

    config: Config
    ms: float | None
    error: str | None


@dataclass(frozen=True)
class SearchResult:
    """The fastest config that `search` found, and every trial in the order it was made."""

    best_config: Config
    best_ms: float
    trials: list[Trial] = field(repr=False)


def strategy_class(strategy: str | type[Strategy]) -> type[Strategy]:
    """The class that a `strategy=` argument stands for."""
    if isinstance(strategy, type) and issubclass(strategy, Strategy):
        return strategy
    if strategy == "exhaustive":
        return Exhaustive
    if strategy == "random":
        return Random
    if strategy == "model":
        from .model import ModelGuided

        return ModelGuided
    error = ValueError if isinstance(strategy, str) else TypeError
    raise error(
        "strategy must be 'exhaustive', 'random', 'model' or a subclass of Strategy, "
        f"not {strategy!r}"
    )


def search(
    configs: Iterable[Mapping[str, Any]],
    measure: Callable[[Config], float],
    strategy: str | type[Strategy] = "model",
    max_trials: int | None = 50,
    seed: int = 0,
) -> SearchResult:
    """Look for the fastest of `configs` in at most `max_trials` calls of `measure`.

    `measure(config)` returns milliseconds or raises. A config that raises, or whose time is NaN
    or infinite, has failed and costs one trial. Raises `TuningError` if every trial fails.
    """
    if isinstance(configs, Mapping | str) or not isinstance(configs, Iterable):
        raise TypeError(f"configs must be a list of configs or a space(...), not {configs!r}")
    if not callable(measure):
        raise TypeError(f"measure must be a function of a config, not {measure!r}")
    if max_trials is not None:
        if isinstance(max_trials, bool) or not isinstance(max_trials, int | numbers.Integral):
            raise TypeError(f"max_trials must be an integer or None, not {max_trials!r}")
        if max_trials < 1:
            raise ValueError(f"max_trials must be 1 or more, not {max_trials}")
    if not isinstance(seed, int | numbers.Integral):
        raise TypeError(f"seed must be an integer, not {seed!r}")
    if not isinstance(configs, Space):
        configs = [c if isinstance(c, Config) else Config(c) for c in configs]

    chooser = strategy_class(strategy)(configs, seed=int(seed))
    trials: list[Trial] = []
    while len(trials) != max_trials and (batch := chooser.ask(1)):
        trials.append(trial := _measured(batch[0], measure))
        chooser.tell(trial.config, trial.ms)

    if not trials:
        raise TuningError("there is no config to try: configs is empty, or where= rejects them all")
    timed = [(trial.ms, trial.config) for trial in trials if trial.ms is not None]
    if not timed:
        lines = [f"  {trial.config}: {trial.error}" for trial in trials[:_FAILURES_SHOWN]]
        if len(trials) > _FAILURES_SHOWN:
            lines.append(f"  and {len(trials) - _FAILURES_SHOWN} more")
        raise TuningError("\n".join([f"none of the {len(trials)} configs tried works:", *lines]))
    best_ms, best_config = min(timed, key=lambda pair: pair[0])
    return SearchResult(best_config, best_ms, trials)


def _measured(config: Config, measure: Callable[[Config], float]) -> Trial:
    try:
        value = measure(config)
    except Exception as error:
        return Trial(config, None, f"{type(error).__name__}: {error}")
    if not hasattr(value, "__float__") or getattr(value, "ndim", 0) != 0:
        raise TypeError(
            f"measure must return milliseconds or raise, but returned {value!r} for {config}"
        )
    ms = float(value)
    if not math.isfinite(ms):
        return Trial(config, None, f"measure returned {ms}")
    return Trial(config, ms, None)
