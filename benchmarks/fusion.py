"""Fused NumPy code against the same code in NumPy, torch.compile and numexpr.

The arrays are larger than the caches, and every contender allocates its result.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from benchmarks._harness import (
    Report,
    Timing,
    device_of,
    geometric_mean,
    interleave,
    parser,
    threads,
)
from nbtune import kernels

Array = Any

SHAPE = (8192, 2048)  # 64 MiB of float32
EPS = 1e-5
ROOT = math.sqrt(2 / math.pi)


# Each function takes its library as `xp`: PyTorch accepts NumPy's names for these.
def gelu(xp: Any, x: Array) -> Array:
    return 0.5 * x * (1 + xp.tanh(ROOT * (x + 0.044715 * x * x * x)))


def softmax(xp: Any, x: Array) -> Array:
    weights = xp.exp(x - xp.amax(x, axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def layer_norm(xp: Any, x: Array, weight: Array, bias: Array) -> Array:
    centred = x - x.mean(axis=-1, keepdims=True)
    variance = (centred * centred).mean(axis=-1, keepdims=True)
    return centred / xp.sqrt(variance + EPS) * weight + bias


def swiglu(xp: Any, gate: Array, up: Array) -> Array:
    return gate / (1 + xp.exp(-gate)) * up


def distances(xp: Any, x: Array, y: Array) -> Array:
    return xp.sqrt(((x - y) ** 2).sum(axis=-1))


# numexpr reduces on one thread, several times slower than NumPy, so NumPy reduces for it. Its
# constants are passed as float32, because a literal would widen everything to float64.
def _evaluate(expression: str, **values: Any) -> Array:
    import numexpr

    narrow = {name: np.float32(x) if type(x) is float else x for name, x in values.items()}
    return numexpr.evaluate(expression, narrow)


def _numexpr_gelu(x: Array) -> Array:
    return _evaluate("h * x * (1 + tanh(r * (x + c * x * x * x)))", x=x, h=0.5, r=ROOT, c=0.044715)


def _numexpr_softmax(x: Array) -> Array:
    weights = _evaluate("exp(x - top)", x=x, top=x.max(axis=-1, keepdims=True))
    return _evaluate("w / total", w=weights, total=weights.sum(axis=-1, keepdims=True))


def _numexpr_layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    mean = x.mean(axis=-1, keepdims=True)
    spread = np.sqrt(_evaluate("(x - m) ** 2", x=x, m=mean).mean(axis=-1, keepdims=True) + EPS)
    return _evaluate("(x - m) / s * w + b", x=x, m=mean, s=spread, w=weight, b=bias)


class Case(NamedTuple):
    name: str
    function: Callable[..., Array]
    in_numexpr: Callable[..., Array]
    ranks: tuple[int, ...]
    has_target: bool = False


CASES = (
    Case("GELU", gelu, _numexpr_gelu, (2,), True),
    Case("softmax", softmax, _numexpr_softmax, (2,), True),
    Case("layer norm", layer_norm, _numexpr_layer_norm, (2, 1, 1), True),
    Case("SwiGLU", swiglu, lambda g, u: _evaluate("g / (1 + exp(-g)) * u", g=g, u=u), (2, 2)),
    Case(
        "row distances",
        distances,
        lambda x, y: np.sqrt(_evaluate("(x - y) ** 2", x=x, y=y).sum(axis=-1)),
        (2, 2),
    ),
)


def _contenders(case: Case, arrays: list[np.ndarray], device: str) -> dict[str, Callable[[], Any]]:
    import torch

    fused = kernels.fuse(partial(case.function, np))
    eager = partial(case.function, torch)
    compiled = torch.compile(case.function, dynamic=False)
    tensors = [torch.from_numpy(array).to(device) for array in arrays]
    calls: dict[str, Callable[[], Any]] = {
        "kernels": partial(fused, *(arrays if device == "cpu" else tensors), device=device),
        "torch.compile": partial(compiled, torch, *tensors),
    }
    if device == "cuda":
        return calls | {"PyTorch": partial(eager, *tensors)}
    return calls | {
        "numexpr": partial(case.in_numexpr, *arrays),
        "NumPy": partial(case.function, np, *arrays),
    }


def _check(case: Case, arrays: list[np.ndarray], calls: dict[str, Callable[[], Any]]) -> None:
    expected = case.function(np, *(array.astype(np.float64) for array in arrays))
    for name, call in calls.items():
        result = call()
        result = result if isinstance(result, np.ndarray) else result.cpu().numpy()
        error = np.abs(result - expected).max() / np.abs(expected).max()
        if result.dtype != np.float32 or not error < 1e-5:
            raise SystemExit(f"{case.name}: {name} gives {result.dtype}, off by {error:.1e}")


def main() -> None:
    import numexpr
    import torch

    options = parser(__doc__).parse_args()
    device, report = device_of(options), Report("Fusion", options)
    torch.set_num_threads(threads())
    numexpr.set_num_threads(threads())
    random = np.random.default_rng(0)
    results: dict[str, dict[str, Timing]] = {}
    for case in CASES:
        arrays = [random.standard_normal(SHAPE[-rank:], np.float32) for rank in case.ranks]
        calls = _contenders(case, arrays, device)
        _check(case, arrays, calls)
        results[case.name] = timings = interleave(calls, options)
        ours = timings["kernels"]
        ratios = {
            f"against {n}": timing / ours for n, timing in timings.items() if timing is not ours
        }
        report.add(f"float32, {SHAPE[0]} x {SHAPE[1]}", function=case.name, **timings, **ratios)
        if case.has_target and device == "cpu":
            report.target(f"{case.name}: speed against NumPy", ratios["against NumPy"], at_least=4)
    for peer in ("torch.compile", "numexpr") if device == "cpu" else ():
        mean = geometric_mean(each[peer] / each["kernels"] for each in results.values())
        report.target(f"geometric mean: speed against {peer}", mean, at_least=1)
    report.finish()


if __name__ == "__main__":
    main()
