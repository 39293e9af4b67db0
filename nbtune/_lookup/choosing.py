"""The plan for a key that memory does not know: a stored one, or else what the mode says."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Container, Iterator, Sequence

from .._candidates import Entry
from .._config import canonical, spelled
from .._errors import KeyGrowthWarning, Refused, TuningError, warn
from .._online import online_plan
from .._plans import LaunchPlan, Memory
from .._race import is_finished, run_batch, run_race
from .._store.records import Record, nearest_first
from .._store.store import TROUBLE, Store
from .._store.uses import PROGRAM, caller, on_behalf_of
from .._tuning_state import TuningState, failure, merge
from .misses import change_since, why_missing
from .noting import OutlivedPlan, RankedPlan, TrialPlan
from .stored import has_source, outlived, records_of, shipped

MANY_KEYS = 20
_BARRING = ("build", "run", "check", "crash")


def stored_plan(state: TuningState) -> LaunchPlan | None:
    """The plan that takes no race, if the mode has one for this call."""
    mode = state.settings.mode
    if mode == "off":
        return untuned(state, "mode off: the first valid config")
    for record, place in shipped(state):
        if state.prepare_leader(record):
            return RankedPlan(state, record, place)
    stored = state.stored()
    if mode in ("cached", "strict"):
        if stored and state.prepare_leader(stored):
            return RankedPlan(state, stored, "the cache")
        for record in outlived(state):
            if state.prepare_leader(record := _without(record, known_bad(stored))):
                return OutlivedPlan(state, record, change_since(state, record))
    elif stored and is_finished(state, record := state.current(stored)):
        _bring_up_to_date(state, stored, record)
        return RankedPlan(state, record, "the cache")
    plan = _substitute(state, stored)
    if plan is None or mode != "cached" or caller.owner == PROGRAM:
        return plan
    # A workload is trying a launcher. If that config wins, `strict` will need a winner here too.
    if caller.owner and (record := _timed_alone(state, stored, plan)).winner:
        return RankedPlan(state, record, plan.source)
    return TrialPlan(state, plan)


def _substitute(state: TuningState, stored: Record | None) -> LaunchPlan | None:
    """What runs in place of a winner, where the mode or a spent budget rules out a race."""
    mode, barred = state.settings.mode, known_bad(stored)
    if stored and stored.budgeted and not state.prepare_leader(stored) and mode != "strict":
        with contextlib.suppress(TuningError):
            return untuned(state, "a budget that found no winner: the first valid config", barred)
    if mode != "cached":
        return None
    here = (r for r in records_of(state) if r.address.device == state.address.device)
    for record in nearest_first((r for r in here if has_source(state, r)), state.address):
        if state.prepare_leader(record := _without(record, barred)):
            source = f"the nearest stored key, {spelled(record.address.key)}"
            return RankedPlan(state, record, source)
    return untuned(state, "mode cached, with nothing stored: the first valid config", barred)


def _timed_alone(state: TuningState, stored: Record | None, plan: LaunchPlan) -> Record:
    """Store the config that `plan` runs as a race's first trial. `tune` mode finishes the race."""
    record = state.current(stored)
    if prepared := plan.prepare(state.call):
        record = merge(record, *run_batch(state, record, prepared[:1], lambda entry: None))
        state.save(record)
    return record


def known_bad(record: Record | None) -> set[str]:
    """The ids of the configs that should not run even untuned."""
    return {r.id for r in record.results if r.stage in _BARRING} if record else set()


def _without(record: Record, barred: Container[str]) -> Record:
    return dataclasses.replace(
        record, results=tuple(r for r in record.results if r.id not in barred)
    )


def _bring_up_to_date(state: TuningState, stored: Record, record: Record) -> None:
    """Let `nbtune list` show the winner in use, and an old release's record outlive an upgrade."""
    if stored.winner != record.winner and len(record.results) == len(stored.results):
        state.save(record)
    elif record.source and not stored.source:
        with contextlib.suppress(*TROUBLE):  # A cache that is only read needs no warning.
            dated = dataclasses.replace(stored, source=record.source, tools=record.tools)
            Store(state.settings.cache_dir).put(dated)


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
    if not state.is_librarys:  # Only a kernel's author can change its key.
        _watch_growth(state, memory)
    if mode == "online":
        return online_plan(state, memory)
    try:
        with on_behalf_of(None):  # The call that follows shows what the winner launches.
            return RankedPlan(state, run_race(state), "a race in this process")
    except MemoryError as error:
        advice = "Name what it writes with outputs=, or give others with inputs=."
        if state.is_librarys:
            advice = (
                "Free some memory, or tune it beforehand with `nbtune record` and `nbtune tune`."
            )
        warn(
            f"{state.title} runs its first valid config, untuned: its arguments cannot be "
            f"copied ({error}). {advice}"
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
        is_function = name.removeprefix("key").isdecimal() and name not in state.call.arguments
        can_round = is_function or (name in state.call.arguments and name not in spec.constexprs)
        if not can_round or "growth" in memory.warned:
            continue
        if isinstance(value, str):  # A label, which cannot be rounded.
            continue
        seen[fixed, name].add(canonical(value))
        if len(seen[fixed, name]) == MANY_KEYS:
            memory.warned.add("growth")
            fix = f'key=[bucket("{name}")]'
            if is_function:
                name, fix = f"key[{name.removeprefix('key')}]", "round what that function returns"
            warn(
                f"{spec.name} has been tuned for {MANY_KEYS} values of {name}. If it changes "
                f"at every call, let nearby sizes share a winner: {fix}.",
                KeyGrowthWarning,
            )


def check_block(state: TuningState, memory: Memory) -> None:
    """Point out a block in `kernel[grid, block]` that may be left from before it was tuned."""
    if state.blocks.warning and "block" not in memory.warned:
        memory.warned.add("block")
        warn(state.blocks.warning)
