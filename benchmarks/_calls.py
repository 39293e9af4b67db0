"""The host's time for one warm call, beside a plain Numba launch on a GPU and PyTorch on the CPU.

On the stand-in GPU the driver does nothing while calls are timed. A real one adds its own time to
both sides.
"""

from __future__ import annotations

import contextlib
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

import nbtune
from benchmarks._harness import Call, Report
from nbtune import kernels

SIZE = 8
REDUCTIONS = ("sum", "mean", "prod", "var", "max", "min", "argmax", "argmin")


def microseconds(calls: Mapping[str, Call], repeats: int, rounds: int) -> list[float]:
    """The median time of each call, from rounds in which they take turns."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            began = time.perf_counter()
            for _ in range(repeats):
                call()
            samples[name].append((time.perf_counter() - began) * 1e6 / repeats)
    return [statistics.median(times) for times in samples.values()]


@kernels.fuse
def _fused(x: Any, y: Any) -> Any:
    return np.maximum(x * y + x, 0)


@kernels.fuse
def _fused_with_number(x: Any, y: Any, scale: float) -> Any:
    return x * scale + y


def _arrays() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    shapes = {"x": (SIZE, SIZE), "y": (SIZE, SIZE), "w": (SIZE,), "b": (SIZE,)}
    shapes |= {"image": (1, 4, SIZE, SIZE), "filters": (4, 1, 3, 3)}
    return {name: random.uniform(0.5, 1.5, shape).astype("f4") for name, shape in shapes.items()}


def _library(x: Any, y: Any, w: Any, b: Any, image: Any, filters: Any) -> dict[str, Any]:
    """Each call, which still takes `out=` and `device=`."""
    return {
        "matmul": partial(kernels.matmul, x, y),
        "depthwise": partial(kernels.depthwise, image, filters, 1, 1),
        **{name: partial(getattr(kernels, name), x, 1) for name in REDUCTIONS},
        "reduce": partial(kernels.reduce, x, np.add, 0, 1),
        "softmax": partial(kernels.softmax, x),
        "log_softmax": partial(kernels.log_softmax, x),
        "layer_norm": partial(kernels.layer_norm, x, w, b),
        "rms_norm": partial(kernels.rms_norm, x, w),
        "fused relu(x * y + x)": partial(_fused, x, y),
        "fused x * scale + y": partial(_fused_with_number, x, y, 0.5),
    }


def _in_torch(
    torch: Any, x: Any, y: Any, w: Any, b: Any, image: Any, filters: Any
) -> dict[str, Call]:
    functional = torch.nn.functional
    names = {"max": "amax", "min": "amin"}
    return {
        "matmul": partial(torch.matmul, x, y),
        "depthwise": partial(functional.conv2d, image, filters, None, 1, 1, 1, 4),
        **{name: partial(getattr(torch, names.get(name, name)), x, 1) for name in REDUCTIONS},
        "var": partial(torch.var, x, 1, False),
        "reduce": partial(torch.sum, x, 1),
        "softmax": partial(torch.softmax, x, -1),
        "log_softmax": partial(torch.log_softmax, x, -1),
        "layer_norm": partial(torch.layer_norm, x, (SIZE,), w, b),
        "rms_norm": partial(torch.rms_norm, x, (SIZE,), w, 1e-6),
        "fused relu(x * y + x)": lambda: torch.relu(x * y + x),
        "fused x * scale + y": lambda: x * 0.5 + y,
    }


def on_the_cpu(report: Report, rounds: int) -> None:
    """Each library call on tiny NumPy arrays, against PyTorch on tensors. Both allocate."""
    if (torch := report.torch("cpu")) is None:
        return
    arrays = _arrays()
    peers = _in_torch(torch, **{name: torch.from_numpy(x) for name, x in arrays.items()})
    shares = []
    with nbtune.settings(device="cpu") if nbtune.cuda_extra() else contextlib.nullcontext():
        for name, call in report.mine(_library(**arrays).items()):
            np.testing.assert_allclose(call(), np.asarray(peers[name]()), rtol=1e-4, atol=1e-5)
            ours, theirs = microseconds({"kernels": call, "PyTorch": peers[name]}, 200, 9 * rounds)
            shares.append(ours / theirs)
            row = {"kernels": ours, "PyTorch": theirs, "share": shares[-1]}
            report.add("A library call on the CPU, us", call=name, **row)
    if shares:
        report.target("CPU call over PyTorch's, worst case", max(shares), at_most=1)


class _Exported:
    """An array that speaks only DLPack."""

    def __init__(self, array: Any) -> None:
        from cuda.core.utils import StridedMemoryView

        self.shape, self.dtype = array.shape, array.dtype
        self._view = StridedMemoryView.from_cuda_array_interface(array, stream_ptr=-1)

    def __dlpack__(self, **options: Any) -> Any:
        return self._view.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._view.__dlpack_device__()


def _kinds(report: Report) -> Iterator[tuple[str, Callable[[np.ndarray], Any]]]:
    """Each library that can put an array on the GPU here."""
    from numba import cuda

    yield "Numba", cuda.to_device
    yield "DLPack", lambda array: _Exported(cuda.to_device(array))
    if torch := report.torch("cuda"):
        yield "PyTorch", lambda array: torch.from_numpy(array).cuda()
    with report.attempt("CuPy's arrays", optional=True):
        import cupy

        cupy.zeros(1)
    if "cupy" in sys.modules:
        yield "CuPy", sys.modules["cupy"].asarray


def _idle_driver() -> contextlib.AbstractContextManager[object]:
    with contextlib.suppress(ImportError):
        from tests import standin

        if standin.is_active():
            return standin.options(idle=True)
    return contextlib.nullcontext()


def _saxpy(a: float, x: Any, y: Any, n: int, ITEMS: int) -> None:
    y[0] = a * x[0]


def _plain_saxpy(a: float, x: Any, y: Any, n: int) -> None:
    y[0] = a * x[0]


def _plain_three(x: Any, y: Any, out: Any) -> None:
    out[0, 0] = x[0, 0] + y[0, 0]


def on_a_gpu(report: Report, rounds: int) -> None:
    """As shares of a plain Numba launch with the same arrays: for the library, with three."""
    from numba import cuda

    warnings.filterwarnings("ignore", ".*under-utilization")
    configs = nbtune.space(ITEMS=[1, 2], block=[32])
    grid = lambda meta: nbtune.cdiv(meta["n"], meta["block"] * 2)  # noqa: E731
    tuned = nbtune.autotune(configs, ["n"], grid=grid)(cuda.jit(_saxpy))
    bare = nbtune.autotune(cuda.jit(_plain_saxpy))
    plain, three = cuda.jit(_plain_saxpy), cuda.jit(_plain_three)
    worst: dict[str, float] = {}

    def compare(group: str, row: dict[str, str], ours: Call, theirs: Call) -> None:
        ours(), theirs()
        cuda.synchronize()
        with _idle_driver():
            us, plain_us = microseconds({"ours": ours, "Numba": theirs}, 50, 9 * rounds)
        cuda.synchronize()
        worst[group] = max(worst.get(group, 0), us / plain_us)
        report.add(f"{group}, host us", **row, ours=us, Numba=plain_us, share=us / plain_us)

    for kind, put in _kinds(report):
        args = 2.0, put(np.ones(64, "f4")), put(np.ones(64, "f4")), 64
        launches: dict[str, Call] = {
            "grid=": lambda args=args: tuned(*args),  # type: ignore[misc]
            "[grid]": lambda args=args: tuned[1](*args),  # type: ignore[misc]
            "forall": lambda args=args: tuned.forall(32)(*args),  # type: ignore[misc]
            "no configs": lambda args=args: bare.forall(32)(*args),  # type: ignore[misc]
        }
        for name, launch in report.mine(launches.items()):
            row = {"launch": name, "arrays": kind}
            compare("A decorated kernel", row, launch, lambda args=args: plain[1, 32](*args))  # type: ignore[misc]

        arrays = {name: put(x) for name, x in _arrays().items()}
        same = arrays["x"], arrays["y"], put(np.zeros((SIZE, SIZE), "f4"))
        numba: Call = lambda same=same: three[1, 32](*same)  # type: ignore[misc]  # noqa: E731
        on_host = _library(**_arrays())
        for name, call in report.mine(_library(**arrays).items()):
            expected = on_host[name](device="cpu")
            into = partial(call, out=(out := put(np.zeros_like(expected))))
            into()
            cuda.synchronize()
            np.testing.assert_allclose(nbtune.as_array(out).copy_to_host(), expected, 1e-4, 1e-5)
            compare("A library call into out=", {"call": name, "arrays": kind}, into, numba)
            compare("A library call that allocates", {"call": name, "arrays": kind}, call, numba)

    for (group, share), goal in zip(worst.items(), (0.25, 0.35, 0.6), strict=False):
        report.target(f"{group} over a Numba launch, worst case", share, at_most=goal)
