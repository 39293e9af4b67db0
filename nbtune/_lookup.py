"""A key that memory does not know: the results file, the cache, and then what the mode says."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Container, Iterable, Iterator, Sequence

from ._candidates import Entry
from ._config import canonical, spelled
from ._errors import KeyGrowthWarning, Refused, TuningError, warn
from ._online import online_plan
from ._plans import LaunchPlan, Memory
from ._race import is_finished, run_race
from ._store import files
from ._store.records import Record, nearest_first
from ._store.store import TROUBLE, Store, report_trouble
from ._tuning_state import TuningState, failure

MANY_KEYS = 20
_BARRING = ("build", "run", "check", "crash")


def stored_plan(state: TuningState) -> LaunchPlan | None:
    """The plan that takes no race, if the mode has one for this call."""
    mode = state.settings.mode
    if mode == "off":
        return untuned(state, "mode off: the first valid config")
    shipped = state.trusted(files.shipped(state.settings.results).get(state.address.text))
    if shipped and state.prepare_leader(shipped):
        return LaunchPlan(state.ranking(shipped), f"the results file {state.settings.results}")
    stored = state.stored()
    if stored and mode in ("cached", "strict"):
        if state.prepare_leader(stored):
            return LaunchPlan(state.ranking(stored), "the cache")
    elif stored and is_finished(state, record := state.current(stored)):
        if record.results != stored.results:
            _note_removals(state, stored, record)
        return LaunchPlan(state.ranking(record), "the cache")
    barred = known_bad(stored)
    if stored and stored.budgeted and not state.prepare_leader(stored) and mode != "strict":
        with contextlib.suppress(TuningError):
            return untuned(state, "a budget that found no winner: the first valid config", barred)
    if mode != "cached":
        return None
    for record in nearest_first(same_source(state), state.address):
        record = dataclasses.replace(
            record, results=tuple(r for r in record.results if r.id not in barred)
        )
        if state.prepare_leader(record):
            source = f"the nearest stored key, {spelled(record.address.key)}"
            return LaunchPlan(state.ranking(record), source)
    return untuned(state, "mode cached, with nothing stored: the first valid config", barred)


def known_bad(record: Record | None) -> set[str]:
    """The ids of the configs that should not run even untuned."""
    return {r.id for r in record.results if r.stage in _BARRING} if record else set()


def _note_removals(state: TuningState, stored: Record, record: Record) -> None:
    """Let `nbtune list` show the winner that is in use."""
    if stored.winner != record.winner and len(record.results) == len(stored.results):
        state.save(record)


def records_of(state: TuningState) -> list[Record]:
    """Every record of a kernel by this name, from the results file and the cache."""
    name, settings = state.address.kernel, state.settings
    records = [r for r in files.shipped(settings.results).values() if r.address.kernel == name]
    try:
        records += Store(settings.cache_dir).records(name)
    except TROUBLE as error:
        report_trouble(settings.cache_dir, error)
    return records


def same_source(state: TuningState) -> Iterable[Record]:
    """The records that differ from this call's in their key or types alone."""
    return (record for record in records_of(state) if record.address[:3] == state.address[:3])


def untuned(state: TuningState, source: str, barred: Container[str] = ()) -> LaunchPlan:
    """The configs in their own order, as far as the first that can run this call."""
    entries: list[Entry] = []
    failures = []
    for entry in _unpruned(state):
        if entry.result.id not in barred:
            entries.append(entry)
            try:
                entry.prepare(state.call)
            except Refused as error:
                failures.append(failure(entry, "refused", error))
            else:
                return LaunchPlan(entries, source)
    raise state.nothing_works(Record(state.address, tuple(failures)))


def first_valid(state: TuningState) -> Sequence[Entry]:
    """The entries for a call that is being recorded. The last one runs."""
    return untuned(state, "", known_bad(state.stored())).entries


def _unpruned(state: TuningState) -> Iterator[Entry]:
    for candidate in state.spec.candidates:
        if candidate.options.prune_configs_by:
            legal = [entry for entry in candidate.entries() if state.is_legal(entry)]
            yield from candidate.pruned(legal, state.call)
        else:
            yield from filter(state.blocks.suits, candidate.entries())


def raced_plan(state: TuningState, memory: Memory) -> LaunchPlan:
    """The plan for a call that has no stored one: from a race, wherever one is possible."""
    mode = state.settings.mode
    if mode == "strict":
        raise TuningError(
            f"mode is strict, and {state.title} has no stored winner: {why_missing(state)}. "
            f"Run this call once with NBTUNE_MODE=tune, or ship results that cover it."
        )
    if state.device.is_capturing():
        warn(
            f"{state.title} is not tuned yet and cannot be while a CUDA graph is captured, so "
            f"the graph gets its first valid config. To warm up, call it once before capturing."
        )
        return _once(untuned(state, "a capture: the first valid config"))
    if _does_nothing(state):
        return _once(untuned(state, "an empty grid: the first valid config"))
    _watch_growth(state, memory)
    if mode == "online":
        return online_plan(state, memory)
    try:
        return LaunchPlan(state.ranking(run_race(state)), "a race in this process")
    except MemoryError as error:
        warn(
            f"{state.title} runs its first valid config, untuned: its arguments cannot be "
            f"copied ({error}). Name what it writes with outputs=, or give others with inputs=."
        )
        return untuned(
            state, "no copies to race on: the first valid config", known_bad(state.stored())
        )


def _once(plan: LaunchPlan) -> LaunchPlan:
    plan.lasting = False
    return plan


def _does_nothing(state: TuningState) -> bool:
    """Whether the grid is empty. A race would then say nothing about the key's other calls."""
    for entry in state.spec.entries():
        if state.is_legal(entry):
            meta, call = entry.bind(state.call)
            is_kernel = entry.candidate.target.is_kernel
            return is_kernel and 0 in entry.placement(meta, {}, call.geometry)[0][0]
    return False


def _watch_growth(state: TuningState, memory: Memory) -> None:
    spec, address = state.spec, state.address
    fixed = canonical([address.types, [address.key[name] for name in spec.constexprs]])
    seen = memory.key_values
    for name, value in address.key.items():
        if name in spec.constexprs or name.startswith("bucket(") or "growth" in memory.warned:
            continue
        if isinstance(value, str):  # A label, which cannot be rounded.
            continue
        seen[fixed, name].add(canonical(value))
        if len(seen[fixed, name]) == MANY_KEYS:
            memory.warned.add("growth")
            argument = name if name in state.call.arguments else "n"
            warn(
                f"{spec.name} has been tuned for {MANY_KEYS} values of {name}. If it changes "
                f'at every call, let nearby sizes share a winner: key=[bucket("{argument}")].',
                KeyGrowthWarning,
            )


def check_block(state: TuningState, memory: Memory) -> None:
    """Point out a block in `kernel[grid, block]` that may be left from before it was tuned."""
    if state.blocks.warning and "block" not in memory.warned:
        memory.warned.add("block")
        warn(state.blocks.warning)


def why_missing(state: TuningState) -> str:
    """What sets this call apart from those that have been tuned."""
    address, records = state.address, records_of(state)
    for record in (record for record in records if record.address.text == address.text):
        if not state.ranking(record):
            return "none of today's configs has a time for this key"
        if not state.prepare_leader(record):
            return "no config that was timed for this key is legal for this call"
        return "new configs or a stricter check: the race is not finished"
    stored = [record.address for record in records]
    same_key = [a for a in stored if (a.types, a.key) == (address.types, address.key)]
    if same_key and all(a.device != address.device for a in same_key):
        devices = ", ".join(sorted({a.device for a in same_key}))
        return f"other device: this key was tuned on {devices}"
    if same_key or (stored and all(a.checksum != address.checksum for a in stored)):
        return (
            "changed source: the kernel, something it calls or captures, its jit options or the "
            "compiler is not what was tuned"
        )
    others = sum(a[:3] == address[:3] for a in stored)
    return f"new key ({others} other{'s' * (others != 1)} tuned on this device)"
