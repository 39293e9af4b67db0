"""What advice needs to know of a race, in a form that a record can hold.

Each timed kernel's `resources` gain its launch: `threads` in a block, `blocks`, and
`dynamic_shared_bytes`. The winner alone has `facts`:

    gpu           The fields of `Gpu`.
    code          The remarks of `_backends/remarks.py`.
    chosen_block  True if nbtune listed the blocks, and not the user.
    copy_gb_s     How fast the device copies, if `nbytes=` is given.
"""

from __future__ import annotations

import contextlib
import dataclasses
import linecache
import math
import os
from collections.abc import Sequence
from typing import Any

from .._backends.kernel import CompiledKernel
from .._call import Call
from .._candidates import Entry
from .._errors import TuningError
from .._store.records import Record, Result
from .._tuning_state import TuningState
from .bandwidth import copy_rate
from .occupancy import current_gpu

_MOST_PLACES = 12


def with_facts(
    state: TuningState, call: Call, results: Sequence[Result], nbytes: float | None = None
) -> list[Result]:
    """The results of trials on `call`, with what advice needs. `nbytes` has the copy measured."""
    timed = [result for result in results if result.relative]
    if not timed or _is_librarys(state):
        return list(results)
    winner = min(timed, key=lambda result: result.relative or 1.0)
    described = []
    for result in results:
        if result.relative and (entry := state.spec.find(result)):
            is_winner = result is winner
            result = _described(result, entry, call, is_winner)
            if is_winner and nbytes and (rate := copy_rate(state, entry, nbytes)):
                result = dataclasses.replace(result, facts=result.facts | {"copy_gb_s": rate})
        described.append(result)
    return described


def for_call(state: TuningState, record: Record, entry: Entry, has_grid: bool) -> Result | None:
    """`entry`'s result in `record`, with facts from the code and the launch of this very call.

    Unless the call `has_grid` of its own, the launch is the one that was raced.
    """
    if _is_librarys(state):
        return None
    stored = next((r for r in record.timed if r.id == entry.result.id), entry.result)
    result = _described(stored, entry, state.call, True)
    if result.resources and not has_grid:
        resources = result.resources | {"blocks": 0} | stored.resources
        return dataclasses.replace(result, resources=resources)
    return result


def _is_librarys(state: TuningState) -> bool:
    """Whether the kernel is nbtune's own, which its callers cannot change."""
    return state.spec.module.startswith("nbtune.kernels")


def _described(result: Result, entry: Entry, call: Call, with_code: bool) -> Result:
    if entry.candidate.target.is_kernel:
        with contextlib.suppress(TuningError):  # An online race's last call may not suit it.
            compiled, _, (grid, block, dynamic, _), _ = entry.resolve(call, {})
            if isinstance(compiled, CompiledKernel):
                launch = {"threads": math.prod(block), "blocks": math.prod(grid)}
                resources = compiled.resources() | launch | {"dynamic_shared_bytes": dynamic}
                facts = result.facts
                if with_code:
                    code = compiled.remarks and _located(compiled.remarks, entry)
                    facts = facts | {"gpu": current_gpu()._asdict(), "code": code}
                    if entry.candidate.chooses_block:
                        facts["chosen_block"] = True
                return dataclasses.replace(result, resources=resources, facts=facts)
    return result


def _located(remarks: dict[str, Any], entry: Entry) -> dict[str, Any]:
    kernel = entry.candidate.target.python.__code__

    def today(place: dict[str, Any]) -> dict[str, Any]:
        """Where a line is now, which an edit that changes no code may have moved."""
        place = dict(place)
        file, line = place["file"], place["line"]
        if (offset := place.pop("offset", None)) is not None:
            file, line = kernel.co_filename, kernel.co_firstlineno + offset
        text = place["text"] or linecache.getline(file, line).strip()  # A worker has no cells.
        lines = enumerate(linecache.getlines(file), 1)
        same = [number for number, other in lines if other.strip() == text]
        line = min(same, key=lambda number: abs(number - line), default=line)
        return place | {"file": os.path.basename(file), "line": line, "text": text}

    places = {name: [*map(today, remarks[name][:_MOST_PLACES])] for name in ("float64", "arrays")}
    return remarks | places
