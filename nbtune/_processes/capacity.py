"""How many more busy processes there is room for: on this machine, and in its container."""

from __future__ import annotations

import contextlib
import math
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_LEAST_WINDOW_S = 0.05  # Linux counts idle time in hundredths of a second.
_LONGEST_WINDOW_S = 3.0
_NEARLY = 0.4  # A core that is idle but for this share of the time counts as idle.

_latest = threading.local()


def allowed_cores() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


class _Counters(NamedTuple):
    """Seconds so far."""

    wall: float
    own: float  # This thread's.
    idle: float | None  # Of the allowed cores.
    groups: dict[Path, float]  # Used by each control group that has a quota.


class Capacity:
    """Watches the load from when it is made. `root` holds `proc` and `sys`."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root, self._process, self._cores = root, os.getpid(), allowed_cores()
        quotas = {folder: _quota(folder) for folder in self._groups("cpu")}
        self._quotas = {folder: quota for folder, quota in quotas.items() if quota < math.inf}
        self._last = self._counters()

    @classmethod
    def recent(cls) -> Capacity:
        """The one that this thread used a moment ago, which needs no wait to tell the load."""
        last: Capacity | None = getattr(_latest, "capacity", None)
        if (
            last is None
            or (last._process, last._cores) != (os.getpid(), allowed_cores())
            or time.monotonic() - last._last.wall > _LONGEST_WINDOW_S
        ):
            last = _latest.capacity = cls()
        return last

    def spare_cores(self) -> int:
        """The cores besides this thread's that were unused since it last asked."""
        time.sleep(max(self._last.wall + _LEAST_WINDOW_S - time.monotonic(), 0))
        then, now = self._last, self._counters()
        self._last, window = now, now.wall - then.wall
        own = (now.own - then.own) / window
        if now.idle is None or then.idle is None:
            unused = [len(self._cores) - max(getattr(os, "getloadavg", lambda: [0])()[0], own)]
        else:
            unused = [(now.idle - then.idle) / window]
        for folder, quota in self._quotas.items():
            unused.append(quota - max((now.groups[folder] - then.groups[folder]) / window, own))
        return max(min(int(min(unused) + own + _NEARLY), len(self._cores)) - 1, 0)

    def spare_bytes(self) -> float:
        """The memory that can be had without swapping, or passing a control group's limit."""
        spare = [_number(self._root / "proc/meminfo", "MemAvailable:", math.inf) * 1024]
        for folder in self._groups("memory"):
            for limit, used, cache in (
                ("memory.max", "memory.current", "inactive_file"),
                ("memory.high", "memory.current", "inactive_file"),
                ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
            ):
                if (most := _number(folder / limit, default=math.inf)) < math.inf:
                    droppable = _number(folder / "memory.stat", cache)
                    spare.append(most - _number(folder / used) + droppable)
        return max(min(spare), 0)

    def _groups(self, controller: str) -> Iterator[Path]:
        """The folders of this process's control group and those above it, in version 1 or 2."""
        for line in _lines(self._root / "proc/self/cgroup"):
            controllers, _, path = line.partition(":")[2].partition(":")
            if not controllers or controller in controllers.split(","):
                mount = self._root / "sys/fs/cgroup" / (controllers and controller)
                own = Path(path.lstrip("/"))  # A container may see its own group as the top one.
                yield from (mount / part for part in (own, *own.parents))

    def _counters(self) -> _Counters:
        names = {f"cpu{core}" for core in self._cores}
        rows = [line.split() for line in _lines(self._root / "proc/stat")]
        ticks = [int(row[4]) + int(row[5]) for row in rows if row and row[0] in names]
        # Some sandboxes have only zeros there, and some number their cores anew.
        is_known = any(ticks) and len(ticks) == len(names)
        idle = sum(ticks) / os.sysconf("SC_CLK_TCK") if is_known else None
        used = {
            folder: _number(folder / "cpu.stat", "usage_usec") / 1e6
            or _number(folder / "cpuacct.usage") / 1e9
            for folder in self._quotas
        }
        return _Counters(time.monotonic(), time.thread_time(), idle, used)


def _quota(folder: Path) -> float:
    """How many cores' time a control group may use."""
    names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"
    with contextlib.suppress(ValueError):  # No files, or "max".
        quota, period = map(int, " ".join(x for n in names for x in _lines(folder / n)).split())
        if quota > 0 and period > 0:
            return quota / period
    return math.inf


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text().splitlines()
    except OSError:
        return []


def _number(path: Path, label: str | None = None, default: float = 0) -> float:
    """The number in a file, or the one after `label`."""
    for words in map(str.split, _lines(path)):
        if label is None or words[:1] == [label]:
            with contextlib.suppress(ValueError, IndexError):
                return int(words[label is not None])
    return default
