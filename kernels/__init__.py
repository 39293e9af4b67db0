"""Autotuned depthwise convolution, matmul, reductions and fusion, for CUDA and the CPU.

Every function takes NumPy, Numba, PyTorch, CuPy and other DLPack arrays, with `out=`, `stream=` and
`device=`. Device arrays are used in place. Host arrays run on the GPU if there is one, else on the
CPU. The result is the same kind of array as the first input.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if __name__ == "kernels":  # In a checkout this folder hides `kernels.py`, and so does its work.
    import_module("nbtune.kernels._alias").install()

if TYPE_CHECKING:
    from ._operands import release_memory
    from ._torch import accelerate
    from .conv import depthwise, depthwise1d, depthwise3d, depthwise_backward
    from .fusion import Plan, fuse
    from .gemm import matmul
    from .reduction import (
        all,
        any,
        argmax,
        argmin,
        layer_norm,
        log_softmax,
        logsumexp,
        max,
        mean,
        min,
        nanmax,
        nanmean,
        nanmin,
        nansum,
        prod,
        reduce,
        rms_norm,
        softmax,
        std,
        sum,
        var,
    )

__all__ = [
    "Plan",
    "accelerate",
    "all",
    "any",
    "argmax",
    "argmin",
    "depthwise",
    "depthwise1d",
    "depthwise3d",
    "depthwise_backward",
    "fuse",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "matmul",
    "max",
    "mean",
    "min",
    "nanmax",
    "nanmean",
    "nanmin",
    "nansum",
    "prod",
    "reduce",
    "release_memory",
    "rms_norm",
    "softmax",
    "std",
    "sum",
    "var",
]

# Each package is imported when one of its functions is first used.
_PACKAGES = dict.fromkeys(__all__, "reduction")
_PACKAGES.update({name: "conv" for name in __all__ if name.startswith("depthwise")})
_PACKAGES.update(matmul="gemm", fuse="fusion", Plan="fusion")
_PACKAGES.update(release_memory="_operands", accelerate="_torch")

# These have gradients, and are PyTorch's operators too.
_OPERATORS = {"depthwise", "depthwise1d", "depthwise3d", "matmul", "sum", "mean"}
_OPERATORS |= {"softmax", "log_softmax", "layer_norm", "rms_norm"}


def _operator(name: str) -> Any:
    """What takes the calls of a function that PyTorch must see. It imports that layer."""

    def call(*args: Any, **kwargs: Any) -> Any:
        from ._torch import _functions

        return _functions.FUNCTIONS[name](*args, **kwargs)

    return call


def __getattr__(name: str) -> Any:
    if name not in _PACKAGES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    found = getattr(import_module(f".{_PACKAGES[name]}", __name__), name)
    if name not in ("Plan", "accelerate"):
        from ._tracing import show_to_pytorch

        show_to_pytorch(found, _operator(name) if name in _OPERATORS else None)
    return globals().setdefault(name, found)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
