"""Plain Numba kernels with and without a bare `@autotune`, and what the first call costs.

On a GPU it compares times. Under the stand-in, whose clock is made up, it counts instructions.
"""

from __future__ import annotations

import argparse
import functools
import importlib
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

import nbtune
from benchmarks._harness import (
    Report,
    Wrong,
    device_of,
    geometric_mean,
    interleave,
    on_host,
    parser,
    place,
)
from benchmarks.porting.cases import PortingCase, cases

SIDES = {"cpu": 512, "cuda": 2048, "stand-in": 48}
TINY_SIDE, TINY_CASES = 40, ("filter_1d", "jacobi")
LEAST_GAINS = {"cpu": 8, "stand-in": 4}  # In the geometric mean, where there is a short loop.


def _standin() -> Any:
    """The stand-in GPU's module, if this process runs on it."""
    try:
        from tests import standin
    except ImportError:
        return None
    return standin if standin.is_active() else None


def _first_call(
    kernel: Any, case: PortingCase, device: str, uses_forall: bool
) -> tuple[Callable[[], object], Any, float]:
    """Returns what repeats the call, the first call's result, and the seconds that it took."""
    arguments = [
        place(a.copy(), device) if isinstance(a, np.ndarray) else a for a in case.arguments
    ]
    if device == "cuda":
        if case.name == "monte_carlo":
            from numba.cuda.random import create_xoroshiro128p_states

            arguments.insert(0, create_xoroshiro128p_states(case.points[0], seed=1))
        kernel = kernel.forall(case.points) if uses_forall else kernel[case.grid, case.block]
    call, began = functools.partial(kernel, *arguments), time.perf_counter()
    call()
    return call, on_host(arguments[-1]).copy(), time.perf_counter() - began


def _instructions(call: Callable[[], object]) -> int:
    with _standin().counters() as counters:
        call()
    return int(counters.instructions)


def _compare(case: PortingCase, device: str, options: argparse.Namespace) -> dict[str, Any]:
    plain = getattr(importlib.import_module(f"{__package__}.on_{device}"), case.name)
    tuned = nbtune.autotune(plain)
    before, expected, plain_s = _first_call(plain, case, device, uses_forall=False)
    after, got, tuned_s = _first_call(tuned, case, device, not case.needs_its_block)
    if not expected.any() or got.tobytes() != expected.tobytes():
        raise Wrong("the tuned kernel does not give the plain one's bits")
    calls, costs = {"plain": before, "tuned": after}, dict[str, Any]()
    if device == "cuda" and _standin():
        costs |= {name: _instructions(call) for name, call in calls.items()}
    else:
        costs |= interleave(calls, options)
    return {
        "kernel": case.name,
        "short loop": "yes" if case.has_short_loop else "no",
        **costs,
        "gain": costs["plain"] / costs["tuned"],
        "winner": " ".join(f"{k}={v}" for k, v in (tuned.best_config or {}).items()),
        "first call, plain (s)": plain_s,
        "tuned (s)": tuned_s,
    }


def main() -> None:
    options = parser(__doc__).parse_args()
    report, device = Report("One line on plain kernels", options), device_of(options)
    machine = "stand-in" if device == "cuda" and _standin() else device
    chosen = cases(TINY_SIDE if options.tiny else SIDES[machine])
    chosen = [case for case in chosen if case.name in TINY_CASES or not options.tiny]
    table = "PTX instructions executed" if machine == "stand-in" else "time"
    gains: dict[bool, list[float]] = {True: [], False: []}
    warnings.filterwarnings("ignore", ".*under-utilization")
    with tempfile.TemporaryDirectory() as empty, nbtune.settings(cache_dir=empty, mode="tune"):
        for case in report.mine(chosen):
            with report.attempt(case.name):
                report.add(table, **(row := _compare(case, device, options)))
                gains[case.has_short_loop].append(row["gain"])
    if gains[True]:
        mean = geometric_mean(gains[True])
        report.target("gain with a short loop", mean, at_least=LEAST_GAINS.get(machine, 1))
        report.target("least gain", min(*gains[True], *gains[False], mean), at_least=1 / 1.02)
    report.finish()


if __name__ == "__main__":
    main()
