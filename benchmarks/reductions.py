"""Reductions, softmax and the norms against NumPy and PyTorch, or on a GPU against a copy.

The data is float32, and every result is checked first. Reductions and softmax write into an
existing output on every side. PyTorch's norms cannot, so for those every side allocates, and
PyTorch's `clone` shows what any kernel that reads and writes as much would take.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from nbtune.kernels.reduction import _reference

from benchmarks._harness import (
    Report,
    device_of,
    geometric_mean,
    interleave,
    on_host,
    parser,
    place,
    ratios,
)
from nbtune import kernels

Calls = dict[str, Callable[[], Any]]
Gains = list[dict[str, float]]

REDUCTIONS = ("sum", "max", "argmax")
NORMS = ("layer_norm", "rms_norm")
OPERATIONS = (*REDUCTIONS, "softmax", "log_softmax", *NORMS)

IN_CACHE, OUT_OF_CACHE = (1024, 1024), (8192, 4096)  # 4 MiB and 128 MiB
SHORT_ROWS = [(2048, 384), (65536, 384)]
TINY = (8, 64)
ON_GPU = [(32768, 1024), (8192, 4096), (4096, 16384)]


class Case(NamedTuple):
    operation: str
    shape: tuple[int, int]
    axis: int | None

    def __str__(self) -> str:
        along = {1: "rows", 0: "columns", None: "whole"}[self.axis]
        return f"{self.shape[0]} x {self.shape[1]}, {along}"


def _cases(operation: str, device: str) -> Iterator[Case]:
    axes = (1,) if operation in NORMS else (1, 0, None)
    if device == "cuda":
        yield from (Case(operation, shape, 1) for shape in ON_GPU)
        if operation in REDUCTIONS:
            yield from (Case(operation, OUT_OF_CACHE, axis) for axis in (0, None))
        return
    yield from (Case(operation, shape, axis) for shape in (IN_CACHE, OUT_OF_CACHE) for axis in axes)
    if operation not in REDUCTIONS:
        yield from (Case(operation, shape, 1) for shape in SHORT_ROWS)


def _arguments(case: Case, weight: Any) -> dict[str, Any]:
    if case.operation not in NORMS:
        return {"axis": case.axis}
    return {"weight": weight, "eps": 1e-5} | (
        {"bias": weight} if case.operation == "layer_norm" else {}
    )


def _ours(case: Case, x: Any, weight: Any, out: Any, device: str) -> Callable[[], Any]:
    function = getattr(kernels, case.operation)
    options = _arguments(case, weight) | ({} if case.operation in NORMS else {"out": out})
    return lambda: function(x, **options, device=device)


def _pytorch(case: Case, x: Any, weight: Any, out: Any) -> Callable[[], Any]:
    import torch

    operation, _, axis = case
    if operation == "layer_norm":
        return lambda: torch.layer_norm(x, weight.shape, weight, weight, 1e-5)
    if operation == "rms_norm":
        return lambda: torch.rms_norm(x, weight.shape, weight, 1e-5)
    if axis is None:
        x, axis, out = x.view(-1), 0, out if operation in REDUCTIONS else out.view(-1)
    function = getattr(torch, "amax" if operation == "max" else operation)
    return lambda: function(x, axis, out=out)


def _contenders(report: Report, case: Case) -> Calls:
    device = device_of(report.options)
    x = np.random.default_rng(0).standard_normal(case.shape, np.float32)
    weight = np.linspace(0.5, 1.5, case.shape[1], dtype=np.float32)
    reference = _reference.reference(case.operation, x, **_arguments(case, weight))
    out = np.empty(reference.shape, np.intp if case.operation == "argmax" else np.float32)
    arrays = [place(array, device) for array in (x, weight, out)]
    calls: Calls = {"kernels": _ours(case, *arrays, device)}  # type: ignore[call-arg]
    if device == "cpu" and case.operation in REDUCTIONS:
        calls["NumPy"] = lambda: getattr(x, case.operation)(case.axis, out=out)
    if torch := report.torch(device):
        tensors = [torch.from_numpy(array).to(device) for array in (x, weight, out)]
        calls["PyTorch"] = _pytorch(case, *tensors)

    # The peers add in plain float32, so their long sums are only good to a few digits.
    spread = math.sqrt(x.size / out.size) if case.operation == "sum" else 1

    def is_right(name: str, call: Callable[[], Any]) -> bool:
        tolerance = 1e-5 if name == "kernels" else 2e-2
        least = 0 if case.operation in ("softmax", "max", "argmax") else tolerance * spread
        rtol = 0 if case.operation in ("max", "argmax") else tolerance
        out.fill(-1)
        return np.allclose(on_host(call()).reshape(out.shape), reference, rtol, least)

    calls = report.checked(f"{case.operation} of {case}", calls, is_right)
    if device == "cpu" and torch and case.operation in NORMS:
        calls["copy"] = tensors[0].clone
    elif device == "cuda":
        from numba import cuda

        twin = cuda.device_array_like(arrays[0])
        calls["copy"] = lambda: twin.copy_to_device(arrays[0], cuda.default_stream())
    return calls


def _measure(report: Report, operation: str) -> Gains:
    """Add a row for each case. Returns how many times each peer's rate ours is."""
    options, gains = report.options, []
    cases = [Case(operation, TINY, 1)] if options.tiny else _cases(operation, device_of(options))
    for case in report.mine(cases):
        with report.attempt(f"{operation} of {case}"):
            timings = interleave(_contenders(report, case), options)
            gain, sweeps = ratios(timings), 1 if operation in REDUCTIONS else 2
            if "vs copy" in gain:
                gain["vs copy"] *= sweeps / 2  # A copy reads and writes.
            rate = timings["kernels"].giga_per_second(4 * math.prod(case.shape) * sweeps)
            report.add(operation, case=str(case), **timings, **{"GB/s": rate}, **gain)
            gains.append(gain)
    return gains


def _targets(operation: str, device: str) -> dict[str, float]:
    """The least geometric mean against each peer."""
    if device == "cuda":
        return {"copy": 0.95 if operation == "sum" else 0.9}
    if operation == "layer_norm":
        return {"PyTorch": 1.5}
    return {"NumPy": 2, "PyTorch": 1} if operation in REDUCTIONS else {"PyTorch": 1.3}


def _options() -> argparse.Namespace:
    flags = parser(__doc__)
    flags.add_argument(
        "operations", nargs="*", metavar="OPERATION", help=f"any of {', '.join(OPERATIONS)}"
    )
    options = flags.parse_args()
    if unknown := set(options.operations) - set(OPERATIONS):
        flags.error(f"unknown operations {sorted(unknown)}; choose from {OPERATIONS}")
    return options


def main() -> None:
    options = _options()
    report = Report("Reductions", options)
    for operation in options.operations or OPERATIONS:
        gains = _measure(report, operation)
        for peer, least in _targets(operation, device_of(options)).items():
            report.mean_target(operation, gains, peer, least)
        copied = [gain for gain in gains if {"vs PyTorch", "vs copy"} <= gain.keys()]
        if copied and operation in NORMS:
            limit = geometric_mean(gain["vs PyTorch"] / gain["vs copy"] for gain in copied)
            report.add("The limit", operation=operation, **{"a copy vs PyTorch": limit})
    report.finish()


if __name__ == "__main__":
    main()
