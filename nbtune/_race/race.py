"""The race that a call starts: batches of trials, until nothing is left to try."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from .._candidates import Candidate, Entry
from .._config import Config, Space
from .._errors import TuningError, warn
from .._search import Strategy, strategy_class
from .._store.locks import Lock
from .._store.records import Record, Result, nearest_first
from .._store.store import TROUBLE, Store
from .._tuning_state import TuningState, failure, listed, merge
from .trials import DeviceFault, run_batch

_BATCH = 8
_CANDIDATE = "(candidate)"  # To a strategy, an operation set's candidate is one more parameter.
_MOST_LISTED = 20_000
_MOST_HISTORY = 8
_FIRST = "first "  # Starts the note of an entry that runs before any other has survived the call.


def is_finished(state: TuningState, record: Record) -> bool:
    """Whether `record` has a winner for the call, and nothing is left to try against it."""
    if state.prepare_leader(record) is None or _suspects(record):
        return False
    if record.budgeted:
        return True
    if state.options.max_trials is not None:
        if _trials_left(state, record) <= 0:
            return True
        return not Proposals(state, record, "exhaustive").ask(1)
    return not state.screen(state.settled(record, has_leader=True))[0]


def run_race(state: TuningState) -> Record:
    """Finish the race, or wait for whoever is doing so. The record has a winner for the call."""
    with state.locked() as lock:
        record = state.current(state.stored())
        if is_finished(state, record) and not lock.inherited:
            return record
        return _Race(state, record, lock).run()


def _suspects(record: Record) -> list[Result]:
    """Configs that were running when a process died once, which need not have been their fault."""
    return [r for r in record.results if r.crashes == 1 and not r.removed]


def _trials_left(state: TuningState, record: Record) -> int:
    done = sum(result.is_trial and not result.removed for result in record.results)
    return (state.options.max_trials or 0) - done


class _Race:
    def __init__(self, state: TuningState, record: Record, lock: Lock) -> None:
        self._state, self._record, self._lock = state, record, lock
        self._saved_at = record.tuned_at
        self._results: list[Result] = []
        self._started: set[Entry] = set()

    def run(self) -> Record:
        state, inherited = self._state, self._lock.inherited
        # A suspect's second chance waits for a later process, unless the call may be to blame.
        is_later = bool(self._record.timed) and not inherited
        doubted = self._note_death(inherited) if inherited else []
        for batch in self._batches():
            self._run_batch(batch)
        suspects = [r for r in _suspects(self._record) if is_later or r.stage != "crash"]
        self._record = merge(self._record, [r.failed("crash", r.error or "", 2) for r in suspects])
        if survivors := self._survivors(suspects + doubted):
            self._run_batch(survivors)
        # Only a lock that was given up on lets another process finish first. Then all follow it.
        theirs = state.current(state.stored())
        if theirs.tuned_at != self._saved_at and is_finished(state, theirs):
            return theirs
        record = self._save()
        state.announce(record, self._results)
        if state.prepare_leader(record) is None:
            raise state.nothing_works(record)
        crashed = [r for r in record.results if r.stage == "crash" and not r.removed]
        told = state.call.declined or {}  # Vetting has warned of these.
        if crashed := [result for result in crashed if result.id not in told]:
            warn(
                f"{state.title}: skipped, after an earlier run:\n{listed(crashed, 8)}\n"
                f"To try again, run `nbtune clear {state.address.kernel}`."
            )
        return record

    def _note_death(self, note: str) -> list[Result]:
        """Record the trial that a process hung or died in. Returns it, if it was the first."""
        try:
            candidate, config = json.loads(note.removeprefix(_FIRST))
            entry = self._state.spec.find(Result(dict(config), candidate))
        except (ValueError, TypeError):
            entry = None
        if entry is None:
            return []
        before = sum(r.crashes for r in self._record.results if r.id == entry.result.id)
        result = failure(entry, "crash", "the process hung or died while it ran", before + 1)
        self._record = merge(self._record, [result])
        self._save()
        return [result] if note.startswith(_FIRST) and not before else []

    def _survivors(self, suspects: list[Result]) -> list[Entry]:
        """Try each suspect in a process of its own, and return those that survive."""
        if not suspects:
            return []
        from .apart import entries_of, survives  # Rarely needed, and slow to import.

        state = self._state
        return [e for e in entries_of(state, suspects) if survives(state, e, self._record)]

    def _batches(self) -> Iterator[list[Entry]]:
        state = self._state
        has_leader = state.prepare_leader(self._record) is not None
        if state.options.max_trials is None and not (self._record.budgeted and has_leader):
            wanted, ruled_out = state.screen(state.settled(self._record, has_leader))
            self._record = merge(self._record, ruled_out)
            yield from filter(None, [wanted])
            return
        left = _trials_left(state, self._record)
        left = left if has_leader else max(left, 0) or state.options.max_trials or 0
        proposals = Proposals(state, self._record, state.options.strategy or "exhaustive")
        while left > 0 and (batch := proposals.ask(min(_BATCH, left))):
            left -= len(batch)
            yield batch
            proposals.tell(self._record, batch)
            self._save()

    def _save(self) -> Record:
        self._state.save(self._record)
        self._saved_at = self._record.tuned_at
        return self._record

    def _run_batch(self, batch: Sequence[Entry]) -> None:
        state, record = self._state, self._record
        try:
            results, work = run_batch(state, record, batch, self._watch)
        except DeviceFault as fault:
            is_first = len(self._started) < 2
            # Until some config has survived the call, the mistake may be the caller's.
            result = (
                fault.result.failed("run", fault.result.error or "", 1)
                if is_first
                else fault.result
            )
            state.save(merge(record, [result]))
            plan = "try the other configs first" if is_first else "skip that config"
            cause = ", or a mistake in this call's arguments" * is_first
            raise TuningError(
                f"{state.title}: {fault}. CUDA cannot go on in this process; the next one will "
                f"{plan}. Look for an access out of bounds{cause}."
            ) from fault.__cause__
        self._results += results
        self._record = merge(record, results, work)

    def _watch(self, entry: Entry | None) -> None:
        self._started.update(filter(None, [entry]))
        self._lock.note(_FIRST * (len(self._started) < 2) + entry.result.id if entry else "")


class Proposals:
    """Asks a search strategy for entries that `record` has not settled, and tells it results.

    With `pending`, the configs that are being tried elsewhere, no config is tried a second time.
    """

    def __init__(
        self,
        state: TuningState,
        record: Record,
        strategy: str | type[Strategy],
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
        legal = (entry for entry in entries if self._state.is_legal(entry))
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
        return self._state.is_legal(self._entry(config))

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
