"""A second chance for a config that was running when a process died."""

from __future__ import annotations

import contextlib

from .._candidates import Entry
from .._pickling import dumps
from .._store.records import Record
from .._tuning_state import TuningState
from . import steps
from .jobs import job_for
from .replay import outermost
from .worker import Died, Worker

LEAST_TIMEOUT_S = 10.0


def survives(state: TuningState, entry: Entry, record: Record) -> bool:
    """False if `entry` crashes or hangs a process of its own. If none can run it, it is trusted."""
    slowest_s = max((result.time_ms or 0) for result in record.timed) / 1e3
    settings = state.settings
    with contextlib.closing(Worker()) as worker:
        try:
            job, arguments = job_for(state, outermost()), (Record(record.address), [entry.result])
            request = steps.Request(steps.run, job, arguments, settings.cache_dir, settings.device)
            worker.call(dumps(request), max(LEAST_TIMEOUT_S, 20 * slowest_s))
        except Died as death:
            return death.note != entry.result.id
        except Exception:
            return True
    return True
