"""`kernels.matmul` against NumPy and PyTorch on the CPU, or against cuBLAS and Triton on a GPU.

Every contender writes into an existing output, with the same threads, after its result is checked.
"""

from __future__ import annotations

import argparse
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from nbtune.kernels.gemm import _reference

from benchmarks._harness import (
    Report,
    device_of,
    interleave,
    on_host,
    parser,
    place,
    ratios,
    threads,
)
from nbtune import kernels

Calls = dict[str, Callable[[], Any]]


class Shape(NamedTuple):
    m: int
    k: int
    n: int
    batch: tuple[int, ...] = ()
    transposed: bool = False  # B is stored as (n, k), like a linear layer's weights or the keys

    def __str__(self) -> str:
        batch = "".join(f"{size} of " for size in self.batch)
        return f"{batch}{self.m} x {self.k} x {self.n}{' (B.T)' * self.transposed}"

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.batch) * self.m * self.k * self.n


_WEIGHTS = [(768, 3072), (4096, 4096)]
# MobileNetV2's 1 x 1 layers at batch 1, as (pixels, input channels, output channels).
_POINTWISE = [(12544, 32, 16), (12544, 16, 96), (3136, 144, 24), (784, 32, 192), (196, 384, 64)]
_POINTWISE += [(196, 96, 576), (49, 960, 160), (49, 320, 1280)]
GROUPS = {
    "squares": [Shape(size, size, size) for size in (64, 128, 256, 512, 1024, 2048, 4096)],
    "transformer": [Shape(m, k, n) for k, n in _WEIGHTS for m in (1, 16, 128, 2048)],
    "mobilenet": [Shape(*layer) for layer in _POINTWISE],
    "attention": [
        shape
        for length in (128, 512)
        for shape in (Shape(length, 64, length, (12,), True), Shape(length, length, 64, (12,)))
    ],
    "odd": [
        Shape(127, 129, 1000),
        Shape(1000, 1000, 1000),
        Shape(512, 128, 7),
        Shape(7, 1000, 129),
    ],
}
FUSED = [Shape(m, 768, 3072) for m in (16, 128, 2048)] + GROUPS["mobilenet"][1::2]
# These do not count towards the means.
DEEP = [Shape(1, 1 << 22, 1), Shape(16, 65536, 16), Shape(64, 100_000, 64)]
LARGE = [Shape(size, size, size) for size in (2048, 4096, 8192)]  # for tensor cores
TINY = Shape(16, 32, 24, transposed=True)
BETTER = "the better peer for each shape"
PARTS = (*GROUPS, "fused", "deep", "large", "start", "code")


def _operands(shape: Shape, dtype: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    def normal(*sizes: int) -> np.ndarray:
        return generator.standard_normal(sizes, np.float32).astype(dtype)

    generator = np.random.default_rng(0)
    m, k, n, batch, transposed = shape
    b = normal(*batch, n, k).swapaxes(-1, -2) if transposed else normal(*batch, k, n)
    return normal(*batch, m, k), b, normal(n)


def _contenders(report: Report, shape: Shape, dtype: str, fused: bool) -> Calls:
    device = device_of(report.options)
    a, b, bias = _operands(shape, dtype)
    out = np.empty((*shape.batch, shape.m, shape.n), dtype)
    if torch := report.torch(device):
        x, y, z, result = (torch.from_numpy(each).to(device) for each in (a, b, bias, out))
    if torch and device == "cuda":
        left, right, added, target = x, y, z, result
    else:
        left, added, target = (place(each, device) for each in (a, bias, out))
        right = _place_transposed(b, device) if shape.transposed else place(b, device)
    options: dict[str, Any] = {"bias": added, "activation": "relu"} if fused else {}
    calls: Calls = {
        "kernels": lambda: kernels.matmul(left, right, out=target, device=device, **options)
    }

    def with_numpy() -> np.ndarray:
        np.matmul(a, b, out=out)
        return np.maximum(np.add(out, bias, out=out), 0, out=out) if fused else out

    def with_torch() -> Any:
        return torch.addmm(z, x, y, out=result).relu_() if fused else torch.matmul(x, y, out=result)

    if device == "cpu":
        calls["NumPy"] = with_numpy
    if torch:
        calls["PyTorch" if device == "cpu" else "cuBLAS"] = with_torch
    if "cuBLAS" in calls and dtype == "float16" and not fused and not shape.batch:
        with report.attempt("Triton", optional=True):
            from benchmarks._triton_matmul import matmul

            calls["Triton"] = lambda: matmul(x, y, result)

    # Rows from every part of the result are checked: all of them would take longer than the timing.
    rows = np.unique(np.linspace(0, shape.m - 1, 40).astype(int))
    epilogue: dict[str, Any] = {"bias": bias, "activation": "relu"} if fused else {}
    reference = _reference.matmul(a[..., rows, :], b, **epilogue)
    tolerance = (64 if dtype == "float32" else 8) * np.finfo(dtype).eps * math.sqrt(shape.k)
    # A peer may add all k terms in one chain, whose error grows as k does.
    tolerance = max(tolerance, 4 * np.finfo(np.promote_types(dtype, "f4")).eps * shape.k)

    def is_right(name: str, call: Callable[[], Any]) -> bool:
        if hasattr(target, "copy_to_device"):
            target.copy_to_device(np.full_like(out, math.nan))
        else:
            target[...] = math.nan
        call()
        found = on_host(target)
        return not np.isnan(found).any() and abs(found[..., rows, :] - reference).max() <= tolerance

    return report.checked(f"{shape} in {dtype}", calls, is_right)


def _place_transposed(b: np.ndarray, device: str) -> Any:
    """Numba copies only dense arrays to the GPU, and its `transpose` would move the data."""
    if device == "cpu":
        return b
    from numba import cuda

    dense = cuda.to_device(b.swapaxes(-1, -2))
    interface = dense.__cuda_array_interface__ | {"shape": b.shape, "strides": b.strides}
    return cuda.from_cuda_array_interface(interface, owner=dense)


def _measure(
    report: Report, table: str, shapes: list[Shape], dtype: str, fused: bool = False
) -> Iterator[dict[str, float]]:
    """Adds a row for each shape, and yields how many times faster than each peer we are."""
    for shape in report.mine([TINY] if report.options.tiny else shapes):
        with report.attempt(f"{shape} in {dtype}"):
            timings = interleave(_contenders(report, shape, dtype, fused), report.options)
            gains = ratios(timings)
            rates = {f"{n} GFLOP/s": t.giga_per_second(shape.flops) for n, t in timings.items()}
            row = {"m x k x n": str(shape), **timings, **rates, **gains}
            report.add(f"{table}, {dtype}", **row)
            yield gains | ({f"vs {BETTER}": min(gains.values())} if gains else {})


def _speed(report: Report, parts: list[str]) -> None:
    on_cpu = device_of(report.options) == "cpu"
    for dtype in ["float32"] if on_cpu else ["float32", "float16"]:
        groups = [name for name in GROUPS if name in parts]
        gains = [gain for name in groups for gain in _measure(report, name, GROUPS[name], dtype)]
        if on_cpu:
            report.mean_target(dtype, gains, "NumPy", 1.1)
            report.mean_target(dtype, gains, BETTER, 1.25)
            if against := [gain[f"vs {BETTER}"] for gain in gains if gain]:
                report.target(f"the worst shape, against {BETTER}", min(against), at_least=0.9)
        elif dtype == "float32":
            report.mean_target(dtype, gains, "cuBLAS", 0.95)
        else:
            report.mean_target(f"{dtype} (a target before Hopper)", gains, "Triton", 1)
        if "deep" in parts:
            list(_measure(report, "deep", DEEP, dtype))
        if "fused" in parts:
            gains = list(_measure(report, "bias and ReLU", FUSED, dtype, fused=True))
            report.mean_target(f"{dtype} with bias and ReLU", gains, BETTER, 1)
    if "large" in parts and not on_cpu:
        gains = list(_measure(report, "large", LARGE, "float16"))
        report.mean_target("large float16", gains, "cuBLAS", 0.95)
        gains = list(_measure(report, "large with bias and ReLU", LARGE, "float16", fused=True))
        report.mean_target("large float16 with bias and ReLU", gains, "cuBLAS", 1)
        list(_measure(report, "large", LARGE[:2], "float64"))


_FIRST_CALL = """
import sys, numpy as np
from nbtune import kernels
a, b = np.ones(({m}, {k}), "f4"), np.ones(({k}, {n}), "f4")
assert kernels.matmul(a, b, device=sys.argv[1])[-1, -1] == {k}
"""


def _start(report: Report) -> None:
    """Whole processes, from before `import` to after the first result."""
    for shape in Shape(128, 768, 3072), Shape(4096, 4096, 4096):
        script = _FIRST_CALL.format(**shape._asdict())
        command = [sys.executable, "-c", script, device_of(report.options)]
        with tempfile.TemporaryDirectory() as cache:
            for name, most in ("empty cache", 15), ("second process", 2):
                start = time.perf_counter()
                subprocess.run(command, env={**os.environ, "NBTUNE_CACHE_DIR": cache}, check=True)
                seconds = time.perf_counter() - start
                report.target(f"seconds to the first {shape}, {name}", seconds, at_most=most)


def _options() -> argparse.Namespace:
    flags = parser(__doc__, samples=5)
    flags.add_argument(
        "parts",
        nargs="*",
        metavar="PART",
        help=f"any of {', '.join(PARTS)} (default: all); code needs no GPU",
    )
    options = flags.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        flags.error(f"unknown parts {sorted(unknown)}; choose from {PARTS}")
    return options


def main() -> None:
    options = _options()
    parts, report = options.parts or list(PARTS), Report("Matmul", options)
    if set(parts) - {"start", "code"}:
        with report.attempt("the same threads for NumPy", optional=True):
            from threadpoolctl import threadpool_limits

            threadpool_limits(threads(), "blas")
        _speed(report, parts)
    if "start" in parts:
        with report.attempt("start"):
            _start(report)
    if "code" in parts:
        with report.attempt("code", optional=True):  # It needs the tests' packages.
            from benchmarks._matmul_code import add_to

            add_to(report)
    report.finish()


if __name__ == "__main__":
    main()
