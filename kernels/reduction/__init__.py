"""Reductions, softmax and the norms: row programs, on one kernel for each back end.

`_programs` states each operation. `_rows.run` takes any such program, fused ones included, to
`_cpu` or `_cuda`, where strategies race; both kernels are built on `_skeleton`.
"""

from ._functions import argmax, argmin, max, mean, min, prod, reduce, sum, var
from ._normalise import layer_norm, log_softmax, rms_norm, softmax

__all__ = [
    "argmax",
    "argmin",
    "layer_norm",
    "log_softmax",
    "max",
    "mean",
    "min",
    "prod",
    "reduce",
    "rms_norm",
    "softmax",
    "sum",
    "var",
]
