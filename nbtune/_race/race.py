"""The race that a call starts: heats, until its contest has nothing left to try."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from .._candidates import Entry
from .._errors import TuningError, warn
from .._store.locks import Lock
from .._store.records import Record, Result
from .contest import TuningState, listed
from .heat import DeviceFault, challenge
from .proposals import Proposals

_BATCH = 8


def is_finished(contest: TuningState, record: Record) -> bool:
    """Whether `record` has a winner for the call, and nothing is left to try against it."""
    if contest.leader(record) is None or _suspects(record):
        return False
    if record.budgeted:
        return True
    if contest.options.max_trials is not None:
        if _trials_left(contest, record) <= 0:
            return True
        return not Proposals(contest, record, "exhaustive").ask(1)
    return not contest.screen(contest.settled(record, has_leader=True))[0]


def race(contest: TuningState) -> Record:
    """Finish the contest, or wait for whoever is doing so. The record has a winner for the call."""
    with contest.locked() as lock:
        record = contest.current(contest.stored())
        if is_finished(contest, record) and not lock.inherited:
            return record
        return _Race(contest, record, lock).run()


def _suspects(record: Record) -> list[Result]:
    """Configs that were running when a process died once, which need not have been their fault."""
    return [r for r in record.results if r.stage == "crash" and r.crashes < 2 and not r.removed]


def _trials_left(contest: TuningState, record: Record) -> int:
    done = sum(result.is_trial and not result.removed for result in record.results)
    return (contest.options.max_trials or 0) - done


class _Race:
    def __init__(self, contest: TuningState, record: Record, lock: Lock) -> None:
        self._contest, self._record, self._lock = contest, record, lock
        self._saved_at = record.tuned_at
        self._results: list[Result] = []

    def run(self) -> Record:
        contest = self._contest
        # A suspect's second chance waits until there is a winner to fall back on.
        retried = self._acquitted() if self._record.timed and not self._lock.inherited else []
        if self._lock.inherited:
            self._record = contest.with_crash(self._record, self._lock.inherited)
            self._save()
        for batch in self._batches(retried):
            self._heat(batch)
        # Only a lock that was given up on lets another process finish first. Then all follow it.
        theirs = contest.current(contest.stored())
        if theirs.tuned_at != self._saved_at and is_finished(contest, theirs):
            return theirs
        record = self._save()
        contest.announce(record, self._results)
        if contest.leader(record) is None:
            raise contest.nothing_works(record)
        if crashed := [r for r in record.results if r.stage == "crash" and not r.removed]:
            warn(
                f"{contest.title}: skipped, after an earlier run:\n{listed(crashed, 8)}\n"
                f"To try again, run `nbtune clear {contest.address.kernel}`."
            )
        return record

    def _acquitted(self) -> list[Entry]:
        """Try each suspect in a process of its own, and return those that survive."""
        from .._workloads.isolation import survives

        acquitted = []
        for result in _suspects(self._record):
            entry = self._contest.spec.find(result)
            if entry and survives(self._contest, entry, self._record):
                acquitted.append(entry)
            else:
                self._record = self._record.with_results([dataclasses.replace(result, crashes=2)])
        return acquitted

    def _batches(self, retried: list[Entry]) -> Iterator[list[Entry]]:
        contest = self._contest
        has_leader = contest.leader(self._record) is not None
        if contest.options.max_trials is None and not (self._record.budgeted and has_leader):
            wanted, ruled_out = contest.screen(contest.settled(self._record, has_leader))
            self._record = contest.merged(self._record, ruled_out)
            yield from filter(None, [wanted + retried])
            return
        yield from filter(None, [retried])
        left = _trials_left(contest, self._record)
        left = left if has_leader else max(left, 0) or contest.options.max_trials or 0
        proposals = Proposals(contest, self._record, contest.options.strategy or "exhaustive")
        while left > 0 and (batch := proposals.ask(min(_BATCH, left))):
            left -= len(batch)
            yield batch
            proposals.tell(self._record, batch)
            self._save()

    def _save(self) -> Record:
        self._contest.save(self._record)
        self._saved_at = self._record.tuned_at
        return self._record

    def _heat(self, batch: Sequence[Entry]) -> None:
        contest, record = self._contest, self._record
        try:
            results, call = challenge(contest, record, batch, self._watch)
        except DeviceFault as fault:
            contest.save(contest.merged(record, [fault.result]))
            raise TuningError(
                f"{contest.title}: {fault}. CUDA cannot go on in this process; the next one will "
                f"skip that config. Look for an access out of bounds."
            ) from fault.__cause__
        self._results += results
        self._record = contest.merged(record, results, call)

    def _watch(self, entry: Entry | None) -> None:
        self._lock.note(entry.result.id if entry else "")
