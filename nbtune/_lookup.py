"""A key that memory does not know: the results file, the cache, and then what the mode says."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import numbers
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from ._backends import geometry
from ._call import Call, Geometry
from ._candidates import Entry
from ._config import canonical, spelled
from ._errors import KeyGrowthWarning, Refused, TuningError, warn
from ._plans import Plan
from ._race.contest import Contest, log
from ._race.race import is_finished, race
from ._race.runs import failure
from ._store import files
from ._store.records import Record, nearest_first
from ._store.store import TROUBLE, Store, report_trouble

if TYPE_CHECKING:
    from ._tuned import Tuned

MANY_KEYS = 20
_BARRING = ("build", "run", "check", "crash")


def plan_for(tuned: Tuned, call: Call) -> Plan:
    contest = Contest(tuned, call)
    _check_block(tuned, call)
    if (recorder := contest.settings._recorder) is not None:
        return recorder._plan_for(contest)
    plan = known_plan(contest) or _new_plan(contest)
    about = {"address": contest.address, "source": plan.source}
    log.debug("%s: %s, from %s", contest.title, plan.first.result.label, plan.source, extra=about)
    if plan.lasting:
        tuned._sources[contest.settings.cache_dir, contest.address.text] = plan.source
    return plan


def known_plan(contest: Contest) -> Plan | None:
    """The plan that takes no race, if the mode has one for this call."""
    tuned, mode = contest.tuned, contest.settings.mode
    if mode == "off":
        return untuned(contest, "mode off: the first valid config")
    shipped = files.shipped(contest.settings.results).get(contest.address.text)
    if shipped and contest.leader(shipped):
        return Plan(tuned, contest.ranking(shipped), f"the results file {contest.settings.results}")
    stored = contest.stored()
    if stored and mode in ("cached", "strict"):
        if contest.leader(stored):
            return Plan(tuned, contest.ranking(stored), "the cache")
    elif stored and is_finished(contest, record := contest.current(stored)):
        if record.results != stored.results and record.options == stored.options:
            _note_removals(contest, stored, record)
        return Plan(tuned, contest.ranking(record), "the cache")
    barred = known_bad(stored)
    if stored and stored.budgeted and not contest.leader(stored) and mode != "strict":
        with contextlib.suppress(TuningError):
            return untuned(contest, "a budget that found no winner: the first valid config", barred)
    if mode != "cached":
        return None
    for record in nearest_first(same_source(contest), contest.address):
        record = dataclasses.replace(
            record, results=tuple(r for r in record.results if r.id not in barred)
        )
        if contest.leader(record):
            source = f"the nearest stored key, {spelled(record.address.key)}"
            return Plan(tuned, contest.ranking(record), source)
    return untuned(contest, "mode cached, with nothing stored: the first valid config", barred)


def known_bad(record: Record | None) -> set[str]:
    """The ids of the configs that should not run even untuned."""
    return {r.id for r in record.results if r.stage in _BARRING} if record else set()


def _note_removals(contest: Contest, stored: Record, record: Record) -> None:
    """Let `nbtune list` show the winner that is in use."""
    if stored.winner != record.winner and len(record.results) == len(stored.results):
        contest.save(record)


def records_of(contest: Contest) -> list[Record]:
    """Every record of a kernel by this name, from the results file and the cache."""
    name, settings = contest.address.kernel, contest.settings
    records = [r for r in files.shipped(settings.results).values() if r.address.kernel == name]
    try:
        records += Store(settings.cache_dir).records(name)
    except TROUBLE as error:
        report_trouble(settings.cache_dir, error)
    return records


def same_source(contest: Contest) -> Iterable[Record]:
    """The records that differ from this contest's in their key or types alone."""
    return (record for record in records_of(contest) if record.address[:3] == contest.address[:3])


def untuned(contest: Contest, source: str, barred: Any = ()) -> Plan:
    """The configs in their own order, as far as the first that can run this call."""
    entries: list[Entry] = []
    failures = []
    for entry in _unpruned(contest):
        if entry.result.id not in barred:
            entries.append(entry)
            try:
                entry.prepare(contest.call)
            except Refused as error:
                failures.append(failure(entry, "refused", error))
            else:
                return Plan(contest.tuned, entries, source)
    raise contest.nothing_works(Record(contest.address, tuple(failures)))


def _unpruned(contest: Contest) -> Iterator[Entry]:
    for candidate in contest.tuned._candidates:
        if candidate.options.prune_configs_by:
            legal = [entry for entry in candidate.entries() if entry.is_legal(contest.call)]
            yield from candidate.pruned(legal, contest.call)
        else:
            yield from candidate.entries()


def _new_plan(contest: Contest) -> Plan:
    tuned, mode = contest.tuned, contest.settings.mode
    if mode == "strict":
        from ._explanation import why_missing

        raise TuningError(
            f"mode is strict, and {contest.title} has no stored winner: {why_missing(contest)}. "
            f"Run this call once with NBTUNE_MODE=tune, or ship results that cover it."
        )
    if contest.device.is_capturing():
        warn(
            f"{contest.title} is not tuned yet and cannot be while a CUDA graph is captured, so "
            f"the graph gets its first valid config. To warm up, call it once before capturing."
        )
        return _once(untuned(contest, "a capture: the first valid config"))
    if _does_nothing(contest):
        return _once(untuned(contest, "an empty grid: the first valid config"))
    _watch_growth(contest)
    if mode == "online":
        from ._online import online_plan

        return online_plan(contest)
    try:
        return Plan(tuned, contest.ranking(race(contest)), "a race in this process")
    except MemoryError as error:
        warn(
            f"{contest.title} runs its first valid config, untuned: its arguments cannot be "
            f"copied ({error}). Name what it writes with outputs=, or give others with inputs=."
        )
        return untuned(contest, "no copies to race on: the first valid config")


def _once(plan: Plan) -> Plan:
    plan.lasting = False
    return plan


def _does_nothing(contest: Contest) -> bool:
    """Whether the grid is empty. A race would then say nothing about the key's other calls."""
    for entry in contest.tuned._entries():
        if entry.is_legal(contest.call):
            meta, call = entry.bind(contest.call)
            is_kernel, name = entry.candidate.target.is_kernel, contest.tuned.__name__
            return is_kernel and 0 in geometry.resolve(name, meta, call.geometry, entry)[0]
    return False


def _watch_growth(contest: Contest) -> None:
    tuned, address = contest.tuned, contest.address
    fixed = canonical([address.types, [address.key[name] for name in tuned._constexprs]])
    seen = tuned._state.setdefault("keys", collections.defaultdict(set))
    for name, value in address.key.items():
        if name in tuned._constexprs or name.startswith("bucket(") or "warned" in seen:
            continue
        if isinstance(value, str):  # A label, which cannot be rounded.
            continue
        seen[fixed, name].add(canonical(value))
        if len(seen[fixed, name]) == MANY_KEYS:
            seen["warned"] = True
            argument = name if name in contest.call.arguments else "n"
            warn(
                f"{tuned.__name__} has been tuned for {MANY_KEYS} values of {name}. If it changes "
                f'at every call, let nearby sizes share a winner: key=[bucket("{argument}")].',
                KeyGrowthWarning,
            )


def _check_block(tuned: Tuned, call: Call) -> None:
    """Point out a block in `kernel[grid, block]` that replaces those of the configs.

    It may be left from before the kernel was tuned, or be half of `kernel[(x, y)]`, which is a
    grid of two dimensions to Triton.
    """
    at, name = call.geometry, tuned.__name__
    if not at.fixed_block or "block" in tuned._state:
        return
    unlaunched, blocks = dataclasses.replace(call, geometry=Geometry()), []
    for entry in itertools.islice(tuned._entries(), 1000):
        has_own = entry.candidate.options.block or "block" in entry.config
        if has_own and entry.is_legal(call) and entry.is_legal(unlaunched):
            block = entry.option("block", meta := entry.bind(unlaunched)[0])
            blocks.append(block(meta) if callable(block) else block)
    if all(geometry.dim3("block", own) == geometry.dim3("block", at.block) for own in blocks):
        return
    advice = f"To tune the block, launch it as {name}[lambda meta: grid] or {name}.forall(n)"
    if all(isinstance(part, numbers.Integral) for part in at[:2]) and at.block not in blocks:
        comma = f"For a grid of two dimensions, write {name}[({at.grid}, {at.block}),]"
        if all(isinstance(block, tuple) and len(block) > 1 for block in blocks):
            raise ValueError(f"{name}[{at.grid}, {at.block}] means [grid, block]. {comma}")
        advice += f". {comma}"
    tuned._state["block"] = True
    warn(f"Every config of {name} runs with a block of {at.block} instead of its own. {advice}.")
