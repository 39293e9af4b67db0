"""Puts a search strategy to work on a state."""

from __future__ import annotations

import itertools
import random
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from .._candidates import Candidate, Entry
from .._config import Config, Space
from .._search import strategy_class
from .._store.records import Record, Result, nearest_first
from .._store.store import TROUBLE, Store
from .._tuning_state import TuningState

_CANDIDATE = "(candidate)"  # To a strategy, an operation set's candidate is one more parameter.
_MOST_LISTED = 20_000
_MOST_HISTORY = 8


class Proposals:
    """Asks for entries that `record` has not settled, and learns from their results.

    With `pending`, the configs that are being tried elsewhere, no config is tried a second time.
    """

    def __init__(
        self,
        state: TuningState,
        record: Record,
        strategy: Any,
        seed: int = 0,
        pending: Sequence[Result] | None = None,
    ) -> None:
        self._state, self._random = state, random.Random(seed)
        self._candidates = {candidate.name: candidate for candidate in state.spec.candidates}
        history = [] if strategy == "exhaustive" else self._history()
        self._strategy = strategy_class(strategy)(
            self._configs(), seed=seed, legal=self._is_legal, history=history
        )
        self._told: dict[str, float] = {}
        tried = [result for result in record.results if result.is_trial]
        if pending is None:
            settled = state.settled(record, state.prepare_leader(record) is not None)
            tried = [result for result in tried if result.id in settled]
        self.tell(record, filter(None, map(state.spec.find, tried)))
        for entry in filter(None, map(state.spec.find, pending or ())):
            self._strategy.expect(_flat(entry))

    def _configs(self) -> Sequence[Config]:
        candidates = list(self._candidates.values())
        if [(c.name, c.options.prune_configs_by) for c in candidates] == [(None, None)]:
            return candidates[0].configs
        return [_flat(entry) for candidate in candidates for entry in self._listed(candidate)]

    def _listed(self, candidate: Candidate) -> list[Entry]:
        configs, call = candidate.configs, self._state.call
        entries: Iterable[Entry] = candidate.entries()
        if isinstance(configs, Space) and configs.product_size > _MOST_LISTED:
            entries = (Entry(candidate, config) for config in configs.shuffled(self._random))
        legal = (entry for entry in entries if entry.is_legal(call))
        return candidate.pruned(list(itertools.islice(legal, _MOST_LISTED)), call)

    def _history(self) -> list[list[tuple[Mapping[str, Any], float | None]]]:
        """What other keys and devices measured, the nearest first."""
        address = self._state.address
        try:
            records = list(Store(self._state.settings.cache_dir).records(address.kernel))
        except TROUBLE:
            return []
        others = [r for r in records if r.address != address and r.winner]
        return [
            [(_named(r, r.config), r.relative) for r in record.results if r.is_trial]
            for record in nearest_first(others, address)[:_MOST_HISTORY]
        ]

    def _entry(self, config: Config) -> Entry:
        candidate = self._candidates[config.get(_CANDIDATE)]
        return Entry(candidate, Config({k: v for k, v in config.items() if k != _CANDIDATE}))

    def _is_legal(self, config: Config) -> bool:
        return self._entry(config).is_legal(self._state.call)

    def ask(self, count: int) -> list[Entry]:
        return [self._entry(config) for config in self._strategy.ask(count)]

    def tell(self, record: Record, entries: Iterable[Entry]) -> None:
        """Pass on what `record` says of `entries`, on one scale however the device drifts."""
        results = {result.id: result for result in record.results}
        anchors = ((ms, results[id_].relative) for id_, ms in self._told.items())
        unit = next((ms / relative for ms, relative in anchors if relative), None)
        unit = unit or (record.winner and record.winner.time_ms) or 1.0
        for entry in entries:
            result = results.get(entry.result.id)
            ms = result and result.relative and result.relative * unit
            self._strategy.tell(_flat(entry), ms or None)
            if ms:
                self._told[entry.result.id] = ms


def _named(result: Result, values: Mapping[str, Any]) -> dict[str, Any]:
    return {**values, _CANDIDATE: result.candidate} if result.candidate else dict(values)


def _flat(entry: Entry) -> Config:
    return Config(_named(entry.result, entry.config))
