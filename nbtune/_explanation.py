"""`kernel.explain(...)`: what a call would run, and why."""

from __future__ import annotations

import dataclasses
from typing import Any

from ._advice.facts import for_call
from ._advice.sentences import advice_on
from ._config import Config, spelled
from ._errors import TuningError
from ._lookup import record_for, stored_plan, why_missing, why_not_bundled
from ._plans import LaunchPlan, Memory
from ._store.records import Record, Result
from ._tables import as_html, as_text, race_rows
from ._tuning_state import TuningState


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a table, also in a notebook.

    `config` and `candidate` are what the call would launch, and `source` is where that comes from.
    All three are None if it would race or raise; `reason` then says why. Each of `results` has
    `config`, `candidate`, `time_ms`, `spread_ms`, `samples`, `resources`, `stage` and `error`.
    If every process has to compile `config` again, `not_stored` says why. If there is a bundle
    and it lacks the code, `not_bundled` does.
    `advice` has a sentence for each thing that holds `config` back, with a fix.
    """

    kernel: str
    key: dict[str, Any]
    types: dict[str, str]
    device: str
    checksum: str
    config: Config | None
    candidate: str | None
    source: str | None
    reason: str | None
    results: tuple[Result, ...]
    _lines: list[str]
    _record: Record
    not_stored: str | None = None
    not_bundled: str | None = None
    advice: list[str] = dataclasses.field(default_factory=list)

    def __repr__(self) -> str:
        return as_text(self._lines, race_rows(self._record), self.advice)

    def _repr_html_(self) -> str:
        return as_html(self._lines, race_rows(self._record), self.advice)


def explain(state: TuningState, memory: Memory, only: LaunchPlan | None = None) -> Explanation:
    """`only` is the plan of a kernel that has nothing to race."""
    spec, call = state.spec, state.call
    address, settings = state.address, state.settings
    record = record_for(state)
    entry = source = reason = not_stored = not_bundled = None
    try:
        if (plan := only or stored_plan(state)) and (prepared := plan.prepare(call)):
            entry, source = prepared[0], plan.source
            if earlier := memory.sources.get((settings.cache_dir, address.text)):
                source = f"memory, after {earlier}"
    except TuningError as error:
        reason = str(error)
    lines = [state.title, f"arguments: {spelled(address.types)}"]
    if entry:
        lines.append(f"launches {entry.result.label}, from {source}")
        if not_stored := entry.build(call).not_stored:
            lines.append(f"compiled again in each process: {not_stored}")
        if not_bundled := why_not_bundled(state, entry):
            lines.append(f"not from the bundle: {not_bundled}")
    else:
        reason = reason or why_missing(state)
        lines += f"no winner: {reason}".splitlines()
    at = call.geometry  # Without one, `explain` is given the least that can be launched.
    has_grid = not (at.tasks == 1 or at.grid == memory.geometry.grid == 1)
    result = entry and for_call(state, record, entry, has_grid)
    return Explanation(
        *(address.kernel, address.key, address.types, address.device, address.checksum),
        config=entry.config if entry else None,
        candidate=(entry.candidate.name or spec.name) if entry else None,
        source=source,
        reason=reason,
        results=record.results,
        not_stored=not_stored,
        not_bundled=not_bundled,
        advice=advice_on(record, result) if result else [],
        _lines=lines,
        _record=record,
    )
