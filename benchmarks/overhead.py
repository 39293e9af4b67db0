"""What the tuner itself costs: a warm call, a lookup on disk, and starting up."""

from __future__ import annotations

import dataclasses
import functools
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numba import njit

import nbtune
from benchmarks._harness import Report, device_of, parser
from nbtune._store.store import Store


def microseconds(calls: Mapping[str, Callable[[], Any]], repeats: int, rounds: int) -> list[float]:
    """The median time of each call, from rounds in which they take turns."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            began = time.perf_counter()
            for _ in range(repeats):
                call()
            samples[name].append((time.perf_counter() - began) * 1e6 / repeats)
    return [statistics.median(times) for times in samples.values()]


def saxpy(a: float, x: Any, y: Any, n: int, ITEMS: int) -> None:
    y[0] = a * x[0]


def saxpy_without_configs(a: float, x: Any, y: Any, n: int) -> None:
    y[0] = a * x[0]


def warm_calls(report: Report, device: str, rounds: int) -> None:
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
    if device == "cuda":
        cases |= _cuda_cases()
    worst = -float("inf")
    for name, (ours, theirs) in cases.items():
        ours(), theirs()
        repeats = 50 if "cuda" in name else 2000
        tuned_us, direct_us = microseconds({"tuned": ours, "direct": theirs}, repeats, 9 * rounds)
        worst = max(worst, added := tuned_us - direct_us)
        report.add("A warm call, us", kernel=name, tuned=tuned_us, direct=direct_us, added=added)
    report.target("us added to a warm call, worst case", worst, at_most=1.5)


def _cuda_cases() -> dict[str, tuple[Any, ...]]:
    from numba import cuda

    warnings.filterwarnings("ignore", ".*under-utilization")
    x, y = cuda.to_device(np.ones(64, "f4")), cuda.to_device(np.ones(64, "f4"))
    configs = nbtune.space(ITEMS=[1, 2], block=[32])
    grid = lambda meta: nbtune.cdiv(meta["n"], meta["block"] * 2)  # noqa: E731
    tuned = nbtune.autotune(configs, ["n"], grid=grid)(cuda.jit(saxpy))
    plain = cuda.jit(saxpy_without_configs)
    return {
        "@cuda.jit, grid=": (lambda: tuned(2.0, x, y, 64), lambda: plain[1, 32](2.0, x, y, 64)),
        "@cuda.jit, [grid]": (lambda: tuned[1](2.0, x, y, 64), lambda: plain[1, 32](2.0, x, y, 64)),
    }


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
        warm_calls(report, device_of(options), options.samples)
        lookups(report, Path(folder), options.samples)
        start_up(report, options.samples)
    report.finish()


if __name__ == "__main__":
    main()
