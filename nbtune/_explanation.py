"""`kernel.explain(...)`: what a call would run, and why."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from ._call import Call
from ._config import Config, spelled
from ._errors import TuningError
from ._lookup import known_plan, records_of
from ._race.contest import Contest
from ._store import files
from ._store.records import Record, Result
from ._tables import as_html, as_text, race_rows

if TYPE_CHECKING:
    from ._tuned import Tuned


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """Prints as a table, also in a notebook.

    `config` and `candidate` are what the call would launch, and `source` is where that comes from.
    All three are None if it would race or raise; `reason` then says why. Each of `results` has
    `config`, `candidate`, `time_ms`, `spread_ms`, `samples`, `resources`, `stage` and `error`.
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

    def __repr__(self) -> str:
        return as_text(self._lines, race_rows(self._record))

    def _repr_html_(self) -> str:
        return as_html(self._lines, race_rows(self._record))


def explain(tuned: Tuned, call: Call) -> Explanation:
    at = call.geometry
    needs_grid = tuned._is_kernel and not any(c.options.grid for c in tuned._candidates)
    if needs_grid and at.grid is at.tasks is None:
        call = dataclasses.replace(call, geometry=at._replace(tasks=1))  # No key holds the grid.
    contest = Contest(tuned, call)
    address, settings = contest.address, contest.settings
    record = (
        files.shipped(settings.results).get(address.text) or contest.stored() or Record(address)
    )
    entry = source = reason = None
    try:
        if (plan := known_plan(contest)) and (prepared := plan.prepare(call)):
            entry, source = prepared[0], plan.source
            if earlier := tuned._sources.get((settings.cache_dir, address.text)):
                source = f"memory, after {earlier}"
    except TuningError as error:
        reason = str(error)
    lines = [contest.title, f"arguments: {spelled(address.types)}"]
    if entry:
        lines.append(f"launches {entry.result.label}, from {source}")
    else:
        reason = reason or why_missing(contest)
        lines += f"no winner: {reason}".splitlines()
    return Explanation(
        *(address.kernel, address.key, address.types, address.device, address.checksum),
        config=entry.config if entry else None,
        candidate=(entry.candidate.name or tuned.__name__) if entry else None,
        source=source,
        reason=reason,
        results=record.results,
        _lines=lines,
        _record=record,
    )


def why_missing(contest: Contest) -> str:
    """What sets this call apart from those that have been tuned."""
    address, records = contest.address, records_of(contest)
    for record in (record for record in records if record.address.text == address.text):
        if not contest.ranking(record):
            return "none of today's configs has a time for this key"
        if not contest.leader(record):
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
