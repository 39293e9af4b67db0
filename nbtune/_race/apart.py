"""Trials in another process.

A config that was running when a process died gets its second chance this way, and workloads run
all their trials so.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from .._candidates import Entry
from .._processes import worker
from .._replayable import outermost
from .._store.records import Record, Result
from .._store.uses import on_behalf_of
from .._tuning_state import TuningState, Work
from .jobs import Replay, run_apart
from .trials import DeviceFault, run_batch
from .vetting import note_outcome


def entries_of(state: TuningState, results: Sequence[Result]) -> list[Entry]:
    return [entry for result in results if (entry := state.spec.find(result))]


def watch(entry: Entry | None) -> None:
    """Tell the parent process which config to blame if this one dies."""
    worker.note(entry.result.id if entry else "")


def run_trials(
    state: TuningState, record: Record, wanted: Sequence[Result]
) -> tuple[list[Result], Work]:
    """The step that checks and times some configs against the record's leader."""
    try:
        with on_behalf_of(None) as launched:
            results, work = run_batch(state, record, entries_of(state, wanted), watch, lenient=True)
        # The batch's best may be the winner, whose code a bundle must find before any call.
        for best in state.ranking(Record(state.address).with_results(results))[:1]:
            with on_behalf_of(state.note_code(best)):
                if launched:  # It is a launcher. Only a run shows which of those kernels are its.
                    run_batch(state, Record(state.address), [best], watch, lenient=True)
    except DeviceFault as fault:
        raise worker.Died(fault.result.error or "", fault.result.id) from None
    for entry in entries_of(state, [result for result in results if result.time_ms is not None]):
        if entry.candidate.is_unproven:
            note_outcome(state, entry.result)
    return results, work


def survives(state: TuningState, entry: Entry, record: Record) -> bool:
    """False if `entry` crashes or hangs a process of its own. If none can run it, it is trusted."""
    described = state.spec, state.address.checksum
    with contextlib.closing(worker.Worker()) as child:
        try:
            if frame := outermost():
                replay = Replay.of_function(frame)
            else:
                replay = Replay.of_kernel(lambda: described, state, entry)
            blank = Record(record.address)
            run_apart(child, state, record, replay, run_trials, blank, [entry.result])
        except worker.Died as death:
            return death.note != entry.result.id
        except Exception:
            return True
    return True
