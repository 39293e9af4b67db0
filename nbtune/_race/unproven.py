"""Kernels that may hang or fault a device, and so run in a worker before they race here."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeVar

from .._candidates import Entry
from .._errors import warn
from .._store.records import Record, Result
from .._tuning_state import TuningState, failure, listed

F = TypeVar("F", bound=Callable[..., object])


def unproven(function: F) -> F:
    """Marks a plain Python launcher whose configs may hang or fault the device.

    A race runs them in a worker process with a time limit first, and leaves out those that do not
    finish there. List it after a safe candidate, since modes that do not race take the first.
    """
    vars(function)["_is_unproven"] = True
    return function


def is_unproven(entry: Entry) -> bool:
    return getattr(entry.candidate.target.python, "_is_unproven", False)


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
                run_apart(child, state, waiting, record)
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
