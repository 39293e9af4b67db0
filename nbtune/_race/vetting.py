"""Runs unproven launchers in a worker, before a race runs them in the caller's process."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence

from .._backends import Compiled, scouting
from .._candidates import Entry
from .._errors import warn
from .._store.records import Record, Result
from .._tuning_state import TuningState, failure, listed
from .unproven import is_unproven


def vetted(
    state: TuningState, record: Record, entries: Sequence[Entry]
) -> tuple[list[Entry], list[Result]]:
    """Those of `entries` that this process may run, and the failures of the others."""
    waiting = [e for e in entries if is_unproven(e)]
    if not waiting:
        return list(entries), []
    from .._processes import worker  # Rarely needed, and slow to import.
    from .jobs import run_apart

    failures: dict[Entry, Result] = {}
    with contextlib.closing(worker.Worker()) as child:
        while waiting and not worker.is_worker():
            try:
                run_apart(child, state, waiting, record, _run_each)
                break
            except Exception as error:
                note = error.note if isinstance(error, worker.Died) else None
                reason = error.reason if isinstance(error, worker.Died) else worker.describe(error)
            blamed = [entry for entry in waiting if entry.result.id == note]
            for entry in blamed:
                failures[entry] = failure(entry, "crash", f"in a worker, {reason}", crashes=2)
            for entry in () if blamed else waiting:
                failures[entry] = failure(entry, "refused", f"no worker could try it: {reason}")
            waiting = [entry for entry in waiting if entry not in failures]
    if failures and state.settings.mode == "online":  # A race ends with a warning of its own.
        warn(f"{state.title}: skipped:\n{listed(list(failures.values()), 8)}")
    return [entry for entry in entries if entry not in failures], list(failures.values())


def _run_each(state: TuningState, record: Record, wanted: Sequence[Result]) -> None:
    """The worker's step. A launcher compiles its kernels as it runs, and that is no hang."""
    from .._processes.worker import note
    from .jobs import run_trials

    def build(running: Result, unbuilt: scouting.Unbuilt) -> Compiled:
        note("")
        try:
            return unbuilt.build()
        finally:
            note(running.id)

    for result in wanted:
        with scouting.handled_by(functools.partial(build, result)):
            run_trials(state, record, [result])
