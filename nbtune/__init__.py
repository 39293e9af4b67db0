"""An autotuner for Numba kernels.

Each public name is imported when it is first used, which keeps `import nbtune` quick.
"""

import importlib
from typing import TYPE_CHECKING, Any

from . import _numpy_compat, _threads
from ._version import __version__ as __version__

if TYPE_CHECKING:
    from ._arrays import as_array, stream_of
    from ._config import Config, bucket, cdiv, constexpr, space
    from ._decorators import OperationSet, autotune, heuristics, specialize
    from ._driver import cuda_extra
    from ._errors import CacheWarning, CheckWarning, KeyGrowthWarning, TuningError, TuningWarning
    from ._explanation import Explanation
    from ._replayable import replayable
    from ._search import SearchResult, Strategy, search
    from ._settings import current_settings, settings
    from ._source.snapshot import Snapshot
    from ._tuned import Tuned, clear
    from ._workloads.batches import Batch, Builder, Runner
    from ._workloads.schedulers import Gradient, RoundRobin, Scheduler
    from ._workloads.tasks import Report, Task
    from ._workloads.tuning import tune
    from ._workloads.workload import Workload, record

__all__ = [
    "Batch",
    "Builder",
    "CacheWarning",
    "CheckWarning",
    "Config",
    "Explanation",
    "Gradient",
    "KeyGrowthWarning",
    "OperationSet",
    "Report",
    "RoundRobin",
    "Runner",
    "Scheduler",
    "SearchResult",
    "Snapshot",
    "Strategy",
    "Task",
    "Tuned",
    "TuningError",
    "TuningWarning",
    "Workload",
    "as_array",
    "autotune",
    "bucket",
    "cdiv",
    "clear",
    "constexpr",
    "cuda_extra",
    "current_settings",
    "heuristics",
    "record",
    "replayable",
    "search",
    "settings",
    "space",
    "specialize",
    "stream_of",
    "tune",
]

_HOMES = {
    "_arrays": "as_array stream_of",
    "_config": "Config bucket cdiv constexpr space",
    "_decorators": "OperationSet autotune heuristics specialize",
    "_driver": "cuda_extra",
    "_errors": "CacheWarning CheckWarning KeyGrowthWarning TuningError TuningWarning",
    "_explanation": "Explanation",
    "_search": "SearchResult Strategy search",
    "_settings": "current_settings settings",
    "_source.snapshot": "Snapshot",
    "_tuned": "Tuned clear",
    "_replayable": "replayable",
    "_workloads.schedulers": "Gradient RoundRobin Scheduler",
    "_workloads.tasks": "Report Task",
    "_workloads.batches": "Batch Builder Runner",
    "_workloads.tuning": "tune",
    "_workloads.workload": "Workload record",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            globals()[name] = getattr(importlib.import_module(f".{module}", __name__), name)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_threads.guard_forks()
_numpy_compat.install()
