"""Reductions, softmax and the norms: row programs, on one kernel for each back end.

`_rules` checks a call and picks one of `_programs`. `_rows` takes any such program, fused ones
included, to `_cpu` or `_cuda`, where strategies race. Both kernels are built on `_skeleton`.
"""

from . import _programs as programs
from ._functions import (
    all,
    any,
    argmax,
    argmin,
    bind,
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
from ._operators import program_for
from ._problem import COSTLY, power_of_two
from ._rows import bind_rows
from ._rules import RULES, Recipe, ReducedAxes, Rows, dtype_name, rows_of, working_type

__all__ = [
    "COSTLY",
    "RULES",
    "Recipe",
    "ReducedAxes",
    "Rows",
    "all",
    "any",
    "argmax",
    "argmin",
    "bind",
    "bind_rows",
    "dtype_name",
    "layer_norm",
    "log_softmax",
    "logsumexp",
    "max",
    "mean",
    "min",
    "nanmax",
    "nanmean",
    "nanmin",
    "nansum",
    "power_of_two",
    "prod",
    "program_for",
    "programs",
    "reduce",
    "rms_norm",
    "rows_of",
    "softmax",
    "std",
    "sum",
    "var",
    "working_type",
]
