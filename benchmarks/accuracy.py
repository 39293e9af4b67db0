"""One result from every family of kernels, against NumPy in float64.

Each call races, so every config that contends for it is compared with the others too.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from nbtune.kernels.conv._reference import depthwise, depthwise_backward
from nbtune.kernels.reduction._reference import reference
from numba import njit

import nbtune
from benchmarks import fusion
from benchmarks._harness import Report, Wrong, device_of, parser
from nbtune import kernels

Shapes = list[tuple[int, ...]]

# As a share of the largest value. The 16-bit formats round each result once.
TOLERANCES = {"float32": 2e-5, "tf32": 2e-3, "float16": 1e-3, "bfloat16": 8e-3, "float64": 1e-13}


class Family(NamedTuple):
    name: str
    ours: Callable[..., Any]
    exact: Callable[..., Any]
    shapes: Shapes
    tiny: Shapes
    precision: str = "float32"


def _saxpy_on_cpu(x: Any, y: Any, out: Any, ITEMS: int) -> None:
    for first in range(0, x.size, ITEMS):
        for i in range(first, min(first + ITEMS, x.size)):
            out[i] = 2 * x[i] + y[i]


def _decorated(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    out = np.full_like(x, np.nan)
    if nbtune.current_settings().device == "cpu":
        nbtune.autotune(nbtune.space(ITEMS=[1, 4]), ["x"])(njit(_saxpy_on_cpu))(x, y, out)
        return out
    from numba import cuda

    @nbtune.autotune(nbtune.space(ITEMS=[1, 4], block=[128]), ["x"])
    @cuda.jit
    def saxpy(x: Any, y: Any, out: Any, ITEMS: int) -> None:
        first = cuda.grid(1) * ITEMS
        for i in range(first, min(first + ITEMS, x.size)):
            out[i] = 2 * x[i] + y[i]

    saxpy.forall(x.size)(cuda.to_device(x), cuda.to_device(y), result := cuda.to_device(out))
    return result.copy_to_host()


def _convolution(name: str, shapes: Shapes, tiny: Shapes, precision: str, **options: Any) -> Family:
    functions: Any = kernels.depthwise1d, kernels.depthwise, kernels.depthwise3d
    ours, exact = (partial(each, **options) for each in (functions[len(shapes[0]) - 3], depthwise))
    return Family(f"depthwise, {name}", ours, exact, shapes, tiny, precision)


def _gradient(name: str, shapes: Shapes, tiny: Shapes, **options: Any) -> Family:
    """dx or dw, for a result of x's shape."""

    def one(function: Callable[..., Any], *arrays: Any) -> Any:
        return function(*arrays, padding="same", **options)[name == "dw"]

    ours, exact = (partial(one, each) for each in (kernels.depthwise_backward, depthwise_backward))
    title = f"depthwise, {name} in {options['layout']}"
    return Family(title, ours, exact, [shapes[0], *shapes], [tiny[0], *tiny])


def _product(name: str, m: int, k: int, n: int, precision: str = "float32") -> Family:
    ours = partial(kernels.matmul, precision="tf32" if precision == "tf32" else "ieee")
    tiny: Shapes = [(min(m, 16), 32), (32, 16)]
    return Family(f"matmul, {name}", ours, np.matmul, [(m, k), (k, n)], tiny, precision)


def _linear(name: str, m: int, k: int, n: int) -> Family:
    """`x @ w.T` in TF32: Hopper's instructions need both dense along k."""

    def ours(x: np.ndarray, w: np.ndarray) -> Any:
        return kernels.matmul(x, w.T, precision="tf32")

    shapes: tuple[Shapes, Shapes] = [(m, k), (n, k)], [(16, 32), (16, 32)]
    return Family(f"matmul, {name}", ours, lambda x, w: x @ w.T, *shapes, "tf32")


def _rows(operation: str, name: str, shape: tuple[int, int], **options: Any) -> Family:
    ours = partial(getattr(kernels, operation), **options)
    exact = partial(reference, operation, **options)
    return Family(f"{operation}, {name}", ours, exact, [shape], [(6, 40)])


def _fused(name: str, function: Callable[..., Any], shapes: Shapes, tiny: Shapes) -> Family:
    return Family(f"fused, {name}", kernels.fuse(function), function, shapes, tiny)


def _layer(x: Any, w: Any, bias: Any) -> Any:
    return fusion.softmax(np, np.maximum(x @ w + bias, 0) / 16)


_NHWC: tuple[Shapes, Shapes] = [(2, 57, 55, 96), (3, 3, 96)], [(1, 5, 6, 8), (3, 3, 8)]
_NCHW: tuple[Shapes, Shapes] = [(2, 48, 57, 55), (48, 1, 5, 5)], [(1, 2, 6, 8), (2, 1, 3, 3)]
_LARGE: tuple[Shapes, Shapes] = [(2, 32, 56, 56), (32, 1, 13, 13)], [(1, 2, 6, 8), (2, 1, 5, 5)]
_NCL: tuple[Shapes, Shapes] = [(3, 96, 1000), (96, 1, 4)], [(1, 2, 8), (2, 1, 4)]
_NDHWC: tuple[Shapes, Shapes] = [(1, 9, 20, 21, 32), (3, 3, 3, 32)], [(1, 3, 4, 5, 4), (2, 2, 2, 4)]
FAMILIES = (
    Family("@autotune", _decorated, lambda x, y: 2 * x + y, [(1_000_003,)] * 2, [(99,)] * 2),
    _convolution("NHWC", *_NHWC, "float32", padding=1, layout="NHWC"),
    _product("tiles", 515, 384, 260),
    _rows("sum", "rows", (2048, 1003), axis=1),
    _fused("elementwise", partial(fusion.gelu, np), [(1001, 515)], [(6, 40)]),
    _convolution("NCHW, stride 2", *_NCHW, "float32", padding=2, stride=2),
    _product("tensor cores", 512, 384, 264, "float16"),
    _rows("softmax", "rows", (512, 4099), axis=1),
    _convolution("large filters", *_LARGE, "float16", padding=6),
    _product("tensor cores", 512, 384, 264, "bfloat16"),
    _product("tensor cores", 512, 384, 264, "tf32"),
    _linear("a linear layer", 512, 384, 264),
    _product("tensor cores", 512, 384, 264, "float64"),
    _product("matrix by vector", 1, 4096, 1003),
    _product("split k", 32, 65536, 24),
    _rows("var", "columns", (4099, 515), axis=0),
    _rows("sum", "whole", (2048, 2051)),
    _rows("argmax", "rows", (2048, 1003), axis=1),
    _rows("layer_norm", "rows", (2048, 384)),
    _fused("product and softmax", _layer, [(130, 256), (256, 96), (96,)], [(9, 8), (8, 4), (4,)]),
    _convolution("causal", *_NCL, "float32", padding="causal", layout="NCL"),
    _convolution("NDHWC", *_NDHWC, "float32", padding=1, layout="NDHWC", padding_mode="reflect"),
    _gradient("dw", *_NHWC, layout="NHWC"),
    _gradient("dx", *_NCHW, layout="NCHW", padding_mode="circular"),
)


def error_of(family: Family, shapes: Shapes) -> float:
    dtype, random = family.precision.replace("tf32", "float32"), np.random.default_rng(0)
    operands = [random.standard_normal(shape).astype(dtype) for shape in shapes]
    result = family.ours(*operands)
    expected = family.exact(*(operand.astype(np.float64) for operand in operands))
    if result.shape != expected.shape:
        raise Wrong(f"the result has shape {result.shape}, not {expected.shape}")
    return float(np.abs(result.astype(np.float64) - expected).max() / np.abs(expected).max())


def _has_bfloat16(report: Report) -> bool:
    with report.attempt("bfloat16", optional=True):
        import ml_dtypes  # noqa: F401  (teaches NumPy the name)

        return True
    return False


def main() -> None:
    options = parser(__doc__).parse_args()
    report = Report("Accuracy", options)
    warnings.simplefilter("error", nbtune.CheckWarning)
    for family in report.mine(FAMILIES):
        if family.precision == "bfloat16" and not _has_bfloat16(report):
            continue
        name, shapes = f"{family.name}, {family.precision}", family.shapes
        with report.attempt(name), nbtune.settings(device=device_of(options)):
            error = error_of(family, shapes := family.tiny if options.tiny else shapes)
            allowed = TOLERANCES[family.precision]
            row = {"family": name, "operands": " ".join(map(str, shapes))}
            report.add("Errors against float64", **row, error=error, allowed=allowed)
            if not error <= allowed:
                raise Wrong(f"an error of {error:.1e} is over {allowed:.1e}")
    report.finish()


if __name__ == "__main__":
    main()
