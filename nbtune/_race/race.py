"""The race that a call starts: heats, until its state has nothing left to try."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from .._candidates import Entry
from .._errors import TuningError, warn
from .._store.locks import Lock
from .._store.records import Record, Result
from .._tuning_state import TuningState, listed, merge
from .proposals import Proposals
from .trials import DeviceFault, run_batch

_BATCH = 8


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


def race(state: TuningState) -> Record:
    """Finish the state, or wait for whoever is doing so. The record has a winner for the call."""
    with state.locked() as lock:
        record = state.current(state.stored())
        if is_finished(state, record) and not lock.inherited:
            return record
        return _Race(state, record, lock).run()


def _suspects(record: Record) -> list[Result]:
    """Configs that were running when a process died once, which need not have been their fault."""
    return [r for r in record.results if r.stage == "crash" and r.crashes < 2 and not r.removed]


def _trials_left(state: TuningState, record: Record) -> int:
    done = sum(result.is_trial and not result.removed for result in record.results)
    return (state.options.max_trials or 0) - done


class _Race:
    def __init__(self, state: TuningState, record: Record, lock: Lock) -> None:
        self._state, self._record, self._lock = state, record, lock
        self._saved_at = record.tuned_at
        self._results: list[Result] = []

    def run(self) -> Record:
        state = self._state
        # A suspect's second chance waits until there is a winner to fall back on.
        retried = self._survivors() if self._record.timed and not self._lock.inherited else []
        if self._lock.inherited:
            self._record = state.with_crash(self._record, self._lock.inherited)
            self._save()
        for batch in self._batches(retried):
            self._run_batch(batch)
        # Only a lock that was given up on lets another process finish first. Then all follow it.
        theirs = state.current(state.stored())
        if theirs.tuned_at != self._saved_at and is_finished(state, theirs):
            return theirs
        record = self._save()
        state.announce(record, self._results)
        if state.prepare_leader(record) is None:
            raise state.nothing_works(record)
        if crashed := [r for r in record.results if r.stage == "crash" and not r.removed]:
            warn(
                f"{state.title}: skipped, after an earlier run:\n{listed(crashed, 8)}\n"
                f"To try again, run `nbtune clear {state.address.kernel}`."
            )
        return record

    def _survivors(self) -> list[Entry]:
        """Try each suspect in a process of its own, and return those that survive."""
        from .jobs import survives  # Rarely needed, and slow to import.

        survivors = []
        for result in _suspects(self._record):
            entry = self._state.spec.find(result)
            if entry and survives(self._state, entry, self._record):
                survivors.append(entry)
            else:
                self._record = self._record.with_results([dataclasses.replace(result, crashes=2)])
        return survivors

    def _batches(self, retried: list[Entry]) -> Iterator[list[Entry]]:
        state = self._state
        has_leader = state.prepare_leader(self._record) is not None
        if state.options.max_trials is None and not (self._record.budgeted and has_leader):
            wanted, ruled_out = state.screen(state.settled(self._record, has_leader))
            self._record = merge(self._record, ruled_out)
            yield from filter(None, [wanted + retried])
            return
        yield from filter(None, [retried])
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
            state.save(merge(record, [fault.result]))
            raise TuningError(
                f"{state.title}: {fault}. CUDA cannot go on in this process; the next one will "
                f"skip that config. Look for an access out of bounds."
            ) from fault.__cause__
        self._results += results
        self._record = merge(record, results, work)

    def _watch(self, entry: Entry | None) -> None:
        self._lock.note(entry.result.id if entry else "")
