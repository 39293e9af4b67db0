"""What the host spends: on a warm call, a lookup on disk, and starting up."""

from __future__ import annotations

import dataclasses
import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

import nbtune
from benchmarks._calls import microseconds, on_a_gpu, on_the_cpu
from benchmarks._harness import Report, device_of, parser
from nbtune._store.store import Store


def saxpy(a: float, x: Any, y: Any, n: int, ITEMS: int) -> None:
    y[0] = a * x[0]


def saxpy_without_configs(a: float, x: Any, y: Any, n: int) -> None:
    y[0] = a * x[0]


def warm_calls(report: Report, rounds: int) -> None:
    x, y = np.ones(64, "f4"), np.ones(64, "f4")
    configs, direct = nbtune.space(ITEMS=[1, 2]), njit(saxpy_without_configs)
    cases: dict[str, tuple[Any, ...]] = {}
    ways: dict[str, dict[str, Any]] = {
        "key=['n']": {"key": ["n"]},
        "key=[bucket('x')]": {"key": [nbtune.bucket("x")]},
        "key=['n'], when=": {"key": ["n"], "when": lambda meta: meta["n"] % meta["ITEMS"] == 0},
    }
    for name, options in ways.items():
        tuned = nbtune.autotune(configs, **options)(njit(saxpy))
        cases[f"@njit, {name}"] = (
            functools.partial(tuned, 2.0, x, y, 64),
            functools.partial(direct, 2.0, x, y, 64),
        )
    launcher = nbtune.autotune(configs, ["n"])(lambda a, x, y, n, ITEMS: None)
    plain = functools.partial(lambda a, x, y, n, ITEMS: None, 2.0, x, y, 64, ITEMS=1)
    cases["launcher"] = functools.partial(launcher, 2.0, x, y, 64), plain
    worst = -float("inf")
    for name, (ours, theirs) in cases.items():
        ours(), theirs()
        tuned_us, direct_us = microseconds({"tuned": ours, "direct": theirs}, 2000, 9 * rounds)
        worst = max(worst, added := tuned_us - direct_us)
        report.add("A warm call, us", kernel=name, tuned=tuned_us, direct=direct_us, added=added)
    report.target("us added to a warm call, worst case", worst, at_most=1.5)
    (bare := functools.partial(nbtune.autotune(direct), 2.0, x, y, 64))()
    calls = {"tuned": bare, "direct": functools.partial(direct, 2.0, x, y, 64)}
    tuned_us, direct_us = microseconds(calls, 2000, 9 * rounds)
    row = {"tuned": tuned_us, "direct": direct_us, "added": tuned_us - direct_us}
    report.add("A warm call, us", kernel="@njit, no configs", **row)


def lookups(report: Report, root: Path, rounds: int) -> None:
    [record, *_] = Store(nbtune.current_settings().cache_dir).records()
    calls = {}
    for count in (100, 100_000):
        store = Store(root / str(count))
        addresses = [record.address._replace(key={"n": n}) for n in range(count)]
        store.put(*(dataclasses.replace(record, address=address) for address in addresses))
        assert store.get(addresses[-1]) is not None
        calls[f"{count:,} keys"] = functools.partial(_look_up, store, addresses)
    few, many = microseconds(calls, 50, 3 * rounds)
    report.add("A lookup on disk, us", **dict(zip(calls, (few, many), strict=True)))
    report.target("lookup among 100,000 keys over one among 100", many / few, at_most=2)


def _look_up(store: Store, addresses: list[Any]) -> None:
    store.get(random.choice(addresses))


def start_up(report: Report, rounds: int) -> None:
    def python(*arguments: str) -> str:
        command = [sys.executable, *arguments]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    timed = "import time; t = time.perf_counter(); import nbtune; print(time.perf_counter() - t)"
    import_ms = 1e3 * statistics.median(float(python("-c", timed)) for _ in range(rounds))
    [list_us] = microseconds({"list": lambda: python("-m", "nbtune", "list")}, 1, rounds)
    report.target("ms to import nbtune", import_ms, at_most=50)
    report.target("ms for `nbtune list`, Python's start included", list_us / 1e3, at_most=200)


def main() -> None:
    options = parser(__doc__).parse_args()
    report = Report("The tuner's own cost", options)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NBTUNE_CACHE_DIR"] = folder
        if device_of(options) == "cuda":
            on_a_gpu(report, options.samples)
        warm_calls(report, options.samples)
        if device_of(options) == "cpu":
            on_the_cpu(report, options.samples)
        lookups(report, Path(folder), options.samples)
        start_up(report, options.samples)
    report.finish()


if __name__ == "__main__":
    main()
