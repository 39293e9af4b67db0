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
    device_of,
    interleave,
    on_host,
    parser,
    place,
    ratios,
    threads,
)
from nbtune import kernels

Array = Any
Calls = dict[str, Callable[[], Any]]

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


def _contenders(report: Report, case: Case, arrays: list[np.ndarray]) -> Calls:
    device = device_of(report.options)
    torch, fused = report.torch(device), kernels.fuse(partial(case.function, np))
    tensors = [torch.from_numpy(array).to(device) for array in arrays] if torch else []
    operands = tensors if torch and device == "cuda" else [place(a, device) for a in arrays]
    calls: Calls = {"kernels": partial(fused, *operands, device=device)}
    if torch and not report.options.tiny:
        with report.attempt("torch.compile", optional=True):
            compiled = torch.compile(case.function, dynamic=False)
            calls["torch.compile"] = partial(compiled, torch, *tensors)
    if device == "cpu":
        with report.attempt("numexpr", optional=True):
            import numexpr

            numexpr.set_num_threads(threads())
            calls["numexpr"] = partial(case.in_numexpr, *arrays)
        calls["NumPy"] = partial(case.function, np, *arrays)
    elif torch:
        calls["PyTorch"] = partial(case.function, torch, *tensors)
    expected = case.function(np, *(array.astype(np.float64) for array in arrays))

    def is_right(name: str, call: Callable[[], Any]) -> bool:
        result = on_host(call())
        error = np.abs(result - expected).max() / np.abs(expected).max()
        return result.dtype == np.float32 and error < 1e-5

    return report.checked(case.name, calls, is_right)


def main() -> None:
    options = parser(__doc__).parse_args()
    report = Report("Fusion", options)
    on_cpu, random = device_of(options) == "cpu", np.random.default_rng(0)
    shape, cases = ((8, 64), CASES[:1]) if options.tiny else (SHAPE, CASES)
    gains: list[dict[str, float]] = []
    for case in report.mine(cases):
        with report.attempt(case.name):
            arrays = [random.standard_normal(shape[-rank:], np.float32) for rank in case.ranks]
            timings = interleave(_contenders(report, case, arrays), options)
            gains.append(gain := ratios(timings))
            report.add(f"float32, {shape[0]} x {shape[1]}", function=case.name, **timings, **gain)
            if case.has_target and on_cpu and "vs NumPy" in gain:
                report.target(f"{case.name}: speed against NumPy", gain["vs NumPy"], at_least=4)
    for peer in ("torch.compile", "numexpr") if on_cpu else ():
        report.mean_target("geometric mean: speed", gains, peer, at_least=1)
    report.finish()


if __name__ == "__main__":
    main()
