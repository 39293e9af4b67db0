"""Reductions, softmax and the norms against NumPy and PyTorch, or on a GPU against a copy.

The data is float32, and every result is checked first. Reductions and softmax write into an
existing output on every side. PyTorch's norms cannot, so for those every side allocates.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from nbtune.kernels.reduction import _reference

from benchmarks._harness import Report, device_of, geometric_mean, interleave, parser, threads
from nbtune import kernels

Calls = dict[str, Callable[[], Any]]
Gains = list[dict[str, float]]

REDUCTIONS = ("sum", "max", "argmax")
NORMS = ("layer_norm", "rms_norm")
OPERATIONS = (*REDUCTIONS, "softmax", "log_softmax", *NORMS)

IN_CACHE, OUT_OF_CACHE = (1024, 1024), (8192, 4096)  # 4 MiB and 128 MiB
SHORT_ROWS = [(2048, 384), (65536, 384)]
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


def _host(result: Any) -> np.ndarray:
    if hasattr(result, "copy_to_host"):
        return result.copy_to_host()
    return result.cpu().numpy() if hasattr(result, "cpu") else result


def _contenders(case: Case, data: np.ndarray, device: str) -> Calls:
    import torch

    x = data[: math.prod(case.shape)].reshape(case.shape)
    weight = np.linspace(0.5, 1.5, case.shape[1], dtype=np.float32)
    reference = _reference.reference(case.operation, x, **_arguments(case, weight))
    out = np.empty(reference.shape, np.intp if case.operation == "argmax" else np.float32)
    arrays: list[Any] = [x, weight, out]
    if device == "cuda":
        from numba import cuda

        arrays = [cuda.to_device(array) for array in arrays]
    calls: Calls = {"kernels": _ours(case, *arrays, device)}  # type: ignore[call-arg]
    if device == "cpu" and case.operation in REDUCTIONS:
        calls["NumPy"] = lambda: getattr(x, case.operation)(case.axis, out=out)
    if device == "cpu" or torch.cuda.is_available():
        tensors = [torch.from_numpy(array).to(device) for array in (x, weight, out)]
        calls["PyTorch"] = _pytorch(case, *tensors)

    # The peers add in plain float32, so their long sums are only good to a few digits.
    spread = math.sqrt(x.size / out.size) if case.operation == "sum" else 1
    for name, call in calls.items():
        tolerance = 1e-5 if name == "kernels" else 2e-2
        least = 0 if case.operation in ("softmax", "max", "argmax") else tolerance * spread
        rtol = 0 if case.operation in ("max", "argmax") else tolerance
        out.fill(-1)
        if not np.allclose(_host(call()).reshape(out.shape), reference, rtol, least):
            raise SystemExit(f"{name} is wrong for {case.operation} of {case}")
    if device == "cuda":
        twin = cuda.device_array_like(arrays[0])
        calls["copy"] = lambda: twin.copy_to_device(arrays[0], cuda.default_stream())
    return calls


def _measure(report: Report, operation: str, data: np.ndarray) -> Gains:
    """Add a row for each case. Returns how many times each peer's rate ours is."""
    device, gains = device_of(report.options), []
    for case in _cases(operation, device):
        timings = interleave(_contenders(case, data, device), report.options)
        ours, sweeps = timings["kernels"], 1 if operation in REDUCTIONS else 2
        gain = {name: timing / ours for name, timing in timings.items() if name != "kernels"}
        if "copy" in gain:
            gain["copy"] *= sweeps / 2  # A copy reads and writes.
        rate = ours.giga_per_second(4 * math.prod(case.shape) * sweeps)
        ratios = {f"vs {name}": ratio for name, ratio in gain.items()}
        report.add(operation, case=str(case), **timings, **{"GB/s": rate}, **ratios)
        gains.append(gain)
    return gains


def _targets(operation: str, device: str) -> dict[str, float]:
    """The least geometric mean against each peer."""
    if device == "cuda":
        return {"copy": 0.95 if operation == "sum" else 0.9}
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
    import torch

    torch.set_num_threads(threads())
    options = _options()
    report, device = Report("Reductions", options), device_of(options)
    operations = options.operations or OPERATIONS
    size = max(math.prod(case.shape) for name in operations for case in _cases(name, device))
    data = np.random.default_rng(0).standard_normal(size, np.float32)
    for operation in operations:
        gains = _measure(report, operation, data)
        for peer, least in _targets(operation, device).items():
            mean = geometric_mean(gain[peer] for gain in gains)
            report.target(f"{operation} against {peer}", mean, at_least=least)
    report.finish()


if __name__ == "__main__":
    main()
