"""Keeps an unproven config out of this process until it has passed in a worker."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._backends import Compiled, scouting
from .._candidates import Entry
from .._errors import warn
from .._settings import override
from .._store import CODE, code, locks, proofs
from .._store.records import Address, Result
from .._tuning_state import TuningState, failure, listed


def vet(state: TuningState, entries: Iterable[Entry]) -> list[Result]:
    """The failures of those `entries` that this process must not run. The call then declines them.

    Any that has no proof yet is run in a worker now. During a graph's capture it cannot be, and
    fails at the stage "when", which says nothing of later calls.
    """
    call = state.call
    unproven = [e for e in dict.fromkeys(entries) if e.candidate.is_unproven and e.is_legal(call)]
    if not (unproven := [e for e in unproven if e.result.id not in (call.declined or {})]):
        return []
    root, address = state.settings.cache_dir, _address(state)
    known = {entry: proofs.load(root, address, entry.result) for entry in unproven}
    outcomes = [*filter(None, known.values())]
    if waiting := [entry for entry, outcome in known.items() if outcome is None]:
        outcomes += _first_runs(state, waiting)
    failures = [outcome for outcome in outcomes if outcome.error]
    call.declined = (call.declined or {}) | {each.id: each.error or "" for each in failures}
    if told := [each for each in failures if each.stage != "when"]:
        warn(
            f"{state.title}: skipped, since they must first pass in a worker process:\n"
            f"{listed(told, 8)}\nTo try again, run `nbtune clear {address.kernel}`."
        )
    return failures


def note_outcome(state: TuningState, outcome: Result) -> None:
    """Remember that an unproven config has passed in a worker, or has crashed one."""
    settings = state.settings
    proofs.save(settings.cache_dir, _address(state), outcome, code.is_saved(settings))


def _address(state: TuningState) -> Address:
    """That of the call's record, less the parts of the key that leave the code as it is."""
    address = state.address
    return address._replace(key={name: address.key[name] for name in state.spec.constexprs})


def _first_runs(state: TuningState, waiting: list[Entry]) -> Iterator[Result]:
    """Each entry's outcome in a worker, which is replaced whenever one takes it down."""
    from .._processes import worker  # Rarely needed, and slow to import.
    from .jobs import Replay, run_apart

    if worker.is_worker():  # This is the place to run them.
        return
    if not worker.can_start_workers():
        reason = "no worker could try it: sys.executable is not a Python interpreter"
        yield from (failure(entry, "refused", reason) for entry in waiting)
        return
    if state.device.is_capturing():
        warn(
            f"{state.title}: {waiting[0].result.label} must first pass in a worker process, so the "
            f"CUDA graph does not get it. To warm up, call it once before capturing."
        )
        yield from (failure(entry, "when", "a CUDA graph is being captured") for entry in waiting)
        return
    settings, described = state.settings, (state.spec, state.address.checksum)
    if code.is_saved(settings):  # The worker then leaves its code there.
        with contextlib.suppress(OSError):
            (settings.cache_dir / CODE).mkdir(parents=True, exist_ok=True)
    places = {"cache_dir": settings.cache_dir, "bundle": settings.bundle}
    with contextlib.closing(worker.Worker()) as child:
        record, replay = state.current(state.stored()), None
        for number, entry in enumerate(waiting):
            locks.progress()
            try:
                replay = replay or Replay.of_kernel(lambda: described, state, entry)
                outcome = run_apart(child, state, record, replay, _run_once, entry.result, places)
            except Exception as error:
                reason = error.reason if isinstance(error, worker.Died) else worker.describe(error)
                if not isinstance(error, worker.Died) or error.note != entry.result.id:
                    reason = f"no worker could try it: {reason}"
                    yield from (failure(each, "refused", reason) for each in waiting[number:])
                    return
                outcome = proofs.crashed(entry.result, f"in a worker, {reason}")
            if outcome.error is None or outcome.crashes:  # Anything else may be due to the call.
                note_outcome(state, outcome)
            yield outcome


def _run_once(state: TuningState, config: Result, places: dict[str, Path | None]) -> Result:
    """The worker's step. A launcher compiles its kernels as it runs, and that is no hang."""
    from .._processes import worker

    def build(unbuilt: scouting.Unbuilt) -> Compiled:
        worker.note("")
        try:
            (compiled := unbuilt.build()).wait_until_stored()
            return compiled
        finally:
            worker.note(config.id)

    entry = state.spec.find(config)
    assert entry is not None
    try:
        with override(**places), scouting.handled_by(build):
            launch = entry.prepare(state.call_for([entry]))
            worker.note(config.id)
            launch()
            state.device.synchronize()
    except Exception as error:
        if state.device.is_faulted():
            raise worker.Died(f"faulted the device ({error})", config.id) from None
        return failure(entry, "refused", f"in a worker, {worker.describe(error)}")
    return config
